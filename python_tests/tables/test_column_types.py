from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from pft3a_fast.tables import ColumnType, Notation, NumberParser, convert_to_frame, infer_column_types

VALUES = [1.5, -2.25, None, 8.0] * 5
DECIMALS = [None if value is None else Decimal(value) for value in VALUES]
ARROW_COLUMNS = {
    "float16": pa.array(VALUES).cast(pa.float16()),
    "float32": pa.array(VALUES, pa.float32()),
    "decimal128": pa.array(DECIMALS, pa.decimal128(9, 2)),
    "decimal256": pa.array(DECIMALS, pa.decimal256(50, 2)),
    "string": pa.array(VALUES).cast(pa.string()),
}
NUMERIC_FRAMES = {
    "Decimal objects": pd.DataFrame({"x": DECIMALS}),
    "float objects": pd.DataFrame({"x": VALUES}, dtype=object),
    "float16": pd.DataFrame({"x": VALUES}, dtype="float16"),
    "nullable": pd.DataFrame({"x": VALUES}, dtype="Float32"),
    "sparse": pd.DataFrame({"x": VALUES}).astype("Sparse[float64]"),
    **{f"Arrow table, {name}": pa.table({"x": array}) for name, array in ARROW_COLUMNS.items()},
    **{
        f"ArrowDtype, {name}": pa.table({"x": array}).to_pandas(types_mapper=pd.ArrowDtype)
        for name, array in ARROW_COLUMNS.items()
    },
}


def assert_numeric_column(table, notation):
    frame = convert_to_frame(table)
    assert infer_column_types(frame, notation=notation) == [ColumnType.NUMBER]
    expected = np.array(VALUES, float)
    expected[np.isin(expected, notation.marker_values)] = np.nan
    assert_array_equal(NumberParser.fit(frame["x"], notation).parse_column(frame["x"], notation), expected)


@pytest.mark.parametrize("storage", NUMERIC_FRAMES)
@pytest.mark.parametrize("missing", [[], [8]])
def test_infer_column_types_accepts_numeric_storage(storage, missing):
    assert_numeric_column(NUMERIC_FRAMES[storage], Notation(missing=missing))


@pytest.mark.parametrize("array_name", ["float32", "decimal128", "string"])
def test_infer_column_types_accepts_polars_numbers(array_name):
    polars = pytest.importorskip("polars")
    assert_numeric_column(polars.DataFrame(pa.table({"x": ARROW_COLUMNS[array_name]})), Notation())


@pytest.mark.parametrize("types_mapper", [None, pd.ArrowDtype])
def test_infer_column_types_treats_dictionary_as_category(types_mapper):
    frame = pa.table({"x": pa.array([10, 20, 30] * 5).dictionary_encode()}).to_pandas(types_mapper=types_mapper)
    assert infer_column_types(frame) == [ColumnType.CATEGORY]


def test_infer_column_types_applies_overrides():
    frame = pd.DataFrame({"a": [1, 2], "b": ["01", "02"], "c": [1.5, 2.5], "d": "same"})
    actual = infer_column_types(frame, categorical=["A"], numeric="b", ignore=["c"])
    assert actual == [ColumnType.CATEGORY, ColumnType.NUMBER, ColumnType.IGNORED, ColumnType.CONSTANT]
