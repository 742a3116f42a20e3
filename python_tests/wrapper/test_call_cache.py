"""A cached call is parsed without flattening it, and is never confused with another call."""

import sys

import pytest
import torch
from support.odd_models import CustomModel
from torch import nn
from torch.testing import assert_close

from pft3a_fast.wrapper import ModelRunner, calls


class KeywordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 3)

    def forward(self, rows, first=None, second=None, flip=False):
        x = rows.pop("b") - 2 * rows.pop("a") if isinstance(rows, dict) else rows
        x = x + (0 if first is None else 3 * first) - (0 if second is None else 5 * second)
        return self.head(-x if flip else x)


CALL_BUILDERS = [
    lambda a, b: ((a,), {"first": b}),
    lambda a, b: ((a,), {"second": b}),
    lambda a, b: ((), {"second": a, "rows": b}),
    lambda a, b: ((), {"rows": a, "second": b}),
    lambda a, b: ((a, None, b), {"flip": True}),
    lambda a, b: ((a, None, b), {"flip": False}),
    lambda a, b: (({"a": a, "b": b},), {}),
    lambda a, b: (({"b": a, "a": b},), {"first": None}),
]


def compute_logits(runner, *args, **kwargs):
    return runner.run_model(runner.parse_call(args, kwargs)).logits


def test_runner_passes_inputs_without_copying():
    received = []
    runner = ModelRunner(CustomModel(lambda _, *args: (received.append(args), args[0] + args[2])[1]))
    args = torch.randn(5, 6), None, torch.ones(5, 1, dtype=torch.long)
    runner.parse_call(args, {})
    compute_logits(runner, *args)
    assert all(actual is expected for actual, expected in zip(received[-1], args, strict=True))


def test_runner_records_no_graph_without_weights():
    assert not compute_logits(ModelRunner(CustomModel()), torch.randn(5, 6, requires_grad=True)).requires_grad


@pytest.mark.parametrize("other_scale", [2.0, torch.full((1, 1), 2.0), torch.tensor(2.0), None])
def test_cache_distinguishes_argument_types(other_scale):
    model = CustomModel(lambda _, x, scale: x if scale is None else x * scale)
    runner = ModelRunner(model)
    x = torch.randn(5, 6)
    for scale in (torch.rand(5, 1), other_scale, 3.0, torch.rand(5, 1), other_scale):
        assert_close(compute_logits(runner, x, scale), model(x, scale))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_cache_binds_keywords_flags_and_dicts(mode, monkeypatch):
    model = KeywordModel()
    runner = ModelRunner(model)
    for iteration, row_count in enumerate((5, 5, 7, 1)):
        if iteration == 2:  # from here on, every call must hit a template
            monkeypatch.setattr(runner.call_cache, "_parse_any_call", None)
        for build_call in CALL_BUILDERS:
            with mode():
                a, b = torch.randn(2, row_count, 6)
            args, kwargs = build_call(a, b if iteration else a)  # one tensor passed twice must not become a template
            batch = runner.parse_call(args, kwargs)
            logits = runner.run_model(batch).logits
            assert torch.equal(runner.run_model(batch.map(torch.clone)).logits, logits)
            with torch.no_grad():
                assert_close(logits, model(*args, **kwargs))  # fails if the runner let the model empty the dict


def test_runner_keeps_order_of_many_positional_inputs():
    """The names sort differently: "input[10]" comes before "input[2]"."""
    model = CustomModel(lambda _, *parts: sum(index * part for index, part in enumerate(parts)))
    runner = ModelRunner(model)
    for parts in torch.randn(2, 12, 5, 6):
        assert_close(compute_logits(runner, *parts), model(*parts))


def test_cache_evicts_oldest_call(monkeypatch):
    monkeypatch.setattr(calls, "MAX_CACHE_SIZE", 2)
    model = CustomModel(lambda _, x, request_id: x)
    runner = ModelRunner(model)
    x = torch.randn(5, 6)
    for request_id in (0, 1, 2, 0):
        assert_close(compute_logits(runner, x, request_id), model(x, request_id))
    assert len(runner.call_cache.call_specs) == 2


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_runner_binds_keywords_with_undefined_annotations():
    class AnnotatedModel(nn.Linear):
        def forward(self, x: UndefinedType) -> UndefinedType:  # noqa: F821
            return super().forward(x)

    model = AnnotatedModel(6, 3)
    x = torch.randn(5, 6)
    assert_close(compute_logits(ModelRunner(model), x=x), model(x))
