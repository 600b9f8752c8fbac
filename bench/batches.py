"""Batches with default options: the time against a sweep of SciPy's nnls for each set, and the memory that is kept."""

import ctypes
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import varinv
from bounded import solve_nnls_path
from harness import Array, format_time, mark_if_missed, measure_seconds, print_header, print_row, read_memory_bytes

ECHO_TIMES = 10.0 * np.arange(1, 49)


def simulate_decays(set_count: int) -> Array:
    slow = np.exp(-ECHO_TIMES[:, None] / np.linspace(70, 120, set_count))
    noise = 0.005 * np.random.default_rng(1).standard_normal(slow.shape)
    return np.asarray(0.2 * np.exp(-ECHO_TIMES[:, None] / 20) + 0.8 * slow + noise)


def measure_batch(solve: Callable[[], object]) -> tuple[float, int]:
    """The seconds of one call, and the growth of the resident memory while its results are held."""
    trim_heap = partial(ctypes.CDLL(None).malloc_trim, 0)
    trim_heap()
    initial_bytes, start = read_memory_bytes("VmRSS"), time.perf_counter()
    results = solve()
    seconds = time.perf_counter() - start
    trim_heap()
    retained_bytes = read_memory_bytes("VmRSS") - initial_bytes
    del results
    return seconds, retained_bytes


def measure_batches(set_counts: tuple[int, ...] = (500, 10_000)) -> None:
    print_header("Batches", "Work", "Time for each set", "nnls sweep", "Ratio (at least 2)", "Memory for each set")
    solve_decays = partial(varinv.solve, kernel="decay", t=ECHO_TIMES, progress=False)
    first = solve_decays(d=simulate_decays(9))[0]
    matrix = np.exp(-ECHO_TIMES[:, None] / first.x) * first.widths
    nnls_seconds = measure_seconds(partial(solve_nnls_path, matrix, first.data))
    for count in set_counts:
        seconds, size = measure_batch(partial(solve_decays, d=simulate_decays(count)))
        ratio = nnls_seconds * count / seconds
        print_row(
            f"{count} decays of 48 echoes",
            format_time(seconds / count),
            format_time(nnls_seconds),
            mark_if_missed(f"{ratio:.2g}", ratio >= 2),
            f"{size / count / 1000:.1f} kB",
        )
    x = np.tile(np.linspace(0, 5, 20), 1000)
    y = 2 * np.exp(-x) + 0.05 * np.random.default_rng(1).standard_normal(len(x))
    table = {"group": np.repeat(np.arange(1000), 20), "x": x, "y": y}
    seconds, size = measure_batch(partial(varinv.fit, "y ~ a*exp(-b*x)", table, {"a": 1, "b": 2}, by="group"))
    print_row("fit on 1000 groups of 20 rows", format_time(seconds / 1000), "", "", f"{size / 1e6:.1f} kB")
