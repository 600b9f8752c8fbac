"""Frequency properties over many simulated data sets. `make test-calibration` runs these; -s prints the figures."""

import json
import subprocess

import numpy as np
import pytest
from problems import BUILD, compute_relative_error, load_cauchy_problem, make_blur_matrix, make_difference_matrix
from reference import find_skew_t_mode
from scipy import stats

NOMINAL_COVERAGE = 0.95
SIGNIFICANCE = 0.001
WIDE_GRID = "log:0.1:10000:100"


def solve_each(varinv, h, sets, **options):
    process = varinv.run("solve", varinv.write_file("d", sets), matrix=h, each=True, json=True, **options)
    assert process.returncode in (0, 3), process.stderr
    return json.loads(process.stdout)


def compute_binomial_p_value(successes, probability, alternative="two-sided"):
    """`successes` holds one boolean for each independent trial."""
    return stats.binomtest(int(np.sum(successes)), len(successes), probability, alternative).pvalue


def assert_nominal_coverage(problem, summaries, truths):
    """Test that each quantity's interval does not undercover. Both lists have one dictionary for each data set."""
    for name in truths[0]:
        is_covered = [
            summary[name]["lower"] <= truth[name] <= summary[name]["upper"]
            for summary, truth in zip(summaries, truths, strict=True)
        ]
        p_value = compute_binomial_p_value(is_covered, NOMINAL_COVERAGE, "less")
        description = f"{problem}: {name} is covered in {np.mean(is_covered):.1%} of the sets (p = {p_value:.2g})"
        print(description)
        assert p_value >= SIGNIFICANCE, description


def simulate_noise(rng, family, row_count):
    """Return noise of unit scale with its mode at 0, and its shape parameters, drawn from their default priors."""
    parameters = {}
    if family in ("t", "skew-t"):
        parameters["nu"] = 0.5 + rng.exponential(10)
    if "skew" in family:
        parameters["alpha"] = rng.normal(0, 5)
    nu = parameters.get("nu", np.inf)
    alpha = parameters.get("alpha", 0)
    w = rng.gamma(nu / 2, 2 / nu, row_count) if np.isfinite(nu) else 1
    skew_normal = alpha * np.abs(rng.standard_normal(row_count)) + rng.standard_normal(row_count)
    return skew_normal / np.sqrt((1 + alpha**2) * w) - find_skew_t_mode(alpha, nu), parameters


@pytest.mark.parametrize("family", ["gaussian", "t", "skew-normal", "skew-t"])
def test_posterior_is_calibrated(varinv, family):
    """x is drawn from the prior. Only the data sets are independent, so each test takes one value from each set."""
    rng = np.random.default_rng(0)
    h = make_blur_matrix(100, 30)
    sigma = 0.02
    prior_sd = 0.05
    truths = np.linalg.solve(make_difference_matrix(32, 2)[:, 1:-1], prior_sd * rng.standard_normal((30, 500)))
    noise, shape_parameters = zip(*(simulate_noise(rng, family, 100) for _ in range(500)), strict=True)
    results = solve_each(varinv, h, h @ truths + sigma * np.transpose(noise), prior="diff2", ends="zero", noise=family)
    lower, upper, mean, sd = (
        np.array([result[key] for result in results], dtype=float).T for key in ("lower", "upper", "mean", "sd")
    )
    is_covered = (lower <= truths) & (truths <= upper)
    converged_fraction = np.mean([result["converged"] for result in results])
    print(f"{family}: {is_covered.mean():.1%} covered, {converged_fraction:.1%} converged")
    assert np.isfinite([lower, upper, mean, sd]).all()
    assert converged_fraction >= 0.99

    # A binomial test for each unknown, with the Bonferroni correction.
    p_values = [compute_binomial_p_value(trials, NOMINAL_COVERAGE) for trials in is_covered]
    assert min(p_values) > SIGNIFICANCE / len(p_values)
    # t tests of each set's average over the unknowns have more power against a bias that all the unknowns share.
    assert stats.ttest_1samp(is_covered.mean(axis=0), NOMINAL_COVERAGE).pvalue > SIGNIFICANCE
    squared_z_scores = ((truths - mean) / sd) ** 2
    assert stats.ttest_1samp(squared_z_scores.mean(axis=0), 1).pvalue > SIGNIFICANCE

    true_hyperparameters = [{"sigma": sigma, "lambda": prior_sd**-2, **shape} for shape in shape_parameters]
    assert_nominal_coverage(family, [result["hyper"] for result in results], true_hyperparameters)


@pytest.mark.parametrize("outlier_fraction", [0.1, 0.2, 0.3, 0.4])
@pytest.mark.parametrize("noise_level", [0.01, 0.03])
def test_error_with_outliers_is_within_twice_the_oracle(varinv, outlier_fraction, noise_level):
    """The oracle is a Gaussian fit to the rows that are not outliers. The largest exact datum is 1.969."""
    rng = np.random.default_rng(1)
    h, truth = load_cauchy_problem()
    clean = (h @ truth)[:, None] + noise_level * 1.969 * rng.standard_normal((80, 60))
    is_outlier = rng.permuted(np.tile(np.arange(80)[:, None] < 80 * outlier_fraction, 60), axis=0)
    robust = solve_each(varinv, h, clean + is_outlier * 1.969 * rng.standard_normal(clean.shape), prior="diff1")
    oracle = solve_each(varinv, h, np.where(is_outlier, np.nan, clean), prior="diff1", noise="gaussian")
    robust_error = np.median([compute_relative_error(result["mean"], truth) for result in robust])
    oracle_error = np.median([compute_relative_error(result["mean"], truth) for result in oracle])
    converged_fraction = np.mean([result["converged"] for result in robust])
    print(
        f"{outlier_fraction:.0%} outliers, noise {noise_level:.0%}: "
        f"error {robust_error:.4f}, oracle {oracle_error:.4f}, {converged_fraction:.0%} converged"
    )
    assert robust_error <= 2 * oracle_error
    assert converged_fraction >= 0.95


@pytest.mark.parametrize("problem", ["cauchy", "blur"])
def test_white_gaussian_noise_is_selected_in_99_percent_of_sets(varinv, problem):
    h, truth = load_cauchy_problem() if problem == "cauchy" else (make_blur_matrix(60, 40), np.sin(np.arange(40) / 6))
    noise = 0.02 * np.random.default_rng(2).standard_normal((len(h), 500))
    results = solve_each(varinv, h, (h @ truth)[:, None] + noise, prior="diff1")
    is_correct = [(result["noise"], result["correlation"]) == ("gaussian", "none") for result in results]
    print(f"{problem}: {np.mean(is_correct):.1%} white Gaussian")
    assert compute_binomial_p_value(is_correct, 0.99, "less") > SIGNIFICANCE


def simulate_relaxation(rng, kernel):
    """Return a data table from one to three log-normal peaks, and the true values of two derived quantities."""
    log_x = np.linspace(-5, 9, 2800)
    x = np.exp(log_x)
    width = rng.choice([0.01, 0.15, 0.3, 0.5, 0.8])
    centres = rng.uniform(0.2 + width, 5.3 - width, (rng.integers(1, 4), 1))
    weights = rng.uniform(0.05, 1, len(centres)) @ np.exp(-(((log_x - centres) / width) ** 2) / 2)
    weights /= weights.sum()
    noise_level = 10 ** rng.uniform(-3.2, -1.5)
    if kernel == "drt":
        frequencies = np.geomspace(1e-5, 100, 71)
        exact = 0.1 + 1 / (1 + 2j * np.pi * np.outer(frequencies, x)) @ weights
        z = exact * (1 + rng.normal(0, noise_level, (71, 2)) @ [1, 1j])
        return np.column_stack([frequencies, z.real, z.imag]), {"r_pol": 1, "r_inf": 0.1}
    t = np.linspace(0.3, 500, 1500) if kernel == "decay" else np.geomspace(0.3, 3000, 50)
    decay = np.exp(-np.outer(t, 1 / x)) @ weights
    exact = decay if kernel == "decay" else 1 - 1.9 * decay
    d = exact + rng.normal(0, noise_level, len(t))
    return np.column_stack([t, d]), {"area": 1, "log_mean": np.exp(weights @ log_x)}


@pytest.mark.parametrize("kernel", ["decay", "recovery", "drt"])
@pytest.mark.parametrize("grid", [None, WIDE_GRID])
def test_derived_quantities_have_nominal_coverage(varinv, kernel, grid):
    rng = np.random.default_rng(4)
    tables, truths = zip(*(simulate_relaxation(rng, kernel) for _ in range(100)), strict=True)
    summaries = [varinv.solve(None, table, kernel=kernel, grid=grid).derived for table in tables]
    assert_nominal_coverage(f"{kernel} on {grid or 'the default grid'}", summaries, truths)


def test_lambda_matches_the_published_table(tmp_path):
    """The table of B. Jin's slides, as medians over 1000 noise draws."""
    stdout = subprocess.check_output([BUILD / "tests" / "slides_table"], cwd=tmp_path, text=True)
    rows = [line.split("|")[6:8] for line in stdout.splitlines() if "| vb" in line or "| mcmc" in line]
    assert len(rows) == 9
    for actual, published in rows:
        assert float(actual) == pytest.approx(float(published), rel=0.1)
    assert len((tmp_path / "spread.csv").read_text().splitlines()) > 12000
    assert len((tmp_path / "history.csv").read_text().splitlines()) > 20
