"""`predict` keeps a wrapped classifier's own decision rule."""

import functools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.estimator_cases import sample_numeric_table

from pft3a_fast.estimator import decision_rule
from pft3a_fast.sklearn import PFT3AClassifier

RARE_PRIOR = 0.02
THRESHOLD = 0.15


class UndeclaredThreshold(LogisticRegression):
    def predict(self, X):
        return (self.predict_proba(X)[:, 1] >= THRESHOLD).astype(int)


class OverridingRule(LogisticRegression):
    """A rule that is no function of the probabilities."""

    def predict(self, X):
        return np.where(X["g"] > 2.5, 1, super().predict(X))


def build_logistic():
    return make_pipeline(StandardScaler(), LogisticRegression())


THRESHOLD_MODELS = {
    "fixed": FixedThresholdClassifier(build_logistic(), threshold=THRESHOLD),
    "pipeline": make_pipeline(StandardScaler(), FixedThresholdClassifier(LogisticRegression(), threshold=THRESHOLD)),
    "negative_label": FixedThresholdClassifier(build_logistic(), threshold=1 - THRESHOLD, pos_label=0),
    "decision_function": FixedThresholdClassifier(
        build_logistic(), threshold=np.log(THRESHOLD / (1 - THRESHOLD)), response_method="decision_function"
    ),
    "undeclared": UndeclaredThreshold(max_iter=999),
}
MODELS = THRESHOLD_MODELS | {
    "tuned": TunedThresholdClassifierCV(build_logistic(), cv=2),
    "forest": FixedThresholdClassifier(RandomForestClassifier(10, max_samples=0.2, random_state=0), threshold=0.2),
    "override": OverridingRule(max_iter=999),
}


@functools.cache
def train_model(name):
    return MODELS[name].fit(*sample_numeric_table(8000, RARE_PRIOR))


def wrap_model(name):
    return PFT3AClassifier(model=train_model(name)).fit(*sample_numeric_table(8000, RARE_PRIOR, seed=1))


@pytest.mark.parametrize("name", MODELS)
def test_predict_equals_model_without_shift(name):
    X, _ = sample_numeric_table(4096, RARE_PRIOR, seed=2)
    expected = train_model(name).predict(X)
    assert (expected != train_model(name).predict_proba(X).argmax(1)).any()
    assert_array_equal(wrap_model(name).predict(X), expected)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("adapt", [True, False, "frozen"])
def test_predict_equals_model_without_source(name, adapt):
    X, _ = sample_numeric_table(200, 0.3, seed=2)
    assert_array_equal(
        PFT3AClassifier.from_fitted(train_model(name), adapt=adapt).predict(X), train_model(name).predict(X)
    )


@pytest.mark.parametrize("name", THRESHOLD_MODELS)
def test_predict_applies_threshold_to_corrected_probabilities(name):
    estimator = pickle.loads(pickle.dumps(wrap_model(name)))
    X, y = sample_numeric_table(4096, 0.15, seed=2)
    probabilities = estimator.predict_proba(X)[:, 1]
    predictions = estimator.predict(X)
    assert predictions[y == 1].mean() > train_model(name).predict(X)[y == 1].mean() + 0.1
    is_clear = np.abs(probabilities - THRESHOLD) > 0.005  # an undeclared threshold is estimated
    assert_array_equal(predictions[is_clear], probabilities[is_clear] >= THRESHOLD)


def test_predict_applies_threshold_to_repaired_rows():
    estimator = wrap_model("fixed")
    X, _ = sample_numeric_table(4096, RARE_PRIOR, seed=2)
    broken = X.assign(a=100 * X["a"])
    assert train_model("fixed").predict(broken).mean() > 0.99
    assert (estimator.predict(broken) == train_model("fixed").predict(X)).mean() > 0.99


def test_fit_offsets_recovers_class_costs():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(4), 8000)
    decisions = (probabilities * [1, 5, 0.5, 2]).argmax(1)
    offsets = decision_rule.fit_offsets(probabilities, decisions, np.zeros(4))
    assert np.exp(offsets - offsets[0]) == pytest.approx([1, 5, 0.5, 2], rel=0.02)


def test_fit_offsets_keeps_argmax_rule():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(4), 100)
    assert not decision_rule.fit_offsets(probabilities, probabilities.argmax(1), np.zeros(4)).any()


@pytest.mark.parametrize(("probability", "decision"), [(0.2, 1), (0.8, 0), (0.0, 1), (1.0, 0)])
def test_fit_offsets_is_finite_for_one_row(probability, decision):
    probabilities = np.array([[1 - probability, probability]])
    offsets = decision_rule.fit_offsets(probabilities, np.array([decision]), np.zeros(2))
    assert np.isfinite(offsets).all()
    assert decision_rule.revise_decisions(np.array([decision]), probabilities, probabilities, offsets) == [decision]


def train_class_weighted_model():
    return LogisticRegression(class_weight="balanced", max_iter=999).fit(*sample_numeric_table(4000))


def wrap_with_calibrated_output(model):
    estimator = PFT3AClassifier(model=model, adapter_options={"output": "calibrated"})
    return estimator.fit(*sample_numeric_table(8000, seed=1))


def test_calibrated_output_removes_class_weights():
    model = train_class_weighted_model()
    estimator = wrap_with_calibrated_output(model)
    X, y = sample_numeric_table(200, seed=2)
    probabilities = estimator.predict_proba(X)
    assert probabilities[:, 1].mean() == pytest.approx(y.mean(), abs=0.04)
    assert model.predict_proba(X)[:, 1].mean() > y.mean() + 0.1
    assert_array_equal(estimator.predict(X), probabilities.argmax(1))


def test_calibrated_output_keeps_threshold_on_model_scale():
    model = FixedThresholdClassifier(train_class_weighted_model(), threshold=0.3)
    X, _ = sample_numeric_table(2048, seed=2)
    assert_array_equal(wrap_with_calibrated_output(model).predict(X), model.predict(X))
