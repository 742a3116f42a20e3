"""Plots a `Report`: verdicts, class proportions, changed predictions and accuracy. Matplotlib is imported lazily."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pft3a_fast.tables.columns import format_names
from pft3a_fast.tables.report import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PLOTTED_CLASSES = 4
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "adapted": {"color": "#0072b2", "linewidth": 2, "zorder": 3},
    "unadapted": {"color": "#d55e00", "linewidth": 1.5, "linestyle": "--", "zorder": 4},
    "true": {"color": "#999999", "linewidth": 1},
}
_VERDICT_COLORS = {"none": "#bbbbbb", "label shift": "#009e73", "broken columns": "#cc79a7", "other": "#e69f00"}


def check_plot_path(path: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"the plot's name must end in an image format such as .png, .svg or .pdf, got {path}")


def draw_report(report: Report, source_prior: list[float], title: str) -> "Figure":
    from matplotlib.figure import Figure

    class_indices = _select_classes(report)
    panel_count = len(class_indices) + 1 + bool(report.labeled_row_count)
    figure = Figure(figsize=(9, 1.8 + 2 * panel_count), layout="constrained")
    figure.suptitle(title, parse_math=False)
    verdict_axes, *panels = figure.subplots(1 + panel_count, sharex=True, height_ratios=[0.4] + [1] * panel_count)
    _draw_verdicts(verdict_axes, report)
    for axes, class_index in zip(panels, class_indices, strict=False):
        _draw_class_proportions(axes, report, class_index, source_prior[class_index])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    _draw_changed_predictions(panels[len(class_indices)], report)
    if report.labeled_row_count:
        _draw_accuracy(panels[-1], report)
    panels[-1].set_xlabel(f"rows, in windows of {report.window_size:,}")
    return figure


def _select_classes(report: Report) -> list[int]:
    """Return the positive class of a binary model, or else the classes whose predicted proportion changed most."""
    if len(report.classes) == 2:
        return [1]
    changes = np.abs(report.get_counter("adapted predicted") - report.get_counter("unadapted predicted")).sum(0)
    return sorted(np.argsort(-changes, kind="stable")[:_MAX_PLOTTED_CLASSES].tolist())


def _count_rows(report: Report) -> np.ndarray:
    return report.get_counter("adapted predicted").sum(1)


def _count_labeled_rows(report: Report) -> np.ndarray:
    """Return the count per window, with NaN instead of 0 so that a ratio leaves a gap in the plot."""
    counts = report.get_counter("true").sum(1)
    return np.where(counts > 0, counts, np.nan)


def _draw_verdicts(axes: "Axes", report: Report) -> None:
    verdicts = list(report.compute_verdict_proportions())
    for y, verdict in enumerate(verdicts):
        bars = [(start, stop - start) for name, start, stop in report.verdict_intervals if name == verdict]
        axes.broken_barh(bars, (y - 0.4, 0.8), color=_VERDICT_COLORS.get(verdict, "#eeeeee"))
    axes.set_yticks(range(len(verdicts)), verdicts)
    repairs = f"; repaired {format_names(report.repaired_columns, 4)}" if report.repaired_columns else ""
    _style_axes(axes, f"Shift{repairs}")


def _draw_class_proportions(axes: "Axes", report: Report, class_index: int, source_proportion: float) -> None:
    series = {
        method: report.get_counter(f"{method} predicted")[:, class_index] / _count_rows(report)
        for method in report.methods
    }
    if report.labeled_row_count:
        series["true"] = report.get_counter("true")[:, class_index] / _count_labeled_rows(report)
    _draw_series(axes, report, f"Proportion of rows in class {report.classes[class_index]}", series)
    axes.axhline(source_proportion, color="black", linewidth=1, linestyle=":", label="in training")
    axes.set_ylim(bottom=0)


def _draw_changed_predictions(axes: "Axes", report: Report) -> None:
    proportions = report.get_counter("changed").sum(1) / _count_rows(report)
    _draw_series(axes, report, "Predictions that adaptation changed", {"adapted": proportions})
    axes.set_ylim(0, max(0.01, 1.1 * proportions.max(initial=0)))


def _draw_accuracy(axes: "Axes", report: Report) -> None:
    summary = ", ".join(f"{report.compute_scores(method)['accuracy']:.1%} {method}" for method in report.methods)
    labeled_counts = _count_labeled_rows(report)
    series = {method: report.get_counter(f"{method} correct").sum(1) / labeled_counts for method in report.methods}
    _draw_series(axes, report, f"Accuracy: {summary}", series)


def _draw_series(axes: "Axes", report: Report, title: str, series: dict[str, np.ndarray]) -> None:
    from matplotlib.ticker import EngFormatter, PercentFormatter

    edges = np.concatenate([[0], _count_rows(report).cumsum()])
    for name, proportions in series.items():
        axes.stairs(proportions, edges, baseline=None, label=name, **_LINE_STYLES[name])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _style_axes(axes, title)


def _style_axes(axes: "Axes", title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0)
