"""Messages that recommend an option, which Python callers know as a keyword and the command line as a flag."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.name}={self.value!r}"


Message = tuple[str | Option, ...]  # parts, to be joined


class InputError(ValueError):
    """Its arguments are the parts of a message."""

    def __str__(self) -> str:
        return "".join(map(str, self.args))
