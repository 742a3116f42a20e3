"""The base class of the methods that take gradient steps."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from pft3a_fast.methods.base import PeerMethod, ScoredBatch
from pft3a_fast.utils.tensors import copy_tensors
from pft3a_fast.utils.validation import check_number
from pft3a_fast.wrapper import Batch

type ParameterSet = Literal["norm", "all"]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (*_BATCH_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_MIN_ROW_COUNT_FOR_STATISTICS = 16  # fewer rows are normalized with the source's statistics
_DEFAULT_ADAM_LR = {"norm": 1e-3, "all": 1e-4}  # the published rate for norm layers, and a tenth of it


class GradientMethod(PeerMethod):
    """Adapts the scale and shift of the norm layers, or all parameters: by default, all only if there is no such layer.

    Dropout is off. BatchNorm uses each batch's own statistics, if `batch_statistics` is set.
    """

    needs_gradients = True
    needs_features = True
    batch_statistics = True
    lr: float

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, parameters: ParameterSet | None = None, **model_options: Any) -> None:
        super().__init__(model, **model_options)
        norms = [module for module in self.network.modules() if isinstance(module, _NORMS)]
        norm_weight_ids = {id(weight) for module in norms for weight in module.parameters()}
        self.parameter_set = parameters or ("norm" if norm_weight_ids else "all")
        if self.parameter_set not in ("norm", "all"):
            raise ValueError(f"parameters must be 'norm', 'all' or None, got {parameters!r}")
        self.weights: list[Any] = [
            weight
            for weight in self.network.requires_grad_(False).parameters()
            if weight.is_floating_point() and (self.parameter_set == "all" or id(weight) in norm_weight_ids)
        ]
        if not self.weights:
            raise ValueError(f"parameters={self.parameter_set!r} selects none of the model's parameters")
        self.adapted = nn.Module()  # its buffers are the source values of `weights`
        for index, weight in enumerate(self.weights):
            weight.data = weight.data.contiguous()
            self.adapted.register_buffer(str(index), weight.detach().clone())
        # Each attribute that holds a weight, once: functional_call's own tying fails on a module with two names.
        indices = {id(weight): index for index, weight in enumerate(self.weights)}
        self._weight_indices = {
            name: indices[id(weight)]
            for prefix, module in self.network.named_modules()
            for name, weight in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if id(weight) in indices
        }
        self._batch_norms = [norm for norm in norms if self.batch_statistics and isinstance(norm, _BATCH_NORMS)]
        for norm in self._batch_norms:
            norm.track_running_stats = False  # they are still used in evaluation mode, but never updated

    @property
    def source_weights(self) -> list[Tensor]:
        return list(self.adapted.buffers())

    def diagnostics(self) -> dict[str, Any]:
        return super().diagnostics() | {"parameters": self.parameter_set, "steps": self._step_count}

    def _create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.weights, self.lr)

    def _resolve_adam_lr(self, lr: float | None) -> float:
        return _DEFAULT_ADAM_LR[self.parameter_set] if lr is None else check_number("lr", lr, 0)

    def _reset_state(self) -> None:
        self._step_count = 0
        self._reset_weights()

    def _reset_weights(self) -> None:
        copy_tensors(self.weights, self.source_weights)
        for weight in self.weights:
            weight.requires_grad = True
        self._optimizer = self._create_optimizer()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for weight, state in self._optimizer.state.items():
            for name in state.keys() - {"step"}:
                state[name] = state[name].to(weight)
        return self

    def _adapt_chunk(self, scored: ScoredBatch, is_whole_batch: bool) -> Tensor:
        if (dtype := self.weights[0].dtype).itemsize < 4:
            raise ValueError(f"the model's weights must be float32 or float64 to take such small steps, got {dtype}")
        if self._batch_norms or not is_whole_batch:  # a non-finite row in the graph would make every gradient NaN
            scored = self._score_batch(scored.batch)
        return self._adapt_batch(scored)

    def _score_batch(self, batch: Batch, weights: Iterable[Tensor] | None = None) -> ScoredBatch:
        """Run the model with its current weights, or with `weights` in their place."""
        autocast = torch.autocast(batch.device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None)
        with self._use_batch_statistics(batch), autocast:
            if weights is None:
                return ScoredBatch.from_result(batch, self.network(batch))
            weights = list(weights)
            replacements = {name: weights[index] for name, index in self._weight_indices.items()}
            result = torch.func.functional_call(self.network, replacements, (batch,), tie_weights=False)
            return ScoredBatch.from_result(batch, result)

    @contextlib.contextmanager
    def _use_batch_statistics(self, batch: Batch) -> Iterator[None]:
        try:
            for norm in self._batch_norms:
                norm.train(batch.row_count >= _MIN_ROW_COUNT_FOR_STATISTICS)
            yield
        finally:
            for norm in self._batch_norms:
                norm.eval()

    def _minimize_loss(self, loss: Tensor) -> None:
        """Take one optimizer step, unless a gradient is not finite."""
        weights = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        gradients = compute_dense_gradients(loss, weights)
        if not compute_total_norm(gradients).isfinite():
            return
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._step_count += 1


def compute_entropy(logits: Tensor) -> Tensor:
    """Map finite logits [n, K] to each row's entropy [n]."""
    log_probabilities = logits.log_softmax(1)
    return -(log_probabilities.exp() * log_probabilities).sum(1)


def compute_dense_gradients(loss: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return a gradient for each of `weights`; zero if `loss` does not depend on it."""
    if not loss.requires_grad:
        return [torch.zeros_like(weight) for weight in weights]
    return [gradient.to_dense() for gradient in torch.autograd.grad(loss, weights, materialize_grads=True)]


def compute_total_norm(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.norm() for tensor in tensors]).norm()


@torch.inference_mode(False)
def clone_as_parameters(tensors: Iterable[Tensor], requires_grad: bool = False) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(tensor.detach().clone(), requires_grad) for tensor in tensors)
