"""Checks the operators' tensors, and decides whether a kernel takes them."""

import torch
from torch import Tensor

from pft3a_fast.backend import explain_missing_kernels, native, warn_reference_fallback
from pft3a_fast.utils.torch_private import mark_constant_when_compiled

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MAX_ROWS = native.MAX_ROWS
MAX_CLASSES = native.MAX_CLASSES
MAX_DIRECTIONS = native.MAX_DIRECTIONS
MAX_FEATURES = native.MAX_FEATURES
MAX_CUDA_MATRIX_SIZE = native.MAX_CUDA_MATRIX_SIZE


def check_tensor(
    name: str, tensor: Tensor, shape_text: str, ndim: int, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
) -> None:
    """Raise unless `tensor` is dense, with `ndim` dimensions and one of `dtypes`. `shape_text` is for the message."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}")
    if tensor.ndim != ndim:
        raise ValueError(f"{name} must have shape {shape_text}, got {list(tensor.shape)}")
    if ndim == 2 and tensor.shape[1] == 0:
        raise ValueError(f"{name} must have at least one column, got shape {list(tensor.shape)}")


def check_device_and_rows(name: str, tensor: Tensor, other_name: str, other: Tensor, row_count: int) -> None:
    """Raise unless `tensor` is on the device of `other`, and has the `row_count` rows that `other` requires."""
    if tensor.device != other.device:
        raise ValueError(f"{name} must be on {other.device} like {other_name}, got {tensor.device}")
    if tensor.shape[0] != row_count:
        raise ValueError(
            f"{name} must have {row_count} rows to match {other_name} of shape {list(other.shape)}, "
            f"got shape {list(tensor.shape)}"
        )


def check_masked_rows(x: Tensor, mask: Tensor) -> None:
    check_tensor("x", x, "[n, d]", 2)
    check_tensor("mask", mask, "[n]", 1, (torch.bool,))
    check_device_and_rows("mask", mask, "x", x, x.shape[0])


def check_logits(logits: Tensor) -> None:
    check_tensor("logits", logits, "[n] or [n, K]", 2)


def unsqueeze_single_logit(logits: Tensor) -> Tensor:
    """Return `logits` of shape `[n]` as `[n, 1]`, and anything else unchanged."""
    return logits.unsqueeze(1) if isinstance(logits, Tensor) and logits.ndim == 1 else logits


def has_kernel(
    tensor: Tensor, *, feature_count: int = 1, class_count: int = 1, direction_count: int = 1, matrix_size: int = 1
) -> bool:
    """Return whether a kernel takes `tensor` at these sizes. If none does, warn once that the reference runs."""
    exceeded_limit = ""
    if tensor.shape[0] > MAX_ROWS:
        exceeded_limit = f"the kernels take at most {MAX_ROWS} rows"
    elif matrix_size > MAX_CUDA_MATRIX_SIZE and not tensor.is_cpu:
        exceeded_limit = f"the CUDA kernels decompose matrices of at most {MAX_CUDA_MATRIX_SIZE} rows"
    elif feature_count > MAX_FEATURES:
        exceeded_limit = f"the kernels take at most {MAX_FEATURES} features"
    elif class_count > MAX_CLASSES:
        exceeded_limit = f"the kernels take at most {MAX_CLASSES} classes"
    elif direction_count > MAX_DIRECTIONS:
        exceeded_limit = f"the kernels take at most {MAX_DIRECTIONS} directions"
    return tensor.is_meta or _has_kernel_or_warn(tensor.device, tensor.dtype, exceeded_limit)


@mark_constant_when_compiled
def _has_kernel_or_warn(device: torch.device, dtype: torch.dtype, exceeded_limit: str) -> bool:
    reason = explain_missing_kernels(device, dtype) or exceeded_limit
    if reason:
        warn_reference_fallback(reason)
    return not reason
