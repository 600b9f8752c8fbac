"""Heavy tails, skewness and the automatic choice of noise."""

import numpy as np
import pytest
from problems import (
    compute_relative_error,
    generate_portable_noise,
    get_measurement_path,
    load_cauchy_problem,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    make_difference_matrix,
)
from pytest import approx
from reference import assert_moments, assert_same, compute_skew_t_log_density, find_skew_t_mode
from scipy import integrate, signal, special, stats

FAMILIES = ["t", "skew-normal", "skew-t"]


def make_outlier_problem():
    h, d = make_blur_problem()
    d[[10, 25, 45]] += [1, -1, 1]
    return h, d


def read_fit_table(varinv):
    return np.genfromtxt(varinv.directory / "fit.csv", delimiter=",", names=True)


def compute_inlier_error(varinv, h, d, result, truth):
    """Return the relative error of a Gaussian fit to the rows that are not outliers."""
    inliers = np.delete(np.arange(len(d)), np.array(result.outliers) - 1)
    return compute_relative_error(
        varinv.solve(h[inliers], d[inliers], prior=result.prior, noise="gaussian").mean, truth
    )


def test_default_detects_outliers(varinv):
    result = varinv.solve(*make_outlier_problem(), prior="diff2", out=".")
    assert result.noise == "t"
    assert result.outliers == [11, 26, 46]
    assert not result.warnings
    assert compute_relative_error(result.mean, make_bump(40)) < 0.045
    assert "gaussian" in result.reasons[0]
    fit = read_fit_table(varinv)
    assert fit["loo_residual"][[10, 25, 45]] == approx([1, -1, 1], abs=0.04)
    assert fit["w"][[10, 25, 45]].max() < 1e-3 < 0.5 < np.median(fit["w"])
    assert "rows 11, 26, 46" in varinv.run("solve", "d.npy", matrix="matrix.npy", prior="diff2").stdout
    assert compute_relative_error(
        varinv.solve(*make_outlier_problem(), prior="diff2", noise="gaussian").mean, make_bump(40)
    ) == approx(0.31, abs=0.02)


@pytest.mark.parametrize("magnitude", [0.2, 1e3, 1e12, -1e30])
def test_outlier_of_any_magnitude_is_detected(varinv, magnitude):
    h, d = make_blur_problem()
    d[30] += magnitude
    result = varinv.solve(h, d, prior="diff2")
    assert result.outliers == [31]
    assert compute_relative_error(result.mean, make_bump(40)) < 0.05


@pytest.mark.parametrize("start", [0, 12, 21, 40])
def test_consecutive_outliers_are_detected(varinv, start):
    h, d = make_blur_problem()
    d[start : start + 6] += 1
    result = varinv.solve(h, d, prior="diff2")
    assert result.outliers == list(range(start + 1, start + 7))
    assert compute_relative_error(result.mean, make_bump(40)) < 2 * compute_inlier_error(
        varinv, h, d, result, make_bump(40)
    )


@pytest.mark.parametrize("signs", [(2, 2), (1, -1), (-1, -1), (-2, -1)])
def test_high_leverage_outliers_are_detected(varinv, signs):
    h, truth = load_cauchy_problem()
    d = h @ truth + 0.02 * generate_portable_noise(80)
    d[[39, 79]] += 1.969 * np.array(signs)
    result = varinv.solve(h, d, prior="diff1")
    assert result.outliers == [40, 80]
    assert compute_relative_error(result.mean, truth) < 1.5 * compute_inlier_error(varinv, h, d, result, truth)


def test_ambiguous_outliers_widen_the_intervals(varinv):
    h, truth = load_cauchy_problem()
    d = h @ truth + 0.02 * generate_portable_noise(80)
    d[[39, 79]] += 1.969
    result = varinv.solve(h, d, prior="diff1")
    assert result.method == "mcmc"
    assert result.outliers == [40, 80]
    assert compute_relative_error(result.mean, truth) < 0.1
    assert np.all((result.lower < truth) & (truth < result.upper))


def test_masked_outliers_are_detected(varinv):
    h, truth = load_cauchy_problem()
    d = h @ truth + 0.059 * generate_portable_noise(80)
    d[[39, 79]] += [5, -5]
    result = varinv.solve(h, d, prior="diff1")
    assert result.outliers == [40, 80]
    assert compute_relative_error(result.mean, truth) < 0.06


def test_outliers_are_detected_at_low_noise(varinv):
    h, d = make_blur_problem(noise=1e-7)
    clean_error = compute_relative_error(varinv.solve(h, d, prior="diff2").mean, make_bump(40))
    d[[10, 25]] += 1
    result = varinv.solve(h, d, prior="diff2")
    assert result.outliers == [11, 26]
    assert compute_relative_error(result.mean, make_bump(40)) < 3 * clean_error


def test_tied_data_give_a_finite_posterior(varinv):
    h, d = make_blur_problem()
    d[np.argsort(np.abs(d))[:27]] = 0
    result = varinv.solve(h, d, prior="diff2", noise="t")
    assert np.isfinite([result.mean, result.sd]).all()
    assert result.has_warning("floor") == (result.hyper.sigma.median < 1e-7)
    assert compute_relative_error(varinv.solve(h, d, prior="diff2").mean, make_bump(40)) < 0.06


@pytest.mark.parametrize("row_count", [9, 30, 200])
def test_linear_drift_does_not_bias_the_mean(varinv, row_count):
    d = np.arange(row_count) + 0.05 * np.random.default_rng(0).standard_normal(row_count)
    result = varinv.solve(np.ones((row_count, 1)), d, prior="none")
    assert result.has_warning("correlated")
    assert abs(result.mean[0] - d.mean()) < 0.2 * result.sd[0]


def test_ar1_noise_with_an_outlier_in_the_first_row(varinv):
    d = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).standard_normal(300))
    d[0] = 200
    result = varinv.solve(np.ones((300, 1)), d, prior="none")
    assert result.noise == "t"
    assert result.hyper.rho.mean > 0.5
    assert abs(result.mean[0]) < 3 * result.sd[0]


def test_sigma_is_bounded_by_data_resolution(varinv):
    d = np.repeat([4, 5, 6, 9], [3, 40, 3, 1])
    result = varinv.solve(np.ones((47, 1)), d, prior="none", noise="t")
    assert result.has_warning("floor")
    assert 0.005 < result.sd[0] < 0.1
    assert result.mean[0] == approx(5, abs=0.02)


@pytest.mark.parametrize("method", ["refined", "vb"])
def test_iteration_limit_gives_status_3(varinv, method):
    result = varinv.solve(*make_blur_problem(), prior="diff2", noise="t", method=method, max_iter=2, status=3)
    assert not result.converged
    assert result.has_warning("not converged")


@pytest.mark.parametrize("method", ["refined", "vb"])
@pytest.mark.parametrize("noise", [*FAMILIES, "auto"])
@pytest.mark.parametrize(("h_scale", "d_scale"), [(1e-6, 1e12), (1e12, 1e-6), (1, 1e-12)])
def test_scale_invariance(varinv, method, noise, h_scale, d_scale):
    h, d = make_outlier_problem()
    options = {"prior": "diff2", "method": method, "noise": noise}
    baseline = varinv.solve(h, d, **options)
    scaled = varinv.solve(h * h_scale, d * d_scale, **options)
    assert_moments(scaled.mean * h_scale / d_scale, scaled.sd * h_scale / d_scale, (baseline.mean, baseline.sd), 1e-3)
    assert scaled.hyper.sigma.median == approx(baseline.hyper.sigma.median * d_scale, rel=1e-3, abs=0)


@pytest.mark.parametrize(
    "options",
    [
        *({"noise": name} for name in FAMILIES),
        {"noise": "t", "correlation": "ar1"},
        {"noise": "skew-t", "preset": "published"},
        {"noise": "skew-t", "centre": "mean", "eta": 0.1},
    ],
)
def test_evidence_lower_bound_is_monotone(varinv, options):
    bound = [
        sweep.objective
        for sweep in varinv.solve(*make_outlier_problem(), prior="diff2", method="vb", **options).history
    ]
    assert len(bound) > 3
    assert np.all(np.diff(bound) > -1e-9)


def integrate_latent_moments(e, v, alpha, nu):
    """Return the log normaliser, E[w], E[z] and E[w z] of q(z, w) by quadrature, for sigma = 1."""
    log_w = np.linspace(-25, 5, 500)[:, None]
    z = np.geomspace(1e-7, 1e5, 900)
    w = np.exp(log_w) if np.isfinite(nu) else np.ones((1, 1))
    delta = alpha / np.hypot(1, alpha)
    log_q = (
        stats.halfnorm.logpdf(z, scale=w**-0.5)
        + np.log(w / (2 * np.pi * (1 - delta**2))) / 2
        - w * ((e - delta * z) ** 2 + v) / (2 * (1 - delta**2))
    )
    log_q += np.log(z * np.log(z[1] / z[0])) + (
        stats.gamma.logpdf(w, nu / 2, scale=2 / nu) + np.log(w * 30 / 499) if np.isfinite(nu) else 0
    )
    q = special.softmax(log_q)
    return special.logsumexp(log_q), np.sum(q * w), np.sum(q * z), np.sum(q * w * z)


@pytest.mark.parametrize(("alpha", "nu"), [(0, 3), (2, 1.5), (-4, 6), (3, np.inf)])
def test_vb_updates_match_quadrature(varinv, alpha, nu):
    h = np.column_stack([np.ones(7), np.arange(7) / 7])
    d = np.array([0.3, -1.2, 0.8, 5, 1.9, 0.1, 2.4])
    delta = alpha / np.hypot(1, alpha)
    family = {"noise": "skew-t", "nu": nu} if np.isfinite(nu) else {"noise": "skew-normal"}
    result = varinv.solve(
        h, d, method="vb", sigma=1, lambda_=0.5, alpha=alpha, centre="location", tol=1e-15, out=".", **family
    )
    fit = read_fit_table(varinv)
    log_normaliser, w, z, wz = np.transpose(
        [integrate_latent_moments(e, sd**2, alpha, nu) for e, sd in zip(fit["residual"], fit["fitted_sd"], strict=True)]
    )
    assert fit["w"] == approx(w, rel=1e-5)
    assert alpha == 0 or fit["z"] == approx(z, rel=1e-5)
    covariance = np.linalg.inv(h.T @ (w[:, None] * h) / (1 - delta**2) + 0.5 * np.eye(2))
    mean = covariance @ h.T @ (w * d - delta * wz) / (1 - delta**2)
    assert_moments(result.mean, result.sd, (mean, np.sqrt(np.diag(covariance))), 1e-4)
    divergence = (0.5 * (np.trace(covariance) + mean @ mean) - 2 - np.linalg.slogdet(0.5 * covariance)[1]) / 2
    assert result.log_evidence == approx(log_normaliser.sum() - divergence, abs=1e-4)


@pytest.mark.parametrize("centre", ["mode", "location", "mean"])
@pytest.mark.parametrize(
    ("alpha", "nu", "prior_sd"), [(0, 3, 0.02), (5, 2.5, 1), (-2, 8, 30), (20, 30, 0.3), (4, np.inf, 2)]
)
def test_single_site_matches_quadrature(varinv, centre, alpha, nu, prior_sd):
    family = {"noise": "skew-t", "nu": nu} if np.isfinite(nu) else {"noise": "skew-normal"}
    result = varinv.solve([[1]], [1.3], sigma=2, lambda_=prior_sd**-2, alpha=alpha, centre=centre, **family)
    u = np.sinh(np.linspace(-14, 14, 40001))
    shift = {
        "location": 0,
        "mode": find_skew_t_mode(alpha, nu),
        "mean": integrate.trapezoid(u * np.exp(compute_skew_t_log_density(u, alpha, nu)), u),
    }[centre]
    x = np.linspace(-8, 8, 40001) * prior_sd
    joint = stats.norm.pdf(x, 0, prior_sd) * np.exp(compute_skew_t_log_density((1.3 - x) / 2 + shift, alpha, nu)) / 2
    mean = np.average(x, weights=joint)
    assert_moments(result.mean, result.sd, (mean, np.sqrt(np.average((x - mean) ** 2, weights=joint))), 3e-3)
    assert result.log_evidence == approx(np.log(integrate.trapezoid(joint, x)), abs=3e-3)


def test_location_model_matches_quadrature(varinv):
    """Compare the joint posterior of (location, sigma, nu), and the evidence at each fixed nu, with a 3-D grid."""
    d = 3 + 0.5 * stats.t.ppf(stats.norm.cdf(generate_portable_noise(40)), 2)
    result = varinv.solve(np.ones((40, 1)), d, prior="none", noise="t", profile_nu=True)
    x = np.linspace(2.2, 3.8, 61)[:, None, None]
    log_sigma = np.linspace(-2.5, 0.7, 61)[:, None]

    def compute_likelihood(nu):
        return np.exp(np.sum(stats.t.logpdf(d, nu, x, np.exp(log_sigma)), axis=2)) * (1.6 / 60) * (3.2 / 60)

    excess = np.geomspace(0.02, 150, 90)
    joint = np.array([compute_likelihood(0.5 + e) * 0.1 * e * np.exp(-0.1 * e) for e in excess]) * np.log(
        excess[1] / excess[0]
    )
    weights = joint.sum(axis=(0, 2))
    mean = np.average(x.ravel(), weights=weights)
    assert_moments(result.mean, result.sd, (mean, np.sqrt(np.average((x.ravel() - mean) ** 2, weights=weights))), 0.03)
    assert result.log_evidence == approx(np.log(joint.sum()), abs=0.1)
    nu_probabilities = joint.sum(axis=(1, 2)) / joint.sum()
    expected = np.interp([0.025, 0.5, 0.975], np.cumsum(nu_probabilities) - nu_probabilities / 2, 0.5 + excess)
    assert [result.hyper.nu[key] for key in ("lower", "median", "upper")] == approx(expected, rel=0.2)
    for point in result.nu_profile:
        assert point.log_evidence == approx(np.log(compute_likelihood(point.nu).sum()), abs=0.15)
    assert len(result.nu_profile) > 8


def test_loo_residual_matches_a_refit(varinv):
    h, d = make_blur_problem()
    options = {"prior": "diff2", "eta": 0.05, "noise": "gaussian", "columns": "d=1,sigma=2*c1^2+1"}
    varinv.solve(h, d, out=".", **options)
    table = np.column_stack([np.where(np.arange(60) == 20, np.nan, d), 2 * d**2 + 1])
    held_out = varinv.solve(h, table, **options | {"columns": "d=1,sigma=2"})
    assert read_fit_table(varinv)["loo_residual"][20] == approx(d[20] - held_out.fitted[20])


def test_default_selects_skewed_noise(varinv):
    h = make_blur_matrix(400, 40)
    rng = np.random.default_rng(0)
    result = varinv.solve(
        h,
        h @ make_bump(40) + 0.02 * (stats.skewnorm.rvs(-8, size=400, random_state=rng) - find_skew_t_mode(-8, np.inf)),
        prior="diff2",
    )
    assert result.noise == "skew-t"
    assert result.hyper.alpha.upper < -2


def test_engine_batch_and_thread_count_invariance(varinv):
    h = make_blur_matrix(300, 150)
    d = h @ make_bump(150) + 0.01 * stats.t.ppf(stats.norm.cdf(generate_portable_noise(300)), 2)
    d[17] = np.nan
    single = varinv.solve(h, d, prior="diff2", engine="dense", threads=1)
    assert_same(varinv.solve(h, d, prior="diff2", engine="dense", threads=3), single, 1e-4)
    assert_same(varinv.solve(h, d, prior="diff2", engine="lowrank"), single, 0.02)
    assert_same(varinv.solve(h, np.column_stack([2 * d, d]), prior="diff2", each=True)[1], single, 0.02)


def test_large_nu_gives_the_gaussian_posterior(varinv):
    h, d = make_blur_problem()
    options = {
        "prior": make_difference_matrix(40, 2),
        "extra": np.cos(np.arange(60) * 2.0),
        "prior_mean": make_bump(40) / 2,
        "area": "10:20",
    }
    exact = varinv.solve(h, d, noise="gaussian", **options)
    student_t = varinv.solve(h, d, nu=1e5, **options)
    assert_same(student_t, exact, 0.03)
    assert student_t.log_evidence == approx(exact.log_evidence, abs=0.05)
    assert student_t.noise == "t"
    assert dict(student_t.derived["area(10:20)"]) == approx(dict(exact.derived["area(10:20)"]), rel=0.03)


@pytest.mark.parametrize(
    ("name", "response", "regressors", "estimates", "log_likelihood"),
    [
        ("marietta", "m.marietta", "1,t", (-0.05127, 1.2481, 0.06555, 1.246, 3.319), 73.083),
        ("ais", "Fe", "1", (22.290, 62.12, 7.244, 7.440), -1029.186),
    ],
)
def test_intervals_contain_maximum_likelihood_estimates_from_r(
    varinv, library, name, response, regressors, estimates, log_likelihood
):
    table = np.genfromtxt(get_measurement_path(f"skewt/{name}.csv"), delimiter=",", names=True, deletechars='"')
    d = table[response].copy()
    h = np.column_stack([np.ones(len(d)), table["CRSP"]]) if "t" in regressors else np.ones((len(d), 1))
    result = varinv.solve(h, d, prior="none", noise="skew-t", centre="location")
    lower, upper = (
        [*result[end], *(result.hyper[key][end] for key in ("sigma", "alpha", "nu"))] for end in ("lower", "upper")
    )
    assert np.all(np.less(lower, estimates))
    assert np.all(np.less(estimates, upper))
    assert sum(library.vi_noise_log_density(e, *estimates[-3:]) for e in d - h @ estimates[:-3]) == approx(
        log_likelihood, abs=2e-3
    )


def test_noise_log_density_matches_reference_values(library):
    values = [
        library.vi_noise_log_density(e, 1, alpha, nu) for e, alpha, nu in [(1, 2, 4), (-10, 5, 4), (-10, 20, 1000)]
    ]
    assert values == approx([-0.897855544805, -18.2427949495, -1864.44813492], rel=1e-11)


@pytest.mark.parametrize(("name", "noise"), [("cauchy-impulsive", "t"), ("cauchy-skew", "skew-t"), ("heat-flux", "t")])
def test_robust_noise_reduces_demo_error(varinv, name, noise):
    robust_errors, gaussian_errors = (
        [varinv.run_json("demo", name, noise=family, seed=seed, noise_level=0.02).error for seed in range(7)]
        for family in (noise, "gaussian")
    )
    assert np.median(robust_errors) < min(np.median(gaussian_errors), 0.2)


def test_heat_flux_model_matches_series_solution(varinv):
    varinv.run_json("demo", "heat-flux", export=".")
    h = np.loadtxt(varinv.directory / "H.csv", delimiter=",")
    t = 2.4 * np.arange(1, 161)[:, None] / 200
    k = np.arange(1, 200)
    series = t[:, 0] - 1 / 6 - 2 / np.pi**2 * np.sum((-1.0) ** k * np.exp(-(k**2) * np.pi**2 * t) / k**2, axis=1)
    assert h[:160].sum(axis=1) == approx(series, abs=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "t", "method": "map"}, "refined, vb or mcmc"),
        ({"noise": "gaussian", "nu": 3}, "no nu"),
        ({"noise": "t", "alpha": 1}, "no skewness"),
        ({"noise": "skew-t", "nu": 1, "centre": "mean"}, "no mean"),
        ({"profile_nu": True}, "--noise t"),
        ({"correlation": "ar1", "adapt": 1}, "--adapt"),
        ({"columns": "d=1,noise-group=1"}, "at most 32"),
        ({"columns": "d=1,noise-group=c1>0.89"}, "at least 3"),
    ],
)
def test_invalid_options_are_rejected(varinv, options, message):
    assert message in varinv.get_input_error(*make_blur_problem(), **options)


def test_tikhonov_warns_of_outliers(varinv):
    h, d = make_blur_problem()
    d[10] += 1
    assert varinv.solve(h, d, prior="diff2", method="tikhonov").has_warning("hold outliers")
