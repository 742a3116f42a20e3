"""The adapter preserves the structure of the model's arguments and outputs."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
from support import toy
from torch import nn
from torch.testing import assert_close

from pft3a_fast import PFT3A

ScoresWithFeatures = collections.namedtuple("ScoresWithFeatures", "features scores")


@dataclasses.dataclass
class DataclassOutput:
    logits: torch.Tensor
    metadata: str = "unchanged"


class FormattedModel(nn.Module):
    """The toy model, with other arguments and another output structure."""

    def __init__(self, output_count, parse_inputs=lambda x: x, format_output=lambda logits, features: logits):
        super().__init__()
        layers = toy.build_model(output_count)
        self.head = layers[2]
        self.body = layers[:2]
        self.parse_inputs = parse_inputs
        self.format_output = format_output

    def forward(self, *args, **kwargs):
        features = self.body(self.parse_inputs(*args, **kwargs))
        return self.format_output(self.head(features), features)


class TwoHeadModel(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.head = toy.build_model()
        self.other_head = nn.Linear(6, 1)
        self.gate = nn.Linear(6, 1)
        self.combine = combine

    def forward(self, x):
        return self.combine(self.head(x), self.other_head(x), self.gate(x).sigmoid())


class ClosureModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = toy.build_model(1, nn.BatchNorm1d(16)).train()
        self.encode = lambda x: self.inner(x)

    def forward(self, x):
        return self.encode(x)


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(2, 8, 2, batch_first=True, dropout=0.5)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.cell(x.view(-1, 3, 2))[0][:, -1])


@pytest.mark.parametrize(
    ("output_count", "format_output"),
    [
        (1, lambda y, z: y[:, 0]),
        (1, lambda y, z: y.squeeze()),
        (3, lambda y, z: y.squeeze()),
        (3, lambda y, z: (y.softmax(1), y, y.argmax(1))),
        (1, lambda y, z: {"positive": y[:, 0] > 0, "logits": y, "p": y.sigmoid()}),
        (3, lambda y, z: {"embedding": z + 1, "scores": y}),
        (1, lambda y, z: y.sigmoid()),
        (1, lambda y, z: y[:, 0].sigmoid()),
        (1, lambda y, z: nn.functional.logsigmoid(y)),
        (3, lambda y, z: y.softmax(1)),
        (3, lambda y, z: y.log_softmax(1)),
        (3, lambda y, z: (y, None)),
        (3, lambda y, z: ScoresWithFeatures(z, y)),
        (3, lambda y, z: {"hidden": z + 1, "logits": y}),
        (3, lambda y, z: DataclassOutput(y)),
        (3, lambda y, z: y[:, None].expand(-1, 4, -1)),
        (1, lambda y, z: y[:, None].expand(-1, 4, -1).sigmoid()),
    ],
)
def test_adapter_preserves_output_structure(execution_device, output_count, format_output):
    model = FormattedModel(output_count, format_output=format_output).to(execution_device)
    adapter = PFT3A.paper(model, lr=0)
    reference = PFT3A.paper(toy.build_model(output_count).to(execution_device), lr=0)
    for x in toy.sample_batches(300, 1, 5, device=execution_device):
        actual = adapter(x)
        expected = format_output(reference(x), model.body(x))
        assert type(actual) is type(expected)
        if isinstance(actual, DataclassOutput):
            assert actual.metadata == "unchanged"
            actual = actual.logits
            expected = expected.logits
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert_close(adapter.predict_proba(x), reference.predict_proba(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("call_adapter", "parse_inputs"),
    [
        (lambda adapter, x: adapter(x[:, :2], x[:, 2:]), lambda a, b: torch.cat([a, b], 1)),
        (lambda adapter, x: adapter(None, numbers=x), lambda _, numbers: numbers),
        (
            lambda adapter, x: adapter({"codes": x[:, :1].long(), "x": x, "none": x.new_empty(0)}),
            lambda inputs: inputs["x"] + 0 * inputs["codes"],
        ),
        (lambda adapter, x: adapter(x.view(-1, 2, 3), scale=1.0), lambda x, scale: x.flatten(1) * scale),
        (lambda adapter, x: adapter(x), lambda x: x.add_(1) - 1),
    ],
)
def test_adapter_accepts_argument_structure(execution_device, call_adapter, parse_inputs):
    adapter = PFT3A.paper(FormattedModel(1, parse_inputs).to(execution_device))
    reference = PFT3A.paper(toy.build_model().to(execution_device))
    for x in toy.sample_batches(300, 200, 200, 1, device=execution_device):
        argument = x.clone()
        assert_close(call_adapter(adapter, argument), reference(x), rtol=1e-4, atol=1e-4)
        assert torch.equal(argument, x)
    assert adapter.diagnostics()["updates"] == 2
    assert adapter.diagnostics()["strength"] > 0


def test_adapter_recognizes_logit_in_unit_interval():
    model = toy.build_model()
    (x,) = toy.sample_batches(1000)
    x = x[((model(x) > 0) & (model(x) < 1))[:, 0]][:2]
    assert_close(PFT3A(model).predict_proba(x)[:, 1:], model(x).sigmoid())


def test_adapter_rejects_integer_output():
    with pytest.raises(ValueError, match="floating-point class scores"):
        PFT3A(FormattedModel(3, format_output=lambda y, z: y.argmax(1)))(*toy.sample_batches(5))


@pytest.mark.parametrize("is_named", [True, False])
def test_adapter_uses_explicit_head(is_named):
    model = FormattedModel(3, format_output=lambda y, z: y[:, :2])
    adapter = PFT3A.paper(model, head="head" if is_named else model.head)
    assert adapter(*toy.sample_batches(256)).shape == (256, 2)
    assert adapter.diagnostics()["kl"] > 0


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "build_model", [lambda: nn.Linear(6, 2), lambda: toy.build_model(1, nn.utils.weight_norm(nn.Linear(16, 16)))]
)
def test_adapter_updates_bare_or_weight_normalized_layer(build_model):
    adapter = PFT3A.paper(build_model())
    adapter(*toy.sample_batches(256))
    assert adapter.diagnostics()["updates"] == 1


@pytest.mark.slow
def test_adapter_runs_eagerly_inside_compiled_parent():
    graphs = []

    def record_graph(graph_module, _example_inputs):
        graphs.append(graph_module)
        return graph_module.forward

    batches = toy.sample_batches(256, 300, 5)
    compiled = torch.compile(nn.Sequential(PFT3A(toy.build_model()), nn.Sigmoid()), backend=record_graph)
    assert_close(toy.serve_batches(compiled, batches), toy.serve_batches(PFT3A(toy.build_model()), batches).sigmoid())
    assert not any("linear" in graph.code for graph in graphs)


def test_adapter_accepts_empty_batch_that_model_rejects():
    adapter = PFT3A(FormattedModel(3, lambda x: x.view(len(x), -1)))
    assert adapter(*toy.sample_batches(0)).shape == adapter.predict_proba(*toy.sample_batches(0)).shape == (0, 3)


def test_adapter_error_names_wrapped_module():
    with pytest.raises(TypeError, match=r"got SimpleNamespace; pass its \.module_"):
        PFT3A(types.SimpleNamespace(module_=toy.build_model()))


def test_adapter_error_recommends_estimator():
    class Forest:
        def predict_proba(self, rows): ...

    with pytest.raises(TypeError, match=r"got Forest.*PFT3AClassifier"):
        PFT3A(Forest())


def test_adapter_rejects_ambiguous_outputs():
    with pytest.raises(ValueError, match=r"several outputs.*Pass head="):
        PFT3A(TwoHeadModel(lambda logit, other, gate: (other, logit)))(*toy.sample_batches(300))


def test_head_option_resolves_ambiguous_outputs():
    model = TwoHeadModel(lambda logit, other, gate: (other, logit))
    (x,) = toy.sample_batches(300)
    assert_close(PFT3A.paper(model, head="head.2")(x), (model(x)[0], PFT3A.paper(toy.build_model())(x)))


@pytest.mark.parametrize("seed", range(10))
def test_adapter_recognizes_gated_logit(seed):
    torch.manual_seed(seed)
    model = TwoHeadModel(lambda a, b, gate: gate * a + (1 - gate) * b)
    (x,) = toy.sample_batches(1, seed=seed)
    assert_close(PFT3A(model).predict_proba(x)[:, 1:], model(x).sigmoid())


@pytest.mark.filterwarnings("ignore:.*weights fixed")
@pytest.mark.parametrize("row_count", [0, 4])
def test_adapter_inspects_again_after_inconclusive_call(row_count):
    model = FormattedModel(
        3, lambda x: x / x.norm(dim=1)[:, None], lambda y, z: (y + 0 * z.sum(1, keepdim=True)).softmax(1)
    )
    adapter = PFT3A(model)
    (x,) = toy.sample_batches(5)
    adapter(torch.zeros(row_count, 6))
    assert_close(adapter.predict_proba(x), model(x))


def test_adapter_buffers_calls_despite_key_order_flags_and_ids():
    model = FormattedModel(1, lambda inputs, flag=False: torch.cat([inputs["a"], inputs["b"]], 1))
    adapter = PFT3A(model, realign=True)
    reference = PFT3A(toy.build_model(), realign=True)
    for index, x in enumerate(toy.sample_batches(*[64] * 12)):
        x[:, :2] += 5
        items = [("a", x[:, :2]), ("b", x[:, 2:]), ("ids", [f"{index}.{row}" for row in range(64)])]
        assert_close(adapter(dict(items[:: (-1) ** index]), flag=index % 3 == 0), reference(x))
    assert adapter.diagnostics()["steps"] == 3


def test_adapter_keeps_shared_argument_of_batch_length():
    adapter = PFT3A(FormattedModel(1, lambda x, mask: x * mask), lr=0)
    reference = PFT3A(toy.build_model(), lr=0)
    for x in toy.sample_batches(250, 6, 6):
        assert_close(adapter(x, torch.ones(6)), reference(x))


def test_model_copy_rebinds_stored_closure():
    model = ClosureModel()
    adapter = copy.deepcopy(PFT3A.paper(model, lr=1e-2))
    adapter(*toy.sample_batches(256))
    assert model.inner[1].num_batches_tracked == 0
    assert not torch.equal(adapter.network.model.inner[0].weight, model.inner[0].weight)


def test_recurrent_model_adapts_without_dropout(device):
    model = RecurrentModel().to(device).eval()
    (x,) = toy.sample_batches(256, device=device)
    adapter = PFT3A.paper(model, calibrate=False)
    assert_close(adapter(x), model(x), rtol=1e-3, atol=1e-3)
    assert adapter.diagnostics()["updates"] == 1
