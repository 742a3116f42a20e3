"""A task from two labelled tables."""

import numpy as np
import pandas as pd

from pft3a_fast.datasets.task import Split, Task, move_classes_to_front
from pft3a_fast.tables import UNKNOWN, CsvFormat, TableEncoder, encode_labels, find_classes, find_columns, read_table
from pft3a_fast.utils.files import PathLike

type Table = pd.DataFrame | PathLike

_MIN_SOURCE_ROW_COUNT = 20


def from_tables(
    source: Table,
    target: Table,
    label: str = "label",
    name: str = "tables",
    *,
    encoder: TableEncoder | None = None,
    csv: CsvFormat | None = None,
    percent: tuple[int, int] = (70, 10),
) -> Task:
    """Build a task whose shifted stream is `target`.

    `percent` gives the sizes of the train and validation splits of `source`, and the remainder is the unshifted stream.
    `encoder` is fitted on the train split. Classes are numbered in sorted order, rows without a label are dropped, and
    both streams keep the order of their table.
    """
    source_rows, source_labels = _separate_label(source, label, csv)
    target_rows, target_labels = _separate_label(target, label, csv)
    classes = find_classes(source_labels)
    source_y = encode_labels(source_labels, classes)
    target_y = encode_labels(target_labels, classes)
    if (target_y == UNKNOWN).any():
        unknown = target_labels[target_y == UNKNOWN].iloc[0]
        raise ValueError(f"{name}: the target's labels must be among the source's, {classes}, got {unknown}")
    labelled_indices = np.random.RandomState(0).permutation(np.flatnonzero(source_y >= 0))
    if len(labelled_indices) < _MIN_SOURCE_ROW_COUNT:
        raise ValueError(
            f"{name}: the source must have {_MIN_SOURCE_ROW_COUNT} labelled rows or more, got {len(labelled_indices)}"
        )

    boundaries = len(labelled_indices) * np.cumsum(percent) // 100
    parts = [np.sort(part) for part in np.split(move_classes_to_front(labelled_indices, source_y), boundaries)]
    fitted_encoder = (encoder or TableEncoder()).fit(source_rows.iloc[parts[0]])
    train, validation, unshifted = (
        Split.of(fitted_encoder.transform(source_rows.iloc[part]), source_y[part]) for part in parts
    )
    shifted = Split.of(fitted_encoder.transform(target_rows[target_y >= 0]), target_y[target_y >= 0])
    return Task(name, train, validation, unshifted, shifted, fitted_encoder.one_hot_groups)


def _separate_label(table: Table, label: str, csv: CsvFormat | None) -> tuple[pd.DataFrame, pd.Series]:
    frame = table if isinstance(table, pd.DataFrame) else read_table(table, csv)
    name = frame.columns[find_columns([label], [str(name) for name in frame.columns])[label]]
    return frame.drop(columns=name), frame[name]
