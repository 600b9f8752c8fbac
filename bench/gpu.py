"""Times the CUDA back end against PyTorch, and compares its results with the CPU's and with an eigendecomposition.

Prints Markdown tables, and exits with status 1 if a target is missed. Usage: gpu.py [SECTION ...]
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import varinv

MIN_SPEEDUPS = {(16000, 8000): 2.5, (40000, 20000): 4.0}
MAX_MEAN_ERROR = 0.02  # in sds
MAX_SD_ERROR = 0.02  # relative


def create_problem(kind: str, rows: int, cols: int) -> tuple[Any, Any]:
    """H and d in pageable host memory. The noise is 1% of the largest datum, or 0.1% for `abel`."""
    torch.manual_seed(0)
    like: dict[str, Any] = {"dtype": torch.float64, "device": "cuda"}
    t = (torch.arange(rows, **like)[:, None] + 0.5) / rows
    x = (torch.arange(cols, **like) + 0.5) / cols
    if kind == "random":
        h = torch.randn(rows, cols, **like)
    elif kind == "abel":
        h = -2 * torch.diff((t - torch.arange(cols + 1, **like) / cols).clamp(min=0).sqrt())
    else:
        h = 0.25 / (0.0625 + (t - x) ** 2) ** 1.5 / cols
    exact = h @ (torch.sin(np.pi * x) + 0.5 * torch.sin(2 * np.pi * x))
    data = exact + (1e-3 if kind == "abel" else 1e-2) * exact.abs().max() * torch.randn(rows, **like)
    host_h = np.empty((rows, cols))
    torch.from_numpy(host_h).copy_(h)
    return host_h, data.cpu().numpy()


def measure(function: Callable[[], Any], run_count: int) -> tuple[float, Any]:
    """The median seconds, and the last value."""
    seconds = []
    for _ in range(run_count):
        value = None  # Releases the previous run's GPU memory.
        torch.cuda.synchronize()
        start = time.perf_counter()
        value = function()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), value


def solve(h: Any, d: Any, **options: Any) -> Any:
    options = {"prior": "identity", "noise": "gaussian"} | options
    result = varinv.solve(h, d, **options)
    _ = result.mean, result.sd, result.lower, result.upper
    return result


def decompose_with_torch(h: Any) -> Any:
    device_h = torch.from_numpy(h).cuda()
    return torch.linalg.eigh(device_h.T @ device_h)


def compute_exact_moments(h: Any, d: Any, decomposition: Any, eta: float) -> tuple[Any, Any]:
    """The posterior mean and sd, by the trapezoid rule in log eta around `eta`."""
    values, vectors = decomposition
    projected = vectors.T @ torch.from_numpy(h.T @ d).cuda()
    etas = eta * torch.logspace(-0.5, 0.5, 801, dtype=torch.float64, device="cuda")
    gains = 1 / (values[:, None] + etas)
    objectives = float(d @ d) - projected**2 @ gains
    weights = torch.softmax(torch.log(gains * etas).sum(0) / 2 - len(d) / 2 * torch.log(objectives), 0)
    assert max(weights[0], weights[-1]) < 1e-9, "the grid cuts off the posterior of eta"
    means = vectors @ (gains * projected[:, None])
    mean = means @ weights
    variance = vectors**2 @ (gains @ (weights * objectives / (len(d) - 2))) + (means - mean[:, None]) ** 2 @ weights
    return mean.cpu().numpy(), variance.sqrt().cpu().numpy()


def compare_moments(result: Any, mean: Any, sd: Any) -> tuple[str, bool]:
    mean_error = np.max(np.abs(result.mean - mean) / sd)
    sd_error = np.max(np.abs(result.sd / sd - 1))
    return f"{mean_error:.1e} | {sd_error:.1e}", bool(mean_error < MAX_MEAN_ERROR and sd_error < MAX_SD_ERROR)


def print_heading(*columns: str) -> None:
    print("\n| " + " | ".join(columns) + " |\n|" + "---|" * len(columns), flush=True)


def time_against_torch() -> bool:
    print_heading("H", "Engine", "varinv", "PyTorch", "Speedup", "H on the GPU", "Mean error", "Sd error", "Target")
    solve(*create_problem("random", 3000, 2500), device="cuda", engine="cholesky")
    decompose_with_torch(create_problem("random", 3000, 2500)[0])
    all_met = True
    for (rows, cols), min_speedup in MIN_SPEEDUPS.items():
        for kind in ("random", "abel"):
            h, d = create_problem(kind, rows, cols)
            torch_seconds, decomposition = measure(partial(decompose_with_torch, h), 3 if cols < 10000 else 1)
            seconds, result = measure(partial(solve, h, d, device="cuda"), 5 if cols < 10000 else 3)
            errors, agrees = compare_moments(
                result, *compute_exact_moments(h, d, decomposition, result.hyper["eta"].median)
            )
            is_met = agrees and result.device == "cuda" and torch_seconds / seconds >= min_speedup
            engine = result.engine
            del result, decomposition
            torch.cuda.empty_cache()
            resident_seconds = measure(partial(solve, torch.from_numpy(h).cuda(), d), 3)[0]
            print(
                f"| {rows}×{cols} {kind} | {engine} | {seconds:.3f} s | {torch_seconds:.3f} s | "
                f"{torch_seconds / seconds:.1f} | {resident_seconds:.3f} s | {errors} | "
                f"{'met' if is_met else 'MISSED'} |",
                flush=True,
            )
            all_met = all_met and is_met
    return all_met


def time_against_cpu() -> bool:
    print_heading("H", "Options", "Engine", "CUDA", "CPU", "Mean error", "Sd error", "Target")
    cases: list[tuple[str, int, int, dict[str, str]]] = [
        ("random", 8000, 4000, {}),
        ("random", 8000, 4000, {"noise": "auto"}),
        ("abel", 8000, 4000, {"prior": "diff1"}),
        ("random", 4000, 8000, {}),
        ("random", 4000, 8000, {"prior": "diff1"}),
        ("gravity", 16000, 8000, {}),
    ]
    all_met = True
    for kind, rows, cols, options in cases:
        h, d = create_problem(kind, rows, cols)
        cpu_seconds, expected = measure(partial(solve, h, d, device="cpu", **options), 1)
        seconds, result = measure(partial(solve, h, d, device="cuda", **options), 3)
        errors, agrees = compare_moments(result, expected.mean, expected.sd)
        description = ", ".join(f"{name} {value}" for name, value in options.items())
        print(
            f"| {rows}×{cols} {kind} | {description} | {result.engine} | {seconds:.3f} s | {cpu_seconds:.3f} s | "
            f"{errors} | {'met' if agrees else 'MISSED'} |",
            flush=True,
        )
        all_met = all_met and agrees
    return all_met


def time_first_use() -> bool:
    """The cost of loading and initialising CUDA, as the difference between a process's first two solves."""
    program = (
        "import time, numpy, varinv\n"
        "h = numpy.random.default_rng(0).standard_normal((600, 300))\n"
        "for _ in range(2):\n"
        "    start = time.perf_counter()\n"
        "    varinv.solve(h, h.sum(1) + h[::-1, 0], device='cuda', engine='cholesky', noise='gaussian')\n"
        "    print(time.perf_counter() - start)\n"
    )
    first, second = map(float, subprocess.check_output([sys.executable, "-c", program], text=True).split())
    print(f"\nThe first use of CUDA in a process takes {first - second:.2f} s.")
    return True


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    sections = [time_against_torch, time_against_cpu, time_first_use]
    outcomes = [section() for section in sections if section.__name__ in sys.argv[1:] or len(sys.argv) == 1]
    sys.exit(not all(outcomes))
