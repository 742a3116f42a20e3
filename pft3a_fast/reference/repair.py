"""The cell repair's kernels in plain PyTorch, stage by stage. `source` and `state` map field names to float64 [c]."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pft3a_fast.repair.layout import CONSTANTS, FLOAT32_MAX, IDENTITY_PLAN, Method
from pft3a_fast.repair.module import PLAN_FIELDS, RepairModule
from pft3a_fast.repair.source_ranges import compute_robust_moments

type Column = Mapping[str, float]  # one column's fields
type Plan = dict[str, float]


class Counts(NamedTuple):
    rows: float
    missing: float
    below: float
    above: float
    far: float

    @property
    def outside(self) -> float:
        return self.below + self.above

    def is_significant(self, count: float) -> bool:
        return count >= max(CONSTANTS.min_cell_count, CONSTANTS.min_cell_proportion * self.rows)

    def is_mostly_outside(self) -> bool:
        return self.is_significant(self.outside) and 2 * self.outside > self.rows - self.missing

    def is_far_off(self) -> bool:
        return self.is_significant(self.far) and self.far >= CONSTANTS.min_fault_proportion * self.rows

    def may_be_fault(self) -> bool:
        is_widespread = self.outside >= CONSTANTS.min_fault_proportion * self.rows
        return self.is_mostly_outside() or (self.is_significant(self.far) and is_widespread)


def repair_cells(columns: Tensor, state: Mapping[str, Tensor]) -> Tensor:
    """The output path, in float64."""
    repaired = RepairModule({name: state[name] for name in PLAN_FIELDS})(columns.double())
    return columns.where(state["overruled_row_count"] > 0, repaired.to(columns.dtype))


def count_cells(cells: Tensor, source: Column, weight: float = 1) -> Counts:
    finite = cells[cells.isfinite()]
    is_far = (finite < source["far_low"]) | (finite > source["far_high"])
    masks = (~cells.isfinite(), finite < source["low"], finite > source["high"], is_far)
    return Counts(weight * len(cells), *(weight * int(mask.sum()) for mask in masks))


def get_sample_rows(row_count: int) -> Tensor:
    """Returns one row index from each of up to max_sample_size equal strata."""
    sample_size = min(row_count, CONSTANTS.max_sample_size)
    edges = torch.arange(sample_size + 1) * row_count // sample_size
    fractions = torch.arange(sample_size) * 2654435769 % 2**32
    return edges[:-1] + fractions * edges.diff() // 2**32


def _normalize_cells(cells: Tensor, source: Column) -> Tensor:
    return (2 * cells - source["low"] - source["high"]) / (source["high"] - source["low"])


def fit_overlaps(observed: Tensor, quantiles: Tensor, outside_proportion: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scale, offset and misfit of `observed = scale * source + offset` for each candidate overlap."""

    def interpolate_quantiles(ranks: Tensor) -> Tensor:
        positions = ranks * (len(quantiles) - 1)
        indices = positions.long().clamp_max(len(quantiles) - 2)
        return quantiles[indices].lerp(quantiles[indices + 1], positions - indices)

    def compute_spread(values: Tensor) -> Tensor:
        return (values - values.mean(-1, keepdim=True)).abs().mean(-1, keepdim=True)

    ranks = (CONSTANTS.trimmed_percent + torch.arange(len(observed)).double()) / 100
    overlap = (1 - outside_proportion) * torch.linspace(0, 1, CONSTANTS.overlap_count, dtype=torch.float64)[:, None]
    expected = interpolate_quantiles((1 - overlap) * ranks + overlap * (observed > 0))
    scale = compute_spread(observed) / compute_spread(expected)
    offset = observed.mean() - scale * expected.mean(1, keepdim=True)
    overlapping = interpolate_quantiles((1 - overlap) * (observed < 0).double().mean() + overlap * ranks)
    excess = ((scale * overlapping + offset).abs() - 1).clamp_min(0) * overlap / (1 - overlap)
    misfit = ((scale * expected + offset - observed).abs() + excess).mean(1) / compute_spread(observed)
    is_degenerate = (observed[0] == observed[-1]) | (expected[:, 0] == expected[:, -1])
    misfit = misfit.where(~is_degenerate & misfit.isfinite(), math.inf)
    return scale[:, 0].where(~is_degenerate, math.inf), offset[:, 0], misfit


def fit_unit_error(outside: Tensor, counts: Counts, source: Column, quantiles: Tensor) -> Plan | None:
    """`outside` holds the sample's sorted out-of-range cells."""
    percents = torch.arange(CONSTANTS.trimmed_percent, 101 - CONSTANTS.trimmed_percent)
    observed = _normalize_cells(outside[(percents * len(outside) - 1) // 100], source)
    scales, offsets, misfits = fit_overlaps(observed, quantiles, counts.outside / (counts.rows - counts.missing))
    best = misfits.argmin()
    is_detached = counts.far >= CONSTANTS.min_detached_proportion * counts.outside
    is_below = 100 * counts.above <= CONSTANTS.trimmed_percent * counts.outside
    if is_detached and scales.min() >= CONSTANTS.large_scale:
        max_misfit = CONSTANTS.loose_misfit
    elif (
        (is_detached and scales.min() >= CONSTANTS.small_scale)
        or (counts.is_mostly_outside() and scales.min() >= CONSTANTS.large_scale)
        or (is_below and scales[best] <= CONSTANTS.contraction)
    ):
        max_misfit = CONSTANTS.strict_misfit
    else:
        return None
    if misfits[best] > max_misfit:
        return None
    center = (source["high"] + source["low"]) / 2
    radius = (source["high"] - source["low"]) / 2
    gain = 1 / scales[best].item()
    prefix = "" if counts.is_significant(counts.outside - counts.far) else "far_"
    return {
        "keep_low": source[f"{prefix}low"],
        "keep_high": source[f"{prefix}high"],
        "gain": gain,
        "offset": center - gain * (center + radius * offsets[best].item()),
        "accept_low": source["low"],
        "accept_high": source["high"],
    }


def find_sentinel(outside: Tensor, counts: Counts, source: Column) -> Plan | None:
    value = outside[len(outside) // 2].item()
    center = (source["low"] + source["high"]) / 2
    extreme = source["maximum" if value > center else "minimum"]
    if (
        source["far_low"] <= value <= source["far_high"]
        or abs(value - center) <= CONSTANTS.sentinel_margin * abs(extreme - center)
        or (value > source["high"] and counts.is_mostly_outside())
        or (outside == value).sum() < CONSTANTS.min_detached_proportion * len(outside)
    ):
        return None
    return {"keep_low": source["far_low"], "keep_high": source["far_high"], "has_sentinel": 1, "sentinel": value}


def _keeps_source_levels(finite: Tensor, source: Column, quantiles: Tensor) -> bool:
    if source["level_proportion"] <= 0.5:
        return False
    if not source["has_quantiles"]:
        return bool((finite == finite.floor()).all())
    is_close = (_normalize_cells(finite, source)[:, None] - quantiles).abs() <= CONSTANTS.level_tolerance
    return bool(2 * (is_close.sum(1) >= 2).sum() > source["level_proportion"] * len(finite))


def fit_realignment(sample: Tensor, source: Column, quantiles: Tensor) -> Plan | None:
    def compute_strength(deviation: float) -> float:
        return min(max(abs(deviation) / CONSTANTS.realign_tolerance - 1, 0), 1)

    mean, std = (moment.item() for moment in compute_robust_moments(sample[None]))
    if not math.isfinite(mean) or _keeps_source_levels(sample[sample.isfinite()], source, quantiles):
        return None
    is_inlier = (sample - mean).abs() < CONSTANTS.biweight_cutoff * std
    if sample.diff()[is_inlier[1:] & is_inlier[:-1]].square().mean() < CONSTANTS.sorted_step_ratio * 2 * std**2:
        return None
    gain = source["std"] / std if std > 0 else 1
    if not source["has_quantiles"]:
        gain = min(gain, CONSTANTS.max_unverified_gain)
    gain_strength = compute_strength(math.log(gain))
    shift_strength = compute_strength((source["mean"] - mean) / source["std"])
    if gain_strength == shift_strength == 0:
        return None
    gain **= gain_strength
    return {
        "keep_low": FLOAT32_MAX,
        "keep_high": -FLOAT32_MAX,
        "gain": gain,
        "offset": mean + shift_strength * (source["mean"] - mean) - gain * mean,
        "accept_low": -FLOAT32_MAX,
        "accept_high": FLOAT32_MAX,
    }


def fit_plan(sample: Tensor, counts: Counts, source: Column, quantiles: Tensor) -> tuple[Method, Plan]:
    method = Method.NONE
    plan = dict(IDENTITY_PLAN)
    outside = sample[sample.isfinite() & ((sample < source["low"]) | (sample > source["high"]))].sort().values
    if source["is_measurement"] and counts.is_significant(counts.outside) and len(outside) >= CONSTANTS.min_cell_count:
        if changes := fit_unit_error(outside, counts, source, quantiles):
            method = Method.RESCALE
        elif changes := find_sentinel(outside, counts, source):
            method = Method.SENTINEL
        plan |= changes or {}
    if plan["has_sentinel"]:
        sample = sample.where(sample != plan["sentinel"], math.nan)
    if source["is_realigned"] and (changes := fit_realignment(sample, source, quantiles)):
        return Method.REALIGN, plan | changes
    return method, plan


def update_column(cells: Tensor, source: Column, quantiles: Tensor, state: Column, precedes_output: bool) -> Column:
    """Returns one column's next state."""
    counts = count_cells(cells.double(), source)
    sample = cells[get_sample_rows(len(cells))]
    method, plan = fit_plan(sample.double(), counts, source, quantiles)

    serving_state = {**state, **plan} if precedes_output else state
    only_imputes = serving_state["keep_high"] == FLOAT32_MAX or state["overruled_row_count"] > 0
    received = cells if only_imputes else sample
    fields = {name: torch.tensor([value], dtype=torch.float64) for name, value in serving_state.items()}
    served = repair_cells(received[:, None], fields)[:, 0]
    weight = len(cells) / len(received)
    imputed_count = 0 if state["overruled_row_count"] > 0 else state["imputes_missing"] * counts.missing
    served_counts = counts if only_imputes else count_cells(served.double(), source, weight)

    min_missing_rate = (1 + source["missing_rate"]) / 2 if source["missing_rate"] > 0 else 0
    is_missing = counts.is_significant(counts.missing) and counts.missing > min_missing_rate * counts.rows
    has_cell_fault = method == Method.RESCALE or plan["has_sentinel"]
    is_broken = has_cell_fault or is_missing or (method == Method.NONE and counts.is_far_off())
    is_plan_new = only_imputes and state["overruled_row_count"] <= counts.rows
    has_fault = method != Method.NONE or is_missing or counts.is_significant(counts.outside)
    window = min(state["window_row_count"] + counts.rows, max(counts.rows, CONSTANTS.rate_window_row_count))
    rate_counts = {"missing_rate": counts.missing, "out_of_range_rate": counts.outside, "repaired_rate": imputed_count}
    return {
        **state,
        **plan,
        "overruled_row_count": max(state["overruled_row_count"] - counts.rows, 0) if has_fault else 0,
        "method": method,
        "is_out_of_range": counts.is_significant(counts.outside),
        "is_missing": is_missing,
        "is_broken": is_broken,
        "is_excluded": is_broken or served_counts.is_far_off(),
        "was_plan_late": is_plan_new and (has_cell_fault or (method == Method.REALIGN and counts.is_far_off())),
        "out_of_range_row_count": (state["out_of_range_row_count"] + counts.rows)
        * counts.is_significant(counts.outside),
        "may_cancel": method == Method.NONE and counts.may_be_fault() and source["is_relevant"],
        "rewritten_count": weight * int(((served != received) & received.isfinite()).sum()),
        "window_row_count": window,
        **{name: (state[name] * (window - counts.rows) + count) / window for name, count in rate_counts.items()},
    }


def withhold_repairs(state: Mapping[str, Tensor], row_count: int, precedes_output: bool) -> dict[str, Tensor]:
    """Drops the plan of each unit error that began together with a fault that has no plan."""
    is_recent = state["out_of_range_row_count"] - row_count <= CONSTANTS.onset_row_count
    is_unplanned = state["may_cancel"] > 0
    is_rescaled = state["method"] == Method.RESCALE
    is_withheld = is_rescaled & is_recent & (is_unplanned & is_recent).any()
    is_withheld |= (state["is_withheld"] * state["is_out_of_range"] > 0) & is_unplanned.any()
    is_dropped = is_rescaled & is_withheld
    rewritten_count = state["rewritten_count"].masked_fill(is_dropped & precedes_output, 0)
    was_plan_late = state["was_plan_late"].masked_fill(is_dropped, 0)
    return {
        **state,
        **{name: state[name].masked_fill(is_dropped, value) for name, value in IDENTITY_PLAN.items()},
        "method": state["method"].masked_fill(is_dropped, Method.NONE),
        "is_withheld": is_withheld.double(),
        "was_plan_late": was_plan_late,
        "step_weight": torch.full_like(was_plan_late, not was_plan_late.any()),
        "rewritten_count": rewritten_count,
        "repaired_rate": state["repaired_rate"] + rewritten_count / state["window_row_count"],
    }


def update_plan(
    columns: Tensor,
    source: Mapping[str, Tensor],
    quantiles: Tensor,
    state: Mapping[str, Tensor],
    precedes_output: bool = False,
) -> dict[str, Tensor]:
    """Detection on `columns` [n, c], without padding rows. Returns the next state."""

    def get_column(fields: Mapping[str, Tensor], index: int) -> Column:
        return {name: field[index].item() for name, field in fields.items()}

    updated = [
        update_column(cells, get_column(source, i), quantiles[i].double(), get_column(state, i), precedes_output)
        for i, cells in enumerate(columns.T)
    ]
    state = {name: torch.tensor([float(column[name]) for column in updated], dtype=torch.float64) for name in state}
    return withhold_repairs(state, len(columns), precedes_output)
