"""Finds the classes of a label column, and encodes labels as class indices."""

import re
from typing import Any

import numpy as np
import pandas as pd

from pft3a_fast.tables import cells
from pft3a_fast.tables.columns import format_names

type ClassName = str | int | float | bool

# Sentinel class indices.
MISSING = -1
UNKNOWN = -2

_MAX_UNCHECKED_CLASSES = 30  # a column with more distinct values may be a measurement or an identifier


def find_classes(column: pd.Series) -> list[ClassName]:
    """Return the sorted classes, as the table writes them. NA is a class among words, and missing among numbers."""
    codes, texts = cells.factorize_texts(column)
    used_codes, first_row_indices = np.unique(codes, return_index=True)
    names_by_text: dict[str, Any] = {}
    for code, cell in zip(used_codes, column.iloc[first_row_indices].tolist(), strict=True):
        if texts[code]:
            names_by_text.setdefault(texts[code], cell if isinstance(cell, int | float) else str(cell).strip())
    values = {text: cells.parse_plain_number(text) for text in names_by_text if not cells.is_missing_word(text)}
    if len(values) > 1 and None not in values.values():
        sorted_texts = sorted(values, key=lambda text: values[text] or 0)
        classes = _convert_numeric_names([names_by_text[text] for text in sorted_texts])
    else:
        classes = [*sorted(map(str, names_by_text.values()))]
    _check_classes(classes, column)
    return classes


def _convert_numeric_names(names: list[Any]) -> list[ClassName]:
    """Convert text to int, float or bool where the conversion round-trips, so that CSV and Parquet agree."""
    if not any(isinstance(name, str) for name in names):
        return names
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(name)) for name in names):
        return [int(name) for name in names]
    if all(cells.NUMBER_PATTERN.fullmatch(str(name)) and str(float(name)) == name for name in names):
        return [float(name) for name in names]
    return [False, True] if names == ["False", "True"] else [str(name) for name in names]


def _check_classes(classes: list[ClassName], column: pd.Series) -> None:
    subject = f"label column {column.name!r}"
    if len(classes) < 2:
        raise ValueError(f"{subject} must hold 2 classes or more, got {format_names(classes) or 'none'}")
    has_fractions = any(isinstance(name, float) and name % 1 for name in classes)
    if len(classes) > _MAX_UNCHECKED_CLASSES and (has_fractions or len(classes) > len(column) / 3):
        raise ValueError(
            f"{subject} must hold classes, but has {len(classes):,} distinct values in {len(column):,} rows, "
            "like a measurement or an identifier"
        )
    names_by_folded_text: dict[str, str] = {}
    for name in map(str, classes):
        first_name = names_by_folded_text.setdefault(cells.fold_text(name).removesuffix("."), name)
        if first_name != name:
            raise ValueError(
                f"{subject} holds both {first_name!r} and {name!r}. "
                "Spell them alike if they are one class, or rename one if they are two"
            )


def encode_labels(column: pd.Series, classes: list[ClassName]) -> np.ndarray:
    """Return [n] indices into `classes`, or MISSING, or UNKNOWN."""
    vocabulary = cells.Vocabulary(map(cells.normalize_cell, classes))

    def encode_text(text: str) -> int:
        if text and (index := vocabulary.find_index(text)) >= 0:
            return index
        return MISSING if cells.is_missing_word(text) else UNKNOWN

    codes, texts = cells.factorize_texts(column)
    return np.array([encode_text(text) for text in texts])[codes]
