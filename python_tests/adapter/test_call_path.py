"""What a warm call costs the host."""

import subprocess
import sys

import pytest
import torch
from support import toy

from pft3a_fast import PFT3A


def test_graph_replay_does_not_call_model(graphed):
    model = toy.build_model().to(graphed)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(None))
    adapter = PFT3A(model)
    (x,) = toy.sample_batches(4, device=graphed)
    expected = PFT3A(model, cuda_graphs=False).predict_proba(x)
    adapter.warmup(x)
    calls.clear()
    assert torch.equal(adapter.predict_proba(x), expected)
    assert not calls


@pytest.mark.slow
def test_first_step_imports_no_compiler():
    code = "import sys, torch, pft3a_fast; pft3a_fast.PFT3A.paper(torch.nn.Linear(6, 3))(torch.randn(300, 6))"
    subprocess.run(
        [sys.executable, "-c", f"{code}; sys.exit('sympy' in sys.modules or 'torch._dynamo' in sys.modules)"],
        check=True,
    )


def test_step_at_rest_runs_plain_forward_pass():
    model, seen = toy.build_model(), []
    model.register_forward_hook(lambda _, args, output: seen.append((args[0].data_ptr(), output.requires_grad)))
    adapter, batches = PFT3A(model), toy.sample_batches(*[512] * 6, shift=0)
    adapter(batches[0])
    seen.clear()
    toy.serve_batches(adapter, batches[1:])
    assert seen == [(x.data_ptr(), False) for x in batches[1:]]


def test_weights_move_only_under_shift(execution_device):
    model = toy.build_model().to(execution_device)
    adapter = toy.create_adapter(model, lr=1e-2)
    toy.serve_batches(adapter, toy.sample_batches(*[512] * 6, 200, 200, shift=0, device=execution_device))
    toy.assert_same_state(adapter.network.model.state_dict(), model.state_dict())
    assert (adapter.diagnostics()["steps"], adapter.diagnostics()["updates"]) == (7, 0)
    toy.serve_batches(adapter, toy.sample_batches(*[512] * 6, shift=1, device=execution_device))
    assert adapter.diagnostics()["updates"] > 0 and not torch.equal(adapter.network.model[0].weight, model[0].weight)


def test_buffered_step_at_rest_reuses_served_logits():
    model = toy.build_model()
    row_counts = []
    model.register_forward_hook(lambda _, args, output: row_counts.append(len(output)))
    adapter = toy.create_adapter(model)
    toy.serve_batches(adapter, toy.sample_batches(512, 32, shift=0))
    row_counts.clear()
    toy.serve_batches(adapter, toy.sample_batches(*[32] * 16, shift=0, seed=1))
    assert row_counts == [32] * 16
    assert adapter.diagnostics()["steps"] == 3


def test_step_discards_older_buffered_rows(execution_device):
    adapter = toy.create_adapter(toy.build_model().to(execution_device))
    toy.serve_batches(adapter, toy.sample_batches(200, 512, 100, device=execution_device))
    diagnostics = adapter.diagnostics()
    assert [diagnostics[key] for key in ("rows", "steps", "gathered_rows")] == [812, 1, 100]
