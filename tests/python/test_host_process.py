"""The library as a guest in a Python process: pickling, global state and resource limits."""

import ctypes
import importlib.metadata
import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import varinv
from problems import make_blur_problem
from scipy import sparse

pytestmark = pytest.mark.filterwarnings("ignore::varinv.ResultWarning")


def pickle_twice(value):
    return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(value))))


def test_a_pickled_result_prints_converts_and_plots():
    result = varinv.solve(*make_blur_problem(), prior="diff2")
    restored = pickle_twice(result)
    assert (list(restored.upper), restored.hyper, repr(restored)) == (list(result.upper), result.hyper, repr(result))
    assert (restored.summary(), restored.to_dict()) == (result.summary(), result.to_dict())
    assert list(restored.plot().axes[0].lines[0].get_ydata()) == list(result.mean)
    with pytest.raises(varinv.InputError, match="pickled"):
        restored.cov()


def test_pickled_data_sets_and_studies():
    h, d = make_blur_problem()
    results = varinv.solve(h, np.column_stack([d, -d]), prior="diff2")
    study = varinv.compare(h, d, noise=["gaussian", "t"], prior="diff2")
    varinv.solve(h, d, method="mcmc", noise="gaussian", draws=50).save("out")
    for output in (results, results[1], study, varinv.diagnose(*Path("out").glob("draws-*.csv"))):
        restored = pickle_twice(output)
        assert (restored.summary(), restored.to_dict()) == (output.summary(), output.to_dict())
    restored = pickle_twice(study)
    assert restored.choice == study.choice
    assert restored.results[study.choice].to_dict() == study.results[study.choice].to_dict()


def test_a_pickle_from_version_0_1_0_opens():
    """It holds a solve of d, one of d and -2d, both with sigma = 0.5 and lambda = 2, and a fit of y ~ a*x."""
    h, d = np.array([[1.0, 0], [1, 1], [1, 2], [1, 3]]), np.array([1, 2.9, 5.2, 6.9])
    covariance = np.linalg.inv(4 * h.T @ h + 2 * np.eye(2))
    mean = 4 * covariance @ h.T @ d
    stored = pickle.loads((Path(__file__).parent / "data" / "results-0.1.0.pickle").read_bytes())
    for restored in (stored, pickle_twice(stored)):
        result = restored["result"]
        assert (result.mean, result.sd) == (pytest.approx(mean), pytest.approx(np.sqrt(np.diag(covariance))))
        assert (result.hyper["sigma"].mean, result.fitted) == (0.5, pytest.approx(h @ mean))
        assert repr(result) == "<Result: 2 unknowns, refined with gaussian noise>"
        assert restored["results"].mean == pytest.approx(np.outer(mean, [1, -2]))
        assert restored["fit"].params["a"].mean == pytest.approx(h[:, 1] @ d / 14)
        with pytest.raises(varinv.InputError, match="pickled"):
            result.summary()


def test_a_sparse_solve_does_not_reseed_rand():
    """CHOLMOD's default would order this matrix with METIS, which also replaces the signal handlers."""
    libc = ctypes.CDLL(None)
    line = sparse.diags_array([0.25, 0.5, 0.25], offsets=[-1, 0, 1], shape=(18, 18))
    matrix = sparse.kron(line, sparse.kron(line, line), format="csr")
    libc.srand(7)
    expected = libc.rand()
    libc.srand(7)
    varinv.solve(matrix, np.cos(np.arange(18**3)), shape=(18, 18, 18), noise="gaussian", eta=1.0, engine="sparse")
    assert libc.rand() == expected


LIMITED_PROGRAM = """
import os, resource, sys
from concurrent.futures import ThreadPoolExecutor
import numpy
used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
resource.setrlimit(resource.RLIMIT_AS, (used + int(sys.argv[1]) * 2**20,) * 2)
try:
    import varinv
    assert os.environ["OMP_NUM_THREADS"] == "16"
    with ThreadPoolExecutor(3) as pool:
        print(*pool.map(lambda seed: varinv.demo("shaw", size=(400, 300), seed=seed).converged, range(3)))
except MemoryError:
    print("MemoryError")
"""


@pytest.mark.parametrize(
    ("free_mebibytes", "outcomes"),
    [(200, ["MemoryError"]), (600, ["MemoryError", "True True True"]), (2000, ["True True True"])],
)
def test_an_address_limit_gives_a_result_or_a_memory_error(free_mebibytes, outcomes):
    output = subprocess.check_output(
        [sys.executable, "-c", LIMITED_PROGRAM, str(free_mebibytes)],
        env=os.environ | {"OMP_NUM_THREADS": "16", "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (30, 30)),  # Ends an endless retry.
        text=True,
    )
    assert output.strip() in outcomes


def test_the_wheel_has_a_licence_for_each_bundled_library():
    files = importlib.metadata.files("varinv")
    libraries = [file.name for file in files if file.parent.name == "varinv.libs"]
    texts = {file.name: file.read_binary() for file in files if file.parent.name == "bundled"}
    packages = dict(line.split()[:2] for line in texts["INDEX.txt"].decode().splitlines()[2:])
    assert len(libraries) > 20
    assert [name for name in libraries if f"{packages[name]}.txt" not in texts] == []
    assert b"GNU GENERAL PUBLIC LICENSE" in texts["GPL-2"]
