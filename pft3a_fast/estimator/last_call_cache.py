"""Keeps a repeated call, as in `predict` followed by `predict_proba`, from entering the stream twice."""

from typing import NamedTuple

from pft3a_fast.estimator.prediction import Prediction
from pft3a_fast.estimator.protocol import Predictor


class _CacheEntry(NamedTuple):
    adapter_revision: int
    key: object
    prediction: Prediction


class LastCallCache:
    def __init__(self) -> None:
        self._entry: _CacheEntry | None = None

    def predict_adapted[Rows](self, predictor: Predictor[Rows], rows: Rows) -> Prediction:
        """Return the last call's prediction if it had the same `rows`, and the adapter has not changed since."""
        adapter = predictor.adapter
        if adapter.is_frozen:
            return predictor.predict_adapted(rows)
        key = predictor.compute_cache_key(rows)
        entry = self._entry  # another thread may replace it
        if entry is None or entry.adapter_revision != adapter.revision or entry.key != key:
            prediction = predictor.predict_adapted(rows)
            entry = _CacheEntry(adapter.revision, key, prediction)
            self._entry = entry
        return entry.prediction
