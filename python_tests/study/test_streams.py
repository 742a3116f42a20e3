"""The ordered and the rare-positive streams, and their metrics."""

import dataclasses

import pytest
import torch
from torch import nn

from pft3a_fast.datasets import Split, Task
from pft3a_fast.study import STREAMS, Candidate, Grid, Settings, metrics, run_study, write_report
from pft3a_fast.study.source_models import load_or_train_network, train_trees, validate_model

BATCH_SIZE = 200
SETTINGS = Settings(batch_size=BATCH_SIZE, device="cpu")


def make_split(row_count):
    y = (torch.rand(row_count) < 0.4).long()
    return Split(torch.stack([torch.randn(row_count) + 1.5 * y, torch.randn(row_count)], 1), y)


@pytest.fixture
def task():
    return Task("toy", *map(make_split, (1500, 1000, 1000, 300)), chronological=make_split(850))


def build_linear_model(task=None, seed=None):
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[1.5, 0]]), "bias": torch.tensor([-1.5])})
    return model


def run_streams(task, directory, streams, methods=("oracle",), settings=SETTINGS, **grid_options):
    options = {"backbones": [build_linear_model], "methods": methods, "parts": ["comparison"], "seeds": 1}
    return run_study([task], directory, Grid(streams=streams, **options | grid_options), settings, progress=False)


def convert_log_odds(log_odds):
    return torch.tensor([[0.0, value] for value in log_odds], dtype=torch.float64).log_softmax(1)


def test_threshold_minimizes_cost_with_tied_scores():
    # Flagging down to 3, 2, 1 and 0 saves 5, 4, 8 and 7. The six negatives at 0 outweigh its positive.
    log_probabilities = convert_log_odds([3, 2, 1, 1] + [0] * 7)
    labels = torch.tensor([1, 0, 1, 0, 1] + [0] * 6)
    assert metrics.choose_threshold(log_probabilities, labels) == pytest.approx(0.5, abs=1e-3)


def test_threshold_metrics_match_manual_values():
    actual = metrics.compute_threshold_metrics(convert_log_odds([2, 2, 0, 0, 0]), torch.tensor([1, 0, 1, 1, 0]), 1)
    assert actual == pytest.approx({"threshold_recall": 100 / 3, "threshold_cost": 100 * (2 * 5 + 1) / 5})


def test_chronological_stream_keeps_all_rows_in_order(task, tmp_path):
    batches = []
    recorder = Candidate("recorder", lambda source: lambda x: batches.append(x) or source.model(x))
    run_streams(task, tmp_path, ["chronological"], [recorder], dataclasses.replace(SETTINGS, max_rows=100))
    assert torch.equal(torch.cat(batches), task.chronological.x)


def test_batch_table_reports_worst_single_batch(task, tmp_path):
    def build_faulty_adapter(source):
        signs = iter([1, -1, 1, 1, -1])  # the last batch is partial, and is not scored singly
        return lambda x: next(signs) * source.model(x)

    results = run_streams(task, tmp_path, ["chronological"], [Candidate("faulty", build_faulty_adapter)])
    x, y = (tensor[BATCH_SIZE : 2 * BATCH_SIZE] for tensor in task.chronological)
    correct_count = ((build_linear_model()(x)[:, 0] > 0) == y).sum().item()
    change = 100 - 2 * 100 * correct_count / BATCH_SIZE
    assert results.tabulate_batch_changes().chronological["faulty"] == f"{change / 4:+.2f} / {change:+.2f}"


def test_oracle_raises_recall_only_when_positives_triple(task, tmp_path):
    results = run_streams(task, tmp_path, ["rare_unshifted", "rare_tripled"])
    recall = results.frame.pivot(index="stream", columns="method", values="threshold_recall")
    change = recall.oracle - recall.unadapted
    assert abs(change.rare_unshifted) < 4
    assert change.rare_tripled > 15


@pytest.mark.parametrize("streams", [STREAMS, ["rare_tripled"], ["seasonal"]])
@pytest.mark.slow
def test_report_has_sections_for_its_streams(task, tmp_path, streams):
    results = run_streams(task, tmp_path, streams, ["oracle", "em"])
    page = write_report(results, tmp_path).read_text(encoding="utf-8")
    assert set(results.frame.stream) == set(streams)
    assert ("Rare positives</h2>" in page) == ("rare_tripled" in streams)
    assert ("Ordered streams</h2>" in page) == ("seasonal" in streams)
    assert not any(column.startswith("rare") for column in results.ranking())


def test_pretrained_model_skips_derived_tasks(task, tmp_path):
    models = {"custom": build_linear_model()}
    results = run_streams(task, tmp_path, ["unshifted", "growing", "rare_tripled"], backbones=[], models=models)
    assert set(results.frame.stream) == {"unshifted"}


def test_study_rejects_grid_without_applicable_stream(task, tmp_path):
    with pytest.raises(ValueError, match="none of the streams chronological applies"):
        run_streams(dataclasses.replace(task, chronological=None), tmp_path, ["chronological"])


@pytest.mark.parametrize("backbone", ["mlp", "trees"])
@pytest.mark.slow
def test_training_applies_class_weights(task, tmp_path, backbone):
    weighted = dataclasses.replace(task, class_weights=(1, 9))
    if backbone == "trees":
        model = train_trees(weighted, 0)
    else:
        model = load_or_train_network(weighted, 0, backbone=backbone, epochs=10, device="cpu", cache_directory=tmp_path)
    mean_probability = validate_model(backbone, model, task).module(task.unshifted.x).softmax(1)[:, 1].mean()
    assert mean_probability > 0.6  # the positive rate is 0.4
