"""H in GPU memory. The tests named `gpu` need a device, and PyTorch or CuPy."""

import json
import subprocess
import sys

import numpy as np
import pytest
import varinv
from problems import make_blur_matrix
from reference import assert_moments, assert_same
from test_devices import create_data, needs_gpu, needs_mock, use_mock

# Exports NumPy's capsule with the mock's tag bit in its address, as a matrix in the mock's memory.
GAUSSIAN_IDENTITY = {"noise": "gaussian", "prior": "identity"}
MOCK_PROGRAM = """
import json, sys, numpy, varinv
from varinv._dlpack import get_capsule_tensor

class MockArray:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        capsule = h.__dlpack__()
        get_capsule_tensor(capsule, b"dltensor").contents.data |= 1 << 60
        return capsule

h = numpy.load("h.npy")
result = varinv.solve(MockArray(), numpy.load("d.npy"), **json.loads(sys.argv[1]))
print(json.dumps([result.engine, result.device, result.mean.tolist(), result.sd.tolist()]))
"""


def create_problem(rows=3000, cols=200):
    generator = np.random.default_rng(0)
    h = generator.standard_normal((rows, cols))
    return h, h @ generator.standard_normal(cols) + generator.standard_normal(rows)


@pytest.fixture(params=["torch", "cupy"])
def upload(request):
    module = pytest.importorskip(request.param)
    return module.asarray if request.param == "cupy" else lambda array: module.from_numpy(array).cuda()


@needs_mock
@pytest.mark.parametrize(
    ("order", "options", "memory_bytes", "expected_choice"),
    [
        ("C", GAUSSIAN_IDENTITY, 1e9, ["cholesky", "cuda"]),
        ("F", GAUSSIAN_IDENTITY, 1e9, ["cholesky", "cuda"]),
        ("C", {"noise": "gaussian"}, 1e9, ["dense", "cuda"]),
        ("C", {"prior": "diff1"}, 1e9, ["dense", "cuda"]),
        ("C", {"device": "cpu"}, 1e9, ["dense", "cpu"]),
        ("C", GAUSSIAN_IDENTITY, 3e5, ["dense", "cpu"]),
    ],
)
def test_a_matrix_in_mock_memory(tmp_path, order, options, memory_bytes, expected_choice):
    h, d = create_problem()
    np.save("h.npy", np.asarray(h, order=order))
    np.save("d.npy", d)
    process = use_mock(log=tmp_path / "mock.json", bytes=memory_bytes)
    command = [sys.executable, "-c", MOCK_PROGRAM, json.dumps(options)]
    run = subprocess.run(command, capture_output=True, text=True, check=False, **process)
    assert run.returncode == 0, run.stderr
    *choice, mean, sd = json.loads(run.stdout)
    expected = varinv.solve(h, d, **(options | {"device": "cpu"}))
    assert choice == expected_choice
    assert np.max(np.abs(mean - expected.mean) / expected.sd) < 2e-3
    assert sd == pytest.approx(expected.sd, rel=2e-3)
    assert ("it runs on the CPU" in run.stderr) == (memory_bytes < 1e6)
    is_copied = json.loads((tmp_path / "mock.json").read_text())["transferred"] >= h.nbytes
    assert is_copied == (choice[0] != "cholesky")


@needs_mock
def test_dense_takes_over_where_cholesky_loses_accuracy():
    h = make_blur_matrix(130, 90, width=0.06)
    d = create_data(h, 1e-9)
    np.save("h.npy", h)
    np.save("d.npy", d)
    command = [sys.executable, "-c", MOCK_PROGRAM, '{"noise": "gaussian"}']
    engine, device, mean, sd = json.loads(subprocess.check_output(command, **use_mock()))
    expected = varinv.solve(h, d, noise="gaussian")
    assert (engine, device) == ("dense", "cuda")
    assert_moments(np.array(mean), np.array(sd), (expected.mean, expected.sd))


@needs_mock
def test_an_interrupt_releases_mock_memory(tmp_path):
    program = """
import numpy, varinv
h = numpy.random.default_rng(0).standard_normal((300, 100))
try:
    varinv.solve(h, h.sum(1) + h[::-1, 0], device="cuda", engine="cholesky")
except KeyboardInterrupt:
    print("interrupted")
"""
    process = use_mock(log=tmp_path / "mock.json", signal=5)
    assert subprocess.check_output([sys.executable, "-c", program], text=True, **process) == "interrupted\n"
    assert json.loads((tmp_path / "mock.json").read_text())["allocated"] == 0


@needs_gpu
@pytest.mark.parametrize("layout", ["rows", "columns", "slice"])
def test_gpu_matrix_is_used_in_place(upload, layout):
    h, d = create_problem()
    if layout == "slice":
        device_h = upload(np.pad(h, 3))[3:-3, 3:-3]
    else:
        device_h = upload(h) if layout == "rows" else upload(h.T.copy()).T
    result, expected = varinv.solve(device_h, upload(d)), varinv.solve(h, d, device="cpu")
    assert (result.engine, result.device) == ("cholesky", "cuda")
    assert_same(result, expected, 2e-3)
    device_h *= 2  # Only a result that reads the caller's memory sees this.
    assert result.fitted == pytest.approx(2 * expected.fitted, abs=1e-3)


@needs_gpu
def test_gpu_arrays_that_need_a_copy(upload):
    h, d = create_problem(300, 60)
    sigmas = np.linspace(1, 2, len(d))
    single = h.astype(np.float32)
    assert_same(varinv.solve(upload(single), upload(d), sigma=upload(sigmas)), varinv.solve(single, d, sigma=sigmas))
    assert_same(varinv.solve(upload(h)[:, ::2], d), varinv.solve(h[:, ::2], d))
    assert_same(varinv.solve(upload(h), d, prior="diff2"), varinv.solve(h, d, prior="diff2"))
    h[7, 9] = np.nan
    with pytest.raises(varinv.InputError, match="not finite"):
        varinv.solve(upload(h), d)
