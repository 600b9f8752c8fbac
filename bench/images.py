"""The image solver at its defaults, against scikit-image's Richardson-Lucy and PyLops's split Bregman."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import varinv
from harness import Array, format_time, mark_if_missed, measure_seconds, print_header, print_row, read_memory_bytes
from large import compute_relative_error
from scipy import ndimage, signal, sparse

PEAK_COUNT = 200


def make_psf(axis_count: int) -> Array:
    """A Gaussian that is elongated along a diagonal, so that it is not separable."""
    offsets = np.indices((15,) * axis_count if axis_count == 2 else (11,) * axis_count, dtype=float)
    offsets -= offsets.max() / 2
    psf = np.exp(-(offsets**2).sum(0) / 2.5 + offsets.sum(0) ** 2 / (3.6 * axis_count))
    return np.asarray(psf / psf.sum())


def simulate_counts(shape: tuple[int, ...], outlier_fraction: float) -> tuple[Array, Array]:
    """The tiled camera image, or a volume of blobs; and its blurred counts, with salt-and-pepper outliers."""
    from skimage import data

    rng, psf = np.random.default_rng(0), make_psf(len(shape))
    if len(shape) == 2:
        truth = PEAK_COUNT * np.tile(data.camera() / 255, (shape[0] // 512,) * 2)
    else:
        field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), 4)
        truth = PEAK_COUNT * (0.05 + 0.9 * ndimage.gaussian_filter(1.0 * (field > field.std()), 0.7))
    counts = rng.poisson(signal.fftconvolve(np.pad(truth, len(psf) // 2, "symmetric"), psf, "valid").clip(0))
    is_outlier = rng.random(shape) < outlier_fraction
    return truth, np.where(is_outlier, PEAK_COUNT * rng.integers(0, 2, shape), counts).astype(float)


def solve_mean(d: Array) -> Array:
    return varinv.deconvolve(d, make_psf(d.ndim)).mean


def solve_sd(d: Array) -> Array:
    return varinv.deconvolve(d, make_psf(d.ndim)).sd


def measure_peak_memory(path: str) -> float:
    """In doubles for each pixel. It must run in a new process, for VmHWM."""
    d = np.load(path)
    initial_bytes = read_memory_bytes("VmHWM")
    solve_sd(d)
    return (read_memory_bytes("VmHWM") - initial_bytes) / int(d.nbytes)


def compare_with_richardson_lucy() -> None:
    from skimage.restoration import richardson_lucy

    print_header(
        "Deconvolution of counts", "Shape", "Outliers", "Mean", "With sds", "Richardson-Lucy", "Ratios", "Errors"
    )
    mean_times = {}
    for shape, outlier_fraction in (
        ((512, 512), 0),
        ((512, 512), 0.05),
        ((2048, 2048), 0),
        ((2048, 2048), 0.05),
        ((64, 256, 256), 0),
    ):
        truth, d = simulate_counts(shape, outlier_fraction)
        start = time.perf_counter()
        peer_mean = PEAK_COUNT * richardson_lucy(d / PEAK_COUNT, make_psf(d.ndim))
        peer_time = time.perf_counter() - start
        mean_time, sd_time = (measure_seconds(partial(solve, d), budget=0.5) for solve in (solve_mean, solve_sd))
        mean_times[shape, outlier_fraction] = mean_time
        error, peer_error = (compute_relative_error(mean, truth) for mean in (solve_mean(d), peer_mean))
        print_row(
            "×".join(map(str, shape)),
            f"{outlier_fraction:.0%}",
            *map(format_time, (mean_time, sd_time, peer_time)),
            mark_if_missed(
                f"{peer_time / mean_time:.1f}, {peer_time / sd_time:.1f}", peer_time > max(3 * mean_time, sd_time)
            ),
            mark_if_missed(f"{error:.3f}, {peer_error:.3f}", error < peer_error),
        )
    with tempfile.NamedTemporaryFile(suffix=".npy") as file, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        np.save(file.name, simulate_counts((2048, 2048), 0)[1])
        doubles = pool.submit(measure_peak_memory, file.name).result()
    growth = mean_times[(2048, 2048), 0] / mean_times[(512, 512), 0]
    print_header("Growth of the image solver", "Time from 512² to 2048²", "Doubles of memory for each pixel")
    print_row(mark_if_missed(f"{growth:.1f}", growth <= 20), mark_if_missed(f"{doubles:.1f}", doubles <= 20))


def make_projection_matrix(size: int, view_count: int) -> Any:
    """A parallel-beam projector that splits each pixel between two detector cells."""
    cell_count = 3 * size // 2
    row, column = (np.indices((size, size)) - (size - 1) / 2).reshape(2, 1, -1)
    angles = np.linspace(0, np.pi, view_count, endpoint=False)[:, None]
    offset = column * np.cos(angles) + row * np.sin(angles) + cell_count * (np.arange(view_count)[:, None] + 0.5)
    cell, pixel = offset.astype(int).ravel(), np.tile(np.arange(size * size), 2 * view_count)
    fraction = offset.ravel() - cell
    entries = np.concatenate([1 - fraction, fraction]), (np.concatenate([cell, cell + 1]), pixel)
    return sparse.csr_matrix(entries, shape=(view_count * cell_count, size * size))


def solve_split_bregman(h: Any, d: Array, size: int, weight: float, callback: Any) -> None:
    import pylops

    penalties = [pylops.FirstDerivative((size, size), axis=axis, kind="forward") for axis in (0, 1)]
    pylops.optimization.sparsity.splitbregman(
        pylops.MatrixMult(h),
        d,
        penalties,
        niter_outer=30,
        niter_inner=2,
        mu=1 / weight,
        epsRL1s=[3.0, 3.0],
        tol=0,
        iter_lim=5,
        callback=callback,
    )


def compare_with_split_bregman(size: int = 256, weights: tuple[float, ...] = (3, 10, 30)) -> None:
    """The peer gets its best weight. It is timed until it reaches varinv's error, or else 1.02 times its least."""
    from skimage import data, transform

    truth = transform.resize(data.shepp_logan_phantom(), (size, size), anti_aliasing=True)
    h = make_projection_matrix(size, 60)
    d = h @ truth.ravel()
    d += 0.01 * d.max() * np.random.default_rng(0).standard_normal(d.size)
    solve = partial(varinv.solve, h, d, shape=truth.shape, nonneg=True)
    mean_time = measure_seconds(lambda: solve().mean, budget=0.5)
    sd_time = measure_seconds(lambda: solve().sd, budget=0.5)
    error = compute_relative_error(solve().mean, truth)
    history: list[tuple[float, float]] = []

    def record_iterate(start: float, x: Array) -> None:
        history.append((time.perf_counter() - start, compute_relative_error(x.clip(0), truth)))

    for weight in weights:
        solve_split_bregman(h, d, size, weight, partial(record_iterate, time.perf_counter()))
    target = max(error, 1.02 * min(peer_error for _, peer_error in history))
    peer_time, peer_error = min(entry for entry in history if entry[1] <= target)
    print_header(
        f"Non-negative CT, {size}×{size} from 60 views", "Mean", "With sds", "Split Bregman", "Time ratios", "Errors"
    )
    print_row(
        *map(format_time, (mean_time, sd_time, peer_time)),
        mark_if_missed(
            f"{mean_time / peer_time:.2f}, {sd_time / peer_time:.2f}",
            mean_time <= 2 * peer_time and sd_time <= 6 * peer_time,
        ),
        f"{error:.3f}, {peer_error:.3f}",
    )
