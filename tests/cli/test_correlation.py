"""AR(1) noise and noise groups."""

import numpy as np
import pytest
from problems import (
    compute_relative_error,
    generate_portable_noise,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    make_difference_matrix,
    make_midpoints,
)
from pytest import approx
from reference import Posterior, assert_moments
from scipy import signal, special, stats


def apply_ar1_filter(z, rho=0.8):
    return signal.lfilter([1], [1, -rho], np.concatenate([z[:1], np.sqrt(1 - rho**2) * z[1:]]))


def make_ar1_correlation(n, rho):
    return rho ** np.abs(np.subtract.outer(np.arange(n), np.arange(n)))


def compute_coverage(result, truth):
    return np.mean((result.lower <= truth) & (truth <= result.upper))


def test_default_detects_ar1_correlation(varinv):
    truth = np.sin(2 * np.pi * make_midpoints(200))
    h = np.eye(200)
    d = truth + 0.2 * apply_ar1_filter(generate_portable_noise(200))
    known_rho = varinv.solve(h, d, prior="diff2", method="vb", correlation=make_ar1_correlation(200, 0.8))
    assert (known_rho.dof, compute_relative_error(known_rho.mean, truth)) == approx((7.9, 0.077), rel=0.02)
    uncorrelated = varinv.solve(h, d, prior="diff2", method="vb", noise="gaussian")
    assert (uncorrelated.dof, compute_coverage(uncorrelated, truth)) == approx((78, 0.47), rel=0.03)
    for method in ("refined", "vb"):
        result = varinv.solve(h, d, prior="diff2", method=method)
        assert (result.noise, result.correlation) == ("gaussian", "ar1")
        assert result.has_warning("wrong kernel")
        assert 0.6 < result.hyper.rho.median < 0.85
        assert result.dof < 10
        assert compute_relative_error(result.mean, truth) < 0.09
        assert compute_coverage(result, truth) > 0.9


def assert_matches_mixture(result, posteriors, log_weights):
    """Compare with a mixture of exact posteriors over a grid of one more hyperparameter, and return its weights."""
    log_weights = np.array([p.log_evidence for p in posteriors]) + log_weights
    weights = special.softmax(log_weights)
    means, sds = np.transpose([p.compute_moments(np.eye(len(result.mean))) for p in posteriors], (1, 0, 2))
    mean = weights @ means
    assert_moments(result.mean, result.sd, (mean, np.sqrt(weights @ (sds**2 + (means - mean) ** 2))), 0.04)
    assert result.log_evidence == approx(special.logsumexp(log_weights), abs=0.1)
    return weights


def test_ar1_with_missing_rows_matches_quadrature(varinv):
    h = make_blur_matrix(150, 25)
    is_retained = np.arange(150) % 10 > 2
    rhos = np.arange(0.01, 0.99, 0.02)
    d = h @ make_bump(25) + 0.02 * apply_ar1_filter(generate_portable_noise(150), 0.6)
    result = varinv.solve(h, np.where(is_retained, d, np.nan), prior="diff1", noise="gaussian", correlation="ar1")
    whiteners = [
        np.linalg.inv(np.linalg.cholesky(make_ar1_correlation(150, rho)[np.ix_(is_retained, is_retained)]))
        for rho in rhos
    ]
    posteriors = [
        Posterior(w @ h[is_retained], w @ d[is_retained], make_difference_matrix(25, 1), np.geomspace(1e-4, 300, 50))
        for w in whiteners
    ]
    weights = assert_matches_mixture(
        result, posteriors, np.array([np.log(np.diag(w)).sum() for w in whiteners]) + np.log(0.02 / 2)
    )
    assert result.hyper.rho.mean == approx(weights @ rhos, abs=0.015)


def test_outliers_are_detected_in_correlated_noise(varinv):
    h = make_blur_matrix(400, 40)
    d = h @ make_bump(40) + 0.02 * apply_ar1_filter(generate_portable_noise(400))
    d[[50, 170, 171, 300]] += [2, -1, 3, 2]
    result = varinv.solve(h, d, prior="diff2")
    assert result.noise == "t"
    assert compute_relative_error(result.mean, make_bump(40)) < 0.1
    assert compute_coverage(result, make_bump(40)) > 0.85
    assert {51, 171, 172, 301} <= set(result.outliers)


def test_misspecified_kernel_gives_a_warning(varinv):
    h = make_blur_matrix(300, 8, 0.15)
    d = make_blur_matrix(300, 40, 0.02) @ make_bump(40) + 0.002 * generate_portable_noise(300)
    assert varinv.solve(h, d).has_warning("kernel")
    assert varinv.solve(h, d, noise="t").has_warning("kernel")


def test_noise_groups_match_quadrature(varinv):
    h = make_blur_matrix(60, 25)
    is_noisy_group = np.arange(60) % 3 == 0
    ratios = np.geomspace(3, 100, 36)
    d = h @ make_bump(25) + np.where(is_noisy_group, 0.2, 0.01) * generate_portable_noise(60)
    text = "value,sensor\n" + "".join(
        f"{value},{'Old one' if flag else 'new'}\n" for value, flag in zip(d, is_noisy_group, strict=True)
    )
    result = varinv.solve(h, varinv.write_file("d.csv", text), columns="d=value,noise-group=sensor", prior="diff1")
    scales = [np.where(is_noisy_group, ratio, 1) for ratio in ratios]
    posteriors = [
        Posterior(h / s[:, None], d / s, make_difference_matrix(25, 1), np.geomspace(1e-5, 1, 50)) for s in scales
    ]
    # The pooled prior of the scales, at each ratio's posterior sigma.
    variations = [np.sqrt(np.mean((g - np.sort(g)[len(g) // 2]) ** 2)) for g in (d[is_noisy_group], d[~is_noisy_group])]
    sigmas = np.sqrt([p.weight @ p.noise for p in posteriors])
    noisy, quiet = ratios * sigmas / variations[0], sigmas / variations[1]
    log_prior = stats.t.logpdf(np.log(noisy / quiet), 4, scale=np.sqrt(2)) - np.log((1 + noisy**-2) * (1 + quiet**-2))
    assert_matches_mixture(result, posteriors, log_prior - 20 * np.log(ratios) + np.log(np.log(ratios[1] / ratios[0])))
    assert result.noise == "gaussian"
    assert not result.outliers
    for name, sigma in [("sigma(Old one)", 0.2), ("sigma(new)", 0.01)]:
        assert result.hyper[name].lower < sigma < result.hyper[name].upper


@pytest.mark.parametrize("method", ["refined", "vb"])
def test_outlier_is_detected_within_a_noise_group(varinv, method):
    h, exact = make_blur_problem(noise=0)
    groups = np.arange(60) % 2
    d = exact + np.where(groups, 0.5, 0.001) * generate_portable_noise(60)
    d[20] += 0.3
    result = varinv.solve(h, np.column_stack([d, groups]), columns="d=1,noise-group=2", prior="diff2", method=method)
    assert result.outliers == [21]
    assert compute_relative_error(result.mean, make_bump(40)) < 0.02
    assert result.hyper["sigma(1)"].median > 200 * result.hyper["sigma(0)"].median
