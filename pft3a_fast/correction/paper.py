"""The published rule, which corrects towards balanced classes whether or not anything has shifted."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pft3a_fast.backend import native
from pft3a_fast.correction.config import CorrectionConfig, CorrectionMode
from pft3a_fast.correction.diagnostics import create_empty_diagnostics
from pft3a_fast.correction.protocol import COUNTER_NAMES, Corrector
from pft3a_fast.ops.stages import Split

_SHARE_NAMES = ("source_prior", "target_prior", "predicted_shares")


class PaperCorrector(Corrector):
    """For the modes PAPER and NONE. csrc/common/paper_rule.h describes its state."""

    reads_columns = False
    needs_split = True
    requires_update_first = True

    def __init__(self, config: CorrectionConfig, class_count: int, device: torch.device) -> None:
        self._zeta = config.zeta
        self._corrects = config.mode != CorrectionMode.NONE
        self._class_count = class_count
        self._max_cost = math.inf if config.max_accuracy_cost is None else config.max_accuracy_cost
        self.statistics_size = 1 + (2 + class_count) * class_count
        scalar_count = len(native.PAPER_SCALARS)
        state_size = scalar_count + len(native.PAPER_VECTORS) * class_count
        self._state = torch.zeros(state_size, dtype=torch.float64, device=device)
        views = [*self._state[:scalar_count], *self._state[scalar_count:].split(class_count)]
        self._saved_fields = dict(zip(native.PAPER_SCALARS + native.PAPER_VECTORS, views, strict=True))
        self.weight_gate = self._saved_fields.pop("weight_gate").view(1)
        self.verdict = self._state.new_zeros(1)  # always "unknown"

    def compute_statistics(
        self,
        columns: Tensor | None,
        logits: Tensor,
        row_count: Tensor | None = None,
        split: Split | None = None,
        excluded_columns: Tensor | None = None,
    ) -> Tensor:
        assert split is not None
        statistics = self._state.new_empty(self.statistics_size)
        device = statistics.device
        native.paper_statistics(logits, split.groups.to(device), split.counts.to(device), self._zeta, statistics)
        return statistics

    def update(self, statistics: Tensor, logits: Tensor, row_count: Tensor | None = None) -> None:
        native.paper_update(self._class_count, self._corrects, statistics, self._state)
        if self._max_cost < math.inf:  # without an output, this only sets the withheld fraction
            native.paper_apply(logits, row_count, self._max_cost, True, self._state, None)

    def apply(self, logits: Tensor, row_count: Tensor | None = None, *, is_counted: bool = True) -> Tensor:
        output = torch.empty_like(logits)
        native.paper_apply(logits, row_count, self._max_cost, is_counted, self._state, output)
        return output

    def add_feedback(
        self, columns: Tensor, logits: Tensor, labels: Any, unadapted_logits: Tensor | None = None
    ) -> None:
        raise ValueError("feedback needs shift_test=True, got False: the paper's rule takes no labels")

    def get_output_transform(self) -> tuple[float, Tensor]:
        return 1.0, (1 - self._saved_fields["withheld"]) * self._saved_fields["correction"]

    def get_diagnostics(self, column_names: Sequence[str] | None = None) -> dict[str, Any]:
        state: dict[str, Any] = {name: value.tolist() for name, value in self._saved_fields.items()}
        correction = self.get_output_transform()[1].tolist()
        action = "The classes are corrected towards balance" if self._corrects else "Nothing is corrected"
        return create_empty_diagnostics() | {
            **{name: int(state[name]) for name in COUNTER_NAMES},
            **{name: state[name] if any(state[name]) else None for name in _SHARE_NAMES},
            "correction": correction if state["steps"] else None,
            "strength": max(correction) - min(correction),
            "withheld": state["withheld"],
            "explanation": f"{action}, with no test for a shift.",
        }

    def get_mutable_tensors(self) -> list[Tensor]:
        return [self._state]

    def start_from(self, correction: Tensor, counters: Mapping[str, Any]) -> None:
        """`counters` may also hold the priors, from which the rule then continues."""
        self.reset()
        for name, value in {**counters, "correction": correction}.items():
            self._saved_fields[name].copy_(torch.as_tensor(value, dtype=torch.float64))
