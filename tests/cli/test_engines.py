"""The conformance suite of the engines: Gaussian posteriors against full SVDs."""

import itertools

import numpy as np
import pytest
from problems import make_blur_matrix, make_bump, make_difference_matrix, make_midpoints, skip_if_sanitized
from reference import Posterior, assert_exact, assert_moments, assert_same, make_eta_grid, solve_conditional

ENGINES = ["dense", "lowrank", "sparse", "krylov"]
LARGE_ENGINES = ["sparse", "krylov"]
ORDERS = {"identity": 0, "diff1": 1, "diff2": 2}
BLUR_NOISE_LEVELS = [1e-1, 1e-3, 1e-5, 1e-7, 1e-10]

# The large engines square the condition number, so eta has a lower limit. These are the lowest noise levels at which
# each engine must be exact on the blur problems. At the lower levels it must stop at its limit and warn.
MIN_EXACT_NOISE = {
    "sparse": {"identity": 1e-5, "diff1": 1e-7, "diff2": 1e-7},
    "krylov": {"identity": 1e-3, "diff1": 1e-5, "diff2": 1e-5},
}
MAX_ETA_LIMIT = {"sparse": 2e-13, "krylov": 3e-9}
ETA_LIMIT_WARNINGS = {"sparse": "eta is at its lower limit", "krylov": "eta is the lowest"}

# (engine, prior) that must reject the underdetermined full-rank problem with sigma fixed at 1e-10.
REJECTED_AT_LOW_NOISE = [("sparse", "identity"), ("sparse", "diff2"), ("krylov", "diff2")]


# 3000 sampled solves a case take many minutes under the sanitizers, which run the krylov engine on the blur cases.
@pytest.fixture(params=[pytest.param(name, marks=[skip_if_sanitized] if name == "krylov" else []) for name in ENGINES])
def engine(request):
    return request.param


@pytest.fixture
def solve(varinv, engine):
    def solve_with_engine(h, d, **options):
        draws = 3000 if engine == "krylov" else None
        result = varinv.solve(h, d, engine=engine, noise="gaussian", draws=draws, **options)
        assert result.engine == engine
        return result

    return solve_with_engine


def get_tolerance(result, exact_tolerance):
    """Only the krylov engine gets more: 0.01 for its iterations, or 0.1 if it samples the sds."""
    if result.engine != "krylov":
        return exact_tolerance
    return 0.1 if result.sd_error > 0 else 0.01


def select_blur_cases(is_exact):
    """Return the (engine, prior, noise) cases that must be exact, or those that must stop at the limit of eta."""
    cases = []
    for engine, prior, noise in itertools.product(ENGINES, ORDERS, BLUR_NOISE_LEVELS):
        min_noise = MIN_EXACT_NOISE[engine][prior] if engine in LARGE_ENGINES else 0
        # Conjugate gradients are ten times slower under the sanitizers, where one low-noise case runs the same code.
        is_slow = engine == "krylov" and noise < 0.1 and (prior, noise) != ("identity", 1e-10)
        if (noise >= min_noise) == is_exact:
            cases.append(pytest.param(engine, prior, noise, marks=[skip_if_sanitized] if is_slow else []))
    return cases


def assert_evidence(result, expected, tolerance):
    assert result.log_evidence == (None if result.engine == "krylov" else pytest.approx(expected, abs=tolerance))


def simulate_data(h, noise_level=0.01, seed=0):
    return h @ make_bump(h.shape[1]) + noise_level * np.random.default_rng(seed).standard_normal(len(h))


@pytest.mark.parametrize(("engine", "prior", "noise"), select_blur_cases(is_exact=True))
@pytest.mark.parametrize("shape", [(130, 90), (75, 100)])
def test_blur_posterior_is_exact(solve, shape, prior, noise):
    h = make_blur_matrix(*shape, width=0.06)
    d = simulate_data(h, noise)
    result = solve(h, d, prior=prior)
    assert not any(result.has_warning(text) for text in ETA_LIMIT_WARNINGS.values())
    posterior = assert_exact(result, h, d, make_difference_matrix(shape[1], ORDERS[prior]))
    assert_moments(result.fitted, result.fitted_sd, posterior.compute_moments(h))
    assert_evidence(result, posterior.log_evidence, 0.02)


@pytest.mark.parametrize(("engine", "prior", "noise"), select_blur_cases(is_exact=False))
@pytest.mark.parametrize("shape", [(130, 90), (75, 100)])
def test_blur_posterior_at_the_eta_limit(solve, engine, shape, prior, noise):
    """The posterior of eta is truncated to a narrow range, so x must be close to its posterior at the median eta."""
    h = make_blur_matrix(*shape, width=0.06)
    d = simulate_data(h, noise)
    result = solve(h, d, prior=prior)
    assert result.has_warning(ETA_LIMIT_WARNINGS[engine])
    assert result.hyper.eta.lower < MAX_ETA_LIMIT[engine]
    assert result.hyper.sigma.upper > noise
    order = ORDERS[prior]
    x, root, objective, _ = solve_conditional(h, d, make_difference_matrix(shape[1], order), result.hyper.eta.median)
    sigma = np.sqrt(objective / (len(d) - order - 2))
    assert_moments(result.mean, result.sd, (x, sigma * np.linalg.norm(root, axis=1)), 0.05)


@pytest.mark.parametrize("noise", [1e-1, 1e-5, 1e-10])
@pytest.mark.parametrize("prior", ["identity", "diff2"])
@pytest.mark.parametrize("shape", [(90, 50), (50, 50), (40, 70)])
def test_full_rank_matrix_is_exact(varinv, solve, engine, shape, prior, noise):
    h = np.random.default_rng(1).standard_normal(shape)
    d = simulate_data(h, noise)
    sigma = noise if shape[0] <= shape[1] else None
    if shape[0] < shape[1] and noise == 1e-10 and (engine, prior) in REJECTED_AT_LOW_NOISE:
        message = varinv.get_input_error(h, d, engine=engine, noise="gaussian", prior=prior, sigma=sigma)
        assert f"the {engine} engine cannot solve" in message
        return
    assert_exact(
        solve(h, d, prior=prior, sigma=sigma), h, d, make_difference_matrix(shape[1], ORDERS[prior]), sigma=sigma
    )


@pytest.mark.parametrize("prior", ["identity", "diff2"])
def test_directly_observed_unknowns_are_exact(solve, prior):
    """The observed unknowns' variances are 1e-18 of the others'."""
    h = np.eye(80)[::2]
    d = simulate_data(h, 1e-9)
    assert_exact(solve(h, d, prior=prior, sigma=1e-9), h, d, make_difference_matrix(80, ORDERS[prior]), sigma=1e-9)


def make_axis_differences(size, order, ends):
    if ends == "periodic":
        return np.linalg.matrix_power(np.roll(np.eye(size), 1, axis=1) - np.eye(size), order)
    before, after = (int(end == "zero") for end in (ends + "," + ends).split(",")[:2])
    return make_difference_matrix(size + before + after, order)[:, before : before + size]


@pytest.mark.parametrize("ends", ["free", "zero", "periodic", "free,zero", "zero,free"])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("shape", [(50,), (7, 19), (5, 6, 4)])
def test_boundary_conditions_and_grid_shapes_are_exact(solve, shape, order, ends):
    m = int(np.prod(shape))
    penalty = np.vstack(
        [
            np.kron(
                np.kron(np.eye(int(np.prod(shape[:axis]))), make_axis_differences(size, order, ends)),
                np.eye(int(np.prod(shape[axis + 1 :]))),
            )
            for axis, size in enumerate(shape)
        ]
    )
    h = np.random.default_rng(2).standard_normal((40, m))
    d = simulate_data(h)
    result = solve(h, d, prior=f"diff{order}", ends=ends, shape="x".join(map(str, shape)), sigma=0.5, eta=3)
    x, root, _, _ = solve_conditional(h, d, penalty, 3)
    assert_moments(result.mean, result.sd, (x, 0.5 * np.linalg.norm(root, axis=1)), get_tolerance(result, 1e-6))


def generate_penalty_matrices():
    draw_normal = np.random.default_rng(3).standard_normal
    yield make_difference_matrix(60, 3)
    yield make_difference_matrix(60, 2) * np.geomspace(0.1, 10, 58)[:, None]
    yield np.vstack([make_difference_matrix(60, 1), make_difference_matrix(60, 2), np.zeros((1, 60))])
    yield np.eye(60)[10:] * 1e-8
    yield draw_normal((80, 55)) @ draw_normal((55, 60))
    yield draw_normal((60, 60))


@pytest.mark.parametrize("penalty", generate_penalty_matrices())
def test_user_penalty_of_any_rank_is_exact(solve, penalty):
    h = make_blur_matrix(100, 60, 0.015)
    d = simulate_data(h)
    result = solve(h, d, prior=penalty)
    assert_evidence(result, assert_exact(result, h, d, penalty).log_evidence, 0.01)


@pytest.mark.parametrize("n", [50, 120])
@pytest.mark.parametrize("correlated", [False, True])
def test_combined_options_are_exact(varinv, solve, engine, n, correlated):
    """Combines sigmas, a covariance, missing data, a prior mean, extra columns and functionals."""
    if correlated and engine in LARGE_ENGINES:
        assert "do not take a covariance" in varinv.get_input_error(
            np.eye(n), np.ones(n), engine=engine, correlation=np.eye(n)
        )
        return
    rng = np.random.default_rng(4)
    t = make_midpoints(n)
    h = make_blur_matrix(n, 70)
    extra = np.column_stack([np.cos(70 * t), 1e3 * np.sin(90 * t)])
    sigmas = rng.uniform(1, 5, n)
    correlation = 0.6 ** np.abs(np.subtract.outer(np.arange(n), np.arange(n))) if correlated else np.eye(n)
    covariance = correlation * np.outer(sigmas, sigmas)
    x0 = np.sin(9 * make_midpoints(70))
    weights = rng.standard_normal((2, 70))
    d = h @ make_bump(70) + extra @ [2, 1e-3] + 0.002 * np.linalg.cholesky(covariance) @ rng.standard_normal(n)
    is_retained = np.arange(n) % 7 != 3
    result = solve(
        h,
        np.column_stack([np.where(is_retained, d, np.nan), sigmas]),
        columns="d=1,sigma=2",
        prior="diff2",
        extra=extra,
        prior_mean=x0,
        functional=weights,
        correlation=correlation if correlated else None,
    )
    whitener = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(is_retained, is_retained)]))
    design = np.hstack([h, extra])
    posterior = Posterior(
        whitener @ design[is_retained],
        whitener @ (d - h @ x0)[is_retained],
        np.pad(make_difference_matrix(70, 2), [(0, 0), (0, 2)]),
        make_eta_grid(result),
    )
    posterior.means += np.pad(x0, (0, 2))
    assert_moments(result.mean, result.sd, posterior.compute_moments(np.eye(72)[:70]))
    assert_moments(result.fitted, result.fitted_sd, posterior.compute_moments(design))
    derived = [result.derived[name] for name in ("extra1", "extra2", "functional1", "functional2")]
    expected = posterior.compute_moments(np.vstack([np.eye(72)[70:], np.pad(weights, [(0, 0), (0, 2)])]))
    assert_moments(np.array([q.mean for q in derived]), np.array([q.sd for q in derived]), expected)
    assert_evidence(result, posterior.log_evidence + np.log(np.diag(whitener)).sum(), 0.01)
    assert result.missing == list(np.flatnonzero(~is_retained) + 1)


def test_each_matches_single_solves(varinv, solve, engine):
    h = make_blur_matrix(120, 80)
    lowest_noise = {"sparse": 1e-5, "krylov": 1e-3}.get(engine, 1e-8)
    noise_levels = [0.1, lowest_noise, 0.01, 0.01, 0.03]
    sets = np.column_stack([simulate_data(h, noise_level, seed) for seed, noise_level in enumerate(noise_levels)])
    sets[5, [2, 4]] = np.nan
    batch = varinv.solve(h, sets, each=True, engine=engine, noise="gaussian", prior="diff1")
    assert [result.set for result in batch] == ["c1", "c2", "c3", "c4", "c5"]
    for result, d in zip(batch, sets.T, strict=True):
        assert_same(result, solve(h, d, prior="diff1"), 0.005)


def test_thread_count_and_row_order_invariance(solve, engine):
    h = make_blur_matrix(300, 100, 0.03) if engine in LARGE_ENGINES else make_blur_matrix(1500, 400, 0.03)
    d = simulate_data(h)
    order = np.random.default_rng(5).permutation(len(h))
    single = solve(h, d, prior="diff2", threads=1)
    assert_same(solve(h, d, prior="diff2", threads=3), single, 0.005 if engine == "krylov" else 1e-6)
    assert_same(solve(h[order], d[order], prior="diff2"), single, get_tolerance(single, 0.005))


def test_tv_prior_with_one_unknown(varinv, engine):
    h = np.ones((9, 1))
    d = np.arange(9.0)
    if engine == "krylov":
        assert "penalises nothing" in varinv.get_input_error(h, d, prior="tv", engine=engine)
    else:
        assert varinv.solve(h, d, prior="tv", engine=engine).mean == pytest.approx([4])
