"""The estimator with a backbone that it trains."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.estimator_cases import SMALL_BACKBONE, build_adult_preprocessor, split_income

from pft3a_fast import PFT3A, backbones
from pft3a_fast.sklearn import PFT3AClassifier
from pft3a_fast.tables import TableModel

EXPECTED_FAILURES = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")],
    "weighting a row and repeating it give different column scales and different random batches",
)


@parametrize_with_checks([PFT3AClassifier(**SMALL_BACKBONE)], expected_failed_checks=lambda _: EXPECTED_FAILURES)
@pytest.mark.slow
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


def test_predict_proba_matches_adapter_with_source_statistics(estimator, adult, tmp_path):
    estimator.save(tmp_path / "model")
    adapter = PFT3A(estimator.model_, **TableModel.load(tmp_path / "model").build_adapter_options())
    batches = torch.from_numpy(estimator.encoder_.transform(adult[1])).split(1024)
    assert_allclose(estimator.predict_proba(adult[1]), torch.cat([*map(adapter.predict_proba, batches)]), atol=1e-5)


@pytest.mark.parametrize("backbone", backbones.BACKBONES)
def test_fit_matches_mean_probability_to_prior(adult, backbone):
    X, y = split_income(adult[0][["age", "sex", "income"]][:300])
    estimator = PFT3AClassifier(backbone, epochs=1, adapt=False).fit(X, y)
    assert_allclose(estimator.predict_proba(X).mean(0), y.value_counts(normalize=True).sort_index(), atol=1e-4)


def test_adaptation_raises_accuracy_under_shift(estimator, adult):
    X, y = split_income(adult[1])
    assert estimator.score(X, y) > estimator.set_params(adapt=False).score(X, y)


@pytest.mark.parametrize("column", ["age", "capital-gain", "relationship", "marital-status"])
def test_adaptation_keeps_accuracy_on_sorted_source(estimator, adult, column):
    X, y = split_income(adult[0].sort_values(column, kind="stable"))
    assert estimator.score(X, y) >= estimator.set_params(adapt=False).score(X, y) - 0.01


def test_class_weight_equals_sample_weight(adult):
    X, y = split_income(adult[0][:1000])
    weights = 1 / y.map(y.value_counts())
    by_class = PFT3AClassifier(**SMALL_BACKBONE, class_weight="balanced", adapt=False).fit(X, y)
    by_row = PFT3AClassifier(**SMALL_BACKBONE, adapt=False).fit(X, y, sample_weight=weights)
    assert_allclose(by_row.predict_proba(X), by_class.predict_proba(X), atol=1e-3)
    assert_allclose(np.average(by_class.predict_proba(X), 0, weights), [0.5, 0.5], atol=1e-3)


def test_source_prior_ignores_class_weight(adult):
    X, y = split_income(adult[0][:1000])
    estimator = PFT3AClassifier(epochs=1, class_weight="balanced").fit(X, y)
    assert_allclose(estimator.source_prior_, y.value_counts(normalize=True).sort_index())


def fit_weighted_rows():
    X = np.tile([[0.0], [1.0], [0.0], [1.0], [50.0]], (20, 1))
    y = np.tile([0, 1, 1, 0, 0], 20)
    return PFT3AClassifier(**SMALL_BACKBONE).fit(X, y, sample_weight=np.tile([1, 1, 9, 9, 0], 20))


def test_sample_weight_resolves_conflicting_rows():
    assert fit_weighted_rows().predict([[0.0], [1.0]]).tolist() == [1, 0]


def test_sample_weight_zero_drops_row():
    assert fit_weighted_rows().encoder_.columns_[0].mean == 0.5


def test_fit_warns_of_dropped_column(adult):
    X, y = split_income(adult[0][:200].reset_index())
    with pytest.warns(UserWarning, match=r"drops the columns 'index \(identifier\)'") as caught:
        estimator = PFT3AClassifier(**SMALL_BACKBONE).fit(X, y)
    assert caught[0].filename == __file__
    assert len(estimator.predict(X.drop(columns="index"))) == 200


def test_predict_warns_once_of_out_of_range_column(estimator, adult):
    with pytest.warns(UserWarning, match=r"'age'.*outside.*ignore=\['age'\]") as caught:
        for indices in np.split(np.arange(600), 30):
            estimator.predict(adult[0].iloc[indices].assign(age=2024))
    assert len(caught) == 1


def test_parse_error_recommends_working_parameter(estimator, adult):
    X = adult[1][:2].assign(age=["old", 30])
    with pytest.raises(ValueError, match=r"missing=\['old'\]$"):
        estimator.predict(X)
    configured = copy.deepcopy(estimator).set_params(missing=["old"])
    assert_array_equal(configured.predict_proba(X), estimator.predict_proba(X.assign(age=[None, 30])))


def test_invalid_table_leaves_state_unchanged(estimator, adult):
    expected = estimator.adapter_.diagnostics()
    for table in (adult[1].drop(columns="age"), adult[1].assign(age=[*adult[1].age[1:], "old"])):
        with pytest.raises(ValueError, match="column 'age'"):
            estimator.predict(table)
    assert estimator.adapter_.diagnostics() == expected


def test_predict_matches_frame_columns_by_name(estimator, adult):
    X = split_income(adult[1])[0][:100]
    expected = estimator.predict_proba(X)
    assert_array_equal(estimator.reset().predict_proba(X.iloc[:, ::-1].convert_dtypes().assign(extra=1)), expected)


def test_predict_matches_array_columns_by_position(estimator, adult):
    X = split_income(adult[1])[0][:100]
    expected = estimator.predict_proba(X)
    with pytest.warns(UserWarning, match="feature names"):
        assert_array_equal(estimator.reset().predict_proba(X.to_numpy()), expected)


def test_predict_matches_integer_column_names():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)))
    estimator = PFT3AClassifier(**SMALL_BACKBONE).fit(X, X[0] > 0)
    assert_array_equal(estimator.predict(X[[2, 1, 0]]), estimator.predict(X.to_numpy()))
    with pytest.raises(ValueError, match="no column '0'"):
        estimator.predict(X.rename(columns={0: 7}))


@pytest.mark.parametrize(
    "parameters",
    [
        SMALL_BACKBONE,
        {"model": torch.nn.Linear(3, 2)},
        {"model": torch.nn.Linear(3, 2), "preprocessor": lambda frame: frame.to_numpy()},
    ],
    ids=["backbone", "module", "preprocessor"],
)
def test_predict_matches_polars_columns_by_name(parameters):
    X = pl.DataFrame(np.random.default_rng(0).normal(size=(50, 3)), ["a", "b", "c"])
    estimator = PFT3AClassifier(**parameters, adapt=False).fit(X, (X["a"] > 0).cast(int))
    reordered = X.select("c", "b", A="a", extra=1)
    for table in (reordered, reordered.to_arrow()):
        assert_array_equal(estimator.predict_proba(table), estimator.predict_proba(X))
    with pytest.raises(ValueError, match="no column 'b'"):
        estimator.predict(X.drop("b"))


def test_predict_proba_accepts_empty_frame(estimator, adult):
    assert estimator.predict_proba(adult[1][:0]).shape == (0, 2)


def test_pipeline_accepts_sparse_features(adult):
    pipeline = make_pipeline(build_adult_preprocessor(), PFT3AClassifier(**SMALL_BACKBONE))
    scores = cross_validate(pipeline, *split_income(adult[0]), cv=2, scoring="roc_auc", error_score="raise")
    assert scores["test_score"].min() > 0.8
