"""Deconvolution and tomography through the Python package, against scikit-image, PyLops and CUQIpy."""

import contextlib
import io
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import varinv
from harness import (
    COMMAND,
    Array,
    format_time,
    mark_if_missed,
    measure_seconds,
    print_header,
    print_row,
    read_memory_bytes,
)
from sampling import compute_min_ess, create_gibbs_sampler
from scipy import signal, sparse
from scipy.io import mmread

PSF_RADIUS = 7
PSF_PROFILE = np.exp(-(np.arange(-PSF_RADIUS, PSF_RADIUS + 1) ** 2) / 8)
PSF = np.outer(PSF_PROFILE, PSF_PROFILE) / PSF_PROFILE.sum() ** 2
PAD_MODES: dict[str, Any] = {"periodic": "wrap", "reflect": "symmetric", "zero": "constant"}
TOMOGRAPHY_SHAPE = (128, 128)
GIBBS_WARMUP = 50


def simulate_image(size: int, boundary: str, outlier_fraction: float = 0) -> tuple[Array, Array]:
    """scikit-image's camera image, tiled to size×size; and its blur, with 1% noise and salt-and-pepper outliers."""
    from skimage import data

    rng = np.random.default_rng(0)
    truth = np.tile(data.camera() / 255, (size // 512,) * 2)
    blurred = signal.fftconvolve(np.pad(truth, PSF_RADIUS, PAD_MODES[boundary]), PSF, "valid")
    noisy = blurred + 0.01 * rng.standard_normal(truth.shape)
    is_outlier = rng.random(truth.shape) < outlier_fraction
    return truth, np.where(is_outlier, rng.integers(0, 2, truth.shape), noisy)


def compute_relative_error(estimate: Array, truth: Array) -> float:
    return float(np.linalg.norm(estimate.ravel() - truth.ravel()) / np.linalg.norm(truth))


def solve_varinv(d: Array, boundary: str, noise: str = "auto") -> tuple[Array, Array]:
    result = varinv.deconvolve(d, PSF, boundary=boundary, noise=noise, prior="diff1")
    return result.mean, result.sd


def solve_lsqr(d: Array, eta: float) -> Array:
    """PyLops's regularised inversion, with its own operators and default tolerances."""
    import pylops
    from pylops.optimization.leastsquares import regularized_inversion

    blur = pylops.signalprocessing.Convolve2D(d.shape, PSF, offset=(PSF_RADIUS, PSF_RADIUS), method="fft")
    penalties = [pylops.FirstDerivative(d.shape, axis=axis, kind="forward") for axis in (0, 1)]
    return np.asarray(regularized_inversion(blur, d.ravel(), penalties, epsRs=[eta**0.5] * 2)[0])


def find_oracle_eta(d: Array, truth: Array) -> float:
    """Of eight weights, the one that gives LSQR the smallest error."""
    return float(min(np.geomspace(2e-3, 5e-2, 8), key=lambda eta: compute_relative_error(solve_lsqr(d, eta), truth)))


def solve_wiener(d: Array) -> Array:
    from skimage.restoration import unsupervised_wiener

    return np.asarray(unsupervised_wiener(d, PSF, clip=False, rng=0)[0])


def compare_deconvolution() -> None:
    print_header(
        "Deblurring 512×512", "Boundary", "Gaussian", "auto", "Error", "Peer", "Peer's time", "Peer's error", "Ratio"
    )
    for boundary, peer_name, target in (("periodic", "unsupervised_wiener", 20), ("zero", "one LSQR", 0.5)):
        truth, d = simulate_image(512, boundary)
        gaussian_time = measure_seconds(partial(solve_varinv, d, boundary, "gaussian"), budget=2)
        auto_time = measure_seconds(partial(solve_varinv, d, boundary, "auto"), budget=2)
        uses_oracle = boundary == "zero"
        solve_peer = partial(solve_lsqr, d, find_oracle_eta(d, truth)) if uses_oracle else partial(solve_wiener, d)
        peer_time = measure_seconds(solve_peer, budget=2)
        varinv_error = compute_relative_error(solve_varinv(d, boundary)[0], truth)
        peer_error = compute_relative_error(solve_peer(), truth)
        ratio = peer_time / gaussian_time
        meets_target = ratio > target and (varinv_error <= peer_error or uses_oracle)
        print_row(
            boundary,
            format_time(gaussian_time),
            format_time(auto_time),
            f"{varinv_error:.4f}",
            peer_name,
            format_time(peer_time),
            f"{peer_error:.4f}",
            mark_if_missed(f"{ratio:.3g}", meets_target),
        )


def measure_time_and_memory(path: str, boundary: str) -> tuple[float, float]:
    """Seconds, and peak memory as a multiple of the image's. It must run in a new process, for VmHWM."""
    d = np.load(path)
    initial_bytes = read_memory_bytes("VmHWM")
    start = time.perf_counter()
    solve_varinv(d, boundary)
    seconds = time.perf_counter() - start
    vector_count = (read_memory_bytes("VmHWM") - initial_bytes) / d.nbytes
    if seconds <= 10:
        seconds = measure_seconds(partial(solve_varinv, d, boundary))
    return seconds, vector_count


def measure_in_subprocess(size: int, boundary: str, outlier_fraction: float) -> tuple[float, float]:
    with tempfile.NamedTemporaryFile(suffix=".npy") as file, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        np.save(file.name, simulate_image(size, boundary, outlier_fraction)[1])
        return pool.submit(measure_time_and_memory, file.name, boundary).result()


def measure_image_scaling() -> None:
    print_header("Scaling with size", "Boundary", "Outliers", "512²", "2048²", "Ratio", "Vectors of memory at 2048²")
    for boundary, outlier_fraction in (("periodic", 0), ("reflect", 0), ("zero", 0), ("reflect", 0.05)):
        small_time, _ = measure_in_subprocess(512, boundary, outlier_fraction)
        large_time, vector_count = measure_in_subprocess(2048, boundary, outlier_fraction)
        ratio = large_time / small_time
        print_row(
            boundary,
            f"{outlier_fraction:.0%}",
            format_time(small_time),
            format_time(large_time),
            mark_if_missed(f"{ratio:.3g}", ratio <= 24),
            mark_if_missed(f"{vector_count:.0f}", vector_count <= 40),
        )


def run_gibbs_chain(h: Any, d: Array, budget: float, seed: int) -> tuple[float, Array]:
    """CUQIpy's Gibbs sampler on the same model, with the fewest inner iterations that recover λ.

    Returns the seconds of sampling, and the draws of λ, τ and a subset of the pixels.
    """
    from cuqi import distribution, geometry, model
    from threadpoolctl import threadpool_limits

    np.random.seed(seed)
    image = geometry.Image2D(TOMOGRAPHY_SHAPE)
    x = distribution.GMRF(np.zeros(h.shape[1]), lambda prior_precision: prior_precision, geometry=image, name="x")
    radon = model.LinearModel(lambda x: h @ x.ravel(), lambda y: (h.T @ y).reshape(TOMOGRAPHY_SHAPE), len(d), image)
    gibbs = create_gibbs_sampler(x, radon, d, inner_iterations=10)
    with threadpool_limits(1), contextlib.redirect_stderr(io.StringIO()):
        gibbs.warmup(GIBBS_WARMUP)
        start = time.perf_counter()
        while time.perf_counter() < start + budget:
            gibbs.sample(10)
        elapsed = time.perf_counter() - start
    samples = gibbs.get_samples()
    variables = [samples["prior_precision"].samples, samples["noise_precision"].samples, samples["x"].samples[::997]]
    return elapsed, np.vstack(variables).T[GIBBS_WARMUP:]


def compare_tomography_with_gibbs() -> None:
    print_header(
        "Tomography, 128×128 at 90 angles",
        "varinv",
        "Gibbs draws",
        "ESS",
        "Time for ESS 100",
        "Ratio",
        "Difference in λ",
    )
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([COMMAND, "demo", "tomography", "--export", directory], check=True, capture_output=True)
        h = sparse.csr_matrix(mmread(f"{directory}/H.mtx"))
        d = np.loadtxt(f"{directory}/d.csv")
    solve = partial(varinv.solve, h, d, shape=TOMOGRAPHY_SHAPE, ends="zero")
    varinv_time = measure_seconds(lambda: solve().sd, budget=3)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        times, chains = zip(*pool.map(partial(run_gibbs_chain, h, d, 90), (1, 2)), strict=True)
    common_length = min(map(len, chains))
    draws = np.array([chain[:common_length] for chain in chains])
    ess = compute_min_ess(draws)
    gibbs_time = max(times) * 100 / ess
    lambda_summary = solve().hyper["lambda"]
    lambda_difference = abs(draws[..., 0].mean() - lambda_summary.mean) / lambda_summary.sd
    ratio = gibbs_time / varinv_time
    print_row(
        format_time(varinv_time),
        draws[..., 0].size,
        f"{ess:.0f}",
        format_time(gibbs_time),
        mark_if_missed(f"{ratio:.3g}", ratio > 30),
        f"{lambda_difference:.2f} sd",
    )
