"""The correction's options, checked and resolved into one mode."""

import dataclasses
import math
import operator
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Literal, Self

from pft3a_fast.backend import native
from pft3a_fast.utils.validation import check_boolean, check_number

_PRIOR_SUM_TOLERANCE = 0.02  # for shares that were rounded


class CorrectionMode(StrEnum):
    SHIFT = "shift"  # tests for a shift and corrects it
    MONITOR = "watch"  # only tests
    PAPER = "paper"
    NONE = "none"


@dataclasses.dataclass(frozen=True)
class CorrectionConfig:
    mode: CorrectionMode
    realign: bool | tuple[str | int, ...]  # all numeric columns, or some by name or index
    max_accuracy_cost: float | None
    source_prior: tuple[float, ...] | None
    zeta: float
    output: Literal["model", "calibrated"] = "model"

    @classmethod
    def resolve(
        cls,
        calibrate: bool = True,
        shift_test: bool = True,
        realign: bool | Iterable[str | int] = False,
        max_accuracy_cost: float | None = 0.12,
        source_prior: Any = None,
        zeta: float = 0.7,
        output: Literal["model", "calibrated"] = "model",
    ) -> Self:
        """Check `PFT3A`'s keywords of the same names."""
        calibrate = check_boolean("calibrate", calibrate)
        realign = _check_realign(realign)
        if check_boolean("shift_test", shift_test):
            mode = CorrectionMode.SHIFT if calibrate and realign is not True else CorrectionMode.MONITOR
        else:
            mode = CorrectionMode.PAPER if calibrate else CorrectionMode.NONE
        if source_prior is not None and not shift_test:
            raise ValueError("source_prior needs shift_test=True, got False")
        if output not in ("model", "calibrated"):
            raise ValueError(f"output must be 'model' or 'calibrated', got {output!r}")
        if output == "calibrated" and not shift_test:
            raise ValueError("output='calibrated' needs shift_test=True, got False")
        if max_accuracy_cost is not None:
            max_accuracy_cost = check_number("max_accuracy_cost", max_accuracy_cost, 0, 1)
        prior = None if source_prior is None else check_prior(source_prior)
        return cls(mode, realign, max_accuracy_cost, prior, check_number("zeta", zeta, 0, 1, exclusive=True), output)

    @property
    def tests_for_shift(self) -> bool:
        return self.mode in (CorrectionMode.SHIFT, CorrectionMode.MONITOR)

    def check_class_count(self, class_count: int) -> None:
        check_class_count(class_count, self.source_prior)

    def check_source(self, has_labels: bool) -> None:
        """Raise a `ValueError` if the options need source labels and there are none."""
        if self.output == "calibrated" and not has_labels:
            raise ValueError("output='calibrated' needs source_rows and source_labels, got source_labels=None")


def check_class_count(class_count: int, prior: tuple[float, ...] | None = None) -> None:
    """Raise a `ValueError` if `class_count` is over the limit, or differs from the length of `prior`."""
    if class_count > native.MAX_CLASSES:
        raise ValueError(f"the model must score at most {native.MAX_CLASSES} classes, got {class_count}")
    if prior is not None and len(prior) != class_count:
        raise ValueError(f"source_prior must have a share for each of the {class_count} classes, got {len(prior)}")


def check_prior(prior: Any) -> tuple[float, ...]:
    """Return class shares that sum to 1, from shares or from whole counts. Its own result comes back unchanged."""
    message = f"source_prior must list 2 or more classes' shares that sum to 1, or counts, got {prior!r}"
    try:
        shares = [float(share) for share in prior]
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if len(shares) < 2 or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(message)
    total = math.fsum(shares)
    if abs(total - 1) > _PRIOR_SUM_TOLERANCE and any(share % 1 for share in shares):
        raise ValueError(message)
    return tuple(shares if abs(total - 1) < 1e-12 else (share / total for share in shares))


def _check_realign(realign: Any) -> bool | tuple[str | int, ...]:
    if not isinstance(realign, Iterable):
        return check_boolean("realign", realign)
    columns = list(realign)
    is_column = (isinstance(x, str) or (hasattr(x, "__index__") and not isinstance(x, bool)) for x in columns)
    if isinstance(realign, str) or not all(is_column):
        raise ValueError(f"realign must be True, False or a list of column names or indices, got {realign!r}")
    return tuple(str(column) if isinstance(column, str) else operator.index(column) for column in columns) or False
