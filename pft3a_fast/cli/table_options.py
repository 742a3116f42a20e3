"""Arguments and checks that the table commands share."""

import argparse
import itertools
import sys
from pathlib import Path

from pft3a_fast.cli import format_message
from pft3a_fast.tables import CsvFormat
from pft3a_fast.utils.devices import add_device_argument
from pft3a_fast.utils.errors import Option


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    csv = parser.add_argument_group("input format")
    csv.add_argument("--delimiter", metavar="CHAR", help="between cells, or 'tab' (default: as in the header)")
    csv.add_argument("--encoding", default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")
    csv.add_argument("--skip-rows", type=int, default=0, metavar="N", help="lines above the header")
    csv.add_argument("--skip-footer", type=int, metavar="N", help="non-blank lines below the table")
    add_column_list(csv, "--header", "the names of all columns, for a file that has no header line")
    csv.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="'.' reads 1,234.5 and ',' reads 1.234,5")
    csv.add_argument("--missing", action="append", default=[], metavar="TEXT", help="read as an empty cell; repeatable")


def add_column_list(parser: argparse._ActionsContainer, flag: str, help: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="COLUMN", help=help)


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of 1 or more, got {text!r}")
    return int(text)


def build_csv_format(args: argparse.Namespace) -> CsvFormat:
    return CsvFormat(
        delimiter="\t" if args.delimiter in ("tab", "\\t") else args.delimiter,
        encoding=args.encoding,
        skip_rows=args.skip_rows,
        skip_footer=args.skip_footer,
        decimal=args.decimal,
        missing=args.missing,
        header=args.header,
    )


def check_distinct_paths(inputs: dict[str, Path | None], outputs: dict[str, Path | None]) -> None:
    """Reject an output that is the same file as an input or another output. The keys name the paths in the error."""
    paths = {name: path for name, path in (inputs | outputs).items() if path is not None}
    for (name, path), (other_name, other_path) in itertools.combinations(paths.items(), 2):
        if other_name in outputs and _is_same_file(path, other_path):
            raise ValueError(f"{other_name} and {name} are the same file, {other_path}; one would overwrite the other")


def _is_same_file(path: Path, other_path: Path) -> bool:
    if path.exists() and other_path.exists():
        return path.samefile(other_path)
    return path.resolve() == other_path.resolve()


def print_note(*message: str | Option) -> None:
    print(f"note: {format_message(message)}", file=sys.stderr)
