"""A study's records, and the tables that are derived from them."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import pandas as pd

from pft3a_fast.adapter import Options
from pft3a_fast.shifts import RARE_POSITIVE_STREAMS, StreamKind
from pft3a_fast.study.candidates import CALIBRATED, DEFAULT, METHODS, ORACLE, UNADAPTED, WITH_LABELLED_ROWS, WITH_ROWS
from pft3a_fast.study.variants import ABLATIONS, LEARNING_RATE_VARIANTS, SENSITIVITY_VALUES, SWEEP_VARIANTS, Variant
from pft3a_fast.utils.files import PathLike, write_atomically

MODEL_KEYS = ["task", "backbone"]
_STREAM_KEYS = [*MODEL_KEYS, "seed", "stream", "batch"]
_METRICS = ["accuracy", "balanced_accuracy", "f1", "auc", "log_loss"]
_CALIBRATION_METRICS = ["brier", "calibration_error", "cost"]
_THRESHOLD_METRICS = {"threshold_recall": "recall", "threshold_cost": "cost"}
_LOWER_IS_BETTER = {"log_loss", "threshold_cost"}
_RECORD_DEFAULTS = {
    "group": "tasks",
    "torch": True,
    "batch": 0,  # differs only in the result of _expand_batches
    **dict.fromkeys(["needs", "verdict", "batch_accuracies", *_CALIBRATION_METRICS, *_THRESHOLD_METRICS]),
}
_SUMMARY_METHODS = {
    DEFAULT: "no source data",
    WITH_ROWS: "source rows",
    WITH_LABELLED_ROWS: "labelled source rows",
    CALIBRATED: "calibrated output",
    ORACLE: "oracle",
}
_SUMMARY_STREAMS = {
    StreamKind.LABEL_SHIFT: "label shift",
    StreamKind.WRONG_UNIT: "broken column",
    StreamKind.PARTIAL_FAULT: "partial fault",
    StreamKind.SENTINEL: "sentinel",
    StreamKind.SENSOR_FAULT: "sensor fault",
    StreamKind.NOISE: "noise",
    StreamKind.SHIFTED: "natural shift",
    StreamKind.CHRONOLOGICAL: "time order",
    StreamKind.SEASONAL: "seasonal column",
    StreamKind.GROWING: "growing column",
    StreamKind.SELECTED: "selected rows",
    StreamKind.UNSHIFTED: "no shift",
    StreamKind.RARE_UNSHIFTED: "rare positives",
    StreamKind.RARE_TRIPLED: "rare positives tripled",
}
_FORMAT = "pft3a study"
_FORMAT_VERSION = 1


@dataclasses.dataclass
class Results:
    """The runs of a study. Tables give each pair of task and backbone the same weight.

    `a ± b` is the mean and standard deviation over seeds. `a / b` is the mean and the worst change from the unadapted
    model, over tasks, backbones and seeds.
    """

    settings: dict[str, Any]
    tasks: list[dict[str, Any]]
    runs: list[dict[str, Any]]  # one for each task, backbone, seed, variant and stream

    def save(self, path: PathLike) -> None:
        with write_atomically(path) as temporary_path:
            content = {"format": _FORMAT, "version": _FORMAT_VERSION, **dataclasses.asdict(self)}
            temporary_path.write_text(json.dumps(content, indent=1, allow_nan=False))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        content = json.loads(Path(path).read_bytes())
        if not isinstance(content, dict) or content.get("format") != _FORMAT or content["version"] > _FORMAT_VERSION:
            raise ValueError(f"{path} must hold the results of a study, in format version {_FORMAT_VERSION} or less")
        return cls(content["settings"], content["tasks"], content["runs"])

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """The runs, with `gain` in points of accuracy, and `name`, which includes a backbone that is not torch's."""
        frame = pd.DataFrame([_RECORD_DEFAULTS | run for run in self.runs])
        frame = frame.astype(dict.fromkeys([*_METRICS, *_CALIBRATION_METRICS, *_THRESHOLD_METRICS, "peak_mb"], float))
        default_needs = frame.method.map({name: candidate.needs for name, candidate in METHODS.items()})
        return frame.assign(
            gain=_compute_change(frame, "accuracy"),
            name=frame.variant.where(frame.torch, frame.variant + " on " + frame.backbone),
            needs=frame.needs.where(frame.needs.notna(), default_needs),
        )

    @property
    def accuracy_runs(self) -> pd.DataFrame:
        """The runs on the streams that are scored by accuracy."""
        return self.frame[~self.frame.stream.isin(RARE_POSITIVE_STREAMS)]

    @property
    def comparison_runs(self) -> pd.DataFrame:
        """The `accuracy_runs` of the methods with their default options."""
        return self.accuracy_runs.query("option == ''")

    def split_by_group(self) -> dict[str, Self]:
        return {
            group: dataclasses.replace(self, runs=[self.runs[index] for index in indices])
            for group, indices in self.frame.groupby("group").indices.items()
        }

    def ranking(self) -> pd.DataFrame:
        """Return the methods, sorted by mean accuracy over all streams, with their gain on each kind of stream."""
        runs = self.comparison_runs
        methods = runs.groupby("name").agg({"torch": "first", "accuracy": "mean", "needs": "first"})
        methods = methods.sort_values(["torch", "accuracy"], ascending=False)
        table = methods[["needs"]].assign(accuracy=_format_mean_and_deviation(runs, "accuracy", ["name"]))
        return table.join(self.tabulate_changes("accuracy"))

    def tabulate_changes(self, metric: str) -> pd.DataFrame:
        return _unstack_in_order(_format_mean_and_worst(self.comparison_runs, metric, ["name", "stream"]))

    def tabulate_batch_changes(self) -> pd.DataFrame:
        """Return the change in accuracy over the single batches of the ordered streams."""
        batches = _expand_batches(self.comparison_runs)
        return _unstack_in_order(_format_mean_and_worst(batches, "accuracy", ["name", "stream"]))

    def tabulate_threshold_changes(self) -> pd.DataFrame:
        """Return the change in recall and in cost on the rare-positive streams."""
        runs = self.frame[self.frame.stream.isin(RARE_POSITIVE_STREAMS) & (self.frame.option == "")]
        columns = {
            f"{stream}: {title}": _format_mean_and_worst(stream_runs, metric, ["name"])
            for stream, stream_runs in runs.groupby("stream", sort=False)
            for metric, title in _THRESHOLD_METRICS.items()
        }
        return pd.DataFrame(columns)

    def tabulate_summary(self) -> pd.DataFrame:
        """Return the README's table: the default on torch models with each kind of source data, and the oracle."""
        runs = self.frame[self.frame.torch & (self.frame.option == "")]
        rows = {}
        for group, group_runs in runs.groupby("group"):
            for title, metric, row_runs in _generate_summary_rows(group_runs):
                cells = _format_mean_and_worst(row_runs, metric, ["name"])
                rows[group, title] = {"tasks": row_runs.task.nunique(), **cells}
        table = pd.DataFrame(rows.values(), pd.Index(list(rows)))
        return table.filter(["tasks", *_SUMMARY_METHODS]).rename(columns=_SUMMARY_METHODS)

    def tabulate_calibration(self) -> pd.DataFrame:
        """Return means over the synthetic label shifts that the default, with source rows, had detected at the end."""
        runs = self._select_stream(StreamKind.LABEL_SHIFT)
        detected = runs[(runs.method == WITH_ROWS) & (runs.verdict == "label shift")]
        by_name = runs.merge(detected[_STREAM_KEYS]).groupby("name", sort=False)
        return by_name[["log_loss", *_CALIBRATION_METRICS]].mean().round(3).assign(streams=by_name.size())

    def tabulate_metrics(self, task: str, backbone: str) -> pd.DataFrame:
        runs = self.comparison_runs
        runs = runs[(runs.task == task) & (runs.backbone == backbone)]
        columns = {metric: _format_mean_and_deviation(runs, metric, ["stream", "method"]) for metric in _METRICS}
        return pd.DataFrame(columns)

    def tabulate_time_and_memory(self) -> pd.DataFrame:
        runs = self._select_stream(StreamKind.SHIFTED)
        runs = runs[runs.task == self.runs[0]["task"]]
        return runs.pivot_table(["ms_per_batch", "peak_mb"], "method", "backbone", sort=False).round(2)

    def tabulate_ablation(self) -> pd.DataFrame:
        return self._tabulate_variants({variant: f"{variant.name}: {title}" for variant, title in ABLATIONS.items()})

    def tabulate_learning_rates(self) -> pd.DataFrame:
        return self._tabulate_variants({variant: variant.name for variant in LEARNING_RATE_VARIANTS})

    def tabulate_sensitivity(self) -> pd.DataFrame:
        """Return mean accuracy on shifted streams by method, option, value and model, default values included."""
        runs = self.frame[(self.frame.stream == StreamKind.SHIFTED) & self.frame.torch]
        swept_runs = runs[runs.variant.isin([variant.name for variant in SWEEP_VARIANTS])]
        default_runs = runs[(runs.option == "") & runs.method.isin(swept_runs.method)]
        defaults = [default_runs.assign(option=name, value=getattr(Options(), name)) for name in SENSITIVITY_VALUES]
        points = pd.concat([swept_runs, *defaults]).astype({"value": float})
        return points.groupby(["method", "option", "value", *MODEL_KEYS], as_index=False).accuracy.mean()

    def tabulate_tuning_gap(self) -> pd.DataFrame:
        """Return what the best change of one option, chosen with the target's labels, adds to the default options."""
        rows = {}
        for key, sweep in self.tabulate_sensitivity().groupby(["method", *MODEL_KEYS]):
            default = sweep.accuracy[(sweep.option == "zeta") & (sweep.value == Options().zeta)].item()
            best = sweep.loc[sweep.accuracy.idxmax()]
            setting = f"{best.option}={best.value:g}" if best.accuracy > default else "the fixed settings"
            rows[key] = {"fixed": default, "best": best.accuracy, "gap": best.accuracy - default, "best at": setting}
        return pd.DataFrame(rows.values(), pd.Index(list(rows))).round(2)

    def tabulate_priors(self) -> pd.DataFrame:
        """Return each task's priors, and each method's estimates of them at the end of the shifted stream."""
        descriptions = {description["task"]: description for description in self.tasks}
        rows = []
        for run in self._select_stream(StreamKind.SHIFTED).itertuples():
            for domain in ("source", "target"):
                true_prior = descriptions[run.task][f"{domain}_prior"]
                for index, estimate in enumerate(getattr(run, f"estimated_{domain}_prior") or ()):
                    rows.append(
                        (run.task, run.backbone, domain, index, round(true_prior[index], 3), run.method, estimate)
                    )
        keys = [*MODEL_KEYS, "domain", "class", "true proportion"]
        table = pd.DataFrame(rows, columns=[*keys, "method", "estimate"])
        return table.pivot_table("estimate", keys, "method").round(3)

    def tabulate_tasks(self) -> pd.DataFrame:
        table = pd.DataFrame(self.tasks).set_index("task")
        for column in ("source_prior", "target_prior"):
            table[column] = [", ".join(f"{proportion:.2f}" for proportion in prior) for prior in table[column]]
        return table.round(3).rename(columns=lambda name: name.replace("_", " "))

    def _select_stream(self, kind: StreamKind) -> pd.DataFrame:
        runs = self.comparison_runs
        return runs[runs.stream == kind]

    def _tabulate_variants(self, titles: dict[Variant, str]) -> pd.DataFrame:
        titles_by_name = {variant.name: title for variant, title in titles.items()}
        runs = self.accuracy_runs
        if not runs.name[runs.option != ""].isin(titles_by_name).any():
            return pd.DataFrame()
        table = _unstack_in_order(_format_mean_and_worst(runs, "accuracy", ["name", "stream"]))
        return table.reindex(titles_by_name).dropna(how="all").rename(titles_by_name)


def _generate_summary_rows(runs: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield the title, the metric and the runs of each row of the summary."""
    for kind, title in _SUMMARY_STREAMS.items():
        stream_runs = runs[runs.stream == kind]
        if stream_runs.empty:
            continue
        if kind in RARE_POSITIVE_STREAMS:
            for metric, metric_title in _THRESHOLD_METRICS.items():
                yield f"{title}: {metric_title}", metric, stream_runs
        else:
            yield title, "accuracy", stream_runs
        if kind is StreamKind.CHRONOLOGICAL:
            yield f"{title}, single batches", "accuracy", _expand_batches(stream_runs)


def _expand_batches(runs: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each batch of the `runs` that have `batch_accuracies`, with that batch's `accuracy`."""
    batches = runs.dropna(subset="batch_accuracies").explode("batch_accuracies")
    batches = batches.assign(batch=batches.groupby(level=0).cumcount(), accuracy=batches.batch_accuracies.astype(float))
    return batches.reset_index(drop=True)


def _compute_change(runs: pd.DataFrame, metric: str) -> pd.Series:
    """Return each run's `metric`, minus the unadapted model's on the same stream."""
    unadapted = runs[metric].where(runs.method == UNADAPTED)
    return runs[metric] - unadapted.groupby([runs[key] for key in _STREAM_KEYS]).transform("max")


def _get_decimal_count(metric: str) -> int:
    return 3 if metric == "log_loss" else 2


def _format_mean_and_worst(runs: pd.DataFrame, metric: str, keys: Sequence[str]) -> pd.Series:
    changes = _compute_change(runs, metric).groupby([runs[key] for key in keys], sort=False)
    worst_changes = changes.max() if metric in _LOWER_IS_BETTER else changes.min()
    spec = f"+z.{_get_decimal_count(metric)}f"
    return changes.mean().combine(worst_changes, lambda mean, worst: f"{mean:{spec}} / {worst:{spec}}")


def _format_mean_and_deviation(runs: pd.DataFrame, metric: str, keys: list[str]) -> pd.Series:
    by_seed = runs.groupby([*keys, "seed"], sort=False)[metric].mean().groupby(keys, sort=False)

    def format_cell(*values: float) -> str:
        return " ± ".join(f"{value:.{_get_decimal_count(metric)}f}" for value in values if pd.notna(value))

    return by_seed.mean().combine(by_seed.std(), format_cell)


def _unstack_in_order(cells: pd.Series) -> pd.DataFrame:
    """Return `cells` with the second index level as columns, in order of appearance.

    `unstack(sort=False)` puts values under the wrong labels on pandas 2.3 if some combinations are missing.
    """
    return cells.unstack().reindex(index=cells.index.unique(0), columns=cells.index.unique(1))
