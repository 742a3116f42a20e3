"""What CellRepairer repairs, reports and saves."""

import math
import pickle

import pytest
import torch
from support.repair_faults import (
    AGE,
    AMOUNT,
    CODE,
    COLUMN_NAMES,
    FILLED_FAULTS,
    FLAG,
    HEALTHY_DRIFTS,
    NORMAL,
    OPTIONAL,
    UNIFORM,
    UNIT_ERRORS,
    change_column,
    create_repairer,
    draw_rows,
    have_equal_bits,
    measure_ranges,
)

from pft3a_fast.repair import OVERRULE_ROW_COUNT, CellRepairer, SourceRanges


@pytest.fixture
def ranges():
    return measure_ranges(draw_rows(2048))


@pytest.fixture
def repairer(ranges):
    return create_repairer(ranges)


def draw_faulty_rows(row_count=1024):
    return change_column(draw_rows(row_count), *UNIT_ERRORS["times 100"])


def run_first_step(repairer, rows):
    repairer.update_plan(rows, precedes_output=True)
    return repairer.repair_cells(rows)


@pytest.mark.parametrize("name", UNIT_ERRORS)
def test_repair_cells_undoes_unit_error(repairer, name):
    column = UNIT_ERRORS[name][0]
    sound = draw_rows(1024)
    repaired = run_first_step(repairer, change_column(sound, *UNIT_ERRORS[name]))
    assert (repaired - sound)[:, column].abs().nanquantile(0.9) < 0.25 * sound[:, column].nan_to_num().std()
    assert repairer.get_diagnostics().repaired_columns == [column]
    assert repairer.excluded_columns.nonzero().tolist() == [[column]]


@pytest.mark.parametrize("name", FILLED_FAULTS)
def test_repair_cells_fills_in_median(ranges, repairer, name):
    column = FILLED_FAULTS[name][0]
    sound = draw_rows(1024)
    faulty = change_column(sound, *FILLED_FAULTS[name])
    expected = sound.where(have_equal_bits(faulty, sound), ranges.fields["median"].float())
    assert have_equal_bits(run_first_step(repairer, faulty), expected).all()
    assert repairer.get_diagnostics().repaired_columns == [column]
    assert repairer.excluded_columns.nonzero().tolist() == [[column]]


@pytest.mark.parametrize("name", HEALTHY_DRIFTS)
def test_repair_cells_returns_drifted_columns_themselves(repairer, name):
    rows = change_column(draw_rows(1024), *HEALTHY_DRIFTS[name])
    assert run_first_step(repairer, rows) is rows
    expected = [] if name == "season" else [HEALTHY_DRIFTS[name][0]]
    assert repairer.get_diagnostics().unrepaired_columns == expected


@pytest.mark.parametrize("source_maximum", [99, 60])
def test_repair_cells_keeps_repeated_value_near_source_extreme(source_maximum):
    source = torch.randn(2048, 1)
    source[0] = source_maximum
    rows = change_column(torch.randn(1024, 1), 0, lambda x: torch.full_like(x, 99), 0.2)
    assert run_first_step(create_repairer(measure_ranges(source)), rows) is rows


def test_repair_cells_keeps_columns_marked_as_codes():
    ranges = SourceRanges.from_rows(draw_rows(1024), is_code=torch.ones(7, dtype=torch.bool))
    rows = draw_faulty_rows()
    assert run_first_step(create_repairer(ranges, realigned=range(7)), rows) is rows


def test_repair_cells_keeps_healthy_call_after_faulty_step(repairer):
    repairer.update_plan(draw_faulty_rows())
    rows = draw_rows(500)
    assert repairer.repair_cells(rows) is rows


def test_repair_cells_copies_when_given_row_count(repairer):
    rows = draw_rows(8)
    repaired = repairer.repair_cells(rows, torch.tensor(5, dtype=torch.int32))
    assert repaired is not rows
    assert have_equal_bits(repaired, rows).all()


def test_repair_cells_accepts_strided_columns(repairer):
    rows = draw_faulty_rows()
    assert have_equal_bits(run_first_step(repairer, rows.T.contiguous().T), repairer.repair_cells(rows)).all()


@pytest.mark.parametrize("shape", [(0, 3), (5, 0)])
def test_repairer_accepts_empty_columns(shape):
    rows = torch.empty(shape)
    assert run_first_step(create_repairer(measure_ranges(torch.randn(64, shape[1]))), rows) is rows


def test_repair_cells_rejects_other_column_count(repairer):
    with pytest.raises(ValueError, match=r"columns must have shape \[any, 7\], got \[4, 6\]"):
        repairer.repair_cells(torch.zeros(4, 6))


def test_repairer_rejects_mask_of_other_length(ranges):
    with pytest.raises(ValueError, match=r"realigned_columns must have shape \[7\], got \[3\]"):
        CellRepairer(ranges, torch.zeros(3, dtype=torch.bool), torch.device("cpu"))


def test_update_plan_drops_plan_when_fault_ends(repairer):
    repairer.update_plan(draw_faulty_rows())
    assert repairer.get_planned_columns().any()
    repairer.update_plan(draw_rows(256))
    assert not repairer.get_planned_columns().any()


def test_unit_error_is_withheld_while_simultaneous_fault_has_no_plan(repairer):
    rows = change_column(draw_faulty_rows(), *HEALTHY_DRIFTS["new codes"])
    assert run_first_step(repairer, rows) is rows
    assert repairer.excluded_columns.nonzero()[:, 0].tolist() == [NORMAL, CODE]
    for _ in range(3):
        repairer.update_plan(rows)
        assert repairer.repair_cells(rows) is rows
    diagnostics = repairer.get_diagnostics()
    assert "A unit error in column 0 is not repaired" in diagnostics.explanation
    assert diagnostics.columns[NORMAL]["repaired_rate"] == 0
    repairer.update_plan(draw_faulty_rows())
    assert repairer.get_diagnostics().repaired_columns == [NORMAL]


@pytest.mark.parametrize("earlier_change", [HEALTHY_DRIFTS["new codes"], UNIT_ERRORS["times 100"]])
def test_unit_error_is_repaired_beside_far_column_with_other_onset(repairer, earlier_change):
    repairer.update_plan(change_column(draw_rows(2048), *earlier_change))
    repairer.update_plan(change_column(draw_faulty_rows(), *HEALTHY_DRIFTS["new codes"]))
    assert repairer.get_diagnostics().repaired_columns == [NORMAL]


def test_unit_error_is_repaired_beside_far_tail(repairer):
    repairer.update_plan(change_column(draw_faulty_rows(), CODE, lambda x: x + 100, 0.05))
    diagnostics = repairer.get_diagnostics()
    assert diagnostics.repaired_columns == [NORMAL]
    assert diagnostics.broken_columns == [NORMAL]
    assert diagnostics.unrepaired_columns == [CODE]


def test_unit_error_is_repaired_beside_irrelevant_far_column():
    source = draw_rows(2048)
    logits = source[:, [NORMAL]] - 3
    repairer = create_repairer(SourceRanges.from_rows(source, is_code=torch.zeros(7, dtype=torch.bool), logits=logits))
    repairer.update_plan(change_column(draw_faulty_rows(), *HEALTHY_DRIFTS["new codes"]))
    assert repairer.get_diagnostics().repaired_columns == [NORMAL]


def test_step_weight_is_zero_only_for_first_batch_of_fault(repairer):
    weights = []
    for rows in (draw_rows(256), draw_faulty_rows(), draw_faulty_rows(), draw_rows(256)):
        repairer.update_plan(rows)
        weights.append(repairer.step_weight.item())
    assert weights == [1, 0, 1, 1]


@pytest.mark.parametrize(("name", "is_excluded"), [("far offset", True), ("new codes", True), ("inflation", False)])
def test_excluded_columns_include_only_far_drift(repairer, name, is_excluded):
    run_first_step(repairer, change_column(draw_rows(1024), *HEALTHY_DRIFTS[name]))
    expected = [HEALTHY_DRIFTS[name][0]] if is_excluded else []
    assert repairer.excluded_columns.nonzero()[:, 0].tolist() == expected
    assert repairer.get_diagnostics().broken_columns == expected


@pytest.mark.parametrize(("gain", "offset"), [(1, 2), (2.2, 0), (0.01, 0), (100, -5)])
def test_realignment_restores_only_named_column(ranges, gain, offset):
    sound = draw_rows(2048)
    rows = change_column(sound, NORMAL, lambda x: gain * x + offset)
    rows[:, UNIFORM] += 3
    repaired = run_first_step(create_repairer(ranges, realigned=[NORMAL]), rows)
    assert (repaired - sound)[:, NORMAL].abs().mean() < 0.1
    assert have_equal_bits(repaired, rows)[:, NORMAL + 1 :].all()


def test_realignment_undoes_whole_offset_of_whole_numbers(ranges):
    sound = draw_rows(2048)
    repaired = run_first_step(create_repairer(ranges, realigned=[AGE]), change_column(sound, AGE, lambda x: x + 15))
    assert (repaired - sound)[:, AGE].abs().mean() < 2


def test_realignment_keeps_unshifted_rows(ranges):
    rows = draw_rows(2048)
    assert run_first_step(create_repairer(ranges, realigned=range(7)), rows) is rows


def test_realignment_keeps_rows_sorted_by_column(ranges):
    rows = draw_rows(4096)
    rows = rows[rows[:, NORMAL].argsort()[:1024]]
    assert run_first_step(create_repairer(ranges, realigned=[NORMAL]), rows) is rows


def test_realignment_keeps_discrete_column_whose_proportions_changed(ranges):
    rows = change_column(draw_rows(1024), CODE, lambda x: x.clamp_max(1))
    assert run_first_step(create_repairer(ranges, realigned=[CODE, FLAG]), rows) is rows


def test_realignment_leaves_sentinel_out_of_moments(ranges):
    sound = draw_rows(2048)
    rows = change_column(sound, UNIFORM, lambda x: 0.5 * x + 5)
    rows[::4, UNIFORM] = -999
    repaired = run_first_step(create_repairer(ranges, realigned=[UNIFORM]), rows)
    assert (repaired - sound)[1::4, UNIFORM].abs().mean() < 0.5
    assert (repaired[::4, UNIFORM] == ranges.fields["median"][UNIFORM]).all()


def test_moments_alone_repair_only_realigned_columns():
    ranges = SourceRanges.from_column_moments(torch.zeros(3), torch.ones(3))
    sound = torch.randn(1024, 3)
    rows = 100 * sound + 7
    rows[:, 2] = math.nan
    repaired = run_first_step(create_repairer(ranges, realigned=[0]), rows)
    assert (repaired - sound)[:, 0].abs().mean() < 0.1
    assert have_equal_bits(repaired, rows)[:, 1:].all()
    assert not create_repairer(ranges).is_enabled


def test_overrule_plan_holds_for_its_row_count(repairer):
    rows = draw_faulty_rows(OVERRULE_ROW_COUNT // 2)
    repairer.update_plan(rows)
    repairer.overrule_plan()
    for _ in range(2):
        assert repairer.repair_cells(rows) is rows
        assert repairer.get_diagnostics().overruled_columns == [NORMAL]
        repairer.update_plan(rows)
    assert repairer.repair_cells(rows) is not rows


def test_overrule_plan_ends_with_fault(repairer):
    repairer.update_plan(draw_faulty_rows())
    repairer.overrule_plan()
    repairer.update_plan(draw_rows(256))
    repairer.update_plan(draw_faulty_rows())
    assert repairer.get_diagnostics().repaired_columns == [NORMAL]


def test_overrule_plan_keeps_imputing_other_columns(repairer):
    repairer.update_plan(draw_faulty_rows())
    repairer.overrule_plan()
    rows = draw_rows(1)
    rows[0, AMOUNT] = math.nan
    assert repairer.repair_cells(rows)[0, AMOUNT].isfinite()


def test_preview_repair_and_restore_plan_apply_overruled_plan(repairer):
    rows = draw_faulty_rows()
    expected = run_first_step(repairer, rows)
    assert have_equal_bits(repairer.preview_repair(rows, is_overruled=True), rows).all()
    repairer.overrule_plan()
    assert have_equal_bits(repairer.preview_repair(rows, is_overruled=False), expected).all()
    assert repairer.repair_cells(rows) is rows
    repairer.restore_plan()
    assert have_equal_bits(repairer.repair_cells(rows), expected).all()


def test_diagnostics_name_each_finding(repairer):
    rows = draw_faulty_rows()
    rows[:, AMOUNT] = math.nan
    rows[:, AGE] += 20
    rows[:, OPTIONAL] = math.nan
    run_first_step(repairer, rows)
    diagnostics = repairer.get_diagnostics(COLUMN_NAMES)
    assert diagnostics.repaired_columns == ["normal", "amount"]
    assert diagnostics.unrepaired_columns == ["age"]
    assert diagnostics.missing_columns == ["amount", "optional"]
    assert diagnostics.explanation == (
        "The out-of-range values in column 'normal' match a unit error, and are rescaled. "
        "Values in column 'amount' have turned NaN, and are replaced by the source's median. "
        "Values in column 'optional' have turned NaN, and are not repaired. "
        "Values in column 'age' are outside the source's range, and are not repaired."
    )


def test_diagnostics_are_empty_for_healthy_rows(repairer):
    run_first_step(repairer, draw_rows(1024))
    assert repairer.get_diagnostics().explanation == ""


def test_diagnostics_average_rates_over_recent_rows(repairer):
    rows = draw_rows(1000)
    rows[:200, AGE] = -999
    rows[200:300, AGE] = math.nan
    for batch in (rows, rows, draw_rows(2000)):  # the first batch's sentinels reach the model
        repairer.update_plan(batch)
    expected = {"missing_rate": 0.05, "out_of_range_rate": 0.1, "repaired_rate": 0.1}
    assert repairer.get_diagnostics(COLUMN_NAMES).columns["age"] == pytest.approx(expected)


def test_load_state_dict_restores_plan(ranges, repairer):
    rows = draw_faulty_rows()
    expected = run_first_step(repairer, rows)
    restored = create_repairer(ranges)
    restored.load_state_dict(repairer.state_dict())
    assert have_equal_bits(restored.repair_cells(rows), expected).all()
    assert restored.get_diagnostics() == repairer.get_diagnostics()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"other": torch.zeros(7)}, "must have the keys"),
        ({"gain": torch.ones(3)}, r"'gain' must have shape \[7\], got \[3\]"),
        ({"gain": torch.full([7], math.nan)}, "'gain' must be finite, got nan"),
    ],
)
def test_check_state_rejects_invalid_state(repairer, change, message):
    with pytest.raises(ValueError, match=message):
        repairer.check_state(repairer.state_dict() | change)


def test_pickled_repairer_keeps_updating_excluded_columns(repairer):
    restored = pickle.loads(pickle.dumps(repairer))
    restored.update_plan(draw_faulty_rows())
    assert restored.excluded_columns[NORMAL] == 1


def test_reset_restores_initial_state_in_place(repairer):
    expected = repairer.state_dict()
    (state,) = repairer.get_mutable_tensors()
    repairer.update_plan(draw_faulty_rows())
    repairer.reset()
    torch.testing.assert_close(repairer.state_dict(), expected, rtol=0, atol=0)
    assert repairer.get_mutable_tensors()[0] is state


def test_start_from_affine_applies_until_next_step():
    repairer = create_repairer(SourceRanges.from_column_moments(torch.zeros(2), torch.ones(2)))
    gain = torch.tensor([0.5, 1.0])
    offset = torch.tensor([2.0, 0.0])
    rows = torch.randn(256, 2)
    repairer.start_from_affine(gain, offset)
    assert repairer.is_enabled
    torch.testing.assert_close(repairer.repair_cells(rows), gain * rows + offset)
    repairer.update_plan(rows)
    assert repairer.repair_cells(rows) is rows
