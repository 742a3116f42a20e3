"""Observes and modifies the outputs of a model's linear layers, during one forward pass."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pft3a_fast.utils.torch_private import TorchDispatchMode, hook_tables

# Each returns a replacement for the output, or None.
type ModuleHook = Callable[[nn.Module, Any, Any], Any]  # (module, its first argument, its output)
type ProductHook = Callable[[int, bool, Tensor], Tensor | None]  # (index in the pass, is a convolution, output)

_HOOK_KEY = "pft3a"
_PRODUCTS = {"addmm", "mm", "bmm", "baddbmm", "mv", "addmv", "linear", "linear_dynamic", "linear_dynamic_fp16"}
_CONVOLUTIONS = {"convolution", "_convolution", "conv1d", "conv2d"}


def run_with_hook[Result](run_pass: Callable[[], Result], modules: Iterable[nn.Module], hook: ModuleHook) -> Result:
    """Call `run_pass` with `hook` as a forward hook of each of `modules`.

    `register_forward_hook` would leak the hook if a KeyboardInterrupt came before its handle was stored.
    """

    def forward_hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        return hook(module, args[0] if args else next(iter(kwargs.values()), None), output)

    tables: list[dict[Any, Any]] = []
    for _, hooks, hooks_with_kwargs in map(hook_tables, modules):
        tables += hooks_with_kwargs, hooks
    try:
        for table in tables:
            table[_HOOK_KEY] = forward_hook
        result = run_pass()
        while tables:  # inside `try`, so that the `finally` block completes an interrupted removal
            del tables[-1][_HOOK_KEY], tables[-1]
        return result
    finally:
        for table in tables:
            table.pop(_HOOK_KEY, None)


class ProductHookMode(TorchDispatchMode):
    """Calls `hook` on the matrix products that no module hook sees: exported, quantized and functional ones."""

    def __init__(self, hook: ProductHook) -> None:
        super().__init__()
        self._hook = hook
        self._product_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        if name not in _PRODUCTS and name not in _CONVOLUTIONS:
            return output
        self._product_count += 1
        replacement = self._hook(self._product_count, name in _CONVOLUTIONS, output)
        return output if replacement is None else replacement


def is_linear(module: nn.Module) -> bool:
    """Decide by the module's weight, since an ensemble's head is not an `nn.Linear`."""
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.ndim > 1 and not isinstance(module, nn.Embedding | nn.EmbeddingBag)


def is_convolution(module: nn.Module) -> bool:
    """Return whether the last linear layer in `module` is a convolution, whose channels are on axis 1."""
    layers = [layer for layer in module.modules() if is_linear(layer)]
    return bool(layers) and hasattr(layers[-1], "kernel_size")


def perturb_output(output: Any, even_offset: float, odd_offset: float, axis: int) -> Any:
    """Add the offsets to alternate units along `axis`. They grow with the index, as a softmax cancels equal ones."""
    if not isinstance(output, Tensor) or output.is_nested or not output.ndim:
        return output
    if output.is_quantized:
        values = perturb_output(output.dequantize(), even_offset, odd_offset, axis)
        return torch.quantize_per_tensor(values, output.q_scale(), output.q_zero_point(), output.dtype)
    indices = torch.arange(output.shape[axis], device=output.device)
    offsets = torch.where(indices % 2 == 0, even_offset, odd_offset) * (1 + indices / len(indices))
    return (output.nan_to_num().movedim(axis, -1) + offsets.to(output.dtype)).movedim(-1, axis).contiguous()
