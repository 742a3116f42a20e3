"""The fixtures in saved_wrapped_0.2.0/. With release 0.2.0 installed, `write_fixtures` writes them again."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from compat import release_0_2
from scipy.special import expit

from pft3a_fast.sklearn import PFT3AClassifier

DIRECTORY = Path(__file__).with_name("saved_wrapped_0.2.0")
NAMES = ("overconfident", "repaired", "no_source", "module")
MEASUREMENTS = ["a", "b", "c"]


class OverconfidentModel:
    """Its logits are twice the calibrated ones, so release 0.2.0 fits a temperature."""

    classes_ = np.array([0, 1])

    def predict_proba(self, X):
        probabilities = expit(2 * (X[MEASUREMENTS].to_numpy() @ [1.75, -1.08, 1.08] - 2.66))
        return np.stack([1 - probabilities, probabilities], 1)


def sample_table(name, row_count, prior, seed):
    table, labels = release_0_2.sample_table(row_count, prior, seed)
    if name in ("module", "no_source"):
        return table[MEASUREMENTS], labels
    table = pd.concat([pd.Series(1.0, table.index, name="constant"), table], axis=1)  # later releases do not monitor it
    return table.assign(b=10 * table["b"] + 15) if name == "repaired" and seed else table, labels


def sample_query(name):
    return sample_table(name, 16, 0.7, seed=2)[0]


def fit_estimator(name):
    if name == "no_source":
        return PFT3AClassifier.from_fitted(OverconfidentModel(), source_prior=[0.8, 0.2])
    model = release_0_2.build_model() if name == "module" else OverconfidentModel()
    return PFT3AClassifier(model=model, device="cpu").fit(*sample_table(name, 500, release_0_2.SOURCE_PRIOR, seed=0))


def write_fixtures():
    DIRECTORY.mkdir(exist_ok=True)
    recorded = {}
    for name in NAMES:
        estimator = fit_estimator(name)
        estimator.predict(sample_table(name, 2056, 0.7, seed=1)[0])
        estimator.adapter_.save(DIRECTORY / f"{name}.safetensors")
        with estimator.adapter_.frozen():
            recorded[name] = pickle.dumps(estimator), estimator.predict_proba(sample_query(name)).tolist()
    (DIRECTORY / "pickles.gz").write_bytes(gzip.compress(pickle.dumps(recorded), mtime=0))
