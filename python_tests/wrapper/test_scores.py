"""Each kind of output is read as the right logits, and changed logits are written to every output derived from them."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import odd_models, toy
from support.odd_models import CustomModel, build_convolutional
from torch import nn
from torch.testing import assert_close

from pft3a_fast import PFT3A
from pft3a_fast.wrapper import ModelRunner

OFFSET = torch.tensor([0.7, -0.2, -0.5])
MASK = torch.tensor([0, -math.inf, 0])


@pytest.fixture(params=["eager", pytest.param("exported", marks=pytest.mark.slow)])
def package_model(request):
    """An exported model hides its layers from module hooks."""
    if request.param == "exported":
        return lambda model: odd_models.export_model(nn.Sequential(model))  # `forward(input)`, not `forward(*args)`
    return lambda model: model


def build_model(format_output, output_count=3):
    return CustomModel(classify=lambda self, z: format_output(self.net(z)), net=toy.build_model(output_count)).eval()


def run_model(model, x, **options):
    runner = ModelRunner(model, **options)
    return runner(runner.parse_call((x,), {}))


def stack_members(y):
    return torch.stack([y, y + torch.tensor([1.0, 0, -1])], 1)


@pytest.mark.parametrize(
    ("output_count", "format_output"),
    [
        (1, lambda y: y),
        (1, lambda y: y.sigmoid()[:, 0]),
        (1, lambda y: F.logsigmoid(y)),
        (1, lambda y: y - 50),
        (2, lambda y: y.softmax(1)[:, 1]),
        (2, lambda y: (y.softmax(1)[:, 1], y)),
        (3, lambda y: (y.softmax(1), *y.softmax(1).max(1))),
        (3, lambda y: y.log_softmax(1)),
        (3, lambda y: (stack_members(y), stack_members(y).softmax(2))),
        (3, lambda y: y + MASK),
        (3, lambda y: (y + MASK).softmax(1)),
        (3, lambda y: (y + MASK).log_softmax(1)),
        (3, lambda y: stack_members(y + MASK)),
        (3, lambda y: stack_members(y + MASK).softmax(2)),
    ],
)
def test_logit_offset_equals_head_offset(package_model, output_count, format_output):
    model = build_model(format_output, output_count)
    packaged = package_model(model)
    for x in toy.sample_batches(1, 2, 9):
        result = run_model(packaged, x)
        offset = OFFSET[:output_count] if result.logits.shape[1] == output_count else OFFSET[1] - OFFSET[0]
        expected = format_output(model.net(x) + OFFSET[:output_count])
        assert_close(result.build_output(result.logits + offset), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("normalize", [lambda y: y, lambda y: y.softmax(-1), lambda y: y.log_softmax(-1)])
@pytest.mark.parametrize("stack", [lambda y: y, stack_members])
class TestMaskedClass:
    def test_masked_class_keeps_zero_probability(self, normalize, stack):
        result = run_model(build_model(lambda y: normalize(stack(y + MASK))), *toy.sample_batches(9))
        probabilities = result.build_output(result.logits + OFFSET, probabilities=True)
        assert (probabilities[:, 1] == 0).all()
        assert_close(probabilities.sum(1), torch.ones(9))

    def test_masked_class_gives_finite_gradients(self, normalize, stack):
        runner = ModelRunner(build_model(lambda y: normalize(stack(y + MASK))))
        logits = runner(runner.parse_call(tuple(toy.sample_batches(9)), {})).logits
        gradients = torch.autograd.grad(logits, list(runner.parameters()), torch.tensor([1.0, 0, -1]).expand(9, 3))
        assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@pytest.mark.parametrize(("convolution", "positions"), [(nn.Conv1d, [1]), (nn.Conv2d, [1, 1])])
@pytest.mark.parametrize("final_layer", [nn.Identity(), nn.Flatten(), nn.Softmax(1)])
class TestPointwiseConvolution:
    def test_convolution_head_accepts_logit_offset(self, package_model, convolution, positions, final_layer):
        model = build_convolutional(convolution, positions, final_layer).eval()
        (x,) = toy.sample_batches(9)
        result = run_model(package_model(model), x)
        expected = final_layer(model[:4](x) + OFFSET.view(3, *positions))
        assert_close(result.build_output(result.logits + OFFSET), expected)

    def test_convolution_head_exposes_features(self, convolution, positions, final_layer):
        model = build_convolutional(convolution, positions, final_layer).eval()
        (x,) = toy.sample_batches(9)
        assert_close(run_model(model, x).features, model[:2](x))


def test_convolution_head_pools_features_over_positions():
    model = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 4, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    (x,) = toy.sample_batches(9)
    assert_close(run_model(model, x).features, x.view(9, 2, 3).mean(2))


@pytest.mark.parametrize("output_count", [2, 3])
@pytest.mark.parametrize(
    "format_output",
    [torch.sigmoid, F.logsigmoid, lambda y: (y, y.sigmoid()), lambda y: {"logits": y, "labels": y > 0}],
)
def test_inspection_rejects_multi_label_outputs(output_count, format_output):
    with pytest.raises(ValueError, match="multi-label"):
        PFT3A(build_model(format_output, output_count))(*toy.sample_batches(5))


def test_inspection_rejects_multi_label_loss():
    with pytest.raises(ValueError, match=r"BCEWithLogitsLoss, as in multi-label.*scores='logits'"):
        run_model(CustomModel(loss=nn.BCEWithLogitsLoss()), *toy.sample_batches(5))


def test_scores_option_overrides_multi_label_loss():
    model = CustomModel(loss=nn.BCEWithLogitsLoss())
    (x,) = toy.sample_batches(5)
    assert_close(run_model(model, x, scores="logits").logits, model(x))


@pytest.mark.parametrize("format_output", [lambda y: (y, F.one_hot(y.argmax(1), 3)), lambda y: -y.square()])
def test_inspection_accepts_exclusive_classes(format_output):
    assert run_model(build_model(format_output), *toy.sample_batches(5)).spec.kind == "logits"


def test_inspection_prefers_functional_scores_to_hidden_activation():
    def classify(self, z):
        hidden = self.net[0](z)
        return hidden, F.linear(hidden, self.net[2].weight)

    model = CustomModel(classify=classify)
    (x,) = toy.sample_batches(5)
    assert_close(run_model(model, x).logits, model(x)[1])


def test_inspection_rejects_ambiguous_single_score():
    with pytest.raises(ValueError, match="Pass scores='logits' or scores='probabilities'"):
        run_model(CustomModel(classify=lambda _, z: z[:, 0].sigmoid()), *toy.sample_batches(5))


def test_scores_option_resolves_ambiguous_single_score():
    model = CustomModel(classify=lambda _, z: z[:, 0].sigmoid())
    (x,) = toy.sample_batches(5)
    assert_close(run_model(model, x, scores="probabilities").logits, x[:, :1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantize", [torch.ao.quantization.quantize_dynamic, odd_models.quantize_statically])
def test_inspection_recognizes_quantized_logit_in_unit_interval(quantize):
    model = quantize(toy.build_model())
    (x,) = toy.sample_batches(1000)
    x = x[((model(x) > 0.1) & (model(x) < 0.9))[:, 0]][:1]
    assert run_model(model, x).spec.kind == "logits"


def test_runner_counts_one_row_per_pooled_group():
    def pool_groups(_, x, groups):
        return x.new_zeros(int(groups[-1]) + 1, 6).index_add(0, groups, x)

    runner = ModelRunner(CustomModel(pool_groups, lambda self, z: self.net(z)[:, 2:].sum(1)))
    for groups in ([0, 0, 1, 1], [0, 1, 2], [0, 0]):
        batch = runner.parse_call((torch.randn(len(groups), 6), torch.tensor(groups)), {})
        assert (batch.row_count, 1) == (groups[-1] + 1, 1) == runner(batch).logits.shape


def test_runner_rejects_class_count_changed_by_shared_input():
    runner = ModelRunner(CustomModel(lambda _, x, centers: x @ centers.T, lambda _, z: z))
    runner(runner.parse_call((torch.randn(9, 6), torch.randn(3, 6)), {}))
    with pytest.raises(ValueError, match="the same 3 classes"):
        runner(runner.parse_call((torch.randn(9, 6), torch.randn(4, 6)), {}))


def test_runner_rejects_class_count_changed_by_row_shape():
    runner = ModelRunner(nn.Sequential(nn.Linear(6, 1), nn.Flatten()))
    runner.parse_call((torch.randn(9, 3, 6),), {})
    with pytest.raises(ValueError, match=r"the same 3 classes on every call.*shape \[4\]"):
        runner.parse_call((torch.randn(9, 4, 6),), {})


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (CustomModel(lambda _, x, codes: x + codes.sum()), (torch.randn(6), torch.arange(3))),
        (nn.Linear(6, 6), (torch.randn(6),)),
    ],
)
def test_runner_rejects_input_without_row_axis(model, args):
    with pytest.raises(ValueError, match=r"for a batch of n rows; for input\[0\] of shape \[6\]"):
        ModelRunner(model).parse_call(args, {})


@pytest.mark.parametrize("format_output", [lambda y: y.T, lambda y: y[None], lambda y: torch.stack([y] * 5)])
def test_inspection_rejects_scores_with_rows_on_later_axis(format_output):
    with pytest.raises(ValueError, match=r"of shape \[n\], \[n, K\] or \[n, members, K\].*for n = 7"):
        run_model(build_model(format_output), *toy.sample_batches(5))
