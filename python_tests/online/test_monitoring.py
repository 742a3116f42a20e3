"""The joined diagnostics, the metrics and the verdict's log records."""

import dataclasses
import json
import logging
import math
import re

import pytest
import torch
from support.populations import IGNORED, Population

from pft3a_fast import PFT3A
from pft3a_fast.online import SourceProfile
from pft3a_fast.repair import SourceRanges

# name: (change of column 0, whether it is repaired)
FAULTS = {
    "unit error": (lambda x: 100 * x + 500, True),
    "sentinel": (lambda x: x.where(torch.arange(len(x)) % 4 > 0, -999), True),
    "NaN": (lambda x: x * math.nan, True),
    "far offset": (lambda x: x + 50, False),
}


@pytest.fixture
def population():
    return Population()


@pytest.fixture
def adapter(population):
    return PFT3A(population.model, source_rows=population.draw_rows(4096)[0], lr=0)


def run_steps(adapter, population, change=None, shares=None, step_count=3, column=0):
    for _ in range(step_count):
        rows = population.draw_rows(1024, shares)[0]
        if change is not None:
            rows[:, column] = change(rows[:, column])
        adapter(rows)


@pytest.mark.parametrize("name", FAULTS)
def test_diagnostics_name_broken_column(adapter, population, name):
    change, is_repaired = FAULTS[name]
    run_steps(adapter, population)
    run_steps(adapter, population, change)
    diagnostics = adapter.diagnostics()
    assert diagnostics["shift"] == "broken columns"
    assert diagnostics["moved_columns"][0] == "column 0"
    assert diagnostics["repaired_columns"] == ["column 0"] * is_repaired
    assert diagnostics["explanation"].count("column 0") == 1
    assert (diagnostics["columns"]["column 0"]["repaired_rate"] > 0.1) == is_repaired
    json.dumps(diagnostics, allow_nan=False)


def test_diagnostics_name_adjoining_drift_without_calling_it_broken(adapter, population):
    run_steps(adapter, population, lambda x: 0.3 * x + 4.5)
    diagnostics = adapter.diagnostics()
    assert diagnostics["shift"] == "other"
    assert "column 0" in diagnostics["moved_columns"]
    assert diagnostics["columns"]["column 0"]["out_of_range_rate"] > 0.5


@pytest.mark.parametrize(("name", "column"), [("unit error", 5), ("sentinel", 5), ("NaN", 5), ("far offset", IGNORED)])
def test_label_shift_stays_corrected_when_fault_starts(adapter, population, name, column):
    """The far offset is not repaired, so it is in a column that the model ignores."""
    shares = [0.4, 0.6]
    run_steps(adapter, population, shares=shares)
    expected = adapter.diagnostics()["correction"][1]
    for _ in range(4):
        run_steps(adapter, population, FAULTS[name][0], shares, step_count=1, column=column)
        assert adapter.diagnostics()["correction"][1] > 0.7 * expected > 0.5


@pytest.mark.parametrize("name", FAULTS)
def test_log_reports_start_and_end_of_fault(adapter, population, caplog, name):
    run_steps(adapter, population)
    with caplog.at_level(logging.INFO, "pft3a_fast"):
        run_steps(adapter, population, FAULTS[name][0])
        adapter.diagnostics()  # it would log a verdict that differs from the steps'
        run_steps(adapter, population, step_count=8)
    assert (caplog.records[0].shift, caplog.records[0].levelno) == ("broken columns", logging.WARNING)
    assert (caplog.records[-1].shift, caplog.records[-1].levelno) == ("none", logging.INFO)
    assert [record.shift for record in caplog.records].count("broken columns") == 1


def test_log_is_silent_while_verdict_is_unchanged(adapter, population, caplog):
    run_steps(adapter, population)
    with caplog.at_level(logging.INFO, "pft3a_fast"):
        run_steps(adapter, population)
    assert not caplog.records


def test_metrics_keep_prometheus_names(adapter, population):
    names = list(adapter.get_metrics())
    run_steps(adapter, population, FAULTS["NaN"][0])
    rows, labels = population.draw_rows(100)
    adapter.feedback(rows, labels=labels)
    metrics = adapter.get_metrics()
    assert list(metrics) == names
    assert all(re.fullmatch("pft3a_[a-z0-9_]+", name) and type(value) is float for name, value in metrics.items())


def test_metrics_show_fault(adapter, population):
    run_steps(adapter, population, FAULTS["NaN"][0])
    metrics = adapter.get_metrics()
    assert [name for name, value in metrics.items() if name.startswith("pft3a_shift_") and value] == [
        "pft3a_shift_broken_columns"
    ]
    assert metrics["pft3a_rows"] == 3072
    assert metrics["pft3a_repaired_column_count"] == metrics["pft3a_max_missing_rate"] == 1
    assert math.isnan(metrics["pft3a_feedback_accuracy"])


def test_source_without_ranges_repairs_nothing_and_advises_to_fit_again(population):
    rows = population.draw_rows(4096)[0]
    profile = SourceProfile.from_rows(rows, population.model(rows).detach(), torch.zeros(16, dtype=torch.bool))
    profile = dataclasses.replace(profile, ranges=SourceRanges.from_column_moments(rows.mean(0), rows.std(0)))
    adapter = PFT3A(population.model, source_rows=profile, lr=0)
    with pytest.warns(UserWarning, match="Fit it again"):
        run_steps(adapter, population, FAULTS["unit error"][0])
    diagnostics = adapter.diagnostics()
    assert diagnostics["repaired_columns"] == []
    assert "Fit it again" in diagnostics["advice"]
