"""The time of each option through C, Python and the command; of each kernel; and of each file reader."""

import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import varinv
from harness import (
    COMMAND,
    Array,
    CSolver,
    format_time,
    make_matrix,
    mark_if_missed,
    measure_seconds,
    print_header,
    print_row,
    simulate_data,
)

METHODS = ("refined", "vb", "vb-point", "map", "tikhonov", "lsq", "mcmc")
FEATURES = [
    *({"method": name} for name in METHODS),
    *({"noise": name} for name in ("t", "skew-normal", "skew-t")),
    {"correlation": "ar1"},
    *({"prior": name} for name in ("diff1", "diff2", "tv", "sparse")),
    {"nonneg": "true"},
]
EXIT_NOT_CONVERGED = 3


def run_command(*arguments: object) -> None:
    status = subprocess.run([COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, check=False).returncode
    if status not in (0, EXIT_NOT_CONVERGED):
        raise RuntimeError(f"varinv exited with status {status}, for the arguments {arguments}")


def time_each(*functions: Callable[[], object]) -> str:
    """A table cell with a short measurement of each function."""
    return " / ".join(format_time(measure_seconds(function, budget=0.2, delay=0)) for function in functions)


def time_interfaces(directory: str, h: Array, data: Array, options: dict[str, Any]) -> str:
    """`directory` holds H.npy and d.npy."""
    options = {"prior": "identity"} | options
    flags = [f"--{name}" if value == "true" else f"--{name}={value}" for name, value in options.items()]
    return time_each(
        CSolver(h, data, None, intervals=True, **options),
        lambda: varinv.solve(h, data[0], **options).lower,
        partial(run_command, "solve", f"{directory}/d.npy", "--matrix", f"{directory}/H.npy", *flags),
    )


def time_features() -> None:
    sizes = (150, 60), (1500, 60), (1500, 600)
    print_header("Each feature: C / Python / command", "Option", *(f"{n}×{m}" for n, m in sizes))
    columns = []
    for size in sizes:
        h = make_matrix("blur0.04", *size)
        data = simulate_data(h)
        with tempfile.TemporaryDirectory() as directory:
            np.save(f"{directory}/H.npy", h)
            np.save(f"{directory}/d.npy", data[0])
            columns.append([time_interfaces(directory, h, data, options) for options in FEATURES])
    for options, *cells in zip(FEATURES, *columns, strict=True):
        print_row(" ".join(*options.items()), *cells)


def simulate_kernel_table(kernel: str, row_count: int) -> Array:
    """The columns of a typical input file for this kernel."""
    noise = np.random.default_rng(2).standard_normal((2, row_count))
    t = np.linspace(1, 300, row_count)
    if kernel == "drt":
        frequency = np.geomspace(1e5, 0.1, row_count)
        z = 5 + 30 / (1 + (2j * np.pi * frequency * 1e-3) ** 0.8)
        return np.column_stack([frequency, z.real + 0.003 * abs(z) * noise[0], z.imag + 0.003 * abs(z) * noise[1]])
    if kernel == "saxs":
        qr = t / 30
        sphere_intensity = (3 * (np.sin(qr) - qr * np.cos(qr)) / qr**3) ** 2
        return np.column_stack([t / 1000, sphere_intensity + 0.002 * noise[0], np.full(row_count, 0.002)])
    decay = np.exp(-t / 20) + np.exp(-t / 90)
    signal = 2 - 2 * decay if kernel == "recovery" else decay
    return np.column_stack([t, signal + 0.01 * noise[0]])


def time_kernels() -> None:
    row_counts = 100, 1000, 10000
    print_header("Each kernel, as a whole command: without / with --out", "Kernel", *(f"{n} rows" for n in row_counts))
    for kernel in ("decay", "recovery", "laplace", "drt", "saxs", "abel", "blur:5"):
        cells = []
        for row_count in row_counts:
            with tempfile.TemporaryDirectory() as directory:
                np.savetxt(f"{directory}/d.csv", simulate_kernel_table(kernel, row_count), delimiter=",")
                solve = partial(run_command, "solve", f"{directory}/d.csv", "--kernel", kernel)
                cells.append(time_each(solve, partial(solve, "--out", directory)))
        print_row(kernel, *cells)


def compare_readers() -> None:
    print_header("Readers", "File", "MB", "varinv.read", "Peer", "Peer's time", "Ratio")
    values = np.random.default_rng(3).standard_normal((80000, 100))
    read_csv = partial(np.loadtxt, delimiter=",")
    # For each file name: its writer, and the name and function of the peer's reader.
    formats: dict[str, tuple[Callable[[str], object], str, Callable[[str], object]]] = {
        "wide.csv": (lambda path: np.savetxt(path, values, delimiter=","), "loadtxt", read_csv),
        "short.csv": (lambda path: np.savetxt(path, values.reshape(-1, 4), "%.4f", ","), "loadtxt", read_csv),
    }
    for name, (write_file, peer_name, peer_read) in formats.items():
        with tempfile.TemporaryDirectory() as directory:
            path = f"{directory}/{name}"
            write_file(path)
            megabytes = Path(path).stat().st_size / 1e6
            varinv_time = measure_seconds(partial(varinv.read, path), budget=0.5)
            peer_time = measure_seconds(partial(peer_read, path), budget=0.5)
        ratio = peer_time / varinv_time
        ratio_cell = mark_if_missed(f"{ratio:.2f}", ratio > 1)
        print_row(name, f"{megabytes:.0f}", format_time(varinv_time), peer_name, format_time(peer_time), ratio_cell)
