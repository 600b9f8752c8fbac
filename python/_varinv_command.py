"""Starts the `varinv` command. It is outside the package, so that NumPy is not loaded."""

import os
import signal
import sys


def main() -> None:
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(signal_number, signal.SIG_DFL)
    os.execv(os.path.join(os.path.dirname(__file__), "varinv", "lib", "varinv"), ["varinv", *sys.argv[1:]])
