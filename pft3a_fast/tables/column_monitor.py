"""Detects columns that are missing, unseen or out of range far more often than in training."""

import warnings

import numpy as np

from pft3a_fast.correction import STEP_ROWS
from pft3a_fast.tables.model import TableModel
from pft3a_fast.utils.errors import Message, Option

_MIN_ROWS = 30
_MAX_OUT_OF_RANGE_PROPORTION = 0.25
_KNOWN_PROPORTION_MARGIN = 0.1  # below half of the training proportion


class ColumnMonitor:
    def __init__(self, model: TableModel) -> None:
        self._model = model
        self._numeric_columns = model.encoder.numeric_columns
        self._min_z_scores = np.array([column.min_z_score for column in self._numeric_columns.values()], np.float32)
        self._max_z_scores = np.array([column.max_z_score for column in self._numeric_columns.values()], np.float32)
        self._warned_names: set[str] = set()
        self._reset_counts()

    def _reset_counts(self) -> None:
        self.row_count = 0
        self._known_counts = np.zeros(len(self._model.known_proportions))
        self._out_of_range_counts = np.zeros(len(self._numeric_columns))

    def add_batch(self, features: np.ndarray, is_known: np.ndarray) -> None:
        """Count the result of `TableEncoder.encode`."""
        z_scores = features[:, list(self._numeric_columns)]
        self.row_count += len(features)
        self._known_counts += is_known.sum(0)
        self._out_of_range_counts += ((z_scores < self._min_z_scores) | (z_scores > self._max_z_scores)).sum(0)

    def emit_warnings(self) -> None:
        """Warn once per column. The counts then restart, so that a long healthy history cannot mask a new fault."""
        for name, message in self.build_messages().items():
            if name not in self._warned_names:
                self._warned_names.add(name)
                warnings.warn("".join(map(str, message)), stacklevel=4)
        if self.row_count >= STEP_ROWS:
            self._reset_counts()

    def build_messages(self) -> dict[str, Message]:
        """Return a message for each degraded column, by name."""
        messages: dict[str, Message] = {}
        if self.row_count < _MIN_ROWS:
            return messages
        names = self._model.encoder.names
        known_proportions = self._known_counts / self.row_count
        for name, actual, expected in zip(names, known_proportions, self._model.known_proportions, strict=True):
            if actual < expected / 2 - _KNOWN_PROPORTION_MARGIN:
                messages[name] = (
                    f"{1 - actual:.0%} of column {name!r} is missing or unfamiliar, "
                    f"against {1 - expected:.0%} in training",
                )
        out_of_range_proportions = self._out_of_range_counts / self.row_count
        for column, proportion in zip(self._numeric_columns.values(), out_of_range_proportions, strict=True):
            if proportion > _MAX_OUT_OF_RANGE_PROPORTION:
                messages[column.name] = (
                    f"{proportion:.0%} of column {column.name!r} lies far outside its range in training. "
                    "Check its unit. If it only grows, as a year or a counter does, fit again with ",
                    Option("ignore", [column.name]),
                )
        return messages
