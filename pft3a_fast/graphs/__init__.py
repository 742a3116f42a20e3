"""Replays work on batches of any size from CUDA graphs: a prediction, and an update that runs behind it."""

from pft3a_fast.graphs.checks import HostSyncGuard, NotCapturableError
from pft3a_fast.graphs.executor import (
    PADDED_SIZES,
    CaptureSpec,
    GraphEntry,
    GraphExecutor,
    list_warmup_sizes,
    supports_graphs,
)
