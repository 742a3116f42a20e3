import math

import pytest
import torch
from support.operator_oracle import (
    DTYPES,
    assert_matches_reference,
    assert_near,
    get_gradient_tolerance,
    skip_in_emulation,
    to_cpu_float64,
)

from pft3a_fast import ops, reference


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(0, 3), (37,), (37, 1), (33, 2), (17, 12), (19, 13), (9, 64), (5, 1000), skip_in_emulation((9000, 5))]
)
def test_entropy_matches_reference(device, dtype, shape):
    assert_matches_reference("entropy", 3 * torch.randn(shape).to(device, dtype), tolerance=1e-6)


@pytest.mark.parametrize("class_count", [2, 7, 40])
def test_entropy_of_equal_logits_is_log_of_class_count(device, class_count):
    logits = torch.tensor([[0.0], [-7.0], [torch.finfo().min], [torch.finfo().max]], device=device).repeat(
        1, class_count
    )
    assert_near(ops.entropy(logits), torch.full((4,), math.log(class_count)), 1e-6)


@pytest.mark.parametrize("class_count", [1, 2, 30])
def test_entropy_of_confident_rows_keeps_relative_precision(device, class_count):
    gaps = torch.linspace(20, 80, 61, dtype=torch.float64)
    logits = torch.zeros(61, class_count, device=device)
    logits[:, -1] = gaps
    other_probability = max(class_count - 1, 1) * (-gaps).exp()
    assert (to_cpu_float64(ops.entropy(logits)) / (other_probability * (1 + gaps)) - 1).abs().max() < 1e-5


@pytest.mark.parametrize("class_count", [1, 3, 30])
def test_entropy_is_nan_only_for_invalid_rows(device, class_count):
    logits = torch.randn(8, class_count, device=device)
    logits[1:7, -1] = torch.tensor([200, 3e38, -3e38, math.nan, math.inf, -math.inf])
    logits[2, 0] = -3e38
    assert_matches_reference("entropy", logits)
    assert ops.entropy(logits).isnan().tolist() == [False] * 4 + [True, True, class_count == 1, False]


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("class_count", [2, 5, 16, 37])
def test_entropy_ignores_masked_classes(device, module, dtype, class_count):
    """Row i keeps i classes, drawn at random."""
    logits = torch.randn(class_count + 1, class_count).to(dtype)
    masked = torch.rand(logits.shape).argsort(1) >= torch.arange(class_count + 1)[:, None]
    leaf = logits.masked_fill(masked, -math.inf).to(device).requires_grad_()
    entropy = module.entropy(leaf)
    entropy.backward(torch.ones_like(entropy))

    logits = to_cpu_float64(logits).requires_grad_()
    kept = [row[~mask].log_softmax(0) for row, mask in zip(logits[1:], masked[1:], strict=True)]
    expected = torch.stack([-(log_p.exp() * log_p).sum() for log_p in kept])
    assert entropy[0].isnan()
    assert_near(entropy[1:], expected, 1e-6)
    assert_near(leaf.grad, torch.autograd.grad(expected.sum(), logits)[0], get_gradient_tolerance(dtype))
    assert not leaf.grad.cpu()[masked].any()
