"""Diagnostics as a flat mapping of numbers, under names that are valid in Prometheus."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pft3a_fast.correction import VERDICTS

_SCALARS = (
    *("rows", "bad_rows", "gathered_rows", "steps", "unusable_batches"),
    *("confidence", "strength", "withheld", "estimated_accuracy"),
)
_WEIGHT_SCALARS = ("updates", "non_finite_updates")  # only torch models have them
_PER_CLASS = ("source_prior", "target_prior", "predicted_shares", "correction")
_FEEDBACK_SCALARS = ("rows", "accuracy", "unadapted_accuracy", "log_loss", "unadapted_log_loss")
_FEEDBACK_PER_CLASS = ("precision", "recall", "unadapted_precision", "unadapted_recall")
_COLUMN_FIELDS = ("drift_score", "missing_rate", "out_of_range_rate", "repaired_rate", "unseen_level_rate")


def flatten_diagnostics(diagnostics: Mapping[str, Any], class_count: int) -> dict[str, float]:
    """The names depend only on `class_count` and the kind of model. An unknown value is NaN."""
    feedback = diagnostics["feedback"] or {"rows": 0}
    values = {name: diagnostics[name] for name in _SCALARS}
    values |= {name: diagnostics[name] for name in _WEIGHT_SCALARS if name in diagnostics}
    values |= {f"shift_{re.sub(' ', '_', verdict)}": diagnostics["shift"] == verdict for verdict in VERDICTS.values()}
    values |= {f"{name}_count": len(diagnostics[f"{name}s"]) for name in ("moved_column", "repaired_column")}
    values |= {f"feedback_{name}": feedback.get(name) for name in _FEEDBACK_SCALARS}
    for field in _COLUMN_FIELDS:
        known = [column[field] for column in diagnostics["columns"].values() if column.get(field) is not None]
        values[f"max_{field}"] = max(known, default=None)
    per_class = {name: diagnostics[name] for name in _PER_CLASS}
    per_class |= {f"feedback_{name}": feedback.get(name) for name in _FEEDBACK_PER_CLASS}
    for end, name in enumerate(("target_prior_low", "target_prior_high")):
        per_class[name] = [interval[end] for interval in diagnostics["target_prior_interval"] or []]
    for name, numbers in per_class.items():
        values |= {f"{name}_class_{index}": numbers[index] if numbers else None for index in range(class_count)}
    return {f"pft3a_{name}": math.nan if value is None else float(value) for name, value in values.items()}
