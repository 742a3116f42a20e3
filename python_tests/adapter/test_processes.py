"""Interrupts, threads that copy, forks and large tables."""

import copy
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import toy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pft3a_fast
from pft3a_fast import PFT3A

PACKAGE = str(Path(pft3a_fast.__file__).parent)


def run_interrupted(call, after):
    """Raises KeyboardInterrupt as so many calls from the package's code have begun or ended. False if `call` ends."""
    events = iter(range(after))

    def interrupt(frame, event, _):
        caller = frame if event.startswith("c_") else frame.f_back
        if (
            event in ("call", "c_return")
            and caller.f_code.co_filename.startswith(PACKAGE)
            and next(events, None) is None
        ):
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def get_state_without_counts(adapter):
    """A small call is not backed up, so its rows may stay counted, by the cost cap too."""
    state = {name: value for name, value in adapter.state_dict().items() if not name.startswith("correction.")}
    return state | {"correction": torch.tensor(adapter.diagnostics()["correction"])}


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    "options",
    [{}, {"shift_test": False}, pytest.param({"optimizer": torch.optim.Adam}, marks=pytest.mark.slow)],
    ids=["default", "paper", "adam"],
)
@pytest.mark.parametrize("rows", [5, 100, 300], ids=["small", "filling", "step"])
def test_interrupted_call_is_rolled_back(options, rows):
    adapter, (*earlier, x) = (
        toy.create_adapter(toy.build_model(3), **options),
        toy.sample_batches(512, 512, 200, rows, shift=1),
    )
    toy.serve_batches(adapter, earlier)
    reference, start = copy.deepcopy(adapter), adapter.state_dict()
    expected, end = reference(x), reference.state_dict()
    assert reference.diagnostics()["updates"] > adapter.diagnostics()["updates"] or rows == 5
    read = get_state_without_counts if rows == 5 else PFT3A.state_dict
    before, outcomes = read(adapter), []
    while run_interrupted(lambda: adapter(x), len(outcomes)):
        now = read(adapter)
        outcomes.append(now.keys() == before.keys() and all(torch.equal(now[key], before[key]) for key in now))
        if not outcomes[-1]:  # the output was on its way out
            toy.assert_same_state(adapter.state_dict(), end)
        if rows == 5 or not outcomes[-1]:
            adapter.load_state_dict(start)
        if not outcomes[-1]:
            adapter.warmup(x)  # or the next call, the first after a load, would be longer
    assert len(outcomes) > 10 and all(outcomes[:-3])
    toy.assert_same_state(adapter.state_dict(), end)
    adapter.load_state_dict(start)
    assert torch.equal(adapter(x), expected) and torch.is_grad_enabled()


class Gate(nn.Module):
    entered, may_leave = threading.Event(), threading.Event()

    def forward(self, x):
        if len(x) == 300:
            self.entered.set()
            assert self.may_leave.wait(30)
        return x


def copy_through_file(adapter, directory):
    adapter.save(directory / "state")
    other = PFT3A.paper(toy.build_model(1, Gate()))
    other.load(directory / "state")
    return other.state_dict()


@pytest.mark.parametrize(
    "serialize",
    [
        lambda adapter, _: adapter.state_dict(),
        lambda adapter, _: {name[2:]: value for name, value in nn.Sequential(adapter).state_dict().items()},
        lambda adapter, _: copy.copy(adapter).state_dict(),
        lambda adapter, _: copy.deepcopy(adapter).state_dict(),
        lambda adapter, _: adapter.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[2]["state"],
        copy_through_file,
    ],
    ids=["state_dict", "parent", "copy", "deepcopy", "pickle", "save"],
)
def test_serialization_waits_for_running_call(serialize, tmp_path):
    adapter, results = PFT3A.paper(toy.build_model(1, Gate())), []
    Gate.entered.clear(), Gate.may_leave.clear()
    call = threading.Thread(target=adapter, args=toy.sample_batches(300))
    store = threading.Thread(target=lambda: results.append(serialize(adapter, tmp_path)))
    call.start()
    assert Gate.entered.wait(30)
    store.start()
    store.join(0.1)
    Gate.may_leave.set()
    call.join(), store.join()
    assert results[0]["counters.updates"] == 1
    toy.assert_same_state(results[0], adapter.state_dict())


FORKING = """
import os, signal, torch
from torch import nn
from pft3a_fast import PFT3A

def in_a_worker(serve, batches):
    if not (pid := os.fork()):
        signal.alarm(20)
        for x in batches:
            serve(x)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

torch.set_num_threads(2)
model, x = nn.Sequential(nn.Linear(10, 128), nn.ReLU(), nn.Linear(128, 3)), torch.randn(1024, 10)
adapters = [PFT3A(model, source_rows=x), PFT3A.paper(model)]
for adapter in adapters:
    adapter.warmup(x)
    for row in x[:300].split(1):
        adapter(row)
in_a_worker(model, [x])  # so nothing has started torch's threads
adapters[1](x)  # this does
for adapter in adapters:
    in_a_worker(adapter, [*x[:300].split(1), x])
"""


@pytest.mark.slow
def test_forked_workers_do_not_hang():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.size = max([self.size, *(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))])
        return result


def test_large_sparse_embedding_is_not_densified():
    model = nn.Sequential(nn.Embedding(200_000, toy.COLUMNS, sparse=True), nn.Flatten(), toy.build_model())
    adapter, asked, x = PFT3A.paper(model), PFT3A.paper(model, parameters=model), torch.randint(200_000, (256, 1))
    adapter(x), asked(x)
    with LargestResult() as largest:
        adapter(x), adapter.state_dict()
    assert largest.size <= 256 * 16 and adapter.diagnostics()["updates"] == 2
    assert "0.weight" not in adapter.diagnostics()["adapted_parameters"]
    adapter.load_state_dict(asked.state_dict())  # a state that adapted the table still opens whole
    assert torch.equal(adapter(x), asked(x))
    toy.assert_same_state(adapter.state_dict(), asked.state_dict())
