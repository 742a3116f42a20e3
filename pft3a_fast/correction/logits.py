"""Reads logits and labels outside the kernels, with the kernels' conventions."""

from typing import Any

import torch
from torch import Tensor


def expand_logits(logits: Tensor) -> Tensor:
    """Return float64 logits [n, K] on the CPU. A single logit l stands for (0, l), and must be finite."""
    logits = logits.detach().cpu().double()
    return logits if logits.shape[1] > 1 else torch.cat([0 * logits, logits], 1)


def find_finite_rows(logits: Tensor) -> Tensor:
    """Return a mask of the rows that can be used. A masked class, of -inf, leaves its row finite."""
    return logits.isfinite().any(-1) & (logits < torch.inf).all(-1)


def check_labels(name: str, labels: Any, row_count: int, class_count: int) -> Tensor:
    """Return `labels` as int64 [row_count] on the CPU, or raise a `ValueError` that names the argument `name`."""
    message = f"{name} must be {row_count} class indices from 0 to {class_count - 1}, one for each row"
    try:
        if not isinstance(labels, Tensor):
            labels = torch.tensor(labels.tolist() if hasattr(labels, "tolist") else labels, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{message}, got {labels!r:.60}") from error
    values = labels.detach().cpu().double()
    if values.shape not in ((row_count,), (row_count, 1)) and (row_count, values.ndim) != (1, 0):
        raise ValueError(f"{message}, got shape {list(values.shape)}")
    values = values.reshape(row_count)
    if invalid_rows := (values != values.round().clamp(0, class_count - 1)).nonzero()[:, 0].tolist():
        raise ValueError(f"{message}, got {values[invalid_rows[0]].item():g} in row {invalid_rows[0]}")
    return values.long()
