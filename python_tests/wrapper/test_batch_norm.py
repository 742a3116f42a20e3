"""The source moments that an input BatchNorm holds."""

import math

import pytest
import torch
from support.odd_models import CustomModel
from torch import nn
from torch.testing import assert_close

from pft3a_fast.wrapper import ModelRunner, find_input_batch_norm

MEANS = torch.arange(6.0).double() * 10
VARIANCES = torch.arange(1.0, 7.0).double()


def build_trained_norm():
    norm = nn.BatchNorm1d(6)
    norm.running_mean.copy_(MEANS)
    norm.running_var.copy_(VARIANCES)
    norm.num_batches_tracked.fill_(1000)
    return norm


def find_moments(encode, *args, norm=None):
    runner = ModelRunner(CustomModel(encode, norm=norm or build_trained_norm(), embedding=nn.Embedding(3, 2)))
    return find_input_batch_norm(runner, runner.parse_call(args, {}))


@pytest.mark.parametrize(
    "x", [torch.randn(50, 6), torch.zeros(1, 6), torch.zeros(0, 6), torch.full((3, 6), math.nan), torch.randn(9, 2, 3)]
)
def test_find_input_batch_norm_returns_running_statistics(x):
    assert_close(find_moments(lambda self, x: self.norm(x.flatten(1)), x), (MEANS, VARIANCES))


def test_find_input_batch_norm_follows_column_permutation():
    moments = find_moments(lambda self, x: self.norm(x.flip(1)), torch.randn(9, 6))
    assert_close(moments, (MEANS.flip(0), VARIANCES.flip(0)))


def test_find_input_batch_norm_returns_nan_for_categorical_columns():
    def encode(self, codes, x):
        return self.norm(torch.cat([x[:, 1:], self.embedding(x[:, 0].long()) + self.embedding(codes)], 1))

    codes = torch.randint(3, (9,))
    means, _ = find_moments(encode, codes, torch.cat([codes[:, None], torch.randn(9, 4)], 1))
    assert_close(means.tolist(), [math.nan, *MEANS[:4].tolist(), math.nan], equal_nan=True)


@pytest.mark.parametrize("transform", [lambda x: 2 * x, lambda x: x + 1, torch.tanh])
def test_find_input_batch_norm_ignores_transformed_inputs(transform):
    assert find_moments(lambda self, x: self.norm(transform(x)), torch.zeros(9, 6)) is None


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(6), nn.BatchNorm1d(6, track_running_stats=False), nn.LayerNorm(6)])
def test_find_input_batch_norm_ignores_layers_without_trained_statistics(norm):
    assert find_moments(lambda self, x: self.norm(x), torch.randn(9, 6), norm=norm) is None


@pytest.mark.parametrize("momentum", [0.1, None])
def test_find_input_batch_norm_removes_initial_statistics(momentum):
    norm = nn.BatchNorm1d(6, momentum=momentum)
    x = 5 + 0.01 * torch.randn(64, 6)
    for _ in range(50):
        norm(x)
    means, variances = find_moments(lambda self, x: self.norm(x), x, norm=norm)
    assert_close(means.float(), x.mean(0))
    assert_close(variances.float(), x.var(0), rtol=0.01, atol=0)
