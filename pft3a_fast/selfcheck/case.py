"""What a case of the self-check is, and how it makes its fixed inputs."""

from functools import partial

import torch
from torch import Tensor

Outputs = dict[str, Tensor]

# `case(device)` returns the kernels' outputs on that device, and `case(None)` those of the float64 reference.
Case = partial[Outputs]


def generate_noise(*shape: int) -> Tensor:
    """Return normal noise that depends only on `shape`. The global random state is not used."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32)


def prepare_input(tensor: Tensor, device: torch.device | None, dtype: torch.dtype = torch.float32) -> Tensor:
    """Round `tensor` to `dtype`, and copy it to `device`, or convert it to float64 for the reference."""
    rounded = tensor.to(dtype)
    return rounded.double() if device is None else rounded.to(device, copy=True)
