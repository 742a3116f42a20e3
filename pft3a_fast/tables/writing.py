"""Writes predictions incrementally, as CSV or Parquet."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from pft3a_fast.tables.csv_formatting import format_column
from pft3a_fast.tables.file_formats import get_default_delimiter, is_parquet, is_unsupported
from pft3a_fast.tables.labels import ClassName

_ROW_GROUP_ROWS = 1 << 17


class PredictionWriter(contextlib.ExitStack):
    """Writes the kept columns, `prediction`, and a `probability_<class>` for each class."""

    def __init__(self, path: Path, classes: Sequence[ClassName], kept_schema: pa.Schema) -> None:
        super().__init__()
        if is_unsupported(path):
            raise ValueError(f"the output must be CSV or Parquet, got {path.name}")
        prediction_names = ["prediction", *(f"probability_{name}" for name in classes)]
        for name in set(kept_schema.names) & set(prediction_names):
            raise ValueError(f"cannot keep column {name!r}: the output has a column of that name. Rename it first")
        self._is_csv = not is_parquet(path)
        self._names = [*kept_schema.names, *prediction_names]
        self._classes = pa.array(classes)
        if self._is_csv:
            self._names = format_column(pa.array(self._names)).to_pylist()
            if not pa.types.is_integer(self._classes.type):  # Arrow would write 1.0 as 1, and True as true
                self._classes = format_column(pa.array(map(str, classes)))
        empty_kept = pa.Table.from_batches([], kept_schema)
        schema = self._build_table(empty_kept, np.empty((0, len(classes)), np.float32)).schema
        if self._is_csv:
            options = pyarrow.csv.WriteOptions(delimiter=get_default_delimiter(path))
            writer = pyarrow.csv.CSVWriter(self.enter_context(pa.output_stream(path)), schema, write_options=options)
        else:
            writer = pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=["prediction", *kept_schema.names])
        self._writer = self.enter_context(writer)
        self._pending_tables: list[pa.Table] = []
        self.callback(self._flush_tables)

    def write_rows(self, probabilities: np.ndarray, kept: pa.Table) -> None:
        self._pending_tables.append(self._build_table(kept, probabilities))
        if self._is_csv or sum(map(len, self._pending_tables)) >= _ROW_GROUP_ROWS:
            self._flush_tables()

    def _flush_tables(self) -> None:
        if self._pending_tables:
            self._writer.write_table(pa.concat_tables(self._pending_tables))
            self._pending_tables.clear()

    def _build_table(self, kept: pa.Table, probabilities: np.ndarray) -> pa.Table:
        kept_columns = map(format_column, kept.columns) if self._is_csv else kept.columns
        return pa.table([*kept_columns, self._classes.take(probabilities.argmax(1)), *probabilities.T], self._names)
