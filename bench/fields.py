"""The default prior on two and three axes, against first differences."""

import time
from collections.abc import Iterator

import numpy as np
import varinv
from harness import Array, make_matrix, print_header, print_row
from scipy import ndimage


def make_potential_field(kind: str, shape: tuple[int, ...], station_count: int) -> tuple[Array, Array, Array]:
    """Return H, and each cell's depth and horizontal distance from the centre. The domain is 40 deep and 100 wide."""
    axes = [(np.arange(count) + 0.5) * (100 if axis else 40) / count for axis, count in enumerate(shape)]
    depth, *horizontal = (values.ravel() for values in np.meshgrid(*axes, indexing="ij"))
    stations = [values.ravel() for values in np.meshgrid(*[np.linspace(0, 100, station_count)] * len(horizontal))]
    height = depth + 2
    squares = height**2 + sum(
        (station[:, None] - cell) ** 2 for station, cell in zip(stations, horizontal, strict=True)
    )
    power = len(shape) / 2
    h = height / squares**power if kind == "gravity" else (len(shape) * height**2 - squares) / squares ** (power + 1)
    return h, depth.reshape(shape), np.max(np.abs(np.array(horizontal) - 50), axis=0).reshape(shape)


def list_problems() -> Iterator[tuple[str, Array, Array]]:
    rng = np.random.default_rng(0)
    for kind in ("gravity", "magnetics"):
        for shape, station_count in (((16, 40), 51), ((8, 14, 14), 13)):
            h, depth, distance = make_potential_field(kind, shape, station_count)
            for centre in (10, 20, 30):
                body = (distance < 12) & (np.abs(depth - centre) < 5)
                yield f"{kind}, {len(shape)}-D, a block at depth {centre}", h, body.astype(float)
            yield f"{kind}, {len(shape)}-D, a smooth field", h, ndimage.gaussian_filter(rng.standard_normal(shape), 3)
    h = np.kron(make_matrix("blur0.05", 32, 32), make_matrix("blur0.05", 32, 32)).astype(float)
    y, x = np.mgrid[:32, :32] / 32
    yield "blur, a smooth field", h, ndimage.gaussian_filter(rng.standard_normal((32, 32)), 3)
    yield "blur, layers", h, np.repeat(rng.standard_normal(8), 4)[:, None] + 0.2 * np.sin(4 * x)
    yield "blur, a disk", h, ((x - 0.4) ** 2 + (y - 0.5) ** 2 < 0.08).astype(float)


def compare_field_priors() -> None:
    columns = [f"{prior}: {name}" for prior in ("diff1", "auto") for name in ("error", "coverage, at peaks", "time")]
    print_header("Priors on fields", "Problem", *columns)
    for name, h, field in list_problems():
        truth = field.ravel()
        exact = h @ truth
        d = exact + 0.01 * np.abs(exact).max() * np.random.default_rng(1).standard_normal(len(exact))
        row = [name]
        for prior in ("diff1", "auto"):
            start = time.perf_counter()
            result = varinv.solve(h, d, shape=field.shape, prior=prior)
            is_covered = (result.lower <= truth) & (truth <= result.upper)
            seconds = time.perf_counter() - start
            error = np.linalg.norm(result.mean - truth) / np.linalg.norm(truth)
            peak_coverage = is_covered[np.abs(truth) > 0.5 * np.abs(truth).max()].mean()
            row += [f"{error:.2f}", f"{is_covered.mean():.0%}, {peak_coverage:.0%}", f"{seconds:.2f} s"]
        print_row(*row)
