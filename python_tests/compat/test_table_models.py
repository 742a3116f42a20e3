"""Table models of format 1, without a checksum or source statistics, and of format 2, without labels or ranges."""

from pathlib import Path

import pandas as pd
import pytest
from compat import release_0_2

from pft3a_fast.cli import main
from pft3a_fast.tables import TableModel

DIRECTORY = Path(__file__).with_name("table_model_format_1")


def predict_recorded_rows(output_path, *options):
    main(["predict", str(DIRECTORY / "model"), str(DIRECTORY / "expected.csv"), "--out", str(output_path), *options])
    return pd.read_csv(output_path)


def test_format_1_predicts_as_recorded(tmp_path):
    actual = predict_recorded_rows(tmp_path / "out.csv", "--no-adapt")
    pd.testing.assert_frame_equal(actual, pd.read_csv(DIRECTORY / "expected.csv")[actual.columns], atol=1e-6)


def test_format_1_rejects_non_finite_weights(tmp_path):
    (tmp_path / "model").write_bytes((DIRECTORY / "model").read_bytes()[:-16] + b"\xff" * 16)
    with pytest.raises(ValueError, match="not finite"):
        TableModel.load(tmp_path / "model")


def test_format_1_advises_refit(tmp_path, capsys):
    predict_recorded_rows(tmp_path / "out.csv")
    assert "Fit it again" in capsys.readouterr().err


def test_format_2_advises_refit_instead_of_repairing(tmp_path, capsys):
    table, _ = release_0_2.sample_table(2048, release_0_2.SOURCE_PRIOR, seed=1)
    table.assign(b=1000 * table["b"]).to_csv(tmp_path / "in.csv", index=False)
    main(["predict", str(release_0_2.DIRECTORY / "model"), str(tmp_path / "in.csv"), "--out", str(tmp_path / "o.csv")])
    output = capsys.readouterr()
    assert "moved most: 'b'" in output.out
    assert "repaired:" not in output.out
    assert "Fit it again" in output.err
