"""Linear problems, and the attributes and methods of their results."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import varinv
from problems import (
    CASES,
    compute_relative_error,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    make_difference_matrix,
    make_midpoints,
)

pytestmark = pytest.mark.filterwarnings("ignore::varinv.ResultWarning")


def run_command(*arguments):
    return json.loads(subprocess.check_output([Path(sys.executable).parent / "varinv", *map(str, arguments), "--json"]))


def test_a_fixed_model_has_its_closed_form():
    h, d = make_blur_problem()
    penalty, centre = make_difference_matrix(40, 2), np.linspace(0, 0.1, 40) ** 2
    r = varinv.solve(h, d, prior=penalty, prior_mean=centre, sigma=0.01, lambda_=300, functional=np.ones(40))
    cov = np.linalg.inv(h.T @ h / 1e-4 + 300 * penalty.T @ penalty)
    mean = centre + cov @ h.T @ (d - h @ centre) / 1e-4
    assert r.mean == pytest.approx(mean, abs=1e-7)
    assert r.cov() == pytest.approx(cov, abs=1e-8)
    assert r.upper == pytest.approx(mean + 1.959964 * np.sqrt(np.diag(cov)), abs=1e-6)
    assert r.fitted == pytest.approx(h @ mean, abs=1e-7)
    assert r.resolution() == pytest.approx(cov @ h.T @ h / 1e-4, abs=1e-6)
    assert r.derived["functional1"].sd == pytest.approx(np.sqrt(cov.sum()), rel=1e-5)
    assert r.sample(4000).std(axis=0) == pytest.approx(r.sd, rel=0.06)


@pytest.mark.parametrize("engine", ["dense", "lowrank"])
def test_the_covariance_can_include_extra_columns(engine):
    h, d = make_blur_matrix(200, 150, 0.1), np.sin(np.arange(200) / 30)
    augmented = np.column_stack([h, np.ones(200)])
    cov = np.linalg.inv(augmented.T @ augmented / 1e-2 + np.diag([2.0] * 150 + [0]))
    assert varinv.solve(h, d, extra="1", sigma=0.1, lambda_=2, engine=engine).cov(extras=True) == pytest.approx(
        cov, abs=2e-4
    )


@pytest.mark.parametrize("options", [{"noise": "skew-t"}, {"correlation": "ar1"}, {"noise_group": [1, 2] * 30}])
def test_the_priors_null_space_is_fully_resolved(options):
    """The tolerance covers the truncation of H in a reweighted fit."""
    line = 1 + make_midpoints(40)
    assert varinv.solve(*make_blur_problem(), prior="diff2", **options).resolution() @ line == pytest.approx(
        line, abs=0.01
    )


def test_the_package_agrees_with_the_installed_command():
    files = CASES / "t-blur" / "H.csv", CASES / "t-blur" / "d.csv"
    r, expected = (
        varinv.solve(*map(varinv.read, files), prior="diff2"),
        run_command("solve", files[1], "--matrix", files[0], "--prior=diff2"),
    )
    for name in ("mean", "sd", "lower", "upper", "fitted", "fitted_sd"):
        assert getattr(r, name) == pytest.approx(expected[name], rel=1e-6, abs=1e-9)
    assert list(r.outliers + 1) == expected["outliers"] != []
    assert r.hyper["nu"]._asdict() == pytest.approx(expected["hyper"]["nu"])
    assert varinv.solve(*files, prior="diff2").to_dict() == expected


def test_any_layout_gives_one_answer():
    h, d = make_blur_problem()
    wide, frame = np.repeat(h, 2, axis=1), pd.DataFrame(h)
    expected = varinv.solve(h, d).mean
    for matrix in (
        np.asfortranarray(h),
        wide[:, ::2],
        h[::-1].copy()[::-1],
        h.tolist(),
        frame,
        h.astype(">f8"),
        scipy.sparse.csr_array(h),
    ):
        assert varinv.solve(matrix, d).mean == pytest.approx(expected, abs=1e-6)
    for data in (d[:, None], d[None], list(d), pd.Series(d), {"signal": d}, np.repeat(d, 2)[::2]):
        assert varinv.solve(h, data).mean == pytest.approx(expected, abs=1e-9)
    assert list(
        varinv.solve(np.eye(3, dtype=int), [1, 2, 3], prior_mean=(10, 20, 30), sigma=1, lambda_=1).mean
    ) == pytest.approx([5.5, 11, 16.5])


@pytest.mark.parametrize("order", "CF")
def test_h_is_not_copied(order):
    def read_kilobytes(field):
        return next(
            int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line
        )

    h = np.asarray(make_blur_matrix(6000, 2000, 0.2), order=order)
    d = h @ make_bump(2000) + np.random.default_rng(0).normal(0, 0.01, 6000)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_kilobytes("VmRSS")
    varinv.solve(h, d)
    assert 1024 * (read_kilobytes("VmHWM") - before) < h.nbytes / 2


def test_a_result_outlives_its_inputs_and_notices_a_changed_h():
    h, d = make_blur_problem()
    expected, kept, shared = varinv.solve(h, d).fitted, varinv.solve(h.copy(), d), varinv.solve(h, d)
    d *= 2
    h *= 2
    gc.collect()
    assert list(kept.fitted) == list(expected)
    with pytest.raises(varinv.InputError, match="H was changed"):
        shared.cov()


def test_columns_of_d_are_data_sets():
    h, d = make_blur_problem()
    sets, sigma = np.column_stack([d, -2 * d, d[::-1]]), np.linspace(1, 2, 60)
    results = varinv.solve(h, sets, sigma=sigma, prior="diff2")
    assert results.mean.shape == (40, 3)
    for r, column in zip(results, sets.T, strict=True):
        assert r.sd == pytest.approx(varinv.solve(h / sigma[:, None], column / sigma, prior="diff2").sd, rel=1e-4)
    results[1].save("second")
    assert list(np.load("second/mean.npy")) == list(results[1].mean)


def test_complex_data_stay_complex():
    r = varinv.solve([[1], [1j]], [1 + 2j, 3 + 4j], method="lsq")
    assert (r.mean, r.fitted) == (pytest.approx([2.5]), pytest.approx([2.5, 2.5j]))
    f = np.geomspace(1e-2, 1e4, 60)
    z = (0.1 + 2 / (1 + (2j * np.pi * f * 0.01) ** 0.8)) * (1 + np.random.default_rng(0).normal(0, 0.002, 60))
    z[20] *= 1.3
    r = varinv.solve(kernel="drt", t=f, d=z)
    assert r.derived["r_pol"].mean == pytest.approx(2, rel=0.02)
    assert 20 in r.outliers and r.outliers.max() < 60


def test_rows_keep_their_numbers():
    t = make_midpoints(60)
    d = make_blur_problem()[1]
    d[45] += 1
    d = np.ma.masked_array(d, np.arange(60) == 30)
    with pytest.warns(varinv.ResultWarning, match="1 missing datum"):
        r = varinv.solve(kernel="blur:0.05", d={"time": t, "y": d}, where="time>0.1", grid=make_midpoints(40))
    assert (list(r.outliers), r.rows[0], r.t[0]) == ([45], 6, t[6])
    assert compute_relative_error(r.mean, make_bump(40)) < 0.06


def test_options_take_python_values():
    h, d = make_blur_problem(36)
    r = varinv.solve(
        h,
        d,
        shape=(6, 6),
        ends=("zero", "free"),
        lambda_prior=(1, 1e-3),
        area=[(1, 6), (7, 9)],
        lower=-1,
        noise_group=["a", "b"] * 30,
    )
    assert (r.shape, list(r.derived)) == ((6, 6), ["area(1:6)", "area(7:9)"])
    assert "sigma(b)" in r.hyper
    t = np.geomspace(0.01, 10, 50)
    noisy = np.exp(-t) + np.random.default_rng(0).normal(0, 0.01, 50)
    assert varinv.solve(kernel="decay", t=t, d=noisy).lower.min() >= 0
    assert varinv.solve(kernel="decay", t=t, d=noisy, nonneg=False).lower.min() < 0


@pytest.mark.parametrize(
    "change, message",
    [
        ({"H": np.ones((40, 60))}, "transposed"),
        ({"H": np.ones(60)}, "two dimensions"),
        ({"H": np.full((60, 4), np.inf)}, "row 1, column 1 of H is infinite"),
        ({"d": []}, "empty"),
        ({"d": [1.0, "a"] * 30}, "not an array of numbers"),
        ({"d": np.ones((2, 60, 2))}, "last or first axis must hold the 60 data"),
        ({"sigma": np.ones(59)}, "sigma has 59 values"),
        ({"sigma": np.zeros(60)}, "row 1"),
        ({"prior_mean": np.ones(40) * 1j}, "complex"),
        ({"max_iter": 0.5}, "max_iter takes a whole number"),
        ({"colour": "red"}, "no option 'colour'"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(varinv.InputError, match=message):
        varinv.solve(**dict(zip("Hd", make_blur_problem(), strict=True)) | change)


def test_studies_rank_and_vary():
    h, d = make_blur_problem()
    d[[10, 25, 45]] += [1, -1, 1]
    study = varinv.compare(h, d, noise=["gaussian", "t"], prior="diff2")
    assert study.choice == study.to_dict()["choice"] and study.results[study.choice].noise == "t"
    study.results[study.choice].report("chosen.html")
    assert "Student-t" in Path("chosen.html").read_text()
    assert len(varinv.sensitivity(h, d, prior="diff2").results) > 2
    sampled = varinv.demo("cauchy", method="mcmc")
    sampled.save("out")
    assert compute_relative_error(sampled.mean, sampled.truth) < 0.1
    assert varinv.diagnose(*Path("out").glob("draws-*.csv")).converged
