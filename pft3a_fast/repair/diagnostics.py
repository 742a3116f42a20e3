"""The repair's state as plain values, with sentences that say what it found and did."""

import dataclasses
from collections.abc import Mapping, Sequence

from torch import Tensor

from pft3a_fast.correction.diagnostics import format_columns
from pft3a_fast.repair.layout import Method, find_planned_columns

type ColumnName = str | int

_RATE_FIELDS = ("missing_rate", "out_of_range_rate", "repaired_rate")


@dataclasses.dataclass(frozen=True)
class RepairDiagnostics:
    """The lists describe the last step. They hold column names, or indices if there are no names."""

    repaired_columns: list[ColumnName]
    unrepaired_columns: list[ColumnName]  # out of range and left unchanged, by descending out_of_range_rate
    broken_columns: list[ColumnName]  # with a unit error or a sentinel, turned NaN, or far off without a plan
    missing_columns: list[ColumnName]  # turned NaN, whether or not they are imputed
    overruled_columns: list[ColumnName]  # whose repair late labels overrule
    explanation: str  # "" if all of the lists are empty
    columns: dict[ColumnName, dict[str, float]]  # missing_rate, out_of_range_rate and repaired_rate of recent rows


def build_diagnostics(state: Mapping[str, Tensor], column_names: Sequence[str] | None) -> RepairDiagnostics:
    """`state` holds the fields of the repair's state, on the CPU."""
    column_count = len(state["method"])
    if column_names is not None and len(column_names) != column_count:
        raise ValueError(f"column_names must have {column_count} entries, got {len(column_names)}")
    names: Sequence[ColumnName] = range(column_count) if column_names is None else column_names

    def get_names(mask: Tensor) -> list[ColumnName]:
        return [names[index] for index in mask.nonzero()[:, 0].tolist()]

    def get_names_by_rate(mask: Tensor) -> list[ColumnName]:
        order = state["out_of_range_rate"].argsort(descending=True, stable=True)
        return [names[index] for index in order[mask[order]].tolist()]

    is_overruled = state["overruled_row_count"] > 0
    method = state["method"].where(~is_overruled, Method.NONE)
    is_planned = find_planned_columns(state)
    is_missing = state["is_missing"] > 0
    is_imputed = is_missing & (state["imputes_missing"] > 0) & ~is_overruled
    is_unrepaired = (state["is_out_of_range"] > 0) & (method == Method.NONE)
    is_withheld = state["is_withheld"] > 0
    findings = [
        (method == Method.RESCALE, "The out-of-range values in {} match a unit error, and are rescaled."),
        (method == Method.SENTINEL, "One far value repeats in {}, and is replaced by the source's median."),
        (method == Method.REALIGN, "The values in {} are given the source's mean and standard deviation back."),
        (is_imputed, "Values in {} have turned NaN, and are replaced by the source's median."),
        (is_missing & ~is_imputed, "Values in {} have turned NaN, and are not repaired."),
        (is_unrepaired & ~is_withheld, "Values in {} are outside the source's range, and are not repaired."),
        (is_unrepaired & is_withheld, "A unit error in {} is not repaired, since another fault may cancel it."),
        (is_planned & is_overruled, "Late labels overrule the repair of {}."),
    ]
    rates = zip(*(state[field].tolist() for field in _RATE_FIELDS), strict=True)
    return RepairDiagnostics(
        repaired_columns=get_names(is_planned & ~is_overruled),
        unrepaired_columns=get_names_by_rate(is_unrepaired),
        broken_columns=get_names_by_rate(state["is_broken"] > 0),
        missing_columns=get_names(is_missing),
        overruled_columns=get_names(is_planned & is_overruled),
        explanation=" ".join(text.format(format_columns(get_names(mask))) for mask, text in findings if mask.any()),
        columns={name: dict(zip(_RATE_FIELDS, values, strict=True)) for name, values in zip(names, rates, strict=True)},
    )
