"""Gaussian noise: speed against scikit-learn and GSL, the cost of options, memory and accuracy."""

import ctypes
import multiprocessing
from functools import partial
from pathlib import Path

import numpy as np
import varinv
from harness import (
    Array,
    CSolver,
    format_time,
    get_pointer,
    library,
    make_matrix,
    mark_if_missed,
    measure_seconds,
    print_header,
    print_row,
    read_memory_bytes,
    simulate_data,
)
from scipy.linalg import svd
from sklearn.linear_model import BayesianRidge

# Kind, rows, columns, and the target speed-up over BayesianRidge.
PROBLEMS = [
    ("gravity", 4000, 2000, 100),
    ("shaw", 4000, 2000, 100),
    ("blur0.01", 4000, 2000, 12),
    ("abel", 4000, 2000, 5),
    ("random", 4000, 2000, 5),
    ("abel", 2000, 4000, 5),
    ("random", 2000, 4000, 5),
    ("gravity", 100_000, 200, 20),
    ("gravity", 400, 200, 10),
    ("random", 400, 200, 10),
    ("gravity", 80, 21, 10),
]
GSL_WORK_LIMIT = 5e9  # rows * columns^2; its SVD takes minutes beyond this


def solve_bayesian_ridge(h: Array, d: Array) -> tuple[Array, Array]:
    fit = BayesianRidge(fit_intercept=False).fit(h, d)
    return fit.coef_, np.sqrt(np.diag(fit.sigma_))


def time_gsl(h: Array, d: Array) -> float:
    mean = np.empty(h.shape[1])
    arguments = get_pointer(h), *map(ctypes.c_size_t, h.shape), get_pointer(d), get_pointer(mean)
    return measure_seconds(partial(library.solve_gsl, *arguments))


def compare_with_peers() -> None:
    print_header("Against the peers", "Problem", "Engine", "varinv", "BayesianRidge", "Ratio", "Target", "GSL", "Ratio")
    for kind, n, m, target in PROBLEMS:
        h = make_matrix(kind, n, m)
        data = simulate_data(h)
        solver = CSolver(h, data, noise="gaussian", prior="identity")
        varinv_time = measure_seconds(solver)
        ridge_time = measure_seconds(partial(solve_bayesian_ridge, h, data[0]))
        gsl_cells = "", ""
        if n >= m and (n * m * m < GSL_WORK_LIMIT or kind == "gravity"):
            gsl_time = time_gsl(h, data[0])
            gsl_cells = format_time(gsl_time), f"{gsl_time / varinv_time:.0f}"
        ratio = ridge_time / varinv_time
        print_row(
            f"{n}×{m} {kind}",
            solver.engine.decode(),
            format_time(varinv_time),
            format_time(ridge_time),
            mark_if_missed(f"{ratio:.3g}", ratio >= target),
            target,
            *gsl_cells,
        )


def solve_in_python(h: Array, d: Array) -> tuple[Array, Array]:
    result = varinv.solve(h, d, noise="gaussian", prior="identity")
    return result.mean, result.sd


def time_python_interface() -> None:
    print_header("Through Python", "Problem", "C", "Python", "BayesianRidge", "Ratio", "Target")
    for kind, n, m, target in PROBLEMS:
        h = make_matrix(kind, n, m)
        data = simulate_data(h)
        c_time = measure_seconds(CSolver(h, data, noise="gaussian", prior="identity"))
        python_time = measure_seconds(partial(solve_in_python, h, data[0]))
        ridge_time = measure_seconds(partial(solve_bayesian_ridge, h, data[0]))
        ratio = ridge_time / python_time
        time_cells = map(format_time, (c_time, python_time, ridge_time))
        print_row(f"{n}×{m} {kind}", *time_cells, mark_if_missed(f"{ratio:.3g}", ratio >= target), target)


def time_options() -> None:
    print_header(
        "The cost of options", "Problem", "identity", "diff2 (at most 1.5 times)", "1000 sets (at most 20 times)"
    )
    for kind, n, m, _ in PROBLEMS:
        h = make_matrix(kind, n, m)
        data = simulate_data(h, set_count=1000)
        baseline_time = measure_seconds(CSolver(h, data[:1], noise="gaussian", prior="identity"))
        diff2_ratio = measure_seconds(CSolver(h, data[:1], noise="gaussian", prior="diff2")) / baseline_time
        batch_ratio = measure_seconds(CSolver(h, data, noise="gaussian", prior="identity")) / baseline_time
        print_row(
            f"{n}×{m} {kind}",
            format_time(baseline_time),
            mark_if_missed(f"{diff2_ratio:.2f}", diff2_ratio <= 1.5),
            mark_if_missed(f"{batch_ratio:.3g}", batch_ratio <= 20),
        )


def measure_relative_peak_memory(kind: str, n: int, m: int, prior: str) -> tuple[str, float]:
    """The engine, and the peak memory of a solve as a multiple of H's, H included."""
    h = make_matrix(kind, n, m)
    solver = CSolver(h, simulate_data(h), noise="gaussian", prior=prior)
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    initial_bytes = read_memory_bytes("VmRSS")
    solver()
    return solver.engine.decode(), 1 + (read_memory_bytes("VmHWM") - initial_bytes) / h.nbytes


def measure_memory() -> None:
    print_header("Peak memory over H's, H included", "Problem", "identity", "diff2")
    for kind, n, m, _ in PROBLEMS:
        if n * m < 1e6:
            continue
        cells = []
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            for prior in ("identity", "diff2"):
                engine, peak = pool.apply(measure_relative_peak_memory, (kind, n, m, prior))
                limit = 2.5 if engine == "dense" else 1.5
                cells.append(mark_if_missed(f"{peak:.2f} on {engine}", peak <= limit))
        print_row(f"{n}×{m} {kind}", *cells)


def compute_reference_moments(u: Array, s: Array, vt: Array, d: Array) -> tuple[Array, Array]:
    """The posterior mean and sd under the identity prior, from the SVD of H and a fine quadrature in log eta."""
    n, rank, m = len(d), len(s), len(vt)
    coefficients = u.T @ d
    orthogonal_misfit = np.sum((d - u @ coefficients) ** 2) if n > rank else 0
    fits_exactly = n == rank and s[-1] > 1e-13 * s[0]
    min_eta = s[-1] ** 2 / 100 if fits_exactly else 1e-29 * s[0] ** 2
    eta = np.exp(np.arange(np.log(min_eta), np.log(1e4 * s[0] ** 2), 0.01))[:, None]
    objective = orthogonal_misfit + np.sum(coefficients**2 * eta / (s**2 + eta), axis=1)
    log_density = -np.sum(np.log1p(s**2 / eta), axis=1) / 2 - n / 2 * np.log(objective)

    significant = log_density > log_density.max() - 30
    eta, objective = eta[significant], objective[significant]
    weights = np.exp(log_density[significant] - log_density.max())
    weights /= weights.sum()
    conditional_means = (s * coefficients / (s**2 + eta)) @ vt[:rank]
    mean = weights @ conditional_means
    within_variance = (weights * objective / (n - 2)) @ (1 / (np.pad(s, (0, m - rank)) ** 2 + eta)) @ vt**2
    between_variance = weights @ (conditional_means - mean) ** 2
    return mean, np.sqrt(within_variance + between_variance)


def measure_accuracy() -> None:
    noise_levels = [1e-1, 1e-2, 1e-4, 1e-6, 1e-8, 1e-10]
    print_header(
        "Largest difference from a full SVD in mean or sd, in sds (at most 0.01)",
        "Problem",
        *(f"noise {level:g}" for level in noise_levels),
    )
    for kind, n, m, _ in PROBLEMS:
        h = make_matrix(kind, n, m)
        u, s, vt = svd(h, full_matrices=n < m)
        cells = []
        for noise_level in noise_levels:
            data = simulate_data(h, noise_level)
            solver = CSolver(h, data, noise="gaussian", prior="identity")
            solver()
            mean, sd = compute_reference_moments(u, s, vt, data[0])
            error = float(max(np.max(np.abs(solver.mean - mean) / sd), np.max(np.abs(solver.sd / sd - 1))))
            cells.append(mark_if_missed(f"{error:.0e}", error <= 0.01))
        print_row(f"{n}×{m} {kind}", *cells)
