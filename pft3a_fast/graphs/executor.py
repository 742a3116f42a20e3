"""Holds and replays a bounded set of graphs, each for one key and one padded batch size."""

import bisect
import functools
import warnings
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from pft3a_fast.graphs.capture import CaptureSpec, GraphCapture, GraphEntry, repeat_first_row
from pft3a_fast.graphs.checks import NotCapturableError
from pft3a_fast.graphs.streams import CudaStreamPair

# Small batches are bound by launches, so padding them is free. From 256 on, at most a third of the rows are padding.
# Past the last size, launches no longer matter.
PADDED_SIZES = (1, 4, 16, 64, *sorted([256 << i for i in range(8)] + [384 << i for i in range(7)]))
MAX_ENTRIES = 256  # sizes x keys


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def list_warmup_sizes(max_row_count: int, *extra_row_counts: int) -> list[int]:
    """Return the smallest row count of each padded size, largest first, so that later graphs reuse its memory."""
    row_counts = {1, *(size + 1 for size in PADDED_SIZES[:-1]), *extra_row_counts}
    return sorted((row_count for row_count in row_counts if row_count <= max_row_count), reverse=True)


class GraphExecutor:
    def __init__(self, device: torch.device, disabled_reason: str = "") -> None:
        self.streams = CudaStreamPair(device)
        self.disabled_reason = disabled_reason  # why no graph is captured
        self.eager_reason = disabled_reason  # why some or all calls get none
        self._entries: dict[Hashable, GraphEntry] = {}

    @property
    def entry_count(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self.streams.synchronize()
        self._entries.clear()

    def report_eager_call(self, reason: str) -> None:
        if not self.eager_reason:
            message = f"PFT3A runs this model eagerly, without CUDA graphs, because {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.eager_reason = self.disabled_reason or reason

    def find_entry(self, key: Hashable, row_count: int) -> GraphEntry | None:
        return self._entries.get((key, bisect.bisect_left(PADDED_SIZES, row_count)))

    def capture_entry(self, key: Hashable, inputs: list[Tensor], spec: CaptureSpec) -> GraphEntry | None:
        """Return None if the work must run eagerly. A failed capture disables the executor."""
        size_index = bisect.bisect_left(PADDED_SIZES, len(inputs[0]))
        if self.disabled_reason or size_index == len(PADDED_SIZES):
            return None
        try:
            entry = self._create_entry(inputs, PADDED_SIZES[size_index])
            self.streams.record_stream([*entry.inputs, entry.valid_row_count])
            self.streams.record_stream([*spec.constant_tensors, *spec.mutable_tensors])
            self.streams.run_on_update_stream(lambda: GraphCapture(spec, entry).capture_graphs(self.streams))
            self._entries[key, size_index] = entry
            return entry
        except RuntimeError as error:
            self.clear()
            self.report_eager_call((str(error) or repr(error)).splitlines()[0])
            self.disabled_reason = self.eager_reason
            return None
        finally:
            self.streams.wait_for_update()

    def _create_entry(self, inputs: list[Tensor], padded_size: int) -> GraphEntry:
        if self.entry_count >= MAX_ENTRIES:
            raise NotCapturableError(f"it gets so many call signatures that {MAX_ENTRIES} graphs are not enough")
        if any(tensor.device != self.streams.device for tensor in inputs):
            raise NotCapturableError(f"its inputs are not all on {self.streams.device}")
        padded_inputs = [repeat_first_row(tensor, padded_size) for tensor in inputs]
        entry = GraphEntry(padded_inputs, padded_inputs[0].new_zeros((), dtype=torch.int32))
        _copy_inputs(entry, inputs, len(inputs[0]))
        return entry

    def replay_entry(self, entry: GraphEntry, inputs: Iterable[Tensor], row_count: int) -> Any:
        """Return a copy of the output, without its padding."""
        is_padded = _copy_inputs(entry, inputs, row_count)
        output = None
        if entry.predict_graph is not None and entry.output is not None:
            entry.predict_graph.replay()
            leaves = entry.output.leaves.values()
            output = entry.output.build([(leaf[:row_count] if is_padded else leaf).clone() for leaf in leaves])
        if entry.update_graph is not None:
            self.streams.run_on_update_stream(functools.partial(_replay_update, entry.update_graph, entry))
        return output


def _replay_update(graph: torch.cuda.CUDAGraph, entry: GraphEntry) -> None:
    graph.replay()
    if entry.after_update is not None:
        entry.after_update()


def _copy_inputs(entry: GraphEntry, inputs: Iterable[Tensor], row_count: int) -> bool:
    """Return whether the entry's size leaves padding after `row_count` rows."""
    is_padded = row_count != entry.inputs[0].shape[0]
    for padded, tensor in zip(entry.inputs, inputs, strict=True):
        (padded[:row_count] if is_padded else padded).copy_(tensor.detach() if tensor.requires_grad else tensor)
        if is_padded and entry.update_graph is not None:  # a stale row could give NaN, which a zero gradient spreads
            padded[row_count:] = padded[:1]
    if entry.last_row_count != row_count:
        entry.last_row_count = 0  # in case of an interrupt
        entry.valid_row_count.fill_(row_count)
        entry.last_row_count = row_count
    return is_padded
