"""What the correction and the repair know of the source. It holds none of the source's rows."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from pft3a_fast.correction import SourceStatistics
from pft3a_fast.repair import SourceRanges
from pft3a_fast.utils.files import hash_tensors
from pft3a_fast.utils.tensors import add_prefix, select_section


@dataclasses.dataclass(frozen=True, eq=False)
class SourceProfile:
    """`PFT3A(source_rows=...)` takes one in place of the rows."""

    statistics: SourceStatistics
    ranges: SourceRanges
    fingerprint: str = ""  # identifies the source in saved states; if empty, the tensors' hash does

    @classmethod
    def from_rows(
        cls, columns: Tensor, logits: Tensor, is_code: Tensor, labels: Any = None, prior: Sequence[float] | None = None
    ) -> Self:
        """Measure `columns` [n, c], in arrival order, and the model's `logits` [n, K]. `is_code` [c] marks codes."""
        statistics = SourceStatistics.from_rows(columns, logits, is_code=is_code, labels=labels, prior=prior)
        return cls(statistics, SourceRanges.from_rows(columns, is_code=is_code, logits=logits))

    @classmethod
    def from_column_moments(cls, mean: Tensor, variance: Tensor) -> Self:
        """Describe columns of which only `mean` and `variance` [c] are known; NaN stands for unknown."""
        ranges = SourceRanges.from_column_moments(mean, variance.sqrt())
        return cls(SourceStatistics.from_column_moments(mean, variance), ranges)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        statistics = SourceStatistics.from_tensors(select_section(tensors, "statistics"))
        return cls(statistics, SourceRanges.from_tensors(select_section(tensors, "ranges")))

    def to_tensors(self) -> dict[str, Tensor]:
        return add_prefix("statistics", self.statistics.to_tensors()) | add_prefix("ranges", self.ranges.to_tensors())

    def compute_fingerprint(self) -> str:
        return self.fingerprint or hash_tensors(self.to_tensors())

    @property
    def class_count(self) -> int:
        """0 if the model's scores on the source are unknown."""
        return len(self.statistics.tensors["calibration_bias"]) if self.statistics.has_rows else 0

    @property
    def column_count(self) -> int:
        return self.ranges.column_count


def compute_row_fingerprint(columns: Tensor, labels: Tensor | None) -> str:
    """Return a hash of `columns` [n, c] and their `labels` [n] that does not depend on the order of the rows."""
    table = columns.detach().cpu().float()
    table = table if labels is None else torch.cat([table, labels.cpu().float()[:, None]], 1)
    rows = sorted(map(bytes, table.contiguous().numpy()))
    return hash_tensors({"rows": torch.frombuffer(bytearray().join([b"\0", *rows]), dtype=torch.uint8)}, table.shape)
