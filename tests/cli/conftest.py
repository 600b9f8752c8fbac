"""Fixtures that run the varinv command and load its shared library."""

import ctypes
import json
import os
import subprocess

import numpy as np
import pytest
from problems import BUILD, SANITIZED

# CTest runs the files in parallel and sets OMP_NUM_THREADS=1, which NumPy has read by now. The sanitized commands get
# two threads, so the two builds check both the serial and the threaded code.
if SANITIZED:
    os.environ["OMP_NUM_THREADS"] = "2"


class Command:
    """Runs varinv in a temporary directory. Keyword arguments become options, and arrays become .npy files."""

    def __init__(self, directory):
        self.directory = directory

    def write_file(self, name, content):
        """Write text or bytes to `name`, or an array to `name`.npy, and return the file name."""
        if isinstance(content, (str, bytes)):
            (self.directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
            return name
        np.save(self.directory / f"{name}.npy", np.asarray(content))
        return f"{name}.npy"

    def format_options(self, options):
        for name, value in options.items():
            flag = "--" + name.strip("_").replace("_", "-")
            if isinstance(value, (np.ndarray, list)):
                value = self.write_file(name, value)
            if value is not None and value is not False:
                yield flag if value is True else f"{flag}={value}"

    def run(self, *arguments, process=None, **options):
        command = [BUILD / "varinv", *map(str, arguments), *self.format_options(options)]
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=self.directory,
            check=False,
            **(process or {}),
        )

    def run_json(self, *arguments, status=0, **options):
        process = self.run(*arguments, json=True, **options)
        assert process.returncode == status, process.stderr
        return json.loads(process.stdout, object_hook=Result)

    def write_data(self, d):
        return self.write_file("d", d) if isinstance(d, (np.ndarray, list)) else d

    def solve(self, matrix, d, **options):
        return self.run_json("solve", self.write_data(d), matrix=matrix, **options)

    def get_input_error(self, matrix, d, **options):
        """Assert that the solve fails with the input error status, 2, and return its message."""
        process = self.run("solve", self.write_data(d), matrix=matrix, **options)
        assert (process.returncode, process.stdout) == (2, ""), process.stderr
        return process.stderr


class Result(dict):
    """A JSON object with attribute access. Lists of floats become arrays."""

    def __getattr__(self, name):
        value = self[name.strip("_")]
        is_numeric_list = isinstance(value, list) and value and not isinstance(value[0], (str, dict, int))
        return np.array(value, dtype=float) if is_numeric_list else value

    def has_warning(self, text):
        return any(text in warning for warning in self["warnings"])


@pytest.fixture
def varinv(tmp_path):
    return Command(tmp_path)


@pytest.fixture
def library():
    if SANITIZED:
        pytest.skip("Python cannot load a sanitized library")
    shared_library = ctypes.CDLL(str(BUILD / "libvarinv.so"))
    shared_library.vi_noise_log_density.restype = ctypes.c_double
    shared_library.vi_noise_log_density.argtypes = [ctypes.c_double] * 4
    return shared_library
