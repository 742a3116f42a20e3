import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from pft3a_fast import PFT3A, backbones
from pft3a_fast.cli import main
from pft3a_fast.datasets import from_tables
from pft3a_fast.study import METHODS, Candidate, Grid, Results, Settings, metrics, run_study, write_report

SETTINGS = Settings(batch_size=300, epochs=3, device="cpu")
GRID = Grid(methods=["pft3a_paper", "tent"], parts=["comparison"], seeds=2)


def make_table(positive_proportion, seed, row_count=600):
    generator = np.random.default_rng(seed)
    label = generator.random(row_count) < positive_proportion
    return pd.DataFrame({"a": generator.normal(1.5 * label), "b": generator.normal(size=row_count), "label": label})


@pytest.fixture(scope="module")
def task():
    return from_tables(make_table(0.15, 0, 1500), make_table(0.6, 1), name="<b>$toy_$")


def run_toy_study(task, directory, grid=GRID, settings=SETTINGS, **options):
    return run_study([task], directory, grid, settings, progress=False, **options)


def strip_timings(results):
    return [run | {"ms_per_batch": None, "peak_mb": None} for run in results.runs]


def test_metrics_match_manual_values():
    p = torch.tensor([0.1, 0.2, 0.3, 0.6, 0.9], dtype=torch.float64)
    y = torch.tensor([0, 0, 1, 0, 1])
    log_probabilities = torch.stack([1 - p, p], 1).log()
    assert metrics.compute_metrics(log_probabilities, y) == pytest.approx(
        {
            "accuracy": 60,
            "balanced_accuracy": 100 * (2 / 3 + 1 / 2) / 2,
            "f1": 50,
            "auc": 100 * 5 / 6,
            "log_loss": -np.log([0.9, 0.8, 0.3, 0.4, 0.9]).mean(),
            "brier": 2 * np.mean([0.01, 0.04, 0.49, 0.36, 0.01]),
            "calibration_error": 100 * np.mean([0.6, 0.7, 0.2, 0.1]),  # a bin for each distinct confidence
            "cost": 40,  # above 1/6, all but the first row are called class 1
        }
    )
    assert metrics.compute_metrics(log_probabilities[y == 0], y[y == 0])["auc"] is None


def test_oracle_matches_prior_with_constant_offset():
    log_probabilities = torch.randn(200, 3).double().log_softmax(1)
    y = torch.tensor([0] * 20 + [2] * 180)
    corrected = metrics.match_true_prior(log_probabilities, y)
    assert corrected.exp().mean(0).tolist() == pytest.approx([0.1, 0, 0.9], abs=1e-4)
    assert (corrected - log_probabilities).diff(dim=1).std(0).max() < 1e-9


def test_task_description_measures_shift(task):
    shifted = metrics.describe_task(task)
    same = metrics.describe_task(dataclasses.replace(task, shifted=task.unshifted))
    assert shifted["label_shift"] == pytest.approx(0.45, abs=0.05) and same["label_shift"] < 0.05
    assert shifted["feature_shift"] > 0.57 > same["feature_shift"]


def test_record_matches_direct_adapter_call(task, tmp_path):
    model = backbones.build("mlp", 2, 1, hidden=[8])
    backbones.train(model, *task.train, epochs=5, lr=0.03)
    results = run_toy_study(task, tmp_path, dataclasses.replace(GRID, backbones=[], models={"custom": model}))
    x, y = task.shifted.shuffle_rows(1)
    adapter = PFT3A.paper(model)
    adapted, unadapted = (torch.cat([call(rows) for rows in x.split(300)])[:, 0] > 0 for call in (adapter, model))
    (run,) = results.frame.query("method == 'pft3a_paper' and seed == 1 and stream == 'shifted'").itertuples()
    assert run.accuracy == pytest.approx(100 * (adapted == y).double().mean().item())
    assert run.gain == pytest.approx(run.accuracy - 100 * (unadapted == y).double().mean().item()) and run.gain > 5
    assert run.estimated_target_prior == adapter.diagnostics()["target_prior"]

    by_seed = results.frame.query("method == 'pft3a_paper'").groupby("seed").accuracy.mean()
    assert results.ranking().accuracy["pft3a_paper"] == f"{by_seed.mean():.2f} ± {by_seed.std():.2f}"


def test_summary_aggregates_within_groups():
    def make_run(task, seed, method, accuracy):
        keys = {"task": task, "backbone": "mlp", "seed": seed, "stream": "label_shift", "group": task[0]}
        scores = dict.fromkeys(["accuracy", "balanced_accuracy", "f1", "auc", "log_loss"], accuracy)
        return keys | scores | {"method": method, "variant": method, "option": "", "peak_mb": None}

    gains = {("a1", 0): 10, ("a1", 1): 6, ("a2", 0): -3, ("a2", 1): 1, ("b1", 0): 5}
    runs = [make_run(*key, "unadapted", 50 + i) for i, key in enumerate(gains)]
    runs += [make_run(*key, "pft3a", 50 + i + gain) for i, (key, gain) in enumerate(gains.items())]
    results = Results({}, [], runs)
    assert results.tabulate_summary().to_dict("index") == {
        ("a", "label shift"): {"tasks": 2, "no source data": "+3.50 / -3.00"},
        ("b", "label shift"): {"tasks": 1, "no source data": "+5.00 / +5.00"},
    }
    log_loss_changes = results.split_by_group()["a"].tabulate_changes("log_loss")
    assert log_loss_changes.label_shift["pft3a"] == "+3.500 / +10.000"  # higher is worse


def train_linear(task, seed):
    return LogisticRegression().fit(*map(np.asarray, task.train))


class LabelCounter:
    """Adds the log-odds of the late labels that it has seen."""

    def __init__(self, source):
        self.model = source.model
        self.counts = torch.ones(2)

    def __call__(self, x):
        return self.model(x) + self.counts.log()

    def feedback(self, x, labels):
        self.counts += labels.bincount(minlength=2)


LABEL_COUNTER = Candidate("label_counter", LabelCounter, "late labels", late_labels=True)


def test_custom_method_gets_new_adapter_per_stream(task, tmp_path):
    built = []
    streams = ["shifted", "unshifted", "label_shift", "wrong_unit", "sensor_fault", "noise"]
    candidate = LABEL_COUNTER._replace(build=lambda source: built.append(LabelCounter(source)) or built[-1])
    grid = Grid(
        [train_linear], methods=[candidate, "oracle", "em", "tent"], parts=["comparison"], seeds=1, streams=streams
    )
    results = run_toy_study(task, tmp_path, grid)
    names = [f"{method} on train_linear" for method in ("unadapted", "label_counter", "oracle", "em")]
    assert results.frame.groupby("name", sort=False).size().to_dict() == dict.fromkeys(names, len(streams))
    assert sorted({adapter.counts.sum().item() - 2 for adapter in built}) == [0, 9, 18]  # 3% of 300 and 600 rows
    oracle = results.frame.query("method == 'oracle'").set_index("stream")
    assert oracle.accuracy["wrong_unit"] == oracle.accuracy["unshifted"] and oracle.gain["shifted"] > 10


def test_study_rejects_wrong_logit_shape(task, tmp_path):
    grid = Grid([train_linear], methods=[Candidate("wide", lambda source: lambda x: x.repeat(1, 2))])
    with pytest.raises(ValueError, match=r"wide must return logits \[600, 2\]"):
        run_toy_study(task, tmp_path, grid)


def test_grid_rejects_duplicate_method_name():
    with pytest.raises(ValueError, match="different names"):
        Grid(methods=[LABEL_COUNTER._replace(name="tent")])


def test_results_load_release_0_1_file(tmp_path):
    results = Results.load(Path(__file__).with_name("results_0.1.0.json"))
    assert results.ranking().loc["em"].tolist()[:2] == ["source rows", "82.67"]
    assert "Estimated and true" in write_report(results, tmp_path).read_text(encoding="utf-8")


@pytest.mark.slow
def test_interrupted_study_resumes_without_repeating_runs(task, tmp_path, monkeypatch):
    expected = run_toy_study(task, tmp_path / "expected")
    metric_calls = []
    compute_metrics = metrics.compute_metrics

    def score_until_interrupted(*args):
        metric_calls.append(args)
        if len(metric_calls) == 9:
            raise KeyboardInterrupt
        return compute_metrics(*args)

    monkeypatch.setattr(metrics, "compute_metrics", score_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_toy_study(task, tmp_path / "parts")
    monkeypatch.delattr(backbones, "train")
    assert strip_timings(run_toy_study(task, tmp_path / "parts")) == strip_timings(expected)
    assert len(metric_calls) == len(expected.runs) + 1
    assert strip_timings(run_toy_study(task, tmp_path / "parts", redo=["tent"])) == strip_timings(expected)
    assert len(metric_calls) == len(expected.runs) + 1 + 4


def test_study_rejects_changed_configuration(task, tmp_path):
    def make_grid(seed):
        return Grid([], {"custom": backbones.build("mlp", 2, 2, seed=seed)}, methods=[], seeds=1)

    first = run_toy_study(task, tmp_path, make_grid(0))
    with pytest.raises(ValueError, match="batch_size was 300, and is now 64"):
        run_toy_study(task, tmp_path, make_grid(0), dataclasses.replace(SETTINGS, batch_size=64))
    with pytest.raises(ValueError, match=r"In the task .* checksum was"):
        run_toy_study(dataclasses.replace(task, shifted=task.unshifted), tmp_path, make_grid(0))
    with pytest.raises(ValueError, match="In the model custom"):
        run_toy_study(task, tmp_path, make_grid(1))
    assert run_toy_study(task, tmp_path, make_grid(0)) == first


def test_study_rejects_unrelated_directory(task, tmp_path):
    (tmp_path / "report.html").write_text("custom")
    with pytest.raises(ValueError, match="holds other files"):
        run_toy_study(task, tmp_path)


def test_study_rejects_mismatched_model(task, tmp_path):
    with pytest.raises(ValueError, match="must map the 2 features"):
        run_toy_study(task, tmp_path / "new", Grid(models={"wide": nn.Linear(5, 2)}))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["comparison", "ablation", "sensitivity", "rates"])
def test_report_renders_single_part(task, tmp_path, part):
    results = run_toy_study(task, tmp_path, dataclasses.replace(GRID, parts=[part], seeds=1))
    page = write_report(results, tmp_path).read_text(encoding="utf-8")
    titles = {"ablation": "Ablation", "sensitivity": "Sensitivity", "rates": "learning rates"}
    assert [name for name, title in titles.items() if f"{title}</h2>" in page] == [part] * (part in titles)
    assert "&lt;b&gt;$toy_$" in page and "<b>" not in page
    assert Results.load(tmp_path / "results.json") == results
    if part == "sensitivity":
        swept = results.frame.query("method == 'pft3a_paper' and stream == 'shifted'").set_index("variant").accuracy
        (row,) = results.tabulate_tuning_gap().itertuples()
        assert (row.fixed, row.best) == pytest.approx((swept["pft3a_paper"], swept.max()), abs=0.005)


@pytest.mark.slow
def test_command_runs_every_method_on_table_pair(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_table(0.15, 0).assign(id=range(600)).to_csv("old.csv", index=False, sep=";", decimal=",")
    make_table(0.6, 1, 300).to_csv("new.csv", index=False, sep=";", decimal=",")
    files = ["--tables", "old.csv", "new.csv", "--delimiter", ";", "--decimal", ","]
    main(["study", *files, "--seeds", "1", "--parts", "comparison", "--epochs", "10"])
    runs = json.loads((tmp_path / "study" / "results.json").read_text())["runs"]
    assert [run["method"] for run in runs[::2]] == list(METHODS)
    assert all(run["peak_mb"] >= 0 and run["task"] == "old to new" for run in runs[::2])
    printed = capsys.readouterr()
    assert "pft3a_paper" in printed.out and "'id' is left out" in printed.err
    assert {path.name for path in (tmp_path / "study").glob("*.png")} == {"tradeoff_tasks.png"}


def test_command_names_origin_of_missing_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="electionstudies"):
        main(["study", "anes"])


@pytest.mark.slow
def test_command_imports_custom_module(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_study.py").write_text(
        "from pft3a_fast.study import Candidate\n"
        "from sklearn.naive_bayes import GaussianNB\n"
        "negated = Candidate('negated', lambda source: lambda x: -source.model(x))\n"
        "def bayes(task, seed): return GaussianNB().fit(task.train.x.numpy(), task.train.y.numpy())\n"
    )
    options = ["--max-rows", "500", "--seeds", "1", "--streams", "noise", "--backbones", "my_study:bayes"]
    main(["study", *options, "--methods", "my_study:negated"])
    assert "negated on bayes" in capsys.readouterr().out
    assert Results.load("study/results.json").frame.accuracy.sum() == pytest.approx(100)


def test_command_rejects_unknown_custom_object():
    with pytest.raises(SystemExit, match="json:absent must name an object"):
        main(["study", "--methods", "json:absent"])
