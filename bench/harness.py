"""Test problems, timing, table output, and the ctypes interface to solvers.c."""

import ctypes
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

BUILD_DIRECTORY = Path(sys.argv[1]).resolve()
COMMAND = BUILD_DIRECTORY / "varinv"

library = ctypes.CDLL(str(BUILD_DIRECTORY / "bench" / "libsolvers.so"))
library.get_blas_core_name.restype = ctypes.c_char_p
library.solve_varinv.restype = ctypes.c_char_p


def make_midpoints(count: int) -> Array:
    return (np.arange(count) + 0.5) / count


def make_matrix(kind: str, n: int, m: int) -> Array:
    """An n×m matrix. `kind` is gravity, shaw, abel, random, or blur followed by its width."""
    t, x = make_midpoints(n)[:, None], make_midpoints(m)
    if kind == "gravity":
        return np.asarray(0.25 / (0.0625 + (t - x) ** 2) ** 1.5 / m)
    if kind == "shaw":
        t, x = np.pi * (t - 0.5), np.pi * (x - 0.5)
        return np.asarray(((np.cos(t) + np.cos(x)) * np.sinc(np.sin(t) + np.sin(x))) ** 2 * np.pi / m)
    if kind.startswith("blur"):
        width = float(kind.removeprefix("blur"))
        return np.asarray(np.exp(-(((t - x) / width) ** 2) / 2) / (width * np.sqrt(2 * np.pi) * m))
    if kind == "abel":
        return 2 * -np.diff(np.sqrt(np.maximum(t - np.arange(m + 1) / m, 0)), axis=1)
    return np.random.default_rng(0).standard_normal((n, m))


def make_true_solution(m: int) -> Array:
    x = make_midpoints(m)
    return np.asarray(np.sin(np.pi * x) + 0.5 * np.sin(2 * np.pi * x))


def simulate_data(h: Array, noise_level: float = 0.01, set_count: int = 1) -> Array:
    """A row for each data set, with Gaussian noise whose sd is `noise_level` times the largest exact datum."""
    exact = h @ make_true_solution(h.shape[1])
    noise = np.random.default_rng(1).standard_normal((set_count, len(exact)))
    return np.asarray(exact + noise_level * np.abs(exact).max() * noise)


def get_pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


class CSolver:
    """Each call solves from scratch in C, and stores the first set's `mean` and `sd`. `draws` receives any chains."""

    def __init__(
        self, h: Array, data: Array, draws: Array | None = None, /, *, intervals: bool = False, **options: str
    ) -> None:
        self.inputs = h, data  # Keeps the arrays alive while C holds pointers to them.
        self.mean, self.sd, self.lower = np.empty((3, h.shape[1]))
        self.error = ctypes.create_string_buffer(2048)
        option_strings = [text.encode() for pair in options.items() for text in pair]
        self.arguments = (
            get_pointer(h),
            *map(ctypes.c_size_t, h.shape),
            get_pointer(data),
            ctypes.c_size_t(len(data)),
            (ctypes.c_char_p * (len(option_strings) + 1))(*option_strings),
            get_pointer(self.mean),
            get_pointer(self.sd),
            get_pointer(self.lower) if intervals else None,
            None if draws is None else get_pointer(draws),
            self.error,
        )
        self.engine = b""

    def __call__(self) -> None:
        self.engine = library.solve_varinv(*self.arguments)
        if not self.engine:
            message = self.error.raw[ctypes.sizeof(ctypes.c_int) :]  # In vi_error it follows the status.
            raise RuntimeError(message.split(b"\0")[0].decode())


def measure_seconds(function: Callable[[], object], budget: float = 1.0, delay: float = 0.3) -> float:
    """The median time of the calls that fit in `budget` seconds: at least three, unless they take over ten budgets."""
    time.sleep(delay)  # The previous solver's threads stop spinning.
    times: list[float] = []
    total = 0.0
    while (total < budget or len(times) < 3) and total < 10 * budget:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return float(np.median(times))


def read_memory_bytes(field: str) -> int:
    """A field of this process's status, such as VmRSS (resident memory) or VmHWM (its peak)."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def format_time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))


def mark_if_missed(text: str, meets_target: bool | np.bool) -> str:
    return text if meets_target else f"{text} (missed)"
