"""Bound constraints and the Laplace priors (tv and sparse)."""

import numpy as np
import pytest
from problems import (
    compute_relative_error,
    generate_portable_noise,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    make_difference_matrix,
    make_midpoints,
)
from pytest import approx
from reference import assert_moments, assert_same
from scipy import optimize, stats

NONNEGATIVE_DIFF2 = {"prior": "diff2", "nonneg": True}


@pytest.mark.parametrize(("h_scale", "d_scale"), [(1, 1), (1e-20, 1e-8)])
def test_lsq_solves_the_constrained_problem(varinv, h_scale, d_scale):
    result = varinv.solve(
        h_scale * np.array([[1, 1], [0, 1], [1, 2]]), d_scale * np.array([1, 2, 3]), method="lsq", nonneg=True
    )
    assert result.mean[0] == 0 == result.lower[0]
    assert result.mean[1] == approx(1.5 * d_scale / h_scale)
    assert result.fitted == approx(d_scale * np.array([1.5, 1.5, 3]), abs=0, rel=1e-9)


def test_nonnegative_posterior_is_a_truncated_normal(varinv):
    near_bound, far_tail = (varinv.solve([[1]], [d], sigma=1, prior="none", nonneg=True) for d in (-1, -40))
    assert (*near_bound.mean, *near_bound.sd, *near_bound.lower, *near_bound.upper) == approx(
        (0.525135, 0.446204, 0.01653, 1.65492), abs=1e-5
    )
    assert (*far_tail.mean, *far_tail.sd) == approx((0.0249688, 0.0249533), abs=1e-7)
    assert far_tail.log_evidence == approx(stats.norm.logsf(40))


@pytest.mark.parametrize(("lower", "upper"), [(-1, 2), (0.5, 0.501), (6, 7), (-30, -29), (None, -3), (-50, 0.2)])
def test_box_posterior_is_a_truncated_normal(varinv, lower, upper):
    result = varinv.solve([[1]], [0], sigma=1, prior="none", lower=lower, upper=upper)
    distribution = stats.truncnorm(lower or -np.inf, upper)
    assert_moments(result.mean, result.sd, (distribution.mean(), distribution.std()), 1e-3)
    assert (*result.lower, *result.upper) == approx(distribution.interval(0.95), abs=1e-3 * distribution.std())


@pytest.mark.parametrize("shape", [(60, 40), (25, 50)])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "tikhonov", "eta": 0.01},
        {"method": "tikhonov"},
        {"method": "map"},
        {"method": "vb-point"},
        {"method": "tikhonov", "rule": "discrepancy", "sigma": 0.03},
        {"method": "lsq"},
    ],
)
def test_point_methods_match_scipy_bvls(varinv, shape, options):
    n, m = shape
    h = make_blur_matrix(*shape)
    d = h @ make_bump(m) + 0.3 + 0.01 * generate_portable_noise(n)
    x0 = 0.1 * make_midpoints(m)
    extra = np.ones((n, 1))
    lower = np.where(np.arange(m) % 7, 0, -np.inf)
    upper = np.full(m, 0.9)
    result = varinv.solve(h, d, prior="diff2", lower=lower, upper=0.9, prior_mean=x0, extra=extra, **options)
    penalty = np.sqrt(result.hyper.eta.mean if "eta" in result.hyper else 0) * make_difference_matrix(m, 2)
    stacked = np.block([[h, extra], [penalty, np.zeros((m - 2, 1))]])
    rhs = np.concatenate([d, penalty @ x0])
    reference = optimize.lsq_linear(
        stacked, rhs, (np.append(lower, -np.inf), np.append(upper, np.inf)), method="bvls", tol=1e-14, max_iter=2000
    )
    solution = np.append(result.mean, result.derived.extra1.mean)
    assert np.all((lower <= result.mean) & (result.mean <= upper))
    assert np.sum((stacked @ solution - rhs) ** 2) <= 2 * reference.cost * (1 + 1e-7)
    assert result.fitted == approx(stacked[:n] @ solution, abs=1e-6)
    misfit = np.sum((result.fitted - d) ** 2)
    if "sigma" in options:
        assert misfit == approx(n * 0.03**2)
    if options["method"] == "map":
        assert result.hyper["lambda"].mean == approx(
            (m - 4) / np.sum((make_difference_matrix(m, 2) @ (result.mean - x0)) ** 2)
        )


@pytest.mark.parametrize("prior", ["identity", "diff2", "tv", "sparse"])
@pytest.mark.parametrize("method", ["refined", "vb"])
def test_nonnegative_solution_recovers_an_impulse(varinv, prior, method):
    h = make_blur_matrix(100, 200, 0.02)
    sigma = h[:, 83].max() / 1e4
    result = varinv.solve(h, h[:, 83] + sigma * generate_portable_noise(100), prior=prior, nonneg=True, method=method)
    assert 0.5 < result.hyper.sigma.median / sigma < 2
    assert result.noise == "gaussian"
    assert np.argmax(result.mean) == 83
    assert result.mean[82:85].sum() == approx(1, abs=0.02)


@pytest.mark.parametrize("noise", ["auto", "t", "skew-normal", "skew-t"])
@pytest.mark.parametrize("method", ["refined", "vb"])
@pytest.mark.parametrize("prior", ["diff2", "tv"])
def test_intervals_respect_bounds_for_every_noise_family(varinv, noise, method, prior):
    h, d = make_blur_problem()
    d[[10, 45]] += 0 if noise == "skew-normal" else 1
    result = varinv.solve(h, d, prior=prior, nonneg=True, upper=1.02, noise=noise, method=method)
    assert np.all(
        (result.lower >= 0) & (result.lower < result.mean) & (result.mean < result.upper) & (result.upper <= 1.02)
    )
    assert compute_relative_error(result.mean, make_bump(40)) < (0.08 if prior == "diff2" else 0.2)
    assert noise == "skew-normal" or result.outliers == [11, 46]


@pytest.mark.parametrize(
    "options",
    [
        NONNEGATIVE_DIFF2,
        NONNEGATIVE_DIFF2 | {"method": "vb"},
        NONNEGATIVE_DIFF2 | {"method": "map"},
        NONNEGATIVE_DIFF2 | {"noise": "t"},
        {"prior": "tv"},
        {"prior": "sparse", "method": "vb"},
    ],
)
def test_scale_invariance(varinv, options):
    h, d = make_blur_problem()
    baseline = varinv.solve(h, d, **options)
    scaled = varinv.solve(h * 1e-6, d * 1e12, **options)
    assert_moments(scaled.mean / 1e18, scaled.sd / 1e18, (baseline.mean, baseline.sd), 2e-3)


@pytest.mark.parametrize("shape", [(60, 40), (30, 70)])
@pytest.mark.parametrize("noise", [1e-2, 1e-8])
def test_inactive_bounds_preserve_the_posterior(varinv, shape, noise):
    h = make_blur_matrix(*shape, 0.1)
    d = h @ make_bump(shape[1]) + noise * generate_portable_noise(shape[0])
    options = {"prior": "diff2", "noise": "gaussian", "ends": "free,zero", "grid": f"0:1:{shape[1]}"}
    unbounded = varinv.solve(h, d, **options)
    bounded = varinv.solve(h, d, lower=-100, upper=100, **options)
    assert_moments(bounded.mean[:-1], bounded.sd[:-1], (unbounded.mean[:-1], unbounded.sd[:-1]), 0.04)
    assert bounded.log_evidence == approx(unbounded.log_evidence, abs=0.05)
    assert bounded.upper[-1] == 0


@pytest.mark.parametrize(
    "options",
    [
        NONNEGATIVE_DIFF2,
        {"prior": "tv"},
        NONNEGATIVE_DIFF2 | {"method": "vb"},
        {"prior": "diff2", "noise": "skew-normal"},
    ],
)
def test_noise_free_data_recover_the_truth(varinv, options):
    h, d = make_blur_problem(noise=0)
    assert compute_relative_error(varinv.solve(h, d, **options).mean, make_bump(40)) < 1e-3
    assert not varinv.solve(h, 0 * d, **options).mean.any()


def test_upper_bound_equals_negated_lower_bound(varinv):
    h, d = make_blur_problem()
    negated = varinv.solve(-h, d, prior="diff2", upper=0)
    negated["mean"] = list(-negated.mean)
    assert_same(negated, varinv.solve(h, d, **NONNEGATIVE_DIFF2), 1e-3)


@pytest.mark.parametrize(("d", "rate"), [(0.3, 1), (3, 2), (-20, 0.5), (1, 300)])
def test_single_laplace_factor_matches_quadrature(varinv, d, rate):
    result = varinv.solve([[1]], [d], prior="sparse", sigma=1, lambda_=rate)
    x = np.linspace(-30, 30, 1200001)
    joint = stats.norm.pdf(d, x) * stats.laplace.pdf(x, 0, 1 / rate)
    mean = np.average(x, weights=joint)
    assert_moments(result.mean, result.sd, (mean, np.sqrt(np.average((x - mean) ** 2, weights=joint))), 1e-3)
    assert result.log_evidence == approx(np.log(joint.sum() * 5e-5), abs=1e-3)


def test_tv_prior_preserves_image_edges(varinv):
    truth = np.zeros((12, 16))
    h = np.kron(make_blur_matrix(12, 12, 0.06), make_blur_matrix(16, 16, 0.05))
    truth[3:8, 5:12] = 1
    d = h @ truth.ravel() + 0.02 * generate_portable_noise(192)
    tv_result, diff1_result = (
        varinv.solve(h, d, shape="12x16", prior=prior, noise="gaussian") for prior in ("tv", "diff1")
    )
    assert compute_relative_error(tv_result.mean, truth.ravel()) < 0.75 * compute_relative_error(
        diff1_result.mean, truth.ravel()
    )
    assert np.mean((tv_result.lower <= truth.ravel()) & (truth.ravel() <= tv_result.upper)) > 0.9


def test_sparse_prior_recovers_support_when_underdetermined(varinv):
    h = np.random.default_rng(0).standard_normal((40, 80))
    truth = np.zeros(80)
    truth[[5, 30, 61]] = [3, -2, 4]
    sparse_result, identity_result = (
        varinv.solve(h, h @ truth + 0.05 * generate_portable_noise(40), prior=prior, sigma=0.05)
        for prior in ("sparse", "identity")
    )
    assert set(np.argsort(np.abs(sparse_result.mean))[-3:]) == {5, 30, 61}
    assert compute_relative_error(sparse_result.mean, truth) < 0.6 * compute_relative_error(identity_result.mean, truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": 1, "upper": 0}, "below the upper"),
        ({"nonneg": True, "no_nonneg": True}, "not both"),
        ({"lower": [0, 0]}, "40 unknowns"),
        ({"lower": 1, "grid": "0:1:40", "ends": "zero"}, "holds it at 0"),
        ({"prior": "tv", "method": "vb-point"}, "refined"),
        ({"nonneg": True, "adapt": 1}, "bounds"),
        ({"upper": np.full(40, np.nan)}, "missing"),
    ],
)
def test_invalid_options_are_rejected(varinv, options, message):
    assert message in varinv.get_input_error(*make_blur_problem(), **options)
