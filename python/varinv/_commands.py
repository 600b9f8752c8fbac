"""The functions that match the command line's commands."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._dlpack import copy_to_host, is_on_gpu
from ._job import Job, is_path_list
from ._library import Array, InputError, ResultWarning, call, ffi, lib, numbers
from ._model import bind_arguments, set_model
from ._operator import is_operator, is_sparse
from ._options import format_option_value
from ._progress import Progress
from ._result import Result, Results, Study
from ._table import Table, convert_to_table, read
from ._voxels import extract_voxels

PATH_TYPES = (str, os.PathLike)
PIXEL_OPTIONS = ("mask", "sigma", "noise_group", "prior_mean", "lower", "upper")
MAX_LISTED_SETS = 10


def attach_role_columns(data: Array, roles: dict[str, Any], options: dict[str, Any]) -> Array:
    """Return a table of the data and of arrays such as t, and assign their roles in `options`."""
    if data.ndim > 2 or (data.ndim == 2 and (isinstance(data, Table) or options.get("columns"))):
        raise InputError(f"{' and '.join(roles)} go with plain data; with a table, name its column in columns")
    columns = {}
    for role, values in roles.items():
        columns[role] = np.asanyarray(copy_to_host(values)).ravel()
        if len(columns[role]) != len(data):
            raise InputError(f"{role} has {len(columns[role])} values, but there are {len(data)} data")
    sets = {"d": data} if data.ndim == 1 else {str(k + 1): data[:, k] for k in range(data.shape[1])}
    options["columns"] = {role.replace("_", "-"): role for role in roles} | ({"d": "d"} if data.ndim == 1 else {})
    return convert_to_table(columns | sets)


def pop_role_arrays(t: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Remove the per-datum arrays from `options`. A scalar sigma remains an option, which fixes the scale."""
    roles = {} if t is None else {"t": t}
    for role in ("sigma", "noise_group"):
        if role in options and np.ndim(options[role]) > 0:
            roles[role] = options.pop(role)
    return roles


def flatten_shaped_data(matrix: Any, data: Any, options: dict[str, Any]) -> Any:
    """Return data such as a sinogram as one vector. A PyLops operator's `dims` is the default `shape`."""
    dims = tuple(getattr(matrix, "dims", ())) if is_operator(matrix) else ()
    if 1 < len(dims) <= 3 and all(options.get(name) is None for name in ("shape", "grid", "points")):
        options["shape"] = tuple(map(int, dims))
    if options.get("shape") is None or options.get("each") or type(data) is not np.ndarray or data.ndim < 2:
        return data
    if matrix is None:
        is_one_set = options.get("psf") is not None and data.shape == tuple(np.atleast_1d(options["shape"]))
    else:
        is_one_set = getattr(matrix, "shape", (0,))[0] == data.size
    if not is_one_set:
        return data
    options |= {name: np.ravel(options[name]) for name in PIXEL_OPTIONS if np.ndim(options.get(name, 0)) > 1}
    return data.ravel()


def create_linear_job(matrix: Any, data: Any, t: Any, options: dict[str, Any]) -> Job:
    if data is None:
        raise TypeError("the data d are missing")
    data = flatten_shaped_data(matrix, data, options)
    roles = pop_role_arrays(t, options)
    if isinstance(data, PATH_TYPES) and (roles or (not is_on_gpu(matrix) and np.iscomplexobj(matrix))):
        data = read(data)
    if is_path_list(data) and (roles or (not is_on_gpu(matrix) and np.iscomplexobj(matrix))):
        raise InputError("a list of files goes with a real H, and with columns in place of arrays such as t")
    if options.get("t2") is not None and "t" in roles and np.ndim(data) == 2:
        roles["t"] = np.repeat(roles["t"], np.shape(data)[1])
        roles, data = {role: np.ravel(values) for role, values in roles.items()}, np.ravel(data)
    if not isinstance(data, PATH_TYPES) and not is_path_list(data):
        data = convert_to_table(data)
        is_table = isinstance(data, Table) or options.get("columns") or (t is None and options.get("kernel"))
        if data.ndim != 1 and not is_table:
            data = data.ravel() if data.size == max(data.shape, default=1) and not options.get("each") else data
            options["each"] = data.ndim > 1
        data = attach_role_columns(data, roles, options) if roles else data
    if is_sparse(matrix) and (options.get("where") or options.get("by") or any(map(np.iscomplexobj, (matrix, data)))):
        matrix = matrix.toarray()  # Only a dense H can have its rows chosen or stacked.
    if is_on_gpu(matrix) and (options.get("where") or options.get("by") or np.iscomplexobj(data)):
        matrix = copy_to_host(matrix)
    job = Job(options)
    if matrix is not None:
        job.set_matrix(matrix)
    job.load(data)
    return job


def create_function_job(function: Callable[..., Any], data: Any, t: Any, options: dict[str, Any]) -> Job:
    start, seconds = options.pop("start", None), options.pop("seconds", 0)
    derivatives = {name: given for name in ("jacobian", "jvp", "vjp") if (given := options.pop(name, None))}
    if isinstance(start, Mapping) and isinstance(options.get("fix"), Mapping):
        start = {**start, **options["fix"]}
    if is_path_list(data):
        raise InputError("a function fits one data set: a list of files needs a formula")
    if start is None or options.get("where") or options.get("by"):
        raise InputError("a function needs start, and fits all the rows that it is given: where and by need a formula")
    names = tuple(start) if isinstance(start, Mapping) else ()
    options["start"] = values = numbers(list(start.values()) if names else start, "start").ravel()
    table, roles = convert_to_table(read(data) if isinstance(data, PATH_TYPES) else data), pop_role_arrays(t, options)
    columns = {name: table[name] for name in table.names} if isinstance(table, Table) else {}
    if len(columns) > 1 and not options.get("columns"):
        raise InputError("say which column the function models, as in columns='d=length'")
    table = table if table.ndim < 2 or table.shape[1] > 1 else np.asarray(table).ravel()
    job = Job({})
    table = attach_role_columns(table, roles, options) if roles else table
    for keyword, value in options.items():
        job.set(keyword, value)
    columns |= {} if t is None else {"t": numbers(t, "t")}
    if "jacobian" in derivatives:
        derivatives["jacobian"] = bind_arguments(derivatives["jacobian"], names, len(values), columns)
    set_model(
        job, bind_arguments(function, names, len(values), columns), derivatives, names, values, len(table), seconds
    )
    job.load(table)
    return job


def create_nonlinear_job(model: Any, data: Any, t: Any, options: dict[str, Any]) -> Job:
    if callable(model):
        return create_function_job(model, data, t, options)
    if pop_role_arrays(t, options):
        raise InputError("with a formula, t and the sigmas are columns of the data; name them in columns")
    job = Job({"model": model} | options)
    job.load(data if isinstance(data, PATH_TYPES) or is_path_list(data) else convert_to_table(data))
    return job


def issue_warnings(messages: list[str]) -> None:
    """Issue the messages at the user's call, two frames above the caller."""
    for message in messages:
        warnings.warn(message, ResultWarning, stacklevel=4)


def list_batch_warnings(results: list[Result]) -> list[str]:
    """Return each distinct warning once, with the data sets that have it."""
    sets_by_message: dict[str, list[str]] = {}
    for index, result in enumerate(results):
        for message in result._get_messages(lib.vi_result_warning):  # The attribute would cache the verdict.
            sets_by_message.setdefault(message, []).append(str(index))
    messages = []
    for message, sets in sets_by_message.items():
        listed = ", ".join(sets[:MAX_LISTED_SETS] + ["..."] * (len(sets) > MAX_LISTED_SETS))
        messages.append(f"data set{'s' * (len(sets) > 1)} {listed}: {message}")
    return messages


def solve_job(job: Job, progress: Progress, has_several_sets: object) -> Any:
    job.run(progress, lib.vi_job_solve)
    call(lib.vi_job_assess, job.handle)
    if not has_several_sets:
        result = Result(job, 0, lib.vi_job_result(job.handle, 0))
        issue_warnings(result.warnings)
        return result
    results: list[Result] = []
    while handle := lib.vi_job_result(job.handle, len(results)):
        results.append(Result(job, len(results), handle))
    issue_warnings(list_batch_warnings(results))
    return Results(job, results)


def finish_study(job: Job) -> Study:
    study = Study(job)
    issue_warnings(study.warnings)
    return study


def solve(H: Any = None, d: Any = None, *, t: Any = None, progress: Progress = None, **options: Any) -> Any:
    """Solves d = Hx + noise, and returns a `Result`; with several data sets, their `Results`.

    H is a matrix, a sparse one, a linear operator or a file's name, or else `kernel` builds it from the coordinates
    `t`. It is not copied, so leave it unchanged while the result is in use. d is a vector, a column for each data set,
    a table, a file's name, a list of files, or an image with a data set in each voxel, of which `mask` leaves out
    those where it is True; NaN marks a missing datum. `sigma` and `noise_group` may be arrays with a value for each
    datum. The other options are the command line's, with underscores, and with arrays in place of files.
    """
    layout = None
    if getattr(d, "ndim", 0) > 2:
        d, layout = extract_voxels(d, options.pop("mask", None), np.shape(H)[:1] if t is None else (np.size(t),))
        options["each"] = True
    job = create_linear_job(H, d, t, options)
    results = solve_job(job, progress, options.get("each") or options.get("by") or is_path_list(d))
    if layout:
        results._voxel_layout = layout
    return results


def deconvolve(image: Any, psf: Any, *, mask: Any = None, progress: Progress = None, **options: Any) -> Result:
    """Removes the blur of a point-spread function from a signal, an image or a volume.

    `boundary` is "extend", "reflect", "periodic" or "zero". NaN, or True in `mask`, marks a pixel to leave out, and
    `sigma` may be an array. `channel_axis` is the axis of the colours. The result's vectors have the image's shape.
    The other options are those of `solve`.
    """
    if isinstance(image, PATH_TYPES) and options.get("channel_axis") is not None and mask is None:
        colour: Result = solve_job(create_linear_job(None, image, None, options | {"psf": psf}), progress, False)
        colour._image_shape = colour.shape
        return colour
    pixels = numbers(read(image) if isinstance(image, PATH_TYPES) else image, "the image")
    shape = pixels.shape
    for name, value in (("mask", mask), *options.items()):
        if name in PIXEL_OPTIONS and np.ndim(value) > 0 and np.shape(value) != shape:
            raise InputError(f"{name} has the shape {np.shape(value)}, but the image has {shape}")
    if not 0 < len(shape) <= 3 or pixels.size == 0:
        raise InputError(f"the image needs one to three dimensions and some pixels, but its shape is {shape}")
    options = {k: np.ravel(v) if k in PIXEL_OPTIONS and np.ndim(v) > 0 else v for k, v in options.items()}
    options |= {"psf": psf, "shape": shape if len(shape) > 1 else None}
    pixels = pixels if mask is None else np.where(mask, np.nan, pixels)
    result: Result = solve_job(create_linear_job(None, pixels.ravel(), None, options), progress, False)
    result._image_shape = shape
    return result


def fit(
    model: str | Callable[..., Any], data: Any, start: Any, *, t: Any = None, progress: Progress = None, **options: Any
) -> Any:
    """Fits a nonlinear model from `start`, and returns a `Result`; with `by` or a list of files, their `Results`.

    A formula such as "y ~ a*exp(-b*x)" names the columns of `data`: a mapping, a data frame or a file's name.
    A function returns a value for each datum. If its arguments include the names in `start`, it gets those by keyword,
    and its others from the columns or from `t`; otherwise it gets one array. `jacobian` is called in the same way,
    and returns a dense or sparse matrix or a linear operator. Instead, `jvp(x, v)` and `vjp(x, w)` may give products.
    """
    job = create_nonlinear_job(model, data, t, options | {"start": start})
    return solve_job(job, progress, (options.get("by") or is_path_list(data)) and not options.get("shared"))


def demo(name: str = "cauchy", *, progress: Progress = None, **options: Any) -> Result:
    """Solves a built-in problem. The result has its `truth`."""
    job = Job(options)
    job.open(lib.vi_job_demo, name.encode())
    result: Result = solve_job(job, progress, False)
    return result


def create_job(model: Any, data: Any, t: Any, options: dict[str, Any]) -> Job:
    return (create_nonlinear_job if "start" in options else create_linear_job)(model, data, t, options)


def compare(H: Any = None, d: Any = None, *, t: Any = None, progress: Progress = None, **options: Any) -> Study:
    """Ranks the models that lists of names for `noise`, `prior` and `correlation` make; by default, the noise families.

    The arguments are those of `solve`, or with `start` those of `fit`.
    """
    candidate_lists = [
        ffi.new("char[]", format_option_value(name, options.pop(name)).encode())
        if is_candidate_list(options.get(name))
        else ffi.NULL
        for name in ("noise", "prior", "correlation")
    ]
    job = create_job(H, d, t, options)
    job.run(progress, lib.vi_job_compare, (*candidate_lists, ffi.NULL))
    return finish_study(job)


def is_candidate_list(value: Any) -> bool:
    return "," in value if isinstance(value, str) else isinstance(value, (list, tuple)) and isinstance(value[0], str)


def sensitivity(H: Any = None, d: Any = None, *, t: Any = None, progress: Progress = None, **options: Any) -> Study:
    """Finds how far the answer moves with its assumptions. The arguments are those of `compare`, without lists."""
    job = create_job(H, d, t, options)
    job.run(progress, lib.vi_job_sensitivity)
    return finish_study(job)


def diagnose(*paths: str | os.PathLike[str], **options: Any) -> Study:
    """Tests anyone's chains for convergence, from a file for each."""
    job = Job(options)
    names = [ffi.new("char[]", os.fsencode(path)) for path in paths]
    job.open(lib.vi_job_diagnose, [*names, ffi.NULL])
    return finish_study(job)
