"""Streams a CSV file as Arrow batches of text."""

import codecs
import collections
import contextlib
import dataclasses
import io
import itertools
import tempfile
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pft3a_fast.tables.cells import NUMBER_PATTERN
from pft3a_fast.tables.csv_validation import HEADER_ADVICE, CsvValidator, suggest_encoding
from pft3a_fast.tables.file_formats import get_default_delimiter
from pft3a_fast.tables.notation import AMBIGUOUS_POINT_ADVICE, INTEGER_OR_GROUPED_PATTERN
from pft3a_fast.utils.errors import InputError, Message, Option
from pft3a_fast.utils.files import create_scratch_directory

BLOCK_BYTES = 1 << 20  # also the maximum row length

_PADDING_BATCH_ROWS = 16384


@dataclasses.dataclass(frozen=True)
class CsvFormat:
    """The dialect of a CSV file. `decimal` and `missing` form a `Notation`, which applies to Parquet files too."""

    delimiter: str | None = None  # by default, the most frequent candidate in the header
    encoding: str = "utf-8"
    skip_rows: int = 0  # lines above the header
    decimal: str | None = None
    missing: Sequence[str] = ()
    header: Sequence[str] = ()  # the column names, for a file without a header line
    skip_footer: int | None = None  # non-blank lines below the table; if None, a row of totals raises an error

    def __post_init__(self) -> None:
        if self.delimiter is not None and len(self.delimiter.encode()) != 1:
            raise ValueError(f"delimiter must be one ASCII character, got {self.delimiter!r}")
        if self.skip_rows < 0:
            raise ValueError(f"skip_rows must be 0 or more, got {self.skip_rows}")
        if self.skip_footer is not None and self.skip_footer < 0:
            raise ValueError(f"skip_footer must be 0 or more, got {self.skip_footer}")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"encoding must be a name such as cp1252 or utf-16, got {self.encoding!r}") from None


class CsvReader:
    """Reads every cell as text, so that a column's type cannot depend on which rows share a block."""

    expected_content = "a complete CSV file, with rows up to 1 MiB"

    def __init__(self, path: Path, csv: CsvFormat, expected_names: Sequence[str]) -> None:
        self.padding_row_count = 0
        self._path = path
        self._csv = csv
        self._expected_names = expected_names
        self._names: list[str] = []
        self._validator: CsvValidator | None = None
        self._has_whitespace_lines = False

    def read_metadata(self) -> tuple[pa.Schema, int]:
        """Return the schema, and a row count that is estimated from the first block. Call this first."""
        self._utf8_path = self._prepare_file()
        first_line = self._read_first_line()
        self._delimiter = self._csv.delimiter or self._detect_delimiter(first_line)
        if first_line.replace('"', "").split(self._delimiter) == list(self._csv.header):  # the file has that header
            self._csv = dataclasses.replace(self._csv, header=())
        self._validator = CsvValidator(
            self._utf8_path,
            self._delimiter,
            skip_rows=self._csv.skip_rows,
            removed_footer_lines=self._csv.skip_footer or 0,
            header_width=len(self._csv.header),
            expected_names=self._expected_names,
            max_row_bytes=BLOCK_BYTES,
        )
        with contextlib.closing(self._read_blocks()) as blocks:
            first_block = next(blocks)
        self._names = first_block.schema.names
        block_count = max(1, self._utf8_path.stat().st_size / BLOCK_BYTES)
        return first_block.schema, round(len(first_block) * block_count)

    def read_batches(self, names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        self._reject_summary_rows()
        are_quotes_checked = False
        unambiguous_indices: set[int] = set()
        with contextlib.closing(self._read_blocks()) as blocks:
            for batch in self._drop_trailing_padding(blocks) if len(self._names) > 1 else blocks:
                if not are_quotes_checked and _has_line_break(batch):
                    if message := self._find_first_error():
                        raise InputError(f"cannot read {self._path}. ", *message)
                    are_quotes_checked = True
                selected = batch if names is None else batch.select(names)
                if self._delimiter == ";" and not self._csv.decimal:
                    self._reject_ambiguous_points(selected, unambiguous_indices)
                yield selected

    def explain_read_error(self, error: Exception) -> Message:
        if self._validator is None:
            return suggest_encoding(self._path) if isinstance(error, UnicodeError) else ()
        try:
            return self._validator.find_first_error()
        except OSError:  # a damaged archive fails again
            return ()

    def explain_missing_columns(self) -> Message:
        if self._validator and (advice := self._validator.suggest_layout()):
            return advice
        return HEADER_ADVICE if any(NUMBER_PATTERN.fullmatch(name.strip()) for name in self._names) else ()

    def _find_first_error(self) -> Message:
        return self._validator.find_first_error() if self._validator else ()

    def _reject_summary_rows(self) -> None:
        """A row of totals is valid CSV, and would otherwise be trained on or predicted."""
        if self._csv.skip_footer is not None or self._validator is None:
            return
        if advice := self._validator.suggest_footer(len(self._names)):
            alternative = ", and otherwise ", Option("skip_footer", 0)
            raise InputError(f"{self._path} ends with a total or a note. ", *advice, *alternative)

    def _prepare_file(self) -> Path:
        """Return the path of the file, or of a temporary copy in UTF-8 and without the footer.

        Arrow can transcode, but calls Python from its own threads, which hangs or aborts a process that exits early.
        """
        if codecs.lookup(self._csv.encoding).name == "utf-8" and not self._csv.skip_footer:
            return self._path
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        copy_path = cleanup.enter_context(create_scratch_directory(tempfile.gettempdir())) / "table.csv"
        with (
            io.TextIOWrapper(pa.input_stream(self._path), self._csv.encoding, newline="") as source,
            copy_path.open("w", encoding="utf-8", newline="") as destination,
        ):
            destination.writelines(_drop_last_lines(source, self._csv.skip_footer or 0))
        return copy_path

    def _read_first_line(self) -> str:
        with pa.input_stream(self._utf8_path) as file:
            lines = file.read(BLOCK_BYTES).splitlines()[self._csv.skip_rows :]
        return next(filter(None, lines), b"").decode("utf-8-sig", "replace")

    def _detect_delimiter(self, header_line: str) -> str:
        unquoted_text = "".join(header_line.split('"')[::2])
        return max(get_default_delimiter(self._path) + ",;\t|", key=unquoted_text.count)

    def _open_stream(self) -> pyarrow.csv.CSVStreamingReader:
        read_options = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=BLOCK_BYTES, skip_rows=self._csv.skip_rows, column_names=self._csv.header
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter,
            newlines_in_values=True,
            ignore_empty_lines=len(self._names) != 1,  # with one column, an empty line is a missing cell
        )
        if self._has_whitespace_lines:
            parse_options.invalid_row_handler = lambda row: "error" if row.text.strip() else "skip"
        convert_options = pyarrow.csv.ConvertOptions(
            default_column_type=pa.string(), null_values=[""], strings_can_be_null=True
        )
        return pyarrow.csv.open_csv(self._utf8_path, read_options, parse_options, convert_options)

    def _read_blocks(self) -> Generator[pa.RecordBatch]:
        """Yield at least one block.

        Arrow skips whitespace-only lines only through a callback, which prints tracebacks for a damaged file. So the
        callback is installed on a retry, after validation.
        """
        block_count = 0
        try:
            with self._open_stream() as stream:
                for block in stream:
                    block_count += 1
                    yield block
                if not block_count:
                    yield pa.RecordBatch.from_pylist([], stream.schema)
        except pa.ArrowInvalid:
            if self._has_whitespace_lines or self._find_first_error():
                raise
            self._has_whitespace_lines = True
            yield from itertools.islice(self._read_blocks(), block_count, None)

    def _drop_trailing_padding(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Drop the empty rows that spreadsheets write below the data. Interior ones stay, to keep rows aligned."""
        self.padding_row_count = 0
        for batch in batches:
            non_empty_indices = pc.indices_nonzero(pc.coalesce(*batch.columns).is_valid())
            stop = non_empty_indices[-1].as_py() + 1 if len(non_empty_indices) else 0
            while stop and self.padding_row_count:
                row_count = min(self.padding_row_count, _PADDING_BATCH_ROWS)
                yield pa.record_batch([pa.nulls(row_count, pa.string())] * batch.num_columns, schema=batch.schema)
                self.padding_row_count -= row_count
            self.padding_row_count += len(batch) - stop
            yield batch[:stop]

    def _reject_ambiguous_points(self, batch: pa.RecordBatch, unambiguous_indices: set[int]) -> None:
        """Locales that delimit with semicolons write 1234 as 1.234. A cell in any other format disambiguates."""
        for index in set(range(batch.num_columns)) - unambiguous_indices:
            texts = pc.utf8_trim_whitespace(batch[index])
            if not pc.all(pc.match_substring_regex(texts, INTEGER_OR_GROUPED_PATTERN), min_count=0).as_py():
                unambiguous_indices.add(index)
            elif (row_index := pc.index(pc.match_substring_regex(texts, r"\d\.\d"), True).as_py()) >= 0:
                raise InputError(
                    f"column {batch.schema.names[index]!r} of {self._path} holds {texts[row_index].as_py()!r}, which "
                    "is ambiguous. ",
                    *AMBIGUOUS_POINT_ADVICE,
                )


def _drop_last_lines(lines: Iterable[str], count: int) -> Iterator[str]:
    """Drop the last `count` non-blank lines, each with the blank lines that follow it."""
    pending: collections.deque[str] = collections.deque()
    for line in lines:
        if pending and not line.strip():
            line = pending.pop() + line
        pending.append(line)
        if len(pending) > count:
            yield pending.popleft()


def _has_line_break(batch: pa.RecordBatch) -> bool:
    """Return whether a name or a cell has a line break. A string array's last buffer holds its characters."""
    buffers = ["".join(batch.schema.names).encode(), *(bytes(column.buffers()[-1] or b"") for column in batch.columns)]
    return any(b"\n" in buffer or b"\r" in buffer for buffer in buffers)
