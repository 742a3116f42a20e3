"""Tables with planted faults and healthy drift, for the tests of the cell repair."""

import math

import torch

from pft3a_fast.repair import CellRepairer, SourceRanges

COLUMN_NAMES = ["normal", "amount", "uniform", "age", "flag", "code", "optional"]
NORMAL, AMOUNT, UNIFORM, AGE, FLAG, CODE, OPTIONAL = range(len(COLUMN_NAMES))


def draw_rows(row_count, dtype=torch.float32):
    """The column "optional" is NaN in a tenth of the rows."""
    columns = [
        3 + torch.randn(row_count),
        (0.5 * torch.randn(row_count)).exp(),
        10 + 20 * torch.rand(row_count),
        torch.randint(18, 90, (row_count,)),
        torch.rand(row_count) < 0.3,
        torch.randint(0, 6, (row_count,)),
        torch.randn(row_count).where(torch.rand(row_count) > 0.1, math.nan),
    ]
    return torch.stack([column.to(dtype) for column in columns], 1)


def change_column(rows, column, change, proportion=1.0):
    changed = rows.clone()
    is_changed = torch.rand(len(rows)) < proportion
    changed[:, column] = change(rows[:, column]).where(is_changed, rows[:, column])
    return changed


def measure_ranges(source_rows):
    return SourceRanges.from_rows(source_rows, is_code=torch.zeros(source_rows.shape[1], dtype=torch.bool))


def create_repairer(ranges, realigned=(), device="cpu"):
    realigned_columns = torch.zeros(ranges.column_count, dtype=torch.bool)
    realigned_columns[list(realigned)] = True
    return CellRepairer(ranges, realigned_columns, torch.device(device))


def have_equal_bits(first, second):
    integer_dtype = torch.int32 if first.dtype == torch.float32 else torch.int64
    return first.cpu().view(integer_dtype) == second.cpu().view(integer_dtype)


# name: (column, change, proportion of the rows)
UNIT_ERRORS = {
    "times 100": (NORMAL, lambda x: 100 * x, 1.0),
    "times 12": (AMOUNT, lambda x: 12 * x, 1.0),
    "times 1000 in a fifth": (UNIFORM, lambda x: 1000 * x, 0.2),
    "months for years": (AGE, lambda x: 12 * x, 1.0),
    "divided by 100": (UNIFORM, lambda x: x / 100, 1.0),
    "Fahrenheit": (UNIFORM, lambda x: 1.8 * x + 32, 1.0),
    "beside NaN": (OPTIONAL, lambda x: 10 * x + 100, 1.0),
}
FILLED_FAULTS = {
    "sentinel": (AGE, lambda x: torch.full_like(x, -999), 0.3),
    "NaN": (NORMAL, lambda x: torch.full_like(x, math.nan), 0.3),
    "inf": (AMOUNT, lambda x: torch.full_like(x, math.inf), 0.1),
}
HEALTHY_DRIFTS = {
    "growth": (AGE, lambda x: x + 30, 1.0),
    "far offset": (NORMAL, lambda x: x + 50, 1.0),
    "inflation": (UNIFORM, lambda x: 1.3 * x, 1.0),
    "season": (UNIFORM, lambda x: 25 + x / 20, 1.0),
    "current date": (UNIFORM, lambda x: torch.full_like(x, 100), 1.0),
    "wider tails": (NORMAL, lambda x: 3 * x - 6, 1.0),
    "new codes": (CODE, lambda x: 100 * x + 100, 1.0),
    "scaled flag": (FLAG, lambda x: 100 * x, 1.0),
}
ALL_CHANGES = UNIT_ERRORS | FILLED_FAULTS | HEALTHY_DRIFTS
