"""Each method, against reference values and its defining equations."""

import re

import numpy as np
import pytest
from problems import (
    compute_relative_error,
    generate_portable_noise,
    get_measurement_path,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    make_difference_matrix,
)
from pytest import approx
from reference import Posterior, assert_exact, assert_moments, assert_same, make_eta_grid, solve_conditional
from scipy import stats

GAUSSIAN_DIFF2 = {"prior": "diff2", "noise": "gaussian"}
METHODS = [{"method": name} for name in ("refined", "vb", "vb-point", "map", "tikhonov")] + [
    {"method": "tikhonov", "rule": "lcurve"}
]


def test_vb_matches_reference_values(varinv):
    result = varinv.solve(*make_blur_problem(), method="vb", **GAUSSIAN_DIFF2)
    assert (result.hyper.eta.mean, result.hyper.sigma.mean) == approx((0.0500133, 0.0101351), rel=1e-5)
    assert (result.mean[15], result.sd[15]) == approx((0.992878, 0.020494), abs=1e-6)
    assert (result.dof, compute_relative_error(result.mean, make_bump(40))) == approx((12.80, 0.0340), rel=2e-3)
    tau = stats.gamma(30, scale=result.hyper.sigma.mean**-2 / 30)
    assert result.hyper.sigma.upper == approx(tau.ppf(0.025) ** -0.5)
    assert result.hyper.eta.lower == approx(result.hyper.eta.mean * stats.f.ppf(0.025, 38, 60))


@pytest.mark.parametrize("options", [*METHODS, {"adapt": 1}])
@pytest.mark.parametrize(("h_scale", "d_scale"), [(1, 1e6), (1, 1e-12), (1e-6, 1), (1e12, 1e-6), (1e-12, 1e12)])
def test_scale_invariance(varinv, options, h_scale, d_scale):
    h, d = make_blur_problem()
    baseline = varinv.solve(h, d, **GAUSSIAN_DIFF2, **options)
    scaled = varinv.solve(h * h_scale, d * d_scale, **GAUSSIAN_DIFF2, **options)
    assert_moments(scaled.mean * h_scale / d_scale, scaled.sd * h_scale / d_scale, (baseline.mean, baseline.sd), 1e-5)
    assert scaled.hyper.eta.median == approx(baseline.hyper.eta.median * h_scale**2, rel=1e-5, abs=0)


@pytest.mark.parametrize(
    "assumptions",
    [
        {"sigma": 0.02},
        {"lambda_": 300},
        {"lambda_": 1e12},
        {"tau_prior": (30, 0.01)},
        {"lambda_prior": (5, 0.1), "tau_prior": (2, 1e-4)},
        {"lambda_prior": (200, 1e-9)},
    ],
)
def test_refined_is_exact_with_fixed_values_and_gamma_priors(varinv, assumptions):
    h, d = make_blur_problem()
    options = {name: ",".join(map(str, np.atleast_1d(value))) for name, value in assumptions.items()}
    result = varinv.solve(h, d, **GAUSSIAN_DIFF2, **options)
    posterior = assert_exact(result, h, d, make_difference_matrix(40, 2), 1e-3, **assumptions)
    assert result.hyper.eta.mean == approx(posterior.weight @ posterior.etas, rel=1e-3)
    assert result.hyper.sigma.mean**2 + result.hyper.sigma.sd**2 == approx(posterior.weight @ posterior.noise, rel=1e-3)


def test_small_fixed_sigma_is_not_clipped_by_eta_limits(varinv):
    d = 3 * generate_portable_noise(200)
    assert varinv.solve(np.eye(200), d, sigma=1e-7, noise="gaussian", prior="identity").hyper["lambda"].mean == approx(
        1 / np.mean(d**2), rel=1e-3
    )


def test_fixed_eta_gives_student_t_intervals(varinv):
    h, d = make_blur_problem()
    result = varinv.solve(h, d, eta=0.05, level=0.99, **GAUSSIAN_DIFF2)
    x, root, objective, _ = solve_conditional(h, d, make_difference_matrix(40, 2), 0.05)
    assert result.upper == approx(x + stats.t.ppf(0.995, 58) * np.sqrt(objective / 58) * np.linalg.norm(root, axis=1))


@pytest.mark.parametrize(("method", "trace_factor", "mode_offset"), [("vb", 1, 0), ("vb-point", 0, 0), ("map", 0, 1)])
@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "published"}, {"lambda_prior": "3,0.01", "tau_prior": "2,1e-3"}, {"sigma": 0.02}, {"lambda_": 100}],
)
def test_fixed_points_solve_their_equations(varinv, method, trace_factor, mode_offset, options):
    h, d = make_blur_problem()
    penalty_matrix = make_difference_matrix(40, 2)
    result = varinv.solve(h, d, method=method, **GAUSSIAN_DIFF2, **options)
    default_prior = "1,1e-10" if "preset" in options else "0,0"
    (a0, b0), (a1, b1) = (
        map(float, options.get(name, default_prior).split(",")) for name in ("lambda_prior", "tau_prior")
    )
    tau = result.hyper.sigma.mean**-2
    lambda_ = result.hyper["lambda"].mean
    x, root, _, _ = solve_conditional(h, d, penalty_matrix, lambda_ / tau)
    assert_moments(result.mean, result.sd, (x, np.linalg.norm(root, axis=1) / np.sqrt(tau)), 1e-6)
    penalty = np.sum((penalty_matrix @ x) ** 2) + trace_factor * np.sum((penalty_matrix @ root) ** 2) / tau
    misfit = np.sum((h @ x - d) ** 2) + trace_factor * np.sum((h @ root) ** 2) / tau
    assert lambda_ == approx(
        options.get("lambda_", (a0 + (20 if "preset" in options else 19) - mode_offset) / (penalty / 2 + b0))
    )
    assert tau == approx(0.02**-2 if "sigma" in options else (a1 + 30 - mode_offset) / (misfit / 2 + b1))


def test_vb_selects_the_fixed_point_with_the_highest_bound(varinv):
    h = np.vstack([np.diag([1.0] * 5 + [1e-3] * 25), np.zeros((30, 30))])
    d = np.repeat([100, 10, 0.1], [5, 25, 30]) * generate_portable_noise(60)
    best, other = (varinv.solve(h, d, method="vb", noise="gaussian", start_eta=start) for start in (None, 0.1))
    assert other.converged
    assert other.hyper.eta.mean > 1e3 * best.hyper.eta.mean
    assert best.log_evidence > other.log_evidence


@pytest.mark.parametrize("m", [80, 160, 320, 1280])
def test_error_is_independent_of_grid_size(varinv, m):
    assert compute_relative_error(
        varinv.solve(*make_blur_problem(m), method="vb", **GAUSSIAN_DIFF2).mean, make_bump(m)
    ) == approx(0.034, abs=0.002)


@pytest.mark.parametrize("method", ["map", "vb-point"])
def test_point_estimates_report_a_degenerate_solution(varinv, method):
    result = varinv.solve(*make_blur_problem(320), method=method, status=3, **GAUSSIAN_DIFF2)
    assert not result.converged
    assert result.has_warning("no interior solution")


def test_iteration_limit_gives_status_3(varinv):
    assert varinv.solve(
        *make_blur_problem(), method="vb", start_eta=10, max_iter=2, status=3, **GAUSSIAN_DIFF2
    ).has_warning("not converged")


def test_null_space_keeps_its_prior_variance(varinv):
    result = varinv.solve([[1, 2, 2]], [10], sigma=1, lambda_=1)
    assert (*result.mean, *result.sd**2) == approx((1, 2, 2, 0.9, 0.6, 0.6))


def test_boundary_conditions_match_reference_values(varinv):
    options = {"prior": "diff2", "sigma": 1, "eta": 10}
    assert varinv.solve(np.eye(5), [3] * 5, **options).mean == approx([3] * 5)
    expected = [1.11153, 1.87967, 2.14988, 1.87967, 1.11153]
    assert varinv.solve(np.eye(5), [3] * 5, ends="zero", **options).mean == approx(expected, abs=1e-5)
    fixed_ends = varinv.solve(np.eye(7), [3] * 7, ends="zero", grid="0:6:7", **options)
    assert fixed_ends.mean == approx([0, *expected, 0], abs=1e-5)
    assert fixed_ends.sd[0] == fixed_ends.upper[6] == 0


def test_lcurve_rule_matches_reference_eta(varinv):
    assert varinv.solve(*make_blur_problem(), method="tikhonov", rule="lcurve").hyper.eta.mean == approx(
        6.9e-4, rel=0.02
    )
    assert "no corner" in varinv.get_input_error(np.eye(3), [1, 2, 3], method="tikhonov", rule="lcurve")


@pytest.mark.parametrize("scale", [1, 1e6])
def test_gcv_rule_matches_reference_eta(varinv, scale):
    h, d = make_blur_problem()
    result = varinv.solve(h * scale, d, method="tikhonov", rule="gcv", prior="diff2")
    assert result.hyper.eta.mean == approx(0.23122 * scale**2, rel=1e-4)
    assert result.hyper.sigma.mean**2 == approx(np.sum((d - result.fitted) ** 2) / (60 - result.dof))


@pytest.mark.parametrize("eta", [3e-7, 1e-6])
def test_tikhonov_estimates_small_sigma_at_large_eta(varinv, eta):
    h, d = make_blur_problem(noise=1e-9)
    x, root, _, _ = solve_conditional(h, d, make_difference_matrix(40, 2), eta)
    sigma = np.sqrt(np.sum((d - h @ x) ** 2) / (len(d) - np.sum((h @ root) ** 2)))
    result = varinv.solve(h, d, method="tikhonov", eta=eta, prior="diff2")
    assert result.hyper.sigma.mean == approx(sigma, rel=1e-3, abs=0)


@pytest.mark.parametrize("noise", [0.01, 1e-7, 1e-8, 3e-9, 1e-9, 3e-10])
def test_discrepancy_rule_matches_residual_to_sigma(varinv, noise):
    h, d = make_blur_problem(noise=noise)
    result = varinv.solve(h, d, method="tikhonov", rule="discrepancy", sigma=1.1 * noise, prior="diff2")
    assert np.sqrt(np.mean((d - result.fitted) ** 2)) == approx(1.1 * noise, rel=1e-4, abs=0)


def test_discrepancy_rule_rejects_missing_or_unattainable_sigma(varinv):
    assert "needs the noise level" in varinv.get_input_error(
        *make_blur_problem(), method="tikhonov", rule="discrepancy"
    )
    assert "closest fit" in varinv.get_input_error(
        *make_blur_problem(), method="tikhonov", rule="discrepancy", sigma=1e-4
    )


def test_solution_is_accurate_with_a_singular_gram_matrix(varinv):
    result = varinv.solve([[1, 1], [1e-9, 0], [0, 1e-9]], [3, 1e-9, 2e-9], method="tikhonov", eta=1e-18)
    assert result.mean == approx([1.25, 1.75], rel=1e-6)


@pytest.mark.parametrize("options", [{}, {"method": "vb"}, {"method": "tikhonov"}])
def test_noise_free_and_zero_data_give_warnings(varinv, options):
    h, d = make_blur_problem(noise=0)
    clean = varinv.solve(h, d, prior="diff2", **options)
    zero = varinv.solve(h, 0 * d, prior="diff2", **options)
    assert compute_relative_error(clean.mean, make_bump(40)) < 1e-5
    assert clean.has_warning("free of noise")
    assert not zero.mean.any()
    assert zero.has_warning("all zero")
    assert np.isfinite([clean.sd, clean.upper, zero.sd, zero.upper]).all()


def test_eta_limits_give_warnings(varinv):
    assert varinv.solve(make_blur_matrix(60, 40), generate_portable_noise(120)[60:], **GAUSSIAN_DIFF2).has_warning(
        "no signal"
    )
    assert varinv.solve(np.eye(30), generate_portable_noise(30), noise="gaussian", prior="identity").has_warning(
        "do not determine the noise level"
    )


def test_sigmas_are_known_up_to_a_factor(varinv):
    h = make_blur_matrix(60, 40)
    sigmas = np.tile([0.01, 0.5], 30)
    d = h @ make_bump(40) + sigmas * generate_portable_noise(60)
    options = {"columns": "d=1,sigma=2", "method": "vb", **GAUSSIAN_DIFF2}
    result = varinv.solve(h, np.column_stack([d, sigmas]), **options)
    assert (compute_relative_error(result.mean, make_bump(40)), result.hyper.sigma.mean) == approx(
        (0.0234, 1.0866), abs=1e-4
    )
    assert not result.warnings
    assert_same(varinv.solve(h, np.column_stack([d, 20 * sigmas]), **options), result)
    assert varinv.solve(h, np.column_stack([d, sigmas]), trust_sigma=True, **options).hyper.sigma.mean == 1


def test_underestimated_sigmas_give_a_warning(varinv):
    result = varinv.solve(*make_blur_problem(), columns="d=1,sigma=0.001", method="vb", **GAUSSIAN_DIFF2)
    assert result.hyper.sigma.mean == approx(10.135, abs=1e-3)
    assert result.has_warning("too small")


def test_functional_sd_uses_the_full_covariance(varinv):
    result = varinv.solve([[1, 1]], [2], sigma=0.1, lambda_=1, functional=[1, 1], area="1:2")
    assert result.sd == approx([0.708864] * 2, abs=1e-6)
    assert result.derived.functional1.sd == result.derived["area(1:2)"].sd == approx(0.099751, abs=1e-6)


def test_lsq_gives_classical_standard_errors(varinv):
    h = np.vander(np.linspace(0, 1, 12), 3)
    d = h @ [1, 2, 3] + 0.1 * generate_portable_noise(12)
    x, rss = np.linalg.lstsq(h, d, rcond=None)[:2]
    result = varinv.solve(h, d, method="lsq")
    standard_errors = np.sqrt(rss / 9 * np.diag(np.linalg.inv(h.T @ h)))
    assert (*result.mean, *result.sd) == approx((*x, *standard_errors))
    assert result.lower == approx(x - stats.t.ppf(0.975, 9) * standard_errors)
    assert varinv.solve(h, d, prior="none", noise="gaussian").lower == approx(result.lower)


@pytest.mark.parametrize("shape", [(20, 8), (6, 15)])
def test_lsq_gives_the_minimum_norm_solution(varinv, shape):
    draw_normal = np.random.default_rng(0).standard_normal
    h = draw_normal((shape[0], 4)) @ draw_normal((4, shape[1])) * np.geomspace(1, 100, shape[1])
    d = draw_normal(shape[0])
    result = varinv.solve(h, d, method="lsq")
    assert result.mean == approx(np.linalg.pinv(h, 1e-12) @ d)
    assert result.has_warning("rank deficient")
    assert "improper" in varinv.get_input_error(h, d, prior="none")


@pytest.mark.parametrize(("name", "digits"), [("Filip", 7), ("Longley", 10)])
def test_lsq_matches_nist_certified_values(varinv, name, digits):
    path = get_measurement_path(f"nist/{name}.dat")
    certified = np.array(re.findall(r"^ +B\d+ +(\S+) +(\S+)", path.read_text(), re.MULTILINE), dtype=float)
    table = np.loadtxt(path, skiprows=60)
    h = table[:, 1:] ** np.arange(11) if name == "Filip" else np.column_stack([np.ones(16), table[:, 1:]])
    result = varinv.solve(h, table[:, 0].copy(), method="lsq")
    assert np.column_stack([result.mean, result.sd]) == approx(certified, rel=10.0**-digits, abs=0)


def test_intervals_are_mixture_quantiles(varinv):
    h, d = make_blur_problem(noise=0.3)
    result = varinv.solve(h, d, sigma=0.3, level=0.999, **GAUSSIAN_DIFF2)
    posterior = Posterior(
        h, d, make_difference_matrix(40, 2), np.geomspace(1e-3, make_eta_grid(result)[-1], 200), sigma=0.3
    )
    z_scores = (result.lower - posterior.means) / (0.3 * np.linalg.norm(posterior.roots, axis=2))
    assert posterior.weight @ stats.norm.cdf(z_scores) == approx(np.full(40, 0.0005), rel=0.01)
