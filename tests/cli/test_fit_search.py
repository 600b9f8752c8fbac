"""The global search of varinv fit, and its sampler on curved, multimodal and discontinuous posteriors."""

import numpy as np
import pytest
from problems import generate_portable_noise
from scipy import optimize, special
from test_fit import assert_matches_quadrature, compute_gaussian_log_likelihood, run_fit

X = np.linspace(0, 10, 120)
NOISE = generate_portable_noise(120)


def make_peak(centre, width):
    return np.exp(-0.5 * ((X - centre) / width) ** 2)


@pytest.mark.parametrize("method", ["lsq", "refined"])
@pytest.mark.parametrize(
    ("model", "start", "truth", "t", "curve"),
    [
        ("a*sin(w*t)+c", "a=1,w=1,c=0", [2, 7.3, 5], X, 2 * np.sin(7.3 * X) + 5),
        ("a*exp(-0.5*((t-m)/s)^2)", "a=1,m=1,s=1", [5, 8, 0.1], X, 5 * make_peak(8, 0.1)),
        ("1e-9*a*exp(-t/tau)", "a=1,tau=1", [3e9, 2e5], 1e5 * X, 3 * np.exp(-X / 2)),
        ("a/(1+exp(-(t-m)/s))", "a=1,m=0,s=1", [2, 1.7e9 + 400, 50], 1.7e9 + 100 * X, 2 * special.expit(2 * X - 8)),
        ("a+b*t", "a=0,b=0", [-1.7e9, 1], 1.7e9 + X, X),
        ("a*(t>l)*(t<r)", "a=1,l=1,r=2", [2, 4, 7], X, 2.0 * (X > 4) * (X < 7)),
    ],
    ids=["frequency", "peak", "scale", "offset", "timestamps", "box"],
)
def test_distant_start_reaches_the_global_minimum(varinv, method, model, start, truth, t, curve):
    result = run_fit(varinv, curve + 0.05 * NOISE, t, model=f"y ~ {model}", start=start, method=method)
    assert np.all(np.abs(result.mean - truth) < 3.5 * result.sd)
    assert result.hyper.sigma.mean == pytest.approx(0.05, rel=0.2)
    assert len(result.modes) == 0


def test_labels_follow_the_start(varinv):
    y = 3 * np.exp(-X / 0.5) + 2 * np.exp(-X / 3) + 0.02 * NOISE
    result = run_fit(varinv, y, X, model="y ~ a*exp(-t/u)+b*exp(-t/v)", start="a=1,u=5,b=1,v=0.3")
    assert result.mean == pytest.approx([2, 3, 3, 0.5], rel=0.05)
    assert len(result.modes) == 0


def test_outlier_in_the_first_row_does_not_capture_a_decay(varinv):
    y = 3 * np.exp(-0.5 * X) + 1 + 0.1 * NOISE + 50 * (np.arange(120) % 37 == 0)
    result = run_fit(varinv, y, X, model="y ~ a*exp(-b*t)+c", start="a=1,b=1,c=0", noise=None)
    assert result.mean == pytest.approx([3, 0.5, 1], rel=0.08)


@pytest.mark.parametrize("method", ["refined", "mcmc"])
def test_mode_weights_match_quadrature(varinv, method):
    y = make_peak(3, 0.3) + 0.985 * make_peak(7, 0.3)
    heights, centres = np.meshgrid(np.linspace(0.2, 1.8, 60), np.linspace(2, 8, 600), sparse=True)
    log_density = compute_gaussian_log_likelihood(y - heights[..., None] * make_peak(centres[..., None], 0.3))
    result = run_fit(varinv, y, X, model="y ~ a*exp(-0.5*((t-m)/0.3)^2)", start="a=1,m=7", method=method)
    first_weight = special.softmax(log_density)[centres[:, 0] < 5].sum()
    assert [mode.weight for mode in result.modes] == pytest.approx([first_weight, 1 - first_weight], abs=0.04)
    assert [mode.x[1] for mode in result.modes] == pytest.approx([3, 7], abs=0.01)
    assert result.has_warning("2 modes")
    assert_matches_quadrature(result.mean, result.sd, log_density, (heights, centres))


@pytest.mark.parametrize("noise_sd", [0.1, 0.6])
def test_step_position_matches_quadrature(varinv, noise_sd):
    y = (X > 6) + noise_sd * NOISE
    heights, positions = np.meshgrid(np.linspace(0.4, 1.6, 80), np.linspace(4, 8, 1000), sparse=True)
    log_density = compute_gaussian_log_likelihood(y - heights[..., None] * (positions[..., None] < X))
    result = run_fit(varinv, y, X, model="y ~ a*(t>m)", start="a=2,m=1")
    assert_matches_quadrature(result.mean, result.sd, log_density, (heights, positions))


def test_step_position_under_heavy_tails(varinv):
    result = run_fit(varinv, (X > 6) + 0.1 * NOISE, X, model="y ~ a*(t>m)", start="a=2,m=1", noise="t")
    assert result.mean == pytest.approx([1, 6], abs=0.05)
    assert result.sd[1] == pytest.approx(X[1] / np.sqrt(12), rel=0.2)


@pytest.mark.parametrize("method", ["refined", "mcmc"])
def test_curved_ridge_matches_quadrature(varinv, method):
    """The data fix u + v^2 closely and v loosely, so the posterior is a parabola. Sinh keeps u nonlinear."""
    t = np.repeat([0.0, 1.0], 15)
    y = 0.1 * NOISE[:30]
    u, v = np.meshgrid(np.linspace(-4, 0.3, 900), np.linspace(-2.5, 2.5, 300), sparse=True)
    curves = np.where(t == 0, np.sinh(u + v**2)[..., None], 0.06 * v[..., None])
    result = run_fit(varinv, y, t, model="y ~ t==0 ? sinh(u+v^2) : 0.06*v", start="u=0,v=0.1", method=method)
    assert_matches_quadrature(result.mean, result.sd, compute_gaussian_log_likelihood(y - curves), (u, v))


def test_rate_beyond_the_data_has_only_a_lower_limit(varinv):
    t = np.arange(1.0, 10)
    y = 2 + 0.1 * NOISE[:9] + 0.3 * (t == 1)
    result = run_fit(varinv, y, t, model="y ~ a*(1-exp(-k*t))", start="a=1,k=1")
    assert 1.5 < result.lower[1] < 5
    assert result.upper[1] > 1e300
    assert result.mean[0] == pytest.approx(y.mean(), abs=0.03)


def test_lsq_matches_scipy_on_random_lorentzians(varinv):
    """SciPy starts at the truth, and varinv far from it."""

    def lorentzian(t, a, m, w):
        return a / (1 + ((t - m) / w) ** 2)

    rng = np.random.default_rng(3)
    for _ in range(8):
        scale = 10 ** rng.uniform(-6, 6)
        truth = [10 ** rng.uniform(-3, 3), scale * rng.uniform(1, 9), scale * rng.uniform(0.1, 1)]
        y = lorentzian(scale * X, *truth) + 0.05 * truth[0] * rng.standard_normal(120)
        expected = optimize.curve_fit(lorentzian, scale * X, y, truth, xtol=1e-13, ftol=1e-13)[0]
        start = f"a=1,m={5 * scale},w={scale}"
        result = run_fit(varinv, y, scale * X, model="y ~ a/(1+((t-m)/w)^2)", start=start, method="lsq")
        assert np.abs(result.mean) == pytest.approx(expected, rel=1e-5)
