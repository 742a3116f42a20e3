"""CoTTA."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pft3a_fast.methods.base import ScoredBatch
from pft3a_fast.methods.gradient_based.base import GradientMethod, clone_as_parameters
from pft3a_fast.utils.tensors import copy_tensors
from pft3a_fast.utils.validation import check_integer, check_number
from pft3a_fast.wrapper import Batch


class CoTTA(GradientMethod):
    """Wang et al., 2022: a student learns from its own moving average, the teacher, whose logits are returned.

    If the source model's mean confidence is below `min_confidence`, the teacher averages over `augmentations` copies
    of the batch. `augment` transforms one input tensor; by default a cell takes another row's value with probability
    `swap_chance`. After each step, each weight is reset to the source's with probability `restore_chance`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float | None = None,
        teacher_decay: float = 0.999,
        restore_chance: float = 0.01,
        min_confidence: float = 0.92,
        augmentations: int = 32,
        swap_chance: float = 0.03,
        augment: Callable[[Tensor], Tensor] | None = None,
        seed: int = 0,
        **model_options: Any,
    ) -> None:
        super().__init__(model, "all", **model_options)
        self.lr = self._resolve_adam_lr(lr)
        self.teacher_decay = check_number("teacher_decay", teacher_decay, 0, 1)
        self.restore_chance = check_number("restore_chance", restore_chance, 0, 1)
        self.min_confidence = check_number("min_confidence", min_confidence, 0, 1)
        self.augmentations = check_integer("augmentations", augmentations, 1)
        self.swap_chance = check_number("swap_chance", swap_chance, 0, 1)
        self.augment = augment
        self.seed = seed
        self.teacher = clone_as_parameters(self.weights)
        self.reset()

    def _reset_state(self) -> None:
        super()._reset_state()
        copy_tensors(self.teacher, self.source_weights)
        self._generator = torch.Generator().manual_seed(self.seed)

    def _sample_mask(self, tensor: Tensor, probability: float) -> Tensor:
        return (torch.rand(tensor.shape, generator=self._generator) < probability).to(tensor.device)

    def _swap_cells(self, tensor: Tensor) -> Tensor:
        row_indices = torch.randint(len(tensor), tensor.shape, generator=self._generator).to(tensor.device)
        return torch.where(self._sample_mask(tensor, self.swap_chance), tensor.gather(0, row_indices), tensor)

    @torch.no_grad()
    def _compute_teacher_logits(self, batch: Batch) -> Tensor:
        confidence = self._score_batch(batch, self.source_weights).logits.softmax(1).amax(1).mean()
        if confidence >= self.min_confidence:
            return self._score_batch(batch, self.teacher).logits
        augmented_batches = (batch.map(self.augment or self._swap_cells) for _ in range(self.augmentations))
        return torch.stack([self._score_batch(each, self.teacher).logits for each in augmented_batches]).mean(0)

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        teacher_logits = self._compute_teacher_logits(scored.batch)
        self._minimize_loss(F.cross_entropy(scored.logits, teacher_logits.softmax(1)))
        with torch.no_grad():
            for teacher, student, source in zip(self.teacher, self.weights, self.source_weights, strict=True):
                teacher.lerp_(student, 1 - self.teacher_decay)
                student.copy_(torch.where(self._sample_mask(student, self.restore_chance), source, student))
        return teacher_logits
