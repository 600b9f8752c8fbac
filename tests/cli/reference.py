"""Reference solutions from full SVDs, independent of the library."""

import numpy as np
from scipy import optimize, special, stats


def solve_conditional(h, d, penalty, eta):
    """Minimise |Hx - d|^2 + eta |Lx|^2, where L is `penalty`.

    With A = H'H + eta L'L, return the minimiser, a root R with R R' = A^-1, the minimum, and log det A.
    """
    stacked = np.vstack([h, np.sqrt(eta) * penalty])
    u, s, vt = np.linalg.svd(stacked, full_matrices=False)
    root = vt.T / s
    x = root @ (u[: len(d)].T @ d)
    x += root @ (u.T @ np.concatenate([d - h @ x, -np.sqrt(eta) * (penalty @ x)]))
    return x, root, np.sum((d - h @ x) ** 2) + eta * np.sum((penalty @ x) ** 2), 2 * np.log(s).sum()


class Posterior:
    """The exact posterior on a grid of eta, with Gamma priors that are flat in the logs by default."""

    def __init__(
        self, h, d, penalty, etas, tau_prior=(0, 0), lambda_prior=(0, 0), sigma=None, lambda_=None, is_truncated=False
    ):
        n, m = h.shape
        singular_values = np.linalg.svd(penalty, compute_uv=False)
        singular_values = singular_values[singular_values > 1e-11 * singular_values[0]]
        rank = len(singular_values)
        a1, b1 = tau_prior
        a0, b0 = lambda_prior
        self.means, self.roots, objective, log_det = map(
            np.array, zip(*(solve_conditional(h, d, penalty, eta) for eta in etas), strict=True)
        )
        shape = (n - m + rank) / 2 + a0 + a1
        rate = objective / 2 + b1 + b0 * etas
        log_density = (
            (rank / 2 + a0) * np.log(etas)
            - log_det / 2
            + np.log(singular_values).sum()
            - (n - m + rank) / 2 * np.log(2 * np.pi)
        )
        if sigma or lambda_:
            tau = lambda_ / etas if lambda_ else np.full(len(etas), sigma**-2.0)
            log_density += shape * np.log(tau) - tau * rate
            self.noise = 1 / tau
        else:
            log_density += special.gammaln(shape) - shape * np.log(rate)
            self.noise = rate / (shape - 1)
        self.etas = etas
        self.weight = special.softmax(log_density)
        self.log_evidence = special.logsumexp(log_density) + np.log(np.log(etas[1] / etas[0]) / 2)
        assert is_truncated or max(self.weight[0], self.weight[-1]) < 1e-6, "the eta grid truncates the posterior"

    def compute_moments(self, rows):
        """Return the posterior mean and sd of rows @ x."""
        means = self.means @ rows.T
        mean = self.weight @ means
        variances = self.noise[:, None] * np.sum((rows @ self.roots) ** 2, axis=2)
        return mean, np.sqrt(self.weight @ (variances + (means - mean) ** 2))


def make_eta_grid(result, points=48):
    """Return a logarithmic grid of eta that is 4.5 times as wide as the result's interval."""
    low = result.hyper.eta.lower
    high = result.hyper.eta.upper
    return np.geomspace(low * (low / high) ** 2, high * (high / low) ** 1.5, points)


def assert_moments(mean, sd, expected, tolerance=0.01):
    """expected is (mean, sd). `tolerance` bounds the mean's error in sds and the sd's relative error."""
    assert np.max(np.abs(mean - expected[0]) / expected[1]) < tolerance
    assert np.max(np.abs(sd / expected[1] - 1)) < tolerance


def assert_exact(result, h, d, penalty, tolerance=0.01, **assumptions):
    posterior = Posterior(h, d, penalty, make_eta_grid(result), **assumptions)
    assert_moments(result.mean, result.sd, posterior.compute_moments(np.eye(h.shape[1])[: len(result.mean)]), tolerance)
    return posterior


def assert_same(a, b, tolerance=1e-6):
    assert_moments(a.mean, a.sd, (b.mean, b.sd), tolerance)


def compute_skew_t_log_density(u, alpha, nu):
    if np.isinf(nu):
        return stats.skewnorm.logpdf(u, alpha)
    return np.log(2) + stats.t.logpdf(u, nu) + stats.t.logcdf(alpha * u * np.sqrt((nu + 1) / (nu + u**2)), nu + 1)


def find_skew_t_mode(alpha, nu):
    if alpha == 0:
        return 0
    bounds = sorted((0, np.sign(alpha)))
    return optimize.minimize_scalar(
        lambda u: -compute_skew_t_log_density(u, alpha, nu), bounds=bounds, method="bounded"
    ).x
