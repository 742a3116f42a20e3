"""Delayed labels, through the public adapter."""

import pickle

import numpy as np
import pytest
import torch
from support.populations import Population, change_column, serve_rows


@pytest.fixture
def population():
    return Population()


@pytest.fixture
def adapter(population):
    return population.create_adapter()


def draw_hidden_shift(population, row_count, offset=2.5):
    """The same inputs with other labels, which no method without labels can detect."""
    rows = population.draw_rows(row_count)[0]
    probabilities = (population.compute_logits(rows) + torch.tensor([0, offset])).softmax(1)
    return rows, torch.multinomial(probabilities, 1, generator=population.generator)[:, 0]


def serve_with_feedback(adapter, rows, labels, labelled_count):
    for batch, batch_labels in zip(rows.split(1024), labels.split(1024), strict=True):
        adapter(batch)
        adapter.feedback(batch[:labelled_count], labels=batch_labels[:labelled_count])


def get_strength(adapter):
    return adapter.diagnostics()["strength"]


def test_feedback_corrects_hidden_shift(population, adapter):
    serve_with_feedback(adapter, *draw_hidden_shift(population, 8192), 60)
    diagnostics = adapter.diagnostics()
    assert diagnostics["strength"] == pytest.approx(2.5, abs=0.4)
    assert "Late labels" in diagnostics["explanation"]
    assert diagnostics["feedback"]["accuracy_change_interval"][0] > 0


def test_feedback_fades_over_its_horizon(population, adapter):
    serve_with_feedback(adapter, *draw_hidden_shift(population, 8192), 60)
    serve_rows(adapter, population.draw_rows(8192)[0])
    assert get_strength(adapter) > 2
    adapter(population.draw_rows(32768)[0])
    assert get_strength(adapter) == 0
    assert adapter.diagnostics()["feedback"]["recent"] is None


def test_feedback_is_dropped_when_its_shift_ends(population, adapter):
    serve_with_feedback(adapter, *population.draw_rows(4096, (0.3, 0.7)), 1024)
    adapter(population.draw_rows(1024)[0])
    assert get_strength(adapter) == 0


def test_feedback_that_agrees_with_model_changes_little(population, adapter):
    serve_with_feedback(adapter, *population.draw_rows(10_240), 100)
    assert get_strength(adapter) < 0.1


def test_feedback_overrules_wrong_correction(population, adapter):
    rows = population.draw_rows(6144, (0.3, 0.7))[0]  # they look like a label shift, but the model is right about them
    labels = torch.multinomial(population.compute_logits(rows).softmax(1), 1)[:, 0]
    serve_with_feedback(adapter, rows, labels, 150)
    assert adapter.diagnostics()["confidence"] > 0.9
    assert get_strength(adapter) < 0.4


SELECTIONS = {
    "positives": lambda scores, labels: labels == 1,
    "negatives": lambda scores, labels: labels == 0,
    "balanced": lambda scores, labels: (labels == 1) | (torch.rand(len(labels)) < 0.18),
    "highest scores": lambda scores, labels: scores > scores.quantile(0.9),
    "middle scores": lambda scores, labels: (scores - scores.mean()).abs() < 0.2 * scores.std(),
}


@pytest.mark.parametrize("is_before_first_step", [False, True])
@pytest.mark.parametrize("spread", [0.15, 0.45])
@pytest.mark.parametrize("select_rows", SELECTIONS.values(), ids=SELECTIONS)
def test_unfair_sample_is_scored_and_not_learned_from(select_rows, spread, is_before_first_step):
    population = Population(spread=spread)
    adapter = population.create_adapter()
    if not is_before_first_step:
        adapter(population.draw_rows(2048)[0])
    rows, labels = population.draw_rows(8192)
    is_selected = select_rows(population.compute_logits(rows).softmax(1)[:, 1], labels)
    adapter.feedback(rows[is_selected], labels=labels[is_selected])
    assert get_strength(adapter) == 0
    adapter(population.draw_rows(2048)[0])
    diagnostics = adapter.diagnostics()
    assert diagnostics["strength"] == 0
    assert (diagnostics["feedback"]["rows"], diagnostics["feedback"]["fair_sample"]) == (is_selected.sum(), False)
    assert "unlike the traffic" in diagnostics["explanation"]


@pytest.mark.parametrize("rows_per_call", [1, 16])
def test_few_positives_per_call_are_not_learned_from(rows_per_call):
    population = Population(spread=0.15)
    adapter = population.create_adapter()
    adapter(population.draw_rows(2048)[0])
    for _ in range(32):
        rows, labels = population.draw_rows(rows_per_call, (0.0, 1.0))
        adapter.feedback(rows, labels=labels)
        assert get_strength(adapter) == 0


def test_fair_sample_is_rarely_called_unfair():
    population = Population(spread=0.8)
    adapter = population.create_adapter()
    fair_count = 0
    for _ in range(100):
        adapter.reset()
        serve_with_feedback(adapter, *population.draw_rows(1024), 300)
        fair_count += adapter.diagnostics()["feedback"]["fair_sample"]
    assert fair_count >= 98


def test_fair_sample_before_first_step_is_applied_at_that_step(population, adapter):
    rows, labels = draw_hidden_shift(population, 2000)
    adapter.feedback(rows, labels=labels)
    adapter(population.draw_rows(1024)[0])
    assert get_strength(adapter) == pytest.approx(2.5, abs=0.3)


def test_large_call_sorted_by_label_is_sampled(population, adapter):
    adapter(population.draw_rows(1024)[0])
    rows, labels = draw_hidden_shift(population, 15_000, 1.0)
    adapter.feedback(rows[labels.argsort()], labels=labels.sort().values)
    assert get_strength(adapter) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("knowledge", ["prior", "labels"])
def test_feedback_keeps_class_weights(population, knowledge):
    population.add_class_weights()
    adapter = population.create_adapter(knowledge)
    serve_with_feedback(adapter, *population.draw_rows(4096), 500)
    assert get_strength(adapter) < 0.25  # undoing the weights would take 1.7


def test_feedback_from_ended_fault_is_not_learned_from(population, adapter):
    rows, labels = population.draw_rows(1024)
    adapter(rows)
    adapter.feedback(change_column(rows, 0, lambda cells: 30 * cells + 90), labels=labels)
    assert get_strength(adapter) == 0


def test_feedback_scores_rows_before_learning_from_them(population, adapter):
    adapter(population.draw_rows(1024)[0])
    rows, labels = draw_hidden_shift(population, 5301)
    outputs = []
    for batch, batch_labels in zip(rows.split([1, 300, 5000]), labels.split([1, 300, 5000]), strict=True):
        with adapter.frozen():
            outputs.append(torch.stack([adapter(batch), population.compute_logits(batch)]).double())
        adapter.feedback(batch, labels=batch_labels.numpy())
    outputs = torch.cat(outputs, 1)
    feedback = adapter.diagnostics()["feedback"]
    assert (feedback["rows"], feedback["recent"]["rows"]) == (5301, 4096)
    expected = {
        "accuracy": (outputs.argmax(2) == labels).double(),
        "log_loss": -outputs.log_softmax(2)[:, torch.arange(5301), labels],
    }
    for name, scores in expected.items():
        assert [feedback[name], feedback[f"unadapted_{name}"]] == pytest.approx(scores.mean(1).tolist(), abs=1e-5)
        changes = (scores[0] - scores[1]).numpy()
        interval = changes.mean() + np.array([-1.96, 1.96]) * changes.std() / 5301**0.5
        assert feedback[f"{name}_change_interval"] == pytest.approx(interval.tolist(), abs=1e-4)


def test_feedback_reports_precision_and_recall_per_class(population, adapter):
    metrics = pytest.importorskip("sklearn.metrics")
    rows, labels = population.draw_rows(1024, (0.4, 0.6))
    adapter(rows)
    with adapter.frozen():
        outputs = {"": adapter(rows), "unadapted_": population.model(rows)}
    adapter.feedback(rows, labels=labels)
    feedback = adapter.diagnostics()["feedback"]
    for prefix, logits in outputs.items():
        precision, recall, *_ = metrics.precision_recall_fscore_support(labels, logits.argmax(1), average=None)
        for scores in (feedback, feedback["recent"]):
            assert scores[f"{prefix}precision"] == pytest.approx(precision.tolist())
            assert scores[f"{prefix}recall"] == pytest.approx(recall.tolist())


@pytest.mark.parametrize(
    ("labels", "actual"),
    [
        ([0, 1], r"shape \[2\]"),
        ([0, 1, 2], "2 in row 2"),
        ([0, -1, 1], "-1 in row 1"),
        ([0, 0.5, 1], "0.5 in row 1"),
        ([0, np.nan, 1], "nan in row 1"),
        (["a", "b", "a"], "'a'"),
        (None, "None"),
        (torch.eye(3), r"shape \[3, 3\]"),
    ],
)
def test_invalid_labels_are_rejected_without_change(population, adapter, labels, actual):
    adapter(population.draw_rows(300)[0])
    expected = adapter.state_dict()
    with pytest.raises(ValueError, match=f"labels must be 3 class indices from 0 to 1.*got.*{actual}"):
        adapter.feedback(population.draw_rows(3)[0], labels=labels)
    torch.testing.assert_close(adapter.state_dict(), expected, rtol=0, atol=0)


def test_label_buffer_has_bounded_size(population, adapter):
    sizes = set()
    for _ in range(3):
        serve_with_feedback(adapter, *population.draw_rows(4096), 1024)
        sizes.add(sum(tensor.numel() for tensor in adapter.state_dict().values()))
    assert len(sizes) == 1


def test_restored_adapter_learns_from_feedback_identically(population, adapter):
    serve_with_feedback(adapter, *draw_hidden_shift(population, 2048), 200)
    restored = pickle.loads(pickle.dumps(adapter))
    rows, labels = draw_hidden_shift(population, 5000, 1.0)
    adapter.feedback(rows, labels=labels)
    restored.feedback(rows, labels=labels)
    assert torch.equal(adapter(rows), restored(rows))
    assert adapter.diagnostics() == restored.diagnostics()


def test_reset_discards_feedback(population, adapter):
    serve_with_feedback(adapter, *draw_hidden_shift(population, 2048), 200)
    adapter.reset()
    assert adapter.diagnostics()["feedback"] is None
    assert get_strength(adapter) == 0
