"""What the adapter reports of its traffic: the verdict, the columns' drift, and its estimates without labels."""

import pytest
import torch
from support.populations import AGE, CODE, FLAG, IGNORED, Population, change_column, compute_accuracy, serve_rows
from torch import nn

from pft3a_fast import PFT3A


def list_verdicts(adapter, rows, batch_size=1024):
    verdicts = []
    for batch in rows.split(batch_size):
        adapter(batch)
        verdicts.append(adapter.diagnostics()["shift"])
    return verdicts


@pytest.mark.slow
@pytest.mark.parametrize("knowledge", ["nothing", "rows", "labels"])
def test_unshifted_stream_rarely_raises_alarm(knowledge):
    population = Population((0.7, 0.2, 0.1), is_raw=knowledge != "nothing")
    verdicts = []
    for _ in range(200):  # each with source rows of its own, whose sampling error lasts for the whole stream
        verdicts += list_verdicts(population.create_adapter(knowledge, 1024), population.draw_rows(2048)[0])
    assert verdicts.count("none") > 0.99 * len(verdicts)


CHANGES = {
    "new mix of codes": (CODE, lambda rows: rows[rows[:, CODE] > 0]),
    "new mix of flags": (FLAG, lambda rows: rows[rows[:, FLAG] > 0]),
    "older people": (AGE, lambda rows: rows[rows[:, AGE] > 0.5]),
    "noise": (IGNORED, lambda rows: change_column(rows, IGNORED, lambda cells: cells + torch.randn_like(cells))),
}


@pytest.mark.parametrize("knowledge", ["nothing", "rows"])
@pytest.mark.parametrize(("column", "change_rows"), CHANGES.values(), ids=CHANGES)
def test_covariate_shift_is_reported_with_its_column(knowledge, column, change_rows):
    population = Population()
    adapter = population.create_adapter(knowledge)
    serve_rows(adapter, population.draw_rows(4096)[0])
    assert list_verdicts(adapter, change_rows(population.draw_rows(8192)[0])[:1024]) == ["other"]
    assert adapter.diagnostics()["moved_columns"][0] == f"column {column}"


@pytest.mark.parametrize("fault", [lambda cells: cells + 4, lambda cells: 1000 * cells], ids=["offset", "factor"])
def test_fault_without_source_rows_is_reported_until_it_ends(fault):
    population = Population()
    adapter = population.create_adapter("nothing")
    rows = population.draw_rows(4096)[0]
    rows[2048:3072] = change_column(rows[2048:3072], IGNORED, fault)
    assert list_verdicts(adapter, rows) == ["none", "none", "broken columns", "none"]


SCALINGS = {
    "off center": lambda rows: rows + 0.4,
    "wider": lambda rows: 1.5 * rows,
    "centered on the median": lambda rows: rows - rows.median(0).values,
    "normal quantiles with ties": lambda rows: rows.where(rows > 0.5, -5.2),
}


@pytest.mark.parametrize("scale_rows", SCALINGS.values(), ids=SCALINGS)
def test_unshifted_stream_of_unknown_scaling_raises_no_alarm(scale_rows):
    population = Population()
    rows = change_column(population.draw_rows(8192)[0], slice(FLAG), scale_rows)
    assert set(list_verdicts(population.create_adapter("nothing"), rows)) <= {"none", "unknown"}


def test_unstandardized_inputs_get_advice():
    population = Population(is_raw=True)
    adapter = population.create_adapter("nothing")
    rows = population.draw_rows(1024, (0.2, 0.8))[0].abs() + 1
    with pytest.warns(UserWarning, match="source_rows"):
        assert torch.equal(adapter(rows), population.model(rows))
    assert (adapter.diagnostics()["shift"], adapter.diagnostics()["shift_test"]) == ("unknown", "cannot run")


def test_input_batch_norm_lets_raw_inputs_be_corrected():
    population = Population()
    normalization = nn.BatchNorm1d(16, affine=False).eval()
    rows = population.draw_rows(20_000)[0]
    normalization.running_var, normalization.running_mean = torch.var_mean(50 + 10 * rows, 0)
    normalization.num_batches_tracked += 1000
    head = population.model[0]
    head.bias.data += head.weight.data @ rows.mean(0)
    head.weight.data *= rows.std(0)
    adapter = PFT3A(nn.Sequential(normalization, head))
    assert list_verdicts(adapter, 50 + 10 * population.draw_rows(2048, (0.4, 0.6))[0]) == ["label shift"] * 2


def test_burst_of_duplicates_is_unusable():
    population = Population()
    adapter = population.create_adapter()
    rows = population.draw_rows(1024, (0.0, 1.0))[0]
    adapter(rows.where(torch.rand(1024, 1) > 0.9, rows[0]))
    diagnostics = adapter.diagnostics()
    assert (diagnostics["steps"], diagnostics["unusable_batches"], diagnostics["strength"]) == (0, 1, 0)


@pytest.mark.parametrize("knowledge", ["nothing", "rows"])
def test_rescored_rows_add_no_evidence(knowledge):
    population = Population()
    verdicts = []
    for _ in range(10):
        rows = population.draw_rows(300)[0]
        indices = torch.cat([torch.randperm(300) for _ in range(20)])
        verdicts.append(list_verdicts(population.create_adapter(knowledge, 8192), rows[indices], 300)[-1])
    assert verdicts == ["none"] * 10


def draw_days(population, day_count, shares=None):
    """Return days of 1,024 rows, on which two columns have levels of their own."""
    rows = population.draw_rows(1024 * day_count, shares)[0]
    rows[:, [AGE, IGNORED]] += 0.3 * torch.randn(day_count, 2).repeat_interleave(1024, 0)
    return rows


def test_variation_of_ordered_source_raises_no_alarm():
    population = Population()
    adapter = PFT3A(population.model, source_rows=draw_days(population, 32))
    assert list_verdicts(adapter, draw_days(population, 40)).count("none") >= 38


def test_variation_raises_alarm_for_shuffled_source():
    population = Population()
    adapter = PFT3A(population.model, source_rows=draw_days(population, 32)[torch.randperm(32 * 1024)])
    assert list_verdicts(adapter, draw_days(population, 40)).count("other") >= 20


def test_label_shift_is_named_beside_normal_variation():
    population = Population()
    adapter = PFT3A(population.model, source_rows=draw_days(population, 32))
    assert list_verdicts(adapter, draw_days(population, 20, (0.5, 0.5))).count("label shift") >= 19


def test_drift_beyond_normal_variation_raises_alarm():
    population = Population()
    adapter = PFT3A(population.model, source_rows=draw_days(population, 32))
    assert list_verdicts(adapter, change_column(draw_days(population, 4), 3, lambda cells: cells + 0.4))[-1] == "other"


@pytest.mark.parametrize("shares", [(0.85, 0.15), (0.4, 0.6), (0.1, 0.9)])
def test_estimated_accuracy_is_near_true_accuracy(shares):
    population = Population()
    population.scale_logits(2)
    adapter = population.create_adapter("labels", 8192)
    rows, labels = population.draw_rows(8192, shares)
    accuracy = compute_accuracy(serve_rows(adapter, rows), labels) / 100
    assert adapter.diagnostics()["estimated_accuracy"] == pytest.approx(accuracy, abs=0.025)


@pytest.mark.parametrize(("knowledge", "offset"), [("rows", 0), ("labels", 1)])
def test_estimates_are_none_when_untrustworthy(knowledge, offset):
    population = Population()
    adapter = population.create_adapter(knowledge)
    adapter(change_column(population.draw_rows(1024)[0], 0, lambda cells: cells + offset))
    assert adapter.diagnostics()["estimated_accuracy"] is None
    assert adapter.diagnostics()["target_prior_interval"] is None


def test_target_prior_interval_covers_true_share():
    population = Population()
    intervals = []
    for _ in range(60):
        adapter = population.create_adapter("labels", 1024)
        adapter(population.draw_rows(2048, (0.5, 0.5))[0])
        intervals.append(adapter.diagnostics()["target_prior_interval"][1])
    low, high = torch.tensor(intervals).T
    assert ((low < 0.5) & (high > 0.5)).sum() >= 54
    assert (high - low).mean() < 0.25
