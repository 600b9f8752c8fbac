"""TIFF, PNG and MAT-file layouts, read back as the arrays that other libraries wrote."""

import os
import struct
import threading
import zlib
from pathlib import Path

import h5py
import hdf5storage
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tifffile
import varinv
from PIL import Image

STACK = np.random.default_rng(0).integers(0, 4000, (12, 20, 37)).astype("u2")
GDAL_NODATA = 42113


def assert_reads(name, expected):
    expected = expected.toarray() if scipy.sparse.issparse(expected) else np.asarray(expected)
    np.testing.assert_array_equal(varinv.read(name), expected + np.float64(0), strict=True)


def assert_rejects(name, message):
    with pytest.raises(varinv.InputError, match=message):
        varinv.read(name)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("options", [{"imagej": True}, {}])
def test_a_stack_with_one_directory(options, byteorder):
    tifffile.imwrite("a.tif", STACK, truncate=True, metadata={"axes": "ZYX"}, byteorder=byteorder, **options)
    assert len(tifffile.TiffFile("a.tif").pages) == 1
    assert_reads("a.tif", STACK)
    assert_reads("a.tif:z=5", STACK[4])
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:-2000])
    assert_rejects("a.tif", "cut short")


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True}),
        ("TZCYX", {"ome": True}),
        ("CTZYX", {"ome": True, "compression": "zlib"}),
        ("ZCTYX", {"ome": False}),
    ],
)
def test_a_hyperstack_needs_its_channel_and_frame(axes, options):
    array = STACK.reshape(2, 3, 2, 20, 37)
    tifffile.imwrite("a.tif", array, metadata={"axes": axes}, photometric="minisblack", **options)
    by_tzc = array.transpose(*map(axes.index, "TZCYX"))
    assert_rejects("a.tif:t=1", "channels")
    assert_rejects("a.tif:2", "more than three dimensions")
    assert_rejects("a.tif:c=4,t=1", "no position c=4")
    assert_rejects("a.tif:c=1,t=1,q=2", "no axis 'q'")
    assert_rejects("a.tif:red", "'red' is neither")
    assert_reads("a.tif:c=2,t=1", by_tzc[0, :, 1])
    assert_reads("a.tif:z=2,c=1", by_tzc[:, 1, 0])
    assert_reads("a.tif:c=all,z=1,t=2", by_tzc[1, 0])


def test_an_array_of_four_unnamed_axes_is_not_flattened():
    tifffile.imwrite("a.tif", STACK.reshape(2, 6, 20, 37))
    assert_rejects("a.tif", "i=2, j=6")
    assert_reads("a.tif:i=2", STACK[6:])


def test_a_page_copied_from_a_stack_keeps_a_stale_description():
    tifffile.imwrite("a.tif", STACK[0], description="ImageJ=1.53\nimages=12\nslices=12\n", metadata=None)
    assert_reads("a.tif", STACK[0])


def test_ome_images_and_page_order():
    with tifffile.TiffWriter("a.tif", ome=True) as writer:
        writer.write(STACK[:5], metadata={"axes": "ZYX"})
        writer.write(STACK[5:, :9], metadata={"axes": "TYX"})
    assert_rejects("a.tif", "2 OME images")
    assert_reads("a.tif:image=2", STACK[5:, :9])

    def write_ome(tiff_data):
        pixels = '<Pixels DimensionOrder="XYZCT" SizeX="37" SizeY="20" SizeZ="2" SizeC="1" SizeT="1">'
        text = f'<OME UUID="urn:uuid:1"><Image>{pixels}{tiff_data}</Pixels></Image></OME>'
        tifffile.imwrite("a.tif", STACK[:2], description=text, metadata=None)

    write_ome('<TiffData IFD="1" FirstZ="0"/><TiffData IFD="0" FirstZ="1"><UUID>urn:uuid:1</UUID></TiffData>')
    assert_reads("a.tif", STACK[1::-1])
    write_ome('<TiffData IFD="0"/><TiffData IFD="0" FirstZ="1"><UUID FileName="b.tif">urn:uuid:2</UUID></TiffData>')
    assert_rejects("a.tif", "plane 2 .* in another file")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    "layout", [{}, {"rowsperstrip": 7}, {"tile": (5, 16, 16)}, {"tile": (16, 16), "bigtiff": True}]
)
def test_the_image_depth_tag(layout, compression):
    tifffile.imwrite("a.tif", STACK, volumetric=True, compression=compression, byteorder=">", **layout)
    assert_reads("a.tif", STACK)
    assert_rejects("a.tif:z=1", "read whole")


@pytest.mark.parametrize("layout", [{}, {"tile": (16, 16), "compression": "zlib"}])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_samples_that_are_not_opacity_are_channels(planarconfig, layout):
    samples = np.stack([STACK[0], STACK[1] * (STACK[1] > 900)])
    stored = samples if planarconfig == "separate" else np.moveaxis(samples, 0, -1)
    options = {"photometric": "minisblack", "planarconfig": planarconfig, **layout}
    tifffile.imwrite("a.tif", stored, extrasamples=["unspecified"], **options)
    assert_rejects("a.tif", "2 channels")
    assert_rejects("a.tif:3", "no channel 3")
    assert_reads("a.tif:1", samples[0])
    assert_reads("a.tif:2", samples[1])
    tifffile.imwrite("a.tif", stored, extrasamples=["unassalpha"], **options)
    assert_reads("a.tif", np.where(samples[1] == 0, np.nan, samples[0]))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_one_channel_of_a_colour_image(name):
    colours = (np.moveaxis(STACK[:3], 0, -1) % 256).astype("u1")
    Image.fromarray(colours).save(name)
    assert_rejects(name, f"in colour; .* {name}:2")
    assert_reads(f"{name}:2", colours[..., 1])
    assert_reads(f"{name}:c=3", colours[..., 2])


def test_one_bit_masks():
    mask = STACK[:5] > 2000
    for layout in ({}, {"tile": (16, 16), "compression": "zlib"}):
        tifffile.imwrite("a.tif", mask, **layout)
        assert_reads("a.tif", mask)
    for compression in ("raw", "group4", "packbits", "tiff_lzw"):
        Image.fromarray(mask[0]).save("a.tif", compression=compression)
        assert_reads("a.tif", mask[0])


@pytest.mark.parametrize(
    ("dtype", "text", "stored"),
    [("i2", "-9999", -9999), ("f4", "0.1", 0.1), ("f4", "-3.40282e+38", np.finfo("f4").min), ("u2", "0", 0)],
)
def test_gdal_no_data_is_missing(dtype, text, stored):
    is_missing = STACK[:2] < 500
    array = np.where(is_missing, stored, STACK[:2].astype(float)).astype(dtype)
    tifffile.imwrite("a.tif", array, extratags=[(GDAL_NODATA, "s", 0, text, True)])
    assert_reads("a.tif", np.where(is_missing, np.nan, array))


def test_a_mask_page_marks_missing_pixels():
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(STACK[0], metadata=None)
        writer.write(STACK[1] > 500, subfiletype=4, photometric="mask", metadata=None)
        writer.write(STACK[0, ::2, ::2], subfiletype=1, metadata=None)
    assert_reads("a.tif", np.where(STACK[1] > 500, STACK[0], np.nan))


def write_grey_png(values, bit_count, is_interlaced, transparent=None):
    """Follow the PNG specification, because Pillow writes neither interlacing nor grey samples of 2 or 4 bits."""

    def encode_chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    passes = [values[y::dy, x::dx] for y, x, dy, dx in adam7] if is_interlaced else [values]
    shifts = np.arange(bit_count)[::-1]
    rows = [b"\0" + np.packbits(row[:, None] >> shifts & 1).tobytes() for part in passes for row in part if row.size]
    compressed = zlib.compress(b"".join(rows))
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", *values.shape[::-1], bit_count, 0, 0, 0, is_interlaced))]
    chunks += [] if transparent is None else [(b"tRNS", struct.pack(">H", transparent))]
    chunks += [(b"IDAT", compressed[:5]), (b"IDAT", compressed[5:]), (b"IEND", b"")]
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks))


@pytest.mark.parametrize("is_interlaced", [False, True])
@pytest.mark.parametrize("bit_count", [1, 2, 4, 8, 16])
def test_png_samples_are_not_rescaled(bit_count, is_interlaced):
    for shape in ((1, 1), (9, 1), (11, 13), (300, 301)):
        values = np.random.default_rng(1).integers(0, 2**bit_count, shape)
        write_grey_png(values, bit_count, is_interlaced)
        assert_reads("a.png", values)
    write_grey_png(values, bit_count, is_interlaced, transparent=1)
    assert_reads("a.png", np.where(values == 1, np.nan, values))


@pytest.mark.parametrize("factor", [1, 1 + 2j])
def test_version_4_triplets_in_any_order(factor):
    rows, columns = np.random.default_rng(2).integers(0, 5, (2, 30))
    matrix = scipy.sparse.coo_array((np.arange(30.0) * factor, (rows, columns)), (6, 7))
    scipy.io.savemat("a.mat", {"before": np.eye(2), "H": matrix, "label": "text"}, format="4")
    assert_reads("a.mat:H", matrix)
    assert_rejects("a.mat:label", "label is text")


def test_files_from_every_matlab_version():
    """SciPy's test files, which MATLAB 4 to 7.4 wrote on machines of both byte orders."""
    array_count = 0
    for path in (Path(scipy.io.matlab.__file__).parent / "tests" / "data").glob("test*_*.mat"):
        if "hdf5" in path.name:
            continue
        for name, array in scipy.io.loadmat(path).items():
            if name.startswith("__"):
                continue
            if array.dtype.kind in "fciub" and array.ndim <= 3:
                assert_reads(f"{path}:{name}", array)
                array_count += 1
            else:
                assert_rejects(f"{path}:{name}", "save a plain array|more than three")
    assert array_count > 30


@pytest.mark.parametrize("has_python_metadata", [False, True])
def test_version_7_3_from_hdf5storage(has_python_metadata):
    real = STACK[0] / 7
    arrays = {"real": real, "complex": real * (1 + 2j), "mask": real > 99, "volume": STACK, "empty": np.zeros((0, 3))}
    arrays |= {"single": real.astype("f4"), "vector": real[:1]}
    others = {"settings": {"x": 1.0}, "cell": [1.0, "a"], "text": "abc"}
    hdf5storage.savemat("a.mat", arrays | others, store_python_metadata=has_python_metadata)
    for name, array in arrays.items():
        assert_reads(f"a.mat:{name}", array)
    for name, message in {"settings": "a struct", "cell": "a cell array", "text": "is text"}.items():
        assert_rejects(f"a.mat:{name}", message)

    sparse = scipy.sparse.csc_array(real * (real > 400))
    with h5py.File("a.mat", "a") as file:
        group = file.create_group("H")
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(len(real)))
        group.update(data=sparse.data, ir=sparse.indices.astype("u8"), jc=sparse.indptr.astype("u8"))
    assert_reads("a.mat:H", sparse)


LARGE_WRITERS = {
    "f8.npy": np.save,
    "f4.npy": lambda name, array: np.save(name, np.asfortranarray(array, "f4")),
    "a.npz": lambda name, array: np.savez(name, array),
    "sparse.npz": lambda name, array: scipy.sparse.save_npz(name, scipy.sparse.csr_array(array), compressed=False),
    "a.mat": lambda name, array: scipy.io.savemat(name, {"H": array}),
    "hdf5.mat": lambda name, array: hdf5storage.savemat(name, {"H": array}),
    "a.tif": lambda name, array: tifffile.imwrite(name, array, compression="zlib", rowsperstrip=50),
    "a.mtx": lambda name, array: scipy.io.mmwrite(name, scipy.sparse.coo_array(array)),
}


@pytest.mark.parametrize("name", LARGE_WRITERS)
def test_a_large_file_from_disk_and_from_a_pipe(name):
    """These exceed the sizes at which a file is mapped and is converted in parallel."""
    array = np.random.default_rng(3).random((700, 600), "f4").astype(float)
    LARGE_WRITERS[name](name, array)
    content, values = Path(name).read_bytes(), varinv.read(name)
    assert len(content) > 2**20
    Path(name).write_bytes(b"")  # The result must not refer to the file.
    np.testing.assert_array_equal(values, array)
    os.mkfifo(f"pipe-{name}")
    threading.Thread(target=Path(f"pipe-{name}").write_bytes, args=[content], daemon=True).start()
    assert_reads(f"pipe-{name}", array)


def test_a_matrix_market_error_names_its_line_in_a_later_chunk():
    lines = ["%%MatrixMarket matrix array real general", "300000 1", *["0.1234567"] * 300000]
    lines[250000] = "0.12x"
    Path("a.mtx").write_text("\n".join(lines))
    assert_rejects("a.mtx", "line 250001: '0.12x'")
