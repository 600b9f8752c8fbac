"""varinv fit and the nonlinear demos."""

import json
import re

import numpy as np
import pytest
from problems import generate_portable_noise, get_measurement_path, skip_if_sanitized
from reference import assert_same, compute_skew_t_log_density
from scipy import optimize, special, stats

RATIONAL_MODEL = "(b1+b2*x+b3*x^2+b4*x^3)/(1+b5*x+b6*x**2+b7*x**3)"
NIST_MODELS = {
    "BoxBOD": "b1*(1-exp(-b2*x))",
    "Misra1a": "b1*(1-exp(-b2*x))",
    "MGH17": "b1+b2*exp(-x*b4)+b3*exp(-x*b5)",
    "Hahn1": RATIONAL_MODEL,
    "Thurber": RATIONAL_MODEL,
}
GROWTH_OPTIONS = {"model": "sl ~ Linf*(1-exp(-K*(age-t0)))", "start": "Linf=200,K=0.3,t0=-1"}
DECAY_OPTIONS = {"model": "y ~ a*exp(-b*t)", "start": "a=1,b=0.5"}
T = np.repeat(np.linspace(0.1, 3, 15), 2)
NOISE = generate_portable_noise(30)
Y = 3 * np.exp(-T) + 0.3 * NOISE
A_GRID, B_GRID = np.meshgrid(np.linspace(0.5, 7, 300), np.linspace(0.2, 3.5, 300), sparse=True)
CURVES = A_GRID[..., None] * np.exp(-B_GRID[..., None] * T)


def write_table(varinv, **columns):
    rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    return varinv.write_file("d.csv", "\n".join([",".join(columns), *rows]))


def run_fit(varinv, y=Y, t=T, **options):
    return varinv.run_json("fit", write_table(varinv, t=t, y=y), **{**DECAY_OPTIONS, "noise": "gaussian", **options})


def compute_gaussian_log_likelihood(residuals):
    """Return the Gaussian log likelihood with sigma integrated out."""
    return -residuals.shape[-1] / 2 * np.log((residuals**2).sum(-1))


def assert_matches_quadrature(means, sds, log_density, quantities=(A_GRID, B_GRID)):
    weights = special.softmax(log_density)
    for mean, sd, values in zip(means, sds, quantities, strict=True):
        expected_mean = (weights * values).sum()
        expected_sd = np.sqrt((weights * (values - expected_mean) ** 2).sum())
        assert abs(mean - expected_mean) < 0.12 * expected_sd
        assert abs(sd / expected_sd - 1) < 0.15


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", NIST_MODELS)
def test_lsq_reaches_certified_values(varinv, name, start):
    lines = get_measurement_path(f"nist/{name}.dat").read_text().splitlines()
    values = np.array([line.split()[2:6] for line in lines if re.match(r" +b\d =", line)], float)
    starts = ",".join(f"b{k + 1}={value}" for k, value in enumerate(values[:, start]))
    result = varinv.run_json(
        "fit",
        varinv.write_file("d.dat", "\n".join(lines[59:])),
        model=f"y ~ {NIST_MODELS[name]}",
        start=starts,
        method="lsq",
    )
    assert result.mean == pytest.approx(values[:, 2], rel=1e-7)
    assert result.sd == pytest.approx(values[:, 3], rel=1e-4)


def test_lsq_matches_nls_on_pinfish(varinv):
    result = varinv.run_json("fit", get_measurement_path("fish/pinfish.csv"), method="lsq", **GROWTH_OPTIONS)
    assert result.mean == pytest.approx([211.79, 0.37809, -0.9156], rel=1e-4)
    assert result.hyper.sigma.mean**2 * 667 == pytest.approx(356005.2, abs=0.1)


@skip_if_sanitized
def test_compare_ranks_noise_families_on_pinfish(varinv):
    result = varinv.run_json(
        "compare", "fit", get_measurement_path("fish/pinfish.csv"), log_errors=True, method="mcmc", **GROWTH_OPTIONS
    )
    assert [model.waic.rank for model in result.models] == [1, 2, 3, 4]
    assert np.all(np.diff([model.waic.value for model in result.models]) <= 0)
    assert {model.result.noise for model in result.models} == {"gaussian", "t", "skew-normal", "skew-t"}
    assert all(model.result.diagnostics.r_hat < 1.01 for model in result.models)


def test_lsq_matches_scipy(varinv):
    result = run_fit(varinv, method="lsq")
    expected, covariance = optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), T, Y, [1, 1], xtol=1e-14, ftol=1e-14)
    assert result.mean == pytest.approx(expected, rel=1e-6)
    assert result.names == ["a", "b"]
    assert result.sd == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-4)


@pytest.mark.parametrize("method", ["refined", "mcmc"])
@pytest.mark.parametrize(
    ("options", "log_prior"),
    [
        ({}, 0),
        ({"bounds": "b=0.2:1"}, np.where(B_GRID < 1, 0, -np.inf)),
        ({"param_prior": "a=normal(2,0.3)"}, stats.norm.logpdf(A_GRID, 2, 0.3)),
        ({"param_prior": "b=gamma(20,30)"}, stats.gamma.logpdf(B_GRID, 20, scale=1 / 30)),
        ({"param_prior": "a=lognormal(1.4,0.1)"}, stats.lognorm.logpdf(A_GRID, 0.1, scale=np.exp(1.4))),
    ],
)
def test_posterior_matches_quadrature(varinv, method, options, log_prior):
    result = run_fit(varinv, method=method, derive="area=a/b", predict="t=4", **options)
    area = result.derived.area
    prediction = result.prediction
    assert_matches_quadrature(
        [*result.mean, area.mean, *prediction.mean],
        [*result.sd, area.sd, *prediction.sd],
        compute_gaussian_log_likelihood(Y - CURVES) + log_prior,
        (A_GRID, B_GRID, A_GRID / B_GRID, A_GRID * np.exp(-4 * B_GRID)),
    )


def test_log_errors_match_quadrature(varinv):
    y = 3 * np.exp(-T + 0.6 * NOISE)
    result = run_fit(varinv, y, log_errors=True)
    assert_matches_quadrature(result.mean, result.sd, compute_gaussian_log_likelihood(np.log(y / CURVES)))


@pytest.mark.parametrize("alpha", [0, 3])
def test_robust_noise_matches_quadrature(varinv, alpha):
    y = Y + 8 * (np.arange(30) == 20)
    result = run_fit(
        varinv, y, noise="skew-t" if alpha else "t", alpha=alpha or None, nu=3, sigma=0.4, centre="location"
    )
    knots = np.linspace(-30, 30, 6001)
    density = np.interp((y - CURVES) / 0.4, knots, compute_skew_t_log_density(knots, alpha, 3))
    assert_matches_quadrature(result.mean, result.sd, density.sum(-1))


def test_default_detects_an_outlier(varinv):
    result = run_fit(varinv, Y + 50 * (np.arange(30) == 20), noise=None)
    assert result.noise == "t"
    assert np.all(np.abs(result.mean - [3, 1]) < result.sd)
    assert np.all(result.sd < 0.2 * result.mean)


@pytest.mark.parametrize(("kind", "covariate"), [("power", np.log(T)), ("exp", T)])
def test_scale_model_matches_quadrature(varinv, kind, covariate):
    """The model is a constant, which integrates out with sigma."""
    y = 2 + 0.1 * T * NOISE
    gammas = np.linspace(-1, 3, 400)
    result = run_fit(varinv, y, model="y ~ c", start="c=1", scale_model=f"{kind}:t")
    w = np.exp(-2 * gammas[:, None] * (covariate - covariate.mean()))
    squares = (w * (y - (w @ y / w.sum(1))[:, None]) ** 2).sum(1)
    density = -29 / 2 * np.log(squares) - np.log(w.sum(1)) / 2 - (gammas * covariate.std()) ** 2 / 8
    assert_matches_quadrature([result.hyper.gamma.mean], [result.hyper.gamma.sd], density, [gammas])


@pytest.mark.parametrize("method", ["lsq", "vb", "refined"])
def test_scale_invariance(varinv, method):
    baseline = run_fit(varinv, method=method)
    scaled = run_fit(varinv, 1e-9 * Y, 1e6 * T, start="a=1e-9,b=5e-7", method=method)
    for field in ("mean", "sd"):
        assert np.all(np.abs(getattr(scaled, field) / [1e-9, 1e-6] - getattr(baseline, field)) < 0.1 * baseline.sd)


def test_linear_formula_matches_linear_solve(varinv):
    result = run_fit(varinv, model="y ~ a + b*t")
    assert_same(result, varinv.solve(np.column_stack([T**0, T]), Y, prior="none", noise="gaussian"), 1e-4)
    assert result.method == "refined"


def test_row_selection_with_missing_values(varinv):
    expected = run_fit(varinv, Y[1:20], T[1:20], method="lsq")
    path = write_table(varinv, t=["", *T[1:]], y=Y, site=["north"] * 20 + ["south"] * 10)
    assert_same(varinv.run_json("fit", path, where="site=north", method="lsq", **DECAY_OPTIONS), expected)
    assert_same(varinv.run_json("fit", path, by="site", method="lsq", **DECAY_OPTIONS)[0], expected)


@pytest.mark.parametrize("method", ["refined", "mcmc"])
def test_weakly_identified_parameter_has_a_one_sided_interval(varinv, method):
    """The lower end is at most that of the profile-likelihood interval, which is found by brute force."""
    y = 5 * (1 - np.exp(-0.12 * T)) + 0.3 * NOISE
    options = {"model": "y ~ top*(1-exp(-k*t))", "start": "top=5,k=0.3", "method": method}
    result = run_fit(varinv, y, **options)
    tops = np.geomspace(0.5, 1e4, 400)
    curves = tops[:, None, None] * -np.expm1(-np.linspace(0.1, 1.5, 300)[:, None] / tops[:, None, None] * T)
    misfits = ((y - curves) ** 2).sum(-1).min(1)
    inside = tops[misfits < misfits.min() * (1 + stats.t.ppf(0.975, 28) ** 2 / 28)]
    assert inside[-1] == tops[-1]
    assert 0.85 * inside[0] < result.lower[0] < 1.02 * inside[0]
    assert result.upper[0] > 1e300
    assert result.has_warning("no upper limit on top")
    options["method"] = "refined"
    assert not run_fit(varinv, y, param_prior="top=lognormal(1.6,0.3)", **options).has_warning("limit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "y ~ a*c*exp(-b*t)", "start": "a=1,b=1,c=1"}, "do not identify a = 1.77, c = 1.77"),
        ({"model": "y ~ a*exp(-b*time)"}, "time"),
        ({"model": "y ~ a*t"}, "names b, which the model does not use"),
        ({"model": "y ~ a*log(t-b)"}, "no finite value for row 1"),
        ({"model": "y ~ a*(t-b"}, "parenthesis"),
        ({"start": "a=1,b=1,a=2"}, "twice"),
        ({"start": "a=1,b=x"}, "not a finite number"),
        ({"bounds": "c=0:1"}, "c, which is not a parameter"),
        ({"param_prior": "a=cauchy(0,1)"}, "normal(MEAN,SD)"),
        ({"derive": "z=a*q"}, "q is not a parameter"),
        ({"predict": "t=0:1:10000000"}, "at most"),
        ({"log_errors": True}, "positive data"),
    ],
)
def test_invalid_models_are_rejected(varinv, options, message):
    process = varinv.run("fit", write_table(varinv, t=T, y=Y - 0.3), **{**DECAY_OPTIONS, **options})
    assert process.returncode == 2
    assert message in process.stderr


def assert_matches_mcmc(varinv, *arguments, **options):
    result = varinv.run_json(*arguments, **options)
    reference = json.loads(
        varinv.run(*arguments, method="mcmc", draws=12000, json=True, **options).stdout, object_hook=type(result)
    )
    assert reference.diagnostics.r_hat < 1.03
    assert np.all(np.abs(result.mean - reference.mean) < 0.25 * reference.sd)
    assert result.sd == pytest.approx(reference.sd, rel=0.15)
    return result


@skip_if_sanitized
@pytest.mark.parametrize("name", ["robin", "growth"])
def test_demos_match_mcmc_and_truth(varinv, name):
    result = assert_matches_mcmc(varinv, "demo", name)
    assert np.all(np.abs(result.mean - result.truth) < 3.5 * result.sd)


@skip_if_sanitized
def test_pinfish_matches_mcmc(varinv):
    assert_matches_mcmc(varinv, "fit", get_measurement_path("fish/pinfish.csv"), log_errors=True, **GROWTH_OPTIONS)


@skip_if_sanitized
def test_flow_sds_match_random_walk_metropolis(varinv):
    """The expected sds come from the random-walk Metropolis chain of bench/nonlinear.py."""
    expected_sd_percent = [94, 30, 86, 88, 59, 99, 77, 90, 52, 94, 89, 86, 93, 90, 96, 79, 98, 95, 98, 95]
    result = varinv.run_json("demo", "flow", noise="skew-t", sigma=0.2, nu=4, alpha=4)
    assert 100 * result.sd == pytest.approx(expected_sd_percent, rel=0.25)
    assert 0.9 < np.median(100 * result.sd / expected_sd_percent) < 1.15
    assert result.forward_solves < 5000
    assert np.all(np.abs(result.mean - result.truth) < 2.5 * result.sd)
    assert result.has_warning("ensemble")
