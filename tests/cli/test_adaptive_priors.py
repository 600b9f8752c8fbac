"""The priors adaptive and log-smooth, and --prior auto."""

import itertools

import numpy as np
import pytest
from problems import (
    compute_relative_error,
    generate_portable_noise,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    make_midpoints,
)
from scipy import linalg, optimize, special

PRIORS = ["adaptive", "log-smooth"]


def generate_process_members(matrix):
    """Yield the log prior and the covariance of each Gaussian process in docs/priors.md, for a design of full rank."""
    size = matrix.shape[1]
    t = make_midpoints(size)
    correlation = np.sum(matrix[:, 1:] * matrix[:, :-1]) / np.sum(matrix**2)
    yield 3.5 - 4.5 * correlation**2, np.eye(size)
    warped = [np.log1p(15 * position) / np.log(16) for position in (t, 1 - t)]
    kinds = [(0, t, 0.5), (-1, t, 0), (-3, warped[0], 0.5), (-3, warped[1], 0.5)]
    for (log_prior, s, margin), smoothness, index in itertools.product(kinds, range(4), range(10)):
        length, domain = np.geomspace(1 / size, 2, 10)[index], 1 + 2 * margin
        omega = np.pi / domain * np.arange(1, domain * size + 1)
        square = (omega * min(length, 0.4 * domain)) ** 2
        spectrum = np.exp(-square / 2) if smoothness == 3 else (1 + square / (2 * smoothness + 1)) ** -(smoothness + 1)
        sines = np.sin(np.outer(s + margin, omega))
        covariance = 2 * (sines * spectrum / spectrum.sum()) @ sines.T
        if margin:
            covariance += 1 + length**4 + (length**2 + length**4) * np.outer(2 * s - 1, 2 * s - 1)
        yield log_prior - (3 - smoothness) - 0.7 * max(7 - index, 0), covariance


def compute_process_posterior(matrix, data, sigma, prior_matrix=None):
    """Return the mean, the sd and the log evidence of the exact average over those members and their amplitudes."""
    log_priors, log_likelihoods, means, variances = [], [], [], []
    for log_prior, covariance in generate_process_members(matrix if prior_matrix is None else prior_matrix):
        values, vectors = np.linalg.eigh(matrix @ covariance @ matrix.T)
        scale = sigma**2 * np.exp(np.arange(-3, 20, 0.25))[:, None] / values.sum()
        total, rotated, cross = scale * values.clip(0) + sigma**2, vectors.T @ data, vectors.T @ matrix @ covariance
        log_priors.append(log_prior)
        log_likelihoods.append(-np.sum(np.log(2 * np.pi * total) + rotated**2 / total, axis=1) / 2)
        means.append(scale * (rotated / total) @ cross)
        variances.append(scale * np.diag(covariance) - scale**2 / total @ cross**2)
    log_joint = np.ravel(special.log_softmax(log_priors)[:, None] + log_likelihoods) - np.log(144)
    weights, means = special.softmax(log_joint), np.vstack(means)
    mean = weights @ means
    return mean, np.sqrt(weights @ (np.vstack(variances) + (means - mean) ** 2)), special.logsumexp(log_joint)


def test_adaptive_matches_the_exact_process_average(varinv):
    matrix = make_blur_matrix(40, 24, 0.04)
    data = matrix @ (1 + np.sin(7 * make_midpoints(24))) + 0.03 * generate_portable_noise(40)
    result = varinv.solve(matrix, data, prior="adaptive", sigma=0.03, noise="gaussian", draws=8000)
    mean, sd, log_evidence = compute_process_posterior(matrix, data, 0.03)
    assert result.reasons[-1].endswith("no atoms")
    assert np.max(abs(result.mean - mean) / sd) < 0.15
    np.testing.assert_allclose(result.sd, sd, rtol=0.1)
    assert result.log_evidence == pytest.approx(log_evidence, abs=0.15)


def test_chains_match_the_exact_process_average(varinv):
    matrix = make_blur_matrix(40, 24, 0.04)
    data = matrix @ (1 + np.sin(7 * make_midpoints(24))) + 0.03 * generate_portable_noise(40)
    result = varinv.solve(matrix, data, prior="adaptive", sigma=0.03, noise="gaussian", method="mcmc")
    mean, sd, _ = compute_process_posterior(matrix, data, 0.03)
    assert (result.method, result.converged) == ("mcmc", True)
    assert np.max(abs(result.mean - mean) / sd) < 0.15
    np.testing.assert_allclose(result.sd, sd, rtol=0.12)


def test_chains_match_a_quadrature_over_rho(varinv):
    matrix, noise = make_blur_matrix(40, 16, 0.04), generate_portable_noise(40)
    for i in range(1, 40):
        noise[i] = 0.6 * noise[i - 1] + 0.8 * noise[i]
    data, rhos = matrix @ (1 + np.sin(7 * make_midpoints(16))) + 0.03 * noise, np.linspace(-0.15, 0.95, 12)
    means, sds, log_evidences = [], [], []
    for rho in rhos:  # The prior is the same for each.
        whitening = np.linalg.inv(np.linalg.cholesky(linalg.toeplitz(rho ** np.arange(40))))
        mean, sd, log_evidence = compute_process_posterior(whitening @ matrix, whitening @ data, 0.03, matrix)
        means.append(mean)
        sds.append(sd)
        log_evidences.append(log_evidence + np.log(np.diag(whitening)).sum())
    weights = special.softmax(log_evidences)
    mean = weights @ means
    sd = np.sqrt(weights @ (np.square(sds) + (means - mean) ** 2))
    result = varinv.solve(matrix, data, sigma=0.03, noise="gaussian", correlation="ar1", method="mcmc")
    assert result.hyper["rho"].mean == pytest.approx(weights @ rhos, abs=0.02)
    assert result.hyper["rho"].sd == pytest.approx(np.sqrt(weights @ (rhos - weights @ rhos) ** 2), rel=0.15)
    assert np.max(abs(result.mean - mean) / sd) < 0.2
    np.testing.assert_allclose(result.sd, sd, rtol=0.15)


def test_log_smooth_chains_match_the_conjugate_posterior_of_precise_data(varinv):
    """Where the data determine x, the prior has no effect, and x, z and sigma have the posterior of a regression."""
    generator = np.random.default_rng(1)
    design, truth = generator.standard_normal((40, 12)), np.exp(np.sin(np.arange(12.0) ** 2))
    data = design @ truth + 0.01 * generator.standard_normal(40)
    mean, (squares,), *_ = np.linalg.lstsq(design, data, rcond=None)
    sd = np.sqrt(squares / (40 - 12 - 2) * np.diag(np.linalg.inv(design.T @ design)))
    result = varinv.solve(design[:, :10], data, extra=design[:, 10:], nonneg=True, noise="gaussian", method="mcmc")
    extras = result.derived.values()
    assert np.max(abs(np.r_[result.mean, [z.mean for z in extras]] - mean) / sd) < 0.2
    np.testing.assert_allclose(np.r_[result.sd, [z.sd for z in extras]], sd, rtol=0.1)
    assert result.hyper["sigma"].median == pytest.approx(np.sqrt(squares / special.chdtri(28, 0.5)), rel=0.02)


@pytest.mark.parametrize("prior", PRIORS)
def test_chains_sample_the_tail_index_and_do_not_depend_on_the_threads(varinv, prior):
    matrix, data = make_blur_problem()
    data[[10, 25, 45]] += 1
    serial, parallel = (
        varinv.solve(matrix, data, prior=prior, method="mcmc", draws=100, chains=2, threads=count, status=3)
        for count in (1, 2)
    )
    np.testing.assert_array_equal(serial.mean, parallel.mean)
    assert 0.5 < serial.hyper["nu"].lower < serial.hyper["nu"].upper < 3
    assert compute_relative_error(serial.mean, make_bump(40)) < 0.08


def test_adaptive_recovers_steps_like_least_squares_at_known_edges(varinv):
    matrix, levels = make_blur_matrix(90, 60, 0.03), np.eye(3)[np.digitize(np.arange(60), [17, 38])]
    data = matrix @ levels @ [1, 3, 0.5] + 0.02 * generate_portable_noise(90)
    result = varinv.solve(matrix, data, prior="adaptive")
    design = matrix @ levels
    expected = levels @ np.linalg.lstsq(design, data, rcond=None)[0]
    expected_sd = 0.02 * np.sqrt(levels @ np.diag(np.linalg.inv(design.T @ design)))
    assert "steps" in result.reasons[-1]
    assert compute_relative_error(result.mean, expected) < 0.01
    assert 0.7 < np.median(result.sd / expected_sd) < 2


def test_adaptive_matches_identity_on_unordered_columns(varinv):
    generator = np.random.default_rng(1)
    matrix = generator.standard_normal((100, 30))
    data = matrix @ generator.standard_normal(30) + 2 * generator.standard_normal(100)
    result, expected = (varinv.solve(matrix, data, prior=prior) for prior in ("auto", "identity"))
    assert "unordered" in result.reasons[-1]
    assert np.max(abs(result.mean - expected.mean) / expected.sd) < 0.3
    np.testing.assert_allclose(result.sd, expected.sd, rtol=0.15)


def test_log_smooth_matches_a_parametric_fit_of_one_peak(varinv):
    def evaluate_peak(total, centre, width):
        profile = np.exp(-(((make_midpoints(50) - centre) / width) ** 2) / 2)
        return total * profile / profile.sum()

    matrix = make_blur_matrix(120, 50)
    data = matrix @ evaluate_peak(5, 0.437, 0.05) + 0.01 * generate_portable_noise(120)
    parameters, covariance = optimize.curve_fit(lambda _, *p: matrix @ evaluate_peak(*p), None, data, [4, 0.4, 0.1])
    result = varinv.solve(matrix, data, prior="log-smooth", functional=np.ones((1, 50)))
    total, sd = result.derived["functional1"], np.sqrt(covariance[0, 0])
    assert compute_relative_error(result.mean, evaluate_peak(*parameters)) < 0.02
    assert total.mean == pytest.approx(parameters[0], abs=0.5 * sd)
    assert total.sd == pytest.approx(sd, rel=0.25)
    assert result.lower.min() >= 0


def test_log_smooth_follows_a_shape_that_is_no_sum_of_peaks(varinv):
    matrix, truth = make_blur_matrix(100, 50, 0.03), np.exp(3 * make_midpoints(50) + np.sin(12 * make_midpoints(50)))
    result = varinv.solve(matrix, matrix @ truth + 0.02 * generate_portable_noise(100), prior="log-smooth")
    assert compute_relative_error(result.mean, truth) < 0.02
    assert np.mean((result.lower <= truth) & (truth <= result.upper)) >= 0.8


@pytest.mark.parametrize("prior", PRIORS)
def test_results_do_not_depend_on_units_threads_or_the_batch(varinv, prior):
    matrix, data = make_blur_problem()
    expected = varinv.solve(matrix, data, prior=prior, threads=1)
    scaled = varinv.solve(1e-9 * matrix, 1e6 * data, prior=prior)
    batch = varinv.solve(
        matrix, np.column_stack([make_blur_problem(noise=1e-4)[1], data]), each=True, prior=prior, threads=2
    )
    for actual, unit in ((scaled, 1e15), (batch[1], 1)):
        assert np.max(abs(actual.mean / unit - expected.mean)) < 1e-4 * expected.sd.max()
        assert np.max(abs(actual.sd / unit - expected.sd)) < 1e-4 * expected.sd.max()


@pytest.mark.parametrize("prior", PRIORS)
def test_sigmas_and_missing_rows_equal_a_whitened_problem(varinv, prior):
    matrix, sigmas, kept = make_blur_matrix(60, 40), np.where(np.arange(60) % 2, 0.1, 0.01), np.arange(60) != 7
    data = np.where(kept, matrix @ make_bump(40) + sigmas * generate_portable_noise(60), np.nan)
    actual = varinv.solve(matrix, np.column_stack([data, sigmas]), columns="d=1,sigma=2", prior=prior, noise="gaussian")
    expected = varinv.solve((matrix / sigmas[:, None])[kept], (data / sigmas)[kept], prior=prior, noise="gaussian")
    assert np.max(abs(actual.mean - expected.mean)) < 1e-4 * expected.sd.max()
    assert actual.has_warning("row 8")


@pytest.mark.parametrize("prior", PRIORS)
def test_extra_columns_absorb_a_baseline(varinv, prior):
    matrix, data = make_blur_problem()
    extra = np.column_stack([(-1.0) ** np.arange(60), np.cos(2.0 * np.arange(60))])
    result = varinv.solve(matrix, data + extra @ [3, -2], prior=prior, extra=extra)
    expected_sd = 0.01 * np.sqrt(np.diag(np.linalg.inv(extra.T @ extra)))
    coefficients = list(result.derived.values())
    assert compute_relative_error(result.mean, make_bump(40)) < 0.05
    np.testing.assert_allclose([c.mean for c in coefficients], [3, -2], atol=0.006)
    np.testing.assert_allclose([c.sd for c in coefficients], expected_sd, rtol=0.25)


@pytest.mark.parametrize("inductance", [1e-6, -1e-6])
def test_an_impedance_keeps_its_series_terms_non_negative(varinv, inductance):
    frequency = np.logspace(-1, 5, 43)
    omega = 2j * np.pi * frequency
    impedance = 10 + inductance * omega + 50 / (1 + (1e-2 * omega) ** 0.8)
    impedance += 0.005 * abs(impedance) * (generate_portable_noise(86).reshape(43, 2) @ [1, 1j])
    table = np.column_stack([frequency, impedance.real, impedance.imag])
    result = varinv.solve(None, table, kernel="drt", prior="auto", noise="gaussian")
    assert result.prior == "log-smooth"
    if inductance > 0:
        assert result.derived["r_pol"].median == pytest.approx(50, rel=0.04)
    assert result.derived["inductance"].lower >= 0
    assert result.derived["inductance"].mean == pytest.approx(max(inductance, 0), abs=1e-7)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("rows", [[10, 25, 45], [20, 21, 22, 23, 24, 25]])
def test_outliers_are_listed_and_do_not_move_the_mean(varinv, prior, rows):
    matrix, data = make_blur_problem()
    data[rows] += 1
    result = varinv.solve(matrix, data, prior=prior)
    assert result.noise in ("t", "skew-t")
    assert result.outliers == [row + 1 for row in rows]
    assert compute_relative_error(result.mean, make_bump(40)) < 0.08


@pytest.mark.parametrize("correlation", [None, "ar1"])
def test_correlated_noise_is_not_taken_for_signal(varinv, correlation):
    noise, truth = generate_portable_noise(200), np.sin(2 * np.pi * make_midpoints(200))
    for i in range(1, 200):
        noise[i] = 0.8 * noise[i - 1] + 0.6 * noise[i]
    result = varinv.solve(np.eye(200), truth + 0.2 * noise, prior="adaptive", correlation=correlation)
    assert result.hyper["rho"].mean == pytest.approx(0.8, abs=0.12)
    assert np.mean((result.lower <= truth) & (truth <= result.upper)) >= 0.8


def test_sigmas_computed_from_counts_do_not_mimic_correlation(varinv):
    matrix, truth = (
        make_blur_matrix(100, 100, 0.025),
        10 + 400 * np.exp(-(((make_midpoints(100) - 0.25) / 0.03) ** 2) / 2),
    )
    counts = np.random.default_rng(1).poisson(matrix @ truth, (4, 100)).astype(float)
    for data in counts:
        table = np.column_stack([data, np.sqrt(np.maximum(data, 1))])
        result = varinv.solve(matrix, table, columns="d=1,sigma=2", prior="adaptive")
        assert "rho" not in result.hyper
        assert compute_relative_error(result.mean, truth) < 0.25


@pytest.mark.parametrize("bounds", [{"lower": 0, "upper": 1}, {"upper": 1}, {"nonneg": True}])
def test_bounds_keep_the_edges_of_a_box(varinv, bounds):
    matrix, truth = make_blur_matrix(70, 50, 0.03), 1.0 * (abs(make_midpoints(50) - 0.4) < 0.2)
    data = matrix @ truth + 0.01 * generate_portable_noise(70)
    result, expected = (varinv.solve(matrix, data, prior=prior, **bounds) for prior in ("auto", "diff2"))
    assert compute_relative_error(result.mean, truth) < 0.3 * compute_relative_error(expected.mean, truth)
    assert result.lower.min() >= bounds.get("lower", -np.inf)
    assert result.upper.max() <= bounds.get("upper", np.inf)


def test_a_bound_can_be_shifted_and_reflected(varinv):
    matrix, data = make_blur_problem()
    expected = varinv.solve(matrix, data, prior="log-smooth", noise="gaussian")
    actual = varinv.solve(matrix, matrix @ np.full(40, 3) - data, prior="log-smooth", noise="gaussian", upper=3)
    assert np.max(abs(3 - actual.mean - expected.mean)) < 0.3 * expected.sd.max()


def test_a_large_offset_leaves_the_error_unchanged(varinv):
    matrix, data = make_blur_problem()
    result = varinv.solve(matrix, data + matrix @ np.full(40, 1e7), noise="gaussian")
    assert compute_relative_error(result.mean - 1e7, make_bump(40)) < 0.05


def test_a_fine_non_negative_grid_is_as_accurate_as_a_coarse_one(varinv):
    for size in (60, 600):
        matrix, truth = make_blur_matrix(80, size), np.exp(-(((make_midpoints(size) - 0.437) / 0.05) ** 2) / 2)
        exact = matrix @ truth
        result = varinv.solve(matrix, exact + 0.005 * exact.max() * generate_portable_noise(80), nonneg=True)
        assert result.prior == "log-smooth"
        assert compute_relative_error(result.mean, truth) < 0.03


@pytest.mark.parametrize(
    ("truth", "expected_prior"), [(1 + np.arange(7.0), "diff2"), ((-1.0) ** np.arange(7), "identity")]
)
def test_few_unknowns_take_the_penalty_of_highest_evidence(varinv, truth, expected_prior):
    matrix = np.random.default_rng(1).standard_normal((40, 7))
    data = matrix @ truth + 0.1 * generate_portable_noise(40)
    result = varinv.solve(matrix, data)
    assert result.prior == expected_prior
    np.testing.assert_array_equal(result.mean, varinv.solve(matrix, data, prior=expected_prior).mean)


@pytest.mark.parametrize(
    ("options", "expected_prior"),
    [
        ({}, "adaptive"),
        ({"nonneg": True}, "log-smooth"),
        ({"eta": 0.1}, "identity"),
        ({"method": "vb"}, "identity"),
        ({"upper": 2}, "adaptive"),
        ({"lower": 0, "upper": 2}, "log-smooth"),
        ({"nonneg": True, "prior_mean": 0.5}, "log-smooth"),
        ({"grid": "0:1:40"}, "adaptive"),
        ({"grid": "0:1:40", "ends": "zero"}, "diff2"),
    ],
)
def test_auto_resolves_by_the_problem(varinv, options, expected_prior):
    result = varinv.solve(*make_blur_problem(), prior="auto", **options)
    assert result.prior == expected_prior
    assert result.reasons[-1].startswith(f"the prior {expected_prior}: ")
    if expected_prior not in PRIORS:
        np.testing.assert_array_equal(
            result.mean, varinv.solve(*make_blur_problem(), prior=expected_prior, **options).mean
        )


@pytest.mark.parametrize(
    ("prior", "options", "cause"),
    [
        ("adaptive", {"nonneg": True}, "bounds"),
        ("adaptive", {"eta": 1}, "--eta"),
        ("adaptive", {"method": "tikhonov"}, "--method"),
        ("adaptive", {"shape": "5x8"}, "several axes"),
        ("log-smooth", {"lower": np.linspace(-1, 0, 40)}, "bounds of which neither"),
    ],
)
def test_unsupported_combinations_are_refused(varinv, prior, options, cause):
    message = varinv.get_input_error(*make_blur_problem(), prior=prior, **options)
    assert f"--prior {prior} does not support" in message
    assert cause in message


@pytest.mark.parametrize("prior", PRIORS)
def test_the_report_names_the_chosen_members(varinv, prior):
    matrix, data = make_blur_problem()
    result = varinv.solve(matrix, data, prior=prior, out=".")
    assert result.reasons[-1] in next(varinv.directory.glob("*.html")).read_text()
    assert "Draws from the posterior" in next(varinv.directory.glob("*.html")).read_text()


def test_check_is_not_dominated_by_empty_cells(varinv):
    t = np.linspace(0.02, 1, 40)
    d = np.exp(-5 * t) + 0.02 * np.random.default_rng(0).standard_normal(40)
    result = varinv.solve(None, np.column_stack([t, d]), kernel="decay", check=True, draws=200)
    assert result.check.mean_gap < 2
