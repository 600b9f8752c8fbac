"""The predictive checks, the verdict, and rows that are left out."""

import numpy as np
import pytest
from problems import compute_relative_error, make_blur_matrix, make_blur_problem, make_bump, make_midpoints
from pytest import approx
from reference import assert_same
from scipy import io, sparse

ROW_COUNT = 300
POSITIONS = make_midpoints(ROW_COUNT)
LINE_MATRIX = np.column_stack([np.ones(ROW_COUNT), POSITIONS])
PRIORS = ["auto", "diff2"]


def draw_noise(count=ROW_COUNT, seed=0):
    return np.random.default_rng(seed).standard_normal(count)


def list_failed_checks(result):
    return {name for name, check in result.verdict.checks.items() if not check.passed}


def make_exact_blur():
    h = make_blur_matrix(ROW_COUNT, 40)
    return h, h @ make_bump(40)


@pytest.mark.parametrize(
    ("check", "cause", "error"),
    [
        ("runs", "background missing", 5 * np.exp(-(((POSITIONS - 0.5) / 0.1) ** 2)) + draw_noise()),
        ("spectrum", "slow feature", np.sin(60 * POSITIONS) + draw_noise()),
        ("trend", "wrong shape", 8 * (POSITIONS - 0.5) ** 2 + draw_noise()),
        ("scale_by_value", "grow with the signal", (0.1 + POSITIONS) * draw_noise()),
        ("scale_by_position", "noise level may vary", np.where(POSITIONS < 0.5, 1, 4) * draw_noise()),
        ("outliers", "does not allow for", draw_noise() + 20 * (np.arange(ROW_COUNT) == 70)),
    ],
)
def test_each_fault_fails_its_check_in_any_unit(varinv, check, cause, error):
    result, scaled = (
        varinv.solve(LINE_MATRIX, unit * (100 * POSITIONS + error), prior="none", noise="gaussian")
        for unit in (1, 1e-9)
    )
    assert check in list_failed_checks(result)
    assert result.has_warning(cause)
    assert result.verdict.level == "warning"
    assert len(result.warnings) == len(list_failed_checks(result))
    assert scaled.verdict.checks[check].statistic == approx(result.verdict.checks[check].statistic)


def test_statistics_match_least_squares(varinv):
    d = 100 * POSITIONS + np.sin(60 * POSITIONS) + draw_noise()
    checks = varinv.solve(LINE_MATRIX, d, prior="none", noise="gaussian").verdict.checks
    residuals = d - LINE_MATRIX @ np.linalg.lstsq(LINE_MATRIX, d)[0]
    assert checks.misfit.statistic == approx(np.abs(residuals).sum() / np.abs(d - np.median(d)).sum(), rel=1e-3)
    assert checks.runs.statistic == np.diff(np.flatnonzero(np.diff(np.sign(residuals), prepend=0, append=0))).max()
    powers = [
        np.mean(residuals[: ROW_COUNT // n * n].reshape(-1, n).sum(axis=1) ** 2) / n for n in 2 ** np.arange(1, 7)
    ]
    assert checks.spectrum.statistic == approx(max(powers) / np.mean(residuals**2), rel=0.03)


def test_a_fit_worse_than_a_constant_is_a_failure_in_every_output(varinv):
    arguments = ("solve", varinv.write_file("d", 10 + draw_noise()))
    options = {"matrix": (POSITIONS - 0.5)[:, None], "prior": "none", "noise": "gaussian"}
    assert varinv.run_json(*arguments, **options).verdict.level == "failure"
    assert "Verdict  failure; failed checks: misfit" in varinv.run(*arguments, out="out", **options).stdout
    assert "Do not trust this result" in (varinv.directory / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("rows", "errors", "cause"),
    [
        (slice(100, 106), 30, None),
        (slice(0, 6), 30, "rows 1 to 6 are outliers"),
        (slice(100, 121), 14 * np.hanning(23)[1:-1], "outliers of one sign"),
        (slice(280, None, 4), 30 * (-1) ** np.arange(5), "largest fitted values"),
        (slice(1, None, 6), 30 * (-1) ** np.arange(50), "50 of the 300 data are outliers"),
    ],
)
def test_patterns_of_outliers_are_named(varinv, rows, errors, cause):
    d = 100 * POSITIONS + draw_noise()
    d[rows] += errors
    result = varinv.solve(LINE_MATRIX, d, prior="none", noise="t")
    assert result.outliers
    assert result.has_warning(cause) if cause else result.verdict.level == "ok"


@pytest.mark.parametrize("row_count", [30, 300])
def test_clean_data_seldom_warn(varinv, row_count):
    h = make_blur_matrix(row_count, 20)
    sets = (h @ make_bump(20))[:, None] + 0.01 * draw_noise((row_count, 200))
    results = varinv.solve(h, sets, each=True, prior="diff2", noise="gaussian")
    assert np.mean([result.verdict.level != "ok" for result in results]) <= 0.05


def test_equal_fitted_values_give_no_trend(varinv):
    levels = np.column_stack([np.ones(ROW_COUNT), POSITIONS > 0.5])
    sets = (levels @ [0.3, 1])[:, None] + 0.1 * draw_noise((ROW_COUNT, 10))
    for result in varinv.solve(levels, sets, each=True, prior="none", noise="gaussian"):
        assert not list_failed_checks(result)


def test_a_linearised_kernel_is_checked_against_the_original_data(varinv):
    lags = np.geomspace(1e-3, 100, 80)
    table = np.column_stack([lags, 0.8 * np.exp(-2 * lags) + 0.003 * draw_noise(80)])
    result = varinv.solve(None, table, kernel="dls", noise="t")
    expected = np.abs(table[:, 1] - result.fitted).sum() / np.abs(table[:, 1] - np.median(table[:, 1])).sum()
    assert result.verdict.checks.misfit.statistic == approx(expected, rel=0.02)


def test_missing_data_do_not_lower_the_verdict_but_a_caveat_does(varinv):
    h, d = make_blur_problem()
    d[7] = np.nan
    result = varinv.solve(h, d, prior="diff2")
    assert (result.verdict.level, len(result.warnings)) == ("ok", 1)
    verdict = varinv.solve(h, d, prior="diff2", method="tikhonov").verdict
    assert verdict.level == "warning"
    assert "weight as known" in verdict.caveat


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("jitter", [0, 1e-5])
def test_copies_of_rows_change_nothing(varinv, prior, jitter):
    h, d = make_blur_problem()
    copies = np.r_[d, np.tile(d, 9) + jitter * draw_noise(540)]
    result = varinv.solve(np.tile(h, (10, 1)), copies, prior=prior)
    assert_same(result, varinv.solve(h, d, prior=prior), 1e-3)
    assert result.verdict.level == "ok"
    assert len(result.fitted) == 600


def test_copies_of_rows_change_nothing_in_a_formula(varinv):
    table = np.column_stack([POSITIONS, np.exp(-3 * POSITIONS) + 0.01 * draw_noise()])[::10]
    results = []
    for repeats in (1, 4):
        text = "x,y\n" + "".join(f"{x},{y}\n" for x, y in np.repeat(table, repeats, axis=0))
        results.append(varinv.run_json("fit", varinv.write_file("d.csv", text), model="y~exp(-b*x)", start="b=2"))
    assert_same(*results, 0.05)


@pytest.mark.parametrize("decimals", [2, 15])
def test_true_replicates_are_kept(varinv, decimals):
    h = np.repeat(make_blur_matrix(60, 40), 5, axis=0)
    assert varinv.solve(h, np.round(h @ make_bump(40) + 0.01 * draw_noise(), decimals), prior="diff2").missing == []


@pytest.mark.parametrize(("prior", "engine"), [("auto", None), ("diff2", None), ("diff2", "sparse")])
def test_zero_rows_change_nothing(varinv, prior, engine):
    h, d = make_blur_problem()
    io.mmwrite(varinv.directory / "H.mtx", sparse.coo_array(np.vstack([h, 0 * h])))
    result = varinv.solve("H.mtx", np.r_[d, 0 * d], prior=prior, engine=engine)
    assert_same(result, varinv.solve(h, d, prior=prior, engine=engine), 1e-2)
    assert result.verdict.level == "ok"


@pytest.mark.parametrize(("step", "noise"), [(1, 0), (0.037, 0.1), (2e-7, 0.3)])
def test_rounded_decay_has_honest_error_bars(varinv, step, noise):
    """The last half of the data are nearly all 0, where the truth is 0.3 steps."""
    t = np.arange(400.0)
    y = step * np.round(100 * np.exp(-t / 40) + 0.3 + noise * draw_noise(400))
    path = varinv.write_file("d.csv", "t,y\n" + "".join(f"{a},{b}\n" for a, b in zip(t, y, strict=True)))
    result = varinv.run_json("fit", path, model="y~a*exp(-t/tau)+c", start=f"a={90 * step},tau=30,c={step}")
    assert np.abs((result.mean - [100 * step, 40, 0.3 * step]) / result.sd).max() < 3
    assert result.hyper.sigma.median == approx(step * np.sqrt(1 / 12 + noise**2), rel=0.25)
    assert (result.noise, result.verdict.level) == ("gaussian", "ok")


@pytest.mark.parametrize("peak", [8, 50, 1000])
def test_sparse_counts_are_not_taken_for_rounded_data(varinv, peak):
    shape = np.exp(-15 * POSITIONS)
    counts = np.random.default_rng(1).poisson(peak * shape[:, None], (ROW_COUNT, 5))
    assert not any(result.missing for result in varinv.solve(shape[:, None], counts, each=True, prior="none"))


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("limits", [(-np.inf, 0.7), (0.05, 0.7)])
def test_clipped_data_are_left_out(varinv, prior, limits):
    h, exact = make_exact_blur()
    d = np.clip(exact + 0.01 * draw_noise(), *limits)
    result = varinv.solve(h, d, prior=prior)
    assert np.array_equal(result.missing, np.flatnonzero(np.isin(d, limits)) + 1)
    assert result.has_warning("clipped")
    assert result.hyper.sigma.median == approx(0.01, rel=0.2)


def test_exact_plateaus_are_kept(varinv):
    assert varinv.solve(np.eye(120), np.repeat([0.0, 3, 1, 7], 30), prior="diff1").missing == []


def test_data_clipped_at_zero_fail_their_check(varinv):
    h, exact = make_exact_blur()
    result = varinv.solve(h, np.maximum(exact + 0.01 * draw_noise(), 0), prior="diff2", noise="gaussian")
    assert list_failed_checks(result) == {"clipping"}


@pytest.mark.parametrize(("prior", "noise"), [("auto", None), ("diff2", "t")])
def test_an_offset_does_not_raise_sigma(varinv, prior, noise):
    h, exact = make_exact_blur()
    result = varinv.solve(h, 1e9 + exact + 0.01 * draw_noise(), extra=1, prior=prior, noise=noise)
    assert result.hyper.sigma.median == approx(0.01, rel=0.15)


@pytest.mark.parametrize("prior", PRIORS)
def test_a_group_that_can_be_interpolated_keeps_its_scale(varinv, prior):
    """Four point measurements in other units, with noise of 3% of the peak."""
    h, d = make_blur_problem()
    points = np.eye(40)[[10, 14, 18, 22]]
    results = []
    for unit in (1, 1e4):
        table = np.column_stack([np.r_[d, unit * (points @ make_bump(40) + 0.03 * draw_noise(4))], np.arange(64) >= 60])
        results.append(varinv.solve(np.vstack([h, unit * points]), table, columns="d=1,noise-group=2", prior=prior))
        assert 0.003 < results[-1].hyper["sigma(1)"].median / unit < 0.1
        assert compute_relative_error(results[-1].mean, make_bump(40)) < 0.06
    assert_same(*results, 0.5)
