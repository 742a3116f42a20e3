"""Files and pickles of release 0.2.0 open, and predict as they did."""

import gzip
import pickle
import shutil

import pandas as pd
import pytest
import torch
from compat import release_0_2 as release
from numpy.testing import assert_allclose
from safetensors.torch import load_file

from pft3a_fast import PFT3A, cli
from pft3a_fast.sklearn import PFT3AClassifier

EXPECTED = load_file(release.DIRECTORY / "predictions.safetensors")
PICKLES = pickle.loads(gzip.decompress((release.DIRECTORY / "pickles.gz").read_bytes()))
NUMERIC_QUERY = release.QUERY_TABLE.drop(columns="sign")


def load_state_file(name):
    adapter = PFT3A(release.build_model(), **release.ADAPTER_OPTIONS[name])
    adapter.load(release.DIRECTORY / f"{name}.safetensors")
    return adapter


def load_pickle(name):
    return pickle.loads(PICKLES[name])


def load_repickled(name):
    return pickle.loads(pickle.dumps(load_pickle(name)))


def assert_frozen_prediction(estimator, query, name):
    with estimator.adapter_.frozen():
        assert_allclose(estimator.predict_proba(query), EXPECTED[name], atol=1e-5)
    assert estimator.adapter_.diagnostics()["rows"] == 2056


@pytest.mark.parametrize("name", release.ADAPTER_OPTIONS)
@pytest.mark.parametrize("load_adapter", [load_state_file, load_pickle, load_repickled])
def test_adapter_predicts_as_recorded(name, load_adapter):
    adapter, query = load_adapter(name), release.sample_query(name)
    assert (EXPECTED[name] - release.build_model()(query)).abs().min() > 0.01
    with adapter.frozen():
        torch.testing.assert_close(adapter(query), EXPECTED[name])


@pytest.mark.parametrize("name", release.ADAPTER_OPTIONS)
def test_adapter_continues_stream(name):
    adapter = load_state_file(name)
    adapter(release.sample_shifted_rows(name, 248, seed=3)[0])
    diagnostics = adapter.diagnostics()
    assert [diagnostics[key] for key in ("rows", "steps", "gathered_rows")] == [2304, 3, 0]


def test_adapter_keeps_feedback_rows():
    assert load_state_file("feedback").diagnostics()["feedback"]["rows"] == 100


@pytest.mark.parametrize("name", release.ADAPTER_OPTIONS)
@pytest.mark.parametrize("load_snapshot", [load_pickle, load_repickled])
def test_snapshot_predicts_as_recorded(name, load_snapshot):
    torch.testing.assert_close(load_snapshot(f"{name} snapshot")(release.sample_query(name)), EXPECTED[name])


@pytest.mark.parametrize("name", release.PEER_METHODS)
def test_peer_method_predicts_as_recorded(name):
    method = load_pickle(name)
    torch.manual_seed(0)
    torch.testing.assert_close(method(release.sample_query(name)), EXPECTED[name], atol=1e-4, rtol=1e-4)


def test_encoder_transforms_as_recorded():
    assert_allclose(load_pickle("encoder").transform(release.QUERY_TABLE), EXPECTED["encoder"], atol=1e-6)


@pytest.mark.parametrize("load_estimator", [load_pickle, load_repickled])
@pytest.mark.parametrize(("name", "query"), [("trained", release.QUERY_TABLE), ("wrapped", NUMERIC_QUERY)])
def test_estimator_predicts_as_recorded(name, query, load_estimator):
    assert_frozen_prediction(load_estimator(name), query, name)


def test_wrapped_state_predicts_as_recorded():
    estimator = release.fit_wrapped_classifier()
    estimator.adapter_.load(release.DIRECTORY / "wrapped_state")
    assert_frozen_prediction(estimator, NUMERIC_QUERY, "wrapped")


def test_prediction_state_loads_in_estimator():
    estimator = PFT3AClassifier.load(release.DIRECTORY / "model")
    estimator.adapter_.load(release.DIRECTORY / "prediction_state")
    assert_frozen_prediction(estimator, release.QUERY_TABLE, "trained")


def test_prediction_state_loads_in_command(tmp_path):
    state_path = shutil.copyfile(release.DIRECTORY / "prediction_state", tmp_path / "state")
    release.QUERY_TABLE.to_csv(tmp_path / "in.csv", index=False)
    options = ["--out", str(tmp_path / "out.csv"), "--state", str(state_path)]
    cli.main(["predict", str(release.DIRECTORY / "model"), str(tmp_path / "in.csv"), *options])
    assert_allclose(pd.read_csv(tmp_path / "out.csv").iloc[:, 1:], EXPECTED["trained"], atol=1e-5)


def test_state_of_old_pickle_loads_in_new_adapter():
    adapter = PFT3A(release.build_model(), **release.ADAPTER_OPTIONS["source_rows"])
    adapter.load_state_dict(load_pickle("source_rows").state_dict())
    with adapter.frozen():
        torch.testing.assert_close(adapter(release.sample_query("source_rows")), EXPECTED["source_rows"])
