"""Late labels overrule a repair that does harm, and no other."""

import math

import pytest
import torch
from torch import nn

from pft3a_fast import PFT3A
from pft3a_fast.online.repair_feedback import RepairComparison, RepairEffect, RepairEvidence
from pft3a_fast.repair import OVERRULE_ROW_COUNT


def create_model():
    model = nn.Linear(4, 1).requires_grad_(False)
    model.weight.copy_(torch.tensor([[1.5, 1, -1, 0.5]]))
    model.bias.fill_(0)
    return model


def draw_changed_rows(row_count, is_real):
    """Column 0 is 10 x + 15. If that `is_real`, the labels follow it, and otherwise it is a unit error."""
    sound = torch.randn(row_count, 4)
    rows = sound.clone()
    rows[:, 0] = 10 * sound[:, 0] + 15
    return rows, create_model()(rows if is_real else sound)[:, 0].sigmoid().bernoulli().long()


def create_repairing_adapter(source_rows):
    adapter = PFT3A(create_model(), source_rows=source_rows, lr=0)
    for _ in range(3):
        adapter(draw_changed_rows(1024, is_real=False)[0])
    assert adapter.diagnostics()["repaired_columns"] == ["column 0"]
    return adapter


@pytest.fixture
def source_rows():
    return torch.randn(2048, 4)


@pytest.fixture
def adapter(source_rows):
    return create_repairing_adapter(source_rows)


def send_feedback(adapter, rows, labels, call_size):
    for call_rows, call_labels in zip(rows.split(call_size), labels.split(call_size), strict=True):
        adapter.feedback(call_rows, labels=call_labels)


@pytest.mark.parametrize("call_size", [1, 10, 200])
@pytest.mark.parametrize("is_real", [False, True])
def test_feedback_overrules_repair_only_if_column_really_moved(adapter, is_real, call_size):
    send_feedback(adapter, *draw_changed_rows(200, is_real), call_size)
    diagnostics = adapter.diagnostics()
    assert diagnostics["repaired_columns"] == ([] if is_real else ["column 0"])
    assert ("Late labels overrule the repair of column 0" in diagnostics["explanation"]) == is_real


def test_overruled_adapter_is_as_accurate_as_model(adapter):
    send_feedback(adapter, *draw_changed_rows(200, is_real=True), 200)
    for _ in range(3):
        rows, labels = draw_changed_rows(1024, is_real=True)
        adapted, unadapted = (((f(rows)[:, 0] > 0) == labels).float().mean() for f in (adapter, create_model()))
        assert adapted > unadapted - 0.02


def test_feedback_restores_overruled_repair(adapter):
    send_feedback(adapter, *draw_changed_rows(100, is_real=True), 100)
    adapter(draw_changed_rows(1024, is_real=False)[0])
    assert adapter.diagnostics()["repaired_columns"] == []
    send_feedback(adapter, *draw_changed_rows(2000, is_real=False), 500)
    assert adapter.diagnostics()["repaired_columns"] == ["column 0"]


@pytest.mark.parametrize("call_size", [1, 300])
@pytest.mark.parametrize("negative_rate", [0, 0.05])
def test_feedback_on_positives_does_not_overrule_good_repair(adapter, call_size, negative_rate):
    """The broken column makes nearly every prediction positive, so on positives it beats the repair."""
    rows, labels = draw_changed_rows(600, is_real=False)
    is_reported = (labels == 1) | (torch.rand(600) < negative_rate)
    send_feedback(adapter, rows[is_reported], labels[is_reported], call_size)
    assert adapter.diagnostics()["repaired_columns"] == ["column 0"]


def test_evidence_survives_state_dict(source_rows, adapter):
    send_feedback(adapter, *draw_changed_rows(25, is_real=True), 25)
    assert adapter.diagnostics()["repaired_columns"] == ["column 0"]
    restored = PFT3A(create_model(), source_rows=source_rows, lr=0)
    restored.load_state_dict(adapter.state_dict())
    send_feedback(restored, *draw_changed_rows(25, is_real=True), 25)
    assert restored.diagnostics()["repaired_columns"] == []


def add_margins(evidence, repaired, unrepaired, stream_row_count=0, planned_column=0):
    """Each margin is the true class's logit less the other's. The labels alternate."""
    margins = torch.tensor([repaired, unrepaired], dtype=torch.float64).T
    labels = torch.arange(len(margins)) % 2
    outputs = torch.stack([0 * margins, margins * (2 * labels[:, None] - 1)], 2)
    comparison = RepairComparison(outputs, torch.ones_like(labels).bool(), torch.arange(2) == planned_column)
    evidence.add_rows(comparison, labels, stream_row_count)


@pytest.mark.parametrize(
    ("repaired", "unrepaired", "expected"),
    [
        pytest.param([2] * 80 + [-0.1] * 20, [0.1] * 100, RepairEffect.HARMFUL, id="lower accuracy and log loss"),
        pytest.param([0.5] * 100, [3] * 100, RepairEffect.HARMFUL, id="higher log loss"),
        pytest.param([1] * 100, [math.nan] * 100, RepairEffect.HELPFUL, id="NaN without repair"),
        pytest.param([1, -1] * 50, [-1, 1] * 50, RepairEffect.UNKNOWN, id="no difference"),
        pytest.param([-5] * 20, [5] * 20, RepairEffect.UNKNOWN, id="too few rows"),
    ],
)
def test_evidence_classifies_effect(repaired, unrepaired, expected):
    evidence = RepairEvidence(2, 2)
    add_margins(evidence, repaired, unrepaired)
    assert evidence.classify_effect() is expected


@pytest.mark.parametrize("change", [{"stream_row_count": OVERRULE_ROW_COUNT}, {"planned_column": 1}])
def test_evidence_restarts_when_old_or_for_other_column(change):
    evidence = RepairEvidence(2, 2)
    add_margins(evidence, [-5] * 100, [5] * 100)
    add_margins(evidence, [-5], [5], **change)
    assert evidence.classify_effect() is RepairEffect.UNKNOWN
