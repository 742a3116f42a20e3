"""The canonical text of a cell, independent of its dtype and of the other cells in its column."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

TEXT_DTYPE = pd.StringDtype("pyarrow")
# Missing values in a numeric column. In a categorical column they are ordinary levels: NA is also Namibia.
MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "?", "-", ".", "\\n"})
NUMBER_PATTERN = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,4})?|inf|infinity)", re.IGNORECASE)

_BOOLEAN_VALUES = {"true": 1, "false": 0}
_ZERO_FRACTION_PATTERN = re.compile(r"(-?[0-9]+)\.0*")


def normalize_cell(cell: Any) -> str:
    """Return one text for 1, 1.0 and " 1", one for True and "TRUE", and "" for a missing cell. Leading zeros stay."""
    if not isinstance(cell, str):
        if pd.isna(cell) is True:
            return ""
        if isinstance(cell, float | np.floating) and float(cell).is_integer():
            return str(int(cell))
    text = unicodedata.normalize("NFC", str(cell).strip())
    if text.lower() in _BOOLEAN_VALUES:
        return text.capitalize()
    integer_match = _ZERO_FRACTION_PATTERN.fullmatch(text)
    return integer_match[1] if integer_match else text


def fold_text(text: str) -> str:
    """Remove differences of letter case, character width and whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def is_missing_word(text: str) -> bool:
    return text.lower() in MISSING_WORDS


def parse_plain_number(text: str) -> float | None:
    """Return the value of a number or boolean, NaN for a missing word, and None for any other text."""
    if NUMBER_PATTERN.fullmatch(text):
        return float(text)
    return np.nan if is_missing_word(text) else _BOOLEAN_VALUES.get(text.lower())


def factorize_texts(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return `codes` [n] and `texts`, where row i normalizes to texts[codes[i]]. Texts may repeat; the last is ""."""
    try:
        codes, uniques = column.array.factorize()
    except (TypeError, NotImplementedError):  # unhashable cells, such as lists
        codes, uniques = column.map(normalize_cell).array.factorize()
    dtype = None if uniques.dtype.kind == "f" else object  # as a Python float, float32's 0.1 prints more digits
    values = np.asarray(uniques, dtype)
    return np.where(codes < 0, len(values), codes), [*map(normalize_cell, values), ""]


def count_texts(column: pd.Series) -> Counter[str]:
    """Return the row count of each normalized text."""
    codes, texts = factorize_texts(column)
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(codes).tolist(), strict=False):
        counts[text] += count
    return counts


def is_categorical(column: pd.Series) -> bool:
    """Return whether the dtype is a pandas categorical or an Arrow dictionary."""
    if isinstance(column.dtype, pd.ArrowDtype):
        return bool(pa.types.is_dictionary(column.dtype.pyarrow_dtype))
    return isinstance(column.dtype, pd.CategoricalDtype)


def is_nested(column: pd.Series) -> bool:
    return column.dtype.kind == "O" and any(map(pd.api.types.is_list_like, column.dropna().head(1)))


class Vocabulary:
    """Maps normalized texts to level indices: by exact match, or else by a loose key that only one level has."""

    def __init__(self, levels: Iterable[str]) -> None:
        self._exact_indices = {text: index for index, text in enumerate(levels)}
        self._loose_indices: dict[str | Decimal, int] = {}
        for text, index in self._exact_indices.items():
            key = _compute_loose_key(text)
            self._loose_indices[key] = -1 if key in self._loose_indices else index
        if "" in self._exact_indices:
            self._loose_indices[""] = self._exact_indices[""]

    def find_index(self, text: str) -> int:
        """Return the index of the level that `text` matches, or -1."""
        if text in self._exact_indices:
            return self._exact_indices[text]
        return self._loose_indices.get(_compute_loose_key(text), -1)

    def find_indices(self, column: pd.Series) -> np.ndarray:
        codes, texts = factorize_texts(column)
        return np.array([self.find_index(text) for text in texts])[codes]


def _compute_loose_key(text: str) -> str | Decimal:
    """Return a key that type inference in a spreadsheet or reader preserves: 007 is 7, True is 1, NA is empty."""
    text = fold_text(text)
    if text in MISSING_WORDS:
        return ""
    if text in _BOOLEAN_VALUES:
        return Decimal(_BOOLEAN_VALUES[text])
    return Decimal(text) if NUMBER_PATTERN.fullmatch(text) else text.removesuffix(".")
