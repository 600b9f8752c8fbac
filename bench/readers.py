"""`varinv.read` beside each binary format's usual Python reader. Both end with a dense array of doubles."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import hdf5storage
import numpy as np
import scipy.io
import scipy.sparse
import tifffile
import varinv
from harness import format_time, mark_if_missed, print_header, print_row
from PIL import Image

REPEAT_COUNT = 7


def read_npz(path: str) -> Any:
    return np.load(path)["H"]


def read_mat(path: str) -> Any:
    return scipy.io.loadmat(path)["H"]


def read_hdf5(path: str) -> Any:
    with h5py.File(path) as file:
        return file["H"][()].T


def make_cases() -> dict[str, tuple[Callable[[str], Any], Callable[[str], Any]]]:
    """Return the writer and the peer's reader, by file name."""
    random = np.random.default_rng(0)
    matrix = random.standard_normal((3000, 2000))
    single = matrix.astype("f4")
    image = random.poisson(2000 + 1500 * np.outer(np.sin(np.arange(3000) / 90), np.cos(np.arange(2000) / 70)))
    image = image.astype("u2")
    sparse = scipy.sparse.coo_array(matrix * (random.random(matrix.shape) < 0.2))
    return {
        "f8.npy": (lambda path: np.save(path, matrix), np.load),
        "f4.npy": (lambda path: np.save(path, single), np.load),
        "stored.npz": (lambda path: np.savez(path, H=matrix), read_npz),
        "deflated.npz": (lambda path: np.savez_compressed(path, H=matrix), read_npz),
        "sparse.npz": (lambda path: scipy.sparse.save_npz(path, sparse.tocsr()), scipy.sparse.load_npz),
        "v4.mat": (lambda path: scipy.io.savemat(path, {"H": matrix}, format="4"), read_mat),
        "v5.mat": (lambda path: scipy.io.savemat(path, {"H": matrix}), read_mat),
        "v7.mat": (lambda path: scipy.io.savemat(path, {"H": matrix}, do_compression=True), read_mat),
        "sparse.mat": (lambda path: scipy.io.savemat(path, {"H": sparse}), read_mat),
        "v73.mat": (lambda path: hdf5storage.savemat(path, {"H": matrix}), read_hdf5),
        "u2.tif": (lambda path: tifffile.imwrite(path, image), tifffile.imread),
        "f4-stack.tif": (lambda path: tifffile.imwrite(path, single.reshape(30, 400, 500)), tifffile.imread),
        "f8.tif": (lambda path: tifffile.imwrite(path, matrix), tifffile.imread),
        "deflated.tif": (lambda path: tifffile.imwrite(path, image, compression="zlib"), tifffile.imread),
        "u1.png": (Image.fromarray((image >> 4).astype("u1")).save, Image.open),
        "u2.png": (Image.fromarray(image).save, Image.open),
        "sparse.mtx": (lambda path: scipy.io.mmwrite(path, sparse), scipy.io.mmread),
        "full.mtx": (lambda path: scipy.io.mmwrite(path, scipy.sparse.coo_array(matrix[:1000])), scipy.io.mmread),
        "array.mtx": (lambda path: scipy.io.mmwrite(path, matrix[:1000]), scipy.io.mmread),
    }


def to_dense_doubles(array: Any) -> Any:
    return np.asarray(array.toarray() if scipy.sparse.issparse(array) else array, float)


def measure_seconds(read: Callable[[str], Any], path: str) -> tuple[float, float]:
    """Return the wall time and the CPU time of one read."""
    wall, cpu = time.perf_counter(), time.process_time()
    to_dense_doubles(read(path))
    return time.perf_counter() - wall, time.process_time() - cpu


def compare_binary_readers() -> None:
    """The times are minima over alternating runs, from the page cache."""
    print_header("Binary readers", "File", "MB", "varinv.read", "Peer", "Ratio", "In CPU time")
    for name, (write, peer) in make_cases().items():
        with tempfile.TemporaryDirectory() as directory:
            path = str(Path(directory, name))
            write(path)
            np.testing.assert_array_equal(varinv.read(path), to_dense_doubles(peer(path)))
            runs = [[measure_seconds(read, path) for read in (varinv.read, peer)] for _ in range(REPEAT_COUNT)]
            (wall, cpu), (peer_wall, peer_cpu) = np.min(runs, axis=0)
            ratio = mark_if_missed(f"{peer_wall / wall:.2f}", peer_wall >= wall)
            megabytes = f"{Path(path).stat().st_size / 1e6:.0f}"
            print_row(name, megabytes, format_time(wall), format_time(peer_wall), ratio, f"{peer_cpu / cpu:.2f}")
