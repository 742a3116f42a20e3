"""A table model, a prediction state and estimators that release 0.1.0 saved, with its predictions for four rows."""

import gzip
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pft3a_fast.cli import main
from pft3a_fast.sklearn import PFT3AClassifier

DIRECTORY = Path(__file__).parent / "tables"
RECORDED = pd.read_csv(DIRECTORY / "answers.csv")  # the input columns, and a column of probabilities per fixture
fitted_estimators = pytest.mark.parametrize("name", ["trained", "wrapped", "from_fitted"])


def load_pickle(name):
    return pickle.loads(gzip.decompress((DIRECTORY / "estimators.pickle.gz").read_bytes()))[name]


def load_repickled(name):
    return pickle.loads(pickle.dumps(load_pickle(name)))


@fitted_estimators
@pytest.mark.parametrize("load_estimator", [load_pickle, load_repickled])
def test_estimator_continues_stream_as_recorded(name, load_estimator):
    estimator = load_estimator(name)
    assert_allclose(estimator.predict_proba(RECORDED)[:, 1], RECORDED[name], atol=1e-5)
    diagnostics = estimator.adapter_.diagnostics()
    assert (diagnostics["rows"], diagnostics["gathered_rows"]) == (1038, 14)


@fitted_estimators
def test_estimator_resets(name):
    assert load_pickle(name).reset().adapter_.diagnostics()["rows"] == 0


def test_unfitted_estimator_keeps_parameters():
    assert load_pickle("unfitted").get_params() == PFT3AClassifier(epochs=3).get_params()


def test_prediction_state_continues_from_command_to_estimator(tmp_path):
    state_path = shutil.copyfile(DIRECTORY / "state", tmp_path / "state")
    options = ["--out", str(tmp_path / "out.csv"), "--state", str(state_path)]
    main(["predict", str(DIRECTORY / "model"), str(DIRECTORY / "answers.csv"), *options])
    assert_allclose(pd.read_csv(tmp_path / "out.csv").iloc[:, 2], RECORDED["state"], atol=1e-5)
    estimator = PFT3AClassifier.load(DIRECTORY / "model")
    estimator.adapter_.load(state_path)
    assert_allclose(estimator.predict_proba(RECORDED)[:, 1], RECORDED["state"], atol=1e-5)


def test_loaded_model_recommends_refit_once():
    estimator = PFT3AClassifier.load(DIRECTORY / "model")
    with pytest.warns(UserWarning, match="Fit it again") as caught:
        estimator.predict(RECORDED)
        estimator.predict(RECORDED[:2])
    assert [warning.filename for warning in caught] == [__file__]
