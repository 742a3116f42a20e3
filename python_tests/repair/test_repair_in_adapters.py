"""Through the public API: the model receives repaired faults, and every cell in the valid range unchanged."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from support.repair_faults import (
    ALL_CHANGES,
    COLUMN_NAMES,
    NORMAL,
    OPTIONAL,
    UNIFORM,
    UNIT_ERRORS,
    change_column,
    draw_rows,
    measure_ranges,
)
from torch import nn

from pft3a_fast import PFT3A
from pft3a_fast.sklearn import PFT3AClassifier

received_rows = []


class RecordingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(OPTIONAL, 2)
        self.head.weight.data = torch.tensor([[0.0] * 6, [1.5, 0.5, 0.05, 0.01, 0.3, 0]])
        self.head.bias.data = torch.tensor([0, -6.5])

    def forward(self, x):
        received_rows.append(x.detach().cpu().clone())
        return self.head(x[:, :OPTIONAL])


class RecordingTrees(HistGradientBoostingClassifier):
    def predict_proba(self, X):
        received_rows.append(torch.tensor(np.asarray(X)))
        return super().predict_proba(X)


@pytest.fixture
def source_rows():
    return draw_rows(2048)


def record_input(predict, rows):
    """Returns the rows that the model received first."""
    received_rows.clear()
    predict(rows)
    return received_rows[0]


def count_rewritten_cells(predict, rows, source_rows):
    """Asserts that all of them were outside the valid range."""
    fields = measure_ranges(source_rows).fields
    is_rewritten = ~record_input(predict, rows).isclose(rows, rtol=0, atol=0, equal_nan=True)
    assert not (is_rewritten & (rows >= fields["low"]) & (rows <= fields["high"])).any()
    return int(is_rewritten.sum())


def generate_calls(dtype=torch.float32):
    """After each step, yields a small call that mixes its fault with healthy rows, and a healthy step."""
    for change in ALL_CHANGES.values():
        yield change_column(draw_rows(512, dtype), *change)
        yield change_column(draw_rows(40, dtype), *change[:2], 0.5)
        yield draw_rows(256, dtype)


def test_torch_adapter_rewrites_no_cell_in_range(source_rows):
    adapter = PFT3A(RecordingModel(), source_rows=source_rows)
    assert sum(count_rewritten_cells(adapter, rows, source_rows) for rows in generate_calls()) > 100


def test_frozen_call_rewrites_no_cell_in_range(source_rows):
    adapter = PFT3A(RecordingModel(), source_rows=source_rows)
    rewritten_count = 0
    for change in ALL_CHANGES.values():
        adapter(change_column(draw_rows(512), *change))
        with adapter.frozen():
            rewritten_count += count_rewritten_cells(
                adapter, change_column(draw_rows(300), *change[:2], 0.5), source_rows
            )
    assert rewritten_count > 1000


def test_snapshot_rewrites_no_cell_in_range(source_rows):
    adapter = PFT3A(RecordingModel(), source_rows=source_rows)
    rewritten_count = 0
    for change in ALL_CHANGES.values():
        adapter(change_column(draw_rows(512), *change))
        rows = change_column(draw_rows(300), *change[:2], 0.5)
        rewritten_count += count_rewritten_cells(adapter.snapshot(), rows, source_rows)
    assert rewritten_count > 1000


def test_wrapped_trees_receive_no_rewritten_cell_in_range():
    def create_frame(rows):
        return pd.DataFrame(rows.numpy(), columns=COLUMN_NAMES)

    def create_dataset(rows):
        return create_frame(rows), (rows[:, NORMAL] + torch.randn(len(rows)) > 3).numpy()

    source_rows = draw_rows(2048, torch.float64)
    trees = RecordingTrees(max_iter=5).fit(*create_dataset(draw_rows(1000, torch.float64)))
    classifier = PFT3AClassifier(model=trees).fit(*create_dataset(source_rows))
    counts = [
        count_rewritten_cells(lambda rows: classifier.predict_proba(create_frame(rows)), rows, source_rows)
        for rows in generate_calls(torch.float64)
    ]
    assert sum(counts) > 100


def test_first_step_repairs_its_own_rows(source_rows):
    sound = draw_rows(1024)
    adapter = PFT3A(RecordingModel(), source_rows=source_rows)
    received = record_input(adapter, change_column(sound, *UNIT_ERRORS["times 100"]))
    assert (received - sound)[:, NORMAL].abs().median() < 0.1


def test_later_step_uses_previous_plan(source_rows, execution_device):
    adapter = PFT3A(RecordingModel().to(execution_device), source_rows=source_rows.to(execution_device), lr=0)
    adapter(draw_rows(1024).to(execution_device))
    sound = draw_rows(1000)
    faulty = change_column(sound, *UNIT_ERRORS["times 100"]).to(execution_device)
    expected = RecordingModel()(sound).argmax(1)
    agreements = [(adapter(faulty).argmax(1).cpu() == expected).float().mean() for _ in range(2)]
    assert agreements[0] < 0.7
    assert agreements[1] > 0.93


@pytest.mark.parametrize("realign", [["uniform"], [UNIFORM]])
def test_realign_rewrites_only_listed_column(source_rows, realign):
    adapter = PFT3A(RecordingModel(), source_rows=source_rows, column_names=COLUMN_NAMES, realign=realign)
    sound = draw_rows(2048)
    rows = change_column(change_column(sound, UNIFORM, lambda x: x + 4), NORMAL, lambda x: x + 1)
    received = record_input(adapter, rows)
    assert (received - sound)[:, UNIFORM].abs().mean() < 0.5
    assert torch.equal(received[:, NORMAL], rows[:, NORMAL])
    diagnostics = adapter.diagnostics()
    assert diagnostics["repaired_columns"] == ["uniform"]
    assert diagnostics["shift"] != "broken columns"


@pytest.mark.parametrize(
    ("realign", "message"), [(["salary"], "got 'salary'"), ([7], "got 7"), (["flag"], "must list measurements")]
)
def test_realign_rejects_column_that_it_cannot_realign(source_rows, realign, message):
    with pytest.raises(ValueError, match=message):
        PFT3A(RecordingModel(), source_rows=source_rows, column_names=COLUMN_NAMES, realign=realign)(draw_rows(8))
