"""A snapshot predicts as the frozen adapter does, also after an export."""

import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from support import odd_models, toy
from torch import Tensor, nn
from torch.testing import assert_close

from pft3a_fast import PFT3A
from pft3a_fast.wrapper import ModelRunner, Output, build_snapshot

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*weights.*fixed", "ignore:.*nested tensors"
)


class TupleModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2, 6)
        self.net = toy.build_model(3)

    def forward(self, x, codes):
        logits = self.net(x + 0.1 * self.embedding(codes))
        return logits.softmax(1), logits, logits.argmax(1)


class DictModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = toy.build_model()

    def forward(self, batch: dict[str, Tensor]):
        return {"positive": self.net(batch["x"]).sigmoid()[:, 0]}


class EnsembleModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = toy.build_model(3)

    def forward(self, x):
        return self.net(torch.stack([x, 0.9 * x], 1)).log_softmax(2)


EXPORTABLE_CASES = {
    "tensor": lambda: odd_models.Case(toy.build_model(3)),
    "tuple": lambda: odd_models.Case(TupleModel(), lambda x: (x, (x[:, 1] > 0).long())),
    "dict": lambda: odd_models.Case(DictModel(), lambda x: ({"x": x},)),
    "ensemble": lambda: odd_models.Case(EnsembleModel()),
}
ADAPTER_FACTORIES = {
    "repair": lambda case: PFT3A(
        case.model, source_rows=case.build_arguments(*toy.sample_batches(999, shift=0)), realign=True
    ),
    "correction": lambda case: PFT3A.paper(case.model, lr=0.05),
}


def sample_corrupted_batches(*row_counts):
    return [x * torch.tensor([5.0, 1, 1, 1, 1, 1]) + 1 for x in toy.sample_batches(*row_counts)]


def build_adapted(case, adapter_name):
    adapter = ADAPTER_FACTORIES[adapter_name](case)
    for x in sample_corrupted_batches(300, 300):
        adapter(*case.build_arguments(x))
    return adapter


def assert_matches_frozen_adapter(predict, adapter, case):
    for x in sample_corrupted_batches(1, 11):
        with adapter.frozen():
            expected = adapter(*case.build_arguments(x))
        assert_close(predict(*case.build_arguments(x.clone())), expected, rtol=1e-4, atol=1e-4)


def build_dynamic_shapes(arguments):
    axes = {0: torch.export.Dim("rows")}
    return tuple(dict.fromkeys(argument, axes) if isinstance(argument, dict) else axes for argument in arguments)


def export_program(module, arguments):
    return torch.export.export(module, arguments, dynamic_shapes=build_dynamic_shapes(arguments)).module()


def export_onnx(module, arguments):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    pytest.importorskip("onnxscript")
    # The exporter would take a trailing dict in `args` for keyword arguments.
    kwargs = dict(zip(inspect.signature(module.forward).parameters, arguments, strict=True))
    program = torch.onnx.export(module, kwargs=kwargs, dynamic_shapes=build_dynamic_shapes(arguments), dynamo=True)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    template = Output.from_value(module(*arguments))

    def predict(*arguments):
        inputs = zip(session.get_inputs(), Output.from_value(arguments).leaves.values(), strict=True)
        outputs = session.run(None, {node.name: tensor.numpy() for node, tensor in inputs})
        return template.build(map(torch.from_numpy, outputs))

    return predict


@pytest.mark.parametrize("adapter_name", ADAPTER_FACTORIES)
@pytest.mark.parametrize(
    "case_name",
    [
        "UserDict",
        "one vector per column",
        "bags",
        "packed",
        "changing width",
        "masked class",
        pytest.param("exported", marks=pytest.mark.slow),
        "dynamically quantized",
        "object",
    ],
)
def test_snapshot_matches_frozen_adapter(case_name, adapter_name):
    case = odd_models.build_case(case_name)
    adapter = build_adapted(case, adapter_name)
    assert_matches_frozen_adapter(adapter.snapshot(), adapter, case)


@pytest.mark.parametrize("adapter_name", ADAPTER_FACTORIES)
@pytest.mark.parametrize(
    "transform", [nn.Module.train, lambda module: pickle.loads(pickle.dumps(module))], ids=["trained", "pickled"]
)
def test_snapshot_ignores_adapter_reset(adapter_name, transform):
    case = EXPORTABLE_CASES["tuple"]()
    x, codes = case.build_arguments(*sample_corrupted_batches(9))
    adapter = build_adapted(case, adapter_name)
    snapshot = adapter.snapshot()
    with adapter.frozen():
        expected = adapter.predict_proba(x, codes)
    assert (expected - case.model(x, codes)[0]).abs().max() > 0.01
    adapter.reset()
    assert_close(transform(snapshot).predict_proba(codes=codes, x=x), expected)


@pytest.mark.parametrize("output_count", [1, 3])
def test_snapshot_applies_repair_scale_and_offset(output_count):
    model = toy.build_model(output_count)
    offset = torch.tensor([0.5, -1.0, 2.0])[: max(output_count, 2)]
    snapshot = build_snapshot(ModelRunner(model), None, {"input[0]": nn.Hardtanh()}, 0.25, offset)
    (x,) = toy.sample_batches(9)
    assert_close(snapshot(x), 0.25 * model(x.clamp(-1, 1)) + (offset if output_count > 1 else -1.5))


def test_snapshot_of_unused_adapter_matches_model():
    (x,) = toy.sample_batches(5)
    assert_close(PFT3A(toy.build_model()).snapshot()(x), toy.build_model()(x))


@pytest.mark.slow
def test_export_of_unused_snapshot_needs_one_call():
    snapshot = PFT3A(toy.build_model()).snapshot()
    (x,) = toy.sample_batches(5)
    with pytest.raises(TypeError, match="call the snapshot once"):
        export_program(snapshot, (x,))
    snapshot(x)
    assert_close(export_program(snapshot, (x,))(x), toy.build_model()(x))


@pytest.mark.slow
@pytest.mark.parametrize("export", [export_program, export_onnx])
@pytest.mark.parametrize("adapter_name", ADAPTER_FACTORIES)
@pytest.mark.parametrize("case_name", EXPORTABLE_CASES)
def test_exported_snapshot_matches_frozen_adapter(case_name, adapter_name, export):
    case = EXPORTABLE_CASES[case_name]()
    adapter = build_adapted(case, adapter_name)
    exported = export(adapter.snapshot(), case.build_arguments(*sample_corrupted_batches(5)))
    assert_matches_frozen_adapter(exported, adapter, case)


@pytest.mark.slow
def test_compiled_snapshot_matches_frozen_adapter():
    case = EXPORTABLE_CASES["tuple"]()
    adapter = build_adapted(case, "repair")
    assert_matches_frozen_adapter(torch.compile(adapter.snapshot(), backend="eager"), adapter, case)


@pytest.mark.slow
def test_snapshot_of_loaded_state_exports_without_call():
    case = EXPORTABLE_CASES["tuple"]()
    adapter = build_adapted(case, "correction")
    restored = ADAPTER_FACTORIES["correction"](case)
    restored.load_state_dict(adapter.state_dict())
    exported = export_program(restored.snapshot(), case.build_arguments(*sample_corrupted_batches(5)))
    assert_matches_frozen_adapter(exported, adapter, case)


RUN_WITHOUT_PACKAGE = """
import sys, torch
sys.modules["pft3a_fast"] = None
x, expected = torch.load("rows.pt")
assert torch.allclose(torch.export.load("model.pt2").module()(x), expected, atol=1e-6)
"""


@pytest.mark.slow
def test_exported_snapshot_runs_without_package(tmp_path):
    snapshot = build_adapted(EXPORTABLE_CASES["tensor"](), "repair").snapshot()
    (x,) = sample_corrupted_batches(5)
    torch.export.save(torch.export.export(snapshot, (x,)), tmp_path / "model.pt2")
    torch.save((x, snapshot(x)), tmp_path / "rows.pt")
    subprocess.run([sys.executable, "-c", RUN_WITHOUT_PACKAGE], check=True, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "export",
    [export_program, export_onnx, lambda module, arguments: torch.export.export(module, arguments, strict=True)],
    ids=["export", "onnx", "strict export"],
)
def test_adapter_export_error_recommends_snapshot(export):
    adapter = PFT3A(toy.build_model()).eval()
    (x,) = toy.sample_batches(300)
    adapter(x)
    initial_state = adapter.state_dict()
    with pytest.raises(Exception, match=r"snapshot\(\)"):
        export(nn.Sequential(adapter).eval(), (x,))
    toy.assert_same_state(adapter.state_dict(), initial_state)
    assert adapter(x).isfinite().all()
