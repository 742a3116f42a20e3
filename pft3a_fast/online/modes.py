"""What a call does to the state."""

import enum

from pft3a_fast.correction import STEP_ROWS


class CallMode(enum.StrEnum):
    STEP = "step"  # predicts and learns
    SMALL = "small"  # predicts; its rows go to the row buffer
    BUFFERED_STEP = "buffered step"  # learns from the row buffer, whose rows have their predictions already
    FROZEN = "frozen"  # predicts, and changes no state

    def __init__(self, value: str) -> None:
        self.is_step = value.endswith("step")


def select_call_mode(row_count: int, is_frozen: bool) -> CallMode:
    if is_frozen:
        return CallMode.FROZEN
    return CallMode.STEP if row_count >= STEP_ROWS else CallMode.SMALL
