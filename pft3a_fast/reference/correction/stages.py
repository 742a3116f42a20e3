"""The stages that follow a batch's statistics."""

from collections.abc import Callable

from torch import Tensor

from pft3a_fast.correction.fields import PackedTensorViews, constants
from pft3a_fast.reference.correction.fallback import compute_fallback
from pft3a_fast.reference.correction.matching import match_moments
from pft3a_fast.reference.correction.mixture import fit_mixture
from pft3a_fast.reference.correction.offsets import choose_correction, estimate_accuracy
from pft3a_fast.reference.correction.step import Step
from pft3a_fast.reference.correction.verdict import classify_shift
from pft3a_fast.reference.correction.window import update_window


def estimate_shift(step: Step) -> None:
    (fit_mixture if step.sizes.has_source_rows else match_moments)(step)


STAGES: dict[int, Callable[[Step], None]] = {
    constants.UPDATE_WINDOW: update_window,
    constants.ESTIMATE_SHIFT: estimate_shift,
    constants.COMPUTE_FALLBACK: compute_fallback,
    constants.CLASSIFY_SHIFT: classify_shift,
    constants.CHOOSE_CORRECTION: choose_correction,
    constants.ESTIMATE_ACCURACY: estimate_accuracy,
}


def update_correction(
    source: PackedTensorViews,
    state: PackedTensorViews,
    statistics: PackedTensorViews,
    logits: Tensor,
    row_count: Tensor | None,
    max_cost: float,
    only_stage: int | None,
) -> None:
    step = Step(source, state, statistics, logits[:row_count], max_cost)
    if only_stage is not None:
        return STAGES[only_stage](step)
    for run_stage in STAGES.values():
        run_stage(step)
        if not state.is_usable:
            return
