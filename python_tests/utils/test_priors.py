import pytest
import torch

from pft3a_fast.utils.priors import compute_prior_offset


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("prior", [[0.2, 0.3, 0.5], [0.1, 0.0, 0.9]])
def test_prior_offset_matches_mean_probabilities(prior, dtype):
    logits = 2 * torch.randn(200, 3, dtype=dtype)
    offset = compute_prior_offset(logits, torch.tensor(prior))
    assert offset.isfinite().all()
    assert (logits + offset).softmax(1).mean(0).tolist() == pytest.approx(prior, abs=1e-5)


def test_prior_offset_treats_weights_as_repeated_rows():
    logits = torch.randn(50, 2, dtype=torch.float64)
    repeats = torch.randint(4, (50,))
    prior = torch.tensor([0.8, 0.2])
    expected = compute_prior_offset(logits.repeat_interleave(repeats, 0), prior)
    torch.testing.assert_close(compute_prior_offset(logits, prior, repeats), expected)


def test_prior_offset_is_finite_when_probabilities_underflow():
    offset = compute_prior_offset(torch.tensor([[0.0, -120.0]]), torch.tensor([0.5, 0.5]))
    assert offset.diff().item() == pytest.approx(120, abs=1e-3)
