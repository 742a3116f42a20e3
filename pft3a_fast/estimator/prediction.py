"""The result of one call of a predictor."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from pft3a_fast.estimator.table_access import CellEdits


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A predictor whose model has its own decision rule needs the last two fields to apply it."""

    scores: np.ndarray  # [n, K], proportional to the probabilities
    model_probabilities: np.ndarray | None = None  # [n, K], before the correction; None if nothing was adapted
    edits: Mapping[int, CellEdits] = dataclasses.field(default_factory=dict)  # the repair of the model's input
