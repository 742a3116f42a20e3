"""Converts Arrow and Polars tables to pandas without losing precision."""

from typing import Any

import pandas as pd
import pyarrow as pa

from pft3a_fast.tables.cells import TEXT_DTYPE

_PANDAS_DTYPES = {
    # Nullable, because float64 would round the long integers of a column that has nulls.
    pa.int64(): pd.Int64Dtype(),
    pa.uint64(): pd.UInt64Dtype(),
    pa.string(): TEXT_DTYPE,
    pa.large_string(): TEXT_DTYPE,
}


def convert_to_frame(table: Any) -> pd.DataFrame:
    """Convert a Polars frame or an Arrow table. A pandas frame is returned unchanged."""
    if isinstance(table, pd.DataFrame):
        return table
    arrow_table = table.to_arrow() if hasattr(table, "to_arrow") else table
    return arrow_table.to_pandas(types_mapper=_PANDAS_DTYPES.get, ignore_metadata=True, use_threads=False)


def convert_file_rows(table: pa.Table, first_row_number: int = 1) -> pd.DataFrame:
    """Return a frame that is indexed by row number in the file, for error messages."""
    frame = convert_to_frame(table)
    frame.index = pd.RangeIndex(first_row_number, first_row_number + len(frame))
    return frame
