"""Supervised training with early stopping."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pft3a_fast.backbones.randomness import seed_generators
from pft3a_fast.utils.validation import check_integer
from pft3a_fast.wrapper import compute_log_probabilities

type Array = Tensor | np.ndarray

_HELD_OUT_PROPORTION = 0.1
_MIN_ROWS_TO_HOLD_OUT = 200  # fewer would leave too noisy a loss to stop on
_EVALUATION_BATCH_SIZE = 4096


class TrainingHistory(NamedTuple):
    validation_losses: list[float]  # mean cross-entropy after each epoch
    best_epoch: int  # index of the epoch whose weights were kept


@torch.inference_mode(False)
def train(
    model: nn.Module,
    x: Array,
    y: Array,
    *,
    seed: int = 0,
    validation: tuple[Array, Array] | tuple[Array, Array, Array | None] | None = None,
    sample_weight: Array | None = None,
    epochs: int = 100,
    early_stopping_epochs: int = 5,
    batch_size: int = 256,
    lr: float = 1e-3,
    weight_decay: float = 0.01,
    on_epoch: Callable[[float], object] | None = None,
) -> TrainingHistory:
    """Train `model` in place with AdamW on rows `x` [n, d] and class indices `y` [n], and keep the best epoch.

    Training stops after `early_stopping_epochs` epochs without a lower loss on `validation`. That defaults to a
    held-out tenth of the rows, or to the training rows if there are under 200. `on_epoch` receives each epoch's
    validation loss. `sample_weight` [n] scales each row's loss, as does a third entry of `validation`. The model is
    left in evaluation mode.
    """
    epochs = check_integer("epochs", epochs, minimum=1)
    early_stopping_epochs = check_integer("early_stopping_epochs", early_stopping_epochs, minimum=1)
    batch_size = check_integer("batch_size", batch_size, minimum=1)
    examples = _prepare_examples(model, x, y, sample_weight)
    with seed_generators(seed, examples[0].device):
        if validation is not None:
            held_out = _prepare_examples(model, *validation)
        else:
            held_out_indices, training_indices = _split_indices(len(examples[0]))
            held_out = [tensor[held_out_indices] for tensor in examples]
            examples = [tensor[training_indices] for tensor in examples]
        rows, labels, weights = examples

        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=weight_decay, fused=True)
        losses: list[float] = []
        best_epoch = 0
        for epoch in range(epochs):
            model.train()
            for indices in torch.randperm(len(rows)).tensor_split(math.ceil(len(rows) / batch_size)):
                _compute_row_losses(model, rows[indices], labels[indices], weights[indices]).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            losses.append(_compute_mean_loss(model.eval(), *held_out))
            if not math.isfinite(losses[-1]):
                raise ValueError(f"training diverged in epoch {epoch + 1}; standardise the columns, or lower lr={lr}")
            if on_epoch is not None:
                on_epoch(losses[-1])
            if epoch == 0 or losses[-1] < losses[best_epoch]:
                best_epoch = epoch
                best_weights = copy.deepcopy(model.state_dict())
            elif epoch - best_epoch >= early_stopping_epochs:
                break
    model.load_state_dict(best_weights)
    return TrainingHistory(losses, best_epoch)


def select_held_out_indices(row_count: int, seed: int) -> Tensor:
    """Return the indices of the rows that `train` validates on when it is given no `validation`."""
    with seed_generators(seed):
        return _split_indices(row_count)[0]


def _split_indices(row_count: int) -> Sequence[Tensor]:
    """Return the held-out indices and the training indices."""
    if row_count < _MIN_ROWS_TO_HOLD_OUT:
        return [torch.arange(row_count)] * 2
    return torch.randperm(row_count).tensor_split([int(_HELD_OUT_PROPORTION * row_count)])


def _convert_to_tensor(array: Array) -> Tensor:
    return array.detach() if isinstance(array, Tensor) else torch.from_numpy(np.array(array))


@torch.no_grad()
def _prepare_examples(model: nn.Module, x: Array, y: Array, sample_weight: Array | None = None) -> list[Tensor]:
    """Validate the rows, labels and weights, and return them on the model's device. The weights have mean 1."""
    parameter = next(model.parameters())
    rows = _convert_to_tensor(x)
    labels = _convert_to_tensor(y)
    if rows.ndim != 2 or not len(rows) or labels.shape != (len(rows),):
        raise ValueError(f"x must be [n, d] and y [n], with n > 0, got {list(rows.shape)} and {list(labels.shape)}")
    rows = rows.to(parameter)
    if not rows.isfinite().all():
        raise ValueError(f"x must be finite, but {int((~rows.isfinite()).any(1).sum())} of its rows are not")
    class_count = compute_log_probabilities(model.eval()(rows[:1])).shape[1]
    invalid_labels = labels[(labels != labels.long()) | (labels < 0) | (labels >= class_count)]
    if len(invalid_labels):
        raise ValueError(f"y must hold class indices from 0 to {class_count - 1}, got {invalid_labels[0].item()}")
    weights = torch.ones(len(rows)) if sample_weight is None else torch.as_tensor(sample_weight).double()
    if weights.shape != labels.shape or not (weights >= 0).all() or not 0 < weights.sum() < math.inf:
        raise ValueError(
            f"sample_weight must be {len(rows)} finite numbers, none negative and not all 0, got {weights}"
        )
    return [rows, labels.to(parameter.device, torch.long), (weights / weights.mean()).to(parameter)]


def _compute_row_losses(model: nn.Module, rows: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    return weights * F.nll_loss(compute_log_probabilities(model(rows)), labels, reduction="none")


@torch.no_grad()
def _compute_mean_loss(model: nn.Module, *examples: Tensor) -> float:
    batches = zip(*(tensor.split(_EVALUATION_BATCH_SIZE) for tensor in examples), strict=True)
    return torch.cat([_compute_row_losses(model, *batch) for batch in batches]).mean().item()
