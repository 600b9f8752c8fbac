"""Matern priors, cell sizes and cell weights, against the exact posterior from dense covariances."""

from functools import cache, reduce

import numpy as np
import pytest
from problems import generate_portable_noise, make_blur_matrix, make_difference_matrix, make_midpoints
from reference import assert_moments, assert_same
from scipy import linalg, ndimage, optimize, special, stats
from scipy.spatial import distance

SHAPE = (6, 8)


def compute_grid_covariance(shape, spacing, lengths, order):
    symbol = np.eye(np.prod(shape))
    for axis, count in enumerate(shape):
        factors = [np.eye(length) for length in shape]
        factors[axis] = make_difference_matrix(count, 1) * lengths[axis] / spacing[axis]
        differences = reduce(np.kron, factors)
        symbol += differences.T @ differences
    return np.linalg.matrix_power(np.linalg.inv(symbol), order)


def compute_point_covariance(points, length, order):
    smoothness = order - 0.5
    scaled = distance.squareform(distance.pdist(points)) / length + 1e-12
    return 2 ** (1 - smoothness) / special.gamma(smoothness) * scaled**smoothness * special.kv(smoothness, scaled)


def integrate_posterior(h, d, members):
    """Return the weights, means and variances of a mixture over (log prior, covariance) pairs and the amplitude."""
    log_weights, means, variances = [], [], []
    amplitudes = np.exp(np.arange(-4, 22, 0.4))[:, None]
    for log_prior, covariance in members:
        scale = np.trace(h @ covariance @ h.T)
        eigenvalues, vectors = np.linalg.eigh(h @ covariance @ h.T / scale)
        cross = covariance @ h.T @ vectors / scale
        data_variances = 1 + amplitudes * np.maximum(eigenvalues, 0)
        rotated = vectors.T @ d
        misfits = np.sum(rotated**2 / data_variances, axis=1)
        log_weights.append(log_prior - np.sum(np.log(data_variances), axis=1) / 2 - len(d) / 2 * np.log(misfits))
        means.append(amplitudes * (rotated / data_variances) @ cross.T)
        unit_variances = amplitudes * (np.diag(covariance) / scale - amplitudes / data_variances @ (cross**2).T)
        variances.append(misfits[:, None] / (len(d) - 2) * np.maximum(unit_variances, 1e-30))
    return special.softmax(np.concatenate(log_weights)), np.vstack(means), np.vstack(variances)


def compute_moments(weights, means, variances):
    mean = weights @ means
    return mean, np.sqrt(weights @ (variances + (means - mean) ** 2))


def list_isotropic_members(extent, compute_covariance):
    return [
        (stats.t.logpdf(offset / 1.2, 3), compute_covariance(0.15 * extent * np.exp(offset), order))
        for order in (1, 2, 3)
        for offset in np.arange(-3, 3.6, 0.25)
    ]


def make_field_problem(shape=SHAPE, noise=0.02):
    h = reduce(np.kron, [make_blur_matrix(count + 1, count, 0.7 / count) for count in shape])
    axes = np.meshgrid(*map(make_midpoints, shape), indexing="ij")
    truth = 1 + np.prod([np.sin((3 + 2 * axis) * values) for axis, values in enumerate(axes)], axis=0)
    return h, h @ truth.ravel() + noise * generate_portable_noise(len(h)), truth.ravel()


@cache
def make_point_problem(dimension):
    rng = np.random.default_rng(dimension)
    points = rng.uniform(0, 50, (30, dimension))
    h = np.exp(-distance.cdist(rng.uniform(0, 50, (40, dimension)), points) / 6)
    return h, h @ np.sin(points.sum(axis=1) / 12) + 0.03 * rng.standard_normal(40), points


def make_gravity_problem(depth):
    x, z = np.meshgrid(np.arange(2.5, 100, 5), np.arange(2, 40, 4))
    h = 20 * z.ravel() / ((np.linspace(0, 100, 41)[:, None] - x.ravel()) ** 2 + z.ravel() ** 2)
    truth = np.exp(-((x - 45) ** 2 + (z - depth) ** 2) / 72).ravel()
    return h, h @ truth + 0.005 * np.max(h @ truth) * generate_portable_noise(41), truth


def format_extents(values):
    return "x".join(map(str, values))


@pytest.mark.parametrize(("shape", "spacing"), [((30,), (0.5,)), (SHAPE, (3, 2)), ((3, 4, 4), (1, 2, 1))])
def test_matern_on_a_grid_matches_quadrature(varinv, shape, spacing):
    h, d, _ = make_field_problem(shape)
    extent = stats.gmean(np.multiply(shape, spacing))
    members = list_isotropic_members(
        extent, lambda length, order: compute_grid_covariance(shape, spacing, [length] * len(shape), order)
    )
    weights, means, variances = integrate_posterior(h, d, members)
    result = varinv.solve(
        h, d, prior="matern", shape=format_extents(shape), spacing=format_extents(spacing), noise="gaussian"
    )
    assert result.prior == "matern" and {"sigma", "amplitude", "length"} <= set(result.hyper)
    assert_moments(result.mean, result.sd, compute_moments(weights, means, variances), 0.08)
    assert np.allclose(weights @ stats.norm.cdf(result.upper, means, np.sqrt(variances)), 0.975, atol=0.012)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_matern_on_points_matches_quadrature(varinv, dimension):
    h, d, points = make_point_problem(dimension)
    diameter = np.linalg.norm(np.ptp(points, axis=0))
    members = list_isotropic_members(diameter, lambda length, order: compute_point_covariance(points, length, order))
    weights, means, variances = integrate_posterior(h, d, members)
    result = varinv.solve(h, d, prior="matern", points=points, noise="gaussian")
    assert_moments(result.mean, result.sd, compute_moments(weights, means, variances), 0.15)
    log_length = weights.reshape(len(members), -1).sum(axis=1) @ np.tile(np.arange(-3, 3.6, 0.25), 3)
    assert abs(np.log(result.hyper["length"].median / (0.15 * diameter)) - log_length) < 0.3


def test_an_uneven_grid_equals_its_points(varinv):
    h, d, points = make_point_problem(1)
    order = np.argsort(points.ravel())
    expected = varinv.solve(h[:, order], d, prior="matern", points=points[order])
    assert_same(varinv.solve(h[:, order], d, prior="matern", grid=points.ravel()[order]), expected)


@pytest.mark.parametrize("prior", ["auto", "matern", "diff2", "tv"])
def test_results_do_not_depend_on_the_units(varinv, prior):
    h, d, _ = make_field_problem()
    expected = varinv.solve(h, d, prior=prior, shape="6x8", spacing="5x25")
    actual = varinv.solve(1e-4 * h, 1e3 * d, prior=prior, shape="6x8", spacing="0.005x0.025")
    assert_moments(actual.mean / 1e7, actual.sd / 1e7, (expected.mean, expected.sd), 5e-3)
    if prior == "matern":
        assert actual.hyper["length"].median == pytest.approx(expected.hyper["length"].median / 1000, rel=1e-3)


@pytest.mark.parametrize(("order", "engine"), [(1, "dense"), (2, "dense"), (2, "sparse"), (1, "krylov")])
def test_spacing_and_cell_weights_scale_the_differences(varinv, order, engine):
    h, d, _ = make_field_problem()
    penalty = np.vstack(
        [
            np.kron(make_difference_matrix(6, order), np.eye(8)) * 2**order,
            np.kron(np.eye(6), make_difference_matrix(8, order)) / 2**order,
        ]
    )
    options = {"prior": f"diff{order}", "shape": "6x8", "spacing": "1x4", "noise": "gaussian", "engine": engine}
    for weights in None, np.linspace(1, 3, 48):
        expected = varinv.solve(h, d, prior=penalty if weights is None else penalty * weights, noise="gaussian")
        actual = varinv.solve(h, d, cell_weights=weights, **options)
        assert_same(actual, expected, 0.15 if engine == "krylov" else 0.02)


@pytest.mark.parametrize("engine", ["dense", "sparse", "krylov"])
def test_auto_finds_a_length_for_each_axis(varinv, engine):
    h = np.kron(make_blur_matrix(12, 12, 0.04), make_blur_matrix(12, 12, 0.04))
    truth = np.repeat(generate_portable_noise(12), 12)
    d = h @ truth + 0.05 * generate_portable_noise(200)[-144:]
    result = varinv.solve(h, d, shape="12x12", engine=engine)
    assert result.hyper["length(2)"].lower > 5 * result.hyper["length(1)"].upper
    assert any("the prior matern" in reason for reason in result["reasons"])
    isotropic = varinv.solve(h, d, shape="12x12", prior="diff1", noise="gaussian")
    assert np.linalg.norm(result.mean - truth) < 0.5 * np.linalg.norm(isotropic.mean - truth)


@pytest.mark.parametrize("engine", ["dense", "sparse"])
def test_a_member_is_the_documented_gaussian(varinv, engine):
    """The mode is the conditional mean under the most probable member, which the reasons name."""
    h, d, _ = make_field_problem()
    weights, prior_mean = np.linspace(1, 2, 48), np.cos(np.arange(48) / 9)
    options = {"cell_weights": weights, "prior_mean": prior_mean, "engine": engine, "noise": "gaussian"}
    result = varinv.solve(h, d, shape="6x8", **options)
    words = next(text for text in result["reasons"] if "matern" in text).replace(",", "").split()
    covariance = compute_grid_covariance(SHAPE, (1, 1), [float(words[7]), float(words[9])], int(words[4]))
    covariance /= np.mean(np.diag(covariance)) * np.outer(weights, weights)

    def compute_error(log_eta):
        gain = linalg.solve(h @ covariance @ h.T + np.exp(log_eta) * np.eye(len(d)), h @ covariance).T
        return np.max(np.abs(prior_mean + gain @ (d - h @ prior_mean) - result.map_estimate) / result.sd)

    eta = result.hyper["eta"]
    assert optimize.minimize_scalar(compute_error, bounds=np.log([eta.lower, eta.upper])).fun < 0.05


@pytest.mark.parametrize("depth", [10, 22])
def test_depth_weighting_covers_a_buried_body(varinv, depth):
    h, d, truth = make_gravity_problem(depth)
    result = varinv.solve(h, d, shape="10x20", spacing="4x5")
    unweighted = varinv.solve(h, d, shape="10x20", spacing="4x5", prior="diff1")
    assert any("depth weighting" in reason for reason in result["reasons"])
    assert np.mean((result.lower <= truth) & (truth <= result.upper)) > 0.9
    assert np.linalg.norm(result.mean - truth) < np.linalg.norm(unweighted.mean - truth)


def test_a_stationary_field_is_not_focused(varinv):
    h, _, _ = make_gravity_problem(10)
    truth = ndimage.gaussian_filter(np.random.default_rng(1).standard_normal((10, 20)), 2).ravel()
    d = h @ truth + 0.01 * np.max(np.abs(h @ truth)) * generate_portable_noise(41)
    result = varinv.solve(h, d, shape="10x20")
    unweighted = varinv.solve(h, d, shape="10x20", cell_weights="none")
    assert np.linalg.norm(result.mean - truth) < 1.1 * np.linalg.norm(unweighted.mean - truth)
    assert np.mean((result.lower <= truth) & (truth <= result.upper)) > 0.85


def test_uniform_sensitivity_has_no_depth_weighting(varinv):
    h, d, _ = make_field_problem()
    assert_same(varinv.solve(h, d, shape="6x8"), varinv.solve(h, d, shape="6x8", cell_weights="none"), 1e-12)


@pytest.mark.parametrize("engine", ["dense", "krylov"])
def test_an_unseen_constant_takes_the_prior_mean(varinv, engine):
    _, _, truth = make_field_problem()
    h = np.vstack([np.kron(make_difference_matrix(6, 1), np.eye(8)), np.kron(np.eye(6), make_difference_matrix(8, 1))])
    d = h @ truth + 0.01 * generate_portable_noise(len(h))
    result = varinv.solve(h, d, shape="6x8", prior_mean=5, engine=engine)
    assert np.mean(result.mean) == pytest.approx(5, abs=0.01)
    assert np.std(result.mean - truth) < 0.02 and np.min(result.sd) > 0.1


def test_outliers_masks_and_extra_columns_leave_the_estimate(varinv):
    h, d, truth = make_field_problem()
    h, d = np.vstack([h, h]), np.concatenate([d, h @ truth - 0.02 * generate_portable_noise(len(d))[::-1]])
    trend = np.repeat([0.0, 1.0], len(d) // 2)[:, None]
    expected = varinv.solve(h, d, shape="6x8", extra=trend)
    corrupted = d + 7 * trend[:, 0]
    corrupted[[5, 40, 90]] += 5
    corrupted[[7, 100]] = np.nan
    actual = varinv.solve(h, corrupted, shape="6x8", extra=trend)
    assert actual.noise != "gaussian" and {6, 41, 91} <= set(actual["outliers"])
    assert np.sqrt(np.mean(((actual.mean - expected.mean) / expected.sd) ** 2)) < 0.6


@pytest.mark.parametrize("options", [{}, {"lower": 0.3}, {"noise": "poisson", "gain": 0.002}])
def test_the_sampler_agrees(varinv, options):
    h, d, _ = make_field_problem((4, 5))
    d = np.round(d / 0.002) * 0.002 if "gain" in options else d
    result = varinv.solve(h, d, shape="4x5", check=True, **options)
    assert result.check.mean_gap < 0.3
    assert 0.75 < result.check.least_sd_ratio < result.check.most_sd_ratio < 1.3


def test_a_batch_equals_its_sets(varinv):
    h, d, _ = make_field_problem()
    sets = np.column_stack([d, d[::-1] - 1])
    results = varinv.solve(h, sets, shape="6x8", each=True)
    assert_same(results[1], varinv.solve(h, sets[:, 1], shape="6x8"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "6x8", "spacing": "1x2x3"}, "3 cell sizes"),
        ({"shape": "6x8", "spacing": "1x-2"}, "--spacing takes"),
        ({"shape": "6x8", "points": np.eye(48, 2)}, "--points does not go with --shape"),
        ({"points": np.eye(47, 2)}, "each of the 48 unknowns"),
        ({"points": np.eye(48, 4)}, "1 to 3 coordinates"),
        ({"points": np.ones((48, 2))}, "only one distinct point"),
        ({"points": np.eye(48, 2), "prior": "diff1"}, "--points does not go with a --prior"),
        ({"points": np.eye(48, 2), "engine": "krylov"}, "do not take --points"),
        ({"prior": "matern", "eta": 1}, "--prior matern does not go with --eta"),
        ({"cell_weights": np.arange(48.0)}, "cell weight 1 is 0"),
        ({"cell_weights": "auto", "prior": "tv"}, "--cell-weights auto does not go with"),
    ],
)
def test_invalid_input_is_rejected(varinv, options, message):
    h, d, _ = make_field_problem()
    assert message in varinv.get_input_error(h, d, **options)
