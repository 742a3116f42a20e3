"""Reports the adapter's diagnostics by input column, where a categorical column has several features."""

from typing import Any, NamedTuple, Self

import numpy as np

from pft3a_fast.estimator.frame_layout import FrameLayout
from pft3a_fast.repair.layout import CONSTANTS

_WINDOW_ROW_COUNT = CONSTANTS.rate_window_row_count  # the same as for the numeric columns' rates


class IndicatorRates(NamedTuple):
    """Moving averages of the categorical columns' indicators."""

    row_count: float
    means: np.ndarray

    @classmethod
    def create(cls, layout: FrameLayout | None) -> Self:
        return cls(0, np.zeros(len(layout.feature_names) - len(layout.numeric_columns) if layout else 0))

    def add_batch(self, features: np.ndarray) -> Self:
        """Return the rates after the rows `features`, whose last columns are the indicators."""
        if not len(self.means):
            return self
        row_count = max(len(features), min(self.row_count + len(features), _WINDOW_ROW_COUNT))
        batch_means = features[:, -len(self.means) :].mean(0, np.float64)
        return type(self)(row_count, self.means + (batch_means - self.means) * len(features) / row_count)


def group_by_input_column(diagnostics: dict[str, Any], layout: FrameLayout, rates: IndicatorRates) -> dict[str, Any]:
    """Return `diagnostics` with the names of input columns in "columns" and "moved_columns"."""
    by_feature = diagnostics["columns"]
    by_index = {column.index: (column.name, by_feature[column.name]) for column in layout.numeric_columns}
    column_names: dict[str, str] = {}
    for column, span in layout.iterate_categorical_features():
        column_names |= dict.fromkeys(column.feature_names, column.name)
        drift_scores = [by_feature[name]["drift_score"] for name in column.feature_names]
        missing_rate = unseen_level_rate = None
        if column.source_levels is not None:
            missing_rate, unseen_level_rate = rates.means[: span.stop - len(layout.numeric_columns)][-2:].tolist()
        entry = {
            "drift_score": None if None in drift_scores else max(drift_scores),
            "missing_rate": missing_rate,
            "out_of_range_rate": 0.0,
            "repaired_rate": 0.0,
            "unseen_level_rate": unseen_level_rate,
        }
        by_index[column.index] = column.name, entry
    return diagnostics | {
        "columns": dict(by_index[index] for index in sorted(by_index)),
        "moved_columns": list(dict.fromkeys(column_names.get(name, name) for name in diagnostics["moved_columns"])),
    }
