"""The cases for the kernels of `ops`."""

import math
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from pft3a_fast import ops, reference
from pft3a_fast.selfcheck.case import Case, Outputs, generate_noise, prepare_input


def _select_module(device: torch.device | None) -> ModuleType:
    return reference if device is None else ops


def _generate_batch(row_count: int, width: int, class_count: int) -> tuple[Tensor, Tensor]:
    """Return logits, and features whose top eigenvalues are far enough apart that rounding cannot mix directions."""
    logits = 2 * generate_noise(row_count, class_count)
    if class_count > 2:
        logits[::3, 1] = -math.inf
    is_uncertain = logits[:, :1].abs() < 1
    scales = 0.7 ** torch.arange(16.0, dtype=torch.float32)
    factors = (generate_noise(row_count, 16) + 0.5 * is_uncertain.float()) * scales
    return logits, 1 + factors @ generate_noise(16, width) + 0.05 * generate_noise(row_count, width)


def run_objective(
    device: torch.device | None,
    row_count: int,
    width: int,
    class_count: int = 1,
    subspace_dim: int | None = 5,
    dtype: torch.dtype = torch.float32,
) -> Outputs:
    logits, features = _generate_batch(row_count, width, class_count)
    features[7, 0] = math.nan
    inputs = [prepare_input(tensor, device, dtype).requires_grad_() for tensor in (logits, features)]
    result = _select_module(device).objective(*inputs, subspace_dim=subspace_dim)
    grad_logits, grad_features = torch.autograd.grad(result.loss, inputs)
    outputs = {name: getattr(result, name) for name in ("loss", "entropy", "groups", "eigenvalues")}
    return outputs | {"grad_logits": grad_logits, "grad_features": grad_features}


def run_single_operators(device: torch.device | None, row_count: int, width: int) -> Outputs:
    """Omits the gradients that are torch's own matrix products, whose precision the user may have lowered."""
    batch = _generate_batch(row_count, width, 3)
    logits, features = (prepare_input(tensor, device).requires_grad_() for tensor in batch)
    module = _select_module(device)
    entropy = module.entropy(logits)
    threshold, mask = module.percentile_threshold(entropy, 0.7)
    mean, covariance = module.masked_moments(features.detach(), mask)
    values, vectors = module.top_eigh(covariance.requires_grad_(), 3)
    kl = module.projected_kl(features, mask, vectors.detach(), 0.1)
    gradients = torch.autograd.grad((threshold, vectors[0, 2] * vectors[1, 2], kl), (logits, covariance, features))
    outputs = {"entropy": entropy, "mask": mask, "mean": mean, "covariance": covariance, "values": values, "kl": kl}
    return outputs | dict(zip(("grad_logits", "grad_covariance", "grad_features"), gradients, strict=True))


def run_top_eigh(device: torch.device | None, size: int, k: int) -> Outputs:
    """The top eigenvalues are so close that the solver needs the full Krylov space."""
    rotation = torch.linalg.qr(generate_noise(size, size)).Q
    spectrum = 2 - torch.linspace(0, 1, size, dtype=torch.float32) ** 3
    matrix = prepare_input(rotation * spectrum @ rotation.T, device)
    values, vectors = (tensor.cpu().double() for tensor in _select_module(device).top_eigh(matrix, k))
    return {"values": values, "rayleigh_quotients": vectors.T @ matrix.cpu().double() @ vectors}


# Every eigensolver (widths 200 and 300 use clusters), both selection algorithms, and each other kernel once.
FIRST_USE_CASES: list[Case] = [
    *(partial(run_objective, row_count=48, width=width) for width in (6, 40, 200, 300, 520, 1030)),
    partial(run_objective, row_count=4200, width=3, class_count=3, subspace_dim=None),
    partial(run_single_operators, row_count=48, width=70),
]

EXTENDED_CASES: list[Case] = [
    *(
        partial(run_objective, row_count=300, width=width)
        for width in (1, 8, 9, 64, 65, 128, 129, 256, 257, 512, 513, 1024, 4096)
    ),
    partial(run_objective, row_count=300, width=100, dtype=torch.float16),
    partial(run_objective, row_count=300, width=100, dtype=torch.bfloat16),
    *(partial(run_objective, row_count=300, width=100, class_count=count) for count in (2, 10, 1000)),
    partial(run_objective, row_count=300, width=100, subspace_dim=12),
    partial(run_objective, row_count=1024, width=300, subspace_dim=None),
    partial(run_objective, row_count=16_000, width=256),
    partial(run_single_operators, row_count=5000, width=300),
    *(partial(run_top_eigh, size=size, k=k) for size, k in ((8, 8), (60, 16), (124, 5), (252, 5), (260, 1))),
]
