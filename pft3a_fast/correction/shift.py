"""The default corrector: it tests for a label shift, and corrects one as far as it is confirmed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pft3a_fast.backend import native
from pft3a_fast.correction.config import CorrectionConfig, CorrectionMode
from pft3a_fast.correction.diagnostics import build_diagnostics
from pft3a_fast.correction.feedback import DelayedLabelBuffer
from pft3a_fast.correction.fields import PackedTensorViews, constants
from pft3a_fast.correction.logits import check_labels, expand_logits
from pft3a_fast.correction.protocol import Corrector
from pft3a_fast.correction.source import SourceStatistics, pack_source
from pft3a_fast.ops.stages import Split

_FIRST_STEP_ITERATIONS = 2  # extra Gauss-Newton steps of moment matching, which starts from no shift


class ShiftCorrector(Corrector):
    """For the modes SHIFT and MONITOR. `reference.correction` has the reference of each kernel and stage."""

    reads_columns = True
    needs_split = False

    def __init__(
        self,
        config: CorrectionConfig,
        class_count: int,
        column_count: int,
        device: torch.device,
        statistics: SourceStatistics | None,
    ) -> None:
        self.config = config
        self._host_source = pack_source(statistics, config, class_count, column_count)
        self._is_on_cpu = device.type == "cpu"
        self.sizes = self._host_source.sizes
        self.source = self._host_source if self._is_on_cpu else self._host_source.copy_to(device)
        self.state = PackedTensorViews(self.sizes, "state", device)
        self.labels = DelayedLabelBuffer(self._host_source)
        self.requires_update_first = True
        self.statistics_size = len(PackedTensorViews(self.sizes, "statistics").flat)
        self.weight_gate = self.state.weight_gate.view(1)
        self.verdict = self.state.verdict.view(1)
        self._saved_fields = self.state.views
        max_cost = 1.0 if config.max_accuracy_cost is None else config.max_accuracy_cost
        self.max_cost = max_cost if config.mode == CorrectionMode.SHIFT else 0.0

    def compute_statistics(
        self,
        columns: Tensor | None,
        logits: Tensor,
        row_count: Tensor | None = None,
        split: Split | None = None,
        excluded_columns: Tensor | None = None,
    ) -> Tensor:
        assert columns is not None
        statistics = self.state.flat.new_empty(self.statistics_size)
        batch = (columns.float(), logits, row_count, excluded_columns)
        native.accumulate_statistics(self.sizes, self.source.flat, self.state.flat, *batch, statistics)
        if self.requires_update_first and not self.sizes.has_source_rows:
            for _ in range(_FIRST_STEP_ITERATIONS):
                trial = self.state.flat.clone()
                native.update_correction(self.sizes, self.source.flat, trial, statistics, logits, row_count, 0, None)
                native.accumulate_statistics(self.sizes, self.source.flat, trial, *batch, statistics)
        return statistics

    def update(self, statistics: Tensor, logits: Tensor, row_count: Tensor | None = None) -> None:
        native.update_correction(
            self.sizes, self.source.flat, self.state.flat, statistics, logits, row_count, self.max_cost, None
        )
        if self.requires_update_first:
            # A GPU is not asked whether the first batch was usable, as that would make the host wait.
            can_read = self._is_on_cpu and row_count is None
            self.requires_update_first = can_read and not self.state.window_rows.item()

    def apply(self, logits: Tensor, row_count: Tensor | None = None, *, is_counted: bool = True) -> Tensor:
        output = torch.empty_like(logits)
        native.apply_correction(self.sizes, self.source.flat, self.state.flat, logits, row_count, is_counted, output)
        return output

    def add_feedback(
        self, columns: Tensor, logits: Tensor, labels: Any, unadapted_logits: Tensor | None = None
    ) -> None:
        labels = check_labels("labels", labels, len(logits), self.sizes.class_count)
        logits = expand_logits(logits)
        scale, offset = self.get_output_transform()
        unadapted = logits if unadapted_logits is None else expand_logits(unadapted_logits)
        outputs = torch.stack([scale * logits + offset.cpu(), unadapted], 1)
        state = self.state.copy_to("cpu")
        self.labels.add_rows(state, columns.detach().cpu(), logits, labels, outputs)
        self.labels.fit_labels(state)
        arrays = (self._host_source.flat, state.flat)
        native.update_correction(self.sizes, *arrays, None, None, None, self.max_cost, constants.CHOOSE_CORRECTION)
        self.state.flat.copy_(state.flat)

    def get_output_transform(self) -> tuple[float, Tensor]:
        if self.config.output == "calibrated":
            return self._host_source.calibration_scale.item(), self.state.correction + self.source.calibration_bias
        return 1.0, self.state.correction.clone()

    def get_diagnostics(self, column_names: Sequence[str] | None = None) -> dict[str, Any]:
        state = self.state.copy_to("cpu")
        return build_diagnostics(self.config, self._host_source, state, self.labels.get_scores(state), column_names)

    def get_mutable_tensors(self) -> list[Tensor]:
        return [self.state.flat]

    def state_dict(self) -> dict[str, Tensor]:
        flags = {"requires_update_first": torch.tensor(self.requires_update_first, device="cpu")}
        return super().state_dict() | self.labels.state_dict() | flags

    def _get_state_shapes(self, state: Mapping[str, Tensor]) -> dict[str, Sequence[int]]:
        return super()._get_state_shapes(state) | self.labels.get_state_shapes(state) | {"requires_update_first": ()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        self.labels.load_state_dict(state)
        self.requires_update_first = bool(state["requires_update_first"])

    def reset(self) -> None:
        super().reset()
        self.labels = DelayedLabelBuffer(self._host_source)
        self.requires_update_first = True

    def start_from(self, correction: Tensor, counters: Mapping[str, Any]) -> None:
        self.reset()
        self.state.set_fields({**counters, "correction": correction, "unsupervised_correction": correction})
