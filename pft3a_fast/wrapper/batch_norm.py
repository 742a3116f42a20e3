"""Reads the source moments of the input columns from a BatchNorm layer that normalizes them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pft3a_fast.wrapper.columns import ColumnLayout
from pft3a_fast.wrapper.inputs import Batch, is_dense
from pft3a_fast.wrapper.introspection import PROBE_ROW_COUNT, select_probe_rows
from pft3a_fast.wrapper.layers import run_with_hook
from pft3a_fast.wrapper.runner import ModelRunner

_MAX_INITIAL_WEIGHT = 0.01  # of the initial statistics (0, 1) in the running ones; above it, a layer is untrained
_MAX_JITTER = 0.4  # category codes stored as floats still round and truncate to the same code


@torch.inference_mode(False)
@torch.no_grad()
def find_input_batch_norm(runner: ModelRunner, batch: Batch) -> tuple[Tensor, Tensor] | None:
    """Return the running mean and variance of each column of `ColumnLayout.from_batch(batch)`.

    Both are float64 [column_count] on the CPU. They are NaN for integer codes, and for a column that no trained
    `BatchNorm1d` reads unchanged. If that is true of every column, return None. This runs one forward pass.
    """
    layers = [module for module in runner.model.modules() if _get_initial_weight(module) <= _MAX_INITIAL_WEIGHT]
    if not layers:
        return None
    layout = ColumnLayout.from_batch(batch)
    probe = _add_jitter(select_probe_rows(batch) if batch.is_separable else batch, layout)
    float_columns = layout.read_columns(probe)[:, : int((~layout.codes).sum())]
    channels: dict[tuple[float, ...], tuple[float, float]] = {}  # a channel's input values -> its mean and variance

    def record_channels(layer: nn.Module, layer_input: Any, _output: Any) -> None:
        if is_dense(layer_input) and layer_input.ndim == 2:
            for values, moments in zip(_list_column_values(layer_input), _list_moments(layer), strict=True):
                channels.setdefault(values, moments)

    try:
        run_with_hook(lambda: runner.inspector.run_probe(probe), layers, record_channels)
    except Exception:  # the model validates its input values, and rejects the jitter
        return None
    moments = torch.full((2, layout.column_count), math.nan, dtype=torch.float64, device="cpu")
    for index, values in enumerate(_list_column_values(float_columns)):
        if values and values in channels:
            moments[0, index], moments[1, index] = channels[values]
    return None if moments.isnan().all() else (moments[0], moments[1])


def _get_initial_weight(module: Any) -> float:
    """Return the weight of the initial values in the running statistics of `module`; 1 if it has none."""
    if not isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm) or not module.num_batches_tracked:
        return 1.0
    return 0.0 if module.momentum is None else (1 - module.momentum) ** int(module.num_batches_tracked)


def _list_moments(layer: Any) -> list[tuple[float, float]]:
    """Return each channel's running mean and variance, without the contribution of their initial values."""
    initial_weight = _get_initial_weight(layer)
    means = layer.running_mean.cpu().double() / (1 - initial_weight)
    variances = (layer.running_var.cpu().double() - initial_weight).clamp_min(0) / (1 - initial_weight)
    return list(zip(means.tolist(), variances.tolist(), strict=True))


def _add_jitter(batch: Batch, layout: ColumnLayout) -> Batch:
    """Make the columns finite and distinct, so that a column's values identify it even if the rows are all zero."""
    columns = layout.read_columns(batch).nan_to_num(0, 0, 0)
    jitter = _MAX_JITTER * torch.rand(columns.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return layout.write_columns(batch, columns + jitter.to(columns))


def _list_column_values(matrix: Tensor) -> list[tuple[float, ...]]:
    return list(map(tuple, matrix[:PROBE_ROW_COUNT].float().T.tolist()))
