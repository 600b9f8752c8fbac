"""Ill-posed problems, with error bars and no parameter to tune."""

from typing import TYPE_CHECKING, Any

from ._commands import compare, deconvolve, demo, diagnose, fit, sensitivity, solve
from ._library import InputError, NumericError, ResultWarning, decode_c_string, lib
from ._result import Result, Results, Study, Summary
from ._table import Table, read

if TYPE_CHECKING:
    from ._regressor import Regressor as Regressor

__version__ = decode_c_string(lib.vi_version())
__all__ = [
    "InputError",
    "NumericError",
    "Result",
    "ResultWarning",
    "Results",
    "Study",
    "Summary",
    "Table",
    "compare",
    "deconvolve",
    "demo",
    "diagnose",
    "fit",
    "read",
    "sensitivity",
    "solve",
]


def __getattr__(name: str) -> Any:
    if name != "Regressor":
        raise AttributeError(f"module 'varinv' has no attribute {name!r}")
    from ._regressor import Regressor  # It needs scikit-learn.

    return Regressor
