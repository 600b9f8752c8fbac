"""A Python function as the library's nonlinear model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._job import Job
from ._library import Array, InputError, callback, ffi, lib, numbers, to_c_strings, view
from ._operator import is_operator, is_sparse, to_c_sparse_matrix
from ._table import Table

Model = Callable[[Array], Any]
Product = Callable[[Array, Array], Any]


def get_arguments(function: Callable[..., Any]) -> dict[str, bool]:
    """Return whether each of the function's named arguments is required."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return {}
    return {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def bind_arguments(
    function: Callable[..., Any], names: tuple[str, ...], count: int, columns: Mapping[str, Array]
) -> Model:
    """Return a function of the parameter vector. It passes keywords if `function` names them, else one array."""
    arguments = get_arguments(function)
    required = [name for name, is_required in arguments.items() if is_required]
    if not names and count > 1 and len(required) > count:  # As curve_fit takes them.
        names = tuple(required[-count:])
    if not names or not arguments.keys() >= set(names):
        return (lambda x: function(Table.of(x, names))) if names else function
    column_names = [name for name in required if name not in names]
    if len(column_names) == 1 and column_names[0] not in columns and "t" in columns:
        columns = {column_names[0]: columns["t"]}
    for name in column_names:
        if name not in columns:
            raise InputError(f"the function takes {name}, which is neither in start nor a column of the data")
    column_arguments = {name: columns[name] for name in arguments if name in columns and name not in names}
    return lambda x: function(**column_arguments, **dict(zip(names, x, strict=True)))


def copy_checked(out: Array, values: Any, description: str) -> None:
    array = numbers(values, description)
    if array.shape != out.shape:
        raise InputError(f"{description} has the shape {array.shape}, where {out.shape} is needed")
    out[...] = array


def make_product_callback(product: Product, name: str, shape: tuple[int, int]) -> Any:
    """Wrap `jvp` or `vjp`. `shape` is that of the Jacobian."""
    input_size, output_size = shape[::-1] if name == "jvp" else shape

    def multiply(user: Any, x: Any, count: int, inputs: Any, values: Any) -> int:
        point, vectors = view(x, shape[1]).copy(), view(inputs, count * input_size).reshape(count, input_size).copy()
        for out, vector in zip(view(values, count * output_size).reshape(count, output_size), vectors, strict=True):
            copy_checked(out, np.ravel(product(point, vector)), f"the value of {name}")
        return 0

    return callback("int(void *, const double *, size_t, const double *, double *)", multiply, lib.VI_FORWARD_STOP)


def make_jacobian_callbacks(jacobian: Model, start: Array, shape: tuple[int, int]) -> dict[str, Any]:
    """Return the fields of vi_forward for the kind of Jacobian that is returned at `start`."""
    cache: dict[str, Any] = {}

    def get_jacobian(x: Array) -> Any:
        if not np.array_equal(x, cache.get("x", ())):
            cache.update(value=jacobian(x.copy()), x=x.copy())
        return cache["value"]

    def fill_dense(user: Any, x: Any, values: Any) -> int:
        with np.errstate(all="ignore"):
            matrix = get_jacobian(view(x, shape[1]))
        copy_checked(view(values, shape[0] * shape[1]).reshape(shape), matrix, "the Jacobian")
        return 0

    def fill_sparse(user: Any, x: Any, matrix: Any) -> int:
        cache["arrays"] = to_c_sparse_matrix(get_jacobian(view(x, shape[1])), "the Jacobian")
        matrix[0] = cache["arrays"][0]
        return 0

    first, stop = get_jacobian(start), lib.VI_FORWARD_STOP
    if is_sparse(first):
        return {"sparse_jacobian": callback("int(void *, const double *, vi_sparse_matrix *)", fill_sparse, stop)}
    if not is_operator(first):
        return {"jacobian": callback("int(void *, const double *, double *)", fill_dense, stop)}
    return {
        "jvp": make_product_callback(lambda x, v: get_jacobian(x).matvec(v), "jvp", shape),
        "vjp": make_product_callback(lambda x, w: get_jacobian(x).rmatvec(w), "vjp", shape),
    }


def set_model(
    job: Job,
    model: Model,
    derivatives: dict[str, Any],
    names: tuple[str, ...],
    start: Array,
    row_count: int,
    seconds: float,
) -> None:
    """`derivatives` holds any of `jacobian`, `jvp` and `vjp`."""
    rows, cols = shape = (row_count, len(start))

    def evaluate(user: Any, count: int, x: Any, values: Any) -> int:
        points, out = view(x, count * cols).reshape(count, cols).copy(), view(values, count * rows).reshape(count, rows)
        with np.errstate(all="ignore"):  # The search may step outside the model's domain, and then steps back.
            for k in range(count):
                copy_checked(out[k], model(points[k]), "the function's value")
        return 0

    fields = {"evaluate": callback("int(void *, size_t, const double *, double *)", evaluate, lib.VI_FORWARD_STOP)}
    if "jacobian" in derivatives and len(derivatives) > 1:
        raise InputError("give jacobian, or jvp and vjp, but not both")
    for name, function in derivatives.items():
        if name == "jacobian":
            fields |= make_jacobian_callbacks(function, start, shape)
        else:
            fields[name] = make_product_callback(function, name, shape)
    job.keep.append(fields)
    name_list = to_c_strings(names, job.keep) if names else ffi.NULL
    forward = ffi.new("vi_forward *", fields | {"unknown_count": cols, "seconds": seconds, "names": name_list})
    lib.vi_set_forward(job.problem, forward[0])
