"""The result classes. Their attributes are computed on first access.

Pickles refer to the classes of this module by name, and store the attributes by name.
"""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ._job import ALL_RESULTS_INDEX, Job
from ._library import DOUBLES, Array, InputError, copy_of, decode_c_string, ffi, lib, rewrite_option_names, view
from ._voxels import VoxelLayout

Value = TypeVar("Value")
Path = str | os.PathLike[str]

STACKED_VECTORS = ("mean", "sd", "lower", "upper", "fitted", "fitted_sd", "loo_residual", "data")
STACKED_SCALARS = ("converged", "dof", "log_evidence")
STACKED_SUMMARIES = ("derived", "hyper", "params")
PRINT_FORMATS = {"summary": lib.VI_PRINT_SUMMARY, "json": lib.VI_PRINT_JSON}


class Summary(NamedTuple):
    """The posterior summary of one scalar. A statistic that does not exist is NaN."""

    mean: float
    sd: float
    lower: float
    median: float
    upper: float


class Check(NamedTuple):
    """A posterior predictive check of the residuals."""

    statistic: float
    passed: bool


class Verdict(NamedTuple):
    level: str
    caveat: str | None
    checks: dict[str, Check]


class lazy_property(Generic[Value]):
    """functools.cached_property, without the lock that makes all results take turns before Python 3.12."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self.name] = self.compute(instance)
        return value


def to_summary(item: Any) -> Summary:
    return Summary(item.mean, item.sd, item.lower, item.median, item.upper)


def make_vector_property(role: int) -> lazy_property[Array]:
    return lazy_property(lambda result: result._get_vector(role).reshape(result._image_shape))


def make_info_property(name: str) -> lazy_property[Any]:
    return lazy_property(lambda result: getattr(result._info, name))


def make_text_property(name: str) -> lazy_property[str]:
    return lazy_property(lambda result: decode_c_string(getattr(result._info, name)))


class Output:
    """The base of what can be printed and saved. A pickle holds its summary and its JSON as text."""

    _index = ALL_RESULTS_INDEX
    _optional_job: Job | None = None
    _pickled_texts: dict[str, str] = {}

    @property
    def _job(self) -> Job:
        if self._optional_job is None:
            raise InputError("a result that was pickled keeps its values, but cannot compute more")
        return self._optional_job

    def _get_text(self, name: str) -> str:
        if name in self._pickled_texts:
            return self._pickled_texts[name]
        return self._job.text(self._index, PRINT_FORMATS[name])

    def __getstate__(self) -> dict[str, Any]:
        if self._optional_job is None:
            return dict(vars(self))
        return self._get_values() | {"_pickled_texts": {name: self._get_text(name) for name in PRINT_FORMATS}}

    def _get_values(self) -> dict[str, Any]:
        """Return the attributes to pickle: all but the handles."""
        return {name: value for name, value in vars(self).items() if name not in ("_optional_job", "_handle", "_info")}

    def summary(self) -> str:
        """Return the text that the command line prints."""
        return rewrite_option_names(self._get_text("summary"))

    def to_dict(self) -> Any:
        """Return what --json prints. Its rows count from 1."""
        return json.loads(self._get_text("json"))

    def report(self, path: Path = "report.html", **labels: str) -> None:
        """Writes one self-contained page. The labels are `title`, `x_label`, `y_label`, `t_label` and `d_label`."""
        self._job.write(self._index, labels, lib.vi_job_report, path)

    def save(self, folder: Path, **labels: str) -> None:
        """Writes all that --out does: the report, its figures as SVG, and the tables and arrays."""
        self._job.write(self._index, labels, lib.vi_job_save, folder, ffi.NULL)


class Result(Output):
    """The posterior for one data set. Rows count from 0."""

    mean = make_vector_property(lib.VI_MEAN)
    sd = make_vector_property(lib.VI_SD)
    lower = make_vector_property(lib.VI_LOWER)
    upper = make_vector_property(lib.VI_UPPER)
    x = make_vector_property(lib.VI_PLACES)
    widths = make_vector_property(lib.VI_CELL_WIDTHS)
    fitted = make_vector_property(lib.VI_FITTED)
    fitted_sd = make_vector_property(lib.VI_FITTED_SD)
    loo_residual = make_vector_property(lib.VI_LOO_RESIDUAL)
    w = make_vector_property(lib.VI_LATENT_W)
    z = make_vector_property(lib.VI_LATENT_Z)
    method = make_text_property("method")
    noise = make_text_property("noise")
    prior = make_text_property("prior")
    engine = make_text_property("engine")
    # A pickle from before --device has no such attribute.
    device = lazy_property(
        lambda result: "cpu" if result._optional_job is None else decode_c_string(result._info.device)
    )
    scale_model = lazy_property(
        lambda result: "none" if result._optional_job is None else decode_c_string(result._info.scale_model)
    )
    converged = make_info_property("converged")
    correlated = make_info_property("correlated")
    iterations = make_info_property("iterations")
    dof = make_info_property("dof")
    log_evidence = make_info_property("log_evidence")
    level = make_info_property("level")
    sd_error = make_info_property("sd_error")
    _extra_count = make_info_property("extra_count")
    _image_shape: tuple[int, ...] = (-1,)

    def __init__(self, job: Job, index: int, handle: Any) -> None:
        self._optional_job = job
        self._index = index
        self._handle = handle
        self._info = lib.vi_result_info(handle)

    def _get_vector(self, role: int) -> Array:
        if role == lib.VI_MEAN or (role == lib.VI_SD and self.engine != "vamp"):
            values = (lib.vi_result_sd if role else lib.vi_result_mean)(self._handle)
            return view(values, self._info.unknown_count).copy()
        out = ffi.new("double **")
        self._job.ask(lib.vi_result_vector, self._handle, role, out)
        if role < lib.VI_FITTED:
            return view(out[0], self._info.unknown_count).copy()
        return self._unstack_complex(view(out[0], self._info.data_count))

    def _get_data_set(self) -> Any:
        return lib.vi_job_data_set(self._job.handle, self._index)

    def _unstack_complex(self, values: Array) -> Array:
        """Return a copy, in which the stacked real and imaginary parts of complex data are joined."""
        return values.reshape(2, -1).T.copy().view(complex).ravel() if self._get_data_set().stacked else values.copy()

    def _get_list(self, function: Any, kind: str) -> tuple[Any, int]:
        items, count = ffi.new(f"{kind} **"), ffi.new("size_t *")
        self._job.ask(function, self._handle, items, count)
        return items[0], count[0]

    def _get_summaries(self, function: Any) -> dict[str, Summary]:
        items, count = self._get_list(function, "vi_summary")
        return {decode_c_string(items[k].name): to_summary(items[k]) for k in range(count)}

    def _get_messages(self, function: Any) -> list[str]:
        messages: list[str] = []
        while message := function(self._handle, len(messages)):
            messages.append(rewrite_option_names(decode_c_string(message)))
        return messages

    def _compute_matrix(self, shape: tuple[int, int], function: Any, *arguments: object) -> Array:
        job, out = self._job, np.empty(shape)
        job.ask(function, self._handle, *arguments, ffi.from_buffer(DOUBLES, out))
        return out

    @lazy_property
    def map_estimate(self) -> Array:
        """The posterior mode, at the posterior medians of the hyperparameters."""
        out = ffi.new("double **")
        self._job.ask(lib.vi_result_map_estimate, self._handle, out)
        return view(out[0], self._info.unknown_count).reshape(self._image_shape).copy()

    @lazy_property
    def x2(self) -> Array | None:
        """For a kernel with two axes, each unknown's position along the second."""
        out = ffi.new("double **")
        if self._optional_job is not None:  # A pickle may be from before this attribute.
            self._job.ask(lib.vi_result_second_positions, self._handle, out)
        return view(out[0], self._info.unknown_count).copy() if out[0] else None

    @lazy_property
    def name(self) -> str | None:
        """The name of the data set, with `each` or `by`."""
        data_set = self._get_data_set()
        return decode_c_string(data_set.name) if data_set.name else None

    @lazy_property
    def failure(self) -> str | None:
        """The reason why this data set of a series failed. Its values are then NaN."""
        reason = self._optional_job and lib.vi_result_failure(self._handle)
        return rewrite_option_names(decode_c_string(reason)) if reason else None

    @lazy_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the unknowns as an array."""
        return tuple(self._info.shape[0 : self._info.axes])

    @lazy_property
    def data(self) -> Array:
        return self._unstack_complex(copy_of(self._get_data_set().data).ravel()).reshape(self._image_shape)

    @lazy_property
    def t(self) -> Array | None:
        """The coordinates of the data, if they have any."""
        data_set = self._get_data_set()
        return view(data_set.t, self.data.size).copy() if data_set.t else None

    @lazy_property
    def rows(self) -> Array:
        """The row of the table that each datum came from."""
        data_set = self._get_data_set()
        return view(data_set.rows, self.data.size, np.intp).copy() if data_set.rows else np.arange(self.data.size)

    @lazy_property
    def truth(self) -> Array | None:
        """The true x of a demo."""
        truth = lib.vi_job_truth(self._job.handle)
        return copy_of(truth).reshape(self.mean.shape) if truth.values else None

    @lazy_property
    def outliers(self) -> Array:
        """The rows of the table that are outliers."""
        indices = view(*self._get_list(lib.vi_result_outliers, "size_t"), np.intp)
        return np.unique(self.rows[indices % self.data.size])

    @lazy_property
    def hyper(self) -> dict[str, Summary]:
        """Those that the model has of sigma, lambda, eta, nu, alpha, rho and gamma."""
        return self._get_summaries(lib.vi_result_hypers)

    @lazy_property
    def derived(self) -> dict[str, Summary]:
        return self._get_summaries(lib.vi_result_derived)

    @lazy_property
    def names(self) -> list[str] | None:
        """The names of a nonlinear model's parameters."""
        return [decode_c_string(name) for name in self._info.names[0 : self.mean.size]] if self._info.names else None

    @lazy_property
    def params(self) -> dict[str, Summary]:
        """A nonlinear model's parameters by name, without their medians."""
        statistics = zip(self.names or (), self.mean, self.sd, self.lower, self.upper, strict=False)
        return {
            name: Summary(*map(float, (mean, sd, lower, np.nan, upper))) for name, mean, sd, lower, upper in statistics
        }

    @lazy_property
    def prediction(self) -> dict[str, Any] | None:
        """With `predict`: the variables' values under "at", and the model's "mean", "sd", "lower" and "upper".

        "observation" has the same statistics for a new datum, which includes the noise.
        """
        found = lib.vi_result_prediction(self._handle)
        if not found:
            return None
        points = copy_of(found.points)
        values, observation = (
            dict(zip(Summary._fields, np.array([to_summary(item) for item in items[0 : len(points)]]).T, strict=True))
            for items in (found.values, found.observations)
        )
        at = {decode_c_string(found.names[v]): column for v, column in enumerate(points.T)}
        return {"at": at, "observation": observation, **values}

    @lazy_property
    def modes(self) -> list[tuple[float, Array]]:
        """The weight and the unknowns of each mode of a nonlinear model, if it has several."""
        if self._optional_job is None:  # A pickle from before this attribute.
            return []
        out = ffi.new("vi_mode **")
        count = lib.vi_result_modes(self._handle, out)
        return [(out[0][k].weight, view(out[0][k].x, self.mean.size).copy()) for k in range(count)]

    def parameter_correlation(self) -> Array:
        """The posterior correlation matrix of the unknowns."""
        covariance = self.cov()
        sd = np.sqrt(np.diag(covariance))
        return np.asarray(covariance / np.outer(sd, sd))

    @lazy_property
    def warnings(self) -> list[str]:
        return self._get_messages(lib.vi_result_warning)

    @lazy_property
    def verdict(self) -> Verdict | None:
        """The level "ok", "warning" or "failure", and the predictive checks."""
        if self._optional_job is None:  # A pickle from before this attribute.
            return None
        out = ffi.new("vi_verdict **")
        self._job.ask(lib.vi_result_verdict, self._handle, out)
        verdict = out[0]
        items = (verdict.checks[k] for k in range(verdict.check_count))
        checks = {decode_c_string(item.name): Check(item.statistic, item.passed) for item in items}
        caveat = decode_c_string(verdict.caveat) if verdict.caveat else None
        return Verdict(decode_c_string(verdict.name), caveat, checks)

    @lazy_property
    def reasons(self) -> list[str]:
        """The reasons for the automatic choices."""
        return self._get_messages(lib.vi_result_reason)

    @lazy_property
    def chains(self) -> dict[str, Array]:
        """If the result was sampled: the free hyperparameters and "x", each by chain and draw."""
        info = lib.vi_result_chains(self._handle)
        if not info:
            return {}
        draws = np.array([copy_of(lib.vi_result_chain(self._handle, k)) for k in range(info.count)])
        first = info.variable_count - self.mean.size - self._extra_count
        diagnoses, _ = self._get_list(lib.vi_result_diagnoses, "vi_diagnosis")
        unknowns = draws[..., first : first + self.mean.size]
        return {decode_c_string(diagnoses[k].name): draws[..., k] for k in range(first)} | {"x": unknowns}

    def cov(self, extras: bool = False) -> Array:
        """The unknowns' covariance; with `extras`, the coefficients of the extra columns follow them."""
        size = self.mean.size + extras * self._extra_count
        return self._compute_matrix((size, size), lib.vi_result_full_covariance if extras else lib.vi_result_covariance)

    def resolution(self) -> Array:
        """The matrix that maps a true x to the mean that its noise-free data would give."""
        return self._compute_matrix((self.mean.size,) * 2, lib.vi_result_resolution)

    def sample(self, count: int = 1000, seed: int = 1) -> Array:
        """Draws of the unknowns from the posterior, a row each."""
        draws = self._compute_matrix((count, self.mean.size), lib.vi_result_draws, count, seed)
        return draws.reshape(count, *self.mean.shape)

    def to_arviz(self, draws: int = 1000, seed: int = 1) -> Any:
        """The sampler's own chains; or if none ran, four chains of independent draws of the unknowns."""
        import arviz

        posterior = dict(self.chains) or {"x": self.sample(4 * draws, seed).reshape(4, draws, -1)}
        x = posterior.pop("x")
        named = zip(self.names, np.moveaxis(x, -1, 0), strict=True) if self.names else None
        posterior |= dict(named) if named else {"x": x.reshape(*x.shape[:2], *self.shape)}
        groups = {"posterior": posterior, "observed_data": {"d": self.data}}
        return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)

    def plot(self, axes: Any = None) -> Any:
        """Draws the solution and the fit with Matplotlib, on two given axes or in a new figure, which it returns."""
        from ._plot import plot

        return plot(self, *self._axis_styles, axes)

    @lazy_property
    def _axis_styles(self) -> tuple[list[str], list[bool]]:
        """The labels of x, the solution, t and the data; and whether each has a log scale."""
        data_set = self._get_data_set()
        return [decode_c_string(label) for label in data_set.labels], list(data_set.logarithmic)

    def _get_values(self) -> dict[str, Any]:
        names = [name for name, value in vars(Result).items() if isinstance(value, lazy_property)]
        return {name: getattr(self, name) for name in names} | super()._get_values()

    def __repr__(self) -> str:
        state = "" if self.converged else ", not converged"
        return f"<Result: {self.mean.size} unknowns, {self.method} with {self.noise} noise{state}>"


class Results(Output, Sequence[Result]):
    """A `Result` for each data set. `mean` and the other vectors have a column for each, as the data do.

    `derived`, `hyper` and `params` hold a `Summary` of arrays with a value for each set, which is NaN where a set lacks
    the quantity. For an image of voxels, all these arrays have the image's axes.
    """

    _voxel_layout: VoxelLayout | None = None

    def __init__(self, job: Job, items: list[Result]) -> None:
        self._optional_job, self._items = job, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, key: Any) -> Any:
        """By number, or by the data set's name."""
        return {item.name: item for item in self._items}[key] if isinstance(key, str) else self._items[key]

    def __getattr__(self, name: str) -> Any:
        if name in STACKED_SUMMARIES:
            value: Any = self._stack_summaries(name)
        elif name in STACKED_VECTORS or name in STACKED_SCALARS:
            value = self._stack([self._get_item_value(item, name) for item in self._items], name)
        elif name == "x":
            value = self._items[0].x
            if not all(np.array_equal(self._get_item_value(item, name), value) for item in self._items):
                raise AttributeError("the data sets have different grids; ask each one for 'x', or give grid")
        else:
            raise AttributeError(f"there are several results; ask each one for {name!r}")
        if name not in STACKED_VECTORS:
            vars(self)[name] = value
        return value

    @staticmethod
    def _get_item_value(item: Result, name: str) -> Any:
        """Return an attribute without caching it in the item, which would double a large batch's memory."""
        return vars(item)[name] if name in vars(item) else getattr(Result, name).compute(item)

    def _stack(self, values: list[Any], name: str) -> Array:
        shapes = {np.shape(value) for value in values if np.size(value)}  # An unreadable file has no data.
        if len(shapes) > 1:
            raise ValueError(f"{name} differs in length between the data sets; ask each one for it")
        shape = shapes.pop()
        stacked = np.stack([value if np.size(value) else np.full(shape, np.nan) for value in values], axis=-1)
        return self._voxel_layout.scatter(stacked) if self._voxel_layout else stacked

    def _stack_summaries(self, name: str) -> dict[str, Summary]:
        tables: dict[str, Array] = {}
        for index, item in enumerate(self._items):
            for key, summary in self._get_item_value(item, name).items():
                if key not in tables:
                    tables[key] = np.full((len(Summary._fields), len(self)), np.nan)
                tables[key][:, index] = summary
        layout = self._voxel_layout
        return {key: Summary(*(map(layout.scatter, table) if layout else table)) for key, table in tables.items()}

    def __repr__(self) -> str:
        return f"<Results: {len(self)} data sets>"


class Study(Output):
    """What `compare`, `sensitivity` or `diagnose` found. `to_dict` gives the statistics."""

    def __init__(self, job: Job) -> None:
        self._optional_job = job
        self.converged: bool = lib.vi_job_converged(job.handle)
        self.results: dict[str, Result] = {}
        """By the model's label; with several data sets, those of the first."""
        self.choice: str | None = None
        """The label of the model to choose, or of the variant that moves the mean most."""
        if study := lib.vi_job_study(job.handle, 0):
            found = lib.vi_study_findings(study)
            for k, variant in enumerate(found.variants[0 : found.count]):
                self.results[decode_c_string(variant.label)] = Result(job, k, variant.result)
            self.choice = decode_c_string(found.variants[found.choice].label)
        lines = job.text(ALL_RESULTS_INDEX, lib.VI_PRINT_WARNINGS).splitlines()
        self.warnings = [rewrite_option_names(line.removeprefix("varinv: warning: ")) for line in lines]
        """Those of the study, and of each of its models."""

    def __repr__(self) -> str:
        return self.summary()
