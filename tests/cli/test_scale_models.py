"""Counts, a variance that follows the fitted value, and a scale that varies along the data."""

import numpy as np
import pytest
from problems import compute_relative_error, make_blur_matrix, make_midpoints, skip_if_sanitized
from pytest import approx
from scipy import optimize, stats

T = make_midpoints(120)
X = make_midpoints(30)
MATRIX = stats.norm.pdf(T[:, None], X, 0.03) / len(X)
TRUTH = 0.03 + np.exp(-0.5 * ((X - 0.4) / 0.1) ** 2)
EXACT = MATRIX @ TRUTH
SDS = {"fitted": 0.05 * EXACT, "smooth": np.where(T < 0.5, 0.002, 0.04), "none": np.full(len(T), 0.02)}
DECAY = {"model": "d ~ a*exp(-t/tau)", "start": "a=40,tau=0.15"}


def simulate_gaussian(scale_model, seed=1):
    return EXACT + SDS[scale_model] * np.random.default_rng(seed).standard_normal(len(T))


def simulate_counts(rates, seed=1):
    return np.random.default_rng(seed).poisson(rates).astype(float)


def fit_formula(varinv, data, **options):
    rows = "".join(f"{t},{d}\n" for t, d in zip(T, data, strict=True))
    return varinv.run_json("fit", varinv.write_file("d.csv", "t,d\n" + rows), **options)


@pytest.mark.parametrize("scale_model", SDS)
@pytest.mark.parametrize("options", [{"prior": "diff2"}, {"prior": "diff2", "engine": "krylov"}], ids=str)
def test_selected_scale_model_matches_known_sigmas(varinv, scale_model, options):
    data = simulate_gaussian(scale_model)
    result = varinv.solve(MATRIX, data, **options)
    known = varinv.solve(MATRIX, np.column_stack([data, SDS[scale_model]]), columns="d=1,sigma=2", **options)
    assert (result.noise, result.scale_model, result.outliers) == ("gaussian", scale_model, [])
    assert known.scale_model == "none"
    assert np.median(np.abs(result.mean - known.mean) / known.sd) < 0.5
    assert np.median(result.sd / known.sd) == approx(1, abs=0.25)


@pytest.mark.parametrize("scale_model", SDS)
def test_scale_model_is_selected_under_the_default_prior(varinv, scale_model):
    result = varinv.solve(MATRIX, simulate_gaussian(scale_model))
    assert (result.prior, result.scale_model, result.outliers) == ("adaptive", scale_model, [])
    assert compute_relative_error(result.mean, TRUTH) < 0.06


@pytest.mark.parametrize("scale_model", ["fitted", "smooth"])
def test_scale_model_is_independent_of_units(varinv, scale_model):
    data = simulate_gaussian(scale_model)
    baseline = varinv.solve(MATRIX, data, prior="diff2")
    scaled = varinv.solve(1e6 * MATRIX, 1e-9 * data, prior="diff2")
    assert 1e15 * scaled.mean == approx(baseline.mean, abs=1e-3 * baseline.sd.min())
    assert 1e15 * scaled.sd == approx(baseline.sd, rel=1e-3)


def test_outliers_are_listed_under_a_varying_scale(varinv):
    data = simulate_gaussian("fitted")
    data[[10, 50, 100]] += [0.1, -0.7, 0.1]
    data[20] = np.nan
    result = varinv.solve(MATRIX, data, prior="diff2")
    assert (result.scale_model, result.outliers) == ("fitted", [11, 51, 101])
    assert compute_relative_error(result.mean, TRUTH) < 0.05


@pytest.mark.parametrize("options", [{"scale_model": "none"}, {"noise": "gaussian"}, {"sigma": 0.02}], ids=str)
def test_options_keep_a_constant_scale(varinv, options):
    result = varinv.solve(MATRIX, simulate_gaussian("smooth"), prior="diff2", method="vb", **options)
    assert result.scale_model == "none"


def test_sampler_checks_the_selected_scale_model(varinv):
    result = varinv.solve(MATRIX, simulate_gaussian("fitted"), prior="diff2", check=True)
    assert (result.scale_model, result.warnings) == ("fitted", [])


@pytest.mark.parametrize("options", [{}, {"noise": "poisson"}], ids=str)
def test_sparse_counts_match_poisson_maximum_likelihood(varinv, options):
    counts = simulate_counts(50 * np.exp(-T / 0.1))
    result = fit_formula(varinv, counts, **DECAY, **options)
    design = np.column_stack([np.ones(len(T)), -T])
    estimate = optimize.fsolve(lambda b: design.T @ (counts - np.exp(design @ b)), [4, 10])
    covariance = np.linalg.inv(design.T * np.exp(design @ estimate) @ design)
    tau, tau_sd = 1 / estimate[1], np.sqrt(covariance[1, 1]) / estimate[1] ** 2
    assert (result.noise, result.outliers, result.warnings) == ("poisson", [], [])
    assert result.mean[1] == approx(tau, abs=0.25 * tau_sd)
    assert result.sd[1] == approx(tau_sd, rel=0.1)


@pytest.mark.parametrize("peak", [20, 20000])
def test_selected_counts_match_the_poisson_factor(varinv, peak):
    counts = simulate_counts(peak * MATRIX @ (TRUTH + 0.1))
    selected = varinv.solve(MATRIX, counts, prior="diff2")
    exact = varinv.solve(MATRIX, counts, prior="diff2", noise="poisson")
    assert selected.noise == "poisson"
    assert np.abs((selected.mean - exact.mean) / exact.sd).max() < 0.5
    assert selected.sd == approx(exact.sd, rel=0.2)
    assert selected.log_evidence == approx(exact.log_evidence, abs=1.5)


@pytest.mark.parametrize("options", [{}, {"noise": "poisson"}], ids=str)
def test_count_sigmas_with_empty_bins_equal_no_sigmas(varinv, options):
    counts = simulate_counts(20 * EXACT)
    table = np.column_stack([counts, np.sqrt(counts)])
    result = varinv.solve(MATRIX, table, columns="d=1,sigma=2", prior="diff2", method="vb", **options)
    plain = varinv.solve(MATRIX, counts, prior="diff2", method="vb", **options)
    assert counts.min() == 0
    assert result.noise == "poisson"
    assert np.median(np.abs(result.mean - plain.mean) / plain.sd) < 0.2


def test_named_poisson_noise_keeps_the_default_prior(varinv):
    result = varinv.solve(MATRIX, 2.5 * simulate_counts(200 * EXACT), noise="poisson", gain=2.5)
    assert (result.prior, result.warnings) == ("adaptive", [])
    assert compute_relative_error(result.mean, 500 * TRUTH) < 0.1


def test_outliers_among_counts_are_set_aside(varinv):
    counts = simulate_counts(500 * EXACT)
    counts[5::20] += 400
    result = varinv.solve(MATRIX, counts)
    assert (result.noise, result.outliers, result.warnings) == ("poisson", list(range(6, 121, 20)), [])
    assert compute_relative_error(result.mean, 500 * TRUTH) < 0.07


@pytest.mark.parametrize("sd", [2, 100])
def test_integers_with_another_variance_are_not_counts(varinv, sd):
    data = np.round(1000 * MATRIX @ (TRUTH + 0.6) + sd * np.random.default_rng(1).standard_normal(len(T)))
    result = varinv.solve(MATRIX, data, prior="diff2")
    assert (result.noise, result.scale_model) == ("gaussian", "none")


def test_counts_with_an_unknown_gain_follow_the_fitted_value(varinv):
    result = varinv.solve(MATRIX, 9 * simulate_counts(500 * EXACT), prior="diff2")
    assert (result.noise, result.scale_model) == ("gaussian", "fitted")


def test_smooth_misfit_is_not_a_run_of_outliers(varinv):
    data = 1 + 2 * T + 0.3 * np.exp(-T / 0.06) + 0.001 * np.random.default_rng(1).standard_normal(len(T))
    result = fit_formula(varinv, data, model="d ~ a+b*t", start="a=1,b=1", method="vb")
    assert (result.noise, result.correlation) == ("gaussian", "ar1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_model": "fitted", "method": "tikhonov"}, "does not go with a method other than"),
        ({"scale_model": "smooth", "noise": "poisson"}, "does not go with --noise poisson"),
        ({"scale_model": "smooth", "correlation": np.eye(len(T))}, "does not go with a covariance"),
        ({"scale_model": "rough"}, "takes auto, none, fitted, smooth"),
    ],
)
def test_invalid_scale_model_names_cause(varinv, options, message):
    assert message in varinv.get_input_error(MATRIX, simulate_counts(100 * EXACT), **options)


def test_compare_rejects_a_gain_without_poisson_noise(varinv):
    data = varinv.write_data(simulate_counts(100 * EXACT))
    process = varinv.run("compare", "solve", data, matrix=MATRIX, noise="gaussian,t", gain=2)
    assert process.returncode == 2
    assert "--gain and --read-noise are for --noise poisson" in process.stderr


@pytest.mark.parametrize("first_row", [0, 150, 385])
def test_burst_of_one_sign_is_outliers_and_not_a_scale(varinv, first_row):
    rng = np.random.default_rng(0)
    h = rng.normal(2, 1, (400, 6))
    d = h @ rng.normal(size=6) + rng.normal(0, 0.3, 400)
    d[first_row : first_row + 15] += 50
    result = varinv.solve(h, d, prior="identity")
    assert result.scale_model == "none"
    assert set(range(first_row + 1, first_row + 16)) <= set(result.outliers)


@skip_if_sanitized
def test_final_fit_with_a_scale_model_keeps_the_signal(varinv):
    """With 5% noise over four decades, these data's last update of the variances can explain the peak as noise."""
    x = make_midpoints(100)
    h = make_blur_matrix(100, 100, 0.025)
    peaks = [(1500, 0.25, 0.03), (40, 0.55, 0.03), (3, 0.8, 0.04)]
    truth = 3 + sum(area * stats.norm.pdf(x, centre, sd) for area, centre, sd in peaks)
    noise = np.random.default_rng([6, 252563081, 6]).standard_normal(100)
    assert compute_relative_error(varinv.solve(h, h @ truth * (1 + 0.05 * noise)).mean, truth) < 0.3
