"""The instrument kernels: coverage on simulated measurements, and speed against DeerLab and SciPy."""

import resource
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import varinv
from harness import COMMAND, Array, format_time, mark_if_missed, measure_seconds, print_header, print_row
from scipy import optimize, signal, special, stats

# The options of `varinv.solve`, the true derived quantities, and the true peak positions.
Case = tuple[dict[str, Any], dict[str, float], list[float]]

OPTICS = {"temperature": 297.93, "viscosity": 0.89476, "refractive_index": 1.332, "wavelength": 632.8, "angle": 90}
RADIUS_TIMES_RATE = 85.32  # nm/ms, for OPTICS


def make_mixture(nodes: Array, centres: list[float], widths: Array, rng: np.random.Generator) -> Array:
    """Weights on `nodes` that sum to 1: a Gaussian for each centre, each with at least a quarter of the area."""
    areas = rng.uniform(1, 3, len(centres))
    weights = stats.norm.pdf(nodes[:, None], centres, widths) @ areas
    return np.asarray(weights / weights.sum())


def simulate_dls(rng: np.random.Generator) -> Case:
    """A multiple-tau correlator, whose noise falls with the lag."""
    t, log_radius = np.geomspace(2e-4, 1e3, 180), np.linspace(-1, 9, 800)
    first = rng.uniform(2, 4.5)
    centres = [first, first + rng.uniform(1.8, 2.5)][: rng.integers(1, 3)]
    weights = make_mixture(log_radius, centres, rng.uniform(0.12, 0.35, len(centres)), rng)
    rate = RADIUS_TIMES_RATE * np.exp(-log_radius)
    beta, background = rng.uniform(0.4, 0.95), rng.normal(0, 0.002)
    exact = background + beta * (np.exp(-np.outer(t, rate)) @ weights) ** 2
    d = exact + 1e-3 * np.sqrt(1 + 0.005 / t) * rng.standard_normal(len(t))
    truth: dict[str, Any] = {
        "z_average": RADIUS_TIMES_RATE / (weights @ rate),
        "pdi": (weights @ rate**2) / (weights @ rate) ** 2 - 1,
        "log_mean": np.exp(weights @ log_radius),
        "beta": beta,
        "background": background,
    }
    return {"kernel": "dls", "t": t, "d": d, **OPTICS}, truth, list(np.exp(centres))


def make_dipolar_matrix(t: Array, distance: Array) -> Array:
    phase = 326.98 * np.maximum(np.abs(t)[:, None], 1e-12) / distance**3
    kappa = np.sqrt(6 * phase / np.pi)
    sine, cosine = special.fresnel(kappa)
    return np.asarray((cosine * np.cos(phase) + sine * np.sin(phase)) / kappa)


DEER_DISTANCES = np.linspace(1.5, 7, 551)


def simulate_deer_trace(rng: np.random.Generator) -> tuple[Case, Array]:
    """Also returns the true weights on DEER_DISTANCES."""
    t, first = 0.016 * np.arange(260), rng.uniform(2.5, 3.6)
    centres = [first, first + rng.uniform(1, 1.3)][: rng.integers(1, 3)]
    weights = make_mixture(DEER_DISTANCES, centres, rng.uniform(0.1, 0.28, len(centres)), rng)
    depth, zero_time, rate = rng.uniform(0.2, 0.5), rng.uniform(0.1, 0.3), rng.uniform(0.02, 0.2)
    form_factor = 1 - depth + depth * make_dipolar_matrix(t - zero_time, DEER_DISTANCES) @ weights
    d = form_factor * np.exp(-rate * np.abs(t - zero_time)) + 0.005 * rng.standard_normal(len(t))
    mean = weights @ DEER_DISTANCES
    truth: dict[str, Any] = {"mean": mean, "sd": np.sqrt(weights @ (DEER_DISTANCES - mean) ** 2), "depth": depth}
    truth |= {"zero_time": zero_time, "background_rate": rate}
    return ({"kernel": "deer", "t": t, "d": d}, truth, centres), weights


def simulate_deer(rng: np.random.Generator) -> Case:
    return simulate_deer_trace(rng)[0]


def simulate_lifetimes(rng: np.random.Generator) -> Case:
    """Photon counts with a dark level, convolved on a grid 10 times finer than the channels."""
    fine, log_lifetime = 0.005 * np.arange(5000), np.linspace(-3, 4, 141)
    first, shift, background = rng.uniform(-0.7, 0.3), rng.uniform(-0.05, 0.05), rng.uniform(2, 20)
    centres = [first, first + rng.uniform(1.3, 1.8)][: rng.integers(1, 3)]
    weights = make_mixture(log_lifetime, centres, rng.uniform(0.1, 0.25, len(centres)), rng)
    decay = 1e4 * np.exp(-fine[:, None] / np.exp(log_lifetime)) @ weights
    decay[0] /= 2
    exact = 0.005 * signal.fftconvolve(decay, stats.norm.pdf(fine, 2 + shift, 0.15))[:5000:10]
    t = fine[::10]
    options = {"kernel": "decay", "t": t, "d": rng.poisson(exact + background), "irf": stats.norm.pdf(t, 2, 0.15)}
    truth: dict[str, Any] = {
        "area": 1e4,
        "log_mean": np.exp(weights @ log_lifetime),
        "shift": shift,
        "background": background,
    }
    return options, truth, list(np.exp(centres))


def simulate_saxs(rng: np.random.Generator) -> Case:
    """An ellipsoid of revolution; half of them lie on a flat background."""
    q, cosine = np.linspace(0.008, 0.3, 300), (np.arange(200) + 0.5) / 200
    radius, ratio = rng.uniform(18, 35), rng.uniform(0.6, 1.8)
    u = np.outer(q, radius * np.sqrt(1 + (ratio**2 - 1) * cosine**2))
    exact = np.mean((3 * special.spherical_jn(1, u) / u) ** 2, axis=1) + rng.choice([0, 0.005])
    sigma = 0.01 * np.sqrt(exact + 0.01)
    options = {"kernel": "saxs", "t": q, "d": exact + sigma * rng.standard_normal(300), "sigma": sigma}
    return options, {"rg": radius * np.sqrt((2 + ratio**2) / 5), "i0": 1, "dmax": 2 * radius * max(ratio, 1)}, []


def simulate_two_axes(kernel: str, rng: np.random.Generator, shape: tuple[int, int] = (24, 500)) -> Case:
    """One or two tilted peaks, with a signal-to-noise ratio of 300 in each echo."""
    t, t2 = np.geomspace(1, 5000, shape[0]), np.linspace(1000 / shape[1], 1000, shape[1])
    u, v = np.meshgrid(np.linspace(0, 9, 120), np.linspace(0, 8, 120), indexing="ij")
    first = rng.uniform(2.8, 3.6)
    centres = [first, first + rng.uniform(1.7, 2.2)][: rng.integers(1, 3)]
    weights = np.zeros_like(u)
    for centre in centres:
        along = stats.norm.pdf(v, centre, rng.uniform(0.2, 0.45))
        across = stats.norm.pdf(u - rng.uniform(0, 1) * (v - centre), centre + 0.7, rng.uniform(0.15, 0.3))
        weights += rng.uniform(1, 3) * along * across
    weights /= weights.sum()
    sign = -1 if kernel == "dt2" else 1  # A diffusion coefficient is a rate.
    truth: dict[str, Any] = {
        "area": 1,
        "log_mean": np.exp(sign * np.sum(weights * u)),
        "log_mean2": np.exp(np.sum(weights * v)),
    }
    first_kernel = np.exp(-t[:, None] / np.exp(u[:, 0]))
    if kernel == "t1t2":
        truth["c"] = rng.uniform(1.7, 2)
        first_kernel = 1 - truth["c"] * first_kernel
    d = first_kernel @ weights @ np.exp(-t2 / np.exp(v[0])[:, None]) + rng.standard_normal(shape) / 300
    return {"kernel": kernel, "t": t, "t2": t2, "d": d}, truth, list(np.exp(sign * (np.array(centres) + 0.7)))


SIMULATORS: dict[str, Callable[[np.random.Generator], Case]] = {
    "dls": simulate_dls,
    "deer": simulate_deer,
    "decay --irf": simulate_lifetimes,
    "saxs": simulate_saxs,
    **{kernel: partial(simulate_two_axes, kernel) for kernel in ("t1t2", "t2t2", "dt2")},
}


def has_false_peak(derived: Any, positions: list[float]) -> bool:
    """True if the peaks with a probability above 0.9 outnumber the true ones."""
    count = sum(name.endswith("_probability") and derived[name].mean > 0.9 for name in derived)
    return bool(count > max(len(positions), 1))


def measure_coverage(set_count: int = 100, names: tuple[str, ...] = tuple(SIMULATORS)) -> None:
    columns = "Kernel", "Coverage of 95% intervals", "Each quantity", "Sets with a false peak", "CPU time: median, most"
    print_header(f"Instrument kernels on {set_count} simulated sets", *columns)
    for name in names:
        covered: dict[str, list[bool]] = {}
        false_count, seconds = 0, []
        for seed in range(set_count):
            options, truth, positions = SIMULATORS[name](np.random.default_rng(seed))
            start = time.process_time()
            derived = varinv.solve(**options, threads=1).derived
            seconds.append(time.process_time() - start)
            false_count += has_false_peak(derived, positions)
            for key, value in truth.items():
                covered.setdefault(key, []).append(key in derived and derived[key].lower <= value <= derived[key].upper)
        coverage = np.mean(list(covered.values()))
        print_row(
            name,
            mark_if_missed(f"{coverage:.0%}", coverage >= 0.88),
            ", ".join(f"{key} {np.mean(flags):.0%}" for key, flags in covered.items()),
            mark_if_missed(f"{false_count / set_count:.0%}", false_count <= 0.05 * set_count),
            f"{format_time(float(np.median(seconds)))}, {format_time(max(seconds))}",
        )


def measure_distance_error(distance: Array, density: Array, weights: Array) -> float:
    """The relative L2 error of a density, on DEER_DISTANCES."""
    estimate = np.interp(DEER_DISTANCES, distance, density, left=0, right=0)
    return float(np.linalg.norm(estimate / estimate.sum() - weights) / np.linalg.norm(weights))


def compare_with_deerlab(set_count: int = 10) -> None:
    """DeerLab fits its default model, with the zero time, depth and background free, on the same grid."""
    import deerlab  # noqa: PLC0415  Only this section needs it.

    rows = []
    for seed in range(set_count):
        (options, _, _), weights = simulate_deer_trace(np.random.default_rng(seed))
        start = time.perf_counter()
        result = varinv.solve(**options)
        _ = result.lower, result.derived
        middle = time.perf_counter()
        model = deerlab.dipolarmodel(options["t"], result.x)
        model.reftime.set(par0=options["t"][np.argmax(options["d"])], lb=0, ub=0.5)
        fit = deerlab.fit(model, options["d"])
        fit.PUncert.ci(95)
        errors = [measure_distance_error(result.x, density, weights) for density in (result.mean, fit.P)]
        rows.append([middle - start, time.perf_counter() - middle, *errors])
    ours, theirs, our_error, their_error = np.median(rows, axis=0)
    print_header(f"DEER with its background: medians of {set_count} traces", "Solver", "Time", "Error of P(r)")
    print_row("DeerLab", format_time(theirs), f"{their_error:.3f}")
    print_row(
        "varinv",
        mark_if_missed(f"{format_time(ours)}, {theirs / ours:.0f} times faster", theirs >= 10 * ours),
        mark_if_missed(f"{our_error:.3f}", our_error < their_error),
    )


def solve_compressed_nnls(options: dict[str, Any], ridge: float) -> None:
    """Given c, on the singular vectors above 1e-4 of the largest. A ridge adds a row for each unknown."""
    kernels = [np.exp(-t[:, None] / np.geomspace(t[0] / 2, 4 * t[-1], 64)) for t in (options["t"], options["t2"])]
    kernels[0] = 1 - 1.85 * kernels[0]
    bases = [u[:, s > 1e-4 * s[0]] for u, s, _ in (np.linalg.svd(k, full_matrices=False) for k in kernels)]
    matrix = np.kron(bases[0].T @ kernels[0], bases[1].T @ kernels[1])
    target = (bases[0].T @ options["d"] @ bases[1]).ravel()
    if ridge > 0:
        matrix, target = np.vstack([matrix, ridge * np.eye(4096)]), np.pad(target, (0, 4096))
    optimize.nnls(matrix, target, maxiter=100000)


def compare_t1t2_with_nnls() -> None:
    options, _, _ = simulate_two_axes("t1t2", np.random.default_rng(0), (32, 4000))

    def solve_with_intervals() -> object:
        result = varinv.solve(**options)
        return result.lower, result.derived

    ours = measure_seconds(solve_with_intervals)
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory) / "d.npy", np.column_stack([options["t"], options["d"]]))
        arguments = ["solve", "d.npy", "--kernel", "t1t2", "--t2", "0.25:1000:4000"]
        subprocess.run([COMMAND, *arguments], cwd=directory, check=True, capture_output=True)
    megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print_header("T1-T2: 64×64 unknowns from 32×4000 data", "Solver", "Time", "varinv's time over it")
    print_row(f"varinv, with intervals, in at most {megabytes:.0f} MB", format_time(ours), 1)
    for name, ridge in (("SciPy's nnls without a penalty", 0), ("SciPy's nnls with one ridge weight", 0.1)):
        theirs = measure_seconds(partial(solve_compressed_nnls, options, ridge))
        print_row(name, format_time(theirs), mark_if_missed(f"{ours / theirs:.2g}", ours < 5 * theirs))
