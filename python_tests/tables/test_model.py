import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from pft3a_fast import PFT3A
from pft3a_fast.tables import TableEncoder, TableModel
from pft3a_fast.tables.model import FILE_KIND, FORMAT_VERSION
from pft3a_fast.utils.files import hash_tensors, write_tensors


def test_load_rejects_newer_format(model_file, tmp_path):
    tensors, metadata = TableModel.load(model_file).export_state()
    write_tensors(tmp_path / "model", tensors, FILE_KIND, FORMAT_VERSION + 1, metadata)
    with pytest.raises(ValueError, match=f"version {FORMAT_VERSION + 1}"):
        TableModel.load(tmp_path / "model")


def test_load_rejects_missing_tensors(model_file, tmp_path):
    _, metadata = TableModel.load(model_file).export_state()
    write_tensors(tmp_path / "model", {}, FILE_KIND, FORMAT_VERSION, metadata)
    with pytest.raises(ValueError, match="do not match its metadata"):
        TableModel.load(tmp_path / "model")


def test_load_rejects_corrupted_bytes(model_file, tmp_path):
    (tmp_path / "model").write_bytes(model_file.read_bytes()[:-16] + b"\xff" * 16)
    with pytest.raises(ValueError, match="checksum"):
        TableModel.load(tmp_path / "model")


def test_model_round_trips_through_pickle(model_file):
    model = TableModel.load(model_file)
    assert hash_tensors(*pickle.loads(pickle.dumps(model)).export_state()) == hash_tensors(*model.export_state())


def sample_stores(row_count, seed):
    """Return a table with 300 equally frequent levels, and its labels."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, 2, row_count)
    stores = [f"S{code}" for code in generator.integers(0, 300, row_count)]
    return pd.DataFrame({"x": generator.normal(labels), "store": stores}), labels


def test_fit_measures_rare_levels_without_selection_bias():
    model = TableModel.fit(*sample_stores(6000, seed=0), [0, 1], encoder=TableEncoder(), epochs=1, device="cpu")
    assert model.known_proportions == pytest.approx([1 / 3, 1], abs=0.03)
    adapter = PFT3A(model.network, **model.build_adapter_options())
    for batch in torch.from_numpy(model.encoder.transform(sample_stores(6144, seed=1)[0])).split(1024):
        adapter(batch)
    assert adapter.diagnostics()["shift"] == "none"


def test_fit_stores_labeled_statistics_and_ranges(model_file):
    model = TableModel.load(model_file)
    profile = model.build_adapter_options()["source_rows"]
    assert profile.statistics.has_labels
    assert profile.ranges.has_ranges
    assert model.get_refit_advice() is None


def sample_days(day_count, seed):
    """Return a table in time order, with 1,024 rows and one bounded temperature level per day, and its labels."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, 2, 1024 * day_count)
    temperatures = generator.normal(np.repeat(generator.uniform(-1.5, 1.5, day_count), 1024), 0.3)
    return pd.DataFrame({"x": generator.normal(labels), "temperature": temperatures}), labels


def test_fit_measures_daily_variation_of_large_table():
    model = TableModel.fit(*sample_days(60, seed=0), [0, 1], encoder=TableEncoder(), epochs=1, device="cpu")
    adapter = PFT3A(model.network, **model.build_adapter_options())
    verdicts = []
    for batch in torch.from_numpy(model.encoder.transform(sample_days(30, seed=1)[0])).split(1024):
        adapter(batch)
        verdicts.append(adapter.diagnostics()["shift"])
    assert verdicts.count("none") >= 27
