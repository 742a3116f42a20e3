"""The default corrector's state as plain values, with sentences that say what was done and why."""

from collections.abc import Sequence
from typing import Any

import torch

from pft3a_fast.correction.config import CorrectionConfig, CorrectionMode
from pft3a_fast.correction.feedback_scores import NORMAL_QUANTILE
from pft3a_fast.correction.fields import PackedTensorViews, constants
from pft3a_fast.correction.protocol import COUNTER_NAMES

VERDICTS = {
    constants.UNKNOWN: "unknown",
    constants.NONE: "none",
    constants.LABEL_SHIFT: "label shift",
    constants.BROKEN_COLUMNS: "broken columns",
    constants.OTHER: "other",
}
NO_TEST_ADVICE = (
    "the inputs do not look standardised, so PFT3A cannot test for a shift and corrects nothing. Pass source_rows=, "
    "one unlabelled batch like the training data"
)

_MAX_MOVED_COLUMNS = 10
_MAX_LISTED_COLUMNS = 3
_NOTABLE_CHANGE = 0.05  # of the correction, as a fraction or in logits


def create_empty_diagnostics() -> dict[str, Any]:
    """Return the entries that only the shift test sets, as they are without one."""
    return {
        "shift": "unknown",
        "shift_test": "off",
        "advice": None,
        "confidence": 0.0,
        "moved_columns": [],
        "drift_scores": None,
        "standardised_columns": [],
        "column_means": [],
        "target_prior_interval": None,
        "estimated_accuracy": None,
        "feedback": None,
    }


def build_diagnostics(
    config: CorrectionConfig,
    source: PackedTensorViews,
    state: PackedTensorViews,
    feedback: dict[str, Any] | None,
    column_names: Sequence[str] | None,
) -> dict[str, Any]:
    """Return the entries of `diagnostics()` that the correction owns. `source` and `state` are on the CPU."""
    correction = state.correction.tolist()
    diagnostics = create_empty_diagnostics() | {
        **{name: int(state.views[name]) for name in COUNTER_NAMES},
        "shift": VERDICTS[int(state.verdict)],
        "shift_test": "waiting",
        "confidence": state.confidence.item(),
        "feedback": feedback,
        "source_prior": config.source_prior and list(config.source_prior),
        "target_prior": None,
        "predicted_shares": None,
        "correction": correction if state.steps or any(correction) else None,
        "strength": max(correction) - min(correction),
        "withheld": _compute_withheld_fraction(source, state),
    }
    if state.window_rows:
        diagnostics |= _describe_columns(config, source, state, column_names)
        diagnostics |= _describe_shares(config, source, state)
    sentences = [_explain_verdict(diagnostics, source, state), _explain_action(diagnostics, config, state)]
    if feedback and not feedback["fair_sample"]:
        sentences.append("The last labelled rows were unlike the traffic, so nothing was learned from them.")
    if (state.correction - state.unsupervised_correction).abs().max() > _NOTABLE_CHANGE:
        sentences.append("Late labels adjust the correction.")
    return diagnostics | {"explanation": " ".join(filter(None, sentences))}


def _compute_withheld_fraction(source: PackedTensorViews, state: PackedTensorViews) -> float:
    """Return the part of the estimated shift that is not applied, or 0 if there is no shift to correct."""
    if not (state.confidence or state.fallback):
        return 0.0
    scale = 1 if source.has_calibrated_output else source.calibration_scale.clamp_min(constants.MIN_CALIBRATION_SCALE)
    applied = scale * state.unsupervised_correction.std() / (state.shift.std() + constants.TINY)
    return max(1 - applied.item(), 0.0)


def _describe_columns(
    config: CorrectionConfig, source: PackedTensorViews, state: PackedTensorViews, names: Sequence[str] | None
) -> dict[str, Any]:
    column_count = state.sizes.column_count
    is_excluded = state.is_excluded > 0
    priorities = state.drift_scores.masked_fill(is_excluded, torch.inf)
    order = priorities.argsort(descending=True, stable=True)[:_MAX_MOVED_COLUMNS]
    moved = order[priorities[order] > 1].tolist()
    tested = (state.precision[:column_count] * source.is_numeric).nonzero()[:, 0].tolist()
    can_run = state.sizes.has_source_rows or bool(tested or moved)
    return {
        "shift_test": "running" if can_run else "cannot run",
        "advice": None if can_run or config.realign else NO_TEST_ADVICE,
        "moved_columns": [names[index] if names else index for index in moved],
        "drift_scores": state.drift_scores.tolist(),
        "standardised_columns": tested,
        "column_means": state.mean[tested].tolist(),
    }


def _describe_shares(config: CorrectionConfig, source: PackedTensorViews, state: PackedTensorViews) -> dict[str, Any]:
    """Without a label shift's estimate, the mean probabilities stand for the class shares."""
    mean_probabilities = state.mean[-state.sizes.class_count :]
    has_source_rows = state.sizes.has_source_rows
    is_estimated = state.verdict == constants.LABEL_SHIFT or (has_source_rows and state.verdict == constants.NONE)
    source_shares = state.source_shares if has_source_rows or is_estimated else mean_probabilities
    shares = {
        "source_prior": list(config.source_prior or source_shares.tolist()),
        "target_prior": (state.target_shares if is_estimated else mean_probabilities).tolist(),
        "predicted_shares": state.predicted_shares.tolist(),
    }
    if is_estimated and source.has_labels and not state.is_unpredictable:
        return shares | {
            "target_prior_interval": _compute_share_intervals(source, state),
            "estimated_accuracy": state.estimated_accuracy.item(),
        }
    return shares


def _compute_share_intervals(source: PackedTensorViews, state: PackedTensorViews) -> list[list[float]]:
    """Return a 95% interval for each class's share, around its estimate without shrinkage."""
    regression = source.share_basis / source.correlations[:, None]
    estimate = state.source_shares + state.scores @ regression
    # The scores' noise is the window's, plus that of the class means under the current shares.
    source_noise = (state.target_shares**2 / source.class_row_counts).sum()
    score_variances = state.score_variances * (state.sampling_noise + state.repeat_noise) + source_noise
    half_width = NORMAL_QUANTILE * (score_variances @ regression**2).sqrt()
    low = (estimate - half_width).minimum(state.target_shares)
    high = (estimate + half_width).maximum(state.target_shares)
    return torch.stack([low, high], 1).clamp(0, 1).tolist()


def format_columns(columns: Sequence[str | int]) -> str:
    """Return a phrase such as "columns 'age', 3 and others"."""
    names = [str(column).removeprefix("column ") for column in columns[:_MAX_LISTED_COLUMNS]]  # an unnamed one's prefix
    listed = ", ".join(name if name.isdigit() else repr(name) for name in names)
    suffix = " and others" if len(columns) > _MAX_LISTED_COLUMNS else ""
    return f"column{'s' * (len(columns) > 1)} {listed}{suffix}"


def _explain_verdict(diagnostics: dict[str, Any], source: PackedTensorViews, state: PackedTensorViews) -> str:
    if diagnostics["unusable_batches"] and not state.is_usable:
        return "The last batch showed nothing: its rows were duplicates or not yet repaired, or had non-finite scores."
    if state.window_rows < constants.MIN_WINDOW_ROWS and diagnostics["shift"] == "unknown":
        return "There have been too few varied rows to test for a shift."
    if diagnostics["shift"] == "broken columns" and state.sizes.has_source_rows:
        return ""  # the repair has excluded those columns, and names the cause
    if state.is_unpredictable:
        return "The traffic keeps changing back and forth, so one batch does not predict the next."
    moved = diagnostics["moved_columns"]
    location = f", most in {format_columns(moved)}," if moved else ""
    reference = "those of the first rows" if source.assumes_standardized else "the source's"
    return {
        "unknown": "The inputs do not look standardised, so they are only compared with the first rows.",
        "none": "The inputs match the source's.",
        "label shift": "A change in the class shares explains how the inputs have moved.",
        "broken columns": f"The values in {format_columns(moved[:1])} are far from {reference}.",
        "other": f"The inputs have moved{location} in a way that no change in class shares is sure to explain.",
    }[diagnostics["shift"]]


def _explain_action(diagnostics: dict[str, Any], config: CorrectionConfig, state: PackedTensorViews) -> str:
    if config.mode != CorrectionMode.SHIFT:
        return "The scores are not corrected."
    if not state.unsupervised_correction.any():
        if state.correction.any():
            return ""
        return "The scores are only calibrated." if config.output == "calibrated" else "The scores are left alone."
    if not state.window_rows:
        return "The scores get the correction that was saved."
    if not state.confidence:
        return "The scores get a cautious correction, whose cost is capped."
    if diagnostics["withheld"] > _NOTABLE_CHANGE:
        return f"The scores are corrected for the new shares, less {diagnostics['withheld']:.0%} that is withheld."
    return "The scores are corrected for the new shares."
