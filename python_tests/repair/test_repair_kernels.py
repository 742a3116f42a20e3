"""The repair's kernels against the float64 reference. The emulated CUDA kernels run these too."""

import math

import pytest
import torch
from support.repair_faults import (
    ALL_CHANGES,
    COLUMN_NAMES,
    NORMAL,
    change_column,
    create_repairer,
    draw_rows,
    have_equal_bits,
    measure_ranges,
)

from pft3a_fast.reference import repair as reference
from pft3a_fast.repair import SourceRanges


def assert_steps_match_reference(ranges, batches, device, realigned=()):
    """The first batch is served with its own plan, and each later one with the previous plan."""
    repairer = create_repairer(ranges, realigned, device)
    is_realigned = torch.tensor([index in realigned for index in range(ranges.column_count)]) & ranges.can_realign
    source = ranges.fields | {"is_realigned": is_realigned}
    state = create_repairer(ranges).state_dict()
    for index, batch in enumerate(batches):
        expected = reference.update_plan(batch, source, ranges.quantiles, state, precedes_output=index == 0)
        repairer.update_plan(batch.to(device), precedes_output=index == 0)
        state = {name: field.cpu() for name, field in repairer.state_dict().items()}
        torch.testing.assert_close(state, expected, rtol=1e-9, atol=1e-9)
        repaired = repairer.repair_cells(batch.to(device)).cpu()
        torch.testing.assert_close(repaired, reference.repair_cells(batch, state), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("realigned", [(), range(len(COLUMN_NAMES))], ids=["default", "realigned"])
def test_kernels_match_reference_through_every_change(device, dtype, realigned):
    batches = [change_column(draw_rows(300, dtype), *change) for change in ALL_CHANGES.values()]
    assert_steps_match_reference(measure_ranges(draw_rows(1024, dtype)), batches, device, realigned)


def test_kernels_match_reference_when_repair_is_withheld(device):
    one_fault = change_column(draw_rows(700), *ALL_CHANGES["times 100"])
    two_faults = change_column(one_fault, *ALL_CHANGES["new codes"])
    batches = [two_faults, two_faults, two_faults, one_fault, two_faults, draw_rows(256), two_faults]
    assert_steps_match_reference(measure_ranges(draw_rows(1024)), batches, device)


@pytest.mark.parametrize("row_count", [1, 17, 1025, 4096, 9001])
def test_kernels_match_reference_for_any_row_count(device, row_count):
    batches = [change_column(draw_rows(row_count), NORMAL, lambda x: 100 * x, 0.5) for _ in range(2)]
    assert_steps_match_reference(measure_ranges(draw_rows(1024)), batches, device, realigned=[1])


@pytest.mark.parametrize("column_count", [1, 8, 33, 300])
def test_kernels_match_reference_for_any_column_count(device, column_count):
    batch = 5 + torch.randn(100, column_count)
    batch[:, -1] *= 100
    batch[::3, column_count // 2] = math.nan
    assert_steps_match_reference(measure_ranges(5 + torch.randn(500, column_count)), [batch], device)


@pytest.mark.parametrize("is_assumed", [False, True])
def test_kernels_match_reference_with_moments_only(device, is_assumed):
    ranges = SourceRanges.from_column_moments(torch.zeros(7), torch.ones(7), is_assumed=is_assumed)
    batches = [draw_rows(300), draw_rows(300) / 100, draw_rows(300).sort(0).values]
    assert_steps_match_reference(ranges, batches, device, realigned=range(7))


def test_update_plan_ignores_padding_rows(device):
    ranges = measure_ranges(draw_rows(1024))
    rows = change_column(draw_rows(300), NORMAL, lambda x: 100 * x).to(device)
    padded = torch.cat([rows, torch.full((212, rows.shape[1]), -999.0, device=device)])
    expected = create_repairer(ranges, [1], device)
    expected.update_plan(rows)
    actual = create_repairer(ranges, [1], device)
    actual.update_plan(padded, torch.tensor(300, dtype=torch.int32, device=device))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_update_plan_finds_fault_in_every_second_row_of_large_batch(device):
    repairer = create_repairer(measure_ranges(3 + torch.randn(1024, 1)), device=device)
    rows = 3 + torch.randn(8192, 1)
    rows[1::2] *= 100
    repairer.update_plan(rows.to(device))
    assert repairer.get_diagnostics().repaired_columns == [0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_repair_cells_never_rewrites_cell_in_range(device, dtype):
    """Whatever the earlier steps have planned, with random faults in random proportions of the rows."""
    ranges = measure_ranges(draw_rows(1024, dtype))
    ranges.fields["is_relevant"].zero_()  # so that no repair is withheld
    repairer = create_repairer(ranges, device=device)
    rewritten_count = 0
    for _ in range(25):
        rows = draw_rows(256, dtype)
        scale = 10 ** (2 * torch.randn(7))
        offset = torch.randn(7) * 10 ** (3 * torch.rand(7)) * (torch.rand(7) < 0.5)
        rows = (scale * rows + offset).where(torch.rand(256, 7) < 1.5 * torch.rand(7), rows)
        is_in_range = (rows >= ranges.fields["low"]) & (rows <= ranges.fields["high"])
        is_protected = is_in_range | (ranges.fields["is_measurement"] == 0)
        for _ in range(2):  # with the previous plan, then with these rows' own
            is_unchanged = have_equal_bits(repairer.repair_cells(rows.to(device)), rows)
            assert is_unchanged[is_protected].all()
            rewritten_count += (~is_unchanged).sum()
            repairer.update_plan(rows.to(device))
    assert rewritten_count > 1000


@pytest.mark.parametrize("value", [torch.finfo(torch.float64).max, -1e300, 1e39, 5e-324, math.inf, math.nan])
def test_update_plan_keeps_state_finite_on_extreme_cells(device, value):
    repairer = create_repairer(measure_ranges(draw_rows(1024)), realigned=[0, 1], device=device)
    for factors in (torch.ones(256, 7), torch.rand(256, 7)):
        repairer.update_plan((value * factors.double()).to(device))
        assert all(field.isfinite().all() for field in repairer.state_dict().values())


@pytest.mark.not_emulated
def test_kernels_do_not_depend_on_thread_count(two_threads):
    ranges = measure_ranges(5 + torch.randn(300, 600))
    rows = (5 + torch.randn(1000, 600)) * torch.tensor([1, 1, 100]).repeat(200)
    results = []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        repairer = create_repairer(ranges)
        repairer.update_plan(rows)
        results.append((repairer.state_dict(), repairer.repair_cells(rows)))
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
