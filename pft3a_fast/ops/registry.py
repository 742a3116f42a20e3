"""Makes a native kernel a differentiable operator in `torch.ops.pft3a_fast`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pft3a_fast.utils.torch_private import get_private

_library = torch.library.Library("pft3a_fast", "DEF")
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, float, int, bool))

# If torch drops one of these, its fallback is true, and every call goes through the registered operator.
_is_in_transform = get_private("torch._C._are_functorch_transforms_active", lambda: True)
_is_in_dispatch_mode = get_private("torch._C._len_torch_dispatch_stack", lambda: True)
_is_in_trace = get_private("torch._C._is_tracing", lambda: True)
_forward_ad_globals = vars(torch.autograd.forward_ad)


def is_plain_eager(inputs: tuple[Any, ...]) -> bool:
    """Return whether only autograd observes a call on `inputs`: no compiler, transform, mode or tensor subclass.

    `inputs[0]` must be a tensor.
    """
    if is_compiling() or _is_in_transform() or _is_in_dispatch_mode() or _is_in_trace():
        return False
    return _PLAIN_TYPES.issuperset(map(type, inputs)) and not inputs[0].is_meta


def allocate_gradient(tensor: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _reject_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError("pft3a_fast.ops has first derivatives only; it cannot differentiate its own backward pass")


def _save_nothing(ctx: Any, inputs: tuple, output: Any) -> None:
    pass


def _create_autograd_function(name: str, generate_vmap_rule: bool, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    class_name = name.title().replace("_", "")
    return type(class_name, (torch.autograd.Function,), {"generate_vmap_rule": generate_vmap_rule, **members})


def define_operator(
    schema: str,
    allocate: Callable[..., Any],
    fill: Callable[..., Any],
    save: Callable[..., Any] = _save_nothing,
    backward: Callable[..., Any] = _reject_second_derivative,
    constant_count: int = 0,
) -> Callable[..., Any]:
    """Register an operator, and return the fastest way to call it.

    Args:
        schema: the operator's signature, as for `torch.library.define`.
        allocate: `allocate(*inputs)` returns the uninitialized outputs. It is the fake kernel too.
        fill: `fill(*inputs, *outputs)` writes the outputs.
        save: the `setup_context` of `torch.library.register_autograd`.
        backward: the `backward` of `torch.library.register_autograd`.
        constant_count: how many trailing outputs have no gradient. `backward` must ignore the arguments for them.
    """
    name = schema.partition("(")[0]
    output_count = schema.partition("->")[2].count("Tensor")
    is_differentiable = constant_count < output_count

    def run_kernel(*inputs: Any) -> Any:
        output = allocate(*inputs)
        if output_count > 1:
            fill(*inputs, *output)
        else:
            fill(*inputs, output)
        return output

    def run_eager_forward(ctx: Any, *inputs: Any) -> Any:
        output = run_kernel(*inputs)
        save(ctx, inputs, output)
        # Autograd spends time on every tensor that it is given, and does not look inside a nested tuple.
        return (*output[:-constant_count], output[-constant_count:]) if constant_count else output

    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        save(ctx, inputs, output)
        if constant_count:
            ctx.mark_non_differentiable(*output[-constant_count:])

    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run_kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pft3a_fast::{name}", allocate, lib=_library)
    torch.library.register_autograd(f"pft3a_fast::{name}", backward, setup_context=setup_context, lib=_library)
    registered_operator = getattr(torch.ops.pft3a_fast, name).default
    eager_function = _create_autograd_function(name, False, forward=run_eager_forward, backward=backward)
    # torch.func needs this slower form. With the registered operator alone, its jvp would return zeros.
    transformable_function = _create_autograd_function(
        name, True, forward=lambda *inputs: registered_operator(*inputs), setup_context=setup_context, backward=backward
    )

    # The dispatcher's two calls into Python cost more than a small kernel, so plain eager calls bypass it.
    def call_operator(*inputs: Any) -> Any:
        if not is_plain_eager(inputs):
            if not is_compiling() and _is_in_transform():
                return transformable_function.apply(*inputs)
            return registered_operator(*inputs)
        if is_differentiable and _needs_autograd(inputs):
            output = eager_function.apply(*inputs)
            return output[:-1] + output[-1] if constant_count else output
        return run_kernel(*inputs)

    return call_operator


def _needs_autograd(inputs: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        for value in inputs:
            if getattr(value, "requires_grad", False):
                return True
    # An autograd function rejects a forward-mode tangent, which the bare kernel would drop.
    return _forward_ad_globals.get("_current_level", 0) >= 0
