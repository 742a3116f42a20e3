"""Buffers the rows of small calls until there are enough for a step."""

import torch
from torch import Tensor

from pft3a_fast.backend import native

STEP_ROWS: int = native.STEP_ROWS
_CAPACITY = 2 * STEP_ROWS  # a buffer that is one row short of a step must take another STEP_ROWS - 1

# The storages and the row count. Rows are only ever appended to a storage, so these identify the buffer's contents.
type BufferSavepoint = tuple[list[Tensor], int]


class RowBuffer:
    """Holds several tensors with a row per example. Buffered rows follow a change of dtype or device."""

    def __init__(self) -> None:
        self.row_count = 0
        self._storages: list[Tensor] = []

    @property
    def is_full(self) -> bool:
        return self.row_count >= STEP_ROWS

    def append_rows(self, tensors: list[Tensor]) -> None:
        """Copy fewer than STEP_ROWS rows of each of `tensors` into a buffer that is not full.

        If `tensors` are more or fewer than those in the buffer, only the leading ones that both have are kept.
        """
        start = self.row_count
        if not start:
            self._storages = [tensor.new_empty(_CAPACITY, *tensor.shape[1:]) for tensor in tensors]
        elif len(tensors) != len(self._storages):
            self._storages = self._storages[: len(tensors)]
            tensors = tensors[: len(self._storages)]
        if not tensors:
            return
        end = start + tensors[0].shape[0]
        if not tensors[0].is_cpu or not native.copy_cpu_rows(self._storages, tensors, start):
            self._storages = [storage.to(tensor) for storage, tensor in zip(self._storages, tensors, strict=True)]
            for storage, tensor in zip(self._storages, tensors, strict=True):
                storage[start:end] = tensor.detach()
                if storage.is_cuda:  # it may be freed while this stream, not the one that allocated it, still uses it
                    storage.record_stream(torch.cuda.current_stream(storage.device))
        self.row_count = end

    def pop_rows(self) -> list[Tensor]:
        """Remove and return the oldest STEP_ROWS rows of a full buffer."""
        storages = self._storages
        self.load_rows([storage[STEP_ROWS : self.row_count] for storage in storages])
        return [storage[:STEP_ROWS] for storage in storages]

    def get_rows(self) -> list[Tensor]:
        """Return views of the buffered rows, which later calls do not overwrite; [] if there are none."""
        return [storage[: self.row_count] for storage in self._storages] if self.row_count else []

    def load_rows(self, tensors: list[Tensor]) -> None:
        self.clear()
        self.append_rows(tensors)

    def clear(self) -> None:
        self.row_count = 0
        self._storages = []

    def create_savepoint(self) -> BufferSavepoint:
        return self._storages, self.row_count

    def roll_back(self, savepoint: BufferSavepoint) -> None:
        self._storages, self.row_count = savepoint
