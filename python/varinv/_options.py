"""Converts keyword arguments to the library's options."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from ._library import InputError, lib

# The options that take an array where the command line names a file.
ARRAY_ROLES = {
    "grid": lib.VI_GRID,
    "prior": lib.VI_PRIOR_MATRIX,
    "prior_mean": lib.VI_PRIOR_MEAN,
    "extra": lib.VI_EXTRA,
    "functional": lib.VI_FUNCTIONALS,
    "correlation": lib.VI_COVARIANCE,
    "lower": lib.VI_LOWER_BOUNDS,
    "upper": lib.VI_UPPER_BOUNDS,
    "t2": lib.VI_POINTS2,
    "grid2": lib.VI_GRID2,
    "points": lib.VI_NODES,
    "cell_weights": lib.VI_CELL_WEIGHTS,
    "irf": lib.VI_IRF,
    "start": lib.VI_START,
}
SEPARATORS = {"shape": "x", "size": "x", "spacing": "x", "area": ":", "bounds": ":", "predict": ":"}


@cache
def to_option_name(keyword: str) -> bytes:
    return keyword.rstrip("_").replace("_", "-").encode()


def is_array(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return not (value and isinstance(value[0], str))
    return bool(np.ndim(value) > 0)


def format_option_value(keyword: str, value: Any) -> str:
    """Return the command line's syntax: (16, 16) is 16x16, and {"K": (0, None)} is K=0:."""
    if isinstance(value, (str, os.PathLike)):
        return os.fspath(value)
    if isinstance(value, (bool, np.bool_)):
        return "true" if value else "false"
    if isinstance(value, Mapping):
        return ",".join(f"{name}={format_option_value(keyword, item)}" for name, item in value.items())
    if keyword == "predict" and np.ndim(value) > 0 and not isinstance(value, tuple):
        raise InputError("predict takes a number for each variable, or a tuple (first, last, count)")
    if isinstance(value, (list, tuple)) or np.ndim(value) > 0:
        nested = any(np.ndim(item) > 0 for item in value)
        return ("," if nested else SEPARATORS.get(keyword, ",")).join(
            format_option_value(keyword, item) for item in value
        )
    return "" if value is None else repr(float(value)).removesuffix(".0")
