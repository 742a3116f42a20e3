"""Stores each finished run in the output directory, so that the same command resumes."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FILE_NAME = "runs.sqlite"
_FORMAT_VERSION = 2


class RunStore:
    """A key-value store. Keys and values are JSON-serializable, and each write is committed at once."""

    def __init__(self, connection: sqlite3.Connection, directory: Path) -> None:
        self._connection = connection
        self._directory = directory
        connection.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT)")
        self.require_unchanged("the format", {"version": _FORMAT_VERSION})

    def get_value(self, key: Any) -> Any:
        row = self._connection.execute("SELECT value FROM entries WHERE key = ?", [json.dumps(key)]).fetchone()
        return row and json.loads(row[0])

    def set_value(self, key: Any, value: Any) -> None:
        self._connection.execute("REPLACE INTO entries VALUES (?, ?)", [json.dumps(key), json.dumps(value)])

    def delete_by_prefix(self, first_element: str) -> None:
        """Delete the entries whose key is a list that starts with `first_element`."""
        self._connection.execute("DELETE FROM entries WHERE instr(key, ?) = 1", [f"[{json.dumps(first_element)},"])

    def require_unchanged(self, key: str, fields: dict[str, Any]) -> None:
        """Store `fields` under `key` the first time, and afterwards raise ValueError if they differ."""
        stored = self.get_value(key)
        if stored is None:
            self.set_value(key, fields)
            return
        changes = [
            f"{name} was {stored.get(name)}, and is now {value}"
            for name, value in fields.items()
            if stored.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"{self._directory} holds results of another configuration. In {key}, {'; '.join(changes)}. "
                "Restore the configuration, or use another output directory (--out)"
            )


@contextlib.contextmanager
def open_store(directory: Path) -> Iterator[RunStore]:
    path = directory / FILE_NAME
    directory.mkdir(parents=True, exist_ok=True)
    if not path.exists() and any(directory.iterdir()):
        raise ValueError(f"the output directory must be new, empty or a study's, but {directory} holds other files")
    try:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
            yield RunStore(connection, directory)
    except sqlite3.Error as error:
        raise OSError(f"cannot use {path}: {error}") from error
