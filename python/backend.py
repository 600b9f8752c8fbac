"""scikit-build-core's build. auditwheel then copies the libraries into the wheel, and their licences are added."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from licences import add_licences
from scikit_build_core import build

CUDA_LIBRARIES = ("cudart", "cublas", "cusolver")  # The CUDA module loads the user's own.


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        plain_wheel = Path(scratch, build.build_wheel(scratch, config_settings))
        repaired_directory = Path(scratch, "repaired")
        command = [sys.executable, "-m", "auditwheel", "repair", "-z", "0"]
        command += [f"--exclude=lib{name}.so.*" for name in CUDA_LIBRARIES]
        subprocess.run([*command, "-w", repaired_directory, plain_wheel], check=True)
        (wheel,) = repaired_directory.iterdir()
        add_licences(wheel, Path(wheel_directory, wheel.name))
        return wheel.name


def __getattr__(hook: str) -> Any:
    return getattr(build, hook)
