"""Consecutive calls of the estimator form one stream."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.inspection import partial_dependence
from support.estimator_cases import (
    assert_states_equal,
    fit_estimator,
    sample_numeric_table,
    sample_table,
    split_income,
    wrap_model,
)

from pft3a_fast.sklearn import PFT3AClassifier


def test_predict_reuses_probabilities_of_same_rows(estimator, adult):
    probabilities = estimator.predict_proba(adult[1])
    expected_diagnostics = estimator.adapter_.diagnostics()
    assert_array_equal(estimator.predict(adult[1].copy()), estimator.classes_[probabilities.argmax(1)])
    assert estimator.adapter_.diagnostics() == expected_diagnostics


def test_cache_ignores_writes_to_returned_array(estimator, adult):
    expected = estimator.predict_proba(adult[1]).copy()
    estimator.predict_proba(adult[1])[:] = 0
    assert_array_equal(estimator.predict_proba(adult[1]), expected)


def test_cache_misses_after_one_cell_changes():
    estimator = wrap_model()
    X, _ = sample_table(300, seed=2)
    estimator.predict(X)
    estimator.predict(X.copy())
    X.loc[299, "zip"] += 1
    estimator.predict(X)
    assert estimator.adapter_.diagnostics()["rows"] == 600


def test_cache_misses_after_adapter_reset(estimator, adult):
    estimator.predict_proba(adult[1])
    estimator.adapter_.reset()
    estimator.predict_proba(adult[1])
    assert estimator.adapter_.diagnostics()["rows"] == len(adult[1])


def test_frozen_call_does_not_fill_cache(estimator, adult):
    unadapted = estimator.set_params(adapt=False).predict_proba(adult[1])
    with estimator.adapter_.frozen():
        assert_allclose(estimator.set_params(adapt=True).predict_proba(adult[1]), unadapted, atol=1e-6)
    estimator.predict_proba(adult[1])
    assert estimator.adapter_.diagnostics()["rows"] == len(adult[1])


def test_frozen_call_does_not_read_cache(estimator, adult):
    estimator.predict_proba(adult[1])
    with estimator.adapter_.frozen():
        expected = estimator.adapter_.predict_proba(torch.from_numpy(estimator.encoder_.transform(adult[1])))
        assert_allclose(estimator.predict_proba(adult[1]), expected, atol=1e-6)


def test_adapt_frozen_keeps_state_during_inspection(estimator, adult):
    X, y = split_income(adult[1][:512].astype({"age": float}))
    estimator.predict(X)
    expected = estimator.adapter_.state_dict()
    estimator.set_params(adapt="frozen")
    partial_dependence(estimator, X, ["age"], grid_resolution=2)
    worker_copy = pickle.loads(pickle.dumps(estimator))
    worker_copy.score(X[::-1], y)
    assert_states_equal(estimator.adapter_.state_dict(), expected)
    assert_states_equal(worker_copy.adapter_.state_dict(), expected)


def test_stream_continues_across_calls(estimator, adult):
    expected = estimator.predict_proba(adult[1])
    estimator.reset()
    parts = [estimator.predict_proba(adult[1][:1024]), estimator.predict_proba(adult[1][1024:])]
    assert_array_equal(np.concatenate(parts), expected)


@pytest.fixture(params=["backbone", "module"])
def estimator_and_transformer(request, estimator, module_and_preprocessor, adult):
    if request.param == "backbone":
        return estimator, estimator.encoder_
    module, preprocessor = module_and_preprocessor
    return PFT3AClassifier(model=module, preprocessor=preprocessor).fit(*split_income(adult[0])), preprocessor


def test_feedback_reports_unadapted_accuracy(estimator_and_transformer, adult):
    estimator, _ = estimator_and_transformer
    X, y = split_income(adult[1])
    expected = estimator.set_params(adapt=False).score(X[:200], y[:200])
    estimator.set_params(adapt=True).predict(X)
    diagnostics = estimator.feedback(X[:200], y[:200]).adapter_.diagnostics()
    assert diagnostics["feedback"]["unadapted_accuracy"] == pytest.approx(expected)


def test_diagnostics_names_moved_columns(estimator_and_transformer, adult):
    estimator, transformer = estimator_and_transformer
    estimator.predict(adult[1])
    assert set() < set(estimator.adapter_.diagnostics()["moved_columns"]) <= set(transformer.get_feature_names_out())


@pytest.mark.parametrize("batch_size", [0, 1.5])
def test_reset_rejects_invalid_batch_size(estimator, batch_size):
    with pytest.raises(ValueError, match=f"batch_size must be .*, got {batch_size}"):
        estimator.set_params(batch_size=batch_size).reset()


@pytest.mark.parametrize("kind", ["backbone", "module", "classifier"])
def test_fit_passes_labels_to_adapter(kind):
    estimator = fit_estimator(kind)
    X, y = sample_numeric_table(4096, seed=2)
    accuracy = estimator.score(X, y)
    assert estimator.adapter_.diagnostics()["estimated_accuracy"] == pytest.approx(accuracy, abs=0.04)


@pytest.mark.parametrize("kind", ["backbone", "module", "classifier"])
def test_feedback_rejects_frozen_adapter(kind):
    estimator = fit_estimator(kind)
    with estimator.adapter_.frozen(), pytest.raises(RuntimeError, match="outside frozen"):
        estimator.feedback(*sample_numeric_table(100))
