"""The step order, row buffer, rollback and serialization that both adapters share.

An adapter calls `repair_columns`, runs its model, calls `correct_logits`, and then `update` or `buffer_scored_batch`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pft3a_fast import ops
from pft3a_fast.correction import STEP_ROWS, CorrectionConfig, RowBuffer
from pft3a_fast.correction.logits import check_labels
from pft3a_fast.correction.row_buffer import BufferSavepoint
from pft3a_fast.online.diagnostics import build_diagnostics
from pft3a_fast.online.modes import CallMode
from pft3a_fast.online.repair_feedback import RepairComparison, RepairEffect, compare_repair
from pft3a_fast.online.source_profile import SourceProfile
from pft3a_fast.online.stages import StageInitializer, Stages
from pft3a_fast.online.verdict_log import VerdictLog
from pft3a_fast.utils.tensors import clone_tensors, copy_tensors, select_section

CPU = torch.device("cpu")


@dataclasses.dataclass(slots=True)
class ScoredBatch:
    """A batch after the forward pass."""

    columns: Tensor | None  # [n, c], before repair; None if `needs_columns` is false
    repaired_columns: Tensor | None
    logits: Tensor  # [n, K]
    # int32 [] on the device: the index at which padding starts. With one, the step never synchronizes the device.
    valid_row_count: Tensor | None = None
    split_inputs: tuple[Tensor, Tensor] | None = None  # the model's logits and features, if it recorded features
    split: ops.stages.Split | None = None  # set by `update`, if the corrector needs one
    statistics: Tensor | None = None  # set by `update`


class CorrectorSavepoint(NamedTuple):
    """The state that a step changes."""

    tensors: list[Tensor]
    requires_update_first: bool


class OnlineCorrector:
    """Owns the stages, the row buffer and the revision. Until `configure`, it has two classes and no columns."""

    def __init__(self, config: CorrectionConfig, source: SourceProfile | None, is_replicated: bool = False) -> None:
        config.check_source(source is not None and source.statistics.has_labels)
        self.config = config
        self.source = source
        self._is_replicated = is_replicated  # replicas learn only from the statistics that they share
        self._verdict_log = VerdictLog()
        self.row_buffer = RowBuffer()
        self.revision = 0  # changes whenever the state may have
        self.is_configured = False
        placeholder_config = dataclasses.replace(config, source_prior=None, realign=False, output="model")
        self.stages = Stages.create(placeholder_config, None, 2, [], CPU)

    def configure(
        self,
        class_count: int,
        column_names: Sequence[str],
        device: torch.device,
        initialize: StageInitializer | None = None,
        source: SourceProfile | None = None,
    ) -> None:
        """Replace the stages, and the source if one is given. If that or `initialize` raises, nothing changes."""
        source = source or self.source
        stages = Stages.create(self.config, source, class_count, column_names, device)
        if initialize is not None:
            initialize(stages)
        self.stages = stages
        self.source = source
        self.is_configured = True

    def is_configured_for(self, class_count: int, column_names: Sequence[str]) -> bool:
        return self.is_configured and (class_count, column_names) == (self.stages.class_count, self.stages.column_names)

    def copy_state_to(self, stages: Stages) -> None:
        """A `StageInitializer` that keeps what has been learned."""
        stages.load_state_dict(self.stages.state_dict())

    def begin_step(self) -> None:
        """Call before a large call's step. A later step on older, buffered rows would take the window back in time."""
        self.row_buffer.clear()

    def needs_columns(self, mode: CallMode) -> bool:
        return self.stages.repairer.is_enabled or (mode.is_step and self.stages.corrector.reads_columns)

    def repair_columns(self, columns: Tensor, mode: CallMode, valid_row_count: Tensor | None = None) -> Tensor:
        """Return what the model must see, which on the CPU is `columns` itself if no cell changes.

        A call uses the last step's plan, except that a step which updates first also plans first.
        """
        repairer = self.stages.repairer
        if not repairer.is_enabled:
            return columns
        if mode.is_step and self.stages.corrector.requires_update_first:
            repairer.update_plan(columns, valid_row_count, precedes_output=True)
        return repairer.repair_cells(columns, valid_row_count)

    def may_update_weights(self) -> bool:
        """Return whether the next step is likely to open the weight gate. This synchronizes the device."""
        return self.stages.corrector.requires_update_first or self.weight_gate.item() > 0

    @property
    def weight_gate(self) -> Tensor:
        """float64 [1] on the device: positive if the last step may move the weights."""
        return self.stages.corrector.weight_gate

    def correct_logits(self, batch: ScoredBatch, mode: CallMode) -> Tensor:
        """Return the corrected logits as a new tensor. A first step, and the paper's rule, update before that."""
        corrector = self.stages.corrector
        if mode is CallMode.STEP and corrector.requires_update_first and not self._is_replicated:
            self.update(batch)
        return corrector.apply(batch.logits, batch.valid_row_count, is_counted=mode is not CallMode.FROZEN)

    def update(self, batch: ScoredBatch) -> Tensor:
        """Learn from `batch` unless that has been done, and return its statistics. A replica only computes them."""
        if batch.statistics is not None:
            return batch.statistics
        repairer = self.stages.repairer
        corrector = self.stages.corrector
        if repairer.is_enabled and batch.columns is not None and not corrector.requires_update_first:
            repairer.update_plan(batch.columns, batch.valid_row_count)
        if corrector.needs_split:  # into the confident rows, which stand in for the source, and the uncertain ones
            logits, features = batch.split_inputs or (batch.logits, batch.logits.new_zeros(len(batch.logits), 1))
            batch.split = ops.stages.split(logits, features, self.config.zeta, batch.valid_row_count)
        excluded_columns = repairer.excluded_columns if repairer.is_enabled else None
        batch.statistics = corrector.compute_statistics(
            batch.repaired_columns, batch.logits, batch.valid_row_count, batch.split, excluded_columns
        )
        if repairer.is_enabled:  # the logits of a fault's first batch would look like an abrupt label shift
            batch.statistics *= repairer.step_weight
        if not self._is_replicated:
            corrector.update(batch.statistics, batch.logits, batch.valid_row_count)
        return batch.statistics

    def update_from_statistics(self, statistics: Tensor, logits: Tensor, valid_row_count: Tensor | None) -> None:
        """Learn from the sum of all replicas' statistics. `logits` are this replica's."""
        self.stages.corrector.update(statistics, logits, valid_row_count)

    def buffer_scored_batch(self, batch: ScoredBatch) -> ScoredBatch | None:
        """Buffer a small call. If that fills the buffer, return the batch to pass to `update`."""
        assert batch.columns is not None
        self.row_buffer.append_rows([batch.columns, batch.logits])
        if not self.row_buffer.is_full:
            return None
        columns, logits = self.row_buffer.pop_rows()
        repairer = self.stages.repairer
        repaired = self.repair_columns(columns, CallMode.FROZEN)  # the cells that `logits` came from
        if repairer.is_enabled and self.stages.corrector.requires_update_first:  # `update` then does not plan
            repairer.update_plan(columns)
        return ScoredBatch(columns, repaired, logits)

    def add_feedback(
        self,
        columns: Tensor,
        labels: Any,
        compute_logits: Callable[[Tensor], Tensor],
        unadapted_logits: Tensor | None = None,
    ) -> None:
        """Learn from labelled rows. `compute_logits` runs the adapted model on columns.

        `unadapted_logits` are the source model's on `columns`, if the weights may have changed.
        """
        repaired = self.repair_columns(columns, CallMode.FROZEN)
        if unadapted_logits is None and repaired is not columns:
            unadapted_logits = compute_logits(columns)
        logits = compute_logits(repaired)
        comparison = compare_repair(self.stages.repairer, self.stages.corrector, columns, compute_logits)
        self.stages.corrector.add_feedback(repaired, logits, labels, unadapted_logits)
        if comparison is not None:
            self._review_repair(comparison, check_labels("labels", labels, len(columns), comparison.outputs.shape[2]))
        self.advance_revision()

    def _review_repair(self, comparison: RepairComparison, labels: Tensor) -> None:
        """Overrule a repair that `labels` show to be harmful, unless they are unfair. Restore a helpful one."""
        stages = self.stages
        diagnostics = stages.corrector.get_diagnostics()
        is_unfair = diagnostics["feedback"] is not None and not diagnostics["feedback"]["fair_sample"]
        # While a repair is overruled, the corrector discards the far-off rows, so the rest always look unfair.
        if is_unfair and not stages.repairer.get_diagnostics().overruled_columns:
            return
        stages.repair_evidence.add_rows(comparison, labels, diagnostics["rows"])
        match stages.repair_evidence.classify_effect():
            case RepairEffect.HARMFUL:
                stages.repairer.overrule_plan()
            case RepairEffect.HELPFUL:
                stages.repairer.restore_plan()

    def log_verdict(self) -> None:
        """Call after a step, outside any graph capture. It never synchronizes the device."""
        self._verdict_log.poll_verdict(self.stages)

    def get_diagnostics(self) -> dict[str, Any]:
        diagnostics = build_diagnostics(self.stages, self.source)
        self._verdict_log.record_verdict(diagnostics["shift"])
        return diagnostics | {"gathered_rows": self.row_buffer.row_count}

    def get_advice(self) -> str | None:
        return build_diagnostics(self.stages, self.source)["advice"]

    def advance_revision(self) -> None:
        self.revision += 1

    def create_savepoint(self) -> CorrectorSavepoint:
        stages = self.stages
        return CorrectorSavepoint(clone_tensors(stages.get_mutable_tensors()), stages.corrector.requires_update_first)

    def roll_back(self, buffer_savepoint: BufferSavepoint, savepoint: CorrectorSavepoint | None) -> None:
        self.row_buffer.roll_back(buffer_savepoint)
        if savepoint is not None:
            self.stages.corrector.requires_update_first = savepoint.requires_update_first
            copy_tensors(self.stages.get_mutable_tensors(), savepoint.tensors)

    @contextlib.contextmanager
    def run_dry(self) -> Iterator[None]:
        """Undo whatever the block changes."""
        savepoints = self.row_buffer.create_savepoint(), self.create_savepoint()
        try:
            yield
        finally:
            self.roll_back(*savepoints)

    @property
    def is_before_first_step(self) -> bool:
        """Whether the next step takes another order than the later ones, so that no graph can replay it."""
        return self.stages.corrector.requires_update_first and self.config.tests_for_shift

    @contextlib.contextmanager
    def assume_later_step(self) -> Iterator[None]:
        """Inside, steps take the order of those after the first."""
        corrector = self.stages.corrector
        requires_update_first = corrector.requires_update_first
        try:
            corrector.requires_update_first = requires_update_first and not self.config.tests_for_shift
            yield
        finally:
            corrector.requires_update_first = requires_update_first

    def reset(self) -> None:
        self.stages.reset()
        self.row_buffer.clear()
        self.advance_revision()

    def state_dict(self, includes_stages: bool = True) -> dict[str, Tensor]:
        """Return copies under the keys "gathered.<index>", and "<stage>.<field>" for each stage."""
        entries = {f"gathered.{index}": rows.clone() for index, rows in enumerate(self.row_buffer.get_rows())}
        return entries | (self.stages.state_dict() if includes_stages else {})

    def load_state_dict(
        self,
        entries: Mapping[str, Tensor],
        class_count: int,
        column_names: Sequence[str],
        initialize: StageInitializer | None = None,
    ) -> None:
        """Load all of `state_dict`'s entries or raise. Without the stages' entries, give `initialize` or no classes.

        Stages of the same sizes are loaded in place, so that captured graphs stay valid.
        """
        buffered = select_section(entries, "gathered")
        row_counts = sorted({len(rows) for rows in buffered.values()})
        if len(row_counts) > 1 or max(row_counts, default=0) >= STEP_ROWS:
            raise ValueError(f"the gathered tensors must have one row count below {STEP_ROWS}, got {row_counts}")
        if set(buffered) != set(expected_keys := list(map(str, range(len(buffered))))):
            raise ValueError(f"the gathered tensors must have the indices {expected_keys}, got {sorted(buffered)}")
        if not class_count:
            self.stages.reset()
        elif initialize is None and self.is_configured_for(class_count, column_names):
            self.stages.load_state_dict(entries)
        else:
            initialize = initialize or (lambda stages: stages.load_state_dict(entries))
            self.configure(class_count, column_names, self.stages.device, initialize)
        self.row_buffer.load_rows([buffered[key] for key in expected_keys])
        self.advance_revision()
