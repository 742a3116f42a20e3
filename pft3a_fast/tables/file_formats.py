"""File formats by suffix."""

from pathlib import Path

_PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".json", ".jsonl", ".feather", ".arrow", ".zip", ".xz")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET_SUFFIXES


def is_unsupported(path: Path) -> bool:
    return path.suffix.lower() in _UNSUPPORTED_SUFFIXES


def get_default_delimiter(path: Path) -> str:
    return "\t" if ".tsv" in map(str.lower, path.suffixes) else ","
