"""`source_rows`, `source_labels` and `output`, through the adapter."""

import pickle

import pytest
import torch
from support import toy
from support.populations import Population
from torch import nn

from pft3a_fast import PFT3A

POPULATION = Population()
SOURCE_ROWS, SOURCE_LABELS = POPULATION.draw_rows(2000)
SHIFTED_ROWS = POPULATION.draw_rows(3000, (0.4, 0.6))[0]


def create_adapter(model=POPULATION.model, **options):
    return PFT3A(model, **{"source_rows": SOURCE_ROWS, "source_labels": SOURCE_LABELS, **options})


def test_state_loads_with_reordered_source_rows():
    saved = create_adapter()
    toy.serve_batches(saved, SHIFTED_ROWS.split(1000))
    order = torch.randperm(len(SOURCE_ROWS))
    loaded = create_adapter(source_rows=SOURCE_ROWS[order], source_labels=SOURCE_LABELS[order])
    loaded.load_state_dict(saved.state_dict())
    outputs = [toy.serve_batches(adapter, SHIFTED_ROWS.split(1000)) for adapter in (loaded, saved)]
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-3)
    assert loaded.diagnostics()["strength"] > 1


@pytest.mark.parametrize("labels", [None, SOURCE_LABELS.flip(0)], ids=["none", "other"])
def test_state_is_rejected_with_other_source_labels(labels):
    with pytest.raises(ValueError, match="source_labels"):
        create_adapter(source_labels=labels).load_state_dict(create_adapter().state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source_rows": None}, "source_labels needs source_rows"),
        ({"source_labels": SOURCE_LABELS[1:]}, "source_labels must"),
        ({"source_labels": SOURCE_LABELS + 1}, "source_labels must"),
        ({"source_labels": None, "output": "calibrated"}, "needs source_rows and source_labels"),
        ({"realign": ["age"]}, "realign must list"),
    ],
)
def test_constructor_rejects_inconsistent_source(options, message):
    with pytest.raises(ValueError, match=message):
        create_adapter(**options)


@pytest.mark.parametrize("select_predictor", [lambda adapter: adapter, PFT3A.snapshot], ids=["adapter", "snapshot"])
def test_calibrated_output_holds_from_first_row(select_predictor):
    overconfident = nn.Sequential(POPULATION.model, nn.Linear(2, 2))
    overconfident[1].load_state_dict({"weight": 3 * torch.eye(2), "bias": torch.tensor([0.0, 2.0])})
    rows = POPULATION.draw_rows(100)[0]
    expected = POPULATION.model(rows).softmax(1)
    actual = select_predictor(create_adapter(overconfident, output="calibrated"))(rows).softmax(1)
    assert (overconfident(rows).softmax(1) - expected).abs().mean() > 0.05
    assert (actual - expected).abs().mean() < 0.015


def test_pickle_keeps_source_labels():
    adapter = create_adapter(output="calibrated")
    toy.serve_batches(adapter, SHIFTED_ROWS[:1100].split(1000))
    clone = pickle.loads(pickle.dumps(adapter))
    assert torch.equal(
        toy.serve_batches(clone, SHIFTED_ROWS.split(500)), toy.serve_batches(adapter, SHIFTED_ROWS.split(500))
    )


def test_batch_norm_statistics_survive_load_before_first_call():
    population = Population(is_raw=True)
    batch_norm = nn.BatchNorm1d(16, momentum=None)
    batch_norm(population.draw_rows(20_000)[0])
    batch_norm.weight.data = (batch_norm.running_var + batch_norm.eps).sqrt()  # so that it is the identity
    batch_norm.bias.data = batch_norm.running_mean.clone()
    model = nn.Sequential(batch_norm, population.model).eval()
    batches = population.draw_rows(6000, (0.3, 0.7))[0].split(1000)
    saved, loaded = PFT3A(model), PFT3A(model)
    toy.serve_batches(saved, batches[:3])
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(toy.serve_batches(loaded, batches[3:]), toy.serve_batches(saved, batches[3:]))
    assert loaded.diagnostics()["shift"] == "label shift"
