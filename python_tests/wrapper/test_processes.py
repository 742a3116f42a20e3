"""Interrupts, copies, forks and worker processes."""

import copy
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import toy
from torch.testing import assert_close

from pft3a_fast import PFT3A, methods, wrapper
from pft3a_fast.wrapper import Adapter


class CountingAdapter(Adapter):
    """Its two counters are equal only between calls."""

    during_call = staticmethod(lambda: None)

    def __init__(self):
        super().__init__(toy.build_model(3))
        self.register_buffer("started_count", torch.zeros(()))
        self.register_buffer("finished_count", torch.zeros(()))

    def _predict_batch(self, batch, returns_probabilities):
        self.started_count += 1
        self.during_call()
        result = self.network(batch) if batch.row_count > 1 else self.network.run_model(batch)
        self.finished_count += 1
        return result.build_output(result.logits, returns_probabilities)


def interrupt_call(adapter, x, event_index):
    """Raise KeyboardInterrupt where Python could: as a function starts or returns. Return it, or None if too late."""
    event_indices = itertools.count()
    directory = os.path.dirname(wrapper.__file__)

    def profile(frame, event, _):
        is_in_wrapper = any(each and each.f_code.co_filename.startswith(directory) for each in (frame, frame.f_back))
        if is_in_wrapper and event in ("call", "c_return") and next(event_indices) == event_index:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        adapter(x)
    except KeyboardInterrupt as error:
        return error  # a notebook keeps the traceback, and with it every frame's objects
    finally:
        sys.setprofile(None)
    return None


def get_torch_modes():
    autograd_modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return *autograd_modes, torch.is_autocast_cache_enabled(), torch.get_num_threads()


def is_lock_free(adapter):
    thread = threading.Thread(target=copy.deepcopy, args=[adapter], daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


def start_blocked_call(adapter, monkeypatch, timeout):
    """Return a thread that is inside a call, and the event for which it waits there."""
    has_entered = threading.Event()
    may_finish = threading.Event()
    monkeypatch.setattr(
        CountingAdapter, "during_call", staticmethod(lambda: (has_entered.set(), may_finish.wait(timeout)))
    )
    thread = threading.Thread(target=adapter, args=toy.sample_batches(5))
    thread.start()
    has_entered.wait()
    return thread, may_finish


@pytest.mark.usefixtures("two_threads")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from a generator that is closing
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("row_count", "is_cached"), [(1, True), (9, True), pytest.param(9, False, marks=pytest.mark.slow)]
)
def test_interrupt_leaks_no_hook_lock_or_mode(mode, row_count, is_cached):
    adapter = CountingAdapter()
    (x,) = toy.sample_batches(row_count)
    expected = adapter(x)
    for event_index in itertools.count(step=1 if is_cached else 13):
        adapter = adapter if is_cached else CountingAdapter()
        with mode():
            initial_modes = get_torch_modes()
            if not (error := interrupt_call(adapter, x, event_index)):
                break
            assert get_torch_modes() == initial_modes, error.__traceback__
        assert not any(module._forward_hooks for module in adapter.modules())
        assert is_lock_free(adapter)
        assert_close(adapter(x), expected)
    assert event_index > 20


def test_interrupt_while_waiting_for_lock_propagates(monkeypatch):
    adapter = CountingAdapter()
    thread, may_finish = start_blocked_call(adapter, monkeypatch, timeout=30)
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    timer = threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            adapter(torch.randn(5, 6))
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous_handler)
        may_finish.set()
        thread.join()
    assert adapter.started_count == adapter.finished_count == 1


def read_counters_after_fork(adapter):
    if not (child := os.fork()):
        os._exit(int(adapter.started_count - adapter.finished_count))
    return {"started_count": os.waitpid(child, 0)[1], "finished_count": 0}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "copy_state",
    [
        lambda adapter: copy.copy(adapter).state_dict(),
        lambda adapter: copy.deepcopy(adapter).state_dict(),
        lambda adapter: pickle.loads(pickle.dumps(adapter)).state_dict(),
        read_counters_after_fork,
    ],
)
def test_copy_waits_for_running_call(copy_state, monkeypatch):
    adapter = CountingAdapter()
    thread, may_finish = start_blocked_call(adapter, monkeypatch, timeout=0.1)
    state = copy_state(adapter)
    is_consistent = bool(state["started_count"] == state["finished_count"])
    adapter(*toy.sample_batches(0))
    may_finish.set()
    thread.join()
    assert is_consistent
    assert state["started_count"] <= 1  # the later call did not change the copy


@pytest.mark.parametrize("create_adapter", [PFT3A, methods.LAME])
def test_process_argument_needs_no_file_descriptor(create_adapter):
    """A tensor that is passed by file descriptor can be loaded only once."""
    adapter = create_adapter(toy.build_model(3))
    (x,) = toy.sample_batches(9)
    payload = ForkingPickler.dumps(adapter)
    clones = [pickle.loads(payload) for _ in range(2)]
    assert not any(weight.is_shared() for clone in clones for weight in clone.parameters())
    assert_close([clone(x) for clone in clones], [adapter(x)] * 2)


WARM_UP_AND_FORK = """
import os, signal, torch
from pft3a_fast import PFT3A
torch.set_num_threads(2)
model = torch.nn.Sequential(torch.nn.Linear(10, 128), torch.nn.ReLU(), torch.nn.Linear(128, 3))
adapter = PFT3A(model)
adapter.warmup(torch.randn(1, 10))
for parent_has_used_threads in (False, True):
    if not (child := os.fork()):
        signal.alarm(20)
        for predictor in (adapter, PFT3A.paper(model)):
            [predictor(torch.randn(1, 10) + 1) for _ in range(300)]
        os._exit(adapter.diagnostics()["steps"] != 1)
    assert os.waitpid(child, 0)[1] == 0, parent_has_used_threads
    model(torch.randn(4096, 10))
"""

CALL_WITHOUT_HEAD_MODULE = """
import sys, torch
from pft3a_fast.wrapper import ModelRunner
class FunctionalModel(torch.nn.Module):
    def forward(self, x):
        return x @ torch.eye(6, 3)
runner = ModelRunner(FunctionalModel())
runner(runner.parse_call((torch.randn(9, 6),), {}))
assert "torch._dynamo" not in sys.modules
"""


@pytest.mark.slow
def test_adapter_serves_in_workers_forked_after_warmup(tmp_path):
    subprocess.run([sys.executable, "-c", WARM_UP_AND_FORK], check=True, cwd=tmp_path)


@pytest.mark.slow
def test_inspection_does_not_import_dynamo(tmp_path):
    subprocess.run([sys.executable, "-c", CALL_WITHOUT_HEAD_MODULE], check=True, cwd=tmp_path)


def test_deep_copy_leaves_no_stale_id_in_memo():
    """A later object could reuse such an id, and its copy would then be the wrong object."""
    memo = {}
    copy.deepcopy(CountingAdapter().network, memo)
    live_ids = {id(memo), *map(id, memo[id(memo)])}
    assert {key for key, value in memo.items() if isinstance(value, list)} <= live_ids
