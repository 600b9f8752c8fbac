"""Plots a result with Matplotlib. The report has the full set of figures."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import pyplot

if TYPE_CHECKING:
    from ._result import Result

BLUE, RED, GREY = "#0072b2", "#d55e00", "#737373"


def plot_solution(result: "Result", axes: Any) -> None:
    interval = f"{100 * result.level:g}% interval"
    if result.names and len(result.names) <= 12:
        axes.vlines(result.names, result.lower, result.upper, color=BLUE, label=interval)
        axes.plot(result.names, result.mean, "o", color=BLUE, label="mean")
        return
    axes.fill_between(result.x, result.lower, result.upper, color=BLUE, alpha=0.24, linewidth=0, label=interval)
    axes.plot(result.x, result.mean, color=BLUE, label="mean")
    if result.truth is not None:
        axes.plot(result.x, result.truth, "k--", label="truth")


def plot_fit(result: "Result", axes: Any) -> None:
    t = result.rows if result.t is None else result.t
    order, is_outlier = np.argsort(t), np.isin(result.rows, result.outliers)
    for part in (np.real, np.imag)[: 1 + np.iscomplexobj(result.data)]:
        data, label_prefix = part(result.data), "" if part is np.real else "_"  # A leading _ hides a label.
        axes.plot(t, data, ".", color=GREY, markersize=4, label=label_prefix + "data")
        axes.plot(t[order], part(result.fitted)[order], color=BLUE, label=label_prefix + "fit")
        if is_outlier.any():
            axes.plot(
                t[is_outlier], data[is_outlier], "o", color=RED, fillstyle="none", label=label_prefix + "outliers"
            )


def plot(result: "Result", labels: list[str], logarithmic: list[bool], axes: Any) -> Any:
    left, right = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")[1] if axes is None else axes
    if len(result.shape) > 1:
        for panel, values, label in ((left, result.mean, labels[1]), (right, result.sd, "sd")):
            image = values.reshape(-1, *result.shape[-2:])
            panel.figure.colorbar(panel.imshow(image[len(image) // 2]), ax=panel, label=label)
        return left.figure
    plot_solution(result, left)
    plot_fit(result, right)
    for panel, k in ((left, 0), (right, 2)):
        panel.set_xlabel(labels[k], parse_math=False)
        panel.set_ylabel(labels[k + 1], parse_math=False)
        panel.set(
            **{
                scale: "log"
                for scale, is_logarithmic in zip(("xscale", "yscale"), logarithmic[k:], strict=False)
                if is_logarithmic
            }
        )
        panel.legend(frameon=False)
    return left.figure
