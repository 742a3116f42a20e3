"""The adapter's options: their validation, and the choice of weights and optimizer."""

import inspect
import math
import re

import pytest
import torch
from support import toy
from torch import nn

from pft3a_fast import PFT3A
from pft3a_fast.adapter import Options


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("zeta", 1.5),
        ("zeta", "0.7"),
        ("subspace_dim", 0),
        ("subspace_dim", 2.5),
        ("kl_weight", -1),
        ("entropy_weight", math.inf),
        ("lr", math.nan),
        ("pull", 2),
        ("calibrate", "no"),
        ("max_accuracy_cost", 5),
        ("source_prior", [0.5, 0.9]),
        ("source_prior", 0.3),
        ("head", "missing"),
        ("scores", "odds"),
        ("parameters", "missing"),
    ],
)
def test_constructor_rejects_invalid_option(name, value):
    with pytest.raises(ValueError) as raised:
        PFT3A(toy.build_model(), **{name: value})
    assert name in str(raised.value) and repr(value) in str(raised.value)


def test_constructor_rejects_unknown_option():
    with pytest.raises(TypeError, match="'learning_rate'"):
        PFT3A(toy.build_model(), learning_rate=1)


def test_options_are_read_only():
    with pytest.raises(AttributeError, match="fixed at construction"):
        PFT3A(toy.build_model()).lr = 1


def test_call_rejects_source_prior_of_other_length():
    with pytest.raises(ValueError, match="each of the 3 classes, got 2"):
        PFT3A(toy.build_model(3), source_prior=[0.5, 0.5])(*toy.sample_batches(5))


def test_docstring_lists_every_option():
    keywords = set(inspect.signature(PFT3A).parameters)
    assert keywords > set(Options().get_keywords()) and all(
        re.search(rf"\b{name}[:,]", PFT3A.__doc__) for name in keywords
    )
    assert PFT3A(toy.build_model()).options == Options()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0, "optimizer": torch.optim.Adam}, "optimizer has no effect beside lr=0"),
        ({"lr": 0, "parameters": "0"}, "parameters has no effect beside lr=0"),
        ({"lr": 0, "zeta": 0.5}, "zeta has no effect beside lr=0"),
        ({"lr": 1, "optimizer": torch.optim.Adam}, "lr has no effect beside optimizer="),
        ({"kl_weight": 0, "subspace_dim": 2}, "subspace_dim has no effect beside kl_weight=0"),
        ({"calibrate": False, "max_accuracy_cost": 0.5}, "max_accuracy_cost has no effect beside calibrate=False"),
        ({"lr": 0, "zeta": 0.5, "shift_test": False}, None),
        ({"source_prior": (0.7, 0.3), "source_rows": torch.randn(64, toy.COLUMNS)}, None),
    ],
)
def test_constructor_warns_of_ignored_option(options, message, recwarn):
    PFT3A(toy.build_model(), **options)
    assert [str(warning.message)[: len(message or "")] for warning in recwarn] == ([message] if message else [])


def list_moved_parameters(model, **options):
    adapter = toy.create_adapter(model, lr=1e-2, **options)
    toy.serve_batches(adapter, toy.sample_batches(256, 256))
    own = adapter.network.model.named_parameters()
    return [name for name, value in own if not torch.equal(value, model.get_parameter(name))]


def test_parameters_option_selects_adapted_weights():
    model = toy.build_model()
    first = ["0.weight", "0.bias"]
    for selection in ("0", model[0], model[0].parameters(), first, lambda name: name.startswith("0.")):
        assert list_moved_parameters(model, parameters=selection) == first
    model[2].requires_grad_(False)
    assert list_moved_parameters(model) == first
    assert list_moved_parameters(model.requires_grad_(False)) == []
    assert list_moved_parameters(model, parameters="2.bias") == ["2.bias"]


def test_weight_update_handles_tied_or_unused_parameters():
    model = toy.build_model(1, nn.Linear(16, 16), nn.Linear(16, 16))
    model[2].weight = model[1].weight
    model.unused = nn.Parameter(torch.ones(3))
    moved = list_moved_parameters(model)
    assert "1.weight" in moved and "2.weight" not in moved and "unused" not in moved


def test_fused_update_equals_torch_sgd(execution_device):
    model, batches = toy.build_model().to(execution_device), toy.sample_batches(*[256] * 5, device=execution_device)
    batches[2][0] = math.nan
    fused, own = (
        PFT3A.paper(model, lr=1e-2),
        PFT3A.paper(model, optimizer=lambda p: torch.optim.SGD(p, lr=1e-2)),
    )
    torch.testing.assert_close(toy.serve_batches(own, batches), toy.serve_batches(fused, batches), equal_nan=True)
    assert own.diagnostics()["updates"] == 4
    with pytest.raises(ValueError, match="optimizer must be a function"):
        PFT3A.paper(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (torch.randn(5, toy.COLUMNS), ValueError, "source_rows must have at least 32 finite rows, got 5"),
        (torch.randn(50, 3), ValueError, r"source_rows must be an input for the model.*\[50, 3\]"),
        ([[0.0] * toy.COLUMNS] * 50, TypeError, "source_rows must be an input for the model"),
    ],
)
def test_constructor_rejects_invalid_source_rows(rows, error, message):
    with pytest.raises(error, match=message):
        PFT3A(toy.build_model(), source_rows=rows)


def test_torch_optimizer_rejects_float16():
    with pytest.raises(ValueError, match="got float16"):
        PFT3A(toy.build_model().half(), optimizer=torch.optim.Adam)
    with pytest.raises(ValueError, match="got float16"):
        PFT3A(toy.build_model(), optimizer=torch.optim.Adam).half()(toy.sample_batches(5)[0].half())
