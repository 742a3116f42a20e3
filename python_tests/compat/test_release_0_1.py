"""What release 0.1.0's adapters saved."""

import pickle

import pytest
import torch
from compat.release_0_1 import DIRECTORY, OPTIONS, QUERY, REST, STREAM, build_model
from safetensors.torch import load_file
from support import toy

from pft3a_fast import PFT3A

EXPECTED = load_file(DIRECTORY / "answers.safetensors")


def load_state_file(name, file=None):
    adapter = PFT3A(build_model(), **OPTIONS[name])
    adapter.load(DIRECTORY / (file or f"{name}.safetensors"))
    return adapter


def load_pickle(name):
    return pickle.loads((DIRECTORY / f"{name}.pickle").read_bytes())


def load_repickled(name):
    """Before any call, so that the old correction travels in the new format."""
    return pickle.loads(pickle.dumps(load_pickle(name)))


def predict_frozen(adapter):
    with adapter.frozen():
        return adapter(QUERY)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("load_adapter", [load_state_file, load_pickle, load_repickled])
def test_adapter_continues_from_recorded_predictions(name, load_adapter):
    adapter = load_adapter(name)
    diagnostics = adapter.diagnostics()
    assert [diagnostics[key] for key in ("rows", "steps", "updates", "gathered_rows")] == [520, 2, 2, 8]
    assert (EXPECTED[name] - build_model()(QUERY)).abs().min() > 0.01
    torch.testing.assert_close(predict_frozen(adapter), EXPECTED[name])
    outputs = [adapter(x) for x in REST]
    assert adapter.diagnostics()["steps"] == 4
    if name == "paper":
        torch.testing.assert_close(outputs[-1][:16], EXPECTED["paper, continued"])
    adapter.reset()
    torch.testing.assert_close(predict_frozen(adapter), build_model()(QUERY))


def test_prediction_state_loads_as_adapter_state():
    toy.assert_same_state(
        load_state_file("default", "prediction_state").state_dict(), load_state_file("default").state_dict()
    )


def test_state_keeps_rows_from_before_first_step():
    load_adapter, new = (
        pickle.loads(pickle.dumps(load_state_file("default", "before_a_step.safetensors"))),
        PFT3A(build_model(), lr=1e-2),
    )
    new(STREAM[-1])
    assert torch.equal(toy.serve_batches(load_adapter, REST), toy.serve_batches(new, REST))
    toy.assert_same_state(load_adapter.state_dict(), new.state_dict())


def test_load_rejects_other_model_or_options():
    other = build_model()
    other[1].running_mean += 1e-3
    with pytest.raises(ValueError, match="another model"):
        PFT3A(other).load(DIRECTORY / "default.safetensors")
    with pytest.raises(ValueError, match="'realign': True"):
        PFT3A(build_model()).load(DIRECTORY / "realign.safetensors")
