"""The dtype in which the operators compute."""

import contextlib

import torch
from torch import Tensor


def get_real_dtype(*tensors: Tensor) -> torch.dtype:
    """Return the dtype of arithmetic and results: float64 if one of `tensors` has it, and float32 otherwise."""
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in the operands' dtype, even under autocast."""
    device_type = left.device.type
    is_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    with torch.autocast(device_type, enabled=False) if is_autocast else contextlib.nullcontext():
        return left @ right
