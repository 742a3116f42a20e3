"""The plan as a module for snapshots."""

import pytest
import torch
from support.repair_faults import (
    CODE,
    FILLED_FAULTS,
    FLAG,
    UNIFORM,
    UNIT_ERRORS,
    change_column,
    create_repairer,
    draw_rows,
    measure_ranges,
)


@pytest.fixture
def rows():
    rows = change_column(draw_rows(1024), UNIFORM, lambda x: x + 5)
    for fault in (UNIT_ERRORS["times 100"], *FILLED_FAULTS.values()):
        rows = change_column(rows, *fault)
    return rows


@pytest.fixture
def repairer(rows):
    repairer = create_repairer(measure_ranges(draw_rows(1024)), realigned=[UNIFORM])
    repairer.update_plan(rows)
    assert len(repairer.get_diagnostics().repaired_columns) == 4
    return repairer


@pytest.mark.parametrize(("start", "stop", "shape"), [(0, 7, [7]), (0, 4, [2, 2]), (3, 4, [])])
def test_module_matches_kernel(repairer, rows, start, stop, shape):
    actual = repairer.build_module(start, stop)(rows[:, start:stop].reshape(-1, *shape))
    expected = repairer.repair_cells(rows)[:, start:stop].reshape(-1, *shape)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_module_ignores_later_steps(repairer, rows):
    module = repairer.build_module(0, 7)
    expected = module(rows)
    repairer.reset()
    torch.testing.assert_close(module(rows), expected, equal_nan=True)


def test_build_module_returns_none_for_overruled_columns(repairer):
    repairer.overrule_plan()
    assert repairer.build_module(0, 4) is None


def test_build_module_returns_none_for_flags_and_codes(repairer):
    assert repairer.build_module(FLAG, CODE + 1) is None


@pytest.mark.slow
def test_module_exports_with_dynamic_row_count(repairer, rows):
    module = repairer.build_module(0, 7)
    program = torch.export.export(module, (rows[:8],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.testing.assert_close(program.module()(rows), module(rows), equal_nan=True)


@pytest.mark.slow
def test_module_exports_to_onnx(repairer, rows):
    pytest.importorskip("onnxruntime")
    module = repairer.build_module(0, 7).eval()
    program = torch.onnx.export(module, (rows,), verbose=False)
    torch.testing.assert_close(program(rows)[0], module(rows), equal_nan=True)
