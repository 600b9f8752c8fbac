"""The claims of B. Jin's slides "Linear Inversion via Variational Method" (2009)."""

import numpy as np
import pytest
from problems import (
    compute_relative_error,
    generate_portable_noise,
    load_cauchy_problem,
    make_blur_matrix,
    make_bump,
    make_difference_matrix,
)
from pytest import approx
from reference import solve_conditional
from scipy import stats

H, TRUTH = load_cauchy_problem()
PUBLISHED = {"method": "vb", "preset": "published", "prior": "diff1", "noise": "gaussian"}


def make_data(sigma):
    return H @ TRUTH + sigma * generate_portable_noise(80)


def get_history(result, name):
    return np.array([sweep[name] for sweep in result.history])


@pytest.mark.parametrize("method", ["vb", "vb-point", "map"])
@pytest.mark.parametrize("start", [1e-9, 1e-2])
def test_kl_divergence_decreases_at_every_sweep(varinv, method, start):
    """The KL divergence is the constant log evidence minus the objective."""
    result = varinv.solve(H, make_data(0.06), **PUBLISHED | {"method": method}, start_eta=start, tol=1e-5)
    assert result.iterations > 4
    assert np.all(np.diff(get_history(result, "objective")) > 0)


def test_objective_is_the_evidence_lower_bound(varinv):
    """Compare with a Monte Carlo estimate of E_q[log p] + H[q], which must be below the exact log evidence."""
    d = make_data(0.06)
    penalty = np.eye(21)
    rng = np.random.default_rng(0)
    options = {"lambda_prior": "2,100", "tau_prior": "3,0.01", "noise": "gaussian"}
    result = varinv.solve(H, d, method="vb", **options)
    sigma = result.hyper.sigma.mean
    lambda_ = result.hyper["lambda"].mean
    mean, root, _, _ = solve_conditional(H, d, penalty, lambda_ * sigma**2)
    q = [
        stats.multivariate_normal(mean, sigma**2 * root @ root.T),
        stats.gamma(12.5, scale=lambda_ / 12.5),
        stats.gamma(43, scale=1 / (43 * sigma**2)),
    ]
    x, lambdas, taus = (factor.rvs(40000, random_state=rng) for factor in q)
    joint = (
        stats.norm.logpdf(d, x @ H.T, taus[:, None] ** -0.5).sum(axis=1)
        + stats.norm.logpdf(x, 0, lambdas[:, None] ** -0.5).sum(axis=1)
        + stats.gamma.logpdf(lambdas, 2, scale=0.01)
        + stats.gamma.logpdf(taus, 3, scale=100)
    )
    assert result.log_evidence == approx(joint.mean() + sum(factor.entropy() for factor in q), abs=0.1)
    assert result.log_evidence < varinv.solve(H, d, **options).log_evidence


@pytest.mark.parametrize("start", [1e-10, 1e-6, 1e-3, 1e-1])
def test_eta_is_monotone_at_fixed_tau(varinv, start):
    steps = np.diff(get_history(varinv.solve(H, make_data(0.06), **PUBLISHED, sigma=0.06, start_eta=start), "eta"))
    assert len(steps) > 10
    assert np.all(steps > 0) or np.all(steps < 0)


def test_variance_estimate_matches_gcv(varinv):
    for options, tolerance in [({"preset": "default"}, 1e-8), ({}, 0.03)]:
        vb = varinv.solve(H, make_data(0.06), **PUBLISHED | options)
        gcv = varinv.solve(H, make_data(0.06), method="tikhonov", prior="diff1", eta=vb.hyper.eta.mean)
        assert vb.hyper.sigma.mean**2 == approx(gcv.hyper.sigma.mean**2, rel=tolerance)


def test_eta_over_sigma_squared_is_bounded(varinv):
    """The bounds are approximately 2 a / (|L x|^2 + 2 b) and a / b, for the posterior shape a and the prior rate b."""
    sigmas = 10.0 ** -np.arange(1, 10)
    squared_norm = np.sum((make_difference_matrix(21, 1) @ TRUTH) ** 2)
    for sigma in sigmas:
        ratio = (
            varinv.solve(H, make_data(sigma), **PUBLISHED, sigma=sigma, lambda_prior="1,1").hyper.eta.mean / sigma**2
        )
        assert 2 / (squared_norm + 2) < ratio < 2 * 2 * 11.5 / (squared_norm + 2)


@pytest.mark.parametrize("rate", [0.5, 1, 1.5])
def test_adaptive_prior_gives_a_consistent_estimator(varinv, rate):
    h = make_blur_matrix(60, 40, 0.03)
    sigmas = 10.0 ** -np.arange(2, 11, 2)
    results = [
        varinv.solve(
            h, h @ make_bump(40) + s * generate_portable_noise(60), method="vb", noise="gaussian", sigma=s, adapt=rate
        )
        for s in sigmas
    ]
    etas = np.array([r.hyper.eta.mean for r in results])
    errors = np.array([compute_relative_error(r.mean, make_bump(40)) for r in results])
    for sequence in (etas, sigmas**2 / etas, errors):
        assert np.all(np.diff(sequence) < 0)
        assert sequence[-1] < 0.002 * sequence[0]


def test_cauchy_demo_matches_the_finite_element_model(varinv):
    result = varinv.run_json("demo", "cauchy", noise_level=0.03, prior="diff1", export="files")
    h, d = (np.loadtxt(varinv.directory / "files" / name, delimiter=",") for name in ("H.csv", "d.csv"))
    assert h == approx(H, abs=1e-7)
    assert result.truth == approx(TRUTH)
    noise = np.loadtxt(varinv.directory / "files" / "d.csv") - h @ TRUTH
    assert np.std(noise) == approx(0.03 * 1.969, rel=0.25)
    assert len(d) == 80
    assert result.error == approx(compute_relative_error(result.mean, TRUTH))
    assert varinv.solve("files/H.csv", "files/d.csv", prior="diff1").mean == approx(result.mean)
