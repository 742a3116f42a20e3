"""Locates the invalid line of a CSV file, and suggests the option that makes the file readable.

Arrow lets a stray quote consume the following rows, and reports other errors without a line number. Python's reader is
slower but strict, so it runs only after Arrow has failed or has returned a cell with a line break.
"""

import csv
import dataclasses
import io
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from pft3a_fast.tables.columns import fold_name
from pft3a_fast.utils.errors import Message, Option

HEADER_ADVICE: Message = (
    "If the file has no header line, add one, or name all its columns, as in ",
    Option("header", ["age", "town", "label"]),
)

_QUOTE_ADVICE = 'Delete it, or write the cell in quotes with its own quotes doubled, as in "5"" nail"'
_DELIMITERS = ",;\t|: "
_HEAD_LINES = 300
_MAX_FOOTER_LINES = 100
_SAMPLE_BYTES = 1 << 16
_TOTAL_PATTERN = re.compile(r"(grand )?(totals?|sum)\s*:?", re.IGNORECASE)
_NOTE_PATTERN = re.compile(r"[#*©].*|[^\W\d][^:]*: .*|\S+( \S+){3,}")  # "# comment", "Source: census", or a sentence


def suggest_encoding(path: Path) -> Message:
    with pa.input_stream(path) as file:
        has_null_bytes = b"\0" in file.read(_SAMPLE_BYTES)
    return (
        "It is not text in this encoding. Name its encoding, such as ",
        Option("encoding", "utf-16" if has_null_bytes else "cp1252"),
        ". Save a workbook as CSV. A Parquet file's name must end in .parquet, and an archive's in .gz, .bz2, .zst or "
        ".lz4",
    )


@dataclasses.dataclass
class CsvValidator:
    path: Path  # in UTF-8
    delimiter: str
    skip_rows: int
    removed_footer_lines: int  # already absent from `path`
    header_width: int  # the number of names that the caller supplied, or 0
    expected_names: Sequence[str]
    max_row_bytes: int

    def find_first_error(self) -> Message:
        """Return the first error with its remedy, or () for a valid file."""
        previous_limit = csv.field_size_limit(self.max_row_bytes)
        line_number = self.skip_rows + 1
        width = self.header_width
        try:
            with self._open_text() as text:
                reader = csv.reader(itertools.islice(text, self.skip_rows, None), delimiter=self.delimiter, strict=True)
                for row in reader:
                    width = width or len(row)
                    if row and (message := self._validate_row(row, width, line_number)):
                        return message
                    line_number = self.skip_rows + reader.line_num + 1
        except UnicodeError:
            return suggest_encoding(self.path)
        except csv.Error:
            if advice := self.suggest_layout():
                return advice
            problem = f"Line {line_number} has a stray quote, or is over {self.max_row_bytes:,} bytes long. "
            return problem, *(self._suggest_footer_from(line_number, width) or [_QUOTE_ADVICE])
        finally:
            csv.field_size_limit(previous_limit)
        return ()

    def _validate_row(self, row: list[str], width: int, line_number: int) -> Message:
        if len(row) == width:
            return self._detect_joined_rows(row, line_number)
        if "\0" in "".join(row):
            return suggest_encoding(self.path)
        if len(row) == 1 and not row[0].strip():
            return ()
        if self.header_width or len(row) != width + 1:
            default_advice = "The header needs a name for each cell, and every line as many cells"
        elif row[-1]:
            default_advice = "If each row starts with a row name, put a name for that column at the start of the header"
        else:
            default_advice = f"If each row ends with {self.delimiter!r}, end the header with it too"
        advice = self.suggest_layout() or self._suggest_footer_from(line_number, width) or (default_advice,)
        return f"Line {line_number} has {len(row)} cells, but the header has {width}. ", *advice

    def _detect_joined_rows(self, row: list[str], line_number: int) -> Message:
        """Two stray quotes can form valid CSV. Prose seldom has exactly the header's delimiter count on every line."""
        lines = self.delimiter.join(row).splitlines()
        delimiter_count = len(row) - 1
        has_evidence = (len(lines) - 1) * delimiter_count > 2
        if not has_evidence or any(line.count(self.delimiter) != delimiter_count for line in lines):
            return ()
        return (
            f"A quote on line {line_number} joins {len(lines)} rows into one. {_QUOTE_ADVICE}. "
            "If the cell does hold those lines, save the table as Parquet",
        )

    def suggest_layout(self) -> Message:
        """Return advice if the first lines indicate another delimiter or another header line."""
        with self._open_text(errors="replace") as text:
            head = [text.readline(_SAMPLE_BYTES) for _ in range(self.skip_rows + _HEAD_LINES)]
        if any("\0" in line for line in head):
            return suggest_encoding(self.path)
        lines = {index: line for index, line in enumerate(head) if line.strip()}
        unskipped_lines = {index: line for index, line in lines.items() if index >= self.skip_rows}
        layout = self._find_header_by_names(lines) or self._find_header_by_width(unskipped_lines)
        if layout is None:
            return ()
        header_index, delimiter = layout
        delimiter_advice = () if delimiter == self.delimiter else (" ", Option("delimiter", delimiter))
        if header_index < self.skip_rows or "".join(head[self.skip_rows : header_index]).strip("\r\n"):
            advice = f"If the table starts on line {header_index + 1}, pass ", Option("skip_rows", header_index)
            return *advice, *delimiter_advice
        return (f"If {delimiter!r} separates the cells, pass", *delimiter_advice) if delimiter_advice else ()

    def _find_header_by_names(self, lines: dict[int, str]) -> tuple[int, str] | None:
        """Return the line index and delimiter that match most of `expected_names`, if those are the majority."""
        expected_names = set(map(fold_name, self.expected_names))
        scores = {}
        for delimiter in dict.fromkeys(self.delimiter + _DELIMITERS):
            rows = [_split_line(line, delimiter) for line in lines.values()]
            for index, row, next_row in zip(lines, rows, rows[1:] + rows[-1:], strict=True):
                match_count = len(expected_names.intersection(map(fold_name, row)))
                if 2 * match_count > len(expected_names):
                    scores[index, delimiter] = match_count, len(row) == len(next_row), sum(map(bool, row))
        return max(scores, key=scores.__getitem__, default=None)

    def _find_header_by_width(self, lines: dict[int, str]) -> tuple[int, str] | None:
        """Return the first mostly non-empty line of the typical width, under the most consistent delimiter."""
        if not lines:
            return None
        candidates = dict.fromkeys(self.delimiter + _DELIMITERS)
        rows = {delimiter: [_split_line(line, delimiter) for line in lines.values()] for delimiter in candidates}
        widths = {delimiter: statistics.mode(map(len, reversed(rows[delimiter]))) for delimiter in candidates}
        delimiter = max(candidates, key=lambda key: sum(len(row) == widths[key] > 1 for row in rows[key]))
        for index, row in zip(lines, rows[delimiter], strict=True):
            if len(row) >= widths[delimiter] - 1 and 2 * sum(map(bool, row)) > widths[delimiter]:
                return index, delimiter
        return min(lines), delimiter

    def _suggest_footer_from(self, line_number: int, width: int) -> Message:
        with self._open_text(errors="replace") as text:
            remaining_lines = filter(str.strip, itertools.islice(text, line_number - 1, None))
            line_count = len(list(itertools.islice(remaining_lines, _MAX_FOOTER_LINES + 1)))
        return self.suggest_footer(width, line_count) if line_count <= _MAX_FOOTER_LINES else ()

    def suggest_footer(self, width: int, line_count: int = 0) -> Message:
        """Return advice if the file has a footer: its last `line_count` lines, and any totals or notes above them."""
        lines = self._read_tail()
        rows = [_split_line(line, self.delimiter) for line in lines]
        start = len(rows) - line_count
        min_start = 1 if self.header_width else 2  # a footer follows at least one data row
        if start < min_start:
            return ()
        data_row_count = sum(len(row) == width and any(row) and not _is_summary(row) for row in rows[start:])
        if line_count and 2 * data_row_count >= line_count:
            return ()
        while start > min_start and len(row := rows[start - 1]) == width:
            is_repeated_level = any(other[0] == row[0] != "" for other in rows[: start - 1])
            if any(row) and (is_repeated_level or not _is_summary(row)):
                break
            start -= 1
        first_line = next((line for line, row in zip(lines[start:], rows[start:], strict=True) if any(row)), None)
        if first_line is None:
            return ()
        option = Option("skip_footer", self.removed_footer_lines + len(rows) - start)
        return f"If the table ends above {first_line.strip()[:60]!r}, pass ", option

    def _read_tail(self) -> list[str]:
        """Return the non-blank lines in the last `_SAMPLE_BYTES` or more. The first line may be incomplete."""
        tail = b""
        with pa.input_stream(self.path) as file:
            if file.seekable():
                file.seek(max(0, file.size() - _SAMPLE_BYTES))
            while block := file.read(_SAMPLE_BYTES):
                tail = tail[-_SAMPLE_BYTES:] + block
        return list(filter(str.strip, (line.decode("utf-8", "replace") for line in tail.splitlines())))

    def _open_text(self, errors: str = "strict") -> io.TextIOWrapper:
        return io.TextIOWrapper(pa.input_stream(self.path), "utf-8-sig", errors, newline="")


def _split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:_SAMPLE_BYTES]], delimiter=delimiter))]


def _is_summary(row: list[str]) -> bool:
    """Return whether `row` is a row of totals, or a note that a spreadsheet padded with empty cells."""
    if len(row) > 2 and not any(row[1:]) and _NOTE_PATTERN.fullmatch(row[0]):
        return True
    return len(row) > 1 and bool(_TOTAL_PATTERN.fullmatch(next(filter(None, row), "")))
