"""The monitor: it draws the progress bar, and gives Python the chance to notice Ctrl-C."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ._library import callback, decode_c_string, lib

Progress = bool | Callable[[str, float], object] | None

MONITOR_INTERVAL_SECONDS = 0.1  # Seconds between calls, each of which must wait for the GIL.
DISPLAY_DELAY_SECONDS = 0.4
BAR_WIDTH = 24


class ProgressDisplay(threading.local):
    progress: Progress = None
    since: float | None = None
    line_length = 0  # The length of the line on the screen.

    def show(self, stage: str, fraction: float, seconds_left: float) -> None:
        if callable(self.progress):
            self.progress(stage, fraction)
            return
        self.since = self.since or time.monotonic()
        is_interactive = self.progress is None and sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        if self.progress or (is_interactive and time.monotonic() > self.since + DISPLAY_DELAY_SECONDS):
            line = f"[{'#' * round(BAR_WIDTH * fraction):{BAR_WIDTH}}] {fraction:4.0%} {stage}"
            line += f", about {seconds_left + 0.5:.0f} s left" if seconds_left >= 0 else ""
            print("\r" + line.ljust(self.line_length), end="", file=sys.stderr, flush=True)
            self.line_length = len(line)

    def clear(self) -> None:
        if self.line_length:
            print("\r" + " " * self.line_length + "\r", end="", file=sys.stderr, flush=True)
        self.since, self.line_length = None, 0


progress_display = ProgressDisplay()


def report_progress(user: Any, stage: Any, fraction: float) -> bool:
    progress_display.show(decode_c_string(stage), fraction, lib.vi_seconds_left(user))
    return True


MONITOR = callback("vi_monitor", report_progress, False)
