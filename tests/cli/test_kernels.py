"""Kernels against closed forms, the test problems, and a real measurement."""

import numpy as np
import pytest
from problems import compute_relative_error, generate_portable_noise, get_measurement_path
from pytest import approx
from reference import Posterior, assert_moments, make_eta_grid
from scipy import stats


def apply_kernel(varinv, t, values, **options):
    """Return H @ values: eta = 1e30 fixes the unknowns at their prior mean."""
    table = np.column_stack([t, np.zeros(len(t))])
    return varinv.solve(
        None, table, prior="identity", ends="free", prior_mean=values, sigma=1, eta=1e30, **options
    ).fitted


@pytest.mark.parametrize(("width", "tolerance"), [(0.3, 1e-9), (0.001, 2e-4)])
def test_blur_of_a_gaussian_matches_closed_form(varinv, width, tolerance):
    t = np.linspace(-2, 2, 23)
    x = np.linspace(-8, 8, 401)
    assert apply_kernel(varinv, t, stats.norm.pdf(x), kernel=f"blur:{width}", grid="-8:8:401") == approx(
        stats.norm.pdf(t, 0, np.hypot(1, width)), abs=tolerance
    )


def test_abel_transform_of_a_cone_matches_closed_form(varinv):
    t = np.linspace(-0.5, 1.2, 35)
    x = np.linspace(0, 1, 11) ** 1.5
    radius = np.clip(np.abs(t), 1e-300, 1)
    expected = np.sqrt(1 - radius**2) - radius**2 * np.arccosh(1 / radius)
    assert apply_kernel(varinv, t, 1 - x, kernel="abel", grid=x) == approx(expected, abs=1e-12)


@pytest.mark.parametrize("kernel", ["abel", "blur:0.5", "blur:0.01", "saxs"])
def test_log_grid_represents_density_per_log_x(varinv, kernel):
    t = np.linspace(1, 5, 9)
    linear_grid = np.linspace(0.05, 10, 1000)
    log_grid = np.geomspace(0.05, 10, 1000)
    density = stats.norm(4, 0.7).pdf
    baseline = apply_kernel(varinv, t, density(linear_grid), kernel=kernel, grid="0.05:10:1000")
    assert apply_kernel(varinv, t, log_grid * density(log_grid), kernel=kernel, grid="log:0.05:10:1000") == approx(
        baseline, abs=1e-3 * baseline.max()
    )


def make_sphere_table(noise=0.01, radius=30):
    q = np.linspace(0.008, 0.25, 200)
    exact = (3 * (np.sin(q * radius) - q * radius * np.cos(q * radius)) / (q * radius) ** 3) ** 2
    sigmas = noise * np.sqrt(exact + 1e-3)
    return np.column_stack([q, exact + sigmas * generate_portable_noise(200), sigmas])


@pytest.mark.parametrize("grid", ["0:60:61", None])
def test_saxs_recovers_sphere_radius_of_gyration(varinv, grid):
    result = varinv.solve(None, make_sphere_table(), kernel="saxs", grid=grid)
    assert result.derived.rg.lower < 30 * np.sqrt(0.6) < result.derived.rg.upper < 23.4
    assert result.derived.i0.lower < 1 < result.derived.i0.upper
    assert 57 < result.x[-1] < 75


def test_rg_interval_matches_monte_carlo(varinv):
    table = make_sphere_table(noise=0.2)
    r = np.linspace(0, 80, 41)[1:-1]
    result = varinv.solve(
        None, table, kernel="saxs", grid="0:80:41", prior="diff2", extra="none", trust_sigma=True, noise="gaussian"
    )
    q, d, sigmas = table.T
    h = 8 * np.pi * np.sinc(np.outer(q, r) / np.pi)
    penalty = np.diff(np.eye(41), 2, axis=0)[:, 1:-1]
    posterior = Posterior(h / sigmas[:, None], d / sigmas, penalty, make_eta_grid(result), sigma=1)
    rng = np.random.default_rng(0)
    assert_moments(result.mean[1:-1], result.sd[1:-1], posterior.compute_moments(np.eye(39)))
    counts = rng.multinomial(200000, posterior.weight)
    draws = np.vstack(
        [
            x + rng.standard_normal((count, 39)) @ root.T
            for x, root, count in zip(posterior.means, posterior.roots, counts, strict=True)
        ]
    )
    rg = np.sqrt(draws @ r**2 / (2 * draws.sum(axis=1)))
    summary = result.derived.rg
    expected = (rg.mean(), rg.std(), *np.quantile(rg, [0.025, 0.5, 0.975]))
    assert (summary.mean, summary.sd, summary.lower, summary.median, summary.upper) == approx(
        expected, abs=0.03 * rg.std()
    )


def test_undetermined_rg_gives_a_warning(varinv):
    table = make_sphere_table()
    table[:, 1] = table[:, 2] * generate_portable_noise(200)
    result = varinv.solve(None, table, kernel="saxs", grid="0:60:61")
    assert result.derived.rg.mean is None
    assert result.has_warning("do not determine rg")


def test_glucose_isomerase_gives_reference_values(varinv):
    result = varinv.solve(None, get_measurement_path("saxs/glucose_isomerase.dat"), kernel="saxs", grid="0:101:102")
    rg = result.derived.rg
    assert 32.9 < rg.mean < 33.5
    assert rg.lower < 33.19 < rg.upper
    assert rg.sd == approx(0.15, abs=0.03)
    assert result.derived.i0.mean == approx(0.0610, abs=3e-4)


@pytest.mark.parametrize("kernel", ["blur:0.3", "abel"])
def test_default_grid_with_a_background_column(varinv, kernel):
    t = np.linspace(-6, 6, 300)
    exact = stats.norm.pdf(t, 0, np.hypot(1, 0.3)) if kernel != "abel" else np.exp(-(t**2) / 2)
    result = varinv.solve(
        None,
        np.column_stack([t, exact + 0.5 * np.cos(40 * t + 1) + 1e-3 * generate_portable_noise(300)]),
        kernel=kernel,
        extra="cos(40*t+1)",
    )
    assert compute_relative_error(result.mean, stats.norm.pdf(result.x)) < 0.03
    assert result.derived.extra1.mean == approx(0.5, abs=1e-3)
    assert result.derived.area.mean == approx(1 if kernel != "abel" else 0.5, abs=0.01)


def compute_phillips_rhs(t):
    return (6 - np.abs(t)) * (1 + np.cos(np.pi * t / 3) / 2) + 9 / (2 * np.pi) * np.sin(np.pi * np.abs(t) / 3)


@pytest.mark.parametrize(
    ("name", "compute_rhs"),
    [
        ("phillips", compute_phillips_rhs),
        ("deriv2", lambda t: (t**3 - t) / 6),
        ("baart", lambda t: 2 * np.sinh(t) / t),
        ("foxgood", lambda t: ((1 + t**2) ** 1.5 - t**3) / 3),
    ],
)
def test_demo_data_match_closed_forms(varinv, name, compute_rhs):
    varinv.run_json("demo", name, size="50x400", noise_level=0, eta=1, out=".")
    fit = np.genfromtxt(varinv.directory / "fit.csv", delimiter=",", names=True)
    assert compute_relative_error(fit["d"], compute_rhs(fit["t"])) < 1e-4


@pytest.mark.parametrize("name", ["shaw", "phillips", "gravity", "heat", "deriv2", "baart", "foxgood"])
def test_demo_solutions_match_the_truth(varinv, name):
    default, result = (
        varinv.run_json("demo", name, size="300x200", noise_level=1e-4, prior=prior) for prior in (None, "diff2")
    )
    assert name in varinv.run("demo", list=True).stdout
    # heat's last unknowns affect no datum.
    assert max(default.error, result.error) < (0.15 if name == "heat" else 0.06)
    assert np.mean((result.lower <= result.truth) & (result.truth <= result.upper)) > 0.85
