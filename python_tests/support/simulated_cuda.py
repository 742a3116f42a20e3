"""Stands in for torch.cuda's streams and graphs, so that the adapter's graph path runs on CPU tensors.

A graph records operations with the very tensors they used, and a replay runs no Python of the adapter's or the
model's. A replay on a stream other than the caller's is put off until something waits for that stream, or runs on it,
so a missing wait changes the results. A replay that no wait orders after the last one of its pool fails at once.
Whether a real GPU accepts the capture is beyond this.
"""

import collections
import contextlib
import threading
import types
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pft3a_fast.adapter import dispatcher
from pft3a_fast.backend import native
from pft3a_fast.graphs import HostSyncGuard, streams

_thread, _pools = threading.local(), weakref.WeakSet()


class Pool:
    replays = finished = 0  # those that were launched, and those that the host has waited for

    def __init__(self):
        _pools.add(self)

    @staticmethod
    def finish_all(device):
        for pool in _pools:
            pool.finished = pool.replays


class Stream:
    device = torch.device("cpu")

    def __init__(self, *_):
        self.deferred_work = []
        self.follows = collections.Counter()  # by pool, the replays that later work on this stream comes after

    def run(self):
        while self.deferred_work:
            self.deferred_work.pop(0)()

    def synchronize(self):
        self.run()
        for pool, replays in self.follows.items():
            pool.finished = max(pool.finished, replays)

    def wait_stream(self, other):
        other.run()
        self.follows |= other.follows

    def wait_event(self, event):
        event.stream.run()
        self.follows |= event.follows


class Event:
    def record(self, stream):
        self.stream, self.follows = stream, stream.follows.copy()


def _get_thread_stream():
    return vars(_thread).setdefault("own", Stream())


def current_stream(device=None):
    return getattr(_thread, "stream", None) or _get_thread_stream()


def set_stream(stream):
    _thread.stream = stream


@contextlib.contextmanager
def use_stream(stream):
    before = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)


class _InStreamOrder(TorchDispatchMode):
    """Eager work runs after what its stream has put off."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        current_stream().run()
        return func(*args, **(kwargs or {}))


class Graph(TorchDispatchMode):
    def capture_begin(self, capture_error_mode, pool=None):
        self.calls, self.pool = [], pool
        _thread.graph = self.__enter__()

    def reset(self):
        self.calls = []

    def capture_end(self):
        _thread.graph = None
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func._schema.is_mutable:  # a capture executes nothing
            self.calls.append(lambda: func(*args, **kwargs))
            return kwargs.get("out", args[0]) if func._schema.returns else None
        result = func(*args, **kwargs)

        def run_again():
            for retained, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(retained, torch.Tensor):
                    retained.data.copy_(new)
            if "empty" in func.__name__ and result.is_floating_point():
                result.data.fill_(torch.nan)  # reused memory may hold a dry run's right answer, and hide a lost kernel

        self.calls.append(run_again)
        return result

    def replay(self):
        @torch.no_grad()
        @torch.autocast("cpu", enabled=False)
        def run():
            for call in self.calls:
                call()

        stream, pool = current_stream(), self.pool
        assert pool.replays in (stream.follows[pool], pool.finished), "two graphs of one pool may overlap"
        stream.follows[pool] = pool.replays = pool.replays + 1
        stream.deferred_work.append(run)
        if stream is _get_thread_stream():
            stream.run()


def is_capturing():
    return getattr(_thread, "graph", None) is not None


def _make_recordable(kernel):
    """A kernel is a function of tensors that returns nothing."""

    def call(*args, **kwargs):
        is_kernel = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves((args, kwargs)))
        if not (is_capturing() and is_kernel):
            return kernel(*args, **kwargs)
        return _thread.graph.calls.append(lambda: kernel(*args, **kwargs))

    return call


class _OnDevice:
    def __init__(self, device):
        self._mode = _InStreamOrder()

    def __enter__(self):
        self._mode.__enter__()

    def __exit__(self, *error):
        self._mode.__exit__(*error)


def install(monkeypatch):
    """Returns the stand-in for `torch.cuda`."""
    cuda = types.SimpleNamespace(
        Stream=Stream,
        ExternalStream=Stream,
        Event=Event,
        CUDAGraph=Graph,
        current_stream=current_stream,
        set_stream=set_stream,
        stream=use_stream,
        device=_OnDevice,
        graph_pool_handle=Pool,
        synchronize=Pool.finish_all,
    )
    stand_in = types.SimpleNamespace(cuda=cuda, zeros=torch.zeros, inference_mode=torch.inference_mode)
    monkeypatch.setattr(streams, "torch", stand_in)
    monkeypatch.setattr(streams, "_get_raw_stream", lambda index: current_stream())
    monkeypatch.setattr(streams, "_IDLE_CONTEXTS", collections.defaultdict(list))
    monkeypatch.setattr(dispatcher, "supports_graphs", lambda device: True)
    monkeypatch.setattr(HostSyncGuard, "is_on_device", staticmethod(lambda tensor: True))
    for name, value in vars(native).copy().items():
        if isinstance(value, types.BuiltinFunctionType):
            monkeypatch.setattr(native, name, _make_recordable(value))
    monkeypatch.setattr(native, "create_stream", lambda device: 0, raising=False)
    return cuda
