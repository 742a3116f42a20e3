"""Writes a study's results as JSON, and as one HTML page with its plots."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from pft3a_fast.study import plots
from pft3a_fast.study.metrics import FALSE_NEGATIVE_COST
from pft3a_fast.study.results import MODEL_KEYS, Results
from pft3a_fast.utils.files import PathLike, write_atomically

RESULTS_NAME = "results.json"
REPORT_NAME = "report.html"

_PAGE_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Test-time adaptation study</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 75em; margin: 2em auto; padding: 0 1em }
p { max-width: 50em } img { max-width: 100% } summary { cursor: pointer }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: 0.15em 0.7em; white-space: nowrap; text-align: right; border-bottom: 1px solid #ddd }
tbody th { text-align: left; font-weight: normal; vertical-align: top }
</style>
<h1>Test-time adaptation study</h1>
"""
_INTRODUCTION = """Each method serves each stream once, from the same source model. The shifted stream comes from the
target domain, and the unshifted one from held-out rows of the source, from which the synthetic shifts are made. The
oracle sees the rows without the injected fault, and knows their class proportions. a ± b is the mean and standard
deviation over seeds; a / b is the mean and the worst change from the unadapted model, over tasks, backbones and
seeds."""
_CALIBRATION_CAPTION = f"""Means over the label shifts that pft3a_rows detected. The calibration error is the gap
between confidence and accuracy, in points. The cost is per 100 rows, for a user who pays {FALSE_NEGATIVE_COST} for
missing the last class and 1 for any other error, and who decides by the probabilities."""
_BATCH_CAPTION = "The change in accuracy, as the mean and the worst over single batches."
_THRESHOLD_CAPTION = f"""A model with class weights flags the rows above a fixed threshold, which minimises its cost on
the source rows. Recall is in points. Cost is per 100 rows, at {FALSE_NEGATIVE_COST} for a miss and 1 for a false alarm;
lower is better."""
_TASKS_CAPTION = """Label shift is the total variation between the two priors. Feature shift is the AUC of boosted trees
that tell target rows from source rows, so 0.5 is none. Mean shift is how far a column's mean moves, on average, in the
source's standard deviations."""
_TIME_CAPTION = "On the first task: the median time of a batch, update included, and the peak memory that serving adds."
_SENSITIVITY_CAPTION = """Accuracy on shifted streams with one option changed. The best is chosen with the target's
labels, so the gap overstates what tuning one option could add."""


def write_report(results: Results, output_directory: PathLike) -> Path:
    """Write `results`, the plots and the page to `output_directory`, and return the page's path."""
    directory = Path(output_directory)
    results.save(directory / RESULTS_NAME)
    with matplotlib.rc_context({"text.parse_math": False}):  # a $ in a task's name is literal
        page = "\n".join([_PAGE_HEAD, *_render_sections(results, directory)])
    with write_atomically(directory / REPORT_NAME) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return directory / REPORT_NAME


def _render_sections(results: Results, directory: Path) -> Iterator[str]:
    settings = results.settings | {"seeds": results.frame.seed.nunique()}
    yield f"<p>{html.escape(', '.join(f'{name}: {value}' for name, value in settings.items()))}</p>"
    yield f"<p>{_INTRODUCTION}</p>"
    for name, group in results.split_by_group().items():
        yield from _render_group(name, group, directory)
    yield "<h1>Details</h1>"
    yield _render_section("Tasks", _TASKS_CAPTION, results.tabulate_tasks())
    yield _render_section("Time and memory", _TIME_CAPTION, results.tabulate_time_and_memory())
    yield _render_section("Sensitivity", _SENSITIVITY_CAPTION, results.tabulate_tuning_gap())
    yield _render_figure(plots.plot_sensitivity(results), directory / "sensitivity.png")
    yield "<h2>All metrics</h2><p>F1 and AUC are those of class 1, or with more classes the mean over them.</p>"
    tables = {", ".join(model): results.tabulate_metrics(*model) for model in results.frame.groupby(MODEL_KEYS).groups}
    tables["Estimated and true class proportions"] = results.tabulate_priors()
    for title, table in tables.items():
        yield f"<details><summary>{html.escape(title)}</summary>{_render_table(table)}</details>"


def _render_group(name: str, group: Results, directory: Path) -> Iterator[str]:
    plot_path = directory / f"tradeoff_{re.sub('[^a-z0-9]+', '_', name.lower())}.png"
    yield f"<h1>{html.escape(name.capitalize())}</h1>"
    yield _render_section("Accuracy", "In percent over all streams; then its change on each kind.", group.ranking())
    yield _render_figure(plots.plot_tradeoff(group), plot_path)
    yield _render_section("Ordered streams", _BATCH_CAPTION, group.tabulate_batch_changes())
    yield _render_section("Rare positives", _THRESHOLD_CAPTION, group.tabulate_threshold_changes())
    yield _render_section("Balanced accuracy", "Its change, in points.", group.tabulate_changes("balanced_accuracy"))
    yield _render_section("Log loss", "Its change; lower is better.", group.tabulate_changes("log_loss"))
    yield _render_section("Calibration under a label shift", _CALIBRATION_CAPTION, group.tabulate_calibration())
    yield _render_section("Ablation", "The change in accuracy, with one component removed.", group.tabulate_ablation())
    yield _render_section("The peers' learning rates", "The change in accuracy.", group.tabulate_learning_rates())


def _render_section(title: str, caption: str, table: pd.DataFrame) -> str:
    return "" if table.empty else f"<h2>{title}</h2><p>{caption}</p>{_render_table(table)}"


def _render_table(table: pd.DataFrame) -> str:
    return table.to_html(border=0, na_rep="", index_names=False, escape=True)


def _render_figure(figure: Figure | None, path: Path) -> str:
    """Save `figure` to `path`, and return the element that shows it."""
    if figure is None:
        return ""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
    return f'<img src="{path.name}" alt="Plot of the {path.stem}">'
