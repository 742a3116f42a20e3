"""The base class of every adaptation method: the call, its lock, and the torch modes that it runs under."""

import copy
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self, SupportsIndex

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pft3a_fast.utils.modes import create_fork_safe_lock, inference_mode, run_locked, set_grad_enabled
from pft3a_fast.wrapper.calls import EXPORT_ERROR
from pft3a_fast.wrapper.copying import copy_module_with_model
from pft3a_fast.wrapper.inputs import Batch
from pft3a_fast.wrapper.runner import ModelRunner
from pft3a_fast.wrapper.scores import ScoreKind


class Adapter(nn.Module):
    """Called like the model that it wraps. A subclass implements `_predict_batch`, typically as

    result = self.network(batch)
    ...
    return result.build_output(adapted_logits, returns_probabilities)
    """

    def __init__(self, model: nn.Module, head: str | nn.Module | None = None, scores: ScoreKind | None = None) -> None:
        super().__init__()
        self.network = ModelRunner(model, head, scores)
        self._lock = create_fork_safe_lock()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, _reduce_by_value)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the model's output in its own structure, adapted and detached."""
        return self._run_call(args, kwargs, False)

    def predict_proba(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Adapt as a call does, and return class probabilities [n, K]; [n, 2] for a single logit."""
        return self._run_call(args, kwargs, True)

    def _predict_batch(self, batch: Batch, returns_probabilities: bool) -> Any:
        """Return the output for `batch`. Runs under the lock, with gradients enabled."""
        raise NotImplementedError

    def _prepare_inspection(self) -> None:
        """Prepare for the inspection passes of a new call signature, during which the weights must not change."""

    def _parse_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        return self.network.parse_call(args, kwargs, self._prepare_inspection)

    def _run_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], returns_probabilities: bool) -> Any:
        if is_dynamo_compiling():  # inside a compiled parent; tracing would turn the state into constants
            torch._dynamo.graph_break(msg=EXPORT_ERROR)  # an error under strict export or fullgraph=True
            return torch.compiler.disable(self._run_call)(args, kwargs, returns_probabilities)
        return self._run_exclusively(self._parse_and_predict, args, kwargs, returns_probabilities)

    def _parse_and_predict(self, args: tuple[Any, ...], kwargs: dict[str, Any], returns_probabilities: bool) -> Any:
        runner: Any = self._modules["network"]  # bypasses nn.Module.__getattr__, which is slow
        batch = runner.call_cache.parse_call(args, kwargs, self._prepare_inspection)
        return self._predict_batch(batch, returns_probabilities)

    def _run_exclusively[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(*args)`, called under the lock, outside inference mode and with gradients enabled."""
        if torch.is_inference_mode_enabled():
            with inference_mode(False):  # its destructor restores the mode after an interrupt
                return self._run_exclusively(function, *args)
        if not torch.is_grad_enabled():
            try:
                set_grad_enabled(True)
                return self._run_exclusively(function, *args)
            finally:
                set_grad_enabled(False)
        return run_locked(self._lock, _run_without_autocast_cache, function, args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy between two calls, and outside inference mode, whose tensors could not adapt."""
        return self._run_exclusively(copy_module_with_model, self, self.network.model, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Reduce a copy: pickle reads the tensors after this returns, when the next call may be running."""
        return object.__reduce_ex__(copy.deepcopy(self), protocol)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_lock": create_fork_safe_lock()})


def _run_without_autocast_cache[Result](function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    """The weights in autocast's cache would outlive an update."""
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        return function(*args)
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _reduce_by_value(adapter: Adapter) -> tuple[Callable[[bytes], Adapter], tuple[bytes]]:
    """Reduce for `multiprocessing`, which would pass the temporary copy's tensors as file descriptors that close."""
    return pickle.loads, (pickle.dumps(adapter),)
