"""The default priors: error and coverage against known truths, and speed, beside the usual tools."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import deerlab
import numpy as np
import varinv
from bounded import solve_nnls_path
from harness import (
    Array,
    format_time,
    make_matrix,
    make_midpoints,
    mark_if_missed,
    measure_seconds,
    print_header,
    print_row,
    simulate_data,
)
from numpy.typing import NDArray
from scipy import linalg, optimize, signal, special
from sklearn.linear_model import ARDRegression, BayesianRidge

REPLICATE_COUNT = 3
CELL_COUNT = 100
SUBCELL_COUNT = 10
ERROR_OFFSET = 0.005  # It keeps a nearly exact fit from dominating the geometric mean.
DEER_TIMES = np.linspace(0, 4, 200)
DEER_RANGE = (1.5, 7.0)

Kernel = Callable[[Array], Array]  # From positions in (0, 1) to a matrix with a column for each.
Truth = Callable[[Array], Array]


@dataclass
class Problem:
    matrix: Array
    truth: Array
    data: Array  # A row for each replicate.
    nonneg: bool


@dataclass
class Estimates:
    """Each array has a row for each replicate. A method without intervals has no limits."""

    mean: Array
    lower: Array | None = None
    upper: Array | None = None


def make_problem(kernel: Kernel, truth: Truth, noise_level: float, seed: int, *, nonneg: bool = False) -> Problem:
    """The data come from a finer grid than the matrix, so that the truth's features lie between cells."""
    fine_grid = make_midpoints(CELL_COUNT * SUBCELL_COUNT)
    fine_matrix, fine_truth = kernel(fine_grid) / len(fine_grid), truth(fine_grid)
    exact = fine_matrix @ fine_truth
    noise = np.random.default_rng(seed).standard_normal((REPLICATE_COUNT, len(exact)))
    return Problem(
        matrix=fine_matrix.reshape(-1, CELL_COUNT, SUBCELL_COUNT).sum(axis=2),
        truth=fine_truth.reshape(CELL_COUNT, SUBCELL_COUNT).mean(axis=1),
        data=exact + noise_level * abs(exact).max() * noise,
        nonneg=nonneg,
    )


def evaluate_peaks(peaks: list[tuple[float, float, float]], x: Array) -> Array:
    """A sum of Gaussian peaks, each given as (height, centre, sd)."""
    terms = [height * np.exp(-(((x - centre) / sd) ** 2) / 2) for height, centre, sd in peaks]
    return np.asarray(np.sum(terms, axis=0))


def evaluate_blur_kernel(x: Array) -> Array:
    return np.asarray(np.exp(-(((make_midpoints(200)[:, None] - x) / 0.02) ** 2) / 2))


def evaluate_steps(x: Array) -> Array:
    return np.asarray(1.0 * (abs(x - 0.3037) < 0.12) + 0.5 * (abs(x - 0.7114) < 0.15))


def evaluate_dipolar_kernel(x: Array) -> Array:
    distance = DEER_RANGE[0] + x * (DEER_RANGE[1] - DEER_RANGE[0])
    phase = np.maximum(2 * np.pi * 52.04 * DEER_TIMES[:, None] / distance**3, 1e-12)
    argument = np.sqrt(6 * phase / np.pi)
    sine, cosine = special.fresnel(argument)
    return np.asarray((np.cos(phase) * cosine + np.sin(phase) * sine) / argument)


def generate_classical_problems() -> Iterator[Problem]:
    """Shaw, Phillips, gravity, deriv2, Baart, and Fox and Goodwin, with 1% noise."""
    s, pi = make_midpoints(200)[:, None], np.pi
    equations: list[tuple[Kernel, Truth]] = [
        (
            lambda x: ((np.sin(pi * s) + np.sin(pi * x)) * np.sinc(np.cos(pi * s) + np.cos(pi * x))) ** 2,
            partial(evaluate_peaks, [(2, 0.755, 0.092), (1, 0.341, 0.159)]),
        ),
        (
            lambda x: (abs(s - x) < 0.25) * (1 + np.cos(4 * pi * (s - x))),
            lambda x: (abs(x - 0.5) < 0.25) * (1 + np.cos(4 * pi * x)),
        ),
        (lambda x: (0.0625 + (s - x) ** 2) ** -1.5, lambda x: np.sin(pi * x) + 0.5 * np.sin(2 * pi * x)),
        (lambda x: np.minimum(s, x) - s * x, np.exp),
        (lambda x: np.exp(pi / 2 * s * np.cos(pi * x)), lambda x: np.sin(pi * x)),
        (lambda x: np.hypot(s, x), lambda x: x * (1.5 - x)),
    ]
    for seed, (kernel, truth) in enumerate(equations):
        yield make_problem(kernel, truth, 0.01, seed)


def generate_blur_problems() -> Iterator[Problem]:
    """A blur with an sd of two cells, and 1% noise."""
    truths: list[Truth] = [
        evaluate_steps,
        partial(evaluate_peaks, [(1, 0.131, 0.004), (0.6, 0.318, 0.004), (0.8, 0.377, 0.004), (0.9, 0.814, 0.004)]),
        partial(evaluate_peaks, [(1, 0.35, 0.12), (2, 0.753, 0.01)]),
        lambda x: 4 * np.sin(4 * np.pi * x) - np.sign(x - 0.303) - np.sign(0.726 - x),
        lambda x: (2.37 * x + 0.21) % 1,
        lambda x: np.sqrt(x * (1 - x)) * np.sin(2.1 * np.pi / (x + 0.05)),
    ]
    for seed, truth in enumerate(truths):
        yield make_problem(evaluate_blur_kernel, truth, 0.01, seed)


def generate_distributions(kernel: Kernel, noise_level: float) -> Iterator[Problem]:
    """One peak, two close ones, a narrow and a broad one, and two shapes that are no sum of Gaussian peaks."""
    truths: list[Truth] = [
        partial(evaluate_peaks, [(1, 0.413, 0.06)]),
        partial(evaluate_peaks, [(1, 0.351, 0.022), (1, 0.467, 0.022)]),
        partial(evaluate_peaks, [(1, 0.353, 0.07), (2, 0.618, 0.015)]),
        lambda x: np.maximum(x - 0.213, 0) ** 2 * np.exp(-(x - 0.213) / 0.05),
        lambda x: 1 / np.cosh((x - 0.452) / 0.04),
    ]
    for seed, truth in enumerate(truths):
        yield make_problem(kernel, truth, noise_level, seed, nonneg=True)


def evaluate_decay_kernel(x: Array) -> Array:
    return np.asarray(np.exp(-np.arange(1.0, 1001)[:, None] / (0.5 * 8000**x)))


def solve_tikhonov_path(problem: Problem, d: Array, order: int) -> list[tuple[Array, float]]:
    """The solution and its GCV score at weights a quarter of a decade apart, or half a decade within bounds."""
    basis, triangle = linalg.qr(problem.matrix / linalg.norm(problem.matrix, 2), mode="economic")
    target = basis.T @ d / linalg.norm(problem.matrix, 2)
    penalty = np.diff(np.eye(CELL_COUNT), order, axis=0)
    rhs, path = np.pad(target, (0, len(penalty))), []
    for weight in 10 ** np.arange(-9, 2 if problem.nonneg else 8, 0.5 if problem.nonneg else 0.25):
        stacked = np.vstack([triangle, np.sqrt(weight) * penalty])
        if problem.nonneg:
            x = optimize.nnls(stacked, rhs, maxiter=10000)[0]
            dof = np.sum(linalg.qr(stacked[:, x > 0], mode="economic")[0][: len(triangle)] ** 2)
        else:
            orthogonal, factor = linalg.qr(stacked, mode="economic")
            x, dof = linalg.solve_triangular(factor, orthogonal.T @ rhs), np.sum(orthogonal[: len(triangle)] ** 2)
        path.append((x, float(np.sum((d - problem.matrix @ x) ** 2) / (len(d) - dof) ** 2)))
    return path


def fit_oracle(problem: Problem) -> Estimates:
    """Tikhonov regularisation with the weight and the order that minimise the error."""
    means = []
    for d in problem.data:
        solutions = [x for order in range(3) for x, _ in solve_tikhonov_path(problem, d, order)]
        means.append(min(solutions, key=lambda x: float(linalg.norm(x - problem.truth))))
    return Estimates(np.array(means))


def fit_gcv(problem: Problem) -> Estimates:
    paths = [solve_tikhonov_path(problem, d, 2) for d in problem.data]
    return Estimates(np.array([min(path, key=lambda point: point[1])[0] for path in paths]))


def solve_with_intervals(matrix: Array, d: Array, *, nonneg: bool = False) -> list[Array | None]:
    result = varinv.solve(matrix, d, nonneg=nonneg)
    return [result.mean, result.lower, result.upper]


def fit_varinv(problem: Problem) -> Estimates:
    fits = [solve_with_intervals(problem.matrix, d, nonneg=problem.nonneg) for d in problem.data]
    return Estimates(*np.swapaxes(np.array(fits), 0, 1))


def make_normal_estimates(mean: Array, sd: Array) -> Estimates:
    return Estimates(mean, mean - 1.96 * sd, mean + 1.96 * sd)


def run_mgcv(basis: str, problem: Problem) -> tuple[Estimates, float]:
    """Returns the estimates, and the median time of one fit inside R."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        np.savetxt(directory / "H.txt", problem.matrix)
        np.savetxt(directory / "d.txt", problem.data.T)
        subprocess.run(["Rscript", Path(__file__).with_name("mgcv.R"), directory, basis], check=True)
        mean, sd, seconds = (np.loadtxt(directory / f"{field}.txt") for field in ("mean", "sd", "seconds"))
    return make_normal_estimates(mean, sd), float(np.median(seconds))


def fit_ard(problem: Problem) -> Estimates:
    """The data and the matrix are scaled to order 1, which the estimator's defaults assume."""
    means, sds = np.zeros((2, len(problem.data), CELL_COUNT))
    matrix_unit = linalg.norm(problem.matrix, 2)
    for mean, sd, d in zip(means, sds, problem.data, strict=True):
        model = ARDRegression(fit_intercept=False).fit(problem.matrix / matrix_unit, d / abs(d).max())
        unit = abs(d).max() / matrix_unit
        mean[:] = unit * model.coef_
        sd[model.lambda_ < model.threshold_lambda] = unit * np.sqrt(np.diag(model.sigma_))
    return make_normal_estimates(means, sds)


def run_deerlab(problem: Problem, d: Array) -> list[Array]:
    """DeerLab's non-parametric fit with its default regularisation, on the problem's own matrix."""
    unit = abs(d).max() / problem.matrix.max()
    fit = deerlab.snlls(d / abs(d).max(), problem.matrix / problem.matrix.max(), lbl=np.zeros(CELL_COUNT), reg=True)
    return [unit * fit.lin, *(unit * fit.linUncert.ci(95).T)]


def fit_deerlab(problem: Problem) -> Estimates:
    return Estimates(*np.swapaxes(np.array([run_deerlab(problem, d) for d in problem.data]), 0, 1))


def find_features(truth: Array) -> NDArray[np.intp]:
    """The indices within one cell of a prominent maximum, or beside a jump of over 15% of the range."""
    maxima = signal.find_peaks(truth, prominence=0.1 * np.ptp(truth), plateau_size=(1, 2))[0]
    jumps = np.flatnonzero(abs(np.diff(truth)) > 0.15 * np.ptp(truth))
    return np.unique(np.concatenate([maxima - 1, maxima, maxima + 1, jumps, jumps + 1]))


def format_coverage(problems: list[Problem], fits: list[Estimates]) -> list[str]:
    """Overall, and at the features. Within bounds, 1% of the truth's maximum counts as zero."""
    overall, at_features = [], []
    for problem, fit in zip(problems, fits, strict=True):
        if fit.lower is None or fit.upper is None:
            return ["", ""]
        zero = 0.01 * problem.truth.max() if problem.nonneg else -np.inf
        is_covered = (fit.lower <= np.maximum(problem.truth, zero)) & (problem.truth <= np.maximum(fit.upper, zero))
        overall.append(is_covered.mean())
        if (features := find_features(problem.truth)).size:
            at_features.append(is_covered[:, features].mean())
    return [f"{np.mean(values):.0%}" for values in (overall, at_features)]


def compute_errors(problems: list[Problem], fits: list[Estimates]) -> Array:
    pairs = zip(problems, fits, strict=True)
    return np.array([linalg.norm(fit.mean - p.truth, axis=1) / linalg.norm(p.truth) for p, fit in pairs])


def compare_accuracy() -> None:
    Method = Callable[[Problem], Estimates]
    signed_peers: dict[str, Method] = {
        "mgcv, REML": lambda problem: run_mgcv("ps", problem)[0],
        "mgcv, adaptive": lambda problem: run_mgcv("ad", problem)[0],
        "ARDRegression": fit_ard,
    }
    families: list[tuple[str, Iterator[Problem], dict[str, Method]]] = [
        ("Classical", generate_classical_problems(), signed_peers),
        ("Edges and peaks", generate_blur_problems(), signed_peers),
        ("Decay", generate_distributions(evaluate_decay_kernel, 0.003), {"NNLS, GCV": fit_gcv}),
        ("DEER", generate_distributions(evaluate_dipolar_kernel, 0.02), {"NNLS, GCV": fit_gcv, "DeerLab": fit_deerlab}),
    ]
    columns = ["Problems", "Method", "Relative error", "Over the oracle's", "95% coverage", "At peaks and edges"]
    print_header("Error and coverage against the truth", *columns)
    for family, generator, peers in families:
        problems = list(generator)
        oracle_errors = None
        for name, method in ({"Oracle Tikhonov": fit_oracle, "varinv": fit_varinv} | peers).items():
            fits = [method(problem) for problem in problems]
            errors = compute_errors(problems, fits)
            oracle_errors = errors if oracle_errors is None else oracle_errors
            ratio = np.exp(np.mean(np.log((errors + ERROR_OFFSET) / (oracle_errors + ERROR_OFFSET))))
            print_row(family, name, f"{np.median(errors):.3f}", f"{ratio:.2f}", *format_coverage(problems, fits))


def print_speed(name: str, peer: str, solve: Callable[[], object], peer_seconds: float, target: float) -> None:
    seconds = measure_seconds(solve)
    ratio = mark_if_missed(f"{peer_seconds / seconds:.3g}", peer_seconds >= target * seconds)
    print_row(name, format_time(seconds), peer, format_time(peer_seconds), ratio, target)


def compare_default_speed() -> None:
    print_header("Default options, with intervals", "Problem", "varinv", "Peer", "Its time", "Ratio", "At least")
    for name, kind, target in (("4000×2000, ill-posed", "gravity", 30), ("4000×2000, full rank", "random", 2)):
        h = make_matrix(kind, 4000, 2000)
        d = simulate_data(h)[0]
        if kind == "random":
            d = h @ np.random.default_rng(2).standard_normal(2000) + np.random.default_rng(3).standard_normal(4000)
        seconds = measure_seconds(partial(BayesianRidge(fit_intercept=False).fit, h, d), budget=0.5)
        print_speed(name, "BayesianRidge", partial(solve_with_intervals, h, d), seconds, target)
    for name, peer, basis, problem in (
        ("200×100, smooth", "mgcv, REML", "ps", list(generate_classical_problems())[2]),
        ("200×100, steps", "mgcv, adaptive", "ad", next(generate_blur_problems())),
    ):
        solve = partial(solve_with_intervals, problem.matrix, problem.data[0])
        print_speed(name, peer, solve, run_mgcv(basis, problem)[1], 10)
    decay = make_problem(
        lambda x: np.exp(-np.arange(1.0, 2501)[:, None] / (0.5 * 20000**x)),
        partial(evaluate_peaks, [(1, 0.353, 0.06), (1.3, 0.618, 0.03)]),
        0.003,
        1,
    )
    solve = partial(solve_with_intervals, decay.matrix, decay.data[0], nonneg=True)
    seconds = measure_seconds(partial(solve_nnls_path, decay.matrix * CELL_COUNT / 10, decay.data[0]))
    print_speed("2500×100 decay", "30 solves of nnls", solve, seconds, 10)
    deer = list(generate_distributions(evaluate_dipolar_kernel, 0.02))[1]
    solve = partial(solve_with_intervals, deer.matrix, deer.data[0], nonneg=True)
    print_speed("200×100 DEER", "DeerLab", solve, measure_seconds(partial(run_deerlab, deer, deer.data[0])), 10)
