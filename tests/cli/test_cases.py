"""Stored problems with reference posteriors, from quadrature or long MCMC runs."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from problems import CASES, skip_if_sanitized


@dataclass(frozen=True)
class Tolerance:
    """A pair is the range of the ratio of the actual value to the reference."""

    mean: float  # error of each mean, of x and of Hx, in reference sds
    interval: float  # error of each interval endpoint, in reference sds
    sd_ratio: tuple[float, float]  # of each unknown
    median_sd_ratio: tuple[float, float]  # over the unknowns, which bounds a common bias more tightly
    fitted_sd_ratio: tuple[float, float]
    hyper_quantile: float  # error of each quantile, in widths of the reference 95% interval
    hyper_width_ratio: tuple[float, float]


# Gaussian noise and prior without bounds, on any engine.
EXACT = Tolerance(
    mean=0.01,
    interval=0.03,
    sd_ratio=(0.99, 1.01),
    median_sd_ratio=(0.99, 1.01),
    fitted_sd_ratio=(0.99, 1.01),
    hyper_quantile=0.03,
    hyper_width_ratio=(0.94, 1.06),
)
# MCMC, and expectation propagation with the hyperparameters integrated out.
INTEGRATED = Tolerance(
    mean=0.15,
    interval=0.5,
    sd_ratio=(0.85, 1.15),
    median_sd_ratio=(0.95, 1.05),
    fitted_sd_ratio=(0.85, 1.15),
    hyper_quantile=0.2,
    hyper_width_ratio=(0.8, 1.25),
)
# The sparse and krylov engines clip negative site precisions and fix the hyperparameters at their mode. Both make the
# posterior too narrow.
APPROXIMATE = Tolerance(
    mean=0.25,
    interval=0.85,
    sd_ratio=(0.78, 1.15),
    median_sd_ratio=(0.84, 1.05),
    fitted_sd_ratio=(0.65, 1.15),
    hyper_quantile=0.4,
    hyper_width_ratio=(0.4, 1.3),
)


def transform_quantiles(name, summary):
    """Return a hyperparameter's (lower, median, upper) on an unconstrained scale."""
    transform = np.arcsinh if name == "alpha" else np.log
    return transform([summary[key] for key in ("lower", "median", "upper")])


def assert_in_range(name, values, limits):
    assert limits[0] < np.min(values), name
    assert np.max(values) < limits[1], name


def assert_matches_reference(actual, expected, tolerance):
    for name, unit, limit in [
        ("mean", "sd", tolerance.mean),
        ("fitted", "fitted_sd", tolerance.mean),
        ("lower", "sd", tolerance.interval),
        ("upper", "sd", tolerance.interval),
    ]:
        assert_in_range(name, np.subtract(actual[name], expected[name]) / expected[unit], (-limit, limit))
    sd_ratios = np.divide(actual["sd"], expected["sd"])
    assert_in_range("sd", sd_ratios, tolerance.sd_ratio)
    assert_in_range("median sd", np.median(sd_ratios), tolerance.median_sd_ratio)
    assert_in_range("fitted_sd", np.divide(actual["fitted_sd"], expected["fitted_sd"]), tolerance.fitted_sd_ratio)
    for name, summary in expected["hyper"].items():
        expected_quantiles = transform_quantiles(name, summary)
        actual_quantiles = transform_quantiles(name, actual["hyper"][name])
        width = np.ptp(expected_quantiles)
        limit = tolerance.hyper_quantile
        assert_in_range(f"quantiles of {name}", (actual_quantiles - expected_quantiles) / width, (-limit, limit))
        assert_in_range(f"interval width of {name}", np.ptp(actual_quantiles) / width, tolerance.hyper_width_ratio)


def generate_mutations(result, hyper_names):
    """Yield incorrect copies of a result: sds that are 20% too small, and each hyperparameter interval collapsed."""
    yield result | {"sd": 0.8 * result.sd}
    for name in hyper_names:
        summary = result.hyper[name]
        narrowed = {key: summary.median + (summary[key] - summary.median) / 1000 for key in ("lower", "upper")}
        yield result | {"hyper": result.hyper | {name: summary | narrowed}}


@pytest.mark.parametrize(
    "solver", ["dense", "lowrank", "sparse", "krylov", pytest.param("mcmc", marks=skip_if_sanitized)]
)
@pytest.mark.parametrize("case", sorted(path.name for path in CASES.iterdir()))
def test_posterior_matches_reference(varinv, case, solver):
    expected = json.loads((CASES / case / "expected.json").read_text())
    options = {"method": "mcmc", "draws": 5000} if solver == "mcmc" else {"engine": solver}
    actual = varinv.run_json(
        "solve", CASES / case / "d.csv", *expected["options"], matrix=CASES / case / "H.csv", **options
    )
    if solver != "mcmc" and expected["source"] == "quadrature":
        tolerance = EXACT
    elif solver in ("sparse", "krylov"):
        tolerance = APPROXIMATE
        assert any("the posterior is approximate" in reason for reason in actual.reasons)
    else:
        tolerance = INTEGRATED
    assert_matches_reference(actual, expected, tolerance)

    # A tolerance that accepts one of these is too loose.
    for mutated in generate_mutations(actual, expected["hyper"]):
        with pytest.raises(AssertionError):
            assert_matches_reference(mutated, expected, tolerance)
