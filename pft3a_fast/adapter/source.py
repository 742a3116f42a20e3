"""What an adapter knows of its source, measured once from the caller's rows."""

import dataclasses
from typing import Any, Self

import torch

from pft3a_fast.compat import adapter_states
from pft3a_fast.correction import check_class_count, check_labels, select_source_rows
from pft3a_fast.online import SourceProfile, compute_row_fingerprint
from pft3a_fast.wrapper import Batch, ColumnLayout, ModelRunner

_FORWARD_PASS_ROWS = 8192  # bounds the memory of the model's activations


@dataclasses.dataclass(frozen=True)
class Source:
    profile: SourceProfile | None = None
    fingerprint: str = ""
    inputs: list[Any] | None = None  # of the rows' ColumnLayout
    column_names: list[str] | None = None
    compat_data: dict[str, Any] = dataclasses.field(default_factory=dict)  # only the compat package reads it

    @classmethod
    def from_rows(cls, runner: ModelRunner, rows: Any, labels: Any, prior: Any) -> Self:
        """`rows` is the `source_rows` option: None, an input of the model, or what was measured of one before."""
        if rows is None or isinstance(rows, cls | SourceProfile):
            if labels is not None:
                raise ValueError(f"source_labels needs source_rows to be the labelled rows, got {type(rows).__name__}")
            return cls(rows, rows.compute_fingerprint()) if isinstance(rows, SourceProfile) else rows or cls()
        try:
            batch = runner.parse_call(rows if isinstance(rows, tuple) else (rows,), {})
        except (TypeError, ValueError) as error:
            raise type(error)(f"source_rows must be an input for the model: {error}") from error
        check_class_count(batch.spec.class_count, prior)
        if labels is not None:
            labels = check_labels("source_labels", labels, batch.row_count, batch.spec.class_count)
        layout = ColumnLayout.from_batch(batch)
        fingerprint = compute_row_fingerprint(layout.read_columns(batch), labels)
        compat_data = adapter_states.summarize_source(batch, layout)
        if batch.is_separable:
            indices = select_source_rows(batch.row_count, labels)
            batch = batch.map(lambda tensor: tensor[indices])
            labels = None if labels is None else labels[indices]
        logits = torch.cat([runner.run_model(part).logits.cpu() for part in batch.split(_FORWARD_PASS_ROWS)])
        profile = SourceProfile.from_rows(layout.read_columns(batch).cpu(), logits, layout.codes, labels, prior)
        return cls(profile, fingerprint, layout.inputs, compat_data=compat_data)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values and tensors, so that a pickle names none of our classes."""
        return vars(self) | {"profile": self.profile and self.profile.to_tensors()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        source = cls(**values)
        tensors = values["profile"]
        return dataclasses.replace(source, profile=SourceProfile.from_tensors(tensors)) if tensors else source

    def select_layout(self, batch: Batch) -> ColumnLayout:
        return ColumnLayout.from_batch(batch) if self.inputs is None else ColumnLayout(self.inputs)

    def select_column_names(self, layout: ColumnLayout) -> list[str]:
        if self.column_names is None:
            return layout.names
        if len(self.column_names) != layout.column_count:
            raise ValueError(
                f"column_names must name the {layout.column_count} input columns, got {len(self.column_names)}"
            )
        return self.column_names
