"""--method mcmc, --check, and the default method's fallback to MCMC."""

import json

import numpy as np
import pytest
from problems import (
    generate_portable_noise,
    load_cauchy_problem,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    skip_if_sanitized,
)
from scipy import stats

MODELS = [{}, {"noise": "t"}, {"noise": "skew-t", "nonneg": True}, {"prior": "tv"}, {"correlation": "ar1"}]


def read_draws(directory):
    paths = sorted(directory.glob("draws-*.csv"))
    return paths[0].read_text().partition("\n")[0].split(","), [np.loadtxt(p, delimiter=",", skiprows=1) for p in paths]


def make_corrupted_cauchy_problem(seed):
    rng = np.random.default_rng(seed)
    h, truth = load_cauchy_problem()
    is_outlier = rng.permuted(np.arange(80) < 32)
    return h, h @ truth + 0.02 * rng.standard_normal(80) + is_outlier * 1.969 * rng.standard_normal(80)


@pytest.mark.parametrize("options", MODELS)
def test_draws_are_independent_of_thread_count(varinv, options):
    options = {"prior": "identity"} | options
    h = make_blur_matrix(700, 60)
    d = h @ make_bump(60) + 0.01 * generate_portable_noise(700)
    for threads in (1, 2, 3):
        process = varinv.run(
            "solve", varinv.write_data(d), matrix=h, method="mcmc", draws=30, threads=threads, out=threads, **options
        )
        assert process.returncode == 3
        assert "raise --draws" in process.stdout
    first, *others = (np.array(read_draws(varinv.directory / name)[1]) for name in "123")
    assert first.shape[:2] == (4, 30)
    assert all(np.array_equal(first, other) for other in others)


@skip_if_sanitized
@pytest.mark.parametrize("options", MODELS)
def test_chains_run_until_converged(varinv, options):
    result = varinv.solve(*make_blur_problem(), **{"prior": "diff2", **options}, method="mcmc", area="1:20", out="out")
    diagnostics = result.diagnostics
    names, chains = read_draws(varinv.directory / "out")
    assert diagnostics.r_hat < 1.01
    assert min(diagnostics.bulk_ess, diagnostics.tail_ess) >= 400
    assert names == list(diagnostics.variables)
    x = np.vstack(chains)[:, -40:]
    assert result.mean == pytest.approx(x.mean(axis=0))
    assert result.sd == pytest.approx(x.std(axis=0, ddof=1))
    assert result.upper == pytest.approx(np.quantile(x, 0.975, axis=0))
    assert result.fitted_sd == pytest.approx((x @ make_blur_problem()[0].T).std(axis=0, ddof=1))
    assert result.derived["area(1:20)"].median == pytest.approx(np.median(x[:, :20].sum(axis=1)))
    reloaded = varinv.run_json("diagnose", *sorted((varinv.directory / "out").glob("draws-*.csv")))
    assert reloaded.diagnostics.variables == diagnostics.variables


@skip_if_sanitized
def test_seed_determines_draws_and_max_iter_limits_them(varinv):
    first, same_seed, other_seed = (
        varinv.solve(*make_blur_problem(), method="mcmc", seed=seed).mean for seed in (1, 1, 2)
    )
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)
    limited = varinv.solve(*make_blur_problem(), method="mcmc", max_iter=5, chains=2, status=3)
    assert (limited.diagnostics.draws, limited.diagnostics.chains) == (50, 2)
    assert limited.has_warning("--max-iter")


@pytest.mark.parametrize("options", MODELS[:2])
def test_scale_invariance(varinv, options):
    h, d = make_blur_problem()
    baseline, scaled = (varinv.solve(h, unit * d, method="mcmc", prior="diff2", **options) for unit in (1, 1e-12))
    assert np.max(np.abs(1e12 * scaled.mean - baseline.mean) / baseline.sd) < 1e-3


@skip_if_sanitized
@pytest.mark.parametrize("engine", ["dense", "lowrank"])
@pytest.mark.parametrize("noise", ["gaussian", "t"])
def test_mcmc_matches_refined_with_null_space_missing_rows_and_offsets(varinv, engine, noise):
    h = make_blur_matrix(50, 120, 0.08)
    d = h @ make_bump(120) + 0.3 + 0.01 * generate_portable_noise(50)
    d[7] = np.nan
    options = {"prior": "identity", "noise": noise, "engine": engine, "prior_mean": 0.4, "extra": np.linspace(1, 2, 50)}
    refined = varinv.solve(h, d, **options)
    sampled = varinv.solve(h, d, method="mcmc", draws=5000, **options)
    for key, unit in [("mean", "sd"), ("sd", "sd"), ("fitted", "fitted_sd"), ("fitted_sd", "fitted_sd")]:
        assert np.max(np.abs(np.subtract(refined[key], sampled[key])) / refined[unit]) < 0.08, key
    assert sampled.derived.extra1.sd == pytest.approx(refined.derived.extra1.sd, rel=0.08)


@skip_if_sanitized
@pytest.mark.parametrize("lower", [None, -0.5])
def test_bimodal_posterior_matches_quadrature(varinv, lower):
    """The outlier and signal modes are 150 sigmas apart, so Gibbs updates of w and x alone would not mix."""
    result = varinv.solve([[1.0]], [7.5], method="mcmc", nu=2, sigma=0.05, lambda_=0.4, draws=20000, lower=lower)
    x = np.linspace(lower or -15, 15, 300_001)
    density = stats.t.pdf((7.5 - x) / 0.05, 2) * np.exp(-0.2 * x**2)
    mean = np.average(x, weights=density)
    assert 0.2 < density[x > 7].sum() / density.sum() < 0.8
    assert [*result.mean, *result.sd] == pytest.approx(
        [mean, np.average((x - mean) ** 2, weights=density) ** 0.5], rel=0.03
    )


@skip_if_sanitized
def test_truncated_normal_tail_matches_closed_form(varinv):
    result = varinv.solve([[1.0]], [-40.0], method="mcmc", sigma=1, prior="none", nonneg=True, draws=20000)
    assert [*result.mean, *result.sd] == pytest.approx([0.0249688, 0.0249533], rel=0.03)


@skip_if_sanitized
def test_lambda_ess_is_independent_of_grid_size(varinv):
    bulk_ess = [
        varinv.solve(*make_blur_problem(m), prior="diff2", noise="t", method="mcmc", draws=3000)
        .diagnostics.variables["lambda"]
        .bulk_ess
        for m in (40, 640)
    ]
    assert bulk_ess[1] > 0.7 * bulk_ess[0] > 2000


@skip_if_sanitized
@pytest.mark.parametrize("seed", range(6))
def test_default_falls_back_to_mcmc(varinv, seed):
    result = varinv.solve(*make_corrupted_cauchy_problem(seed), prior="diff1", threads=1)
    reference = varinv.solve(*make_corrupted_cauchy_problem(seed), prior="diff1", method="mcmc", draws=10000, seed=9)
    assert result.method == "mcmc"
    assert "sampler finished" in result.reasons[0]
    assert [warning for warning in result.warnings if "of the 80 data are outliers" not in warning] == []
    assert np.max(np.abs(result.mean - reference.mean) / reference.sd) < 0.15
    assert result.sd == pytest.approx(reference.sd, rel=0.15)
    assert varinv.solve(*make_corrupted_cauchy_problem(seed), prior="diff1", threads=2).mean == pytest.approx(
        result.mean
    )


def test_mcmc_fallback_over_budget_gives_a_warning(varinv):
    result = varinv.solve(*make_corrupted_cauchy_problem(0), prior="diff1", chains=1000)
    assert result.method == "refined"
    assert result.has_warning("--method mcmc")


@pytest.mark.parametrize("options", [{}, {"noise": "t"}, {"method": "vb"}, {"nonneg": True}])
def test_check_accepts_an_accurate_posterior(varinv, options):
    baseline, checked = (
        varinv.solve(*make_blur_problem(), prior="diff2", check=check, **options) for check in (False, True)
    )
    assert baseline.check is None
    assert np.array_equal(baseline.mean, checked.mean)
    assert checked.warnings == baseline.warnings
    assert 0 < checked.check.mean_gap < 0.25
    assert checked.check.converged


def test_check_reports_the_actual_discrepancy(varinv):
    h, d = make_blur_problem()
    exact = varinv.solve(h, d, prior="diff2")
    approximate = varinv.solve(h, d, prior="diff2", method="map", check=True, draws=20000)
    z_scores = np.abs(approximate.mean - exact.mean) / exact.sd
    assert approximate.check.mean_gap == pytest.approx(z_scores.max(), abs=0.02)
    assert z_scores[approximate.check.unknown - 1] > z_scores.max() - 0.02
    assert approximate.check.least_sd_ratio == pytest.approx(np.min(approximate.sd / exact.sd), abs=0.02)
    assert approximate.has_warning("the sampler disagrees")


def test_each_saves_chains_per_data_set(varinv):
    h, d = make_blur_problem()
    process = varinv.run(
        "solve",
        varinv.write_file("d", np.column_stack([d, 2 * d])),
        matrix=h,
        each=True,
        method="mcmc",
        chains=2,
        out="out",
    )
    results = json.loads((varinv.directory / "out" / "summary.json").read_text())
    assert process.returncode == 0
    assert results[1]["mean"] == pytest.approx(2 * np.array(results[0]["mean"]))
    assert sorted(p.name for p in (varinv.directory / "out").glob("draws*")) == [
        f"draws-{s}-{c}.csv" for s in "12" for c in "12"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mcmc", "check": True}, "does not go with"),
        ({"method": "vb", "draws": 100}, "--draws and --chains"),
        ({"method": "mcmc", "draws": 5}, "from 10"),
        ({"method": "mcmc", "draws": 10**9}, "keeping the draws needs"),
    ],
)
def test_invalid_options_are_rejected(varinv, options, message):
    assert message in varinv.get_input_error(*make_blur_problem(), **options)
