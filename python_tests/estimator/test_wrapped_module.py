"""The estimator with a wrapped torch model."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from support.estimator_cases import split_income

from pft3a_fast.sklearn import PFT3AClassifier


@pytest.fixture
def wrapped(module_and_preprocessor, adult):
    module, preprocessor = module_and_preprocessor
    return PFT3AClassifier(model=module, preprocessor=preprocessor).fit(*split_income(adult[0]))


def compute_module_probabilities(module, preprocessor, X):
    with torch.no_grad():
        return module(torch.tensor(preprocessor.transform(X).toarray()).float()).sigmoid().numpy()


def test_adapt_false_returns_module_probabilities(wrapped, module_and_preprocessor, adult):
    expected = compute_module_probabilities(*module_and_preprocessor, adult[1])
    assert_allclose(wrapped.set_params(adapt=False).predict_proba(adult[1])[:, 1:], expected, atol=1e-6)


def test_adaptation_changes_probabilities_under_shift(wrapped, module_and_preprocessor, adult):
    unadapted = compute_module_probabilities(*module_and_preprocessor, adult[1])
    assert np.abs(wrapped.predict_proba(adult[1])[:, 1:] - unadapted).max() > 0.01


def test_adaptation_leaves_module_unchanged(wrapped, adult):
    expected = [parameter.clone() for parameter in wrapped.model.parameters()]
    wrapped.predict(adult[1])
    assert all(map(torch.equal, wrapped.model.parameters(), expected))


def test_class_weighted_module_is_not_corrected_on_source(module_and_preprocessor, adult):
    module, preprocessor = copy.deepcopy(module_and_preprocessor)
    module[-1].bias.data += 1.5
    X, y = split_income(adult[0])
    estimator = PFT3AClassifier(model=module, preprocessor=preprocessor).fit(X, y)
    adapted_mean = estimator.predict_proba(X).mean(0)
    assert_allclose(adapted_mean, estimator.set_params(adapt=False).predict_proba(X).mean(0), atol=0.02)


def test_clone_keeps_fitted_preprocessor(wrapped, adult):
    cloned = clone(wrapped).fit(*split_income(adult[0]))
    assert_array_equal(cloned.predict_proba(adult[1]), wrapped.predict_proba(adult[1]))


def test_predict_matches_preprocessor_columns_by_name(wrapped, adult):
    expected = wrapped.predict_proba(adult[1])
    assert_array_equal(wrapped.reset().predict_proba(adult[1].iloc[:, ::-1].assign(extra=1)), expected)


def test_from_fitted_with_source_rows_approximates_fit(wrapped, module_and_preprocessor, adult):
    source = {"source_rows": split_income(adult[0])[0], "source_prior": wrapped.source_prior_}
    unlabelled = PFT3AClassifier.from_fitted(*module_and_preprocessor, classes=[0, 1], **source)
    assert_allclose(unlabelled.predict_proba(adult[1]).mean(0), wrapped.predict_proba(adult[1]).mean(0), atol=0.03)


def test_from_fitted_without_source_rows_approximates_fit(wrapped, module_and_preprocessor, adult):
    estimator = PFT3AClassifier.from_fitted(
        *module_and_preprocessor, classes=["a", "b"], source_prior=wrapped.source_prior_
    )
    reordered = adult[1].iloc[:, ::-1].assign(extra=1)
    assert_allclose(estimator.predict_proba(reordered).mean(0), wrapped.predict_proba(adult[1]).mean(0), atol=0.1)


class TwoInputModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(3, 2)
        self.head = torch.nn.Linear(2, 3)

    def forward(self, numbers, codes):
        return self.head(numbers + self.embedding(codes))


def test_preprocessor_may_return_argument_tuple():
    X = np.random.default_rng(0).normal(size=(9, 2))
    codes = np.arange(9) % 3
    module = TwoInputModule()
    estimator = PFT3AClassifier.from_fitted(module, lambda X: (X, codes), classes=[5, 6, 7], batch_size=4)
    assert_array_equal(estimator.predict(X), 5 + module(torch.tensor(X).float(), torch.tensor(codes)).argmax(1))


def test_predict_rejects_wrong_class_count(module_and_preprocessor, adult):
    with pytest.raises(ValueError, match="must score 3 classes, got 2"):
        PFT3AClassifier.from_fitted(*module_and_preprocessor, classes=[0, 1, 2]).predict(adult[1][:9])


def test_predict_rejects_nan_scores(module_and_preprocessor, adult):
    estimator = PFT3AClassifier.from_fitted(*module_and_preprocessor, classes=[0, 1])
    X = adult[1][:9]
    with pytest.raises(ValueError, match="NaN for 1 rows, first for row 4"):
        estimator.predict(X.assign(age=X.age.mask(X.index == 4)))


@pytest.mark.parametrize("name", ["categorical", "numeric", "ignore", "missing"])
def test_from_fitted_rejects_column_parameter(name):
    with pytest.raises(ValueError, match=f"{name} must be empty with a torch model.*preprocessor="):
        PFT3AClassifier.from_fitted(torch.nn.Linear(2, 2), classes=[0, 1], **{name: [0]})
