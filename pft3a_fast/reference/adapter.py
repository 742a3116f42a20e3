"""The published step in plain, eager PyTorch: the tests' oracle and the benchmarks' baseline."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pft3a_fast.reference.objective import compute_objective_from_split, split
from pft3a_fast.reference.paper_rule import PaperRule


class PFT3A:
    """For a model of one tensor whose last `nn.Linear` makes its logits, on finite batches of 256 rows or more.

    `options` is the `.options` of a `pft3a_fast.PFT3A` with `shift_test=False`.
    """

    def __init__(self, model: nn.Module, options: Any) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_()
        self.options = options
        self.head = [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]
        self.source_weights = [weight.detach().clone() for weight in self.model.parameters()]
        self.rule = PaperRule(options.max_accuracy_cost)

    @torch.enable_grad()
    def __call__(self, x: Tensor) -> Tensor:
        options = self.options
        head_inputs: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
            logits = self.model(x)
        features = head_inputs[0]
        row_split = split(logits, features, options.zeta)
        correction = self.rule.step(logits.detach(), row_split.groups) if options.calibrate else 0
        if options.lr > 0:
            result = compute_objective_from_split(
                logits, features, row_split, options.subspace_dim, options.kl_weight, options.entropy_weight
            )
            self._update_weights(result.loss)
        return logits.detach() + correction

    def _update_weights(self, loss: Tensor) -> None:
        self.model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        with torch.no_grad():
            for weight, source_weight in zip(self.model.parameters(), self.source_weights, strict=True):
                if weight.grad is not None:
                    weight.sub_(weight.grad, alpha=self.options.lr)
                weight.lerp_(source_weight, self.options.pull)
