"""varinv compare and varinv sensitivity."""

import csv

import numpy as np
import pytest
from problems import (
    generate_portable_noise,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    make_difference_matrix,
    make_midpoints,
    skip_if_sanitized,
)
from scipy import stats

FAMILIES = {"gaussian": (0, np.inf), "t": (0, 2), "skew-normal": (8, np.inf), "skew-t": (8, 2)}


def run_study(varinv, kind, h, d, **options):
    result = varinv.run_json(kind, "solve", varinv.write_data(d), matrix=h, **options)
    return result, {model.label: model for model in result.models}


def simulate_problem(family, n, seed=0):
    rng = np.random.default_rng(seed)
    h = make_blur_matrix(n, 30)
    alpha, nu = FAMILIES[family]
    w = rng.gamma(nu / 2, 2 / nu, n) if np.isfinite(nu) else 1
    u = (alpha * np.abs(rng.standard_normal(n)) + rng.standard_normal(n)) / np.sqrt((1 + alpha**2) * w)
    return h, h @ make_bump(30) + 0.02 * u


@skip_if_sanitized
@pytest.mark.parametrize("method", ["refined", "mcmc"])
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_compare_selects_the_generating_family(varinv, family, seed, method):
    result, models = run_study(varinv, "compare", *simulate_problem(family, 400, seed), prior="diff2", method=method)
    assert result.choice == family
    assert models[family].loo.gap < 4
    assert models[family].evidence_gap < 2
    assert [model.waic.rank for model in result.models] == [1, 2, 3, 4]
    assert np.all(np.diff([model.waic.value for model in result.models]) <= 0)
    assert all((model.result.diagnostics is None) == (method == "refined") for model in result.models)


@pytest.mark.parametrize("family", FAMILIES)
def test_compare_selects_the_generating_family_under_the_default_prior(varinv, family):
    result, _ = run_study(varinv, "compare", *simulate_problem(family, 400))
    assert result.choice == family


def test_evidence_of_an_adaptive_prior_is_not_compared_with_a_single_penalty(varinv):
    result, models = run_study(varinv, "compare", *make_blur_problem(), prior="auto,identity", noise="gaussian")
    assert result.has_warning("the evidence ranks nothing")
    assert models["identity"].evidence_gap is None


@skip_if_sanitized
@pytest.mark.parametrize("options", [{}, {"nonneg": True}, {"correlation": "ar1"}])
def test_refined_predictive_scores_match_mcmc(varinv, options):
    refined, sampled = (
        run_study(varinv, "compare", *simulate_problem("skew-normal", 100), prior="diff2", method=method, **options)[1]
        for method in ("refined", "mcmc")
    )
    for label, model in refined.items():
        assert model.waic.value == pytest.approx(sampled[label].waic.value, abs=1.5), label
        assert model.loo.value == pytest.approx(sampled[label].loo.value, abs=3), label


@pytest.mark.parametrize("method", ["refined", "mcmc"])
def test_predictive_scores_match_closed_forms(varinv, method):
    """With sigma and lambda fixed, each datum's predictive distributions are normal."""
    h = make_blur_matrix(200, 12)
    sigmas = np.linspace(0.01, 0.03, 200)
    d = h @ make_bump(12) + sigmas * generate_portable_noise(200)
    table = np.column_stack([np.where(np.arange(200) == 9, np.nan, d), sigmas])
    options = {"columns": "d=1,sigma=2", "trust_sigma": True, "lambda_": 3, "noise": "gaussian", "prior_mean": 0.2}
    _, models = run_study(varinv, "compare", h, table, prior="identity,diff1", method=method, **options)
    h = np.delete(h, 9, 0)
    d = np.delete(d, 9)
    sigmas = np.delete(sigmas, 9)
    terms = {}
    a = h / sigmas[:, None]
    b = (d - 0.2 * h.sum(axis=1)) / sigmas
    for name, prior in [("identity", np.eye(12)), ("diff1", make_difference_matrix(12, 1))]:
        hat_matrix = a @ np.linalg.solve(a.T @ a + 3 * prior.T @ prior, a.T)
        e = b - hat_matrix @ b
        v = np.diag(hat_matrix)
        waic = stats.norm.logpdf(e, 0, np.sqrt(1 + v)) - np.log(sigmas) - (e**2 * v + v**2 / 2)
        terms[name] = stats.norm.logpdf(e / (1 - v), 0, (1 - v) ** -0.5) - np.log(sigmas)
        assert models[name].waic.value == pytest.approx(waic.sum(), abs=0.5)
        assert models[name].loo.value == pytest.approx(terms[name].sum(), abs=0.5)
        assert models[name].loo.se == pytest.approx(np.sqrt(199) * terms[name].std(ddof=1), rel=0.02)


def test_gap_se_uses_pointwise_differences(varinv):
    d = 2 * generate_portable_noise(100)
    _, models = run_study(varinv, "compare", np.ones((100, 1)), d, noise="gaussian,t", nu=3, sigma=1, lambda_=1e12)
    pointwise_differences = stats.t.logpdf(d, 3) - stats.norm.logpdf(d)
    for criterion in (models["gaussian"].waic, models["gaussian"].loo):
        assert [criterion.gap, criterion.gap_se] == pytest.approx(
            [pointwise_differences.sum(), 10 * pointwise_differences.std(ddof=1)], rel=1e-4
        )


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"prior": "diff1,diff2"}, "improper"),
        ({"prior": "identity,sparse"}, "flat priors on their weights"),
        ({"prior": "diff1,diff2", "ends": "zero", "nonneg": True}, "renormalising"),
        ({"prior": "identity,diff2", "ends": "zero"}, None),
        ({"prior": "diff2", "correlation": "none,ar1"}, None),
    ],
)
def test_evidence_gap_requires_comparable_priors(varinv, options, warning):
    result, _ = run_study(varinv, "compare", *make_blur_problem(), noise="gaussian", **options)
    max_log_evidence = max(model.result.log_evidence for model in result.models)
    for model in result.models:
        assert model.evidence_gap == (None if warning else pytest.approx(max_log_evidence - model.result.log_evidence))
    assert result.has_warning(warning or "ranks nothing") == bool(warning)


def test_compare_reads_prior_files_and_saves_tables(varinv):
    name = varinv.write_file("=L", make_difference_matrix(40, 2))
    _, models = run_study(varinv, "compare", *make_blur_problem(), prior=f"diff2,{name}", noise="gaussian,t", out="out")
    assert models[f"t, {name}"].result.mean == pytest.approx(models["t, diff2"].result.mean, abs=1e-4)
    with (varinv.directory / "out" / "comparison.csv").open() as file:
        assert {row["model"]: float(row["waic"]) for row in csv.DictReader(file)} == {
            k: m.waic.value for k, m in models.items()
        }
    assert len((varinv.directory / "out" / "solution.csv").read_text().splitlines()) == 1 + 4 * 40


@pytest.mark.parametrize("kind", ["compare", "sensitivity"])
def test_each_runs_one_study_per_data_set(varinv, kind):
    h, d = make_blur_problem()
    arguments = (kind, "solve", varinv.write_file("both", np.column_stack([d, d[::-1]])))
    batch = varinv.run_json(*arguments, matrix=h, each=True)
    single = run_study(varinv, kind, h, d[::-1].copy())[0]
    assert [model.label for model in batch[1].models] == [model.label for model in single.models]
    assert batch[1].models[1].result.mean == pytest.approx(single.models[1].result.mean)
    assert varinv.run(*arguments, matrix=h, each=True).stdout.count("Set ") == 2
    assert varinv.run(*arguments, matrix=h, each=True, csv=True).stdout.startswith("set,model,")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "t"}, "at least two"),
        ({"noise": "t,cauchy"}, "not 'cauchy'"),
        ({"prior": "diff1,"}, "--prior takes"),
        ({"method": "vb"}, "refined and mcmc"),
        ({"correlation": "none,c.csv"}, "none and ar1"),
    ],
)
def test_invalid_comparisons_are_rejected(varinv, options, message):
    h, d = make_blur_problem()
    process = varinv.run("compare", "solve", varinv.write_data(d), matrix=h, **options)
    assert process.returncode == 2
    assert message in process.stderr


def test_sensitivity_matches_separate_solves(varinv):
    h, d = simulate_problem("skew-t", 150)
    result, models = run_study(varinv, "sensitivity", h, d, prior="diff2", area="1:10")
    base = models["as given"].result
    assert base.noise == "skew-t"
    assert result.largest == max(models, key=lambda label: models[label].mean_gap)
    for label, options in [
        ("nu = 30", {"noise": "skew-t", "nu": 30}),
        ("nu ~ 2 + Exp(rate 2)", {"noise": "skew-t", "nu_min": 2, "nu_rate": 2}),
        ("no skewness", {"noise": "t"}),
        ("flat in lambda", {"noise": "skew-t", "lambda_prior": "1,0"}),
    ]:
        single = varinv.solve(h, d, prior="diff2", area="1:10", **options)
        model = models[label]
        endpoint_differences = np.abs([single.lower - base.lower, single.upper - base.upper]) / base.sd
        area = single.derived["area(1:10)"]
        base_area = base.derived["area(1:10)"]
        assert [model.mean_gap, model.interval_gap, model.most_sd_ratio, model.derived_gap] == pytest.approx(
            [
                np.max(np.abs(single.mean - base.mean) / base.sd),
                endpoint_differences.max(),
                np.max(single.sd / base.sd),
                abs(area.mean - base_area.mean) / base_area.sd,
            ],
            abs=0.01,
        )


def test_sensitivity_varies_the_grid(varinv):
    table = np.column_stack([make_midpoints(60), make_blur_problem()[1]])
    _, models = run_study(varinv, "sensitivity", None, table, kernel="blur:0.05", grid="0:1:41", prior="diff2")
    base, finer, wider = (models[label] for label in ("as given", "finer grid 0:1:81", "wider grid 0:1.15:47"))
    assert finer.mean_gap == pytest.approx(np.max(np.abs(finer.result.mean[::2] - base.result.mean) / base.result.sd))
    assert finer.mean_gap < 0.2 < wider.interval_gap
    assert "coarser grid 0:1:21" in models


def test_sensitivity_frees_fixed_values_and_reports_omitted_variants(varinv):
    result, models = run_study(varinv, "sensitivity", *make_blur_problem(), nu=4, tau_prior="2,1e-4")
    assert {"nu ~ 0.5 + Exp(rate 0.1)", "flat in log tau"} <= set(models)
    assert "nu = 4" not in models
    assert result.has_warning("no other grids")
    result, models = run_study(varinv, "sensitivity", *make_blur_problem(), method="map")
    assert result.has_warning("left out 't, nu = 1'")
    assert "flat in tau" in models
