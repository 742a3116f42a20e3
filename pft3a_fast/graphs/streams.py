"""The order of one executor's work on CUDA streams, and the capture of a single graph."""

import collections
import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pft3a_fast.backend import native
from pft3a_fast.graphs.checks import HostSyncGuard
from pft3a_fast.utils.torch_private import get_private

# A torch that was built without CUDA lacks these.
_get_raw_stream = get_private("torch._C._cuda_getCurrentRawStream")
_end_pool = get_private("torch._C._cuda_endAllocateToPool")
_release_pool = get_private("torch._C._cuda_releasePool")


class _CaptureContext(NamedTuple):
    """A private stream, since other work on it would join the graph, and the memory pool of its graphs.

    Nothing runs on the stream outside a capture, so cuBLAS takes its workspace from the pool, where it stays valid if
    `torch.compile` drops all workspaces. torch may keep that workspace for good, so a dropped executor's context is
    reused. Graphs can share the pool, as they never overlap and an output is copied before the next graph runs.
    """

    stream: torch.cuda.Stream
    pool: Any
    pool_owner: torch.cuda.CUDAGraph  # a pool is freed with its last graph


_CAPTURE_LOCK = threading.Lock()
_IDLE_CONTEXTS: dict[torch.device, list[_CaptureContext]] = collections.defaultdict(list)


class CudaStreamPair:
    """Predictions run on the caller's stream, and updates on a second stream that the next call waits for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._device_guard = torch.cuda.device(device)
        self._caller_stream = torch.cuda.current_stream(device)
        self._raw_caller_stream = _get_raw_stream(device.index)
        self._update_stream = torch.cuda.Stream(device)
        self._prediction_done = torch.cuda.Event()
        self._update_done = torch.cuda.Event()
        self._has_pending_update = False
        self._context: _CaptureContext | None = None

    def wait_for_update(self) -> None:
        """Order the current stream after all earlier work. The host does not wait."""
        if (raw_stream := _get_raw_stream(self.device.index)) != self._raw_caller_stream:
            current_stream = torch.cuda.current_stream(self.device)
            current_stream.wait_stream(self._caller_stream)
            self._caller_stream = current_stream
            self._raw_caller_stream = raw_stream
        if self._has_pending_update:
            self._caller_stream.wait_event(self._update_done)
            self._has_pending_update = False

    def synchronize(self) -> None:
        self.wait_for_update()
        self._caller_stream.synchronize()

    def run_on_update_stream[Result](self, work: Callable[[], Result]) -> Result:
        """Run `work` after what the caller's stream holds. `torch.cuda.stream` would cost 20 us more."""
        self._prediction_done.record(self._caller_stream)
        self._update_stream.wait_event(self._prediction_done)
        with self._device_guard:
            try:
                self._has_pending_update = True
                torch.cuda.set_stream(self._update_stream)
                return work()
            finally:
                torch.cuda.set_stream(self._caller_stream)
                self._update_done.record(self._update_stream)

    def record_stream(self, tensors: Iterable[Tensor]) -> None:
        """Keep the memory of `tensors` from reuse if their owner is dropped while an update still runs."""
        for tensor in tensors:
            if tensor.is_cuda:
                tensor.record_stream(self._update_stream)

    def capture_graph[Result](self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Call inside `run_on_update_stream`. `torch.cuda.graph` would also stall the device and empty the cache."""
        with _CAPTURE_LOCK, _disable_garbage_collection():
            self._update_stream.synchronize()
            if self._context is None:
                self._context = self._acquire_context()
                self._release_context = weakref.finalize(self, _IDLE_CONTEXTS[self.device].append, self._context)
            try:
                return _record_graph(self._context.stream, self._context.pool, work)
            except BaseException:
                self._release_context.detach()
                self._context = None
                raise

    def _acquire_context(self) -> _CaptureContext:
        if _IDLE_CONTEXTS[self.device]:
            context = _IDLE_CONTEXTS[self.device].pop()
            torch.cuda.synchronize(self.device)  # its last graphs may still be running
            return context
        stream = torch.cuda.ExternalStream(native.create_stream(self.device.index), self.device)
        pool = torch.cuda.graph_pool_handle()
        pool_owner, _ = _record_graph(stream, pool, lambda: torch.zeros(1, device=self.device))
        return _CaptureContext(stream, pool, pool_owner)


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collecting an unreachable graph breaks a capture."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _record_graph[Result](
    stream: torch.cuda.Stream, pool: Any, work: Callable[[], Result]
) -> tuple[torch.cuda.CUDAGraph, Result]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        with _recover_from_failure(graph, stream.device, pool):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # data loaders may go on pinning
        try:
            with HostSyncGuard():
                return graph, work()
        finally:
            with _recover_from_failure(graph, stream.device, pool):
                graph.capture_end()


@contextlib.contextmanager
def _recover_from_failure(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> Iterator[None]:
    """Where a capture's start or end fails, torch leaves its allocator and its random generator in capture mode."""
    try:
        yield
    except RuntimeError:
        with contextlib.suppress(RuntimeError):  # raised if the pool is not open: `reset` closed it, or it never was
            graph.reset()  # torch 2.16 ends and releases the pool here, and 2.11 does not
            _end_pool(device.index, pool)
            _release_pool(device.index, pool)
        # Only a successful capture frees the generator, whose state may have been made in inference mode.
        with contextlib.suppress(RuntimeError), torch.inference_mode():
            empty_graph = torch.cuda.CUDAGraph()
            empty_graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=device)
            empty_graph.capture_end()
        raise
