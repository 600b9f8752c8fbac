"""Bounds and total variation: speed against non-negative least squares at a grid of weights, and by size."""

from functools import partial

import numpy as np
from harness import (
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
from scipy.optimize import nnls


def solve_nnls_path(h: Array, d: Array) -> None:
    """Non-negative Tikhonov regularisation at 30 weights."""
    penalty = np.diff(np.eye(h.shape[1]), 2, axis=0)
    for eta in np.geomspace(1e-4, 1e4, 30):
        nnls(np.vstack([h, np.sqrt(eta) * penalty]), np.pad(d, (0, len(penalty))))


def compare_with_nnls() -> None:
    print_header(
        "A 2500×100 decay, against 30 solves of SciPy's nnls",
        "Noise",
        "varinv, with intervals",
        "nnls",
        "Ratio (at least 5)",
    )
    t = np.linspace(3e-4, 0.8, 2500)
    log_x = np.linspace(np.log(1e-4), np.log(10), 100)
    h = np.exp(-t[:, None] / np.exp(log_x)) * (log_x[1] - log_x[0])
    exact = h @ (np.exp(-(((log_x + 3) / 0.8) ** 2)) + 0.5 * np.exp(-(((log_x + 5.5) / 0.6) ** 2)))
    for noise_level in (0.02, 0.005, 0.001):
        d = exact + noise_level * exact.max() * np.random.default_rng(1).standard_normal(len(t))
        solver = CSolver(
            h,
            d[None],
            intervals=True,
            noise="gaussian",
            nonneg="true",
            prior="diff2",
            ends="zero",
            grid="log:1e-4:10:100",
        )
        varinv_time = measure_seconds(solver)
        nnls_time = measure_seconds(partial(solve_nnls_path, h, d))
        ratio = nnls_time / varinv_time
        print_row(
            f"{noise_level:.1%}",
            format_time(varinv_time),
            format_time(nnls_time),
            mark_if_missed(f"{ratio:.3g}", ratio >= 5),
        )


def measure_size_scaling() -> None:
    print_header("Bounds and total variation on a blur of width 0.03", "Problem", "diff2", "diff2, non-negative", "tv")
    cases = [{"prior": "diff2"}, {"prior": "diff2", "nonneg": "true"}, {"prior": "tv"}]
    for m in (50, 200, 500, 1000):
        h = make_matrix("blur0.03", 2 * m, m)
        solvers = [CSolver(h, simulate_data(h), intervals=True, noise="gaussian", **options) for options in cases]
        print_row(f"{2 * m}×{m}", *(format_time(measure_seconds(solver)) for solver in solvers))
