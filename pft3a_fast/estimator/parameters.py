"""The constructor parameters of `PFT3AClassifier`, which documents them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch


@dataclasses.dataclass(repr=False, eq=False)
class EstimatorParameters:
    backbone: str = "mlp"
    _: dataclasses.KW_ONLY
    model: Any = None
    preprocessor: Any = None
    categorical: Sequence[str | int] = ()
    numeric: Sequence[str | int] = ()
    ignore: Sequence[str | int] = ()
    missing: Sequence[Any] = ()
    decimal: str | None = None
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None
    adapt: bool | Literal["frozen"] = True
    batch_size: int = 1024
    epochs: int = 100
    backbone_options: Mapping[str, Any] | None = None
    training_options: Mapping[str, Any] | None = None
    adapter_options: Mapping[str, Any] | None = None
    device: str | torch.device | None = None
    random_state: int | np.random.RandomState | None = 0


@dataclasses.dataclass(frozen=True)
class StreamOptions:
    """The parameters that are fixed from one `reset` to the next."""

    batch_size: int
    adapter_options: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.batch_size, int | np.integer) or self.batch_size < 1:
            raise ValueError(f"batch_size must be an integer of at least 1, got {self.batch_size!r}")

    def name_realigned_columns(self, column_names: Sequence[str] | None) -> Self:
        """Replace the indices in `realign` with names, since the adapter's features are not in the order of X.

        Without `column_names`, a column's name is its index.
        """
        columns = self.adapter_options.get("realign", False)
        if isinstance(columns, str) or not isinstance(columns, Iterable):
            return self
        names_by_index = dict(enumerate(column_names or ()))
        names = [names_by_index.get(column, str(column)) for column in columns]
        return dataclasses.replace(self, adapter_options=self.adapter_options | {"realign": names})

    def merge_source_options(self, source_options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the adapter's keywords: `source_options`, overridden by `adapter_options`."""
        options = dict(source_options)
        if not self.adapter_options.get("shift_test", True):  # the paper's rule uses the source only to realign
            del options["source_prior"]
            if not self.adapter_options.get("realign"):
                options.pop("source_rows", None)
        return options | self.adapter_options
