"""Arrays in GPU memory, such as CuPy's and PyTorch's, through DLPack."""

import ctypes
from typing import Any

import numpy as np

CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged
FLOAT64 = (2, 64, 1)  # kDLFloat, bits, lanes
LEGACY_DEFAULT_STREAM = 1


class DLTensor(ctypes.Structure):
    """The first member of the DLManagedTensor that a capsule holds."""

    _fields_ = [
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


get_capsule_tensor = ctypes.PYFUNCTYPE(ctypes.POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_on_gpu(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in CUDA_DEVICE_TYPES


def copy_to_host(array: Any) -> Any:
    """A NumPy copy of an array in GPU memory. Anything else is returned as it is."""
    return np.from_dlpack(array, device="cpu") if is_on_gpu(array) else array


def export_matrix(matrix: Any) -> tuple[Any, tuple[int, int, int, int, int]] | None:
    """The capsule that keeps the memory alive, and the address, extents and strides of a vi_array.

    Returns None unless `matrix` is a row- or column-major matrix of float64, which alone can be used in place.
    """
    capsule = matrix.__dlpack__(stream=LEGACY_DEFAULT_STREAM)
    tensor = get_capsule_tensor(capsule, b"dltensor").contents
    if tensor.ndim != 2 or (tensor.type_code, tensor.bits, tensor.lanes) != FLOAT64:
        return None
    rows, cols = tensor.shape[:2]
    row_stride, col_stride = tensor.strides[:2] if tensor.strides else (cols, 1)
    is_row_major = col_stride == 1 and row_stride >= cols
    is_column_major = row_stride == 1 and col_stride >= rows
    if not (is_row_major or is_column_major) or rows * cols == 0:
        return None
    return capsule, (tensor.data + tensor.byte_offset, rows, cols, row_stride, col_stride)
