"""The correction's three promises, for everything that an adapter may know of its source."""

import random

import pytest
import torch
from support.populations import COLUMN_COUNT, FLAG, KNOWLEDGE, Population, serve_rows

each_knowledge = pytest.mark.parametrize("knowledge", KNOWLEDGE)


def create_random_population(seed, class_count):
    """Return a population with a rare last class, whose model may be class-weighted or miscalibrated."""
    generator = random.Random(seed)
    rare_share = generator.uniform(0.03, 0.25)
    prior = [(1 - rare_share) / (class_count - 1)] * (class_count - 1) + [rare_share]
    population = Population(prior, spread=generator.uniform(0.2, 0.7), seed=seed)
    if seed % 2:
        population.add_class_weights()
    population.scale_logits(generator.choice([0.5, 1, 1, 2]))
    return population


@each_knowledge
@pytest.mark.parametrize("seed", range(6))
def test_unshifted_stream_gets_model_output(knowledge, seed):
    population = create_random_population(seed, 2 + seed % 3)
    rows = population.draw_rows(4096)[0]
    adapter = population.create_adapter(knowledge)
    assert torch.equal(serve_rows(adapter, rows), serve_rows(population.model, rows))


@each_knowledge
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("seed", range(8))
def test_recall_at_fixed_threshold_does_not_fall_when_positives_grow(knowledge, class_count, seed):
    population = create_random_population(seed, class_count)
    adapter = population.create_adapter(knowledge, lr=0)
    validation_scores = population.compute_logits(population.draw_rows(2000)[0]).softmax(1)[:, -1]
    thresholds = validation_scores.quantile(torch.tensor([0.5, 0.8, 0.95, 0.99]))
    shares = population.prior.clone()
    shares[-1] *= random.Random(seed).choice([1.5, 3, 10])
    rows, labels = population.draw_rows(6144, shares)
    adapted_recalls, model_recalls = (
        (serve_rows(predictor, rows).softmax(1)[labels == class_count - 1, -1:] > thresholds).sum(0)
        for predictor in (adapter, population.model)
    )
    assert (adapted_recalls >= model_recalls).all()


@each_knowledge
def test_correction_is_one_offset_per_class(knowledge):
    population = Population((0.7, 0.2, 0.1))
    rows = population.draw_rows(1024, (0.2, 0.3, 0.5))[0]
    offsets = population.create_adapter(knowledge, lr=0)(rows) - population.compute_logits(rows)
    assert offsets[0, 2] > offsets[0, 1] > offsets[0, 0]
    torch.testing.assert_close(offsets, offsets[:1].expand_as(offsets), rtol=0, atol=1e-5)


@each_knowledge
@pytest.mark.parametrize("shares", [(0.7, 0.3), (0.5, 0.5), (0.1, 0.9)])
def test_class_weighted_model_loses_no_accuracy(knowledge, shares):
    population = Population(spread=0.35)
    population.add_class_weights()
    assert population.measure_gain(population.create_adapter(knowledge), *population.draw_rows(8192, shares)) > -1


@each_knowledge
@pytest.mark.parametrize("column", [0, 1, 4])
@pytest.mark.parametrize("noise", [0, 1])
def test_rows_selected_by_column_are_no_label_shift(knowledge, column, noise):
    population = Population()
    rows, labels = population.draw_rows(12_000)
    is_selected = rows[:, column] + noise * torch.randn(len(rows)) > 0
    adapter = population.create_adapter(knowledge)
    assert population.measure_gain(adapter, rows[is_selected], labels[is_selected]) > -0.5
    assert adapter.diagnostics()["shift"] != "label shift"


@each_knowledge
def test_rows_selected_by_flag_in_mid_stream_are_no_label_shift(knowledge):
    population = Population()
    adapter = population.create_adapter(knowledge)
    serve_rows(adapter, population.draw_rows(4096)[0])
    rows = population.draw_rows(20_000)[0]
    serve_rows(adapter, rows[rows[:, FLAG] > 0])
    assert adapter.diagnostics()["shift"] == "other"


# Without source rows, nothing shows that a flag which is constant from the first row on was not so in the source.
@pytest.mark.parametrize(
    ("knowledge", "column"),
    [*(("rows", column) for column in range(COLUMN_COUNT)), *(("nothing", column) for column in range(FLAG))],
)
def test_table_sorted_by_column_loses_no_accuracy(knowledge, column):
    population = Population()
    rows, labels = population.draw_rows(8192)
    order = rows[:, column].argsort(stable=True)
    assert population.measure_gain(population.create_adapter(knowledge), rows[order], labels[order]) > -0.5


@each_knowledge
@pytest.mark.parametrize("period", [1, 2, 5, 10])
def test_alternating_tenants_get_no_correction(knowledge, period):
    population = Population((0.7, 0.3))
    adapter = population.create_adapter(knowledge, lr=0)
    for step in range(5 * period + 6):
        rows = population.draw_rows(512, (0.2, 0.8) if step // period % 2 else (0.95, 0.05))[0]
        is_unchanged = torch.equal(adapter(rows), population.model(rows))
        assert is_unchanged or step <= 3 * period
    assert "does not predict the next" in adapter.diagnostics()["explanation"]


@each_knowledge
def test_batch_after_shift_has_ended_gets_model_output(knowledge):
    population = Population()
    adapter = population.create_adapter(knowledge, lr=0)
    serve_rows(adapter, population.draw_rows(2048, (0.2, 0.8))[0])
    assert adapter.diagnostics()["strength"] > 2
    rows = population.draw_rows(1024)[0]
    assert torch.equal(adapter(rows), population.model(rows))


def test_correction_resumes_after_tenants_stop_alternating():
    population = Population((0.7, 0.3))
    adapter = population.create_adapter()
    for shares in [(0.95, 0.05), (0.2, 0.8)] * 3 + [(0.2, 0.8)] * 4:
        adapter(population.draw_rows(512, shares)[0])
    assert adapter.diagnostics()["strength"] > 2
