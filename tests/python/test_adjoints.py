"""Large nonlinear models: Jacobian products, and sparse and operator Jacobians."""

import time

import numpy as np
import pytest
import varinv
from problems import make_blur_matrix, make_bump
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

SIZE = 60
BLUR = make_blur_matrix(90, SIZE, 0.04)
TRUTH = make_bump(SIZE)
DATA = BLUR @ np.exp(TRUTH) + np.random.default_rng(0).normal(0, 0.01, 90)
START = np.zeros(SIZE)


def evaluate(x):
    return BLUR @ np.exp(x)


def differentiate(x):
    return BLUR * np.exp(x)


PRODUCTS = {"jvp": lambda x, v: BLUR @ (np.exp(x) * v), "vjp": lambda x, w: np.exp(x) * (w @ BLUR)}
JACOBIANS = {
    "products": PRODUCTS,
    "sparse": {"jacobian": lambda x: sparse.csr_array(differentiate(x))},
    "operator": {"jacobian": lambda x: aslinearoperator(differentiate(x))},
}


@pytest.mark.parametrize("engine", ["krylov", "dense"])
@pytest.mark.parametrize("form", JACOBIANS)
def test_every_form_matches_the_laplace_approximation(form, engine):
    """The reference is a dense Gauss-Newton iteration, at a fixed sigma and eta."""
    penalty = np.diff(np.eye(SIZE), axis=0)
    expected = START
    for _ in range(30):
        jacobian = differentiate(expected)
        precision = jacobian.T @ jacobian + 0.02 * penalty.T @ penalty
        expected = np.linalg.solve(precision, jacobian.T @ (DATA - evaluate(expected) + jacobian @ expected))
    sd = 0.01 * np.sqrt(np.diag(np.linalg.inv(precision)))
    options = {"prior": "diff1", "eta": 0.02, "sigma": 0.01, "noise": "gaussian", "method": "vb", "engine": engine}
    result = varinv.fit(evaluate, DATA, START, **JACOBIANS[form], **options)
    assert (result.engine, result.converged) == (engine, True)
    assert np.abs((result.mean - expected) / sd).max() < 0.2
    assert result.sd == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"prior": "diff2"},
        {"prior": "tv"},
        {"prior": "diff1", "nonneg": True},
        {"prior": "diff1", "log_errors": True},
        {"prior": "diff1", "noise": "t"},
    ],
    ids=str,
)
def test_krylov_engine_takes_every_prior(options):
    data = np.where(np.arange(90) == 40, np.nan, DATA) + (options.get("noise") == "t") * (np.arange(90) == 20)
    result = varinv.fit(evaluate, data, START, engine="krylov", **PRODUCTS, **options)
    assert result.converged
    assert np.mean(np.abs(result.mean - TRUTH) < 2.5 * result.sd) > 0.85
    assert np.linalg.norm(result.mean - TRUTH) < 0.15 * np.linalg.norm(TRUTH)
    assert np.nanmedian(np.abs(result.fitted - data)) < 0.012


@pytest.mark.parametrize(
    ("derivatives", "message"),
    [
        ({"jvp": lambda x, v: 2 * BLUR @ v, "vjp": lambda x, w: 2 * w @ BLUR}, "differs from finite differences"),
        ({**PRODUCTS, "vjp": lambda x, w: 2 * w @ BLUR}, "not the transpose"),
        ({"jvp": PRODUCTS["jvp"]}, "both jvp and vjp"),
        ({"jacobian": lambda x: sparse.eye_array(3)}, "3 by 3"),
    ],
)
def test_wrong_derivatives_are_rejected(derivatives, message):
    with pytest.raises(varinv.InputError, match=message):
        varinv.fit(evaluate, DATA, START, prior="diff1", engine="krylov", **derivatives)


def test_dense_jacobian_is_checked_in_few_runs():
    result = varinv.fit(evaluate, DATA, START, jacobian=differentiate, prior="diff1", method="vb", noise="gaussian")
    assert result.to_dict()["forward_solves"] < SIZE


def test_result_does_not_depend_on_the_duration_of_a_call():
    def fit_decay(delays):
        def decay(t, a, b, c):
            time.sleep(delays.pop()) if delays else None
            return a * np.exp(-b * t) + c

        t = np.linspace(0, 4, 30)
        y = decay(t, 3, 0.8, 1) + np.random.default_rng(0).normal(0, 0.3, 30)
        return varinv.fit(decay, y, {"a": 1, "b": 0.3}, t=t, fix={"c": 1})

    slow, fast = fit_decay([0.005] * 10), fit_decay([])
    assert slow.names == ["a", "b"]
    assert np.array_equal(slow.mean, fast.mean)
    assert np.abs(slow.mean - [3, 0.8]).max() < 0.4


def test_modes_and_correlations_reach_python():
    t = np.linspace(0, 10, 100)
    y = np.exp(-8 * (t - 3) ** 2) + np.exp(-8 * (t - 7) ** 2)
    with pytest.warns(varinv.ResultWarning):
        result = varinv.fit("y ~ a*exp(-8*(t-m)^2)", {"t": t, "y": y}, {"a": 1, "m": 3}, noise="gaussian")
    assert sorted(x[1] for _, x in result.modes) == pytest.approx([3, 7], abs=0.01)
    assert [weight for weight, _ in result.modes] == pytest.approx([0.5, 0.5], abs=0.05)
    assert result.parameter_correlation() == pytest.approx(np.array(result.to_dict()["parameter_correlation"]))
