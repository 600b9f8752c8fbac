"""The dense engines on every back end that is present, and the option --device.

`mock` runs the CUDA module on tests/gpu/mock_cuda.c, and `gpu` on a real device.
"""

import ctypes
import json
import os

import numpy as np
import pytest
from problems import BUILD, make_blur_matrix, make_bump, make_difference_matrix
from reference import assert_exact, assert_moments, assert_same

MOCK_LIBRARY = BUILD / "tests" / "gpu" / "libcuda.so.1"
PRIOR_ORDERS = {"identity": 0, "diff2": 2}
GAUSSIAN_IDENTITY = {"noise": "gaussian", "prior": "identity"}


def has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


needs_mock = pytest.mark.skipif(not MOCK_LIBRARY.exists(), reason="needs a build with the CUDA toolkit")
needs_gpu = pytest.mark.skipif(not has_driver(), reason="needs an NVIDIA driver")
CUDA_BACKENDS = [pytest.param("mock", marks=needs_mock), pytest.param("gpu", marks=needs_gpu)]


def use_mock(**settings):
    """The keyword arguments of subprocess.run that preload the mock."""
    variables = {f"MOCK_CUDA_{name.upper()}": str(value) for name, value in settings.items()}
    preload = {"LD_PRELOAD": str(MOCK_LIBRARY), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    return {"env": os.environ | variables | preload}


@pytest.fixture(params=["cpu", *CUDA_BACKENDS])
def solve(request, varinv):
    device = "cpu" if request.param == "cpu" else "cuda"

    def run(h, d, engine, **options):
        process = use_mock() if request.param == "mock" else None
        result = varinv.solve(h, d, engine=engine, device=device, process=process, **(GAUSSIAN_IDENTITY | options))
        assert (result.engine, result.device) == (engine, device)
        return result

    return run


def create_data(h, noise_sd=0.01):
    return h @ make_bump(h.shape[1]) + noise_sd * np.random.default_rng(0).standard_normal(len(h))


def create_full_rank_problem(rows=90, cols=40):
    h = np.random.default_rng(1).standard_normal((rows, cols))
    return h, create_data(h, 0.3)


@pytest.mark.parametrize("shape", [(130, 90), (75, 100)])
@pytest.mark.parametrize(
    ("engine", "prior", "noise_sd"),
    [
        *((engine, prior, 1e-3) for engine in ("dense", "lowrank") for prior in PRIOR_ORDERS),
        ("dense", "identity", 1e-9),
        ("cholesky", "identity", 1e-3),
    ],
)
def test_moments_match_an_svd(solve, shape, engine, prior, noise_sd):
    h = make_blur_matrix(*shape, width=0.06)
    d = create_data(h, noise_sd)
    result = solve(h, d, engine, prior=prior)
    posterior = assert_exact(result, h, d, make_difference_matrix(shape[1], PRIOR_ORDERS[prior]))
    assert_moments(result.fitted, result.fitted_sd, posterior.compute_moments(h))
    assert result.log_evidence == pytest.approx(posterior.log_evidence, abs=0.02)


@pytest.mark.parametrize("engine", ["dense", "lowrank", "cholesky"])
def test_sigmas_and_missing_rows_in_a_column_major_matrix(solve, engine):
    h, d = create_full_rank_problem()
    sigmas = np.linspace(0.5, 2, len(d))
    is_kept = np.arange(len(d)) % 7 > 0
    table = np.column_stack([np.where(is_kept, d, np.nan), sigmas])
    result = solve(np.asfortranarray(h), table, engine, columns="d=1,sigma=2")
    assert_exact(result, (h / sigmas[:, None])[is_kept], (d / sigmas)[is_kept], np.eye(h.shape[1]))


@pytest.mark.parametrize("engine", ["dense", "cholesky"])
def test_more_rows_than_one_panel(solve, engine):
    h, d = create_full_rank_problem(4200, 12)
    result = solve(h, d, engine)
    posterior = assert_exact(result, h, d, np.eye(12))
    assert_moments(result.fitted, result.fitted_sd, posterior.compute_moments(h))


@pytest.mark.parametrize(("engine", "reference_engine"), [("dense", "dense"), ("cholesky", "sparse")])
def test_outliers_and_bounds_match_the_cpu(varinv, solve, engine, reference_engine):
    h, d = create_full_rank_problem()
    d[[5, 50]] += 20
    expected = varinv.solve(h, d, engine=reference_engine, device="cpu", prior="identity", noise="t", lower=-0.05)
    result = solve(h, d, engine, noise="t", lower=-0.05)
    assert_same(result, expected, 0.02)
    assert result.outliers == expected.outliers != []


@pytest.mark.parametrize("options", [{"eta": 0.3}, {"sigma": 0.2}, {"method": "vb"}, {"prior_mean": 0.5}])
def test_cholesky_matches_dense(varinv, options):
    h, d = create_full_rank_problem()
    expected, actual = (
        varinv.solve(h, d, engine=name, **GAUSSIAN_IDENTITY, **options) for name in ("dense", "cholesky")
    )
    assert_same(actual, expected, 2e-3)


@pytest.mark.parametrize("options", [{"prior": "diff1"}, {"penalty": "diff1"}])
def test_cholesky_refuses_other_priors(varinv, options):
    assert "only --prior identity" in varinv.get_input_error(*create_full_rank_problem(), engine="cholesky", **options)


@pytest.mark.skipif(has_driver(), reason="needs a machine without an NVIDIA driver")
def test_cuda_names_the_missing_driver(varinv):
    run = varinv.run("demo", "cauchy", device="cuda")
    assert (run.returncode, run.stdout) == (1, "")
    assert "--device cuda: the NVIDIA driver cannot be loaded: libcuda.so.1" in run.stderr


def test_auto_loads_nothing_for_a_small_problem(varinv):
    run = varinv.run("demo", "cauchy", json=True, process={"env": os.environ | {"LD_DEBUG": "files"}})
    assert json.loads(run.stdout)["device"] == "cpu"
    assert "libvarinv.so" in run.stderr
    assert "libcuda" not in run.stderr and "libvarinv-cuda" not in run.stderr


@pytest.mark.parametrize("backend", CUDA_BACKENDS)
@pytest.mark.parametrize(("demo", "feature"), [("deblur", "krylov engines"), ("growth", "nonlinear models")])
def test_cuda_warns_of_work_that_stays_on_the_cpu(varinv, backend, demo, feature):
    options = {"size": 32 if demo == "deblur" else None, "noise": "gaussian", "method": "vb", "device": "cuda"}
    result = varinv.run_json("demo", demo, process=use_mock() if backend == "mock" else None, **options)
    assert result.device == "cpu"
    assert result.has_warning(f"{feature} run on the CPU")


@needs_mock
def test_cuda_refuses_a_problem_that_does_not_fit(varinv):
    message = varinv.get_input_error(*create_full_rank_problem(), device="cuda", process=use_mock(bytes=40000))
    assert "an H of 90 by 40, needs 6.72e-05 GB of GPU memory, and 4e-05 GB is free" in message


@needs_mock
def test_a_low_rank_matrix_needs_no_memory_for_a_dense_reduction(varinv):
    h = make_blur_matrix(400, 300, width=0.2)
    options = {"device": "cuda", "noise": "gaussian", "process": use_mock(bytes=1.5 * h.nbytes)}
    result = varinv.solve(h, create_data(h), **options)
    assert (result.engine, result.device) == ("lowrank", "cuda")
    assert "GB of GPU memory" in varinv.get_input_error(*create_full_rank_problem(400, 300), **options)


@needs_mock
@pytest.mark.parametrize("engine", ["dense", "lowrank", "cholesky"])
def test_cuda_errors_are_reported_and_leak_nothing(varinv, tmp_path, engine):
    h, d = create_full_rank_problem()
    log = tmp_path / "mock.json"

    def run(**settings):
        options = {"matrix": h, "engine": engine, "noise": "gaussian", "device": "cuda", "out": "result"}
        outcome = varinv.run("solve", varinv.write_data(d), process=use_mock(log=log, **settings), **options)
        assert json.loads(log.read_text())["allocated"] == 0
        return outcome

    assert run().returncode == 0
    call_count = json.loads(log.read_text())["calls"]
    for call_number in np.unique(np.linspace(1, call_count, 6, dtype=int)):
        failed = run(fail=call_number)
        assert failed.returncode == 1
        assert "the CUDA call cu" in failed.stderr
