"""Decides from late labels whether the repair helps, with paired tests on the rows that it changes."""

import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pft3a_fast.correction import Corrector
from pft3a_fast.correction.feedback_scores import score_rows
from pft3a_fast.correction.logits import expand_logits, find_finite_rows
from pft3a_fast.repair import OVERRULE_ROW_COUNT, CellRepairer

_MIN_ROW_COUNT = 32  # fewer cannot show whether they are a fair sample
_MAX_ROW_COUNT = 4096  # earlier evidence is scaled down to this many rows
_CRITICAL_Z_SCORE = 2.0


class RepairEffect(enum.Enum):
    UNKNOWN = enum.auto()
    HARMFUL = enum.auto()
    HELPFUL = enum.auto()


class RepairComparison(NamedTuple):
    """The tensors are on the CPU."""

    outputs: Tensor  # [n, 2, K]: the corrected logits with the plan, and with the plan overruled
    is_changed: Tensor  # bool [n]: the rows that the plan changes
    planned_columns: Tensor  # bool [c]


def compare_repair(
    repairer: CellRepairer, corrector: Corrector, columns: Tensor, compute_logits: Callable[[Tensor], Tensor]
) -> RepairComparison | None:
    """Run the model with and without the plan. Return None if it changes no row, as in rows from before the fault."""
    planned_columns = repairer.get_planned_columns()
    if not planned_columns.any():
        return None
    variants = [repairer.preview_repair(columns, is_overruled=is_overruled) for is_overruled in (False, True)]
    is_changed = ~variants[0].isclose(variants[1], rtol=0, atol=0, equal_nan=True).all(1).cpu()
    if not is_changed.any():
        return None
    scale, offset = corrector.get_output_transform()
    logits = torch.stack([expand_logits(compute_logits(variant)) for variant in variants], 1)
    return RepairComparison(scale * logits + offset.cpu(), is_changed, planned_columns)


class RepairEvidence:
    """Sums of the differences between repaired and unrepaired rows, on the CPU.

    They add up over calls, fade over `OVERRULE_ROW_COUNT` stream rows, and restart when other columns have a plan.
    """

    def __init__(self, class_count: int, column_count: int) -> None:
        zeros = torch.zeros(0, dtype=torch.float64, device="cpu").new_zeros
        self._tensors = {
            "class_counts": zeros(class_count),
            "sums": zeros(2),  # of the gain in accuracy, and of the reduction in log loss
            "squares": zeros(2),
            "stream_row_count": zeros(()),  # at the last call
            "planned_columns": zeros(column_count),
        }

    def add_rows(self, comparison: RepairComparison, labels: Tensor, stream_row_count: int) -> None:
        """`labels` are int64 [n]. An output that is not finite counts as wrong, with the largest log loss."""
        outputs = comparison.outputs[comparison.is_changed]
        labels = labels[comparison.is_changed]
        planned_columns = comparison.planned_columns
        is_finite = find_finite_rows(outputs)
        worst_outputs = torch.zeros_like(outputs[:, 0]).scatter(1, labels[:, None], -torch.inf)
        scores = score_rows(outputs.where(is_finite[..., None], worst_outputs[:, None]), labels)
        gains = (scores[..., 0] - scores[..., 1]) * scores.new_tensor([1, -1])

        old = self._tensors
        age = (stream_row_count - old["stream_row_count"]) / OVERRULE_ROW_COUNT
        weight = (1 - age).clamp(0, 1) * (_MAX_ROW_COUNT / old["class_counts"].sum()).clamp_max(1)
        weight *= torch.equal(planned_columns, old["planned_columns"] > 0)
        self._tensors = {
            "class_counts": weight * old["class_counts"] + labels.bincount(minlength=outputs.shape[2]),
            "sums": weight * old["sums"] + gains.sum(0),
            "squares": weight**2 * old["squares"] + gains.square().sum(0),
            "stream_row_count": scores.new_tensor(stream_row_count),
            "planned_columns": planned_columns.double(),
        }

    def classify_effect(self) -> RepairEffect:
        """A significant change of accuracy decides, and otherwise one of log loss. Labels of one class show nothing."""
        class_counts = self._tensors["class_counts"]
        if class_counts.sum() < _MIN_ROW_COUNT or (class_counts >= 1).sum() < 2:
            return RepairEffect.UNKNOWN
        for z_score in (self._tensors["sums"] / self._tensors["squares"].sqrt()).tolist():
            if abs(z_score) > _CRITICAL_Z_SCORE:
                return RepairEffect.HELPFUL if z_score > 0 else RepairEffect.HARMFUL
        return RepairEffect.UNKNOWN

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self._tensors.items()}

    def check_state(self, state: Mapping[str, Tensor]) -> None:
        expected = {name: list(value.shape) for name, value in self._tensors.items()}
        actual = {name: list(value.shape) for name, value in state.items()}
        if actual != expected:
            raise ValueError(f"the repair's evidence must have the shapes {expected}, got {actual}")

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.check_state(state)
        self._tensors = {name: state[name].to(value, copy=True) for name, value in self._tensors.items()}

    def reset(self) -> None:
        self._tensors = {name: torch.zeros_like(value) for name, value in self._tensors.items()}
