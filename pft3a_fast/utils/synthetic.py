"""Logits and features with a chosen spectrum, for benchmarks and checks."""

import torch
from torch import Tensor


def synthetic(n: int, d: int, classes: int = 1, decay: float = 2.0, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Features whose covariance has eigenvalues i^-decay in a random basis. Uncertain rows are shifted."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(n, classes, generator=generator)
    rotation = torch.linalg.qr(torch.randn(d, d, generator=generator)).Q if d <= 1024 else None
    features = torch.randn(n, d, generator=generator) + 0.5 * (logits[:, :1].abs() < 1)
    features *= torch.arange(1, d + 1) ** (-decay / 2)
    if rotation is not None:
        return logits, features @ rotation
    waves = torch.fft.fft(features, norm="ortho")  # the Hartley transform is a rotation that needs no d x d matrix
    return logits, waves.real - waves.imag
