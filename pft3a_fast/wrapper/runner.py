"""A private copy of the caller's model, read as logits and features."""

import typing
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from pft3a_fast.utils.modes import set_grad_enabled
from pft3a_fast.wrapper.calls import CallSpecCache, InspectionCallback
from pft3a_fast.wrapper.copying import copy_model, copy_module_with_model, strip_wrapper_names, unwrap_model
from pft3a_fast.wrapper.inputs import Batch, TensorTransform, is_dense
from pft3a_fast.wrapper.introspection import PROBE_ROW_COUNT, ModelInspector, select_probe_rows
from pft3a_fast.wrapper.layers import is_convolution, run_with_hook
from pft3a_fast.wrapper.outputs import ForwardResult, Output
from pft3a_fast.wrapper.pytree import Leaves, flatten
from pft3a_fast.wrapper.scores import ScoreKind


class ModelRunner(nn.Module):
    """Runs a copy of `model`, which stays in evaluation mode, on the batches that `parse_call` returns."""

    def __init__(self, model: nn.Module, head: str | nn.Module | None = None, scores: ScoreKind | None = None) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{_suggest_module(model)}")
        if scores not in (None, *typing.get_args(ScoreKind)):
            raise ValueError(f"scores must be None or one of {typing.get_args(ScoreKind)}, got {scores!r}")
        self.model = copy_model(model)
        self.head = None if head is None else _resolve_head_name(model, head)
        self.scores = scores
        self.inspector = ModelInspector(self.model, self.head, self.scores)
        self.call_cache = CallSpecCache(self.inspector)

    def parse_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], before_inspection: InspectionCallback | None = None
    ) -> Batch:
        """Return the call's batch. `before_inspection` is called first if the model has not had such a call."""
        return self.call_cache.parse_call(args, kwargs, before_inspection)

    def forward(self, batch: Batch) -> ForwardResult:
        """Run the model, with the head's features, and an autograd graph if gradients are enabled."""
        return self.run_model(batch, None if batch.spec.non_trainable_reason else ())

    def run_model(self, batch: Batch, weights: Iterable[Tensor] | None = None) -> ForwardResult:
        """Compute the logits. Given `weights`, also record the features and, if gradients are enabled, a graph."""
        if weights is not None and batch.spec.head_name is not None:
            for weight in weights:  # serving code often calls requires_grad_(False) on the module that it is given
                weight.requires_grad = True
            return self._run_with_features(batch, self.model.get_submodule(batch.spec.head_name))
        was_grad_enabled = torch.is_grad_enabled()
        try:
            set_grad_enabled(False)
            return self._run_forward(batch)
        finally:
            set_grad_enabled(was_grad_enabled)

    def predict_empty_batch(self, batch: Batch, probabilities: bool = False) -> Any:
        """Return the output for a batch of no rows, on which any model that calls `view(n, -1)` fails."""
        result = self.run_model(select_probe_rows(batch) if batch.is_separable else batch)
        output = Output.from_value(result.build_output(result.logits, probabilities))
        leaves = output.leaves.values()
        return output.build(leaf[:0] if is_dense(leaf) and len(leaf) == PROBE_ROW_COUNT else leaf for leaf in leaves)

    def _run_forward(self, batch: Batch) -> ForwardResult:
        model: Any = self._modules["model"]  # bypasses nn.Module.__getattr__, which is slow
        leaves: Leaves = {}
        treespec = flatten(batch.call_model(model, self.inspector.prepare_input), leaves, "output")
        spec = batch.spec
        if not batch.is_separable:  # its signature does not cover all of its inputs
            spec.check_class_count(leaves)
        logits = leaves[spec.score_name]
        if not spec.is_plain_logits or logits.ndim != 2:
            logits = spec.compute_logits(leaves)
        if not logits.is_contiguous():
            logits = logits.contiguous()
        return ForwardResult(leaves, treespec, logits, logits, spec)

    def _run_with_features(self, batch: Batch, head: nn.Module) -> ForwardResult:
        recorded: list[Tensor] = []

        def record_features(_head: nn.Module, head_input: Any, _output: Any) -> None:
            if is_dense(head_input):
                features = _pool_features(head_input, head)
                if features.shape[0] == batch.row_count:  # the head may also be called on a subset of the rows
                    recorded.append(features)

        result = run_with_hook(lambda: self._run_forward(batch), [head], record_features)
        if recorded:
            result.features = (recorded[0] if len(recorded) == 1 else torch.stack(recorded).mean(0)).contiguous()
        return result

    def train(self, mode: bool = True) -> Self:
        return self

    def _apply(self, fn: TensorTransform, recurse: bool = True) -> Self:
        self.call_cache.invalidate_signatures()
        self.call_cache.last_accepted_inputs = ""
        return super()._apply(fn, recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy_module_with_model(self, self.model, memo)


def _pool_features(head_input: Tensor, head: nn.Module) -> Tensor:
    """Return [n, d]: the mean over an ensemble's members, or over a convolution's positions."""
    if head_input.ndim < 3:
        return head_input if head_input.ndim == 2 else head_input[None]
    return head_input.flatten(2).mean(2) if is_convolution(head) else head_input.flatten(1, -2).mean(1)


def _suggest_module(model: object) -> str:
    """Return the end of the error message for a `model` that is not a module."""
    for name in ("module_", "model"):
        if isinstance(getattr(model, name, None), nn.Module):
            return f"; pass its .{name}"
    if isinstance(model, torch.export.ExportedProgram):
        return "; pass its .module()"
    if hasattr(type(model), "predict_proba"):
        return "; pass any other classifier to pft3a_fast.sklearn.PFT3AClassifier(model=...)"
    return ""


def _resolve_head_name(model: nn.Module, head: str | nn.Module) -> str:
    """Return the name that `head` has in the unwrapped copy of `model`."""
    modules = {strip_wrapper_names(name): module for name, module in unwrap_model(model).named_modules()}
    if isinstance(head, str) and head in modules:
        return head
    head_module = dict(model.named_modules()).get(head) if isinstance(head, str) else head
    for name, module in modules.items():
        if isinstance(head_module, nn.Module) and module is unwrap_model(head_module):
            return name
    raise ValueError(f"head must be a module of the model or its name, such as {list(modules)[-1]!r}, got {head!r}")
