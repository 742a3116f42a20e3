"""The cases for the adapter's kernels: the paper's rule, the default correction and repair, and the weight update."""

from functools import partial

import torch
from torch import Tensor

from pft3a_fast import correction, reference
from pft3a_fast.backend import native
from pft3a_fast.correction.fields import PackedTensorViews
from pft3a_fast.reference import correction as reference_correction
from pft3a_fast.reference import repair as reference_repair
from pft3a_fast.repair import CellRepairer, SourceRanges
from pft3a_fast.selfcheck.case import Case, Outputs, generate_noise, prepare_input

Batch = tuple[Tensor, Tensor]  # input columns and logits, float32 on the CPU

_ZETA = 0.7


def run_paper_rule(
    device: torch.device | None, row_count: int, class_count: int, max_accuracy_cost: float | None = 0.01
) -> Outputs:
    """Run two steps. The kernels and the reference both get the reference's split."""
    is_label = torch.arange(row_count)[:, None] % max(class_count, 4) == torch.arange(class_count)
    batches = 1 + generate_noise(2, row_count, class_count) + 4 * is_label
    rule = reference.PaperRule(max_accuracy_cost)
    if device is not None:
        config = correction.CorrectionConfig.resolve(shift_test=False, max_accuracy_cost=max_accuracy_cost, zeta=_ZETA)
        corrector = correction.create_corrector(config, max(class_count, 2), 0, device, None)
    for batch in batches:
        split = reference.split(batch, batch, _ZETA)
        logits = prepare_input(batch, device)
        if device is None:
            corrected = logits + rule.step(logits, split.groups)
        else:
            corrector.update(corrector.compute_statistics(None, logits, None, split), logits)
            corrected = corrector.apply(logits)
    return {"correction": corrected.cpu() - batch}


def run_correction(
    device: torch.device | None,
    row_count: int,
    column_count: int,
    class_count: int,
    step_count: int,
    has_source_rows: bool = True,
) -> Outputs:
    """Run the default rule on batches with a label shift."""
    centers = generate_noise(class_count, column_count) * min(0.5, 2 / column_count**0.5)
    centers -= centers.mean(0)

    def generate_batch(labels: Tensor) -> Batch:
        columns = (centers[labels] + generate_noise(len(labels), column_count)).double()
        logits = columns @ centers.double().T - centers.square().sum(1) / 2
        return (columns / (1 + centers.square().mean(0)).sqrt()).float(), logits.float()

    source_labels = torch.arange(2 * row_count) % class_count
    source = correction.SourceStatistics.from_rows(*generate_batch(source_labels), labels=source_labels)
    config = correction.CorrectionConfig.resolve()
    state_device = device or torch.device("cpu")
    known = source if has_source_rows else None
    corrector = correction.ShiftCorrector(config, class_count, column_count, state_device, known)
    corrector.requires_update_first = False
    for step in range(step_count):
        indices = torch.arange(row_count + step)
        columns, logits = generate_batch((indices // 3 % class_count).masked_fill(indices % 3 != 0, 0))
        if device is None:
            corrected = _run_reference_step(corrector, columns, logits)
        else:
            device_logits = logits.to(device)
            corrector.update(corrector.compute_statistics(columns.to(device), device_logits), device_logits)
            corrected = corrector.apply(device_logits).cpu()
    field_names = ("mean", "hash_means", "shift", "misfit_ratio", "drift_scores", "verdict", "estimated_accuracy")
    return {name: corrector.state.views[name] for name in field_names} | {"correction": corrected - logits}


def _run_reference_step(corrector: correction.ShiftCorrector, columns: Tensor, logits: Tensor) -> Tensor:
    arrays = (corrector.source, corrector.state)
    statistics = PackedTensorViews(corrector.sizes, "statistics")
    corrected = torch.empty_like(logits)
    reference_correction.accumulate_statistics(*arrays, columns, logits, None, None, statistics)
    reference_correction.update_correction(*arrays, statistics, logits, None, corrector.max_cost, None)
    reference_correction.apply_correction(*arrays, logits, None, True, corrected)
    return corrected


def run_repair(device: torch.device | None, row_count: int, column_count: int) -> Outputs:
    """Plan and repair a batch whose first column is in a wrong unit, and whose last has a sentinel in some rows."""
    no_columns = torch.zeros(column_count, dtype=torch.bool)
    ranges = SourceRanges.from_rows(5 + generate_noise(2 * row_count, column_count), is_code=no_columns)
    columns = 5 + generate_noise(row_count, column_count)
    columns[:, 0] *= 100
    columns[::4, -1] = -999
    repairer = CellRepairer(ranges, no_columns, device or torch.device("cpu"))
    if device is None:
        source = ranges.fields | {"is_realigned": no_columns}
        state = reference_repair.update_plan(columns, source, ranges.quantiles, repairer.state_dict())
        repaired = reference_repair.repair_cells(columns, state)
    else:
        repairer.update_plan(columns.to(device))
        state = repairer.state_dict()
        repaired = repairer.repair_cells(columns.to(device))
    return {"method": state["method"], "gain": state["gain"], "repaired": repaired}


def run_weight_update(device: torch.device | None, tensor_count: int) -> Outputs:
    lr = 50.0
    pull = 0.25
    sizes = [9000, *range(1, tensor_count)]
    weights, gradient, source_weights = (prepare_input(row, device) for row in generate_noise(3, sum(sizes)))
    if device is None:
        return {"weights": (weights - lr * gradient / gradient.norm()).lerp(source_weights, pull)}
    gate = torch.ones(1, dtype=torch.float64, device=device)
    counters = gate.new_zeros(len(native.UPDATE_COUNTERS))
    values, gradients, sources = (list(vector.split(sizes)) for vector in (weights, gradient, source_weights))
    native.weight_update(values, gradients, sources, gate, None, lr, pull, counters)
    return {"weights": weights}


FIRST_USE_CASES: list[Case] = [
    partial(run_paper_rule, row_count=256, class_count=1),
    partial(run_paper_rule, row_count=256, class_count=20),
    partial(run_correction, row_count=512, column_count=12, class_count=3, step_count=2),
    partial(run_correction, row_count=1024, column_count=12, class_count=2, step_count=2, has_source_rows=False),
    partial(run_repair, row_count=512, column_count=5),
    partial(run_weight_update, tensor_count=3),
]

EXTENDED_CASES: list[Case] = [
    partial(run_paper_rule, row_count=9000, class_count=2),
    partial(run_paper_rule, row_count=1024, class_count=10),
    partial(run_paper_rule, row_count=1024, class_count=200),
    partial(run_correction, row_count=1024, column_count=40, class_count=2, step_count=7),
    partial(run_correction, row_count=2500, column_count=150, class_count=10, step_count=4),
    partial(run_correction, row_count=2500, column_count=150, class_count=10, step_count=4, has_source_rows=False),
    partial(run_repair, row_count=5000, column_count=70),
    partial(run_weight_update, tensor_count=150),
]
