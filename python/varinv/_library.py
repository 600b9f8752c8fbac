"""Converts arrays, text and errors between Python and the C library."""

import os
import re
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dlpack import copy_to_host
from ._ffi import ffi as ffi
from ._loader import load_library

Array = NDArray[Any]

lib = load_library()
os.register_at_fork(before=lib.vi_release_threads)

DOUBLES = ffi.typeof("double[]")
NO_ARRAY = (ffi.NULL, 0, 0, 0, 0)


class InputError(ValueError):
    """Bad data, a bad option or a bad file. The message names the cause."""


class NumericError(ArithmeticError):
    """A factorisation failed."""


class ResultWarning(UserWarning):
    """A reason to doubt a result, or data that were left out."""


EXCEPTION_TYPES: dict[int, type[Exception]] = {
    lib.VI_ERROR_INPUT: InputError,
    lib.VI_ERROR_TOO_LARGE: MemoryError,
    lib.VI_ERROR_MEMORY: MemoryError,
    lib.VI_ERROR_NUMERIC: NumericError,
    lib.VI_ERROR_SYSTEM: OSError,
}


class CallState(threading.local):
    """Per-thread state: the library runs callbacks only on the thread that called it."""

    def __init__(self) -> None:
        self.error = ffi.new("vi_error *")
        self.exception: BaseException | None = None


call_state = CallState()


def store_exception(kind: type[BaseException], exception: BaseException, traceback: Any) -> None:
    call_state.exception = call_state.exception or exception.with_traceback(traceback)


def callback(signature: str, function: Callable[..., object], failure_value: int) -> Any:
    """Wrap a function for C. `call` re-raises its exceptions, including KeyboardInterrupt."""
    return ffi.callback(signature, function, error=failure_value, onerror=store_exception)


def call(function: Any, *arguments: object) -> None:
    """Call a C function whose last parameter is a vi_error, and raise its error. cffi releases the GIL."""
    error = call_state.error
    status = function(*arguments, error)
    exception = call_state.exception
    if exception is not None:
        call_state.exception = None
        raise exception
    if status:
        raise EXCEPTION_TYPES.get(status, RuntimeError)(rewrite_option_names(decode_c_string(error.message)))


def decode_c_string(pointer: Any) -> str:
    return str(ffi.string(pointer), "utf-8", "replace")


def rewrite_option_names(message: str) -> str:
    """Rewrite option names as keywords: --prior-mean becomes prior_mean."""
    return re.sub(r"(?<![\w'/-])--([a-z]+(?:-[a-z]+)*)", lambda option: option[1].replace("-", "_"), message)


def numbers(values: Any, name: str, may_be_complex: bool = False) -> Array:
    """Return aligned doubles in C or Fortran order, copying only if necessary. Masked values become NaN."""
    array = values
    if type(array) is not np.ndarray or array.dtype != np.float64:
        values = copy_to_host(values)
        is_complex = np.iscomplexobj(values)
        if is_complex and not may_be_complex:
            raise InputError(f"{name} holds complex numbers, but only H and the data may")
        try:
            array = np.asarray(values, complex if is_complex else float)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} is not an array of numbers: {error}") from None
        if np.ma.isMaskedArray(values):
            array = np.where(np.ma.getmaskarray(values), np.nan, array)
    flags = array.flags
    return array if flags.forc and flags.aligned else np.array(array, order="C")


def lend(array: Array, name: str) -> tuple[Any, int, int, int, int]:
    """Return the vi_array of a contiguous array of doubles. Its pointer keeps the array alive."""
    if array.ndim > 2:
        raise InputError(f"{name} has more than two dimensions")
    rows, cols = array.shape if array.ndim == 2 else (array.size, 1)
    if array.flags.c_contiguous:
        return ffi.from_buffer(DOUBLES, array), rows, cols, cols, 1
    return ffi.from_buffer(DOUBLES, array.T), rows, cols, 1, rows


def view(pointer: Any, count: int, kind: Any = np.float64) -> Array:
    """Return a view of `count` 8-byte items in the library's memory."""
    return np.frombuffer(ffi.buffer(pointer, 8 * count), kind) if count else np.empty(0, kind)


def copy_of(array: Any) -> Array:
    """Return a NumPy copy of a vi_array."""
    shape, strides = (array.rows, array.cols), (array.row_stride, array.col_stride)
    span = 1 + (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1] if all(shape) else 0
    return np.lib.stride_tricks.as_strided(view(array.values, span), shape, [8 * s for s in strides]).copy("K")


def to_c_strings(texts: Any, keep: list[Any]) -> Any:
    items = [ffi.new("char[]", str(text).encode()) for text in texts]
    keep += (items, ffi.new("char *[]", items))
    return keep[-1]
