import csv
import datetime
import uuid
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

IDENTIFIER = uuid.UUID("f81d4fae-7dec-11d0-a765-00a0c91e6bf6")
TIMESTAMP = datetime.datetime(2020, 1, 2, 3, 4, 5)
# Name -> value, Arrow type, expected CSV text.
KEPT_VALUES = {
    "uuid": (IDENTIFIER.bytes, pa.uuid(), str(IDENTIFIER)),
    "binary": (b"\xff\x00", pa.binary(), "0xff00"),
    "binary text": ("Zürich".encode(), pa.large_binary(), "Zürich"),
    "fixed binary": (b"ab", pa.binary(2), "0x6162"),
    "string view": ("=1+1", pa.string_view(), "'=1+1"),
    "json": ('{"a": 1}', pa.json_(), '{"a": 1}'),
    "list": ([1, None], pa.list_(pa.int64()), "[1, null]"),
    "fixed list": ([0.5, 1.5], pa.list_(pa.float32(), 2), "[0.5, 1.5]"),
    "struct": ({"b": b"\xff", "d": TIMESTAMP.date()}, None, '{"b": "0xff", "d": "2020-01-02"}'),
    "map": ([("é", 1)], pa.map_(pa.string(), pa.int8()), '[["é", 1]]'),
    "dictionary": ("a,b", pa.dictionary(pa.int32(), pa.string()), "a,b"),
    "binary dictionary": (b"\xff", pa.dictionary(pa.int32(), pa.binary()), "0xff"),
    "decimal": (Decimal("-12345678901234567890.10"), pa.decimal128(30, 2), "-12345678901234567890.10"),
    "uint64": (2**64 - 1, pa.uint64(), str(2**64 - 1)),
    "float16": (1.5, pa.float16(), "1.5"),
    "boolean": (True, pa.bool_(), "true"),
    "date": (TIMESTAMP.date(), pa.date32(), "2020-01-02"),
    "time": (TIMESTAMP.time(), pa.time64("us"), "03:04:05.000000"),
    "timestamp": (TIMESTAMP, pa.timestamp("ms", "UTC"), "2020-01-02 03:04:05.000Z"),
    "duration": (datetime.timedelta(hours=26), pa.duration("s"), "1 day, 2:00:00"),
    "null": (None, pa.null(), ""),
}


@pytest.fixture
def kept_table(pft3a, target):
    """Writes `t.parquet`, with two rows of inputs. Each kept column has a value and a null."""
    columns = {name: pa.array([value, None], data_type) for name, (value, data_type, _) in KEPT_VALUES.items()}
    inputs = pa.Table.from_pandas(target[:2], preserve_index=False)
    pyarrow.parquet.write_table(pa.table(dict(zip(inputs.column_names, inputs, strict=True)) | columns), "t.parquet")
    return pyarrow.parquet.ParquetFile("t.parquet").read(list(columns))


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_keep_writes_every_parquet_type_to_csv(pft3a, model_file, kept_table):
    pft3a("predict", model_file, "t.parquet", "--out", "out.csv", "--keep", *kept_table.column_names)
    value_row, null_row = read_csv_rows("out.csv")
    assert {name: value_row[name] for name in KEPT_VALUES} == {name: text for name, (*_, text) in KEPT_VALUES.items()}
    assert {null_row[name] for name in KEPT_VALUES} == {""}


def test_keep_copies_every_parquet_type_to_parquet(pft3a, model_file, kept_table):
    pft3a("predict", model_file, "t.parquet", "--out", "out.parquet", "--keep", *kept_table.column_names)
    assert pyarrow.parquet.ParquetFile("out.parquet").read(kept_table.column_names).equals(kept_table)
