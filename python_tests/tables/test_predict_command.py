import csv
import json
import os
import re
import subprocess
import sys
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from pft3a_fast.tables import TableModel, csv_reading, reading


class CommandResult(NamedTuple):
    predictions: pd.DataFrame
    output: str


@pytest.fixture
def run_predict(pft3a, model_file):
    """A function that saves a table as `file_name` and predicts it."""

    def predict_table(table, *options, file_name="target.csv"):
        if file_name.endswith(".parquet"):
            table.to_parquet(file_name)
        else:
            table.to_csv(file_name, index=False)
        output = pft3a("predict", model_file, file_name, "--out", "out.parquet", *options)
        return CommandResult(pd.read_parquet("out.parquet"), output)

    return predict_table


def shrink_chunks(monkeypatch):
    monkeypatch.setattr(reading, "PARQUET_BATCH_ROWS", 333)
    monkeypatch.setattr(reading, "MIN_CHUNK_ROWS", 83)
    monkeypatch.setattr(csv_reading, "BLOCK_BYTES", 20_000)


def read_working_directory():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def read_report():
    return json.loads(Path("report.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def unseen_source_rows():
    """People without a degree on whom the model was not trained."""
    table = pd.read_csv(resources.files("pft3a_fast") / "data/adult.csv.gz")
    return table[table.pop("education-num") < 13][4000:].reset_index(drop=True)


@pytest.fixture
def label_shifted(unseen_source_rows):
    is_kept = (unseen_source_rows.income == ">50K") | (unseen_source_rows.index % 5 == 0)
    return unseen_source_rows[is_kept][:4096].reset_index(drop=True)


def compute_metrics(labels, predictions):
    return {
        "accuracy": metrics.accuracy_score(labels, predictions.prediction),
        "balanced accuracy": metrics.balanced_accuracy_score(labels, predictions.prediction),
        "macro F1": metrics.f1_score(labels, predictions.prediction, average="macro"),
        "log loss": metrics.log_loss(labels, predictions.iloc[:, 2].astype(float)),
    }


def test_predict_writes_class_probabilities(run_predict, target):
    predictions = run_predict(target).predictions
    assert list(predictions) == ["prediction", "probability_<=50K", "probability_>50K"]
    assert_allclose(predictions.iloc[:, 1:].sum(axis=1), 1, atol=1e-6)


def test_predict_improves_accuracy_under_shift(run_predict, target):
    adapted = run_predict(target).predictions
    unadapted = run_predict(target, "--no-adapt").predictions
    assert (adapted.prediction == target.income).mean() > (unadapted.prediction == target.income).mean()


def test_predict_prints_scikit_learn_metrics(run_predict, target):
    predictions, output = run_predict(target)
    adapted = compute_metrics(target.income, predictions)
    unadapted = compute_metrics(target.income, run_predict(target, "--no-adapt").predictions)
    for name in adapted:
        printed_values = re.search(rf"^{name} +(\S+) +(\S+)$", output, re.MULTILINE).groups()
        assert_allclose(np.array(printed_values, float), [adapted[name], unadapted[name]], atol=1e-4)


@pytest.mark.parametrize("names", [[], ["AGE"]])
def test_realign_removes_column_offset(run_predict, source, names):
    drifted = source.assign(age=source.age + 15)
    expected = run_predict(source, "--no-adapt").predictions.iloc[:, 2]
    unadapted = run_predict(drifted, "--no-adapt").predictions.iloc[:, 2]
    realigned = run_predict(drifted, "--realign", *names).predictions.iloc[:, 2]
    assert (realigned - expected).abs().mean() < (unadapted - expected).abs().mean() / 3


def test_realign_leaves_unnamed_columns_alone(run_predict, source):
    drifted = source.assign(**{"age": source.age + 15, "hours-per-week": source["hours-per-week"] + 10})
    run_predict(drifted, "--realign", "age", "--report", "report.json")
    assert read_report()["run"]["repaired_columns"] == ["age"]


def test_predict_estimates_prior_and_accuracy_under_label_shift(run_predict, label_shifted):
    predictions, output = run_predict(label_shifted.drop(columns="income"), "--report", "report.json")
    report = read_report()
    low, high = report["target_prior_interval"][1]
    assert report["shift"] == "label shift"
    assert low < (label_shifted.income == ">50K").mean() < high
    assert report["estimated_accuracy"] == pytest.approx(
        (predictions.prediction == label_shifted.income).mean(), abs=0.05
    )
    assert f"({low:.1%} to {high:.1%})\n  estimated accuracy: {report['estimated_accuracy']:.1%}" in output


@pytest.mark.parametrize("variation", ["chunk size", "parquet", "dtype, column order, no label"])
def test_predict_is_independent_of_file_layout(run_predict, target, monkeypatch, variation):
    target = target.astype({"age": "Int64", "race": "category"})
    target.loc[2500, ["age", "race"]] = None
    expected = run_predict(target).predictions
    shrink_chunks(monkeypatch)
    if variation == "dtype, column order, no label":
        target = target.astype({"age": float}).iloc[:, ::-1].drop(columns="income")
    actual = run_predict(target, file_name="target.parquet" if variation == "parquet" else "target.csv").predictions
    assert actual.equals(expected)


def test_predict_isolates_blank_rows(run_predict, target, monkeypatch):
    shrink_chunks(monkeypatch)
    row_indices = np.r_[[-1] * 3, 0:1500, [-1] * 4000, 1500:3000]
    predictions, output = run_predict(target.reindex([*row_indices, *[-1] * 4000]))
    assert "skipped 4,000 empty rows at the end" in output
    assert "4,003 rows have no known value" in output
    assert predictions.notna().all(axis=None)
    assert_array_equal(predictions[row_indices >= 0], run_predict(target).predictions)


@pytest.mark.parametrize(("split_index", "batch_size"), [(1024, 1024), (300, 100)])
def test_state_resumes_stream(run_predict, target, split_index, batch_size):
    options = "--batch-size", batch_size
    first = run_predict(target[:split_index], *options, "--state", "state").predictions
    second = run_predict(target[split_index:], *options, "--state", "state").predictions
    assert_array_equal(pd.concat([first, second]), run_predict(target, *options).predictions)
    assert not second.equals(run_predict(target[split_index:], *options).predictions)


def test_state_rejects_other_model(pft3a, run_fit, run_predict, target):
    run_predict(target, "--state", "state")
    run_fit("target.csv")
    with pytest.raises(SystemExit, match=r"(model|source).*Name a new --state file"):
        pft3a("predict", "model", "target.csv", "--out", "out.csv", "--state", "state")


ALL_OUTPUT_OPTIONS = "--state", "state", "--plot", "plot.svg", "--report", "report.json"


def test_predict_preserves_outputs_after_invalid_cell(pft3a, run_predict, model_file, target, monkeypatch):
    run_predict(target, *ALL_OUTPUT_OPTIONS)
    target.assign(age=[*target.age[:-1], "old"]).to_csv("invalid.csv", index=False)
    shrink_chunks(monkeypatch)
    expected = read_working_directory()
    with pytest.raises(SystemExit, match="column 'age' must hold numbers, but row 3000 holds 'old'"):
        pft3a("predict", model_file, "invalid.csv", "--out", "out.parquet", *ALL_OUTPUT_OPTIONS)
    assert read_working_directory() == expected


def test_predict_preserves_outputs_after_write_error(pft3a, run_predict, model_file, target, monkeypatch):
    def raise_disk_full(*args):
        raise OSError("no space left")

    run_predict(target, *ALL_OUTPUT_OPTIONS)
    expected = read_working_directory()
    monkeypatch.setattr("pft3a_fast.PFT3A.save", raise_disk_full)
    with pytest.raises(SystemExit, match="no space"):
        pft3a("predict", model_file, "target.csv", "--out", "out.parquet", *ALL_OUTPUT_OPTIONS)
    assert read_working_directory() == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict model t.csv --out ./t.csv", "same file"),
        ("predict model t.csv --out link.csv", "same file"),
        ("predict model t.csv --out model", "same file"),
        ("predict model t.csv --out o.csv --state o.csv", "same file"),
        ("predict model t.csv --out o.csv --state link.csv", "same file"),
        ("fit t.csv --label income --out t.csv", "same file"),
        ("predict model t.csv --out nowhere/o.csv", "cannot write nowhere/o.csv: there is no"),
        ("predict model t.csv --out o.xlsx", "CSV or Parquet"),
        ("predict model t.csv --out o.csv --plot plot.txt", "image format"),
        ("predict model t.csv --out o.csv --feedback o.csv", "same file"),
        ("predict model t.csv --out o.csv --device cuda:99", "not available"),
        ("predict model t.csv --out o.csv --keep id", "no column 'id'"),
        ("predict model t.csv --out o.csv --delimiter ;", "pass --delimiter"),
        ("predict model t.csv --out o.csv --report t.csv", "same file"),
        ("predict model t.csv --out o.csv --report r.json --no-adapt", "cannot be combined"),
        ("predict model t.csv --out o.csv --no-adapt --realign", "cannot be combined"),
        ("predict model t.csv --out o.csv --realign age sex", r"numeric columns of the model \('age', .*got 'sex'"),
        ("predict t.csv model --out o.csv", "not a saved table model"),
        ("fit t.csv --label incom --out new", "Is 'income' meant"),
        ("fit t.csv --label income --out new --ignore id", "no column 'id'"),
    ],
)
def test_command_rejects_invalid_arguments_without_writing(pft3a, model_file, target, command, message):
    target[:50].to_csv("t.csv", index=False)
    os.link("t.csv", "link.csv")
    Path("model").write_bytes(model_file.read_bytes())
    expected = read_working_directory()
    with pytest.raises(SystemExit, match=message):
        pft3a(*command.split())
    assert read_working_directory() == expected


@pytest.mark.parametrize("file_name", ["target.csv", "target.parquet"])
@pytest.mark.parametrize("row_count", [0, 1])
@pytest.mark.slow
def test_predict_accepts_too_few_rows_for_step(run_predict, target, file_name, row_count):
    predictions, output = run_predict(target[:row_count], "--keep", "age", *ALL_OUTPUT_OPTIONS, file_name=file_name)
    assert predictions.shape == (row_count, 4)
    assert "nothing was adapted" in output


def test_keep_preserves_csv_text(run_predict, target):
    codes = ["007", "NA", "1.10"]
    assert run_predict(target[:3].assign(zip=codes), "--keep", "zip").predictions["zip"].tolist() == codes


def test_keep_preserves_parquet_types(run_predict, target):
    identifiers = pd.array([2**60 + 1, None, 3], dtype="Int64")
    table = target[:3].assign(id=identifiers, when=pd.Timestamp("2020-01-01", tz="UTC"))
    run_predict(table, "--keep", "id", "when", file_name="target.parquet")
    actual = reading.read_table("out.parquet")[["id", "when"]]
    assert actual.equals(reading.read_table("target.parquet")[["id", "when"]])
    assert actual.id[0] == 2**60 + 1


@pytest.fixture
def healthy_stream(source):
    return pd.concat([source[:2048], source[:2048], source, source], ignore_index=True)


@pytest.fixture
def faulty_stream(healthy_stream):
    """`age` has a unit error in rows 2048 to 4095."""
    is_faulty = (healthy_stream.index >= 2048) & (healthy_stream.index < 4096)
    return healthy_stream.assign(age=healthy_stream.age.mask(is_faulty, healthy_stream.age * 1e6))


def test_predict_repairs_transient_unit_error(run_predict, healthy_stream, faulty_stream):
    expected = run_predict(healthy_stream, "--no-adapt").predictions.prediction
    assert (run_predict(faulty_stream).predictions.prediction == expected)[2048:4096].mean() > 0.97


def test_predict_names_transiently_broken_column(run_predict, faulty_stream):
    pattern = r"Shift: none.*\n  along the stream: none \d+%.*broken columns.*\n  repaired: 'age'"
    assert re.search(pattern, run_predict(faulty_stream).output)


def test_report_holds_diagnostics_and_run_summary(run_predict, faulty_stream):
    predictions = run_predict(faulty_stream, "--report", "report.json").predictions
    report = read_report()
    assert report["shift"] == "none"
    assert report["rows"] == len(faulty_stream)
    assert report["classes"] == ["<=50K", ">50K"]
    assert report["run"]["repaired_columns"] == ["age"]
    assert report["run"]["verdict_proportions"]["broken columns"] > 0.1
    expected_scores = compute_metrics(faulty_stream.income, predictions)
    assert report["run"]["scores"]["adapted"] == pytest.approx(expected_scores, abs=1e-4)


def test_plot_marks_broken_interval(run_predict, faulty_stream, monkeypatch):
    figures = []

    def record_figure(figure, path, dpi):
        figures.append(figure)
        path.touch()

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", record_figure)
    run_predict(faulty_stream, "--plot", "plot.svg")
    axes = figures[0].axes[0]
    verdict_index = [label.get_text() for label in axes.get_yticklabels()].index("broken columns")
    assert axes.collections[verdict_index].get_paths()[0].get_extents().intervalx.tolist() == [2048, 4096]


def test_feedback_corrects_shift_that_inputs_do_not_show(run_predict, source):
    table = source.assign(income=source.income.mask(source.index % 4 > 0, ">50K"))
    table[:500].assign(income=table.income[:500].mask(table.index[:500] < 20)).to_csv("feedback.csv", index=False)
    baseline = run_predict(table[500:]).predictions
    predictions, output = run_predict(table[500:], "--feedback", "feedback.csv")
    assert "Learned from 480 labelled rows" in output
    assert (predictions.prediction == ">50K").mean() > (baseline.prediction == ">50K").mean() + 0.3


def test_feedback_is_independent_of_label_order(run_predict, unseen_source_rows):
    unseen_source_rows[2048:22048].sort_values("income").to_csv("feedback.csv", index=False)
    table = unseen_source_rows[:2048]
    baseline = run_predict(table).predictions
    predictions, output = run_predict(table, "--feedback", "feedback.csv")
    assert "Learned from a random 8,192 of the 20,000 labelled rows" in output
    assert (predictions.prediction == baseline.prediction).mean() > 0.97


def test_feedback_reports_unfair_sample(run_predict, unseen_source_rows):
    unseen_source_rows[2048:].query("income == '>50K'")[:500].to_csv("feedback.csv", index=False)
    table = unseen_source_rows[:2048]
    predictions, output = run_predict(table, "--feedback", "feedback.csv")
    assert "Scored 500 labelled rows of feedback.csv, but did not learn from them" in output
    assert predictions.prediction.equals(run_predict(table).predictions.prediction)


def test_feedback_reports_file_without_labels(run_predict, source):
    source[:0].to_csv("feedback.csv", index=False)
    assert "feedback.csv has no usable labelled row" in run_predict(source[:9], "--feedback", "feedback.csv").output


def test_feedback_rejects_unknown_label(run_predict, source):
    source.assign(income="rich").to_csv("feedback.csv", index=False)
    with pytest.raises(SystemExit, match="has the label 'rich'"):
        run_predict(source, "--feedback", "feedback.csv")


def test_predict_escapes_formulas_only_in_csv(pft3a):
    classes = ["=1+1", "@SUM(A1)", "-1", "-A1", "+"]
    table = pd.DataFrame({"x": np.repeat(np.arange(5.0), 20), "y": np.repeat(classes, 20), "=note": "\t=2*2"})
    table.to_csv("t.csv", index=False)
    pft3a("fit", "t.csv", "--label", "y", "--categorical", "x", "--out", "model", "--epochs", 20)
    for file_name in ("out.csv", "out.parquet"):
        pft3a("predict", "model", "t.csv", "--out", file_name, "--keep", "=note", "--no-adapt")
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header[:3] == ["'=note", "prediction", "probability_+"]
    assert [row[:2] for row in rows[::20]] == [["'\t=2*2", name] for name in ["'=1+1", "'@SUM(A1)", "-1", "'-A1", "+"]]
    assert pd.read_parquet("out.parquet").prediction.tolist() == table.y.tolist()


def test_predict_scores_only_known_labels(run_predict, target):
    labels = ["?"] * 5 + [None] * 5 + ["rich"] * 10 + [*target.income[20:100]]
    output = run_predict(target[:100].assign(income=labels)).output
    assert "80 labelled rows" in output
    assert "10 rows are not scored: their label, such as 'rich'" in output


def test_predict_names_column_with_unseen_levels(run_predict, target):
    assert "100% of column 'sex' is missing or unfamiliar" in run_predict(target[:100].assign(sex="X")).output


def test_predict_names_out_of_range_column(run_predict, source):
    output = run_predict(source[:300].assign(age=2000), "--no-adapt").output
    assert re.search(r"100% of column 'age' lies far outside.*--ignore age", output)


def test_predict_clips_out_of_range_numbers(run_predict, source):
    predictions = run_predict(source[:300].assign(age=2000), "--no-adapt").predictions
    assert predictions.equals(run_predict(source[:300].assign(age=10**9), "--no-adapt").predictions)
    assert predictions.prediction.nunique() == 2


def test_predict_rejects_non_finite_output(pft3a, model_file, target):
    model = TableModel.load(model_file)
    for weight in model.network.parameters():
        weight.data *= 1e20
    model.save("model")
    target[:9].to_csv("t.csv", index=False)
    with pytest.raises(SystemExit, match="row 1 is not finite"):
        pft3a("predict", "model", "t.csv", "--out", "out.csv")
    assert not Path("out.csv").exists()


@pytest.mark.slow
def test_predict_avoids_slow_imports(model_file, target, tmp_path):
    target.to_csv(tmp_path / "t.csv", index=False)
    script = "import sys; from pft3a_fast.cli import main; main(); print(*sys.modules)"
    command = [sys.executable, "-c", script, "predict", model_file, "t.csv", "--out", "out.csv"]
    modules = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.split()
    assert "pyarrow" in modules
    assert not {"sklearn", "matplotlib", "torch._dynamo"} & set(modules)
