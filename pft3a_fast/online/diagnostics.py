"""Joins the diagnostics of the repair and of the correction."""

from typing import Any

from pft3a_fast.online.source_profile import SourceProfile
from pft3a_fast.online.stages import Stages

BROKEN_COLUMNS = "broken columns"
NO_RANGES_ADVICE = (
    "this model was saved without its columns' valid ranges, so unit errors and sentinels are not repaired. "
    "Fit it again, or create the adapter again with source_rows="
)


def build_diagnostics(stages: Stages, source: SourceProfile | None) -> dict[str, Any]:
    names = stages.column_names
    diagnostics = stages.corrector.get_diagnostics(names)
    drift_scores = diagnostics.pop("drift_scores") or [None] * len(names)
    repair = stages.repairer.get_diagnostics(names)
    broken = repair.broken_columns
    if broken:
        diagnostics |= {"shift": BROKEN_COLUMNS, "estimated_accuracy": None, "target_prior_interval": None}
    if source is not None and source.statistics.has_rows and not source.ranges.has_ranges:
        diagnostics["advice"] = NO_RANGES_ADVICE
    columns = {}
    for name, drift_score in zip(names, drift_scores, strict=True):
        rates = repair.columns[name] if stages.repairer.is_enabled else dict.fromkeys(repair.columns[name])
        columns[name] = {"drift_score": drift_score, **rates}
    return diagnostics | {
        "explanation": f"{repair.explanation} {diagnostics['explanation']}".strip(),
        "moved_columns": list(dict.fromkeys([*broken, *diagnostics["moved_columns"], *repair.unrepaired_columns])),
        "repaired_columns": repair.repaired_columns,
        "columns": columns,
    }
