"""The automatic choice of noise, against a fit that is told the true noise: accuracy, coverage and cost."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import varinv
from harness import Array, format_time, make_midpoints, mark_if_missed, print_header, print_row
from scipy import signal

SET_COUNT = 200
ROW_COUNT = 100
T = make_midpoints(ROW_COUNT)
X = make_midpoints(40)
BLUR = np.exp(-0.5 * ((T[:, None] - X) / 0.03) ** 2) / (0.03 * np.sqrt(2 * np.pi) * len(X))
FORMULA = "d ~ a*exp(-0.5*((t-m)/s)^2)+b"


@dataclass
class Model:
    """A problem whose largest exact datum is about `peak`."""

    get_truth: Callable[[float], Array]
    predict: Callable[[Array], Array]
    solve: Callable[..., Any]
    normalise_error: Callable[[Array, Array], float]


def solve_blur(data: Array, _: float, **options: Any) -> Any:
    return varinv.solve(BLUR, data, **options)


def fit_peak(data: Array, peak: float, **options: Any) -> Any:
    start = {"a": 0.8 * peak, "m": 0.42, "s": 0.1, "b": 0.1 * peak}
    columns = {"t": T, "d": data}
    if "sigma" in options:
        columns["sd"] = options.pop("sigma")
        options["columns"] = "sigma=sd"
    return varinv.fit(FORMULA, columns, start, **options)


MODELS = {
    "linear": Model(
        get_truth=lambda peak: (
            peak * (0.05 + np.exp(-0.5 * ((X - 0.35) / 0.08) ** 2) + 0.3 / np.cosh((X - 0.75) / 0.05))
        ),
        predict=lambda truth: BLUR @ truth,
        solve=solve_blur,
        normalise_error=lambda error, truth: float(np.linalg.norm(error) / np.linalg.norm(truth)),
    ),
    "nonlinear": Model(
        get_truth=lambda peak: np.array([0.95 * peak, 0.4, 0.08, 0.05 * peak]),
        predict=lambda truth: truth[0] * np.exp(-0.5 * ((T - truth[1]) / truth[2]) ** 2) + truth[3],
        solve=fit_peak,
        normalise_error=lambda error, truth: float(np.linalg.norm(error / truth[[0, 2, 2, 0]])),
    ),
}


@dataclass
class DataSet:
    """`options` and `informed_data` tell a fit the true noise. `named_options` name its model, without its values."""

    data: Array
    options: dict[str, Any]
    named_options: dict[str, Any] = field(default_factory=dict)
    informed_data: Array | None = None


def simulate_gaussian(rng: np.random.Generator, exact: Array, sd: Array, scale_model: str) -> DataSet:
    data = exact + sd * rng.standard_normal(ROW_COUNT)
    return DataSet(data, {"noise": "gaussian", "sigma": sd}, {"noise": "gaussian", "scale_model": scale_model})


def simulate_skew_t(rng: np.random.Generator, exact: Array, alpha: float, mode: float) -> DataSet:
    normals = rng.standard_normal((2, ROW_COUNT))
    errors = (alpha * abs(normals[0]) + normals[1]) / np.hypot(1, alpha) / np.sqrt(rng.gamma(1.5, 1 / 1.5, ROW_COUNT))
    return DataSet(exact + 0.02 * (errors - mode), {"noise": "skew-t" if alpha else "t"})


def simulate_ar1(rng: np.random.Generator, exact: Array) -> DataSet:
    errors = signal.lfilter([0.6], [1, -0.8], rng.standard_normal(2 * ROW_COUNT))[ROW_COUNT:]
    return DataSet(exact + 0.02 * errors, {"noise": "gaussian", "correlation": "ar1"})


def simulate_counts(rng: np.random.Generator, exact: Array, outlier_count: int = 0) -> DataSet:
    counts = rng.poisson(exact).astype(float)
    is_outlier = rng.permutation(ROW_COUNT) < outlier_count
    excess = np.round(rng.uniform(0.5, 2, ROW_COUNT) * exact.max())
    return DataSet(counts + is_outlier * excess, {"noise": "poisson"}, {}, np.where(is_outlier, np.nan, counts))


# The largest exact datum, and the simulation.
NOISES: dict[str, tuple[float, Callable[[np.random.Generator, Array], DataSet]]] = {
    "constant": (1, lambda rng, exact: simulate_gaussian(rng, exact, np.full(ROW_COUNT, 0.02), "none")),
    "counts, peak 20": (20, simulate_counts),
    "counts, peak 20,000": (20000, simulate_counts),
    "proportional": (1, lambda rng, exact: simulate_gaussian(rng, exact, 0.05 * exact, "fitted")),
    "two levels": (1, lambda rng, exact: simulate_gaussian(rng, exact, np.where(T < 0.5, 0.005, 0.05), "smooth")),
    "t": (1, lambda rng, exact: simulate_skew_t(rng, exact, 0, 0)),
    "skew-t": (1, lambda rng, exact: simulate_skew_t(rng, exact, 4, 0.3727)),
    "AR(1)": (1, simulate_ar1),
    "counts, 10% outliers": (500, lambda rng, exact: simulate_counts(rng, exact, ROW_COUNT // 10)),
}


def time_solve(model: Model, data: Array, peak: float, options: dict[str, Any]) -> tuple[Any, float]:
    start = time.process_time()
    result = model.solve(data, peak, threads=1, **options)
    return result, time.process_time() - start


def measure_set(model: Model, peak: float, data_set: DataSet) -> dict[str, float]:
    truth = model.get_truth(peak)
    automatic, seconds = time_solve(model, data_set.data, peak, {})
    informed_data = data_set.data if data_set.informed_data is None else data_set.informed_data
    informed, named_seconds = time_solve(model, informed_data, peak, data_set.options)
    if data_set.named_options:
        named_seconds = time_solve(model, data_set.data, peak, data_set.named_options)[1]
    error = model.normalise_error(automatic.mean - truth, truth)
    informed_error = model.normalise_error(informed.mean - truth, truth)
    return {
        "coverage": float(np.mean((automatic.lower <= truth) & (truth <= automatic.upper))),
        "informed_coverage": float(np.mean((informed.lower <= truth) & (truth <= informed.upper))),
        "error": error,
        "informed_error": informed_error,
        "lost": error > max(0.5, 2 * informed_error),
        "warned": bool(automatic.warnings),
        "seconds": seconds,
        "named_seconds": named_seconds,
    }


def print_noise_row(model_name: str, noise_name: str, set_count: int) -> None:
    model, (peak, simulate) = MODELS[model_name], NOISES[noise_name]
    exact = model.predict(model.get_truth(peak))
    sets = [measure_set(model, peak, simulate(np.random.default_rng(seed), exact)) for seed in range(set_count)]
    mean = {key: np.mean([entry[key] for entry in sets]) for key in sets[0]}
    median = {key: np.median([entry[key] for entry in sets]) for key in sets[0]}
    error_ratio = median["error"] / median["informed_error"]
    cost_ratio = mean["seconds"] / mean["named_seconds"]
    print_row(
        model_name,
        noise_name,
        mark_if_missed(f"{mean['coverage']:.0%}", mean["coverage"] >= 0.9),
        f"{mean['informed_coverage']:.0%}",
        mark_if_missed(f"{error_ratio:.2f}", error_ratio <= 1.15),
        mark_if_missed(f"{mean['lost'] * set_count:.0f}", mean["lost"] == 0),
        f"{mean['warned']:.0%}",
        format_time(float(mean["seconds"])),
        mark_if_missed(f"{cost_ratio:.1f}", cost_ratio <= (1.5 if noise_name == "constant" else 3)),
    )


def measure_noise_selection() -> None:
    print_header(
        f"Default options on {SET_COUNT} data sets of each true noise",
        *("Model", "True noise", "Coverage", "Informed coverage", "Error / informed", "Lost", "Warned"),
        *("CPU time", "Time / named"),
    )
    for model_name in MODELS:
        for noise_name in NOISES:
            print_noise_row(model_name, noise_name, SET_COUNT)
