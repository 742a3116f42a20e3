"""The report's figures. Each function returns None if the study has no runs to draw."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox

from pft3a_fast.adapter import Options
from pft3a_fast.shifts import StreamKind
from pft3a_fast.study.candidates import DEFAULT, ORACLE, PAPER
from pft3a_fast.study.results import MODEL_KEYS, Results
from pft3a_fast.study.variants import SENSITIVITY_VALUES

_MAX_LEGEND_LINE_COUNT = 10  # the length of the colour cycle
_LEADER_LINE_STYLE = {"arrowstyle": "-", "color": "silver", "linewidth": 0.6, "shrinkA": 0}
# Candidate positions of a label, in points from its marker, nearest first.
_LABEL_OFFSETS = [(8, 0), (-8, 0), *((x, y * sign) for y in range(12, 90, 11) for x in (0, 8, -8) for sign in (1, -1))]


def plot_tradeoff(results: Results) -> Figure | None:
    """Plot each method's mean gain under a label shift, or else the natural one, against its worst loss elsewhere."""
    runs = results.comparison_runs
    streams = set(runs.stream)
    has_label_shift = StreamKind.LABEL_SHIFT in streams
    gain_stream = StreamKind.LABEL_SHIFT if has_label_shift else StreamKind.SHIFTED
    if gain_stream not in streams or len(streams) < 2:
        return None
    panels = runs.groupby(runs.backbone.mask(runs.torch, "neural network"), sort=False)
    colours = {needs: f"C{index}" for index, needs in enumerate(runs.needs[runs.method != ORACLE].unique())}
    figure = Figure((2.6 + 4.4 * len(panels), 4.6), layout="constrained")
    panel_axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    labels = []
    for axes, (title, panel_runs) in zip(panel_axes, panels, strict=True):
        labels += _draw_methods(axes, panel_runs, gain_stream, colours)
        axes.set(title=title, xmargin=0.15, ymargin=0.12)
        axes.grid(alpha=0.25)
    panel_axes[0].set_ylabel(f"mean gain under a {'label' if has_label_shift else 'natural'} shift, in points")
    figure.supxlabel("worst loss of accuracy on any other stream, in points", fontsize="medium")
    handles = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours.values()]
    figure.legend(handles, colours, title="what a method needs", loc="outside right center", frameon=False)
    _position_labels(figure, labels)
    return figure


def _draw_methods(axes: Axes, runs: pd.DataFrame, gain_stream: StreamKind, colours: dict[str, str]) -> list[Annotation]:
    """Draw a marker for each method and a line for the oracle, and return the markers' labels."""
    labels = []
    for (method, needs), method_runs in runs.groupby(["method", "needs"], sort=False):
        is_gain_stream = method_runs.stream == gain_stream
        mean_gain = method_runs.gain[is_gain_stream].mean()
        worst_loss = max(0, -method_runs.gain[~is_gain_stream].min())
        if method == ORACLE:
            axes.axhline(mean_gain, color="grey", linestyle="--", linewidth=1)
            axes.annotate("oracle", (0.5, mean_gain), xycoords=axes.get_yaxis_transform(), va="bottom")
            continue
        is_default = method.startswith(DEFAULT) and method != PAPER
        marker, size, font_weight = ("*", 110, "bold") if is_default else ("o", 25, "normal")
        axes.scatter(worst_loss, mean_gain, s=size, c=colours[needs], marker=marker, zorder=3)
        label = axes.annotate(
            method, (worst_loss, mean_gain), (0, 0), textcoords="offset points", arrowprops=_LEADER_LINE_STYLE
        )
        label.set(fontsize=8, color=colours[needs], weight=font_weight, va="center")
        labels.append(label)
    return labels


def _position_labels(figure: Figure, labels: list[Annotation]) -> None:
    """Move each label to the nearest offset at which it overlaps no marker and no earlier label."""
    figure.draw_without_rendering()
    occupied = [Bbox([label.axes.transData.transform(label.xy)] * 2).padded(5) for label in labels if label.axes]
    for label in labels:
        for x, y in _LABEL_OFFSETS:
            label.set(position=(x, y), ha="left" if x > 0 else "right" if x else "center")
            box = Text.get_window_extent(label).padded(1)  # without the leader line
            is_inside = label.axes and all(label.axes.bbox.contains(*corner) for corner in box.corners())
            if is_inside and not box.count_overlaps(occupied):
                break
        occupied.append(box)


def plot_sensitivity(results: Results) -> Figure | None:
    points = results.tabulate_sensitivity()
    if points.empty:
        return None
    methods = points.method.unique()
    figure = Figure((11, 1 + 2.6 * len(methods)), layout="constrained")
    axes_grid = figure.subplots(len(methods), len(SENSITIVITY_VALUES), sharey="row", squeeze=False)
    for axes_row, method in zip(axes_grid, methods, strict=True):
        axes_row[0].set_ylabel(f"{method}\naccuracy, against the fixed value")
        for axes, option in zip(axes_row, SENSITIVITY_VALUES, strict=True):
            default_value = getattr(Options(), option)
            sweep = points[(points.method == method) & (points.option == option)]
            curves = sweep.pivot(index="value", columns=MODEL_KEYS, values="accuracy")
            curves -= curves.loc[default_value]
            has_legend = curves.shape[1] <= _MAX_LEGEND_LINE_COUNT
            lines = axes.plot(curves, marker=".", linewidth=1, color=None if has_legend else "silver")
            (mean_line,) = axes.plot(curves.mean(axis=1), color="black", linewidth=2)
            axes.axvline(default_value, color="grey", linestyle=":")
            axes.set_xlabel(option)
    names = [" ".join(model) for model in curves.columns] if has_legend else ["one task and backbone"]
    handles = [mean_line, *lines[: len(names)]]
    figure.legend(handles, ["mean", *names], loc="outside lower center", ncols=4, frameon=False)
    return figure
