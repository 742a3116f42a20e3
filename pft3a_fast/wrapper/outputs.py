"""What a model returned, and the same structure with other logits."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor

from pft3a_fast.wrapper.pytree import LEAF, Leaves, flatten, unflatten
from pft3a_fast.wrapper.scores import OutputSpec, compute_log_probabilities


@dataclasses.dataclass(slots=True)
class Output:
    """A flattened model output."""

    leaves: Leaves
    treespec: Any

    @classmethod
    def from_value(cls, value: Any) -> Self:
        leaves: Leaves = {}
        return cls(leaves, flatten(value, leaves, "output"))

    def build(self, leaves: Iterable[Any] | None = None) -> Any:
        """Return the output's structure, filled with `leaves` if they are given."""
        return unflatten(self.treespec, iter(self.leaves.values() if leaves is None else leaves))


@dataclasses.dataclass(slots=True)
class ForwardResult(Output):
    """The output of one forward pass, read as logits and features."""

    logits: Tensor  # [n, K], contiguous; K = 1 is a single logit
    features: Tensor  # [n, d], contiguous; the logits again, if the head's input was not recorded
    spec: OutputSpec

    def build_output(self, logits: Tensor, probabilities: bool = False) -> Any:
        """Return the model's output, detached, with `logits` in place of its own; or its `probabilities` [n, K]."""
        if logits.requires_grad:
            logits = logits.detach()
        spec = self.spec
        scores = self.leaves[spec.score_name]
        if spec.is_plain_logits and logits.dtype is scores.dtype:
            if probabilities:
                return compute_log_probabilities(logits).exp()
            if self.treespec is LEAF:
                return logits if scores.ndim == 2 else logits.reshape_as(scores)
        leaves = {
            name: leaf.detach() if isinstance(leaf, Tensor) and leaf.requires_grad else leaf
            for name, leaf in self.leaves.items()
        }
        spec.write_logits(leaves, logits)
        return spec.compute_probabilities(leaves) if probabilities else self.build(leaves.values())
