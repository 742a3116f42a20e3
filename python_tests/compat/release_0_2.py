"""The fixtures in saved_0.2.0/. With release 0.2.0 installed, running this file writes them again."""

import functools
import gzip
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from torch import nn

from pft3a_fast import PFT3A, cli, methods
from pft3a_fast.sklearn import PFT3AClassifier
from pft3a_fast.tables import TableEncoder

DIRECTORY = Path(__file__).with_name("saved_0.2.0")
CLASS_SEPARATION = torch.tensor([1.5, -1.0, 1.0])
SOURCE_PRIOR = 0.2
PEER_METHODS = {name: {} for name in ("TENT", "EATA", "SAR", "CoTTA", "LAME", "ODS")} | {
    name: {"source_prior": [1 - SOURCE_PRIOR, SOURCE_PRIOR]} for name in ("FTAT", "EM", "DivideByPrior")
}


def sample_rows(row_count, prior, seed):
    """Return rows [row_count, 3] and their labels. The columns are standardized at SOURCE_PRIOR."""
    generator = np.random.RandomState(seed)  # NumPy guarantees this stream across releases
    labels = torch.from_numpy(generator.rand(row_count) < prior).long()
    rows = torch.from_numpy(generator.randn(row_count, 3)).float() + (labels[:, None] - SOURCE_PRIOR) * CLASS_SEPARATION
    return rows / compute_column_std(), labels


def compute_column_std():
    return (1 + SOURCE_PRIOR * (1 - SOURCE_PRIOR) * CLASS_SEPARATION**2).sqrt()


def build_model():
    """Return the Bayes classifier of `sample_rows` at SOURCE_PRIOR."""
    hidden, head = nn.Linear(3, 3), nn.Linear(3, 1)
    hidden.load_state_dict({"weight": compute_column_std().diag(), "bias": SOURCE_PRIOR * CLASS_SEPARATION})
    bias = torch.tensor([SOURCE_PRIOR]).logit() - CLASS_SEPARATION.square().sum() / 2
    head.load_state_dict({"weight": CLASS_SEPARATION[None], "bias": bias})
    return nn.Sequential(hidden, head).eval()


def build_peer_model():
    model = build_model()
    return nn.Sequential(model[0], nn.BatchNorm1d(3), model[1]).eval()


def sample_shifted_rows(adapter_name, row_count, seed):
    rows, labels = sample_rows(row_count, 0.7, seed)
    if adapter_name in ("repair", "realign"):
        rows[:, 0] = 10 * rows[:, 0] + 15
    return rows, labels


def sample_table(row_count, prior, seed):
    rows, labels = sample_rows(row_count, prior, seed)
    table = pd.DataFrame(rows.double().numpy(), columns=["a", "b", "c"])
    return table.assign(sign=np.where(table["a"] > 0, "positive", "negative")), labels.numpy()


def fit_wrapped_classifier():
    table, labels = sample_table(1000, SOURCE_PRIOR, seed=0)
    model, table = LogisticRegression(), table.drop(columns="sign")
    model.fit(table, labels)
    model.coef_, model.intercept_ = np.array([[1.75, -1.08, 1.08]]), np.array([-2.66])
    return PFT3AClassifier(model=model).fit(table, labels)


SOURCE_ROWS = sample_rows(1000, SOURCE_PRIOR, seed=0)[0]
ADAPTER_OPTIONS = {
    "default": {"lr": 1e-2},
    "paper": {
        "shift_test": False,
        "max_accuracy_cost": None,
        "optimizer": functools.partial(torch.optim.Adam, lr=1e-2),
    },
    "source_rows": {"source_rows": SOURCE_ROWS},
    "feedback": {"source_rows": SOURCE_ROWS},
    "repair": {"source_rows": SOURCE_ROWS},
    "realign": {"source_rows": SOURCE_ROWS, "realign": True},
}
QUERY_TABLE = sample_table(16, 0.7, seed=2)[0]


def sample_query(adapter_name):
    return sample_shifted_rows(adapter_name, 16, seed=2)[0]


def write_adapters(pickles, predictions):
    for name, options in ADAPTER_OPTIONS.items():
        adapter = PFT3A(build_model(), **options)
        rows, labels = sample_shifted_rows(name, 2056, seed=1)
        for batch in rows.split(1024):
            adapter(batch)
        if name == "feedback":
            adapter.feedback(rows[:100], labels=labels[:100])
        adapter.save(DIRECTORY / f"{name}.safetensors")
        pickles[name], pickles[f"{name} snapshot"] = pickle.dumps(adapter), pickle.dumps(adapter.snapshot())
        with adapter.frozen():
            predictions[name] = adapter(sample_query(name))
    for name, options in PEER_METHODS.items():
        method = getattr(methods, name)(build_peer_model(), **options)
        method(sample_rows(64, 0.7, seed=1)[0])
        pickles[name] = pickle.dumps(method)
        torch.manual_seed(0)
        predictions[name] = method(sample_query(name))


def write_estimators(pickles, predictions):
    (source, labels), target = sample_table(1000, SOURCE_PRIOR, seed=0), sample_table(2056, 0.7, seed=1)[0]
    encoder = TableEncoder().fit(source)
    pickles["encoder"], predictions["encoder"] = pickle.dumps(encoder), torch.tensor(encoder.transform(QUERY_TABLE))
    trained = PFT3AClassifier(epochs=60, backbone_options={"hidden": [8]}).fit(source, labels)
    trained.save(DIRECTORY / "model")
    with tempfile.TemporaryDirectory() as directory:
        target.to_csv(f"{directory}/in.csv", index=False)
        (DIRECTORY / "prediction_state").unlink(missing_ok=True)
        options = ["--out", f"{directory}/out.csv", "--state", str(DIRECTORY / "prediction_state")]
        cli.main(["predict", str(DIRECTORY / "model"), f"{directory}/in.csv", *options])
    wrapped = fit_wrapped_classifier()
    for name, estimator, columns in (("trained", trained, [*target]), ("wrapped", wrapped, ["a", "b", "c"])):
        estimator.predict(target[columns])
        pickles[name] = pickle.dumps(estimator)
        with estimator.adapter_.frozen():
            predictions[name] = torch.tensor(estimator.predict_proba(QUERY_TABLE[columns]))
    wrapped.adapter_.save(DIRECTORY / "wrapped_state")


if __name__ == "__main__":
    DIRECTORY.mkdir(exist_ok=True)
    pickles, predictions = {}, {}
    write_adapters(pickles, predictions)
    write_estimators(pickles, predictions)
    (DIRECTORY / "pickles.gz").write_bytes(gzip.compress(pickle.dumps(pickles), mtime=0))
    save_file({name: value.contiguous() for name, value in predictions.items()}, DIRECTORY / "predictions.safetensors")
