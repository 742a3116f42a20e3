"""Checks whether work can be captured, and whether its graph then computes the same."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pft3a_fast.utils.torch_private import TorchDispatchMode

_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNTAGGED_SYNCHRONIZING_OPERATORS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}
_INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPYING_OPERATORS = {"_to_copy", "copy_", "where"}  # the others take a CPU scalar by value
_REPLAY_TOLERANCE = 0.02  # of a result's norm: atomic additions, and 16-bit types, round differently from run to run


class NotCapturableError(RuntimeError):
    pass


class HostSyncGuard(TorchDispatchMode):
    """Raises on an operator that synchronizes the device, which would break a capture and name no cause.

    Unlike torch's sync debug mode, it acts on this thread alone. Under any dispatch mode some derivatives take other
    code, so a capture must run under it too.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        tensors = [argument for argument in args if isinstance(argument, Tensor)]
        if any(map(self.is_on_device, tensors)) and (cause := self._explain_synchronization(name, func, args)):
            raise NotCapturableError(f"it {cause} ({func})")
        result = func(*args, **(kwargs or {}))
        if name in _COPYING_OPERATORS and any(tensor.device != result.device for tensor in tensors):
            raise NotCapturableError(f"it copies a tensor between devices ({func})")
        return result

    def _explain_synchronization(self, name: str, func: Any, args: Sequence[Any]) -> str:
        if name == "lift_fresh":
            return "builds a tensor from Python values on each call, which a buffer would avoid"
        synchronizes = name in _UNTAGGED_SYNCHRONIZING_OPERATORS or not _SYNCHRONIZING_TAGS.isdisjoint(func.tags)
        if name in _INDEXING_OPERATORS:  # only a mask makes the work depend on the data
            indices = [index for index in args[1] if index is not None]
            if any(index.device != args[0].device for index in indices):
                return "indexes with a list or a CPU tensor, which a buffer would avoid"
            is_masked_fill = name != "index" and len(indices) == 1 and args[2].numel() == 1 and not args[2].is_cuda
            synchronizes = any(index.dtype == torch.bool for index in indices) and not is_masked_fill
        if name in ("masked_fill", "masked_fill_"):
            synchronizes = isinstance(args[2], Tensor) and self.is_on_device(args[2])
        return "reads a tensor's value on the host" if synchronizes else ""

    @staticmethod
    def is_on_device(tensor: Tensor) -> bool:
        return tensor.is_cuda


def check_row_dimension(outputs: dict[str, Any], padded_size: int) -> None:
    """Padding can be removed only from outputs with a row per example. A single row is never padded."""
    for name, output in outputs.items():
        if not isinstance(output, Tensor) or (padded_size > 1 and output.shape[:1] != (padded_size,)):
            raise NotCapturableError(f"its {name} does not have a row per example")


def check_row_independence(outputs: dict[str, Tensor], repadded_outputs: dict[str, Tensor]) -> None:
    """Both arguments are the outputs for one row, padded with different rows."""
    for name, output in outputs.items():
        tolerance = 0.05 if output.element_size() < 4 else 0.001
        if not torch.allclose(output[0].double(), repadded_outputs[name][0].double(), tolerance, tolerance, True):
            raise NotCapturableError(f"a row of its {name} depends on the other rows, so padding would change it")


def check_replay(replayed: Sequence[Tensor], eager: Sequence[Tensor], initial: Sequence[Tensor]) -> None:
    """Compare `replayed` with `eager`, relative to how far the eager run moved each tensor from `initial`."""
    if not all(map(_matches_eager_result, replayed, eager, initial)):
        raise NotCapturableError("a graph's first replay did not give what the eager step gives")


def _matches_eager_result(replayed: Tensor, eager: Tensor, initial: Tensor) -> bool:
    actual, expected, start = (t.detach().double().nan_to_num(1e30, 1e30, -1e30) for t in (replayed, eager, initial))
    error = (actual - expected).abs()
    change = (expected - start).where(eager.isfinite() & initial.isfinite(), 0)
    if eager.dtype == torch.float64:  # it may hold counts beside proportions, so each element has its own tolerance
        return bool((error <= _REPLAY_TOLERANCE * change.abs() + 1e-6).all())
    epsilon = torch.finfo(eager.dtype).eps if eager.is_floating_point() else 0
    return bool(error.norm() <= _REPLAY_TOLERANCE * change.norm() + epsilon * expected.where(change != 0, 0).norm())
