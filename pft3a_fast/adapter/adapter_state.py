"""Everything that an adapter has learned. `AdapterState` is its only writer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from pft3a_fast.adapter.options import Options
from pft3a_fast.adapter.source import Source
from pft3a_fast.adapter.trainable_weights import TrainableWeights, WeightsSavepoint
from pft3a_fast.backend import explain_missing_kernels
from pft3a_fast.online import CorrectorSavepoint, OnlineCorrector, SourceProfile, StageInitializer, Stages
from pft3a_fast.wrapper import Batch, ColumnLayout, ModelRunner, find_input_batch_norm

# The `buffer_format` of rows that the model cannot be given again. The text is part of the saved format.
SCORED_ROWS = "columns and logits"


class PendingCorrection(Protocol):
    """A loaded correction whose columns only the next call can show."""

    def build_entries(self) -> dict[str, Tensor]: ...

    def start_stages(self, stages: Stages) -> None: ...


@dataclasses.dataclass(slots=True)
class _StepSavepoint:
    """Copies that only an eager step needs. The weights are copied just before they first change."""

    corrector: CorrectorSavepoint
    weights: WeightsSavepoint | None = None


class AdapterState:
    def __init__(
        self, runner: ModelRunner, weights: TrainableWeights, options: Options, source: Source, is_replicated: bool
    ) -> None:
        self._runner = runner
        self.weights = weights
        self.source = source
        self.online = OnlineCorrector(options.correction, source.profile, is_replicated)
        self.layout = ColumnLayout([])
        self.is_on_cpu = True
        self.has_learned = False  # until then, a call may change the classes and the layout
        self.buffer_format = ""  # SCORED_ROWS, or the names and shapes of the buffered inputs
        self.pending_correction: PendingCorrection | None = None
        self.storage_version = 0  # changes when tensors that graphs refer to are replaced
        self._step_savepoint: _StepSavepoint | None = None
        self._may_find_batch_norm = source.profile is None and (options.shift_test or bool(options.realign))
        self._initialize_for_source()

    @property
    def device(self) -> torch.device:
        return self.online.stages.device

    @property
    def class_count(self) -> int:
        """0 until the source rows, a call or a loaded state shows the classes."""
        return self.online.stages.class_count if self.online.is_configured else 0

    def _initialize_for_source(self) -> None:
        """Check the options against the source rows now, and calibrate a snapshot that precedes the first call."""
        if self.source.profile is not None and self.source.inputs is not None and self.source.profile.class_count:
            self.layout = ColumnLayout(self.source.inputs)
            column_names = self.source.select_column_names(self.layout)
            self.online.configure(self.source.profile.class_count, column_names, self.device)

    def initialize_for_batch(self, batch: Batch) -> None:
        """Size the state for `batch`, on the model's device or, if that has no kernels, on the CPU."""
        online = self.online
        class_count = batch.spec.class_count
        device = self._select_device(batch)
        self.weights.check_precision()
        if self.has_learned and class_count != self.class_count:
            raise ValueError(f"the model must score {self.class_count} classes, as it has so far, got {class_count}")
        pending = self.pending_correction
        keeps_state = self.has_learned and pending is None
        layout = self.layout if keeps_state else self.source.select_layout(batch)
        column_names = self.source.select_column_names(layout)
        profile = self._measure_batch_norm(batch, layout) if self._may_find_batch_norm else None
        is_current = (
            layout == self.layout and device == self.device and online.is_configured_for(class_count, column_names)
        )
        if pending or profile or not is_current:
            initialize = pending.start_stages if pending else online.copy_state_to if keeps_state else None
            online.configure(class_count, column_names, device, initialize, profile)
            self.layout = layout
            self.is_on_cpu = device.type == "cpu"
            self.pending_correction = None
            self.storage_version += 1
        self._may_find_batch_norm = False
        self.weights.move_counters(device)

    def _measure_batch_norm(self, batch: Batch, layout: ColumnLayout) -> SourceProfile | None:
        """A BatchNorm that reads the raw input holds the source's moments in its running statistics."""
        if layout != ColumnLayout.from_batch(batch):
            return None
        with self.weights.use_source_values():
            moments = find_input_batch_norm(self._runner, batch)
        return moments and SourceProfile.from_column_moments(*moments)

    def _select_device(self, batch: Batch) -> torch.device:
        weights = [value for value in self._runner.parameters() if value.is_floating_point()]
        device = weights[0].device if weights else batch.device
        dtype = weights[0].dtype if weights else torch.float32
        return torch.device("cpu") if explain_missing_kernels(device, dtype) else device

    def read_columns(self, batch: Batch) -> Tensor:
        """Return the columns of `batch` on the state's device."""
        columns = self.layout.read_columns(batch)
        return columns if self.is_on_cpu and columns.is_cpu else columns.to(self.device)

    def get_mutable_tensors(self) -> list[Tensor]:
        """Return the tensors that a step changes, always in place."""
        return [*self.weights.values, self.weights.counters, *self.online.stages.get_mutable_tensors()]

    def run_transaction[*Arguments, Result](
        self, call: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Return `call(*arguments)`, and undo it if it raises or is interrupted.

        Tensors are restored only after `include_step_in_transaction`: a graph that was launched runs to its end.
        """
        online = self.online
        had_learned = self.has_learned
        buffer_format = self.buffer_format
        buffer_savepoint = online.row_buffer.create_savepoint()
        try:
            self.mark_changed()
            return call(*arguments)
        except BaseException:
            savepoint = self._step_savepoint
            online.roll_back(buffer_savepoint, savepoint.corrector if savepoint else None)
            if savepoint and savepoint.weights:
                self.weights.roll_back(savepoint.weights)
            self.has_learned = had_learned
            self.buffer_format = buffer_format
            raise
        finally:
            self._step_savepoint = None

    def include_step_in_transaction(self) -> None:
        """Call before an eager step inside `run_transaction`."""
        if self._step_savepoint is None:
            self._step_savepoint = _StepSavepoint(self.online.create_savepoint())

    def mark_changed(self) -> None:
        self.has_learned = True
        self.online.advance_revision()

    def update_weights(self, gradients: list[Tensor], loss_terms: Tensor | None, gate: Tensor) -> None:
        if self._step_savepoint is not None and self._step_savepoint.weights is None:
            self._step_savepoint.weights = self.weights.create_savepoint()
        self.weights.apply_gradients(gradients, loss_terms, gate)

    def replace_buffered_rows(self, buffer_format: str, tensors: list[Tensor]) -> None:
        self.online.row_buffer.load_rows(tensors)
        self.buffer_format = buffer_format

    def handle_moved_parameters(self) -> None:
        """Call after the model's tensors have moved to another device or dtype."""
        self.weights.move_optimizer_state()
        self.storage_version += 1

    def reset(self) -> None:
        self.weights.reset()
        self.online.reset()
        self.has_learned = False
        self.buffer_format = ""
        self.pending_correction = None

    def load_state_dict(
        self,
        entries: Mapping[str, Tensor],
        metadata: Mapping[str, Any],
        initialize_stages: StageInitializer | None = None,
        pending: PendingCorrection | None = None,
    ) -> None:
        """Load a checked state, in place where it can be, so that captured graphs stay valid.

        Only the online corrector's entries can still be refused, and they are loaded first.
        """
        class_count = metadata["classes"]
        layout = ColumnLayout(metadata["inputs"] if self.source.inputs is None else self.source.inputs)
        if pending and self.online.source and self.online.source.column_count != layout.column_count:
            layout = ColumnLayout([("input[0]", [self.online.source.column_count], False)])  # a better guess
        column_names = layout.names if pending or not class_count else self.source.select_column_names(layout)
        stages = self.online.stages
        was_repair_enabled = stages.repairer.is_enabled
        self.online.load_state_dict(entries, class_count, column_names, initialize_stages)
        has_same_layout = not class_count or layout == self.layout
        has_same_weights = metadata["adapted"] == self.weights.names
        has_same_stages = self.online.stages is stages and stages.repairer.is_enabled == was_repair_enabled
        if not (has_same_layout and has_same_weights and has_same_stages):
            self.storage_version += 1
        self.weights.reset()
        if not has_same_weights:
            self.weights.select_parameters(self._runner.model, metadata["adapted"])
        self.weights.load_entries(entries, metadata["optimizer"])
        self.layout = layout if class_count else self.layout
        self.has_learned = bool(class_count)
        self.buffer_format = metadata["gathered"]
        self.pending_correction = pending
