"""The owner of the repair's state."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pft3a_fast.backend import native
from pft3a_fast.repair.diagnostics import RepairDiagnostics, build_diagnostics
from pft3a_fast.repair.layout import (
    FLOAT32_MAX,
    IDENTITY_PLAN,
    SOURCE_FIELDS,
    STATE_FIELDS,
    Method,
    find_planned_columns,
    pack_fields,
    unpack_fields,
)
from pft3a_fast.repair.module import PLAN_FIELDS, RepairModule
from pft3a_fast.repair.source_ranges import SourceRanges

OVERRULE_ROW_COUNT = 32768

_BROKEN_INDEX = STATE_FIELDS.index("is_broken")
_EXCLUDED_INDEX = STATE_FIELDS.index("is_excluded")
_STEP_WEIGHT_INDEX = STATE_FIELDS.index("step_weight")


class CellRepairer:
    """Repairs float32 or float64 columns [n, c] with a plan that each step replaces.

    `repair_cells` and `update_plan` never wait for the device, and the state keeps its address, so a CUDA graph can
    capture them. `row_count`, int32 [] on the device, is the index of the first padding row.
    """

    def __init__(self, ranges: SourceRanges, realigned_columns: Tensor, device: torch.device) -> None:
        """`realigned_columns`, bool [c], get whole-column repair where `ranges.can_realign`."""
        if realigned_columns.shape != (ranges.column_count,):
            raise ValueError(
                f"realigned_columns must have shape [{ranges.column_count}], got {list(realigned_columns.shape)}"
            )
        is_realigned = realigned_columns.cpu().bool() & ranges.can_realign
        self._ranges = ranges
        self._source = pack_fields(ranges.fields | {"is_realigned": is_realigned}, SOURCE_FIELDS).to(device)
        self._quantiles = ranges.quantiles.to(device)
        self._state = self._source.new_empty(len(STATE_FIELDS), ranges.column_count)
        self._is_on_cpu = self._state.is_cpu
        self.is_enabled = ranges.has_ranges or bool(is_realigned.any())  # if false, the caller may skip every call
        self.reset()

    @property
    def excluded_columns(self) -> Tensor:
        """float64 [c], a view of the state: 1 for broken columns, and those that reached the model far off."""
        return self._state[_EXCLUDED_INDEX]

    @property
    def broken_columns(self) -> Tensor:
        """float64 [c], a view of the state: 1 for the diagnostics' `broken_columns`."""
        return self._state[_BROKEN_INDEX]

    @property
    def step_weight(self) -> Tensor:
        """float64 [], a view of the state: 0 if the model received a fault that the new plan repairs, and else 1."""
        return self._state[_STEP_WEIGHT_INDEX, 0]

    def repair_cells(self, columns: Tensor, row_count: Tensor | None = None) -> Tensor:
        """Applies the plan. On the CPU without `row_count`, returns `columns` itself if no cell changes."""
        if self._is_on_cpu and row_count is None and not native.may_repair_cells(columns, self._state):
            return columns
        return _apply_plan(columns, self._state)

    def update_plan(self, columns: Tensor, row_count: Tensor | None = None, *, precedes_output: bool = False) -> None:
        """Replaces the plan by the one that a step's unrepaired `columns` support.

        `precedes_output` says that these rows are then served with the new plan, which the rates,
        `excluded_columns` and `step_weight` take into account.
        """
        native.update_repair_plan(columns, row_count, self._source, self._quantiles, self._state, precedes_output)

    def get_planned_columns(self) -> Tensor:
        """Returns bool [c] on the CPU: where the last step found a fault to repair, overruled or not."""
        return find_planned_columns(self._get_fields()).cpu()

    def preview_repair(self, columns: Tensor, *, is_overruled: bool) -> Tensor:
        """Returns what `repair_cells` would after `overrule_plan` or `restore_plan`, and changes no state."""
        state = self._state.clone()
        fields = unpack_fields(state, STATE_FIELDS)
        fields["overruled_row_count"].copy_(find_planned_columns(fields) & is_overruled)
        return _apply_plan(columns, state)

    def overrule_plan(self) -> None:
        """Stops repairing the columns that have a plan: for `OVERRULE_ROW_COUNT` rows, or until their fault ends."""
        fields = self._get_fields()
        fields["overruled_row_count"].masked_fill_(find_planned_columns(fields), OVERRULE_ROW_COUNT)

    def restore_plan(self) -> None:
        """Undoes `overrule_plan`."""
        self._get_fields()["overruled_row_count"].zero_()

    def build_module(self, start: int, stop: int) -> RepairModule | None:
        """Returns the plan in force for the columns from `start` to `stop`, or None if it can change no cell."""
        fields = unpack_fields(self._state[:, start:stop], STATE_FIELDS)
        is_active = fields["overruled_row_count"] == 0
        plan = {name: fields[name].where(is_active, IDENTITY_PLAN.get(name, 0)) for name in PLAN_FIELDS}
        can_change_cells = plan["imputes_missing"].any() or (is_active & (fields["method"] != Method.NONE)).any()
        return RepairModule(plan) if can_change_cells else None

    def get_diagnostics(self, column_names: Sequence[str] | None = None) -> RepairDiagnostics:
        return build_diagnostics(unpack_fields(self._state.cpu(), STATE_FIELDS), column_names)

    def get_mutable_tensors(self) -> list[Tensor]:
        return [self._state]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: field.clone() for name, field in self._get_fields().items()}

    def check_state(self, state: Mapping[str, Tensor]) -> None:
        """Raises a ValueError unless `load_state_dict` can load `state`."""
        if state.keys() != set(STATE_FIELDS):
            raise ValueError(f"the repair's state must have the keys {sorted(STATE_FIELDS)}, got {sorted(state)}")
        expected_shape = [self._ranges.column_count]
        for name, field in state.items():
            if list(field.shape) != expected_shape:
                raise ValueError(f"the repair's {name!r} must have shape {expected_shape}, got {list(field.shape)}")
            if not field.isfinite().all():
                raise ValueError(f"the repair's {name!r} must be finite, got {field[~field.isfinite()][0].item()}")

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.check_state(state)
        self._state.copy_(pack_fields(state, STATE_FIELDS))
        self.is_enabled = self.is_enabled or bool(self.get_planned_columns().any())

    def reset(self) -> None:
        source = self._ranges.fields
        self._state.zero_()
        fields = self._get_fields()
        for name, value in IDENTITY_PLAN.items():
            fields[name].fill_(value)
        fields["imputes_missing"].copy_((source["is_measurement"] > 0) & (source["missing_rate"] == 0))
        fields["fill_value"].copy_(source["median"])

    def start_from_affine(self, gain: Tensor, offset: Tensor) -> None:
        """Resets the state, and maps every finite cell to `gain * x + offset` [c] until the next step."""
        self.reset()
        fields = self._get_fields()
        fields["gain"].copy_(gain)
        fields["offset"].copy_(offset)
        is_changed = (fields["gain"] != 1) | (fields["offset"] != 0)
        fields["keep_low"].masked_fill_(is_changed, FLOAT32_MAX)
        fields["keep_high"].masked_fill_(is_changed, -FLOAT32_MAX)
        fields["method"].masked_fill_(is_changed, Method.REALIGN)
        self.is_enabled = self.is_enabled or bool(self.get_planned_columns().any())

    def _get_fields(self) -> dict[str, Tensor]:
        return unpack_fields(self._state, STATE_FIELDS)


def _apply_plan(columns: Tensor, state: Tensor) -> Tensor:
    output = torch.empty_like(columns, memory_format=torch.contiguous_format)
    native.repair_cells(columns, state, output)
    return output
