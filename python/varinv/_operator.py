"""Converts SciPy's sparse matrices, and linear operators, to the library's structs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._library import DOUBLES, Array, InputError, callback, ffi, numbers, view

MAX_ENTRY_COUNT = 2**31 - 1
# Where LinearOperator(...) stores its arguments `matmat` and `rmatmat`.
SCIPY_ARGUMENT = "_CustomLinearOperator__{}_impl"


def is_sparse(matrix: Any) -> bool:
    return hasattr(matrix, "tocsr")


def is_operator(matrix: Any) -> bool:
    return hasattr(matrix, "matvec") and hasattr(matrix, "rmatvec")


def to_c_sparse_matrix(matrix: Any, name: str) -> tuple[tuple[Any, ...], Array]:
    """Return the vi_sparse_matrix and its values. A CSR matrix of doubles with 32-bit indices is not copied."""
    if len(matrix.shape) != 2 or max(matrix.nnz, *matrix.shape) > MAX_ENTRY_COUNT:
        raise InputError(f"{name} must have two dimensions, and at most {MAX_ENTRY_COUNT} entries")
    rows = matrix.tocsr()
    values = numbers(rows.data, name)
    starts, columns = (ffi.from_buffer("int[]", np.ascontiguousarray(a, np.intc)) for a in (rows.indptr, rows.indices))
    return (*rows.shape, starts, columns, ffi.from_buffer(DOUBLES, values)), values


def find_block_product(operator: Any, method: str) -> Callable[[Array], Any] | None:
    """Return the method `matmat` or `rmatmat`, if the operator has its own implementation of it.

    SciPy's default passes each vector to `matvec` with the shape (n, 1), which a function for 1-D arrays misreads.
    """
    is_overridden = any(
        not cls.__module__.startswith("scipy.") and vars(cls).keys() & {method, "_" + method}
        for cls in type(operator).__mro__
    )
    was_passed = any(getattr(operator, "__dict__", {}).get(name) for name in (method, SCIPY_ARGUMENT.format(method)))
    wraps_matrix = type(operator).__name__ == "MatrixLinearOperator"
    return getattr(operator, method, None) if is_overridden or was_passed or wraps_matrix else None


def make_product_callback(
    vector_product: Callable[[Array], Any], block_product: Any, name: str, input_size: int, output_size: int
) -> Any:
    def multiply(user: Any, count: int, inputs: Any, out: Any) -> int:
        vectors = view(inputs, count * input_size).reshape(count, input_size).copy()
        if count > 1 and block_product:
            products = np.asarray(block_product(vectors.T)).T
        else:
            # Each is copied at once, because the function may return the same buffer every time.
            products = np.array([np.array(vector_product(vector)).ravel() for vector in vectors])
        if np.iscomplexobj(products):
            raise InputError(f"the operator {name} gives complex numbers; stack their real and imaginary parts")
        if products.shape != (count, output_size):
            raise InputError(
                f"the operator {name} gave {products.size // count} values, where {output_size} are needed"
            )
        view(out, count * output_size).reshape(count, output_size)[...] = products
        return 0

    return callback("int(void *, size_t, const double *, double *)", multiply, 1)


def to_c_operator(operator: Any, name: str) -> tuple[Any, ...]:
    """Return the vi_linear_operator. Its `matvec` and `rmatvec` receive only 1-D arrays."""
    rows, cols = map(int, operator.shape)
    forward = make_product_callback(operator.matvec, find_block_product(operator, "matmat"), name, cols, rows)
    adjoint = make_product_callback(operator.rmatvec, find_block_product(operator, "rmatmat"), name, rows, cols)
    return rows, cols, forward, adjoint, ffi.NULL
