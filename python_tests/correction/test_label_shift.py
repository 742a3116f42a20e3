"""How the default corrects label shifts whose truth is known, through the public adapter."""

import pytest
import torch
from support.populations import FLAG, IGNORED, KNOWLEDGE, Population, change_column, compute_accuracy, serve_rows
from torch import nn

from pft3a_fast import PFT3A

SHIFTS = [((0.85, 0.15), (0.4, 0.6)), ((0.85, 0.15), (0.15, 0.85)), ((0.7, 0.2, 0.1), (0.2, 0.3, 0.5))]
SHIFTED_SHARES = (0.4, 0.6)


def compute_correction_error(adapter, population, shares):
    return (torch.tensor(adapter.diagnostics()["correction"]) - population.compute_true_correction(shares)).abs().max()


def compute_best_accuracy(population, rows, labels, shares):
    return compute_accuracy(population.model(rows) + population.compute_true_correction(shares), labels)


@pytest.mark.parametrize("knowledge", KNOWLEDGE)
@pytest.mark.parametrize(("prior", "shares"), SHIFTS)
def test_label_shift_is_corrected_in_full(prior, shares, knowledge):
    population = Population(prior)
    adapter = population.create_adapter(knowledge)
    rows, labels = population.draw_rows(8192, shares)
    best_gain = compute_best_accuracy(population, rows, labels, shares) - compute_accuracy(
        population.model(rows), labels
    )
    assert population.measure_gain(adapter, rows, labels) > 0.85 * best_gain > 3
    assert compute_correction_error(adapter, population, shares) < 0.3


@pytest.mark.parametrize("knowledge", KNOWLEDGE)
@pytest.mark.parametrize(("prior", "shares"), SHIFTS)
def test_label_shift_is_reported_with_its_shares(prior, shares, knowledge):
    population = Population(prior)
    adapter = population.create_adapter(knowledge)
    serve_rows(adapter, population.draw_rows(8192, shares)[0])
    diagnostics = adapter.diagnostics()
    assert diagnostics["shift"] == "label shift"
    assert diagnostics["target_prior"] == pytest.approx(shares, abs=0.06)


def test_class_that_became_rarer_is_corrected():
    population = Population((0.5, 0.5))
    assert population.measure_gain(population.create_adapter(), *population.draw_rows(6144, (0.93, 0.07))) > 8


@pytest.mark.parametrize("batch_size", [1, 100])
def test_small_calls_reach_same_correction(batch_size):
    population = Population()
    adapter = population.create_adapter()
    serve_rows(adapter, population.draw_rows(2048, SHIFTED_SHARES)[0], batch_size)
    assert compute_correction_error(adapter, population, SHIFTED_SHARES) < 0.3


@pytest.mark.parametrize("knowledge", ["nothing", "rows"])
def test_shift_that_begins_inside_batch_is_followed_within_four_steps(knowledge):
    population = Population()
    adapter = population.create_adapter(knowledge)
    serve_rows(adapter, torch.cat([population.draw_rows(8704)[0], population.draw_rows(3584, SHIFTED_SHARES)[0]]))
    assert compute_correction_error(adapter, population, SHIFTED_SHARES) < 0.3


def test_ended_shift_is_forgotten_in_one_step():
    population = Population()
    adapter = population.create_adapter()
    serve_rows(adapter, population.draw_rows(4096, SHIFTED_SHARES)[0])
    adapter(population.draw_rows(1024)[0])
    assert adapter.diagnostics()["strength"] == 0


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize(("prior", "shares"), SHIFTS)
def test_source_labels_make_gain_independent_of_temperature(prior, shares, factor):
    population = Population(prior)
    rows, labels = population.draw_rows(6144, shares)
    best_gain = compute_best_accuracy(population, rows, labels, shares) - compute_accuracy(
        population.model(rows), labels
    )
    population.scale_logits(factor)
    assert population.measure_gain(population.create_adapter("labels"), rows, labels) > 0.85 * best_gain


def test_calibrated_output_is_calibrated_from_first_row():
    population = Population()
    rows = population.draw_rows(200)[0]
    expected = population.compute_logits(rows).softmax(1)
    population.add_class_weights()
    population.scale_logits(2)
    adapter = population.create_adapter("labels", 8192, output="calibrated")
    assert (adapter.predict_proba(rows) - expected).abs().max() < 0.06


def test_calibrated_output_gets_whole_correction_despite_class_weights():
    population = Population()
    rows = population.draw_rows(4096, SHIFTED_SHARES)[0]
    expected = (population.compute_logits(rows) + population.compute_true_correction(SHIFTED_SHARES)).softmax(1)
    population.add_class_weights()
    adapter = population.create_adapter("labels", 8192, output="calibrated")
    assert (serve_rows(adapter, rows).softmax(1) - expected).abs().mean() < 0.03


def test_calibrated_output_needs_source_labels():
    with pytest.raises(ValueError, match="output='calibrated' needs source_rows and source_labels"):
        Population().create_adapter("rows", output="calibrated")


@pytest.mark.parametrize("positive_count", [0, 5, 20])
def test_class_with_few_source_rows_gets_low_confidence(positive_count):
    population = Population((0.97, 0.03), spread=0.8)
    parts = population.draw_rows(600, (1.0, 0.0)), population.draw_rows(20, (0.0, 1.0))
    source_rows, source_labels = (torch.cat(tensors)[: 600 + positive_count] for tensors in zip(*parts, strict=True))
    adapter = PFT3A(population.model, source_rows=source_rows, source_labels=source_labels)
    serve_rows(adapter, population.draw_rows(4096, SHIFTED_SHARES)[0])
    assert adapter.diagnostics()["confidence"] < 0.5


def test_shift_resampled_from_few_rows_is_corrected():
    gains = []
    for seed in range(5):
        population = Population((0.95, 0.05), spread=0.25, seed=seed)
        rows, labels = population.draw_rows(700)
        indices = torch.multinomial(torch.where(labels == 1, 50.0, 1.0), 4096, True, generator=population.generator)
        gains.append(population.measure_gain(population.create_adapter(), rows[indices], labels[indices]))
    assert sum(gains) / 5 > 15


@pytest.mark.parametrize("knowledge", ["nothing", "rows"])
def test_outlier_rows_do_not_change_correction(knowledge):
    population = Population()
    source_rows = population.draw_rows(2048)[0]
    rows = population.draw_rows(6144, SHIFTED_SHARES)[0]
    source_rows[100::512] = rows[100::512] = -999
    adapter = PFT3A(population.model, source_rows=source_rows if knowledge == "rows" else None)
    serve_rows(adapter, rows)
    assert compute_correction_error(adapter, population, SHIFTED_SHARES) < 0.3


@pytest.mark.parametrize("knowledge", ["nothing", "rows"])
def test_far_off_column_that_model_ignores_does_not_stop_correction(knowledge):
    population = Population()
    adapter = population.create_adapter(knowledge)
    rows = population.draw_rows(6144, SHIFTED_SHARES)[0]
    serve_rows(adapter, change_column(rows, IGNORED, lambda cells: 1e4 + torch.arange(len(cells))))
    assert compute_correction_error(adapter, population, SHIFTED_SHARES) < 0.3


def test_far_off_column_that_decides_scores_is_no_label_shift():
    model = nn.Linear(6, 1)
    model.load_state_dict({"weight": 0.5 * torch.eye(6)[:1], "bias": torch.tensor([-2.0])})
    adapter = PFT3A(model, source_rows=torch.randn(4096, 6), lr=0)
    rows = change_column(torch.randn(4096, 6), 0, lambda cells: cells + 4.5)
    assert torch.equal(serve_rows(adapter, rows), serve_rows(model, rows))


@pytest.mark.parametrize("knowledge", ["rows", "labels"])
def test_masked_class_and_missing_cells_do_not_stop_correction(knowledge):
    class MaskingModel(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, rows):
            return nn.functional.pad(self.model(rows.nan_to_num()), (0, 1), value=-torch.inf)

    population = Population()
    source_rows, source_labels = population.draw_rows(2048)
    rows, labels = population.draw_rows(4096, (0.3, 0.7))
    source_rows[::5, 3] = rows[::5, 3] = torch.nan
    model = MaskingModel(population.model)
    adapter = PFT3A(model, source_rows=source_rows, source_labels=source_labels if knowledge == "labels" else None)
    assert compute_accuracy(serve_rows(adapter, rows), labels) > compute_accuracy(model(rows), labels) + 8


@pytest.mark.parametrize("options", [{"calibrate": False}, {"max_accuracy_cost": 0}])
def test_verdict_is_given_when_correction_is_off(options):
    population = Population()
    adapter = population.create_adapter(lr=0, **options)
    assert population.measure_gain(adapter, *population.draw_rows(2048, SHIFTED_SHARES)) == 0
    assert adapter.diagnostics()["shift"] == "label shift"


def test_weights_are_updated_only_under_shift():
    population = Population()
    adapter = population.create_adapter()
    serve_rows(adapter, torch.cat([population.draw_rows(4096)[0], population.draw_rows(2048, (0.3, 0.7))[0]]))
    assert adapter.diagnostics()["updates"] == 2


@pytest.mark.parametrize("knowledge", ["nothing", "rows"])
def test_large_inputs_prevent_weight_updates(knowledge):
    """A step of 1e-4 on the weight of an income would move the logits by 5."""
    population = Population()
    population.model[0].weight.data[:, 0] /= 5e4
    population.scale[0] /= 5e4
    adapter = population.create_adapter(knowledge)
    assert population.measure_gain(adapter, *population.draw_rows(8192, SHIFTED_SHARES)) > 12
    assert adapter.diagnostics()["updates"] == 0


def draw_unconfirmed_shift(population):
    """The rare class has become common, and the columns' spread has changed too."""
    rows, labels = population.draw_rows(4096, (0.2, 0.8))
    rows[:, :8] += 0.25 * (population.means[1] - population.means[0]).sign()
    rows[:, 8:FLAG] *= 0.5
    return rows, labels


def test_fallback_corrects_weak_model_under_unconfirmed_shift():
    population = Population(spread=0.25)
    adapter = population.create_adapter()
    assert population.measure_gain(adapter, *draw_unconfirmed_shift(population)) > 5
    assert (adapter.diagnostics()["shift"], adapter.diagnostics()["confidence"]) == ("other", 0)


@pytest.mark.parametrize("max_cost", [0.01, 0.03])
def test_fallback_keeps_expected_cost_under_cap(max_cost):
    population = Population(spread=0.25)
    rows = draw_unconfirmed_shift(population)[0][:1024]
    predictions = population.create_adapter(max_accuracy_cost=max_cost)(rows).argmax(1, keepdim=True)
    probabilities = population.compute_logits(rows).softmax(1)
    assert 0 < (probabilities.amax(1, keepdim=True) - probabilities.gather(1, predictions)).mean() <= max_cost
