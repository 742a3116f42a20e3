"""Reports changes of the verdict to the logger "pft3a_fast", without making a request wait for a GPU."""

import logging
import time

import torch
from torch import Tensor

from pft3a_fast.correction import VERDICTS
from pft3a_fast.online.diagnostics import BROKEN_COLUMNS
from pft3a_fast.online.stages import Stages

_GPU_POLL_INTERVAL_SECONDS = 0.1

logger = logging.getLogger("pft3a_fast")
logger.addHandler(logging.NullHandler())  # the application decides where records go


class VerdictLog:
    def __init__(self) -> None:
        self._verdict = "unknown"
        self._pending_copy: tuple[Tensor, torch.cuda.Event] | None = None
        self._next_poll_time = 0.0

    def record_verdict(self, verdict: str) -> None:
        self._pending_copy = None  # it is no newer than `verdict`
        if verdict != self._verdict:
            level = logging.INFO if verdict in ("none", "unknown") else logging.WARNING
            previous_verdict = self._verdict
            self._verdict = verdict
            logger.log(level, "shift changed from %r to %r", previous_verdict, verdict, extra={"shift": verdict})

    def poll_verdict(self, stages: Stages) -> None:
        """Call after a step. On a GPU, this reads the copy that an earlier poll started, and starts the next."""
        if stages.device.type != "cuda":
            self._record_codes(stages.corrector.verdict.item(), stages.repairer.broken_columns.sum().item())
        elif self._pending_copy is not None:
            codes, copy_done = self._pending_copy
            if copy_done.query():
                self._record_codes(*codes.tolist())
        elif (now := time.monotonic()) >= self._next_poll_time:
            self._next_poll_time = now + _GPU_POLL_INTERVAL_SECONDS
            codes = torch.cat([stages.corrector.verdict, stages.repairer.broken_columns.sum(0, keepdim=True)])
            codes = codes.to("cpu", non_blocking=True)  # into pinned memory
            self._pending_copy = codes, torch.cuda.current_stream(stages.device).record_event()

    def _record_codes(self, verdict_code: float, broken_column_count: float) -> None:
        self.record_verdict(BROKEN_COLUMNS if broken_column_count else VERDICTS[int(verdict_code)])
