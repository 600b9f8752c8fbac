"""Test problems, and the paths that tests share."""

import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("VARINV_BUILD", ROOT / "build"))
CASES = ROOT / "tests" / "cases"

SANITIZED = os.environ.get("VARINV_SANITIZED") == "ON"
skip_if_sanitized = pytest.mark.skipif(SANITIZED, reason="runs only in the build without sanitizers")


def get_measurement_path(name):
    """Return the path of a third-party data file, or skip the test: the repository does not include these files."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return path


def generate_portable_noise(count):
    """Return approximately standard normal values: sums of twelve uniforms from the MINSTD generator."""
    state = 1
    values = []
    for _ in range(12 * count):
        state = 48271 * state % 2147483647
        values.append(state / 2147483647)
    return np.reshape(values, (count, 12)).sum(axis=1) - 6


def make_midpoints(count):
    return (np.arange(count) + 0.5) / count


def make_blur_matrix(n, m, width=0.05):
    return np.exp(-(((make_midpoints(n)[:, None] - make_midpoints(m)) / width) ** 2) / 2) / (
        width * np.sqrt(2 * np.pi) * m
    )


def make_bump(m):
    return np.exp(-(((make_midpoints(m) - 0.4) / 0.1) ** 2) / 2)


def make_blur_problem(m=40, noise=0.01):
    """Return (H, d) for a Gaussian bump under a 60 x m Gaussian blur."""
    h = make_blur_matrix(60, m)
    return h, h @ make_bump(m) + noise * generate_portable_noise(60)


def load_cauchy_problem():
    """Return the matrix and the true solution of the Cauchy demo."""
    x = np.linspace(0, 1, 21)
    return np.loadtxt(CASES / "gaussian-cauchy" / "H.csv", delimiter=","), np.sin(np.pi * x) * np.exp(np.pi) + x + 1


def make_difference_matrix(m, order):
    return np.diff(np.eye(m), order, axis=0)


def compute_relative_error(estimate, truth):
    return np.linalg.norm(estimate - truth) / np.linalg.norm(truth)
