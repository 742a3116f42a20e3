"""Reads CSV and Parquet files in chunks, through Arrow."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from pft3a_fast.tables.columns import find_columns
from pft3a_fast.tables.csv_reading import CsvFormat, CsvReader
from pft3a_fast.tables.file_formats import is_parquet, is_unsupported
from pft3a_fast.tables.frames import convert_file_rows
from pft3a_fast.tables.notation import Notation
from pft3a_fast.tables.number_parser import NumberParser, has_only_plain_numbers
from pft3a_fast.utils.errors import InputError, Message
from pft3a_fast.utils.files import PathLike

PARQUET_BATCH_ROWS = 16384
MIN_CHUNK_ROWS = 4096  # a block of a wide CSV file has too few rows to amortize the encoder's overhead


class ParquetReader:
    expected_content = "a complete Parquet file"
    padding_row_count = 0

    def __init__(self, path: Path) -> None:
        self._path = path

    def read_metadata(self) -> tuple[pa.Schema, int]:
        """Return the schema and the row count."""
        with pyarrow.parquet.ParquetFile(self._path) as file:
            return file.schema_arrow, file.metadata.num_rows

    def read_batches(self, names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        # Buffered reads keep memory independent of the row group size.
        with pyarrow.parquet.ParquetFile(self._path, buffer_size=1 << 16, pre_buffer=False) as file:
            yield from file.iter_batches(PARQUET_BATCH_ROWS, columns=names, use_threads=False)

    def explain_read_error(self, error: Exception) -> Message:
        return ()

    def explain_missing_columns(self) -> Message:
        return ()


class TableFile:
    """A Parquet file, by its suffix, or else a CSV file. `expected_names` locate the header in error messages."""

    def __init__(self, path: PathLike, csv: CsvFormat | None = None, expected_names: Sequence[str] = ()) -> None:
        self.path = Path(path)
        _check_input_path(self.path)
        self._reader: ParquetReader | CsvReader
        if is_parquet(self.path):
            self._reader = ParquetReader(self.path)
        else:
            self._reader = CsvReader(self.path, csv or CsvFormat(), expected_names)
        with self._translate_errors():
            self._schema, self.estimated_row_count = self._reader.read_metadata()
        self.names: list[str] = self._schema.names

    @property
    def padding_row_count(self) -> int:
        """The number of empty rows that the last read skipped at the end of the file."""
        return self._reader.padding_row_count

    def select_schema(self, names: Iterable[str]) -> pa.Schema:
        return pa.schema(map(self._schema.field, names))

    def resolve_names(self, expected_names: Sequence[str], required: bool = True) -> list[str]:
        """Return this file's names for the columns that match `expected_names`."""
        try:
            return [self.names[index] for index in find_columns(expected_names, self.names, required).values()]
        except ValueError as error:
            advice = self._reader.explain_missing_columns()
            raise InputError(f"{self.path}: {error}", ". " if advice else "", *advice) from None

    def read_chunks(self, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the columns `names`, or all columns."""
        batches: list[pa.RecordBatch] = []
        with self._translate_errors():
            for batch in self._reader.read_batches(names):
                batches.append(batch)
                if sum(map(len, batches)) >= MIN_CHUNK_ROWS:
                    yield pa.Table.from_batches(batches)
                    batches = []
        if batches:
            yield pa.Table.from_batches(batches)

    def read_frame(self) -> pd.DataFrame:
        chunks = list(self.read_chunks())
        if not any(chunks):
            raise ValueError(f"{self.path} has a header but no rows")
        return convert_file_rows(pa.concat_tables(chunks))

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, UnicodeError, OSError) as error:
            cause = ascii(str(error))[1:-1][:200]  # the error may quote binary data
            advice = self._reader.explain_read_error(error) or (
                f"It must be {self._reader.expected_content} ({cause})",
            )
            raise InputError(f"cannot read {self.path}. ", *advice) from error


def _check_input_path(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if not path.is_file():
        raise ValueError(f"{path} must be one CSV or Parquet file, not a directory or a pipe")
    if is_unsupported(path):
        raise ValueError(f"{path} must be a CSV or Parquet file. Save the table as CSV in UTF-8, and pass that file")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty")


def read_table(path: PathLike, csv: CsvFormat | None = None) -> pd.DataFrame:
    """Read a whole CSV or Parquet file. CSV columns of plain numbers become numeric; the others stay text."""
    csv = csv or CsvFormat()
    notation = Notation(csv.decimal, csv.missing)
    table = TableFile(path, csv)
    frame = table.read_frame().reset_index(drop=True)
    for index, (_, raw_column) in enumerate(frame.items()):
        column = notation.normalize_column(raw_column)
        if not is_parquet(table.path) and has_only_plain_numbers(column):
            values = NumberParser().parse_column(raw_column, notation)
            is_integer = column.str.fullmatch(r"\s*-?[0-9]{1,18}\s*").fillna(False).all()
            column = column.astype("int64") if is_integer else values
        elif isinstance(column.dtype, pd.Int64Dtype) and not column.hasnans:
            column = column.astype("int64")
        frame.isetitem(index, column)
    return frame
