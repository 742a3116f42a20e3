"""The features of one numeric or categorical column.

scikit-learn computes the statistics, which are stored as plain values. They serialize to JSON, and encoding neither
imports scikit-learn nor pays for its input validation.
"""

import dataclasses
import functools
from typing import Self

import numpy as np
import pandas as pd

from pft3a_fast.tables import cells
from pft3a_fast.tables.notation import Notation
from pft3a_fast.tables.number_parser import NumberParser

_MAX_Z_SCORE = 1e12  # keeps an extreme cell finite in a float32 network, and a unit error visible to the adapter
_RANGE_MARGIN = 0.25  # added to each side of the training range, as a proportion of its width


@dataclasses.dataclass
class NumberColumn:
    """A z-score, 0 where missing, followed by a missing indicator if the training column had missing cells."""

    name: str
    mean: float
    scale: float
    has_missing_indicator: bool
    min_z_score: float  # the training range with its margin
    max_z_score: float
    parser: NumberParser

    @classmethod
    def fit(cls, column: pd.Series, notation: Notation) -> Self | None:
        """Return None if no cell is finite."""
        from sklearn.preprocessing import StandardScaler

        parser = NumberParser.fit(column, notation)
        values = parser.parse_column(column, notation)
        finite_values = values[np.isfinite(values)]
        if len(finite_values) == 0:
            return None
        scaler = StandardScaler().fit(finite_values[:, None])
        mean = float(scaler.mean_[0])
        if margin := _RANGE_MARGIN * np.ptp(finite_values):
            scale = float(scaler.scale_[0])
            min_z_score = float((finite_values.min() - margin - mean) / scale)
            max_z_score = float((finite_values.max() + margin - mean) / scale)
        else:  # only the indicator varies, so no weight is trained on the value: map every value to 0
            scale = float(np.finfo(np.float64).max)
            min_z_score = -1.0
            max_z_score = 1.0
        return cls(str(column.name), mean, scale, len(finite_values) < len(values), min_z_score, max_z_score, parser)

    @functools.cached_property
    def feature_names(self) -> list[str]:
        return [self.name, f"{self.name} is missing"] if self.has_missing_indicator else [self.name]

    def write_features(self, column: pd.Series, notation: Notation, out: np.ndarray) -> np.ndarray:
        """Fill the zeroed `out` [n, features], and return the mask [n] of finite cells."""
        values = self.parser.parse_column(column, notation)
        is_finite = np.isfinite(values)
        out[:, 0] = np.where(is_finite, (values - self.mean) / self.scale, 0).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        if self.has_missing_indicator:
            out[:, 1] = ~is_finite
        return is_finite


@dataclasses.dataclass
class CategoryColumn:
    """One-hot, with missing as the level "". Rare and unseen levels share a feature if training had rare levels."""

    name: str
    levels: list[str]
    has_rare_feature: bool

    @classmethod
    def fit(cls, column: pd.Series, notation: Notation, max_levels: int, min_level_rows: int) -> Self:
        from sklearn.preprocessing import OneHotEncoder

        text_codes, texts = cells.factorize_texts(notation.normalize_column(column))
        levels, level_codes = np.unique(np.array(texts, object), return_inverse=True)
        encoder = OneHotEncoder(min_frequency=min_level_rows, max_categories=max_levels + 1)
        encoder.fit(level_codes[text_codes, None])
        rare_codes = encoder.infrequent_categories_[0]
        if rare_codes is None:
            rare_codes = np.empty(0, int)
        frequent_levels = levels[np.setdiff1d(encoder.categories_[0], rare_codes)].tolist()
        vocabulary = cells.Vocabulary(frequent_levels)  # a rare variant of a frequent level counts as that level
        return cls(str(column.name), frequent_levels, -1 in map(vocabulary.find_index, levels[rare_codes]))

    @functools.cached_property
    def feature_names(self) -> list[str]:
        level_names = [f"{self.name}={level}" for level in self.levels]
        return [*level_names, f"{self.name} is rare"] if self.has_rare_feature else level_names

    @functools.cached_property
    def _vocabulary(self) -> cells.Vocabulary:
        return cells.Vocabulary(self.levels)

    def write_features(self, column: pd.Series, notation: Notation, out: np.ndarray) -> np.ndarray:
        """Fill the zeroed `out` [n, features], and return the mask [n] of cells with a frequent, non-missing level."""
        indices = self._vocabulary.find_indices(notation.normalize_column(column))
        is_frequent = indices >= 0
        out[np.arange(len(out)), indices] = is_frequent | self.has_rare_feature  # index -1 is the rare feature
        return is_frequent & (indices != self._vocabulary.find_index(""))
