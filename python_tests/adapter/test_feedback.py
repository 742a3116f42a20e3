"""The adapter's side of late labels, column names and snapshots."""

import copy

import pytest
import torch
from support import toy
from torch import nn

from pft3a_fast import PFT3A

(SOURCE,) = toy.sample_batches(2048, shift=0, seed=9)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.codes = toy.build_model(), nn.Embedding(3, 1)

    def forward(self, x, code):
        return self.inner(x + self.codes(code) / 100)


def compute_accuracy(logits, labels):
    return ((logits[:, 0] > 0) == labels).double().mean().item()


def test_feedback_scores_before_learning(execution_device):
    model = TwoInputs().to(execution_device)
    code = torch.arange(512, device=execution_device) % 3
    adapter = PFT3A(model, source_rows=(SOURCE[:512].to(execution_device), code), lr=0.1)
    *earlier, x = toy.sample_batches(*[512] * 4, shift=0.5, device=execution_device)
    for rows in earlier:
        adapter(rows, code=code)
    labels, unadapted = x.sum(1) > -2, model(x, code=code)
    with adapter.frozen():
        before = adapter(x, code=code)
    weights, revision = copy.deepcopy(adapter.network.state_dict()), adapter.revision
    assert compute_accuracy(adapter.network.model(x, code=code), labels) != compute_accuracy(unadapted, labels)

    adapter.feedback(x, code=code, labels=labels.tolist())
    scores = adapter.diagnostics()["feedback"]
    assert (scores["rows"], adapter.diagnostics()["rows"]) == (512, 3 * 512) and adapter.revision != revision
    assert scores["accuracy"] == pytest.approx(compute_accuracy(before, labels))
    assert scores["unadapted_accuracy"] == pytest.approx(compute_accuracy(unadapted, labels))
    toy.assert_same_state(adapter.network.state_dict(), weights)
    assert compute_accuracy(adapter(x, code=code), labels) > compute_accuracy(before, labels) + 0.02


def test_feedback_before_first_call_is_saved():
    adapter, other, (x,) = PFT3A(toy.build_model()), PFT3A(toy.build_model()), toy.sample_batches(100)
    adapter.feedback(x, labels=torch.ones(100))
    other.load_state_dict(adapter.state_dict())
    assert other.diagnostics()["feedback"]["rows"] == 100 and torch.equal(other(x), adapter(x))


@pytest.mark.parametrize("labels", [[0] * 9, [2] * 10, [0.5] * 10, ["yes"] * 10, None])
def test_feedback_rejects_invalid_labels(labels):
    adapter = PFT3A(toy.build_model())
    fresh = adapter.state_dict()
    with pytest.raises(ValueError, match="labels must be"):
        adapter.feedback(*toy.sample_batches(10), labels=labels)
    toy.assert_same_state(adapter.state_dict(), fresh)


def test_feedback_ignores_empty_batch():
    adapter = PFT3A(toy.build_model())
    adapter.feedback(*toy.sample_batches(0), labels=[])
    assert adapter.diagnostics()["feedback"] is None


def test_feedback_requires_shift_test():
    with pytest.raises(ValueError, match="shift_test=True"):
        PFT3A.paper(toy.build_model()).feedback(*toy.sample_batches(2), labels=[0, 1])


def serve_broken_column(device, **options):
    adapter = PFT3A(toy.build_model().to(device), source_rows=SOURCE.to(device), lr=1e-2, **options)
    batches = toy.sample_batches(1024, 1024, 7, shift=0, device=device)
    for x in batches:
        x[:, 2] = 10 * x[:, 2] + 15
    toy.serve_batches(adapter, batches)
    return adapter, batches[0]


def test_diagnostics_use_column_names(execution_device):
    assert serve_broken_column(execution_device, column_names=list("abcdef"))[0].diagnostics()["repaired_columns"] == [
        "c"
    ]
    with pytest.raises(ValueError, match="column_names must name the 6 input columns, got 2"):
        serve_broken_column(execution_device, column_names=["a", "b"])


def test_snapshot_ignores_later_steps(execution_device):
    adapter, x = serve_broken_column(execution_device)
    snapshot = adapter.snapshot()
    with adapter.frozen():
        frozen = adapter(x)
    toy.serve_batches(adapter, toy.sample_batches(512, 512, shift=1, device=execution_device))
    torch.testing.assert_close(snapshot(x), frozen, rtol=1e-4, atol=1e-4)
    assert (frozen - toy.build_model().to(execution_device)(x)).abs().mean() > 1


def test_feedback_inside_frozen_raises():
    adapter = toy.create_adapter(toy.build_model())
    before = adapter.state_dict()
    with adapter.frozen(), pytest.raises(RuntimeError, match=r"outside frozen\(\)"):
        adapter.feedback(*toy.sample_batches(2), labels=[0, 1])
    toy.assert_same_state(adapter.state_dict(), before)
