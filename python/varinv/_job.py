"""Owns a `vi_problem` and a `vi_job`, and keeps alive the arrays that they borrow."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._dlpack import export_matrix, is_on_gpu
from ._library import DOUBLES, NO_ARRAY, Array, InputError, call, decode_c_string, ffi, lend, lib, numbers
from ._operator import is_operator, is_sparse, to_c_operator, to_c_sparse_matrix
from ._options import ARRAY_ROLES, format_option_value, is_array, to_option_name
from ._progress import MONITOR, MONITOR_INTERVAL_SECONDS, Progress, progress_display
from ._table import drop_index_column, make_contents

JOB_POINTER = ffi.typeof("vi_job **")
NO_SPARSE_MATRIX = (0, 0, ffi.NULL, ffi.NULL, ffi.NULL)
ALL_RESULTS_INDEX = 2**63
LABEL_OPTIONS = ("title", "x_label", "y_label", "t_label", "d_label")


def is_path_list(data: Any) -> bool:
    return isinstance(data, (list, tuple)) and len(data) > 0 and all(isinstance(p, (str, os.PathLike)) for p in data)


def sample_entries(matrix: Array) -> bytes:
    """Returns about 61 evenly spaced entries, to detect that a borrowed matrix was modified."""
    return matrix.ravel("K")[:: matrix.size // 61 | 1].tobytes()


class Job:
    __slots__ = ("borrowed", "handle", "imaginary", "keep", "lock", "problem")

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.problem, self.handle = lib.vi_problem_create(), ffi.NULL
        if not self.problem:
            raise MemoryError
        self.keep: list[Any] = []
        self.borrowed: tuple[Array, bytes] | None = None
        self.imaginary = NO_ARRAY
        self.lock = threading.RLock()  # The C handles are not thread-safe.
        for keyword, value in options.items():
            self.set(keyword, value)
        has_raw_psf = getattr(getattr(options.get("psf"), "dtype", None), "kind", "") == "u"
        if has_raw_psf and options.get("normalise_psf") in (None, "auto"):
            self.set("normalise_psf", "true")

    def __del__(self, free_job: Any = lib.vi_job_free, free_problem: Any = lib.vi_problem_free) -> None:
        free_job(self.handle)
        free_problem(self.problem)

    def set(self, keyword: str, value: Any) -> None:
        if value is None:
            return
        if keyword in ("penalties", "penalty"):
            self.add_penalties(keyword, value)
            return
        if type(value) is not str:
            if keyword == "prior" and (is_sparse(value) or is_operator(value)):
                self.set_structured(lib.VI_PRIOR_MATRIX, value.copy() if is_sparse(value) else value, "the prior")
                return
            if keyword == "psf" and is_array(value):
                self.set_psf(numbers(value, "the psf").copy())
                return
            if keyword in ARRAY_ROLES and is_array(value):
                self.set_array(ARRAY_ROLES[keyword], numbers(drop_index_column(value), keyword).copy(), keyword)
                return
            if keyword == "nonneg" and not value:
                keyword, value = "no_nonneg", "true"
            value = format_option_value(keyword, value)
        call(lib.vi_set, self.problem, to_option_name(keyword), value.encode("utf-8", "surrogateescape"))

    def add_penalties(self, keyword: str, terms: Any) -> None:
        if keyword != "penalties" or not isinstance(terms, (list, tuple)):
            raise InputError(
                f"give penalties=[...], a list of names, paths or matrices, not {keyword}={type(terms).__name__}"
            )
        for index, term in enumerate(terms):
            name = f"penalties[{index}]"
            if isinstance(term, (str, os.PathLike)):
                call(lib.vi_set, self.problem, b"penalty", os.fsencode(term))
                continue
            if is_sparse(term):
                forms = NO_ARRAY, to_c_sparse_matrix(term.copy(), name)[0]
            elif np.ndim(term) == 2 and not is_operator(term):
                forms = lend(numbers(drop_index_column(term), name).copy(), name), NO_SPARSE_MATRIX
            else:
                raise InputError(f"{name} must be a name, a path, or a dense or sparse matrix with two dimensions")
            self.keep.append(forms)
            call(lib.vi_add_penalty, self.problem, *forms)

    def set_array(self, role: int, array: Array, name: str) -> None:
        c_value = lend(array, name)
        self.keep.append(c_value)
        call(lib.vi_set_array, self.problem, role, c_value)

    def set_structured(self, role: int, matrix: Any, name: str) -> None:
        if is_sparse(matrix):
            c_value, values = to_c_sparse_matrix(matrix, name)
            if role == lib.VI_MATRIX:
                self.borrowed = values, sample_entries(values)
        else:
            c_value = to_c_operator(matrix, name)
        self.keep.append(c_value)
        call(lib.vi_set_sparse if is_sparse(matrix) else lib.vi_set_operator, self.problem, role, c_value)

    def set_psf(self, psf: Array) -> None:
        self.keep.append(psf)
        call(lib.vi_set_psf, self.problem, ffi.from_buffer(DOUBLES, psf), psf.ndim, psf.shape)

    def set_matrix(self, matrix: Any) -> None:
        if type(matrix) is not np.ndarray:
            if isinstance(matrix, (str, os.PathLike)):
                return self.set("matrix", matrix)
            if is_sparse(matrix) or is_operator(matrix):
                return self.set_structured(lib.VI_MATRIX, matrix, "H")
            if is_on_gpu(matrix) and (exported := export_matrix(matrix)):
                capsule, (address, *layout) = exported
                self.keep.append(capsule)
                return call(lib.vi_set_device_matrix, self.problem, (ffi.cast("double *", address), *layout))
            matrix = drop_index_column(matrix)
        array = numbers(matrix, "H", True)
        if array.ndim != 2:
            raise InputError(f"H must have two dimensions, but its shape is {array.shape}")
        if array.dtype.kind == "c":
            array, self.imaginary = array.real.copy(), lend(array.imag.copy(), "H")
        self.borrowed = array, sample_entries(array)
        self.set_array(lib.VI_MATRIX, array, "H")

    def open(self, function: Any, *source: object) -> None:
        handle = ffi.new(JOB_POINTER)
        call(function, self.problem, *source, handle)
        self.handle = handle[0]

    def load(self, data: Any) -> None:
        """Give the job its data: an array, a path, or a list of paths."""
        if isinstance(data, np.ndarray):
            references: list[Any] = []
            self.open(lib.vi_job_create, make_contents(data, references), self.imaginary)
        else:
            names = [ffi.new("char[]", os.fsencode(path)) for path in (data if is_path_list(data) else [data])]
            self.open(lib.vi_job_read_files, [*names, ffi.NULL])

    def run(self, progress: Progress, function: Any, *arguments: object) -> None:
        lib.vi_set_monitor(self.problem, MONITOR, self.problem)
        lib.vi_pace_monitor(self.problem, MONITOR_INTERVAL_SECONDS)
        previous_progress, progress_display.progress = progress_display.progress, progress
        try:
            call(function, self.handle, *arguments)
        finally:
            progress_display.progress = previous_progress
            if progress_display.since:
                progress_display.clear()

    def ask(self, function: Any, *arguments: object) -> None:
        """Calls a function that computes a quantity on first use, and so may read H again."""
        if self.borrowed and sample_entries(self.borrowed[0]) != self.borrowed[1]:
            raise InputError("H was changed after the solve, and the result still needs it; solve with a copy")
        with self.lock:
            call(function, *arguments)

    def text(self, index: int, print_format: int) -> str:
        text = ffi.new("char **")
        with self.lock:
            lib.vi_job_focus(self.handle, index)
            self.ask(lib.vi_job_text, self.handle, print_format, text)
            return decode_c_string(text[0])

    def write(self, index: int, labels: Mapping[str, str], function: Any, path: Any, *arguments: object) -> None:
        with self.lock:
            for keyword, label in labels.items():
                if keyword not in LABEL_OPTIONS:
                    raise TypeError(f"{keyword!r} is none of {', '.join(LABEL_OPTIONS)}")
                self.set(keyword, label)
            lib.vi_job_focus(self.handle, index)
            self.ask(function, self.handle, os.fsencode(path), *arguments)
