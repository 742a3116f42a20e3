"""The source's statistics."""

import math

import pytest
import torch
from support.repair_faults import draw_rows, measure_ranges

from pft3a_fast.repair import SourceRanges


def test_from_rows_widens_trimmed_range_by_tenth():
    fields = measure_ranges(torch.linspace(0, 1000, 4001)[:, None]).fields
    assert fields["low"].item() == pytest.approx(2.5 - 99.5)
    assert fields["high"].item() == pytest.approx(997.5 + 99.5)
    assert fields["median"].item() == 500


def test_from_rows_ignores_outliers_and_missing_cells():
    rows = torch.rand(2000, 1)
    rows[:5, 0] = torch.tensor([1e9, -1e9, math.inf, -math.inf, math.nan])
    fields = measure_ranges(rows).fields
    assert -0.11 < fields["low"] < 0 < 1 < fields["high"] < 1.11
    assert fields["missing_rate"].item() == 3 / 2000


def test_from_rows_takes_flags_and_codes_for_no_measurements():
    ranges = measure_ranges(draw_rows(1024))
    assert ranges.fields["is_measurement"].tolist() == [1, 1, 1, 1, 0, 0, 1]
    assert ranges.can_realign.tolist() == [True, True, True, True, False, True, True]


def test_from_rows_rounds_float64_range_outward():
    rows = 1.7e9 + torch.rand(1024, 1, dtype=torch.float64)
    fields = measure_ranges(rows).fields
    assert fields["low"] == fields["low"].float() < rows.min()
    assert fields["high"] == fields["high"].float() > rows.max()


@pytest.mark.parametrize("value", [0.0, 7.5, math.nan, math.inf, 1e300])
def test_from_rows_gives_finite_statistics_for_constant_column(value):
    ranges = measure_ranges(torch.full((64, 1), value, dtype=torch.float64))
    assert all(tensor.isfinite().all() for tensor in ranges.to_tensors().values())
    assert not ranges.fields["is_measurement"].any()


def test_from_rows_does_not_depend_on_row_order():
    rows = draw_rows(1024)
    torch.testing.assert_close(
        measure_ranges(rows.flip(0)).to_tensors(), measure_ranges(rows).to_tensors(), rtol=0, atol=0
    )


def test_from_rows_rejects_mask_of_other_length():
    with pytest.raises(ValueError, match=r"got \[64, 7\] and \[2\]"):
        SourceRanges.from_rows(draw_rows(64), is_code=torch.zeros(2, dtype=torch.bool))


def test_from_tensors_inverts_to_tensors():
    tensors = measure_ranges(draw_rows(64)).to_tensors()
    torch.testing.assert_close(SourceRanges.from_tensors(tensors).to_tensors(), tensors, rtol=0, atol=0)


def test_from_tensors_rejects_other_shape():
    tensors = measure_ranges(draw_rows(64)).to_tensors() | {"quantiles": torch.zeros(7, 3)}
    with pytest.raises(ValueError, match=r"'quantiles' must have shape \[7, 257\], got \[7, 3\]"):
        SourceRanges.from_tensors(tensors)


def test_from_tensors_names_absent_tensor():
    tensors = measure_ranges(draw_rows(64)).to_tensors()
    del tensors["median"]
    with pytest.raises(ValueError, match=r"must have the tensors \['median'\]"):
        SourceRanges.from_tensors(tensors)
