import copy

import pytest
from support.estimator_cases import build_adult_preprocessor, split_income
from support.table_fixtures import adult, model_file, pft3a  # noqa: F401

from pft3a_fast import backbones
from pft3a_fast.sklearn import PFT3AClassifier


@pytest.fixture(scope="session")
def shared_estimator(adult):  # noqa: F811
    return PFT3AClassifier(epochs=4).fit(*split_income(adult[0]))


@pytest.fixture
def estimator(shared_estimator):
    """A backbone trained on Adult, with a new stream."""
    return copy.deepcopy(shared_estimator)


@pytest.fixture(scope="session")
def module_and_preprocessor(adult):  # noqa: F811
    X, y = split_income(adult[0])
    preprocessor = build_adult_preprocessor().fit(X)
    features = preprocessor.transform(X).toarray()
    module = backbones.build("mlp", features.shape[1], 1, hidden=[32])
    backbones.train(module, features, (y == ">50K").to_numpy(int), epochs=3, lr=0.01)
    return module, preprocessor
