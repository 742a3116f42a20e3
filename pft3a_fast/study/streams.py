"""Which task each kind of stream belongs to, and how its rows are drawn."""

import zlib
from collections.abc import Callable

import numpy as np

from pft3a_fast.datasets import Task
from pft3a_fast.datasets.derived import derive_growing_task, derive_rare_positive_task
from pft3a_fast.shifts import SYNTHETIC_SHIFTS, Stream, StreamKind

type TaskDerivation = Callable[[Task], Task | None]

# These streams belong to a derived task, on which a separate model is trained.
TASK_DERIVATIONS: dict[StreamKind, TaskDerivation] = {
    StreamKind.GROWING: derive_growing_task,
    StreamKind.RARE_UNSHIFTED: derive_rare_positive_task,
    StreamKind.RARE_TRIPLED: derive_rare_positive_task,
}


def build_stream(kind: StreamKind, task: Task, seed: int, shuffle: bool) -> Stream | None:
    """Return the stream `kind` of `task`, or None if it has none. `TASK_DERIVATIONS` was already applied."""
    if kind in (StreamKind.CHRONOLOGICAL, StreamKind.GROWING):
        return task.chronological and Stream(*task.chronological, task.chronological.x)
    split = task.shifted if kind in (StreamKind.SHIFTED, StreamKind.RARE_TRIPLED) else task.unshifted
    x, y = split.shuffle_rows(seed) if shuffle else split
    if kind not in SYNTHETIC_SHIFTS:
        return Stream(x, y, x)
    generator = np.random.default_rng([seed, zlib.crc32(f"{task.name} {kind}".encode())])
    return SYNTHETIC_SHIFTS[kind](x, y, generator)
