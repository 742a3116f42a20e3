"""Verdicts and scores along a stream, accumulated in bounded memory."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pft3a_fast.tables.labels import ClassName

_MAX_WINDOWS = 200
_METHOD_COUNTERS = ("predicted", "predicted labeled", "correct", "loss")


class VerdictInterval(NamedTuple):
    verdict: str
    start: int  # row indices
    stop: int


class Report:
    """Compares two prediction methods per window of consecutive rows. The window size doubles as the stream grows.

    Each counter is [windows, classes]: "true", "changed", and "<method> <name>" for each name in `_METHOD_COUNTERS`.
    """

    def __init__(
        self, classes: list[ClassName], window_size: int, methods: Sequence[str] = ("adapted", "unadapted")
    ) -> None:
        self.classes = classes
        self.window_size = window_size
        self.methods = methods
        self.row_count = 0
        self.verdict_intervals: list[VerdictInterval] = []
        self.repaired_columns: list[str] = []  # at any step, in order of first repair
        names = ["true", "changed", *(f"{method} {name}" for method in methods for name in _METHOD_COUNTERS)]
        self._counters = {name: np.zeros((_MAX_WINDOWS, len(classes))) for name in names}

    @property
    def labeled_row_count(self) -> int:
        return round(self._counters["true"].sum())

    def add_verdict(self, stop: int, diagnostics: Mapping[str, Any]) -> None:
        """Record the verdict for the rows from the previous call's `stop` to this one's."""
        verdict = diagnostics["shift"]
        intervals = self.verdict_intervals
        start = intervals[-1].stop if intervals else 0
        if intervals and intervals[-1].verdict == verdict:
            start = intervals.pop().start
        intervals.append(VerdictInterval(verdict, start, stop))
        self.repaired_columns = list(dict.fromkeys([*self.repaired_columns, *diagnostics["repaired_columns"]]))

    def compute_verdict_proportions(self) -> dict[str, float]:
        row_counts: Counter[str] = Counter()
        for interval in self.verdict_intervals:
            row_counts[interval.verdict] += interval.stop - interval.start
        return {verdict: count / row_counts.total() for verdict, count in row_counts.most_common()}

    def add_predictions(self, probabilities: np.ndarray, baseline: np.ndarray, targets: np.ndarray) -> None:
        """Count each method's probabilities [n, K] against `targets` [n], which are negative for unlabeled rows."""
        stop = self.row_count + len(targets)
        while stop > self.window_size * _MAX_WINDOWS:
            self._merge_windows()
        window_indices = np.arange(self.row_count, stop) // self.window_size
        self.row_count = stop
        is_labeled = targets >= 0
        true_classes = targets.clip(0)

        def increment_counter(name: str, class_indices: np.ndarray, weights: np.ndarray | None = None) -> None:
            counter = self._counters[name].reshape(-1)
            counter += np.bincount(window_indices * len(self.classes) + class_indices, weights, len(counter))

        predictions = []
        for method, method_probabilities in zip(self.methods, (probabilities, baseline), strict=True):
            predicted_classes = method_probabilities.argmax(1)
            predictions.append(predicted_classes)
            true_probabilities = method_probabilities[np.arange(len(targets)), true_classes]
            increment_counter(f"{method} predicted", predicted_classes)
            increment_counter(f"{method} predicted labeled", predicted_classes, is_labeled)
            increment_counter(f"{method} correct", true_classes, predicted_classes == targets)
            increment_counter(f"{method} loss", true_classes, is_labeled * -np.log(true_probabilities.clip(1e-15)))
        increment_counter("true", true_classes, is_labeled)
        increment_counter("changed", predictions[0], predictions[0] != predictions[1])

    def _merge_windows(self) -> None:
        self.window_size *= 2
        for counter in self._counters.values():
            counter[: _MAX_WINDOWS // 2] = counter[::2] + counter[1::2]
            counter[_MAX_WINDOWS // 2 :] = 0

    def get_counter(self, name: str) -> np.ndarray:
        """Return [windows, K], for the windows that have rows."""
        window_count = (self.row_count + self.window_size - 1) // self.window_size
        return self._counters[name][:window_count]

    def compute_scores(self, method: str) -> dict[str, float]:
        """Return the metrics of the labeled rows, as scikit-learn defines them."""
        support = self.get_counter("true").sum(0)
        predicted = self.get_counter(f"{method} predicted labeled").sum(0)
        correct = self.get_counter(f"{method} correct").sum(0)
        has_support = support > 0
        is_present = support + predicted > 0
        return {
            "accuracy": correct.sum() / support.sum(),
            "balanced accuracy": (correct[has_support] / support[has_support]).mean(),
            "macro F1": (2 * correct[is_present] / (support + predicted)[is_present]).mean(),
            "log loss": self.get_counter(f"{method} loss").sum() / support.sum(),
        }

    def format_json(self, diagnostics: Mapping[str, Any]) -> str:
        """Return strict JSON: the adapter's final `diagnostics`, the class names, and a summary of this run."""
        scores = {method: self.compute_scores(method) for method in self.methods} if self.labeled_row_count else None
        run = {
            "verdict_proportions": self.compute_verdict_proportions(),
            "repaired_columns": self.repaired_columns,
            "labeled_rows": self.labeled_row_count,
            "scores": scores,
        }
        document = _replace_non_finite({**diagnostics, "classes": self.classes, "run": run})
        return json.dumps(document, allow_nan=False, indent=2) + "\n"

    def format_scores(self, methods: Sequence[str], row_description: str = "labelled rows") -> str:
        scores_by_method = [self.compute_scores(method) for method in methods]
        lines = {f"{self.labeled_row_count:,} {row_description}": "".join(f"{method:>11}" for method in methods)}
        for metric in scores_by_method[0]:
            lines[metric] = "".join(f"{scores[metric]:>11.4f}" for scores in scores_by_method)
        width = max(map(len, lines))
        return "\n".join(heading.ljust(width) + values for heading, values in lines.items())


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
