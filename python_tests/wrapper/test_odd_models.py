"""The runner and the adapter accept every call that the bare model accepts."""

import copy
import warnings

import pytest
import torch
from support import odd_models, toy
from torch.testing import assert_close

from pft3a_fast import PFT3A
from pft3a_fast.wrapper import ColumnLayout, ModelRunner

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:.*weights fixed", "ignore::FutureWarning")
SLOW_CASES = {"exported", "exported body", "nested"}


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_CASES)) for name in odd_models.BUILDERS]
)
def case(request):
    return odd_models.build_case(request.param)


@pytest.mark.parametrize("first_size", [40, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 2, 6, 7))])
def test_runner_reads_model_for_any_first_batch_size(case, first_size):
    runner = ModelRunner(case.model)
    layout = None
    for x in toy.sample_batches(first_size, 3, 1, 6, 40, 2, 7):
        batch = runner.parse_call(case.build_arguments(x), {})
        layout = layout or ColumnLayout.from_batch(batch)
        expected = case.model(*case.build_arguments(x.clone())).detach()
        assert (batch.row_count, batch.spec.class_count, batch.spec.kind) == (len(x), 3, "logits")
        assert layout.read_columns(batch).shape == (len(x), layout.column_count)
        assert_close(runner.run_model(batch).logits, expected)
        assert len(runner(batch).features) == len(x)
    assert batch.is_separable == case.is_separable
    assert case.non_trainable_reason in batch.spec.non_trainable_reason
    assert bool(case.non_trainable_reason) == bool(batch.spec.non_trainable_reason)


@pytest.mark.parametrize("create_adapter", [PFT3A, PFT3A.paper])
@pytest.mark.slow
def test_adapter_learns_from_calls_of_any_size(case, create_adapter):
    adapter = create_adapter(case.model)
    with warnings.catch_warnings(record=True) as caught, torch.inference_mode():
        warnings.simplefilter("always")
        for x in toy.sample_batches(1, 127, 64, 64, 256, 300, shift=1):
            argument = x.clone()
            output = adapter(*case.build_arguments(argument))
            assert torch.equal(argument, x)
    diagnostics = adapter.diagnostics()
    assert (diagnostics["steps"], diagnostics["rows"], diagnostics["bad_rows"]) == (3, 812, 0)
    assert sum("fixed" in str(warning.message) for warning in caught) == bool(case.non_trainable_reason)
    if create_adapter == PFT3A.paper:
        assert (diagnostics["updates"] == 0) == bool(case.non_trainable_reason)
        assert not torch.allclose(output, case.model(*case.build_arguments(x.clone())), atol=1e-3)


@pytest.mark.parametrize("create_adapter", [PFT3A, PFT3A.paper])
@pytest.mark.slow
def test_adapter_copy_predicts_identically(case, create_adapter):
    adapter = create_adapter(case.model)
    *batches, query = toy.sample_batches(300, 5, 300, shift=1)
    with torch.inference_mode():
        for x in batches:
            adapter(*case.build_arguments(x))
    clone = copy.deepcopy(adapter)
    assert_close(clone(*case.build_arguments(query)), adapter(*case.build_arguments(query)), rtol=0, atol=0)
