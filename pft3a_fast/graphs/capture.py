"""Captures one entry's graphs, and verifies them against eager runs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pft3a_fast.graphs import checks
from pft3a_fast.graphs.streams import CudaStreamPair
from pft3a_fast.utils.tensors import clone_tensors, copy_tensors


class GraphOutput(Protocol):
    leaves: dict[str, Any]

    def build(self, leaves: Iterable[Any] | None = None) -> Any:
        """Return the output with these leaves in place of its own."""


class CaptureSpec(NamedTuple):
    """`predict` and then `update`, either of which may be None, get the padded inputs and their int32 [] row count."""

    predict: Callable[[list[Tensor], Tensor], GraphOutput] | None
    update: Callable[[list[Tensor], Tensor], Any] | None
    constant_tensors: list[Tensor]  # those that outlive the work, and that it only reads
    mutable_tensors: list[Tensor]  # those that it changes, in place
    after_update: Callable[[Any], None] | None = None  # runs eagerly behind each replayed update, on its result


@dataclasses.dataclass(slots=True)
class GraphEntry:
    inputs: list[Tensor]  # padded
    valid_row_count: Tensor
    last_row_count: int = 0  # what `valid_row_count` holds
    predict_graph: torch.cuda.CUDAGraph | None = None
    output: GraphOutput | None = None
    update_graph: torch.cuda.CUDAGraph | None = None
    after_update: Callable[[], None] | None = None
    retained_tensors: list[Tensor] = dataclasses.field(default_factory=list)  # keeps the graphs' addresses allocated


class _DryRun(NamedTuple):
    mutable_tensors: list[Tensor]
    outputs: dict[str, Tensor]


def repeat_first_row(tensor: Tensor, row_count: int) -> Tensor:
    """Return `tensor[0]` repeated `row_count` times, contiguous."""
    return tensor.detach()[:1].expand(row_count, *tensor.shape[1:]).clone(memory_format=torch.contiguous_format)


class GraphCapture:
    """Every run is undone, so a capture changes none of the work's tensors."""

    def __init__(self, spec: CaptureSpec, entry: GraphEntry) -> None:
        self._spec = spec
        self._entry = entry
        self._padded_size = len(entry.inputs[0])
        self._initial_values = clone_tensors(spec.mutable_tensors)

    def capture_graphs(self, streams: CudaStreamPair) -> None:
        """Fill the entry, or raise a RuntimeError that names the cause."""
        spec = self._spec
        entry = self._entry
        expected = self._check_eager_runs()
        entry.retained_tensors = [tensor.detach() for tensor in (*spec.constant_tensors, *spec.mutable_tensors)]
        arguments = entry.inputs, entry.valid_row_count
        if spec.predict is not None:
            entry.predict_graph, entry.output = streams.capture_graph(functools.partial(spec.predict, *arguments))
        if spec.update is not None:
            entry.update_graph, result = streams.capture_graph(functools.partial(spec.update, *arguments))
            entry.after_update = spec.after_update and functools.partial(spec.after_update, result)
        actual = self._run_dry(self._replay_graphs)
        checks.check_replay(actual.mutable_tensors, expected.mutable_tensors, self._initial_values)
        expected_outputs = list(expected.outputs.values())
        checks.check_replay(list(actual.outputs.values()), expected_outputs, [*map(torch.zeros_like, expected_outputs)])

    def _check_eager_runs(self) -> _DryRun:
        """Check that the work allows capture and padding, and return its eager result."""
        entry = self._entry
        tensors = [*self._spec.constant_tensors, *self._spec.mutable_tensors]
        addresses = [tensor.data_ptr() for tensor in tensors]
        one_row = torch.ones_like(entry.valid_row_count)
        first_row = self._run_dry(self._run_eagerly, entry.inputs, one_row)  # unguarded: lazy set-up may synchronize
        with checks.HostSyncGuard():
            result = self._run_dry(self._run_eagerly, entry.inputs, entry.valid_row_count)
        if self._padded_size > 1 and first_row.outputs:
            repadded = [repeat_first_row(tensor, self._padded_size) for tensor in entry.inputs]
            checks.check_row_independence(
                first_row.outputs, self._run_dry(self._run_eagerly, repadded, one_row).outputs
            )
        if addresses != [tensor.data_ptr() for tensor in tensors]:
            raise checks.NotCapturableError("it moves its weights on each call, as flatten_parameters() does")
        return result

    def _run_dry(self, run: Callable[..., GraphOutput | None], *arguments: Any) -> _DryRun:
        try:
            output = run(*arguments)
            leaves = {} if output is None else output.leaves
            checks.check_row_dimension(leaves, self._padded_size)
            outputs = {name: leaf.clone() for name, leaf in leaves.items()}
            return _DryRun(clone_tensors(self._spec.mutable_tensors), outputs)
        finally:
            copy_tensors(self._spec.mutable_tensors, self._initial_values)

    def _run_eagerly(self, inputs: list[Tensor], valid_row_count: Tensor) -> GraphOutput | None:
        output = None if self._spec.predict is None else self._spec.predict(inputs, valid_row_count)
        if self._spec.update is not None:
            self._spec.update(inputs, valid_row_count)
        return output

    def _replay_graphs(self) -> GraphOutput | None:
        for graph in (self._entry.predict_graph, self._entry.update_graph):
            if graph is not None:
                graph.replay()
        return self._entry.output
