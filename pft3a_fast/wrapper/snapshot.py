"""An adapter's current prediction function, as a module that can be exported."""

import contextlib
import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pft3a_fast.wrapper.calls import FlatCall, get_forward_signature
from pft3a_fast.wrapper.columns import ColumnLayout
from pft3a_fast.wrapper.inputs import is_dense
from pft3a_fast.wrapper.introspection import CallSpec
from pft3a_fast.wrapper.outputs import Output
from pft3a_fast.wrapper.pytree import unflatten
from pft3a_fast.wrapper.runner import ModelRunner
from pft3a_fast.wrapper.scores import OutputSpec


@torch.inference_mode(False)
def build_snapshot(
    runner: ModelRunner, layout: ColumnLayout | None, repairs: dict[str, nn.Module], scale: float, offset: Tensor | None
) -> "Snapshot":
    """Copy the arguments into a module whose logits are the model's times `scale`, plus `offset` [max(K, 2)].

    `repairs` maps an input's name to a module that repairs it. `layout` and `offset` are None before the first call.
    """
    runner = copy.deepcopy(runner).requires_grad_(False)
    runner.model.eval()
    floats = [tensor for tensor in (*runner.parameters(), *runner.buffers()) if tensor.is_floating_point()]
    prototype = floats[0] if floats else torch.empty(0, device="cpu" if offset is None else offset.device)
    if layout is not None and not runner.call_cache.call_specs:
        _inspect_positional_call(runner, layout, prototype)

    device = prototype.device
    repair_dtype = torch.float32 if device.type == "mps" else None  # MPS has no float64
    repairs = {name: copy.deepcopy(module).to(device, repair_dtype) for name, module in repairs.items()}
    dtype = torch.promote_types(prototype.dtype, torch.float32)
    offset = (torch.zeros(1) if offset is None else offset).to(device, dtype, copy=True)
    return Snapshot(runner, repairs, offset.new_tensor([scale]), offset).eval()


def _inspect_positional_call(runner: ModelRunner, layout: ColumnLayout, prototype: Tensor) -> None:
    """Inspect a call on zeros. An adapter that has only loaded its state has had no call, and export cannot inspect."""
    tensors = {}
    for name, shape, is_code in layout.inputs:
        if match := re.fullmatch(r"input\[(\d+)]", name):
            tensors[int(match[1])] = prototype.new_zeros(2, *shape, dtype=torch.long if is_code else prototype.dtype)
    args = tuple(tensors.get(index) for index in range(max(tensors, default=0) + 1))
    with contextlib.suppress(TypeError, ValueError):  # an export will then ask for a call
        runner.parse_call(args, {})


class Snapshot(nn.Module):
    """Called like the model. It repairs the inputs, runs the adapted weights and applies the correction."""

    scale: Tensor
    offset: Tensor

    def __init__(self, runner: ModelRunner, repairs: dict[str, nn.Module], scale: Tensor, offset: Tensor) -> None:
        super().__init__()
        self.network = runner
        self.repairs = nn.ModuleList(repairs.values())
        self._repaired_input_names = list(repairs)
        self.register_buffer("scale", scale)
        self.register_buffer("offset", offset)

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """A function with the model's signature, from which an export names the inputs and reads `dynamic_shapes`."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._compute_output(args, kwargs)[1].build()

        forward.__signature__ = get_forward_signature(self.network.model)  # type: ignore[attr-defined]
        return forward

    def predict_proba(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Return class probabilities [n, K]; [n, 2] for a single logit."""
        spec, output = self._compute_output(args, kwargs)
        return spec.compute_probabilities(output.leaves)

    def _compute_output(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[OutputSpec, Output]:
        """Never read the row count here: an export would specialize on it."""
        call = self.network.call_cache.bind_arguments(args, kwargs)
        call_spec = self._get_call_spec(call, args, kwargs)
        for name, repair in zip(self._repaired_input_names, self.repairs, strict=True):
            if name in call_spec.row_input_names and is_dense(call.leaves[name]):
                call.leaves[name] = repair(call.leaves[name])
        leaves = iter(call.leaves.values())
        args, kwargs = (unflatten(treespec, leaves) for treespec in call.treespec)
        output = Output.from_value(self.network.model(*args, **kwargs))
        logits = call_spec.output.compute_logits(output.leaves)
        offset = self.offset if logits.shape[1] > 1 else self.offset[-1:] - self.offset[:1]
        call_spec.output.write_logits(output.leaves, logits * self.scale + offset)
        return call_spec.output, output

    def _get_call_spec(self, call: FlatCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallSpec:
        cache = self.network.call_cache
        call_spec = cache.call_specs.get(call.key)
        if not (call_spec and call_spec.is_conclusive) and not call.is_traced:
            clone = copy.deepcopy(self.network)  # inspection would disturb other threads' passes, which hold no lock
            clone.parse_call(args, kwargs)
            cache.call_specs = clone.call_cache.call_specs
            call_spec = clone.call_cache.call_specs[call.key]
        if call_spec is None:
            raise TypeError("call the snapshot once on real rows, with these arguments, before you export it")
        return call_spec
