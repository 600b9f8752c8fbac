"""Nonlinear models, and how Python and the library call each other."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import varinv
from problems import make_blur_matrix, make_blur_problem, make_bump
from scipy.optimize import curve_fit

T = np.linspace(0, 4, 50)
Y = 3 * np.exp(-0.8 * T) + np.random.default_rng(0).normal(0, 0.05, 50)
START = {"a": 1, "b": 0.3}
LONG_RUN_OPTIONS = {"method": "mcmc", "noise": "t", "draws": 1e6, "chains": 2, "max_iter": 1e8}


def decay(time, a, b):
    return a * np.exp(-b * time)


def decay_jacobian(time, a, b):
    return np.column_stack([decay(time, 1, b), -time * decay(time, a, b)])


@pytest.mark.parametrize(
    "model, data, options",
    [
        ("y ~ a*exp(-b*time)", {"time": T, "y": Y}, {}),
        ("y ~ a*exp(-b*time)", pd.DataFrame({"note": "fine", "time": T, "y": Y}), {}),
        ("y ~ a*exp(-b*time)", np.rec.fromarrays([T, Y], names="time,y"), {}),
        ("c2 ~ a*exp(-b*c1)", np.column_stack([T, Y]), {}),
        (decay, Y, {"t": T}),
        (decay, Y, {"t": T, "start": [1, 0.3]}),
        (decay, {"time": T, "y": Y}, {"columns": "d=y", "jacobian": decay_jacobian}),
        (lambda a, b: decay(T, a, b), Y, {}),
        (lambda p: decay(T, p["a"], p["b"]), Y, {}),
        (lambda p: decay(T, *p), Y, {"start": [1, 0.3]}),
    ],
)
def test_every_form_of_model_agrees_with_scipy(model, data, options):
    best, cov = curve_fit(decay, T, Y, [1, 0.3])
    r = varinv.fit(model, data, **{"start": START, "method": "lsq"} | options)
    assert (r.mean, r.sd) == (pytest.approx(best, rel=1e-6), pytest.approx(np.sqrt(np.diag(cov)), rel=1e-4))


def test_a_function_gets_the_posterior_of_its_formula():
    options = {"bounds": {"b": (0, None)}, "param_prior": {"a": "normal(3,1)"}, "derive": {"half": "log(2)/b"}}
    from_function, from_formula = (
        varinv.fit(decay, Y, START, t=T, **options),
        varinv.fit("y ~ a*exp(-b*t)", {"t": T, "y": Y}, START, predict={"t": (0, 1, 3)}, **options),
    )
    assert np.abs((from_function.mean - from_formula.mean) / from_formula.sd).max() < 0.15
    assert from_function.derived["half"].sd == pytest.approx(from_formula.derived["half"].sd, rel=0.1)
    assert from_formula.prediction["mean"][0] == pytest.approx(from_formula.params["a"].mean, rel=1e-3)


def test_groups_come_from_a_column_of_text():
    frame = pd.DataFrame({"t": [*T, *T], "y": [*Y, *(2 * Y)], "sex": ["F"] * 50 + ["M"] * 50})
    results = varinv.fit("y ~ a*exp(-b*t)", frame, START, by="sex", method="lsq")
    assert results["M"].mean == pytest.approx(results["F"].mean * [2, 1])


@pytest.mark.parametrize("call_limit", [0, 3, 40])
def test_an_exception_in_the_model_propagates(call_limit):
    calls = []

    def failing(a, b):
        calls.append(a)
        if len(calls) > call_limit:
            raise ZeroDivisionError("in the model")
        return decay(T, a, b)

    with pytest.raises(ZeroDivisionError, match="in the model") as caught:
        varinv.fit(failing, Y, START)
    assert (len(calls), caught.traceback[-1].name) == (call_limit + 1, "failing")
    assert varinv.fit(decay, Y, START, t=T).converged


def test_a_wrong_model_is_refused():
    with pytest.raises(varinv.InputError, match=r"shape \(49,\)"):
        varinv.fit(lambda a, b: Y[1:], Y, START)
    with pytest.raises(varinv.InputError, match="Jacobian"):
        varinv.fit(decay, Y, START, t=T, jacobian=lambda time, a, b: -decay_jacobian(time, a, b))
    with pytest.raises(varinv.InputError, match="takes time"):
        varinv.fit(decay, Y, START)


def test_ctrl_c_stops_a_solve_while_other_threads_run():
    """The timer's thread needs the GIL to send the signal."""
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        varinv.solve(*make_blur_problem(), **LONG_RUN_OPTIONS)


def test_progress_is_drawn_or_passed_to_a_callback(capsys):
    def stop(stage, done):
        raise LookupError(stage, done)

    with pytest.raises(LookupError, match="sampling"):
        varinv.solve(*make_blur_problem(), prior="identity", progress=stop, **LONG_RUN_OPTIONS)
    assert capsys.readouterr().err == ""
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        varinv.solve(*make_blur_problem(), progress=True, **LONG_RUN_OPTIONS)
    drawn = capsys.readouterr().err
    assert "% sampling" in drawn and drawn.endswith(" \r")


def solve_large_problem(seed):
    h = make_blur_matrix(1500, 800, 0.01)
    return varinv.solve(h, h @ make_bump(800) + np.random.default_rng(seed).normal(0, 0.01, 1500), noise="gaussian")


def test_threads_and_forked_children_give_the_serial_answers():
    serial = [solve_large_problem(seed).mean for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert np.allclose([r.mean for r in threads.map(solve_large_problem, range(4))], serial)
    with multiprocessing.get_context("fork").Pool(2) as children:
        assert np.allclose([r.mean for r in children.map_async(solve_large_problem, range(4)).get(120)], serial)
