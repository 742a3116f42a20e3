"""States and pickles of wrapped models from release 0.2.0 open, and predict as they did."""

import gzip
import pickle

import numpy as np
import pytest
from compat import wrapped_0_2 as release
from numpy.testing import assert_allclose

from pft3a_fast.sklearn import PFT3AClassifier

pytestmark = pytest.mark.filterwarnings("ignore:.*Call fit again")
RECORDED = pickle.loads(gzip.decompress((release.DIRECTORY / "pickles.gz").read_bytes()))


def load_state_file(name):
    estimator = release.fit_estimator(name)
    estimator.adapter_.load(release.DIRECTORY / f"{name}.safetensors")
    return estimator


def load_pickle(name):
    return pickle.loads(RECORDED[name][0])


def load_repickled(name):
    return pickle.loads(pickle.dumps(load_pickle(name)))


@pytest.mark.parametrize("name", release.NAMES)
@pytest.mark.parametrize("load_estimator", [load_state_file, load_pickle, load_repickled])
def test_estimator_predicts_as_recorded(name, load_estimator):
    estimator = load_estimator(name)
    query = release.sample_query(name)
    expected = RECORDED[name][1]
    assert np.abs(estimator.set_params(adapt=False).predict_proba(query) - expected).max() > 0.05
    assert_allclose(estimator.set_params(adapt="frozen").predict_proba(query), expected, atol=1e-5)


@pytest.mark.parametrize("load_estimator", [load_state_file, load_pickle])
def test_overconfident_estimator_continues_like_new_one(load_estimator):
    X, _ = release.sample_table("overconfident", 4096, 0.7, seed=3)
    estimators = load_estimator("overconfident"), release.fit_estimator("overconfident")
    for estimator in estimators:
        estimator.predict(X)
    actual, expected = (estimator.adapter_.diagnostics() for estimator in estimators)
    assert actual["shift"] == "label shift"
    assert actual["strength"] == pytest.approx(expected["strength"], rel=0.15)


def test_state_rejects_different_model():
    class InvertedModel(release.OverconfidentModel):
        def predict_proba(self, X):
            return super().predict_proba(X)[:, ::-1]

    estimator = PFT3AClassifier(model=InvertedModel()).fit(*release.sample_table("overconfident", 500, 0.2, seed=0))
    with pytest.raises(ValueError, match="different model"):
        estimator.adapter_.load(release.DIRECTORY / "overconfident.safetensors")


def test_pickle_recommends_refit():
    with pytest.warns(UserWarning, match="Call fit again"):
        load_pickle("overconfident")
