import math

import pytest
import torch
from support.operator_oracle import (
    assert_all_near,
    assert_near,
    assert_objective,
    assert_split,
    skip_in_emulation,
    to_cpu_float64,
)

from pft3a_fast import ops, reference
from pft3a_fast.ops import stages
from pft3a_fast.utils.synthetic import synthetic


@pytest.fixture
def create_batch(device):
    return lambda *sizes, **options: [tensor.to(device) for tensor in synthetic(*sizes, **options)]


@pytest.mark.parametrize(
    ("n", "d", "class_count", "m"),
    [
        (40, 1, 1, 5),
        (61, 3, 2, 1),
        (100, 8, 3, 8),
        (130, 33, 13, 5),
        (70, 20, 100, 16),
        (90, 70, 2, None),
        skip_in_emulation(1024, 256, 1, 5),
        skip_in_emulation(64, 512, 1000, 5),
        skip_in_emulation(1500, 1024, 2, 16),
        skip_in_emulation(1025, 1024, 1, None),
        skip_in_emulation(70_001, 40, 4, 7),
        skip_in_emulation(1_000_000, 4, 1, 2),
    ],
)
def test_objective_matches_reference(create_batch, n, d, class_count, m):
    assert_objective(*create_batch(n, d, class_count), subspace_dim=m)


@pytest.mark.parametrize("d", [12, skip_in_emulation(256)])
@pytest.mark.parametrize("decay", [0, 0.5, 1])
def test_objective_handles_slowly_decaying_spectrum(create_batch, d, decay):
    assert_objective(*create_batch(4 * d, d, decay=decay), unique_basis=False)


@pytest.mark.parametrize("zeta", [0, 0.3, 0.99, 1])
def test_objective_handles_any_zeta_with_custom_weights(create_batch, zeta):
    assert_objective(*create_batch(91, 9, 3), zeta, 3, 0.4, -2.0, unique_basis=zeta > 0)


@pytest.mark.parametrize("n", [0, 1, 2, 3])
@pytest.mark.parametrize("m", [5, None])
def test_objective_kl_is_zero_for_too_few_rows(create_batch, n, m):
    result, (_, grad_features) = assert_objective(*create_batch(n, 6), subspace_dim=m)
    assert result.kl == 0
    assert not grad_features.any()


@pytest.mark.parametrize("constant", [0.0, 3.7])
def test_objective_handles_constant_columns(create_batch, constant):
    logits, features = create_batch(120, 40)
    features[:, torch.rand(40) < 0.6] = constant
    assert_objective(logits, features)


def test_objective_handles_columns_constant_in_source_rows(create_batch):
    logits, features = create_batch(120, 24)
    features[logits[:, 0].abs() > 0.4, ::2] = 0
    assert_objective(logits, features)


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_objective_handles_rank_below_subspace_dim(create_batch, rank):
    logits, features = create_batch(100, 40)
    assert_objective(logits, features[:, :rank] @ torch.randn(rank, 40).to(features), unique_basis=False)
    features[:, rank:] = 0
    assert_objective(logits, features, unique_basis=False)


def test_objective_handles_repeated_eigenvalues(device):
    scales = torch.tensor([3.0] * 3 + [2.0] * 4 + [0.1] * 33)
    source = torch.cat([scales.diag(), -scales.diag()]) @ torch.linalg.qr(torch.randn(40, 40)).Q
    logits = torch.cat([5 + torch.rand(80), torch.rand(34)])
    features = torch.cat([source, torch.randn(34, 40)])
    result, _ = assert_objective(logits.to(device), features.to(device), unique_basis=False)
    assert_near(result.eigenvalues, scales[:5] ** 2 / 40, 1e-5)


@pytest.mark.parametrize("m", [5, None])
def test_objective_is_accurate_with_large_offset(create_batch, m):
    logits, features = create_batch(200, 16)
    assert_objective(logits, 3 * features + 1e4, subspace_dim=m)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_objective_is_accurate_at_extreme_scales(create_batch, scale):
    logits, features = create_batch(100, 12)
    assert_objective(logits, features * scale, kl_weight=0 if scale < 1 else 1)


def test_objective_handles_target_far_from_source(create_batch):
    logits, features = create_batch(200, 16)
    features[reference.split(logits, features, 0.7).groups == ops.TARGET] += 300
    assert_objective(logits, features)


def test_objective_handles_outlier_in_first_row(create_batch):
    logits, features = create_batch(300, 16)
    logits[0] = 9
    features[0] = features[0] * 30
    assert_objective(logits, features)


def test_objective_assigns_ties_to_source_unless_target_becomes_empty(create_batch):
    _, features = create_batch(20, 6)
    for logit_values, counts in [
        ([3] * 10 + [2] * 7 + [1] * 3, [3, 17]),
        ([3] * 9 + [2] * 11, [11, 9]),
        ([2] * 20, [20, 0]),
    ]:
        result, _ = assert_objective(torch.tensor(logit_values).to(features), features)
        assert result.counts.tolist() == counts


@pytest.mark.parametrize("m", [3, None])
@pytest.mark.parametrize("class_count", [1, 3, 20])
def test_objective_excludes_non_finite_rows(create_batch, m, class_count):
    logits, features = create_batch(60, 19, class_count)
    logits[0, 0] = math.nan
    logits[7, -1] = math.inf
    logits[9] = -math.inf
    features[1, 18] = math.nan
    features[30, 0] = math.inf
    features[59, 5] = -math.inf
    invalid_rows = [0, 1, 7, 9, 30, 59]
    valid_rows = [row for row in range(60) if row not in invalid_rows]
    result, gradients = assert_objective(logits, features, subspace_dim=m)
    assert (result.groups == ops.EXCLUDED).nonzero().flatten().tolist() == invalid_rows
    assert not any(gradient[invalid_rows].any() for gradient in gradients)
    assert_near(result.loss, ops.objective(logits[valid_rows], features[valid_rows], subspace_dim=m).loss, 1e-5)


@pytest.mark.parametrize("class_count", [3, 20])
def test_objective_ignores_masked_class(create_batch, class_count):
    logits, features = create_batch(60, 9, class_count)
    logits[:, -1] = -math.inf
    result, (grad_logits, _) = assert_objective(logits, features)
    assert result.counts.sum() == 60
    assert_near(result.loss, ops.objective(logits[:, :-1], features).loss, 1e-6)
    assert not grad_logits[:, -1].any()


def test_objective_is_zero_when_all_rows_are_excluded(create_batch):
    logits, features = create_batch(10, 4)
    result, gradients = assert_objective(logits, features * math.nan)
    assert result.loss == 0
    assert not any(gradient.any() for gradient in gradients)


def test_objective_is_nan_on_covariance_overflow(create_batch):
    logits, features = create_batch(30, 6)
    assert ops.objective(logits, features * 1e30).loss.isnan()


@pytest.mark.parametrize(
    ("logit_dtype", "feature_dtype"),
    [
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.float32),
    ],
)
@pytest.mark.parametrize("m", [4, None])
def test_objective_accepts_half_precision(create_batch, logit_dtype, feature_dtype, m):
    logits, features = create_batch(70, 21, 3)
    features[5, 2] = math.inf
    result, gradients = assert_objective(
        logits.to(logit_dtype), features.to(feature_dtype), subspace_dim=m, upstream=64
    )
    assert result.loss.dtype == torch.float32
    assert [gradient.dtype for gradient in gradients] == [logit_dtype, feature_dtype]


@pytest.mark.not_emulated
def test_objective_promotes_mixed_inputs_to_float64():
    logits, features = synthetic(200, 60, 2)
    actual = ops.objective(logits, features.double())
    expected = reference.objective(logits.double(), features.double())
    assert_near(actual.loss, expected.loss, 1e-12)


def test_objective_agrees_across_single_logit_shapes(create_batch):
    logits, features = create_batch(50, 6)
    pair = torch.cat([torch.zeros_like(logits), logits], 1)
    losses = [assert_objective(reshaped, features)[0].loss for reshaped in (logits, logits[:, 0], pair)]
    assert losses[0] == losses[1]
    assert_near(losses[2], losses[0], 1e-6)


def test_objective_differentiates_only_loss(create_batch):
    logits, features = create_batch(30, 6)
    result = ops.objective(logits, features.requires_grad_())
    assert [name for name, value in result._asdict().items() if value.requires_grad] == ["loss"]


def test_objective_loss_supports_in_place_addition(create_batch):
    logits, features = create_batch(30, 6)
    loss = ops.objective(logits, features.requires_grad_()).loss
    loss += 1
    loss.backward()
    assert features.grad.any()


def test_objective_differentiates_basis_on_request(create_batch):
    logits, features = create_batch(150, 14, 2)
    features[:, 3::4] = 0
    features[2, 0] = math.nan
    logits[4, 1] = math.inf
    results = []
    for module, inputs in ((ops, (logits, features)), (reference, (to_cpu_float64(logits), to_cpu_float64(features)))):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        loss = module.objective(*leaves, differentiate_basis=True).loss
        results.append((loss, *torch.autograd.grad(loss, leaves)))
    assert_all_near(*results, 1e-4)
    detached = assert_objective(logits, features, upstream=1)[1][1]
    assert (results[0][2] - detached).norm() > 0.05 * detached.norm()


def test_stages_are_deterministic(create_batch):
    inputs = create_batch(150, 30, 2)
    first, second = (stages.objective_gradients(*inputs, stages.split(*inputs, 0.7), 5, 1.0, 0.1) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("m", [5, None])
@pytest.mark.parametrize("valid_count", [0, 37, 64])
def test_stages_exclude_padding(create_batch, device, m, valid_count):
    logits, features = create_batch(64, 10, 2)
    row_count = torch.tensor(valid_count, dtype=torch.int32, device=device)
    split = stages.split(logits, features, 0.7, row_count)
    terms, *gradients = stages.objective_gradients(logits, features, split, m, 0.5, 0.2)
    in_one_call = stages.objective_gradients(logits, features, 0.7, m, 0.5, 0.2, row_count)
    torch.testing.assert_close(in_one_call, (terms, *gradients), rtol=0, atol=0)
    assert (split.groups[valid_count:] == ops.EXCLUDED).all()
    assert_split(
        split._replace(entropy=split.entropy[:valid_count], groups=split.groups[:valid_count]),
        logits[:valid_count],
        features[:valid_count],
        0.7,
    )

    expected, expected_gradients = assert_objective(
        logits[:valid_count], features[:valid_count], 0.7, m, 0.5, 0.2, upstream=1
    )
    assert_near(terms, torch.stack([expected.loss, expected.kl, expected.mean_entropy]), 1e-5)
    assert_all_near([gradient[:valid_count] for gradient in gradients], expected_gradients, 1e-4)
    assert not any(gradient[valid_count:].any() for gradient in gradients)


@pytest.mark.not_emulated
def test_stages_return_gradients_in_input_dtypes():
    logits, features = synthetic(40, 6, 2)
    terms, *gradients = stages.objective_gradients(logits, features.double(), 0.7, 5, 1.0, 0.1)
    expected = stages.objective_gradients(logits.double(), features.double(), 0.7, 5, 1.0, 0.1)
    assert [gradient.dtype for gradient in gradients] == [torch.float32, torch.float64]
    assert_all_near([terms, *gradients], expected, 1e-7)


@pytest.mark.gpu
def test_objective_backward_replays_from_cuda_graph():
    def compute_gradients(inputs):
        return torch.autograd.grad(ops.objective(*inputs).loss, inputs)

    static_inputs = [tensor.cuda().requires_grad_() for tensor in synthetic(1024, 64, seed=0)]
    new_inputs = [tensor.cuda().requires_grad_() for tensor in synthetic(1024, 64, seed=1)]
    expected = compute_gradients(new_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = compute_gradients(static_inputs)
    for static_input, new_input in zip(static_inputs, new_inputs, strict=True):
        static_input.detach().copy_(new_input.detach())
    graph.replay()
    assert all(map(torch.equal, actual, expected))


@pytest.mark.gpu
@pytest.mark.parametrize("d", [8, 64, 256, 1024])
def test_stages_replay_from_cuda_graph(d):
    def run_stages(logits, features):
        return stages.objective_gradients(logits, features, stages.split(logits, features, 0.7), 5, 1.0, 0.1)

    static_inputs, new_inputs = ([tensor.cuda() for tensor in synthetic(1024, d, seed=seed)] for seed in (0, 1))
    expected = run_stages(*new_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run_stages(*static_inputs)
    for static_input, new_input in zip(static_inputs, new_inputs, strict=True):
        static_input.copy_(new_input)
    graph.replay()
    assert all(map(torch.equal, outputs, expected))
