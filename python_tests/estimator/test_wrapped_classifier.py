"""The estimator with a wrapped model that only has `predict_proba`."""

import copy

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from support.estimator_cases import (
    assert_states_equal,
    build_catboost,
    build_forest,
    build_histogram_boosting,
    build_lightgbm,
    build_xgboost,
    sample_numeric_table,
    sample_table,
    train_model,
    wrap_model,
)

from pft3a_fast.estimator.code_detection import find_codes
from pft3a_fast.estimator.layout_fitting import ColumnOptions, fit_stream_layout
from pft3a_fast.sklearn import PFT3AClassifier
from pft3a_fast.tables import Notation

model_builders = pytest.mark.parametrize(
    "build_model",
    [
        build_histogram_boosting,
        build_forest,
        *(pytest.param(build, marks=pytest.mark.slow) for build in (build_xgboost, build_lightgbm, build_catboost)),
    ],
)


@model_builders
def test_predict_proba_matches_model_without_shift(build_model):
    estimator = wrap_model(build_model)
    X, _ = sample_table(3000, seed=2)
    expected = train_model(build_model).predict_proba(X)
    assert_allclose(estimator.predict_proba(X.iloc[:, ::-1].assign(extra=1)), expected, atol=1e-6)
    assert estimator.adapter_.diagnostics()["shift"] == "none"


@model_builders
def test_adapter_corrects_label_shift(build_model):
    estimator = wrap_model(build_model)
    X, y = sample_table(5120, 0.7, seed=2)
    assert estimator.score(X, y) > train_model(build_model).score(X, y) + 0.1
    diagnostics = estimator.adapter_.diagnostics()
    assert diagnostics["shift"] == "label shift"
    assert diagnostics["target_prior"][1] == pytest.approx(0.7, abs=0.1)


@model_builders
def test_adapter_repairs_copy_of_broken_column(build_model):
    estimator = wrap_model(build_model)
    model = train_model(build_model)
    X, y = sample_table(2048, seed=2)
    broken = X.assign(a=12 * X["a"])
    argument = broken.copy()
    assert estimator.score(argument, y) > model.score(X, y) - 0.01 > model.score(broken, y) + 0.1
    assert argument.equals(broken)
    assert estimator.adapter_.diagnostics()["repaired_columns"] == ["a"]


@model_builders
def test_adapter_never_repairs_code(build_model):
    reads_code_as_number = build_model in (build_xgboost, build_lightgbm)
    estimator = wrap_model(build_model, categorical=["zip"] if reads_code_as_number else [])
    X, _ = sample_table(2048, seed=2)
    estimator.predict(X.assign(zip=X["zip"] + 500))
    diagnostics = estimator.adapter_.diagnostics()
    assert diagnostics["repaired_columns"] == []
    assert diagnostics["moved_columns"][0] == "zip"


@pytest.mark.slow
@pytest.mark.parametrize("build_model", [build_xgboost, build_lightgbm])
def test_find_codes_distinguishes_codes_from_integers(build_model):
    X, y = sample_table(2000)
    X = X[["a", "b", "zip"]].to_numpy()
    if build_model is build_xgboost:
        model = build_model().set_params(feature_types=["q", "q", "c"]).fit(X, y)
    else:
        model = build_model().fit(X, y, categorical_feature=[2])
    layout = fit_stream_layout(X, ColumnOptions([], [], [], Notation(), []))
    assert find_codes(layout, layout.read_features(X), X, model.predict_proba).tolist() == [False, False, True]


@pytest.mark.parametrize(
    "convert",
    [np.asarray, lambda X: X.to_numpy().tolist(), lambda X: pl.DataFrame(X.to_dict("list"))],
    ids=["array", "list", "polars"],
)
def test_adapter_repairs_other_table_types(convert):
    source, labels = sample_numeric_table(2000)
    X, _ = sample_numeric_table(1024, seed=2)
    model = LogisticRegression(max_iter=999).fit(convert(source), labels)
    estimator = PFT3AClassifier(model=model).fit(convert(source), labels)
    broken = convert(X.assign(a=12 * X["a"]))
    expected = model.predict(convert(X))
    assert (model.predict(broken) == expected).mean() < 0.2
    assert (estimator.predict(broken) == expected).mean() > 0.95


@pytest.mark.parametrize("input_type", ["text", "sparse"])
def test_estimator_passes_input_to_model(input_type):
    X, y = sample_table(600)
    if input_type == "text":
        model = make_pipeline(CountVectorizer(), LogisticRegression())
        rows = [f"{colour} z{code}" for colour, code in zip(X.colour, X.zip, strict=True)]
    else:
        model = LogisticRegression()
        rows = scipy.sparse.coo_matrix(X.iloc[:, 1:7])
    estimator = PFT3AClassifier(model=model.fit(rows, y)).fit(rows, y)
    assert_allclose(estimator.predict_proba(rows), model.predict_proba(rows), atol=1e-6)
    estimator.predict(rows)
    assert estimator.adapter_.diagnostics()["rows"] == 600


def sample_rows_with_zero_probability():
    X, y = sample_table(4096, 0.6, seed=2)
    X.loc[:9, list("abcdefg")] = [20, *[-2] * 6]
    assert (train_model(build_forest).predict_proba(X) == 0).any()
    return X, y


def test_correction_keeps_zero_probabilities():
    X, _ = sample_rows_with_zero_probability()
    assert_array_equal(wrap_model(build_forest).predict_proba(X) == 0, train_model(build_forest).predict_proba(X) == 0)


def test_feedback_on_zero_probability_stays_finite():
    estimator = wrap_model(build_forest)
    X, y = sample_rows_with_zero_probability()
    estimator.predict_proba(X)
    estimator.feedback(X[:200], 1 - y[:200])
    assert np.isfinite(estimator.predict_proba(X)).all()


def test_adapter_buffers_small_calls():
    estimator = wrap_model()
    X, _ = sample_table(900, 0.7, seed=2)
    for start in range(0, 900, 100):
        estimator.predict(X[start : start + 100])
    diagnostics = estimator.adapter_.diagnostics()
    assert (diagnostics["steps"], diagnostics["gathered_rows"]) == (3, 132)


def test_large_call_discards_buffered_rows():
    estimator = wrap_model()
    X, _ = sample_table(400, seed=2)
    estimator.predict(X[:100])
    estimator.predict(X[100:])
    assert estimator.adapter_.diagnostics()["gathered_rows"] == 0


def test_frozen_call_corrects_without_updating_state():
    estimator = wrap_model()
    X, y = sample_table(3000, 0.7, seed=2)
    estimator.predict(X[:1100])
    expected = estimator.adapter_.state_dict()
    with estimator.adapter_.frozen():
        assert estimator.score(X, y) > train_model().score(X, y)
    assert_states_equal(estimator.adapter_.state_dict(), expected)


def test_failed_call_rolls_back_state(monkeypatch):
    estimator = wrap_model()
    X, _ = sample_table(3000, 0.7, seed=2)
    estimator.predict(X[:1100])
    expected = estimator.adapter_.state_dict()
    monkeypatch.setattr(estimator.model, "predict_proba", lambda X: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        estimator.predict(X.assign(a=12 * X["a"]))
    assert_states_equal(estimator.adapter_.state_dict(), expected)


def fit_unstandardized_model():
    X, y = sample_table(2048, 0.7)
    X = X[list("bcd")] ** 2
    return LogisticRegression().fit(X, y), X, y


def test_from_fitted_without_source_recommends_fit():
    model, X, _ = fit_unstandardized_model()
    with pytest.warns(UserWarning, match=r"corrects nothing.*\.fit\(X, y\)") as caught:
        PFT3AClassifier.from_fitted(model).predict(X)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("has_labels", [True, False])
def test_source_rows_enable_shift_test(has_labels):
    model, X, y = fit_unstandardized_model()
    if has_labels:
        estimator = PFT3AClassifier(model=model).fit(X, y)
    else:
        estimator = PFT3AClassifier.from_fitted(model, source_rows=X)
    assert estimator.score(X, y) == model.score(X, y)
    assert estimator.adapter_.diagnostics()["shift"] == "none"


def test_correction_is_invariant_to_overconfidence():
    X, y = sample_numeric_table(4000)
    calibrated = LogisticRegression(max_iter=999).fit(X, y)
    overconfident = copy.deepcopy(calibrated)
    overconfident.coef_ *= 2
    overconfident.intercept_ *= 2
    shifted, _ = sample_numeric_table(4096, 0.7, seed=2)
    expected = PFT3AClassifier(model=calibrated).fit(X, y).predict(shifted)
    assert (PFT3AClassifier(model=overconfident).fit(X, y).predict(shifted) == expected).mean() > 0.99
    assert (calibrated.predict(shifted) == expected).mean() < 0.85


@pytest.fixture(scope="module")
def overfitted_forest():
    return RandomForestClassifier(20, random_state=0).fit(*sample_numeric_table(1500))


def test_fit_warns_of_training_rows(overfitted_forest):
    with pytest.warns(UserWarning, match="held-out rows") as caught:
        estimator = PFT3AClassifier(model=overfitted_forest).fit(*sample_numeric_table(1500))
    assert caught[0].filename == __file__
    X, y = sample_numeric_table(4096, seed=2)
    assert estimator.score(X, y) > overfitted_forest.score(X, y) - 0.005


def test_fit_does_not_warn_of_held_out_rows(overfitted_forest, recwarn):
    PFT3AClassifier(model=overfitted_forest).fit(*sample_numeric_table(4096, seed=2))
    assert not recwarn.list


def test_fit_rejects_model_without_scores():
    with pytest.raises(TypeError, match="predict_proba, got str"):
        PFT3AClassifier(model="model.json").fit(*sample_table(300))


def test_fit_rejects_class_weight():
    with pytest.raises(ValueError, match="class_weight applies to training"):
        wrap_model(class_weight="balanced")


def test_fit_rejects_sample_weight():
    with pytest.raises(ValueError, match="sample_weight applies to training"):
        PFT3AClassifier(model=train_model()).fit(*sample_table(300), sample_weight=np.ones(300))
