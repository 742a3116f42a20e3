"""What every corrector does, and the handling of its state, which they share."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from pft3a_fast.ops.stages import Split

COUNTER_NAMES = ("rows", "bad_rows", "steps", "unusable_batches")


class Corrector(Protocol):
    """A step is `compute_statistics` and `update`, before or after `apply` as `requires_update_first` says.

    `columns` [n, c] are all per-row inputs side by side, after any repair. `logits` are contiguous [n, K], with K = 1
    for a single logit. `row_count`, int32 [] on the device, says where padding starts.

    A step never waits for the device.
    """

    reads_columns: bool  # if not, `columns` may be None
    needs_split: bool  # whether `compute_statistics` needs the result of `stages.split`
    requires_update_first: bool  # whether the next step's `apply` must come after its `update`
    statistics_size: int
    weight_gate: Tensor  # float64 [1], set by `update`: positive if this step may move the weights
    verdict: Tensor  # float64 [1], set by `update`: an index into VERDICTS
    _saved_fields: dict[str, Tensor]  # views of the mutable tensors

    def compute_statistics(
        self,
        columns: Tensor | None,
        logits: Tensor,
        row_count: Tensor | None = None,
        split: Split | None = None,
        excluded_columns: Tensor | None = None,
    ) -> Tensor:
        """Return sums over the rows, which replicas add up. The first is positive if the batch is usable.

        `excluded_columns`, float64 [c] on the device, is nonzero for columns that are far off and not repaired.
        """

    def update(self, statistics: Tensor, logits: Tensor, row_count: Tensor | None = None) -> None:
        """Move the running state, and set the next correction."""

    def apply(self, logits: Tensor, row_count: Tensor | None = None, *, is_counted: bool = True) -> Tensor:
        """Return the corrected logits, as a new tensor. A call that is not counted changes no state."""

    def add_feedback(
        self, columns: Tensor, logits: Tensor, labels: Any, unadapted_logits: Tensor | None = None
    ) -> None:
        """Score labelled rows, and then learn from them. `unadapted_logits` are the source model's, on the raw rows."""

    def get_output_transform(self) -> tuple[float, Tensor]:
        """Return the scale and the offsets [max(K, 2)] that an uncounted call would give a finite row."""

    def get_diagnostics(self, column_names: Sequence[str] | None = None) -> dict[str, Any]: ...

    def get_mutable_tensors(self) -> list[Tensor]:
        """Return every tensor that a step changes. They only ever change in place."""

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self._saved_fields.items()}

    def check_state(self, state: Mapping[str, Tensor]) -> None:
        """Raise a `ValueError` unless `load_state_dict` can take `state`."""
        expected_shapes = self._get_state_shapes(state)
        for name in sorted({*expected_shapes, *state}):
            expected = f"shape {list(expected_shapes[name])}" if name in expected_shapes else "no entry"
            actual = f"shape {list(state[name].shape)}" if name in state else "no entry"
            if actual != expected:
                raise ValueError(f"the correction's {name} must have {expected}, got {actual}")

    def _get_state_shapes(self, state: Mapping[str, Tensor]) -> dict[str, Sequence[int]]:
        return {name: value.shape for name, value in self._saved_fields.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.check_state(state)
        for name, value in self._saved_fields.items():
            value.copy_(state[name])

    def reset(self) -> None:
        for tensor in self.get_mutable_tensors():
            tensor.zero_()

    def start_from(self, correction: Tensor, counters: Mapping[str, Any]) -> None:
        """Reset, set `counters`, and add `correction` [max(K, 2)] until the next step."""
