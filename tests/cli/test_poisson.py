"""Poisson noise and --background. The reference posteriors come from tests/oracles/make_poisson_references.py."""

import json
import re

import numpy as np
import pytest
from problems import ROOT, compute_relative_error, make_blur_matrix, make_bump, skip_if_sanitized
from pytest import approx
from scipy import ndimage

REFERENCES = json.loads((ROOT / "tests" / "oracles" / "poisson.json").read_text())
MATRIX = make_blur_matrix(60, 20, 0.03)
ENGINES = ["dense", "sparse", "krylov"]


def solve_case(varinv, name, **options):
    case = REFERENCES[name]
    data = np.array(case["data"], dtype=float)
    return varinv.solve(MATRIX, data, **{"noise": "poisson", "prior": "diff1"} | case["options"] | options)


def simulate_counts(rates):
    return np.random.default_rng(1).poisson(rates).astype(float)


def simulate_decay(amplitude, background=0):
    """Return the columns t and d of counts from two lifetimes, whose amplitudes sum to 1.3 * `amplitude`."""
    t = np.linspace(0.02, 20, 400)
    return np.column_stack([t, simulate_counts(amplitude * (np.exp(-t / 0.5) + 0.3 * np.exp(-t / 3)) + background)])


COUNTS = simulate_counts(MATRIX @ (50 * make_bump(20) + 3))
POISSON = {"noise": "poisson", "prior": "diff1"}


@pytest.mark.parametrize("solver", [*ENGINES, pytest.param("mcmc", marks=skip_if_sanitized)])
@pytest.mark.parametrize("name", REFERENCES)
def test_posterior_matches_reference(varinv, name, solver):
    actual = solve_case(varinv, name, **({"method": "mcmc", "draws": 2000} if solver == "mcmc" else {"engine": solver}))
    expected = REFERENCES[name]
    # These engines cannot continue with the sampler, so they must warn of the documented error in their sds.
    expects_warning = name == "low-counts" and solver in ("sparse", "krylov")
    assert actual.has_warning("underestimates the sds") == expects_warning
    assert len(actual.warnings) == expects_warning + (name == "missing-rows")
    min_sd_ratios = (0.82, 0.74) if expects_warning else (0.85, 0.85)
    for mean, sd, min_ratio in zip(("mean", "fitted"), ("sd", "fitted_sd"), min_sd_ratios, strict=True):
        assert np.subtract(actual[mean], expected[mean]) / expected[sd] == approx(0, abs=0.15), mean
        ratios = np.divide(actual[sd], expected[sd])
        assert min_ratio < ratios.min() <= ratios.max() < 1.15, sd


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("gain", [1e-9, 1e7])
def test_posterior_does_not_depend_on_units(varinv, engine, gain):
    expected = varinv.solve(MATRIX, COUNTS, background=2, read_noise=1.5, engine=engine, **POISSON)
    actual = varinv.solve(
        MATRIX, gain * COUNTS, gain=gain, background=2 * gain, read_noise=1.5 * gain, engine=engine, **POISSON
    )
    assert (actual.mean / gain - expected.mean) / expected.sd == approx(0, abs=0.01)
    assert actual.sd / gain == approx(expected.sd, rel=0.01)


@pytest.mark.parametrize("engine", ENGINES)
def test_zero_counts_warn_of_no_signal(varinv, engine):
    """For a constant x the exact posterior is exponential with the rate sum(H), whose 95% quantile is 3 / sum(H)."""
    result = varinv.solve(MATRIX, np.zeros(60), engine=engine, nonneg=True, **POISSON)
    assert result.has_warning("no signal")
    assert 0 < result.mean.min() <= result.mean.max() < 3 / MATRIX.sum()


@pytest.mark.parametrize("engine", ENGINES)
def test_zero_rows_of_matrix(varinv, engine):
    is_zero_row = np.isin(np.arange(60), [0, 1, 30])
    matrix = np.where(is_zero_row[:, None], 0, MATRIX)
    options = POISSON | {"engine": engine}
    assert "row of H is zero" in varinv.get_input_error(matrix, COUNTS, **options)
    for count, background in [(0, 0), (3, 2)]:
        actual = varinv.solve(matrix, np.where(is_zero_row, count, COUNTS), background=background, **options)
        expected = varinv.solve(MATRIX[~is_zero_row], COUNTS[~is_zero_row], background=background, **options)
        assert (actual.mean - expected.mean) / expected.sd == approx(0, abs=0.02)
        assert actual.sd == approx(expected.sd, rel=0.02)


def test_wrong_gain_warns_of_overdispersion(varinv):
    assert varinv.solve(MATRIX, 9 * COUNTS, **POISSON).has_warning("overdispersed")
    assert varinv.solve(MATRIX, 9 * COUNTS, gain=9, **POISSON).warnings == []


def test_run_of_zeros_is_no_misfit(varinv):
    result = varinv.run_json("solve", varinv.write_data(simulate_decay(50)), kernel="decay", noise="poisson")
    assert result.warnings == []
    assert result.derived.area.lower < 65 < result.derived.area.upper


def test_run_of_signs_reveals_omitted_background(varinv):
    t, counts = simulate_decay(5000, background=20).T
    matrix = np.exp(-t[:, None] / np.geomspace(0.1, 4, 40))
    assert varinv.solve(matrix, counts, nonneg=True, noise="poisson").has_warning("one sign")


def test_image_intervals_cover_truth(varinv):
    row, column = np.mgrid[:24, :24]
    truth = 1 + 30 * np.exp(-((row - 10) ** 2 + (column - 13) ** 2) / 30)
    psf = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
    counts = simulate_counts(ndimage.convolve(truth, psf))
    result = varinv.run_json("solve", varinv.write_data(counts), psf=psf, noise="poisson", engine="krylov")
    assert result.warnings == []
    assert compute_relative_error(result.mean.ravel(), truth.ravel()) < 0.6 * compute_relative_error(counts, truth)
    assert np.mean(np.abs(result.mean.ravel() - truth.ravel()) < 2 * result.sd.ravel()) > 0.9


def test_each_set_matches_separate_solve(varinv):
    data_sets = np.column_stack([COUNTS, simulate_counts(MATRIX @ (5000 * make_bump(20) + 100))])
    results = varinv.solve(MATRIX, data_sets, each=True, background=1, **POISSON)
    for actual, data in zip(results, data_sets.T, strict=True):
        expected = varinv.solve(MATRIX, data, background=1, **POISSON)
        assert (actual.mean - expected.mean) / expected.sd == approx(0, abs=0.01)


def test_comparison_prefers_poisson_for_counts(varinv):
    process = varinv.run(
        "compare", "solve", varinv.write_data(COUNTS), matrix=MATRIX, prior="diff1", noise="gaussian,poisson"
    )
    assert "Choice   poisson" in process.stdout


def test_summary_and_report_omit_sigma_and_eta(varinv, tmp_path):
    process = varinv.run(
        "solve", varinv.write_data(COUNTS), matrix=MATRIX, gain=1, background=2, out="output", **POISSON
    )
    report = (tmp_path / "output" / "report.html").read_text()
    assert "lambda" in process.stdout
    assert not re.search(r"\b(sigma|eta)\b", process.stdout)
    assert not re.search("noise scale|regularisation weight", report)
    assert "Poisson, with a gain of 1" in report
    assert "known background of 2" in report


@pytest.mark.parametrize("options", [{}, {"gain": 0.1, "background": 0.5, "read_noise": 0.2}])
def test_demo_simulates_poisson_noise(varinv, tmp_path, options):
    result = varinv.run_json("demo", "shaw", noise="poisson", size="2000x40", out="output", **options)
    data = np.genfromtxt(tmp_path / "output" / "fit.csv", delimiter=",", names=True)["d"]
    gain = options.get("gain", 1e-4 * result.fitted.max())
    z_scores = (data - result.fitted) / np.sqrt(gain * result.fitted + options.get("read_noise", 0) ** 2)
    assert z_scores.std() == approx(1, abs=0.06)
    assert result.warnings == []


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (COUNTS + 0.5, {}, "give --gain"),
        (COUNTS - 5, {}, "counts are not negative"),
        (COUNTS, {"noise": "auto", "gain": 2}, "are for --noise poisson"),
        (COUNTS, {"noise": "t", "read_noise": 2}, "are for --noise poisson"),
        (COUNTS, {"sigma": 1}, "has no sigma"),
        (COUNTS, {"eta": 1}, "--lambda fixes"),
        (COUNTS, {"correlation": "ar1"}, "does not go with --correlation"),
        (COUNTS, {"method": "map"}, "needs refined, vb or mcmc"),
        (COUNTS, {"method": "tikhonov"}, "needs refined, vb or mcmc"),
        (np.column_stack([COUNTS, COUNTS + 2]), {"columns": "d=1,sigma=2"}, "a sigma column"),
    ],
)
def test_invalid_input_names_cause(varinv, data, options, message):
    assert message in varinv.get_input_error(MATRIX, data, **POISSON | options)


def read_svg_numbers(path):
    return [float(number) for number in re.findall(r"\d+\.?\d*", path.read_text())]


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "decay", "noise": "gaussian"},
        {"kernel": "decay", "noise": "t"},
        {"kernel": "decay", "method": "tikhonov"},
        {
            "kernel": "decay",
            "grid": "log:0.1:10:20",
            "ends": "free",
            "no_nonneg": True,
            "noise": "gaussian",
            "engine": "krylov",
        },
    ],
)
def test_background_equals_subtraction(varinv, tmp_path, options):
    table = simulate_decay(5000, background=400)[::4]
    actual = varinv.run_json("solve", varinv.write_data(table), background=400, out="actual", **options)
    expected = varinv.run_json("solve", varinv.write_data(table - [0, 400]), out="expected", **options)
    assert actual.mean == approx(expected.mean)
    assert actual.sd == approx(expected.sd)
    actual_fit, expected_fit = (
        np.genfromtxt(tmp_path / name / "fit.csv", delimiter=",", names=True) for name in ("actual", "expected")
    )
    for name in expected_fit.dtype.names:
        offset = 400 if name in ("d", "fitted") else 0
        assert actual_fit[name] - offset == approx(expected_fit[name], rel=1e-5, abs=1e-3, nan_ok=True), name
    for path in (tmp_path / "expected" / "figures").iterdir():
        if path.stem != "fit":
            # Adding and subtracting the background can change the rounding of a coordinate.
            coordinates = read_svg_numbers(tmp_path / "actual" / "figures" / path.name)
            assert coordinates == approx(read_svg_numbers(path), abs=0.11), path.name
