"""Encoded rows of a file, their sampling, and their alignment to the adapter's batch size."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

_MAX_PENDING_BLANK_ROWS = 1 << 16


@dataclasses.dataclass(frozen=True)
class EncodedChunk:
    features: np.ndarray  # [n, features]
    is_blank: np.ndarray  # [n]
    passthrough: pa.Table  # unencoded columns: the label, and those that are copied to the output

    def __len__(self) -> int:
        return len(self.is_blank)

    def __getitem__(self, rows: slice) -> "EncodedChunk":
        return EncodedChunk(self.features[rows], self.is_blank[rows], self.passthrough[rows])

    def __add__(self, other: "EncodedChunk") -> "EncodedChunk":
        return EncodedChunk(
            np.concatenate([self.features, other.features]),
            np.concatenate([self.is_blank, other.is_blank]),
            pa.concat_tables([self.passthrough, other.passthrough]),
        )


def sample_rows(
    batches: Iterable[tuple[np.ndarray, np.ndarray]], max_row_count: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return a uniform sample of the features and targets in `batches`, in their order, and the total row count."""
    generator = np.random.default_rng(0)
    total_row_count = 0
    sample: list[np.ndarray] = []  # features, targets, and random keys of which the smallest are kept
    for features, targets in batches:
        total_row_count += len(targets)
        arrays = [features, targets, generator.random(len(targets))]
        if sample:
            arrays = [np.concatenate(pair) for pair in zip(sample, arrays, strict=True)]
        indices = np.sort(arrays[2].argsort()[:max_row_count])
        sample = [array[indices] for array in arrays]
    return (sample[0], sample[1], total_row_count) if sample else (np.empty((0, 0)), np.empty(0, int), 0)


def align_chunks(chunks: Iterable[EncodedChunk], batch_size: int) -> Iterator[EncodedChunk]:
    """Regroup the rows so that each chunk but the last has a multiple of `batch_size` non-blank rows.

    The adapter's batches then depend only on the rows, and not on the reader's chunk size.
    """
    pending: EncodedChunk | None = None
    for chunk in chunks:
        if pending:
            chunk = pending + chunk
        non_blank_indices = np.flatnonzero(~chunk.is_blank)
        remainder = len(non_blank_indices) % batch_size
        split_index = int(non_blank_indices[-remainder]) if remainder else len(chunk)
        if len(chunk) - split_index - remainder > _MAX_PENDING_BLANK_ROWS:  # a short batch keeps memory bounded
            split_index = len(chunk)
        if split_index:
            yield chunk[:split_index]
        pending = chunk[split_index:]
    if pending:
        yield pending
