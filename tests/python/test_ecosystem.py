"""scikit-learn, ArviZ, Matplotlib, the examples and installation."""

import os
import re
import subprocess
import sys
from pathlib import Path

import arviz
import numpy as np
import pytest
import varinv
from problems import BUILD, ROOT, make_blur_problem
from sklearn.linear_model import BayesianRidge
from sklearn.utils.estimator_checks import check_estimator


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"noise": "gaussian", "fit_intercept": False}])
def test_the_regressor_passes_scikit_learns_checks(options):
    outcomes = check_estimator(varinv.Regressor(**options))
    assert sum(outcome["status"] == "passed" for outcome in outcomes) > 40


def test_the_regressor_matches_bayesian_ridge_and_resists_outliers():
    rng = np.random.default_rng(0)
    x, truth = rng.normal(2, 1, (400, 6)), rng.normal(size=6)
    y = 5 + x @ truth + rng.normal(0, 0.3, 400)
    reference = BayesianRidge().fit(x, y)
    mean, sd = varinv.Regressor().fit(x, y).predict(x, return_std=True)
    assert mean == pytest.approx(reference.predict(x), abs=0.003)
    assert sd == pytest.approx(np.sqrt(1 / reference.alpha_), rel=0.04)
    y[:20] += 50
    robust = varinv.Regressor().fit(x, y)
    assert robust.coef_ == pytest.approx(truth, abs=0.06)
    assert set(range(20)) <= set(robust.outliers_)


def test_regressor_predicts_poisson_mean_and_sd():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (2000, 3))
    expected = x @ [300, 100, 200] + 50
    y = 2 * rng.poisson(expected / 2) + rng.normal(0, 8, 2000)
    options = {"gain": 2, "background": 50, "read_noise": 8}
    regressor = varinv.Regressor(noise="poisson", fit_intercept=False, options=options).fit(x, y)
    mean, sd = regressor.predict(x, return_std=True)
    assert mean == pytest.approx(expected, rel=0.02)
    assert sd == pytest.approx(np.sqrt(2 * expected + 8**2), rel=0.02)


@pytest.mark.parametrize("options", [{}, {"method": "mcmc", "extra": "1", "noise": "t"}])
def test_arviz_summarises_a_result(options):
    r = varinv.solve(*make_blur_problem(), prior="diff1", ends="zero", **options)
    table = arviz.summary(r.to_arviz(), round_to=8)
    x = table.loc[[f"x[{j}]" for j in range(40)]]
    assert np.abs((x["mean"] - r.mean) / r.sd).max() < 0.1 and table["r_hat"].max() < 1.02
    if options:
        assert table.loc["sigma", "mean"] == pytest.approx(r.hyper["sigma"].mean, rel=1e-5)


def test_arviz_names_a_models_parameters():
    r = varinv.demo("growth")
    assert list(arviz.summary(r.to_arviz(), round_to=8).loc[r.names, "mean"]) == pytest.approx(r.mean, rel=0.02)


def test_plots_hold_the_result():
    h, d = make_blur_problem(36)
    r = varinv.solve(h, d, grid="log:0.01:100:36", x_label="$ size")
    left, right = r.plot().axes
    assert (left.get_xscale(), left.get_xlabel(), list(left.lines[0].get_ydata())) == ("log", "$ size", list(r.mean))
    assert list(right.lines[0].get_ydata()) == list(d)
    left.figure.savefig("plot.png")
    image = varinv.solve(h, d, shape=(4, 9))
    assert np.array_equal(image.plot().axes[0].images[0].get_array(), image.mean.reshape(4, 9))


def run_program(*command, **settings):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **settings).stdout


def test_the_examples_find_their_truth():
    output = run_program(sys.executable, ROOT / "examples" / "relaxation.py")
    assert "[ 40 150 151 300]" in output and "T₂ (s)" in Path("relaxation.html").read_text()
    for (low, high), truth in zip(re.findall(r"(\S+) to (\S+) s", output), (0.01, 0.3), strict=True):
        assert float(low) < truth < float(high)
    estimates = re.findall(r"= (\S+) ± ([\d.]+)", run_program(sys.executable, ROOT / "examples" / "growth.py"))
    for (mean, sd), truth in zip(estimates, (40, 0.3) * 2, strict=True):
        assert abs(float(mean) - truth) < 3 * float(sd)


MAIN_JOB = """
import numpy as np, varinv
np.savez("all.npz", H=np.vander(np.arange(9.0), 2), d=2 * np.arange(9.0) + 1 + 0.01 * np.cos(np.arange(9) * 2))
r = varinv.solve(varinv.read("all.npz:H"), varinv.read("all.npz:d"))
r.report("page.html")
print(*r.mean)
print(open("/proc/self/maps").read())
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_environment_runs_the_main_job(source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no checkout")
    run_program(sys.executable, "-m", "venv", "clean")
    package = f"git+file://{ROOT}" if source == "git" else next(BUILD.glob("dist/*.whl"))
    # With the same relative paths as `make wheel`, the clone's build can use the compiler cache.
    build_environment = os.environ | {"TMPDIR": os.getcwd(), "CCACHE_BASEDIR": os.getcwd()}
    run_program(
        "clean/bin/pip", "install", "-q", "--config-settings", "build-dir=build-wheel", package, env=build_environment
    )
    minimal_environment = {"env": {"PATH": os.defpath}}
    mean, maps = run_program("clean/bin/python", "-c", MAIN_JOB, **minimal_environment).split("\n", 1)
    assert list(map(float, mean.split())) == pytest.approx([2, 1], abs=0.02)
    assert "The report is out/report.html" in run_program(
        "clean/bin/varinv", "solve", "all.npz:d", "--matrix=all.npz:H", "--out=out", **minimal_environment
    )
    assert re.search(r"varinv\.libs/libopenblas", maps)
    # The CUDA module links the user's own toolkit, and only --device cuda loads it.
    assert "libvarinv-cuda" not in maps
    files = [path for path in Path("clean").glob("lib/*/site-packages/varinv/lib/*") if "cuda" not in path.name]
    linked = run_program("ldd", *files, **minimal_environment)
    system_libraries = {name for name, path in re.findall(r"(\S+?)\.so\S* => (\S+)", linked) if "/clean/" not in path}
    allowed = {
        "libc",
        "libm",
        "libmvec",
        "libdl",
        "libpthread",
        "libresolv",
        "libgcc_s",
        "libstdc++",
        "libz",
        "libexpat",
    }
    assert system_libraries <= allowed  # The manylinux policy expects these on every system.
