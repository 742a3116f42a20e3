"""What every peer method guarantees, whatever it computes."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pft3a_fast import methods
from pft3a_fast.backbones import build


def sample_labeled_rows(model, row_count=96):
    x = torch.randn(row_count, 6, generator=torch.Generator().manual_seed(1)).to(next(model.parameters()))
    logits = model(x).detach()
    return x, (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)


def get_class_counts(model):
    return [1, 2, 3][: max(2, model[-1].out_features)]


METHOD_FACTORIES = {
    "tent": methods.TENT,
    "eata": lambda model: methods.EATA(model, sample_labeled_rows(model)[0]),
    "sar": methods.SAR,
    "cotta": lambda model: methods.CoTTA(model, augmentations=2),
    "lame": methods.LAME,
    "ods": methods.ODS,
    "ftat": lambda model: methods.FTAT(model, get_class_counts(model)),
    "adaptable": lambda model: methods.AdapTable(model, *sample_labeled_rows(model), epochs=1),
    "em": lambda model: methods.EM(model, get_class_counts(model)),
    "bbse": lambda model: methods.BBSE(model, *sample_labeled_rows(model)),
    "divide": lambda model: methods.DivideByPrior(model, get_class_counts(model)),
}


@pytest.fixture(params=METHOD_FACTORIES)
def create_method(request):
    return METHOD_FACTORIES[request.param]


@pytest.fixture(params=[nn.Identity, nn.BatchNorm1d])
def norm(request):
    return request.param


def build_classifier(output_count=3, norm=nn.Identity):
    """Return a model that predicts every class, confidently enough for the methods that filter by entropy."""
    model = nn.Sequential(nn.Linear(6, 16, bias=False), norm(16), nn.Tanh(), nn.Linear(16, output_count, bias=False))
    with torch.no_grad():
        model[-1].weight *= 12
    return model.eval()


class MaskedClassifier(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + torch.tensor([0, 0, -torch.inf])


@pytest.mark.parametrize("output_count", [1, 3])
def test_method_adapts_without_side_effects(create_method, output_count, norm, device):
    model = build_classifier(output_count, norm).to(device)
    initial_state = copy.deepcopy(model.state_dict())
    initial_rng_state = torch.get_rng_state()
    x = sample_labeled_rows(model, 200)[0] + 0.5
    method = create_method(model)
    output = [method(x) for _ in range(3)][-1]
    assert output.shape == (200, output_count)
    assert not output.requires_grad
    assert not torch.allclose(output, model(x))
    assert_close(model.state_dict(), initial_state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


@pytest.mark.parametrize("output_count", [1, 3])
def test_method_repeats_stream_after_reset(create_method, output_count, norm, device):
    model = build_classifier(output_count, norm).to(device)
    x = sample_labeled_rows(model, 200)[0] + 0.5
    with torch.inference_mode():
        method = create_method(model)
        expected = [method(x) for _ in range(3)]
        method.reset()
    assert_close([method(x) for _ in range(3)], expected, rtol=0, atol=0)


def test_method_accepts_tiny_and_constant_batches(create_method, norm):
    method = create_method(build_classifier(norm=norm))
    for x in (torch.randn(0, 6), torch.randn(1, 6), torch.zeros(40, 6), torch.randn(2, 6), torch.randn(30, 6)):
        assert_close(method.predict_proba(x).sum(1), torch.ones(len(x)))


def test_method_isolates_non_finite_rows(create_method, norm):
    model = build_classifier(norm=norm)
    method = create_method(model)
    reference = create_method(model)
    assert method(torch.full((3, 6), torch.nan)).isnan().all()
    for x in torch.randn(3, 50, 6):
        output = method(torch.cat([torch.full((1, 6), torch.nan), x]))
        assert output[0].isnan().all()
        assert_close(output[1:], reference(x), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:the confusion matrix")
def test_method_adapts_only_unmasked_classes(create_method):
    model = MaskedClassifier(*build_classifier())
    x = torch.randn(200, 6) + 0.5
    method = create_method(model)
    probabilities = [method.predict_proba(x) for _ in range(3)][-1]
    assert not probabilities[:, 2].any()
    assert probabilities.isfinite().all()
    assert isinstance(method, methods.BBSE) or not torch.allclose(probabilities, model(x).softmax(1))


@pytest.mark.parametrize("method_class", [methods.TENT, methods.LAME])
def test_method_rejects_model_without_features(method_class):
    with pytest.raises(ValueError, match=f"{method_class.__name__} needs the model's features, but"):
        method_class(nn.Sequential(nn.PReLU()))(torch.randn(8, 3))


def test_method_follows_autocast_mid_stream(create_method):
    method = create_method(build_classifier())
    x = torch.randn(50, 6)
    method(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert method(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.filterwarnings("error")
def test_method_follows_dtype_cast_mid_stream(create_method):
    method = create_method(build_classifier())
    x = torch.randn(50, 6)
    method(x)
    output = copy.deepcopy(method).double()(x.double())
    assert output.dtype == torch.float64
    assert output.isfinite().all()


@pytest.mark.parametrize("method_class", [methods.TENT, methods.SAR, methods.CoTTA, methods.FTAT, methods.ODS])
@pytest.mark.parametrize(
    ("backbone_name", "backbone_options"),
    [("ft_transformer", {"width": 16}), ("tab_transformer", {"one_hot_groups": [[2, 3], [4, 5]]})],
)
def test_method_adapts_transformer(method_class, backbone_name, backbone_options):
    options = {methods.SAR: {"margin": 2}, methods.CoTTA: {"augmentations": 1}}.get(method_class, {})
    method = method_class(build(backbone_name, 6, 2, **backbone_options), **options)
    assert method(torch.randn(0, 6)).shape == (0, 2)
    assert method(torch.randn(40, 6)).isfinite().all()
    assert method.diagnostics()["steps"] == 1


@pytest.mark.parametrize("method_class", [methods.LAME, methods.ODS, methods.FTAT])
def test_pairwise_method_splits_large_batch(method_class, monkeypatch):
    assert method_class.max_row_count == 4096
    monkeypatch.setattr(method_class, "max_row_count", 40)
    model = build_classifier()
    x = torch.randn(90, 6)
    reference = method_class(model)
    assert_close(method_class(model)(x), torch.cat([reference(chunk) for chunk in x.split(30)]))


@pytest.mark.parametrize(
    ("make_invalid_call", "message"),
    [
        (lambda model: methods.TENT(model, lr=-1), "lr must be at least 0, got -1"),
        (lambda model: methods.TENT(model, parameters="norm"), "parameters='norm' selects none"),
        (lambda model: methods.TENT(model.half())(torch.randn(4, 6).half()), "float32 or float64"),
        (lambda model: methods.LAME(model, neighbours=2.5), "neighbours must be an integer, got 2.5"),
        (lambda model: methods.EM(model, [0.5, 0.5])(torch.randn(4, 6)), "must have 3 entries"),
        (lambda model: methods.DivideByPrior(model, [1, 0, 0]), "positive for every class"),
        (lambda model: methods.BBSE(model, torch.randn(2, 6), [0, 3]), "2 class indices below 3"),
        (lambda model: methods.EATA(model, torch.randn(0, 6)), "at least one row"),
    ],
)
def test_method_error_names_invalid_argument(make_invalid_call, message):
    with pytest.raises(ValueError, match=message):
        make_invalid_call(build_classifier())
