"""The posterior mode, against SciPy's optimisers at the reported medians of the hyperparameters."""

import numpy as np
import pytest
from problems import generate_portable_noise, make_blur_matrix, make_difference_matrix
from scipy import linalg, optimize

SIZE = 24
STEPS = np.repeat([0.0, 1.0, 0.3, 0.0], SIZE // 4)
SPIKES = np.isin(np.arange(SIZE), [5, 16]).astype(float)
PENALTIES = {"tv": make_difference_matrix(SIZE, 1), "sparse": np.eye(SIZE), "diff2": make_difference_matrix(SIZE, 2)}


def make_problem(truth):
    h = make_blur_matrix(50, SIZE, 0.04)
    return h, h @ truth + 0.02 * generate_portable_noise(50)


def get_median(result, name):
    return result.hyper[name].median


def solve_lasso(h, d, penalty, weight, is_nonneg):
    """Minimise |H x - d|^2 / 2 + weight |L x|_1 through its dual, a bounded least-squares problem."""
    root = linalg.cholesky(h.T @ h, lower=True)
    rows = np.vstack([penalty, -np.eye(SIZE)]) if is_nonneg else penalty
    is_bound = np.arange(len(rows)) >= len(penalty)
    bounds = np.where(is_bound, 0, -weight), np.where(is_bound, np.inf, weight)
    dual = optimize.lsq_linear(
        linalg.solve(root, rows.T), linalg.solve(root, h.T @ d), bounds, method="bvls", tol=1e-14, max_iter=1000
    )
    return linalg.cho_solve((root, True), h.T @ d - rows.T @ dual.x)


def assert_mode(result, expected, tolerance=0.01):
    assert np.max(np.abs(result.map_estimate - expected) / result.sd) < tolerance


@pytest.mark.parametrize("engine", ["dense", "sparse", "krylov"])
@pytest.mark.parametrize("nonneg", [False, True])
@pytest.mark.parametrize(("prior", "truth"), [("tv", STEPS), ("sparse", SPIKES)])
def test_laplace_modes_match_the_dual_problem(varinv, prior, truth, nonneg, engine):
    h, d = make_problem(truth)
    result = varinv.solve(h, d, prior=prior, nonneg=nonneg, engine=engine, noise="gaussian")
    weight = get_median(result, "lambda") * get_median(result, "sigma") ** 2
    expected = solve_lasso(h, d, PENALTIES[prior], weight, nonneg)
    assert_mode(result, expected, 0.002 if engine == "dense" else 0.03)
    if prior == "sparse":
        assert np.array_equal(result.map_estimate == 0, np.abs(expected) < 1e-7)
    assert not nonneg or result.map_estimate.min() == 0


@pytest.mark.parametrize("prior", ["tv", "sparse"])
def test_method_map_reports_the_mode(varinv, prior):
    h, d = make_problem(STEPS)
    refined = varinv.solve(h, d, prior=prior)
    result = varinv.solve(h, d, prior=prior, method="map", out="out")
    assert result.method == "map"
    assert np.array_equal(result.mean, refined.map_estimate) and np.array_equal(result.sd, refined.sd)
    table = np.genfromtxt(varinv.directory / "out" / "solution.csv", delimiter=",", names=True)
    assert np.allclose(table["map_estimate"], result.map_estimate, rtol=1e-9, atol=0)


def test_the_gaussian_mode_is_the_tikhonov_solution(varinv):
    h, d = make_problem(STEPS)
    result = varinv.solve(h, d, prior="diff2", noise="gaussian")
    precision = h.T @ h + get_median(result, "eta") * PENALTIES["diff2"].T @ PENALTIES["diff2"]
    assert_mode(result, linalg.solve(precision, h.T @ d), 1e-6)


def test_the_bounded_mode_has_a_prior_mean_sigmas_and_extra_columns(varinv):
    h, d = make_problem(STEPS)
    sigmas, extra, prior_mean = np.linspace(1, 2, 50), np.linspace(-1, 1, 50)[:, None], np.cos(np.arange(SIZE))
    d[3] = np.nan
    options = {"extra": extra, "prior_mean": 0.01 * prior_mean, "lower": 0, "upper": 0.9, "noise": "gaussian"}
    result = varinv.solve(h, np.column_stack([d, sigmas]), columns="d=1,sigma=2", prior="diff2", **options)
    scale = np.nan_to_num(np.isfinite(d) / sigmas) / get_median(result, "sigma")
    penalty = np.sqrt(get_median(result, "lambda")) * PENALTIES["diff2"]
    matrix = np.vstack([scale[:, None] * np.hstack([h, extra]), np.pad(penalty, [(0, 0), (0, 1)])])
    target = np.concatenate([scale * np.nan_to_num(d), 0.01 * penalty @ prior_mean])
    bounds = np.append(np.zeros(SIZE), -np.inf), np.append(np.full(SIZE, 0.9), np.inf)
    assert_mode(result, optimize.lsq_linear(matrix, target, bounds, method="bvls").x[:SIZE])


@pytest.mark.parametrize("engine", ["dense", "sparse"])
@pytest.mark.parametrize("noise", ["t", "poisson"])
def test_non_gaussian_modes_match_quasi_newton(varinv, noise, engine):
    h, d = make_problem(STEPS + 0.1)
    if noise == "poisson":
        h, d = 50 * h, np.random.default_rng(0).poisson(50 * h @ (STEPS + 0.1)).astype(float)
    else:
        d[[10, 30]] += 1
    result = varinv.solve(h, d, prior="diff2", noise=noise, engine=engine)
    precision = get_median(result, "lambda") * PENALTIES["diff2"].T @ PENALTIES["diff2"]

    def evaluate_objective(x):
        fitted = h @ x
        if noise == "poisson":
            terms, slopes = fitted - d * np.log(np.maximum(fitted, 1e-9)), 1 - d / np.maximum(fitted, 1e-9)
        else:
            nu, variance = get_median(result, "nu"), get_median(result, "sigma") ** 2
            terms = (nu + 1) / 2 * np.log1p((fitted - d) ** 2 / (nu * variance))
            slopes = (nu + 1) * (fitted - d) / (nu * variance + (fitted - d) ** 2)
        return terms.sum() + x @ precision @ x / 2, h.T @ slopes + precision @ x

    assert_mode(result, optimize.minimize(evaluate_objective, result.mean, jac=True, method="BFGS", tol=1e-9).x)
