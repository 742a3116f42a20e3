import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pft3a_fast.backbones import select_held_out_indices
from pft3a_fast.tables import TableModel
from pft3a_fast.utils.files import hash_tensors


def test_fit_is_independent_of_file_layout(run_fit, model_file, source):
    source.iloc[:, ::-1].convert_dtypes().to_parquet("source.parquet")
    run_fit("source.parquet", "--epochs", 4)
    actual_tensors, _ = TableModel.load("model").export_state()
    expected_tensors, _ = TableModel.load(model_file).export_state()
    assert hash_tensors(actual_tensors) == hash_tensors(expected_tensors)


def test_fit_advises_marker_for_missing_labels(run_fit, source):
    source[:100].assign(income=["?"] * 5 + [None] * 5 + [*source.income[10:100]]).to_csv("t.csv", index=False)
    assert "pass --missing '?'" in run_fit("t.csv")
    assert "10 rows have no label" in run_fit("t.csv", "--missing", "?")


@pytest.mark.parametrize("backbone", ["tab_transformer", "ft_transformer"])
def test_fit_trains_transformer_backbone(pft3a, run_fit, source, backbone):
    source[["age", "sex", "race", "income"]][:300].to_csv("t.csv", index=False)
    run_fit("t.csv", "--backbone", backbone)
    pft3a("predict", "model", "t.csv", "--out", "out.tsv.gz")
    assert_allclose(pd.read_csv("out.tsv.gz", sep="\t").iloc[:, 1:].sum(axis=1), np.ones(300), atol=1e-6)


def test_fit_compares_held_out_scores_with_majority_class(run_fit, source):
    table = source[["race", "income"]][:1000]
    table.to_csv("t.csv", index=False)
    output = run_fit("t.csv", "--epochs", 2)
    accuracy = (table.income.iloc[select_held_out_indices(1000, 0)] == "<=50K").mean()
    assert re.search(rf"100 held-out rows +model +majority\naccuracy +{accuracy:.4f} +{accuracy:.4f}", output)
    assert "predicts '<=50K' for all held-out rows" in output
