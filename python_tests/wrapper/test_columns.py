"""A batch's inputs as one matrix, and back."""

import json

import torch
from torch.testing import assert_close

from pft3a_fast.wrapper import Batch, ColumnLayout


def sample_mixed_arguments(code_count=2):
    return torch.randint(9, (5, code_count)), {"x": torch.randn(5, 2, 2).half(), "flag": torch.rand(5) < 0.5}


def build_mixed_layout():
    return ColumnLayout.from_batch(Batch.from_call(*sample_mixed_arguments()))


def test_read_columns_does_not_copy_single_matrix():
    x = torch.randn(5, 3)
    batch = Batch.from_call(x)
    assert ColumnLayout.from_batch(batch).read_columns(batch) is x


def test_layout_names_columns_of_single_matrix():
    assert ColumnLayout.from_batch(Batch.from_call(torch.randn(5, 2))).names == ["column 0", "column 1"]


def test_layout_names_columns_by_input():
    expected = ["input[1]['x'] column 3", "input[0] column 0", "input[0] column 1", "input[1]['flag']"]
    assert build_mixed_layout().names[3:] == expected


def test_layout_orders_floats_before_codes():
    codes, named = sample_mixed_arguments()
    layout = build_mixed_layout()
    expected = torch.cat([named["x"].flatten(1), codes, named["flag"][:, None]], 1).float()
    assert_close(layout.read_columns(Batch.from_call(codes, named)), expected)
    assert layout.codes.tolist() == [False] * 4 + [True] * 3


def test_layout_survives_json_round_trip():
    layout = build_mixed_layout()
    assert ColumnLayout(json.loads(json.dumps(layout.inputs))) == layout


def test_write_columns_replaces_only_floats():
    codes, named = sample_mixed_arguments()
    batch = Batch.from_call(codes, named)
    layout = build_mixed_layout()
    args, _ = layout.write_columns(batch, 2 * layout.read_columns(batch)).build_arguments()
    assert_close(args, (codes, {"x": 2 * named["x"], "flag": named["flag"]}))


def test_read_columns_returns_nan_for_resized_input():
    columns = build_mixed_layout().read_columns(Batch.from_call(*sample_mixed_arguments(3)))
    assert columns.isnan().all(0).tolist() == [False] * 4 + [True, True, False]


def test_read_columns_returns_nan_for_missing_input():
    codes, named = sample_mixed_arguments()
    columns = build_mixed_layout().read_columns(Batch.from_call(codes, {"x": named["x"]}))
    assert columns.isnan().all(0).tolist() == [False] * 6 + [True]


def test_write_columns_skips_resized_input():
    x = torch.randn(5, 3)
    batch = Batch.from_call(sample_mixed_arguments()[0], {"x": x})
    layout = build_mixed_layout()
    args, _ = layout.write_columns(batch, layout.read_columns(batch)).build_arguments()
    assert args[1]["x"] is x


def test_read_columns_keeps_float64_precision():
    x = 1e9 + torch.randn(5, 2).double()
    batch = Batch.from_call(x, torch.ones(5, dtype=torch.long))
    assert torch.equal(ColumnLayout.from_batch(batch).read_columns(batch)[:, :2], x)


def test_batch_split_keeps_row_order():
    x = torch.randn(5, 3)
    actual = [chunk.build_arguments() for chunk in Batch.from_call(x, scale=2.0).split(2)]
    assert_close(actual, [((chunk,), {"scale": 2.0}) for chunk in x.split(2)])


def test_batch_split_keeps_inseparable_batch_whole():
    batch = Batch.from_call(torch.randn(5, 3))
    batch.is_separable = False
    assert batch.split(2) == [batch]
