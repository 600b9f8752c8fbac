"""varinv.read against each format's reference library."""

import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tifffile
import varinv
from PIL import Image
from problems import get_measurement_path

RNG = np.random.default_rng(0)


def to_dense(array):
    return array.toarray() if scipy.sparse.issparse(array) else array


def assert_reads(name, expected):
    np.testing.assert_array_equal(
        varinv.read(name), to_dense(expected).astype(complex if np.iscomplexobj(expected) else float), strict=True
    )


def load_hdf5_variable(item):
    def to_complex(values):
        return values["real"] + 1j * values["imag"] if values.dtype.names else values

    if "MATLAB_sparse" not in item.attrs:
        return np.zeros(item[()]) if "MATLAB_empty" in item.attrs else to_complex(item[()]).T
    shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
    return (
        scipy.sparse.csc_array((to_complex(item["data"][()]), item["ir"], item["jc"]), shape)
        if "data" in item
        else np.zeros(shape)
    )


def load_reference_arrays(path):
    if path.suffix in (".npy", ".mtx"):
        return {"": np.load(path) if path.suffix == ".npy" else scipy.io.mmread(path)}
    if path.suffix == ".npz":
        return {f":{name}": array for name, array in np.load(path).items()}
    if h5py.is_hdf5(path):
        return {
            f":{name}": np.array("") if item.attrs["MATLAB_class"] == b"char" else load_hdf5_variable(item)
            for name, item in h5py.File(path).items()
        }
    return {f":{name}": array for name, array in scipy.io.loadmat(path).items() if not name.startswith("__")}


def test_third_party_files():
    paths = [
        *get_measurement_path("formats").iterdir(),
        *get_measurement_path("geophysics").iterdir(),
        *get_measurement_path("matrices").iterdir(),
    ]
    assert len(paths) > 20
    for path in paths:
        for block, expected in load_reference_arrays(path).items():
            if expected.dtype.kind in "VU":
                with pytest.raises(varinv.InputError, match="struct|is text"):
                    varinv.read(f"{path}{block}")
            else:
                assert_reads(f"{path}{block}", expected)


@pytest.mark.parametrize("kind", ["f8", ">f8", "f4", "f2", "c16", "c8", "i1", ">u2", "i8", "?"])
@pytest.mark.parametrize("shape", [(5,), (3, 4), (1, 4), (2, 3, 4), (0, 3)])
def test_numpy_arrays(kind, shape):
    array = (RNG.uniform(0, 100, shape) * (1 + 2j if "c" in kind else 1)).astype(kind)
    for ordered in (array, np.asfortranarray(array)):
        np.save("a.npy", ordered)
        np.savez_compressed("a.npz", other=[1], mine=ordered)
        assert_reads("a.npy", array)
        assert_reads("a.npz:mine", array)


@pytest.mark.parametrize("settings", [{"format": "4"}, {}, {"do_compression": True}])
def test_matlab_arrays(settings):
    real = RNG.normal(size=(3, 4))
    arrays = {
        "a": real,
        "b": real * (1 + 2j),
        "c": (9 * real).astype("i2"),
        "d": real.astype("f4"),
        "s": scipy.sparse.csc_array(real * (real > 0) * 1j),
    }
    arrays |= {} if "format" in settings else {"cube": real.reshape(2, 3, 2), "mask": real > 0}
    scipy.io.savemat("a.mat", arrays, **settings)
    for name, array in arrays.items():
        assert_reads(f"a.mat:{name}", array)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array, scipy.sparse.csr_array, scipy.sparse.csc_array])
def test_sparse_and_symmetric_matrices(form):
    a = RNG.normal(size=(5, 5)) * (RNG.random((5, 5)) < 0.5) * (1 + 2j)
    for symmetry, array in {
        "general": a[:3],
        "symmetric": (a + a.T).real,
        "skew-symmetric": a - a.T,
        "hermitian": a + a.conj().T,
    }.items():
        scipy.io.mmwrite("a.mtx", form(array), symmetry=symmetry, precision=17)
        assert_reads("a.mtx", array)
        if form is not np.asarray:
            scipy.sparse.save_npz("a.npz", form(array))
            assert_reads("a.npz", array)


@pytest.mark.parametrize(
    "settings",
    [{}, {"tile": (16, 32)}, {"rowsperstrip": 7, "compression": "zlib"}, {"byteorder": ">", "bigtiff": True}],
)
@pytest.mark.parametrize("kind", ["u1", "i2", "u4", "f4", "f8"])
def test_tiff_images_and_stacks(kind, settings):
    for shape in ((37, 45), (5, 20, 33)):
        array = RNG.uniform(0, 250, shape).astype(kind)
        tifffile.imwrite("a.tif", array, photometric="minisblack", **settings)
        assert_reads("a.tif", array)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_grey_is_read_however_it_is_stored(name):
    grey = RNG.integers(0, 256, (9, 13)).astype("u1")
    for mode in ("L", "RGB", "RGBA", "LA", "P"):
        Image.fromarray(grey).convert(mode).save(name)
        assert_reads(name, grey)
    Image.fromarray(grey.astype("u2") * 200).save(name)
    assert_reads(name, grey * 200.0)
    Image.fromarray(np.dstack([grey, (grey > 50).astype("u1") * 255])).save(name)
    assert_reads(name, np.where(grey > 50, grey, np.nan))
    Image.fromarray(np.dstack([grey, grey, 255 - grey])).save(name)
    with pytest.raises(varinv.InputError, match="in colour"):
        varinv.read(name)


def test_a_table_has_named_columns():
    Path("a.csv").write_text("Run 7\nage;sex;cm\n1;F;10,5\n2;M;12,25\n3;;13\n")
    table = pickle.loads(pickle.dumps(varinv.read("a.csv")))
    assert (table.names, list(table["cm"]), list(table["sex"])) == (
        ("age", "sex", "cm"),
        [10.5, 12.25, 13],
        ["F", "M", ""],
    )
    assert type(table[:, 0]) is type(table * 2) is np.ndarray
    assert varinv.fit("cm ~ a*age", table, {"a": 1}, where="sex=M", sigma=1, method="lsq").mean == pytest.approx(
        [6.125]
    )
    with pytest.raises(KeyError, match="the columns are"):
        table["weight"]


def test_a_block_of_an_instrument_file():
    table = varinv.read(f"{get_measurement_path('eis/exampleDataGamry.DTA')}:ZCURVE")
    assert table["Freq"].shape == (72,) and table["Zreal"].min() > 0
