"""Replaces the tensors in the estimator's pickled state with bytes.

skops cannot restore a tensor, and multiprocessing passes one as a file descriptor, which a temporary tensor closes
before the child process starts.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch

PICKLE_VERSION = 3
_TENSOR_KEY = "__tensor__"


def encode_tensors(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return {_TENSOR_KEY: safetensors.torch.save({_TENSOR_KEY: value.detach().cpu().contiguous()})}
    return _map_items(encode_tensors, value)


def decode_tensors(value: Any) -> Any:
    if isinstance(value, dict) and _TENSOR_KEY in value:
        return safetensors.torch.load(value[_TENSOR_KEY])[_TENSOR_KEY].clone()
    return _map_items(decode_tensors, value)


def _map_items(convert: Callable[[Any], Any], value: Any) -> Any:
    """Apply `convert` to the items of a built-in container. Return any other `value` unchanged."""
    if type(value) in (dict, OrderedDict):
        return type(value)((key, convert(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(convert, value))
    return value
