"""The features through which the adapter monitors one column of a wrapped classifier's input."""

import contextlib
import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from pft3a_fast.tables import Notation, NumberParser
from pft3a_fast.utils.errors import InputError

type Level = str | int | float | bool


@dataclasses.dataclass(frozen=True)
class NumericColumn:
    """One feature: the value, or NaN if it is missing."""

    index: int
    name: str
    parser: NumberParser = dataclasses.field(default_factory=NumberParser)

    def parse_values(self, column: pd.Series, notation: Notation) -> np.ndarray:
        """Return float64 [n]. An invalid cell counts as missing, since only the model decides what it accepts."""
        with contextlib.suppress(InputError):
            return self.parser.parse_column(column, notation)
        codes, uniques = column.factorize()
        values = np.full(len(uniques) + 1, np.nan)  # the code of a missing cell is -1
        for index in range(len(uniques)):
            with contextlib.suppress(InputError):
                values[index] = self.parser.parse_column(pd.Series(uniques[index : index + 1]), notation)[0]
        return values[codes]


@dataclasses.dataclass(frozen=True)
class CategoricalColumn:
    """An indicator for each flagged level, one for a missing cell, and one for a level that the source lacks.

    Levels match by equality, as in the model's own encoder: "1" is not 1, and "MALE" is not "Male".
    """

    index: int
    name: str
    flagged_levels: list[Level]
    source_levels: list[Level] | None  # None omits the last two indicators

    @functools.cached_property
    def feature_names(self) -> list[str]:
        names = [f"{self.name}={level}" for level in self.flagged_levels]
        return names if self.source_levels is None else [*names, f"{self.name} is missing", f"{self.name} is unseen"]

    @functools.cached_property
    def _feature_indices(self) -> dict[Level, int]:
        """By level. -1 is no feature."""
        flagged = {_convert_to_level(level): index for index, level in enumerate(self.flagged_levels)}
        return dict.fromkeys(self.source_levels or (), -1) | flagged

    def write_features(self, column: pd.Series, notation: Notation, output: np.ndarray) -> None:
        """Set the indicators in `output` [n, features], which holds zeros."""
        missing_index = len(self.flagged_levels)
        codes, levels = _factorize_levels(column, notation)
        by_code = [self._feature_indices.get(level, missing_index + 1) for level in levels]
        feature_indices = np.array([*by_code, missing_index])[codes]
        row_indices = np.flatnonzero((feature_indices >= 0) & (feature_indices < output.shape[1]))
        output[row_indices, feature_indices[row_indices]] = 1


def count_levels(column: pd.Series, notation: Notation) -> Counter[Level]:
    """Return the row count of each level that occurs, in an order that does not depend on that of the rows."""
    codes, levels = _factorize_levels(column, notation)
    counts = np.bincount(codes[codes >= 0], minlength=len(levels)).tolist()
    return Counter({level: count for level, count in sorted(zip(levels, counts, strict=True), key=repr) if count})


def _convert_to_level(value: Any) -> Level:
    """Return a value that JSON holds."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in (str, int, float, bool) else str(value)


def _factorize_levels(column: pd.Series, notation: Notation) -> tuple[np.ndarray, list[Level]]:
    """Return `codes` [n], with -1 for a missing cell, and the levels that they index."""
    cells = column.array
    codes, uniques = (cells.codes, cells.categories) if isinstance(cells, pd.Categorical) else cells.factorize()
    if notation.missing:
        is_marker = notation.normalize_column(pd.Series(uniques)).isna().to_numpy()
        codes = np.where(np.append(is_marker, True)[codes], -1, codes)
    return codes, list(map(_convert_to_level, uniques.tolist()))
