"""Binary files and Matrix Market, intact and damaged. The tests in tests/python check every value."""

import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from PIL import Image
from problems import get_measurement_path, make_blur_problem

H = np.round(make_blur_problem()[0] * 1200).astype("u1")
WRITERS = {
    "H.npz": lambda file: np.savez_compressed(file, H),
    "sparse.npz": lambda file: scipy.sparse.save_npz(file, scipy.sparse.csc_matrix(H)),
    "H.mtx": lambda file: scipy.io.mmwrite(file, scipy.sparse.coo_matrix(H * 1.0)),
    "H.mat": lambda file: scipy.io.savemat(file, {"H": H * 1.0}),
    "compressed.mat": lambda file: scipy.io.savemat(file, {"H": H * 1.0}, do_compression=True),
    "sparse.mat": lambda file: scipy.io.savemat(file, {"H": scipy.sparse.csc_matrix(H * 1.0)}),
    "version4.mat": lambda file: scipy.io.savemat(file, {"H": H * 1.0}, format="4"),
    "H.png": lambda file: Image.fromarray(H).save(file, "png"),
    "H.tif": lambda file: Image.fromarray(H).save(file, "tiff"),
}
BANNER = "%%MatrixMarket matrix coordinate real general\n"


def encode_file(name):
    file = io.BytesIO()
    WRITERS[name](file)
    return file.getvalue()


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_arrays_answer_and_a_truncated_one_is_rejected(varinv, name):
    d, content = make_blur_problem()[1], encode_file(name)
    assert varinv.solve(varinv.write_file(name, content), d).mean == pytest.approx(varinv.solve(H, d).mean, abs=1e-10)
    for length in (10, 140, len(content) // 2, len(content) - 40):
        message = varinv.get_input_error(varinv.write_file(name, content[:length]), d)
        assert message.startswith(f"varinv: --matrix: {name}") and message.count("\n") == 1


@pytest.mark.parametrize("name", WRITERS)
def test_a_corrupted_header_gives_a_result_or_one_error(varinv, name):
    content = np.frombuffer(encode_file(name), "u1")
    generator = np.random.default_rng(0)
    for _ in range(12):
        corrupted = content.copy()
        corrupted[generator.integers(4, 220, 2)] = generator.choice([0, 1, 14, 127, 255], 2)
        process = varinv.run(
            "solve",
            varinv.write_data(make_blur_problem()[1]),
            matrix=varinv.write_file(name, corrupted.tobytes()),
            eta=1,
            noise="gaussian",
        )
        assert (process.returncode, process.stderr.count("\n")) in ((0, 0), (2, 1)), process.stderr


@pytest.mark.parametrize("index_type", [">i4", ">i8"])
def test_a_petsc_file_is_rejected_by_name(varinv, index_type):
    vector = np.array([1211214, 2], index_type).tobytes() + np.ones(2, ">f8").tobytes()
    assert "PETSc's binary format" in varinv.get_input_error(np.eye(2), varinv.write_file("d.dat", vector))


def test_a_long_list_of_arrays_is_abbreviated(varinv):
    np.savez(varinv.directory / "all.npz", *np.eye(2000, 2))
    assert varinv.get_input_error(np.eye(2), "all.npz").endswith("arr_11 and 1988 more\n")


def test_an_array_is_chosen_by_name(varinv):
    arrays = dict(zip(("G", "dn"), make_blur_problem(), strict=True))
    scipy.io.savemat(varinv.directory / "all.mat", arrays | {"info": {"a": 1}})
    np.savez(varinv.directory / "all.npz", **arrays)
    for name in ("all.mat", "all.npz"):
        assert varinv.solve(f"{name}:G", f"{name}:dn").mean == pytest.approx(
            varinv.solve(*make_blur_problem()).mean, abs=1e-8
        )
        assert f"as in {name}:G; the arrays are: G, dn" in varinv.get_input_error(f"{name}:G", name)
        assert "no array 'd'" in varinv.get_input_error(f"{name}:G", f"{name}:d")
    assert "info is a struct" in varinv.get_input_error("all.mat:G", "all.mat:info")


@pytest.mark.parametrize(
    "text, message",
    [
        (BANNER + "2 2 2\n1 1 1\n3 1 1\n", "line 4: row 3, column 1 lies outside"),
        (BANNER + "2 2 1\n0 1 1\n", "line 3: row 0"),
        (BANNER + "2 2 1\n1 1 1\n2 2 1\n", "more than the 1 entries"),
        (BANNER + "2 2 3\n1 1 1\n", "ends after 1 of its 3"),
        (BANNER + "2 2 1\n1 1 1,5\n", "'1,5' is not a plain number"),
        (BANNER + "2 2 1\n1 1\n", "it has 2 numbers"),
        (BANNER + "2 2 1e14\n", "too short"),
        (BANNER + "-2 2 0\n", "cannot be -2 by 2"),
        ("%%MatrixMarket tensor\n", "the banner"),
    ],
)
def test_a_bad_matrix_market_file_names_its_error(varinv, text, message):
    assert message in varinv.get_input_error(varinv.write_file("H.mtx", text), [1.0, 2.0])


def test_matrix_market_as_windows_saves_it(varinv):
    text = "\ufeff" + (BANNER.lower() + "% note\n\n2\t2 3\n1 1 1.0D0\n2 2 1\n2 2 3\n\n").replace("\n", "\r\n")
    assert varinv.solve(varinv.write_file("H.txt", text), [1.0, 2.0], method="lsq").mean == pytest.approx([1, 0.5])


def test_crosswell_tomography(varinv):
    path = get_measurement_path("geophysics/crosswell.mat")
    arrays = scipy.io.loadmat(path)
    result = varinv.solve(f"{path}:G", f"{path}:dn", shape="16x16", out="out")
    assert result.fitted == pytest.approx(arrays["dn"].ravel(), rel=1e-4)
    assert np.median(1 / result.mean) == pytest.approx(3000, rel=0.1)
    assert np.load(varinv.directory / "out/sd.npy").shape == (16, 16)
