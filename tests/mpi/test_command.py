"""varinv-mpi on several ranks, against the serial engines."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import io, ndimage, sparse

BUILD = Path(os.environ.get("VARINV_BUILD", Path(__file__).resolve().parents[2] / "build"))
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_pml": "ob1",
}
GRID_SIZE = 36
BLUR_1D = sparse.diags([0.25, 0.5, 0.25], [-1, 0, 1], (GRID_SIZE, GRID_SIZE))
DIFFERENCES_1D = sparse.diags([-1.0, 1.0], [0, 1], (GRID_SIZE - 1, GRID_SIZE))
H = sparse.vstack([sparse.kron(BLUR_1D @ BLUR_1D, BLUR_1D @ BLUR_1D)] * 2).tocsr()
L = sparse.vstack(
    [sparse.kron(DIFFERENCES_1D, sparse.eye(GRID_SIZE)), sparse.kron(sparse.eye(GRID_SIZE), DIFFERENCES_1D)]
).tocsr()
RNG = np.random.default_rng(0)
EXACT = H @ ndimage.gaussian_filter(RNG.standard_normal((GRID_SIZE, GRID_SIZE)), 2).ravel()
DATA = {
    "gaussian": EXACT + 0.03 * RNG.standard_normal(len(EXACT)),
    "t": EXACT + 0.03 * RNG.standard_t(2, len(EXACT)),
}


def encode_petsc(array):
    """Return the array in PETSc's binary format."""
    if sparse.issparse(array):
        array = array.tocsr().sorted_indices()
        header = [1211216, *array.shape, array.nnz, *np.diff(array.indptr), *array.indices]
        values = array.data
    else:
        header = [1211216, *array.shape, -1] if array.ndim == 2 else [1211214, len(array)]
        values = array
    return np.array(header, ">i4").tobytes() + values.astype(">f8").tobytes()


def run_mpi(rank_count, program, *arguments):
    command = ["mpirun", "-q", "-n", str(rank_count), BUILD / program, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | MPI_ENVIRONMENT, timeout=300, check=False
    )


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_solve(rank_count, *arguments, **files):
    for name, array in ({"H": H, "L": L, "d": DATA["gaussian"]} | files).items():
        Path(f"{name}.dat").write_bytes(array if isinstance(array, bytes) else encode_petsc(array))
    return run_mpi(rank_count, "varinv-mpi", "solve", "d.dat", "--matrix", "H.dat", *arguments)


def solve_parallel(rank_count, *arguments, **files):
    process = run_solve(rank_count, "--out", "out", "--json", *arguments, **files)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == json.loads(Path("out/summary.json").read_text())
    vectors = {path.stem: np.frombuffer(path.read_bytes()[8:], ">f8") for path in Path("out").glob("*.dat")}
    return json.loads(process.stdout) | vectors


def solve_serial(d, *arguments, h=H, engine="krylov"):
    io.mmwrite("H.mtx", h, precision=17)
    io.mmwrite("L.mtx", L)
    np.save("d.npy", d)
    command = [BUILD / "varinv", "solve", "d.npy", "--matrix", "H.mtx", "--engine", engine, "--json", *arguments]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def assert_same(actual, expected, tolerance=0.02):
    assert actual["noise"] == expected["noise"]
    for name in ("mean", "sd", "lower"):
        assert np.max(np.abs(actual[name] - expected[name]) / expected["sd"]) < tolerance * (
            3 if name == "lower" else 1
        ), name
    assert actual["hyper"]["eta"]["mean"] == pytest.approx(expected["hyper"]["eta"]["mean"], rel=tolerance)


@pytest.mark.parametrize("rank_count", [1, 2, 4])
@pytest.mark.parametrize("noise", DATA)
def test_parallel_solve_matches_serial(rank_count, noise):
    """With 20 probe vectors the sds have a large Monte Carlo error, so they agree only if the probes are identical."""
    actual = solve_parallel(rank_count, "--prior", "L.dat", "--draws", "20", d=DATA[noise])
    expected = solve_serial(DATA[noise], "--prior", "L.mtx", "--draws", "20")
    assert_same(actual, expected)
    assert actual["noise"] == noise
    assert len(set(np.flatnonzero(actual["outliers"]) + 1) ^ set(expected["outliers"])) <= 1


def test_missing_rows_on_one_rank_with_sigmas_and_bounds():
    d = DATA["gaussian"] + H @ np.full(GRID_SIZE**2, 0.2)
    sigmas = np.linspace(0.02, 0.04, len(EXACT))
    d[2000:2003] = np.nan
    arguments = ["--nonneg", "--draws", "20"]
    actual = solve_parallel(2, "--sigma", "s.dat", *arguments, d=d, s=sigmas)
    assert_same(actual, solve_serial(np.column_stack([d, sigmas]), "--columns", "d=1,sigma=2", *arguments))
    assert "3 missing data were left out: rows 2001, 2002, 2003" in actual["warnings"]
    assert_same(solve_parallel(2, *arguments[1:], d=d), solve_serial(d, *arguments[1:]))


def test_more_ranks_than_rows():
    h = np.array([[2.0, 1], [1, 3], [0, 1]])
    d = np.array([3.0, 5, 1.2])
    actual = solve_parallel(4, "--sigma", "0.5", "--lambda", "2", "--noise", "gaussian", H=h, d=d)
    covariance = np.linalg.inv(4 * h.T @ h + 2 * np.eye(2))
    assert actual["mean"] == pytest.approx(4 * covariance @ h.T @ d, rel=1e-4)
    assert actual["sd"] == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-4)


@pytest.mark.parametrize(
    "options", ["", "-varinv_pc_type gamg", "-varinv_pc_type bjacobi -varinv_sub_pc_type cholesky -varinv_pc_exact"]
)
def test_preconditioners_and_built_in_differences(options):
    actual = solve_parallel(2, "--shape", f"{GRID_SIZE}x{GRID_SIZE}", "--", *options.split())
    expected = solve_serial(
        DATA["gaussian"], "--shape", f"{GRID_SIZE}x{GRID_SIZE}", "--prior", "diff1", engine="sparse"
    )
    assert_same(actual, expected, 0.12)


def replace_entry(values, index, value):
    values = values.copy()
    (values.data if sparse.issparse(values) else values)[index] = value
    return values


@pytest.mark.parametrize(
    ("arguments", "files", "message"),
    [
        ("", {"d": replace_entry(EXACT, -1, np.inf)}, "on rank 2: row 2592 of the data is infinite"),
        ("", {"H": replace_entry(H, -1, np.nan)}, "not finite"),
        ("--sigma s.dat", {"s": replace_entry(1 + 0 * EXACT, 1000, -1)}, "on rank 1: the sigma of row 1001"),
        ("", {"d": EXACT[:-1]}, "d has 2591 values"),
        ("", {"H": encode_petsc(H)[:-9]}, "H.dat: it is shorter"),
        ("", {"H": encode_petsc(H)[:20000] + b"\x7f" + encode_petsc(H)[20001:]}, "outside its columns"),
        ("", {"d": encode_petsc(EXACT) + EXACT.tobytes()}, "d.dat: its scalars are complex"),
        ("", {"H": encode_petsc(H) + H.data.tobytes()}, "H.dat: its scalars are complex"),
        ("", {"d": encode_petsc(EXACT)[: 8 + 4 * len(EXACT)]}, "single-precision"),
        ("", {"d": np.array([1211214, 1, 0], ">i8").tobytes()}, "d.dat: it has 64-bit indices"),
        ("", {"H": encode_petsc(H) + encode_petsc(H[:9]), "d": EXACT[:-1]}, "d has 2591 values"),
        ("", {"d": b"1,2,3\n4,5,6\n"}, "d.dat: it is not a vector"),
        ("--prior absent.dat", {}, "absent.dat: No such file"),
        ("--prior diff2", {}, "does not take a built-in prior"),
        ("--shape 5x5", {}, "the shape has 25 points"),
        ("--method mcmc", {}, "does not take sampling"),
        ("-- -varinv_pc_type magic", {}, "magic"),
        ("--draws 10 --out . --sigma mean.dat", {"mean": 1 + 0 * EXACT}, "mean.dat is an input"),
    ],
)
def test_invalid_input_stops_all_ranks_with_one_message(arguments, files, message):
    process = run_solve(3, *arguments.split(), **files)
    assert process.returncode == 2
    assert len(process.stderr.splitlines()) == 1
    assert message in process.stderr
    assert not list(Path().glob(".*.part"))


def test_c_library_tests_pass():
    process = run_mpi(3, "petsc/test_ranks")
    assert (process.returncode, process.stderr) == (0, "")


def test_tomography_example_is_independent_of_rank_count():
    outputs = [
        run_mpi(rank_count, "petsc/tomography_mpi", "-slices", "4", "-angles", "90").stdout for rank_count in (1, 2)
    ]
    printed_values = [[float(word) for word in re.findall(r"0\.\d{4}", output)] for output in outputs]
    assert printed_values[0] == pytest.approx(printed_values[1], rel=0.01)
    assert printed_values[0][0] == pytest.approx(0.32, rel=0.1)
    assert printed_values[0][1] < 0.15
