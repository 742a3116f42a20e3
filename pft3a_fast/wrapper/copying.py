"""A copy of the caller's model that shares no state with it, and can be differentiated in evaluation mode."""

import copy
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pft3a_fast.utils.torch_private import COMPILED_MODULE, hook_tables


def unwrap_model(model: nn.Module) -> nn.Module:
    """Remove torch.compile and DistributedDataParallel wrappers, which hide layers and manage gradients."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap_model(model.module)
    inner = dict(model.named_children()).get(COMPILED_MODULE)
    return model if inner is None else unwrap_model(inner)


def strip_wrapper_names(name: str) -> str:
    """Return the name that a module or parameter has once compiled submodules are unwrapped."""
    return ".".join(part for part in name.split(".") if part != COMPILED_MODULE)


@torch.inference_mode(False)
def copy_model(model: nn.Module) -> nn.Module:
    """Return an unwrapped copy of `model` in evaluation mode."""
    model = _deep_copy_model(unwrap_model(model), {})
    for module in list(model.modules()):
        for name, child in module.named_children():
            if unwrap_model(child) is not child:
                setattr(module, name, unwrap_model(child))
        if isinstance(module, torch.fx.GraphModule):  # an exported module's own `train` and `eval` only raise
            for name in ("train", "eval"):
                vars(module).pop(name, None)
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN differentiates these only in training mode
            module.train()
            module.dropout = 0.0
    return model


def copy_module_with_model[Owner: nn.Module](owner: Owner, model: nn.Module, memo: dict[int, Any]) -> Owner:
    """Implement `owner.__deepcopy__` for a module that holds the caller's `model`."""
    _deep_copy_model(model, memo)
    clone = memo[id(owner)] = type(owner).__new__(type(owner))
    clone.__setstate__(copy.deepcopy(owner.__getstate__(), memo))
    return clone


def _deep_copy_model(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Extend `copy.deepcopy`, which leaves a hook or a `lambda x: self.layer(x)` calling the original."""
    with _DetachOnDeepCopy():
        initial_memo = dict(memo)
        try:
            clone = copy.deepcopy(model, memo)
        except TypeError:
            memo.clear()  # it holds incomplete copies
            memo |= initial_memo | {id(value): value for value in _find_uncopyable_attributes(model)}
            clone = copy.deepcopy(model, memo)
    for module in clone.modules():
        for table in (vars(module), *hook_tables(module)):
            for name, value in table.items():
                if isinstance(value, types.FunctionType):
                    table[name] = _rebind_references(value, memo)
    return clone


class _DetachOnDeepCopy(TorchFunctionMode):
    """Copies non-leaf tensors, such as a stored activation, which `copy.deepcopy` rejects."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _find_uncopyable_attributes(model: nn.Module) -> Iterator[Any]:
    """Yield values such as a lock or an open file, which the copy then shares."""
    for module in model.modules():
        for value in vars(module).values():
            try:
                copy.deepcopy(value, {id(part): part for part in (*model.modules(), *module.parameters(False))})
            except TypeError:
                yield value


def _rebind_references(value: Any, memo: dict[int, Any]) -> Any:
    """Return the copy of `value`; for a function or method, one that refers to the copies of its referents."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, types.MethodType) and id(value.__self__) in memo:
        return types.MethodType(value.__func__, memo[id(value.__self__)])
    if isinstance(value, types.FunctionType):
        memo[id(value)] = value  # ends the recursion for a function that refers to itself
        memo[id(value)] = _rebind_function(value, memo)
        return memo[id(value)]
    return value


def _rebind_function(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    def rebind_cell(cell: types.CellType) -> types.CellType:
        if cell == types.CellType():  # empty
            return cell
        contents = _rebind_references(cell.cell_contents, memo)
        return cell if contents is cell.cell_contents else types.CellType(contents)

    defaults = tuple(_rebind_references(default, memo) for default in function.__defaults__ or ())
    closure = tuple(map(rebind_cell, function.__closure__ or ()))
    originals = (*(function.__defaults__ or ()), *(function.__closure__ or ()))
    if all(new is old for new, old in zip((*defaults, *closure), originals, strict=True)):
        return function
    rebound = types.FunctionType(function.__code__, function.__globals__, None, defaults, closure)
    rebound.__kwdefaults__ = function.__kwdefaults__
    rebound.__dict__ = dict(vars(function))
    return rebound
