"""The estimator reads a wrapped classifier's scores as what they are."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.estimator_cases import (
    CATBOOST_OPTIONS,
    build_forest,
    import_catboost,
    sample_numeric_table,
    sample_table,
    wrap_model,
)

from pft3a_fast.sklearn import PFT3AClassifier

SOURCE = sample_numeric_table(250, seed=1)
QUERY = sample_numeric_table(200, seed=2)[0]
LOGISTIC = LogisticRegression(max_iter=999).fit(*sample_numeric_table(2000))
CLASS_NAMES = np.array(["stay", "churn"])  # in the order of the model's outputs, which is not sorted
LOGITS_OPTION = {"adapter_options": {"scores": "logits"}}


class ConvertedOutputModel:
    """Returns `convert(probabilities)`, and has no `classes_`."""

    def __init__(self, convert):
        self.convert = convert

    def predict_proba(self, X):
        return self.convert(LOGISTIC.predict_proba(X))


def compute_margins(probabilities):
    return np.log(probabilities[:, 1] / probabilities[:, 0])


def sample_three_classes(row_count, seed):
    X, y = sample_numeric_table(row_count, 0.4, seed)
    return X, y + y * (X["b"] > 0.4).to_numpy()


@pytest.mark.parametrize(
    "convert",
    [np.log, lambda p: 100 * p, lambda p: 0.5 * p, lambda p: p[:, 1], lambda p: p[:, 1:], lambda p: p.tolist()],
    ids=["log", "percent", "unnormalized", "vector", "column", "list"],
)
def test_predict_proba_reads_unambiguous_scores(convert):
    estimator = PFT3AClassifier(model=ConvertedOutputModel(convert)).fit(*SOURCE)
    assert_allclose(estimator.predict_proba(QUERY), LOGISTIC.predict_proba(QUERY), atol=1e-9)


margin_formats = pytest.mark.parametrize(
    "convert",
    [
        compute_margins,
        lambda p: np.stack([1 - compute_margins(p), compute_margins(p)], 1),
        lambda p: np.log(p) + 1,
        lambda p: np.log(p) + 50,
    ],
    ids=["vector", "complement", "logits", "positive_logits"],
)


@margin_formats
def test_fit_rejects_undeclared_margins(convert):
    with pytest.raises(ValueError, match=r'must return probabilities.*adapter_options=\{"scores": "logits"\}'):
        PFT3AClassifier(model=ConvertedOutputModel(convert)).fit(*SOURCE)


@pytest.mark.parametrize("adapt", [True, False])
def test_predict_rejects_undeclared_margins_without_source(adapt):
    estimator = PFT3AClassifier.from_fitted(ConvertedOutputModel(compute_margins), classes=[0, 1], adapt=adapt)
    with pytest.raises(ValueError, match="must return probabilities"):
        estimator.predict(QUERY)


@margin_formats
def test_scores_option_converts_margins(convert):
    estimator = PFT3AClassifier(model=ConvertedOutputModel(convert), **LOGITS_OPTION).fit(*SOURCE)
    assert_allclose(estimator.predict_proba(QUERY), LOGISTIC.predict_proba(QUERY), atol=1e-9)


def test_reset_rejects_changed_scores_option():
    with pytest.raises(ValueError, match="scores must stay None until the next fit, got 'logits'"):
        wrap_model().set_params(**LOGITS_OPTION).reset()


def test_predict_log_proba_is_log_of_probabilities():
    estimator = wrap_model(build_forest)
    X, _ = sample_table(2000, 0.7, seed=2)
    log_probabilities = estimator.predict_log_proba(X)
    assert np.isneginf(log_probabilities).any()
    assert_allclose(np.exp(log_probabilities), estimator.predict_proba(X))


@pytest.mark.parametrize(
    "convert",
    [
        lambda p: pd.DataFrame(p, columns=CLASS_NAMES),
        lambda p: pd.DataFrame(p, columns=CLASS_NAMES).add_prefix("probability_"),
        lambda p: pd.DataFrame(p, columns=["P(stay)", "P(churn)"]),
        lambda p: pl.DataFrame(p, list(CLASS_NAMES)),
        lambda p: pd.DataFrame(p, columns=CLASS_NAMES).to_dict("records"),
        lambda p: pd.DataFrame({"churn": p[:, 1]}),
        lambda p: pd.DataFrame({"stay": p[:, 0]}),
    ],
    ids=["pandas", "prefix", "parentheses", "polars", "dicts", "first_class_only", "second_class_only"],
)
def test_predict_proba_matches_output_columns_by_class_name(convert):
    estimator = PFT3AClassifier(model=ConvertedOutputModel(convert)).fit(SOURCE[0], CLASS_NAMES[SOURCE[1]])
    assert estimator.classes_.tolist() == ["churn", "stay"]
    assert_allclose(estimator.predict_proba(QUERY), LOGISTIC.predict_proba(QUERY)[:, ::-1], atol=1e-9)


@pytest.mark.parametrize("columns", [[1, 0], ["1", "0"], [1.0, 0.0], ["class_1", "class_0"]])
def test_predict_proba_matches_output_columns_by_integer_class(columns):
    model = ConvertedOutputModel(lambda p: pd.DataFrame(p[:, ::-1], columns=columns))
    assert_array_equal(PFT3AClassifier(model=model).fit(*SOURCE).predict(QUERY), LOGISTIC.predict(QUERY))


@pytest.mark.parametrize("columns", [None, ["negative", "positive"], ["output_1", "output_2"]])
def test_predict_proba_matches_other_output_columns_by_position(columns):
    model = ConvertedOutputModel(lambda p: pd.DataFrame(p, columns=columns))
    assert_array_equal(PFT3AClassifier(model=model).fit(*SOURCE).predict(QUERY), LOGISTIC.predict(QUERY))


def test_fit_rejects_partly_named_output_columns():
    model = ConvertedOutputModel(lambda p: pd.DataFrame(p, columns=["other", "churn"]))
    with pytest.raises(ValueError, match=r"name its columns after the classes \['churn', 'stay'\]"):
        PFT3AClassifier(model=model).fit(SOURCE[0], CLASS_NAMES[SOURCE[1]])


def test_from_fitted_rejects_class_order_that_predict_contradicts():
    model = ConvertedOutputModel(np.asarray)
    model.predict = lambda X: CLASS_NAMES[LOGISTIC.predict(X)]
    with pytest.raises(ValueError, match="'churn' matches its output 1"):
        PFT3AClassifier.from_fitted(model, classes=["churn", "stay"], source_rows=SOURCE[0])


def compute_logistic_derivatives(labels, margins):
    probabilities = expit(margins) if margins.ndim == 1 else softmax(margins, 1)
    indicators = labels if margins.ndim == 1 else np.eye(margins.shape[1])[labels.astype(int)]
    return probabilities - indicators, probabilities * (1 - probabilities)


def convert_margins(margins):
    return softmax(np.stack([0 * margins, margins], 1) if margins.ndim == 1 else margins, 1)


def test_xgboost_logitraw_in_pipeline_is_converted():
    xgboost = pytest.importorskip("xgboost")
    booster = xgboost.XGBClassifier(objective="binary:logitraw", n_estimators=10, max_depth=2, n_jobs=1)
    model = make_pipeline(StandardScaler(), booster).fit(*sample_numeric_table(1000))
    estimator = PFT3AClassifier(model=model).fit(*SOURCE)
    assert_allclose(estimator.predict_proba(QUERY), convert_margins(model.predict_proba(QUERY)[:, 1]), atol=1e-6)
    assert_array_equal(estimator.predict(QUERY), model.predict(QUERY))


@pytest.mark.filterwarnings("ignore:Cannot compute class probabilities")
@pytest.mark.parametrize("sample_rows", [lambda n, seed: sample_numeric_table(n, seed=seed), sample_three_classes])
def test_lightgbm_custom_objective_is_converted(sample_rows):
    lightgbm = pytest.importorskip("lightgbm")
    model = lightgbm.LGBMClassifier(objective=compute_logistic_derivatives, n_estimators=10, n_jobs=1, verbose=-1)
    estimator = PFT3AClassifier(model=model.fit(*sample_rows(1000, 0))).fit(*sample_rows(250, 1))
    expected = convert_margins(model.predict(QUERY, raw_score=True))
    assert_allclose(estimator.predict_proba(QUERY), expected, atol=1e-6)
    assert_array_equal(estimator.predict(QUERY), expected.argmax(1))


def train_xgboost(X, y, objective):
    xgboost = pytest.importorskip("xgboost")
    options = {"objective": objective, "max_depth": 2, "nthread": 1} | ({"num_class": 3} if y.max() > 1 else {})
    booster = xgboost.train(options, xgboost.DMatrix(X, y, enable_categorical=True), 15)
    loaded = xgboost.Booster(model_file=booster.save_raw())
    return loaded, lambda X: booster.predict(xgboost.DMatrix(X, enable_categorical=True), output_margin=True)


def train_lightgbm(X, y, objective):
    lightgbm = pytest.importorskip("lightgbm")
    options = {"objective": objective, "num_leaves": 4, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(options | ({"num_class": 3} if y.max() > 1 else {}), lightgbm.Dataset(X, y), 30)
    return lightgbm.Booster(model_str=booster.model_to_string()), lambda X: booster.predict(X, raw_score=True)


def train_catboost(X, y, objective):
    options = {"loss_function": objective, "iterations": 20, "depth": 2, "learning_rate": 0.3, **CATBOOST_OPTIONS}
    booster = import_catboost().CatBoost(options).fit(X, y, cat_features=list(X.select_dtypes("category")))
    return booster, booster.predict


def compute_native_derivatives(margins, dataset):
    return compute_logistic_derivatives(dataset.get_label(), margins)


@pytest.mark.parametrize(
    ("train_booster", "objective", "class_count"),
    [
        (train_xgboost, "binary:logistic", 2),
        (train_xgboost, "binary:logitraw", 2),
        (train_xgboost, "multi:softprob", 3),
        (train_xgboost, "multi:softmax", 3),
        (train_lightgbm, "binary", 2),
        (train_lightgbm, "softmax", 3),
        (train_lightgbm, compute_native_derivatives, 2),
        pytest.param(train_catboost, "Logloss", 2, marks=pytest.mark.slow),
        pytest.param(train_catboost, "MultiClass", 3, marks=pytest.mark.slow),
    ],
)
def test_from_fitted_reads_native_booster(train_booster, objective, class_count):
    X, y = sample_three_classes(500, 0)
    booster, predict_margins = train_booster(X, np.minimum(y, class_count - 1), objective)
    estimator = PFT3AClassifier.from_fitted(booster)
    assert estimator.classes_.tolist() == list(range(class_count))
    assert_allclose(estimator.predict_proba(QUERY.iloc[:, ::-1]), convert_margins(predict_margins(QUERY)), atol=1e-6)


@pytest.mark.parametrize(
    ("train_booster", "objective"), [(train_xgboost, "binary:logistic"), (train_lightgbm, "binary")]
)
def test_native_booster_with_categories_is_corrected(train_booster, objective):
    booster, predict_margins = train_booster(*sample_table(3000), objective)
    estimator = PFT3AClassifier(model=booster).fit(*sample_table(3000, seed=1))
    X, y = sample_table(4096, 0.7, seed=2)
    assert estimator.model_ is booster
    assert estimator.score(X, y) > np.mean((predict_margins(X) > 0) == y) + 0.1


@pytest.mark.parametrize(("train_booster", "objective"), [(train_xgboost, "reg:squarederror"), (train_lightgbm, "l2")])
def test_fit_rejects_regression_booster(train_booster, objective):
    booster, _ = train_booster(*SOURCE, objective)
    with pytest.raises(ValueError, match="must have a classification objective"):
        PFT3AClassifier(model=booster).fit(*SOURCE)


def test_scores_option_accepts_xgboost_custom_objective():
    xgboost = pytest.importorskip("xgboost")
    booster = xgboost.train(
        {"nthread": 1}, xgboost.DMatrix(*sample_numeric_table(500)), 5, obj=compute_native_derivatives
    )
    estimator = PFT3AClassifier(model=booster, **LOGITS_OPTION).fit(*SOURCE)
    assert_allclose(estimator.predict_proba(QUERY), convert_margins(booster.predict(xgboost.DMatrix(QUERY))), atol=1e-6)
