"""Lets one thread or asyncio task stop an adapter from learning, while others go on."""

import contextlib
import contextvars
import types
from collections.abc import Iterator, Mapping

# By id. It holds the adapters too, as a task may outlive the block, and an id must not pass to a new adapter.
FROZEN = contextvars.ContextVar[Mapping[int, object]]("frozen adapters", default=types.MappingProxyType({}))


class Freezable:
    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Inside, this thread's or task's calls use what has been learned, and change no state."""
        token = FROZEN.set({**FROZEN.get(), id(self): self})
        try:
            yield
        finally:
            FROZEN.reset(token)

    @property
    def is_frozen(self) -> bool:
        return id(self) in FROZEN.get()

    def check_not_frozen(self, method_name: str) -> None:
        if self.is_frozen:
            raise RuntimeError(
                f"{method_name} changes the state, so it must be called outside frozen(), got a call inside"
            )
