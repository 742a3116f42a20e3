"""Tables and fitted models for the tests of `PFT3AClassifier`."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from pft3a_fast.sklearn import PFT3AClassifier

SMALL_BACKBONE = {"backbone_options": {"hidden": [16]}, "training_options": {"lr": 0.03}, "epochs": 15}


def split_income(table):
    return table.drop(columns="income"), table.income


def build_adult_preprocessor():
    return make_column_transformer(
        (StandardScaler(), ["age", "capital-gain", "hours-per-week"]),
        (OneHotEncoder(handle_unknown="ignore"), ["occupation", "marital-status", "relationship"]),
    )


def sample_table(row_count, prior=0.15, seed=0):
    """Return X and y. X has measurements a to h (a is an integer, h has NaN), a category and an integer code."""
    generator = np.random.default_rng(seed)
    y = (generator.random(row_count) < prior).astype(int)
    X = pd.DataFrame(generator.normal(size=(row_count, 8)) + np.outer(y, [1.5, *[0.4] * 7]), columns=list("abcdefgh"))
    X["a"] = (50 + 10 * X["a"]).round().astype(int)
    X["h"] = X["h"].mask(generator.random(row_count) < 0.1)
    X["colour"] = pd.Categorical(np.where(generator.random(row_count) < 0.3 + 0.3 * y, "red", "blue"), ["blue", "red"])
    X["zip"] = 100 + (generator.integers(0, 20, row_count) * (1 + y)) % 20
    return X, y


def sample_numeric_table(row_count, prior=0.15, seed=0):
    """Return `sample_table` with only the columns a to g."""
    X, y = sample_table(row_count, prior, seed)
    return X[list("abcdefg")], y


def build_histogram_boosting():
    return HistGradientBoostingClassifier(max_iter=50, max_depth=3, categorical_features=["colour", "zip"])


def build_forest():
    one_hot = OneHotEncoder(handle_unknown="ignore")
    transformer = make_column_transformer((one_hot, ["colour", "zip"]), remainder="passthrough")
    return make_pipeline(transformer, RandomForestClassifier(20, min_samples_leaf=5, random_state=0))


def build_xgboost():
    xgboost = pytest.importorskip("xgboost")
    return xgboost.XGBClassifier(n_estimators=20, max_depth=3, enable_categorical=True, n_jobs=1)


def build_lightgbm():
    lightgbm = pytest.importorskip("lightgbm")
    return lightgbm.LGBMClassifier(n_estimators=50, num_leaves=8, n_jobs=1, verbose=-1)


CATBOOST_OPTIONS = {"verbose": False, "allow_writing_files": False, "thread_count": 1}


def import_catboost():
    return pytest.importorskip("catboost", reason="catboost is not installed; it has no build for Python 3.15")


def build_catboost():
    return import_catboost().CatBoostClassifier(40, 0.3, 3, cat_features=["colour", "zip"], **CATBOOST_OPTIONS)


@functools.cache
def train_model(build_model=build_histogram_boosting):
    return build_model().fit(*sample_table(4000))


def wrap_model(build_model=build_histogram_boosting, **parameters):
    return PFT3AClassifier(model=train_model(build_model), **parameters).fit(*sample_table(4000, seed=1))


def fit_estimator(kind):
    """Return an estimator for `sample_numeric_table` with a "backbone", a torch "module" or a "classifier"."""
    parameters = SMALL_BACKBONE | {"epochs": 5}
    if kind != "backbone":
        classifier = LogisticRegression(max_iter=999).fit(*sample_numeric_table(1000))
        module = torch.nn.Linear(7, 1)
        module.load_state_dict({"weight": torch.tensor(classifier.coef_), "bias": torch.tensor(classifier.intercept_)})
        parameters = {"model": module if kind == "module" else classifier}
    return PFT3AClassifier(**parameters, device="cpu").fit(*sample_numeric_table(4000, seed=1))


def assert_states_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
