"""Pickles, skops files, model files and state files of the estimator."""

import io
import multiprocessing
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from support.estimator_cases import (
    SMALL_BACKBONE,
    build_forest,
    fit_estimator,
    sample_numeric_table,
    sample_table,
    train_model,
    wrap_model,
)

from pft3a_fast.sklearn import PFT3AClassifier


def start_stream(kind):
    """Return an estimator in mid-stream, with rows in its buffer."""
    estimator = fit_estimator(kind)
    estimator.predict(sample_numeric_table(1100, 0.7, seed=2)[0])
    return estimator


def copy_with_skops(estimator):
    skops_io = pytest.importorskip("skops.io")
    payload = skops_io.dumps(estimator)
    return skops_io.loads(payload, trusted=skops_io.get_untrusted_types(data=payload))


def copy_with_pickle(estimator):
    return pickle.loads(pickle.dumps(estimator))


@pytest.mark.parametrize(
    ("kind", "copy_estimator"),
    [
        ("backbone", copy_with_pickle),
        ("module", copy_with_pickle),
        ("classifier", copy_with_pickle),
        ("backbone", copy_with_skops),
        ("classifier", copy_with_skops),
    ],
)
def test_copy_continues_stream(kind, copy_estimator):
    estimator = start_stream(kind)
    restored = copy_estimator(estimator)
    X, _ = sample_numeric_table(2048, 0.7, seed=3)
    assert_array_equal(restored.predict_proba(X), estimator.predict_proba(X))


@pytest.mark.parametrize("kind", ["backbone", "module", "classifier"])
def test_pickle_names_only_estimator_class(kind):
    class_paths = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            class_paths.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(start_stream(kind)))).load()
    assert [path for path in class_paths if path.startswith("pft3a")] == ["pft3a_fast.sklearn.PFT3AClassifier"]


def test_setstate_rejects_newer_format():
    with pytest.raises(ValueError, match="format version 99"):
        PFT3AClassifier().__setstate__({"_version": 99})


@pytest.mark.slow
def test_estimator_is_valid_process_argument():
    """The child runs library code only, since it cannot import this module."""
    estimators = [start_stream(kind) for kind in ("backbone", "module", "classifier")]
    X, _ = sample_numeric_table(10)
    code = "for estimator in estimators: assert estimator.predict_proba(X).shape == (10, 2)"
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=exec, args=(code, {"estimators": estimators, "X": X}), daemon=True)
    process.start()
    process.join(timeout=300)
    assert process.exitcode == 0


def test_load_opens_model_of_fit_command(estimator, adult, model_file):
    expected = estimator.predict_proba(adult[1])
    assert_allclose(PFT3AClassifier.load(model_file).predict_proba(adult[1]), expected, atol=1e-6)


def test_predict_command_opens_saved_model(estimator, adult, pft3a):
    estimator.save("model")
    adult[1].to_csv("target.csv", index=False)
    assert "3,000 labelled rows" in pft3a("predict", "model", "target.csv", "--out", "out.csv")
    assert_allclose(pd.read_csv("out.csv").iloc[:, 1:], estimator.predict_proba(adult[1]), atol=1e-6)


def test_predict_command_continues_saved_state(estimator, adult, pft3a):
    estimator.predict(adult[1])
    estimator.save("model")
    estimator.adapter_.save("state")
    adult[1].to_csv("target.csv", index=False)
    pft3a("predict", "model", "target.csv", "--out", "out.csv", "--state", "state")
    estimator.adapter_.load("state")
    assert estimator.adapter_.diagnostics()["rows"] == 6000


def test_save_keeps_array_column_order(tmp_path):
    X = np.random.default_rng(0).normal(size=(60, 12))
    estimator = PFT3AClassifier(**SMALL_BACKBONE).fit(X, X[:, 10] > 0)
    estimator.save(tmp_path / "model")
    loaded = PFT3AClassifier.load(tmp_path / "model")
    assert_array_equal(loaded.predict_proba(X), estimator.predict_proba(X))
    assert loaded.classes_.dtype == bool


def test_save_rejects_wrapped_model(tmp_path):
    with pytest.raises(ValueError, match="its own library"):
        wrap_model().save(tmp_path / "model")


def wrap_without_source():
    return PFT3AClassifier.from_fitted(train_model(), source_prior=[0.85, 0.15])


@pytest.mark.parametrize("create_estimator", [wrap_model, wrap_without_source])
def test_wrapped_state_continues_stream_of_small_calls(tmp_path, create_estimator):
    estimator = create_estimator()
    X, y = sample_table(2000, 0.7, seed=2)
    for start in range(0, 900, 100):
        estimator.predict(X[start : start + 100])
    estimator.feedback(X[:50], y[:50])
    estimator.adapter_.save(tmp_path / "state")
    loaded = create_estimator()
    loaded.adapter_.load(tmp_path / "state")
    results = []
    for instance in (estimator, loaded, copy_with_pickle(estimator)):
        instance.predict(X[900:1100])
        results.append(instance.predict_proba(X[1100:]))
    assert_array_equal(results[1], results[0])
    assert_array_equal(results[2], results[0])


def test_wrapped_state_rejects_different_model():
    with pytest.raises(ValueError, match="model"):
        wrap_model(build_forest).adapter_.load_state_dict(wrap_model().adapter_.state_dict())


def test_wrapped_state_rejects_different_options():
    with pytest.raises(ValueError, match="options"):
        wrap_model(adapter_options={"realign": True}).adapter_.load_state_dict(wrap_model().adapter_.state_dict())


def test_wrapped_state_rejects_module_state_dict():
    with pytest.raises(ValueError, match="state_dict"):
        wrap_model().adapter_.load_state_dict(torch.nn.Linear(1, 1).state_dict())


@pytest.mark.parametrize("kind", ["module", "classifier"])
def test_state_accepts_reordered_source_rows(kind):
    estimator = start_stream(kind)
    X, y = sample_numeric_table(4000, seed=1)
    reordered = clone(estimator).fit(X[::-1], y[::-1])
    reordered.adapter_.load_state_dict(estimator.adapter_.state_dict())
    assert reordered.adapter_.diagnostics()["rows"] == 1100


def test_wrapped_state_rejects_different_source_rows():
    estimator = start_stream("classifier")
    with pytest.raises(ValueError, match="different source rows"):
        clone(estimator).fit(*sample_numeric_table(4000, seed=3)).adapter_.load_state_dict(
            estimator.adapter_.state_dict()
        )


def test_wrapped_state_rejects_state_of_torch_adapter():
    with pytest.raises(ValueError, match="got that of a torch model"):
        fit_estimator("classifier").adapter_.load_state_dict(start_stream("module").adapter_.state_dict())


def test_skops_keeps_categorical_levels():
    estimator = wrap_model(build_forest, categorical=["zip"], missing=[-999])
    X, _ = sample_table(1024, seed=2)
    restored = copy_with_skops(estimator)
    assert_array_equal(restored.predict_proba(X), estimator.predict_proba(X))
    assert restored.adapter_.diagnostics() == estimator.adapter_.diagnostics()
