"""Comparisons of the operators with the reference in float64."""

import math

import pytest
import torch

from pft3a_fast import ops, reference
from pft3a_fast.reference.projected_kl import compute_gaussian_kl

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def skip_in_emulation(*values):
    """Return a test parameter that the emulated CUDA kernels skip."""
    return pytest.param(*values, marks=pytest.mark.not_emulated)


def to_cpu_float64(tensor):
    """Detach `tensor` and move it to the CPU. Integer and boolean tensors keep their dtype."""
    tensor = tensor.detach().cpu()
    return tensor.double() if tensor.is_floating_point() else tensor


def assert_near(actual, expected, tolerance, min_norm=1e-30):
    """The error is relative to the norm of `expected`, or to `min_norm` if that is larger. NaNs must coincide."""
    actual = to_cpu_float64(actual).double()
    expected = to_cpu_float64(expected).double()
    assert actual.shape == expected.shape
    assert torch.equal(actual.isnan(), expected.isnan())
    error = (actual - expected).where(~expected.isnan(), 0).norm() / expected.nan_to_num().norm().clamp_min(min_norm)
    assert error <= tolerance


def assert_all_near(actual_tensors, expected_tensors, tolerance=0.0):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert_near(actual, expected, tolerance)


def get_gradient_tolerance(dtype, tolerance=1e-4):
    """A gradient is rounded to its input's `dtype`."""
    return max(tolerance, torch.finfo(dtype).eps)


def _compute_outputs_and_gradients(operator, arguments, convert, postprocess):
    inputs = [convert(value) if isinstance(value, torch.Tensor) else value for value in arguments]
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    outputs = operator(*inputs)
    outputs = postprocess(*(outputs if isinstance(outputs, tuple) else [outputs]))
    generator = torch.Generator().manual_seed(1)
    float_outputs = [output for output in outputs if output.is_floating_point()]
    upstream = [torch.randn(output.shape, generator=generator).to(output) for output in float_outputs]
    return outputs, torch.autograd.grad(float_outputs, leaves, upstream)


def assert_matches_reference(name, *arguments, tolerance=1e-5, finish=lambda *outputs: outputs):
    """Compare operator `name` with the reference: `finish(*outputs)`, and gradients under random upstream gradients."""
    outputs, gradients = _compute_outputs_and_gradients(getattr(ops, name), arguments, torch.Tensor.detach, finish)
    expected_outputs, expected_gradients = _compute_outputs_and_gradients(
        getattr(reference, name), arguments, to_cpu_float64, finish
    )
    assert_all_near(outputs, expected_outputs, tolerance)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert_near(actual, expected, get_gradient_tolerance(actual.dtype, 10 * tolerance))


def assert_top_pairs(matrix, values, vectors, tolerance=1e-5):
    """Check what holds even for repeated eigenvalues: the values, small residuals, and orthonormal vectors."""
    matrix, values, vectors = map(to_cpu_float64, (matrix, values, vectors))
    spectrum = torch.linalg.eigvalsh(matrix).flip(0)
    max_error = tolerance * spectrum.abs().max() + 1e-37
    assert (values - spectrum[: len(values)]).abs().max() <= max_error
    assert (matrix @ vectors - vectors * values).norm(dim=0).max() <= max_error
    assert (vectors.T @ vectors - torch.eye(len(values))).abs().max() <= tolerance
    assert (values[:-1] >= values[1:]).all()


def assert_split(split, logits, features, zeta):
    """Compare entropies with float64. Rounding may reorder close ones, so the groups must follow `split.entropy`."""
    assert_near(split.entropy, reference.split(to_cpu_float64(logits), to_cpu_float64(features), zeta).entropy, 1e-6)
    entropy = to_cpu_float64(split.entropy)
    threshold, is_source = reference.percentile_threshold(entropy, zeta)
    groups = is_source.to(torch.uint8).masked_fill(entropy.isnan(), ops.EXCLUDED)
    assert_near(split.threshold, threshold, 0)
    assert torch.equal(split.groups.cpu(), groups)
    assert split.counts.tolist() == [(groups == ops.TARGET).sum(), is_source.sum()]


def assert_objective(
    logits, features, zeta=0.7, subspace_dim=5, kl_weight=1.0, entropy_weight=0.1, *, unique_basis=True, upstream=1.5
):
    """Check the loss to 1e-5 and gradients to 1e-4. Without `unique_basis`, the kernel's basis is checked and used."""
    inputs = [tensor.detach().requires_grad_() for tensor in (logits, features)]
    actual = ops.objective(*inputs, zeta, subspace_dim, kl_weight, entropy_weight)
    gradients = torch.autograd.grad(upstream * actual.loss, inputs)
    assert_split(actual, logits, features, zeta)

    logits, features = (to_cpu_float64(tensor).requires_grad_() for tensor in inputs)
    split = reference.Split(*map(to_cpu_float64, (actual.entropy, actual.groups, actual.counts, actual.threshold)))
    expected = reference.compute_objective_from_split(logits, features, split, subspace_dim, kl_weight, entropy_weight)
    is_source = split.groups == ops.SOURCE
    is_target = split.groups == ops.TARGET
    if subspace_dim is not None:
        assert_top_pairs(reference.masked_moments(features, is_source)[1], actual.eigenvalues, actual.basis)
    if not unique_basis:
        basis = to_cpu_float64(actual.basis)
        floor = 1e-3 * expected.eigenvalues[0] + 1e-12
        kl = compute_gaussian_kl(features[is_source] @ basis, features[is_target] @ basis, floor)
        mean_entropy = reference.entropy(logits[is_source | is_target]).sum() / max(1, split.counts.sum())
        expected = expected._replace(kl=kl, loss=kl_weight * kl + entropy_weight * mean_entropy)

    assert_near(actual.eigenvalues, expected.eigenvalues, 1e-5)
    assert_near(actual.mean_entropy, expected.mean_entropy, 1e-5)
    assert_near(actual.kl, expected.kl, 1e-5, min_norm=0.1)
    assert_near(actual.loss, expected.loss, 1e-5)
    assert math.isfinite(actual.loss.item())
    expected_gradients = torch.autograd.grad(upstream * expected.loss, (logits, features))
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert_near(gradient, expected_gradient, get_gradient_tolerance(gradient.dtype))
    return actual, gradients
