"""The estimator's classes, and their order."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from support.estimator_cases import SMALL_BACKBONE, sample_table, train_model, wrap_model

from pft3a_fast.sklearn import PFT3AClassifier

UNSORTED_NAMES = np.array(["low", "high"])
label_dtypes = pytest.mark.parametrize("dtype", ["Int64", "boolean", "string", "category"])


def build_separable_rows(dtype):
    return np.repeat([[0.0], [1.0]], 20, axis=0), pd.Series(np.repeat([0, 1], 20)).astype(dtype)


@label_dtypes
def test_predict_returns_labels_of_extension_dtype(dtype):
    X, y = build_separable_rows(dtype)
    assert PFT3AClassifier(**SMALL_BACKBONE).fit(X, y).predict(X).tolist() == y.tolist()


@label_dtypes
def test_fit_rejects_missing_label(dtype):
    X, y = build_separable_rows(dtype)
    with pytest.raises(ValueError, match="1 are NaN or missing"):
        PFT3AClassifier().fit(X, y.where(y.index > 0))


def test_from_fitted_uses_model_classes():
    assert PFT3AClassifier.from_fitted(train_model()).classes_.tolist() == [0, 1]


def test_fit_maps_sorted_names_to_class_indices():
    X, y = sample_table(4000, seed=1)
    estimator = PFT3AClassifier(model=train_model()).fit(X, np.where(y, "yes", "no"))
    assert_array_equal(estimator.predict(X) == "yes", train_model().predict(X))


def test_fit_rejects_unknown_class():
    with pytest.raises(ValueError, match=r"y must contain the model's classes, \[0, 1\], got \[0, 1, 2\]"):
        PFT3AClassifier(model=train_model()).fit(sample_table(300)[0], np.arange(300) % 3)


def test_feedback_rejects_unknown_class():
    with pytest.raises(ValueError, match=r"y must contain only the classes \[0, 1\], got 2"):
        wrap_model().feedback(sample_table(2)[0], [1, 2])


def test_fit_rejects_unsorted_classes_of_classifier():
    X, y = sample_table(4000, seed=1)
    with pytest.raises(ValueError, match=r"'high' matches its output 1.*from_fitted"):
        PFT3AClassifier(model=train_model()).fit(X, UNSORTED_NAMES[y])


def test_fit_rejects_unsorted_classes_of_module():
    y = np.arange(300) % 3
    module = torch.nn.Linear(3, 3, bias=False)
    module.weight.data = 4 * torch.eye(3)
    with pytest.raises(ValueError, match="'high' matches its output 2"):
        PFT3AClassifier(model=module).fit(np.eye(3, dtype=np.float32)[y], np.array(["low", "middle", "high"])[y])


def test_from_fitted_accepts_unsorted_class_names():
    X, y = sample_table(4000, seed=1)
    estimator = PFT3AClassifier.from_fitted(train_model(), classes=UNSORTED_NAMES, source_rows=X)
    assert estimator.score(X, UNSORTED_NAMES[y]) == train_model().score(X, y)


def test_from_fitted_rejects_reordered_classes():
    with pytest.raises(ValueError, match=r"the model's order, \[0, 1\]"):
        PFT3AClassifier.from_fitted(train_model(), classes=[1, 0])
