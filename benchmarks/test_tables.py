"""`pft3a predict` and the estimator on the Adult table, each group with the unadapted model as its baseline.

pytest benchmarks/test_tables.py
"""

import functools
import itertools
import os
import subprocess
import sys
import time
from importlib import resources

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier

from pft3a_fast.cli import main
from pft3a_fast.sklearn import PFT3AClassifier
from pft3a_fast.tables import TableFile, TableModel, convert_to_frame

MILLION = 1_000_000


@pytest.fixture(scope="module")
def adult():
    return pyarrow.csv.read_csv(str(resources.files("pft3a_fast") / "data/adult.csv.gz"))


@pytest.fixture(scope="module")
def directory(adult, tmp_path_factory):
    """A directory with a model, and targets that are sampled with replacement."""
    directory = tmp_path_factory.mktemp("tables")
    pyarrow.csv.write_csv(adult, directory / "source.csv")
    main(
        ["fit", str(directory / "source.csv"), "--label", "income", "--out", str(directory / "model"), "--epochs", "3"]
    )
    labelled = adult.take(np.random.default_rng(0).integers(len(adult), size=MILLION))
    unlabelled = labelled.drop_columns("income")
    pyarrow.parquet.write_table(labelled, directory / "labelled.parquet")
    pyarrow.parquet.write_table(unlabelled, directory / "million.parquet")
    pyarrow.parquet.write_table(pa.concat_tables([unlabelled] * 10), directory / "ten_million.parquet")
    pyarrow.csv.write_csv(unlabelled, directory / "million.csv")
    pyarrow.csv.write_csv(unlabelled[:100], directory / "hundred.csv")
    return directory


def build_predict_arguments(directory, target, out, device):
    return [
        "predict",
        str(directory / "model"),
        str(directory / target),
        "--out",
        str(directory / out),
        "--device",
        device,
    ]


@torch.inference_mode()
def predict_unadapted(directory, device, target="million.parquet"):
    """The baseline. It writes nothing, and uses the best batch size for the device."""
    model = TableModel.load(directory / "model")
    network = model.network.to(device)
    probabilities = []
    for chunk in TableFile(directory / target).read_chunks():
        rows = torch.from_numpy(model.encoder.transform(convert_to_frame(chunk))).to(device)
        probabilities += [network(batch).softmax(1) for batch in rows.split(1024 if device == "cpu" else len(rows))]
    return torch.cat(probabilities).cpu()


BASELINES = {"unadapted": "million.parquet", "unadapted, from CSV": "million.csv"}
MILLION_ROW_RUNS = {
    "Parquet to Parquet": ("million.parquet", "out.parquet"),
    "Parquet to CSV": ("million.parquet", "out.csv"),
    "CSV to CSV": ("million.csv", "out.csv"),
    "with labels": ("labelled.parquet", "out.csv"),
}


@pytest.mark.parametrize("run", [*BASELINES, *MILLION_ROW_RUNS])
def test_predict_million_rows(benchmark, directory, device_name, run):
    benchmark.group = f"a million rows, {device_name}"
    if run in BASELINES:
        assert len(benchmark.pedantic(predict_unadapted, (directory, device_name, BASELINES[run]), rounds=2)) == MILLION
        return
    target, out = MILLION_ROW_RUNS[run]
    benchmark.pedantic(main, (build_predict_arguments(directory, target, out, device_name),), rounds=2)
    read = pyarrow.csv.read_csv if out.endswith(".csv") else pyarrow.parquet.read_table
    assert len(read(directory / out)) == MILLION


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_predict_memory_is_bounded(directory, device_name, capsys):
    script = "from pft3a_fast.cli import main; main(); print(open('/proc/self/status').read())"
    peaks = {}
    for target in ("hundred.csv", "million.parquet", "ten_million.parquet"):
        command = [
            sys.executable,
            "-c",
            script,
            *build_predict_arguments(directory, target, "out.parquet", device_name),
        ]
        tokens = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout.split()
        peaks[target] = int(tokens[tokens.index("VmHWM:") + 1]) // 1024
    with capsys.disabled():
        print(f"\npeak resident MiB on {device_name}: {peaks}")
    assert peaks["ten_million.parquet"] < 1.1 * peaks["million.parquet"]


@pytest.mark.benchmark(timer=lambda: sum(os.times()[:4]))  # CPU time, that of child processes included
@pytest.mark.parametrize("run", ["import torch and pandas", "predict 100 rows", "fit 45,222 rows"])
def test_process_startup(benchmark, directory, run):
    benchmark.group = "a new process, cpu"
    arguments = {
        "import torch and pandas": ["-c", "import torch, pandas"],
        "predict 100 rows": ["-m", "pft3a_fast", *build_predict_arguments(directory, "hundred.csv", "out.csv", "cpu")],
        "fit 45,222 rows": ["-m", "pft3a_fast", "fit", "source.csv", "--label=income", "--out=new", "--device=cpu"],
    }[run]
    options = {"cwd": directory, "check": True, "capture_output": True}
    benchmark.pedantic(subprocess.run, ([sys.executable, *arguments],), options, rounds=3)


@pytest.mark.parametrize("row_count", [1, 1024, 20_000])
@pytest.mark.parametrize("adapt", [False, True], ids=["unadapted", "adapted"])
def test_estimator_predict_proba(benchmark, adult, device_name, row_count, adapt):
    benchmark.group = f"predict_proba on {row_count:,} rows, {device_name}"
    X = adult.to_pandas()
    y = X.pop("income")
    estimator = PFT3AClassifier(epochs=1, adapt=adapt, device=device_name).fit(X, y)
    # Two tables alternate, because a repeated call returns a cached result.
    tables = itertools.cycle([X[:row_count], X[-row_count:]])
    assert benchmark(lambda: estimator.predict_proba(next(tables))).shape == (row_count, 2)


def build_boosted_trees(package):
    """Return the package's default model, on one thread."""
    if package == "scikit-learn":
        return HistGradientBoostingClassifier()
    module = pytest.importorskip(package)
    if package == "xgboost":
        return module.XGBClassifier(enable_categorical=True, n_jobs=1)
    if package == "lightgbm":
        return module.LGBMClassifier(n_jobs=1, verbose=-1)
    return module.CatBoostClassifier(thread_count=1, verbose=False, allow_writing_files=False)


@functools.cache
def fit_boosted_trees(package, input_type):
    X = pd.read_csv(str(resources.files("pft3a_fast") / "data/adult.csv.gz")).sample(frac=1, random_state=0)
    y = (X.pop("income") == ">50K").to_numpy(int)
    text_columns = list(X.select_dtypes(exclude="number"))
    X = X.astype(dict.fromkeys(text_columns, "category"))
    if input_type == "array":
        X = X.assign(**{name: X[name].cat.codes for name in text_columns}).to_numpy(np.float32)
    options = {"cat_features": text_columns} if (package, input_type) == ("catboost", "frame") else {}
    return build_boosted_trees(package).fit(X[:10_000], y[:10_000], **options), X[10_000:], y[10_000:]


@pytest.mark.parametrize("package", ["scikit-learn", "xgboost", "lightgbm", "catboost"])
@pytest.mark.parametrize("input_type", ["frame", "array"])
def test_boosted_trees_overhead(benchmark, capsys, package, input_type):
    """The two alternate, so that the ratio of their CPU times holds on a busy machine too."""
    benchmark.group = "boosted trees, bare and then wrapped, on 1,024 rows"
    trees, X, y = fit_boosted_trees(package, input_type)
    models = trees, PFT3AClassifier(model=trees).fit(X[:8192], y[:8192])
    batches = itertools.cycle([X[start : start + 1024] for start in range(8192, 32768, 1024)])
    seconds = []

    def predict_with_both():
        batch = next(batches)
        for model in models:
            rows = batch.copy()
            start = time.process_time()
            model.predict_proba(rows)
            seconds.append(time.process_time() - start)

    benchmark.pedantic(predict_with_both, rounds=100, warmup_rounds=2)
    bare, wrapped = 1e3 * np.median(np.reshape(seconds, (-1, 2)), 0)
    assert models[1].adapter_.diagnostics()["steps"] == len(seconds) // 2
    with capsys.disabled():
        print(f"\n{package}, {input_type}: bare {bare:.2f} ms, wrapped {wrapped:.2f} ms, ratio {wrapped / bare:.2f}")


@pytest.mark.filterwarnings("ignore:.*held-out rows")
@pytest.mark.parametrize("package", ["scikit-learn", "xgboost"])
def test_accuracy_gain_by_source_rows(capsys, package):
    _, X, y = fit_boosted_trees(package, "array")
    trees = build_boosted_trees(package).fit(X[:2500], y[:2500])
    target_indices = np.arange(5000, 25_000)
    streams = {
        "no shift": target_indices,
        "label shift": target_indices[(y[target_indices] == 1) | (target_indices % 8 == 0)],
    }
    for source, rows in {"held-out": slice(2500, 5000), "training": slice(2500)}.items():
        estimator = PFT3AClassifier(model=trees).fit(X[rows], y[rows])
        for name, stream in streams.items():
            gain = estimator.reset().score(X[stream], y[stream]) - trees.score(X[stream], y[stream])
            assert gain > -0.01
            with capsys.disabled():
                print(f"\n{package}, {source} rows, {name}: {100 * gain:+.1f} points")
