import copy
import io
import pickle

import pytest
import torch
from support import toy
from torch import nn

from pft3a_fast import PFT3A
from pft3a_fast.adapter import checkpoint
from pft3a_fast.utils import files

SIZES = (256, 300, 100, 100, 100, 7)  # leaves rows buffered


def adam(parameters):
    return torch.optim.Adam(parameters, lr=1e-3)


@pytest.fixture(params=[{"lr": 1e-2}, {"optimizer": adam}], ids=["fused", "adam"])
def build(request, execution_device):
    return lambda: toy.create_adapter(toy.build_model(3, nn.BatchNorm1d(16)).to(execution_device), **request.param)


def serve_stream(adapter, device, seed=0):
    toy.serve_batches(adapter, toy.sample_batches(*SIZES, device=device, seed=seed))
    return adapter


def assert_same_continuation(first, second, device):
    batches = toy.sample_batches(*reversed(SIZES), device=device, seed=5)
    assert torch.equal(toy.serve_batches(first, batches), toy.serve_batches(second, batches))
    toy.assert_same_state(first.state_dict(), second.state_dict())


def test_reset_equals_new_adapter(build, execution_device):
    adapter = serve_stream(build(), execution_device)
    adapter.reset()
    toy.assert_same_state(adapter.state_dict(), build().state_dict())
    assert_same_continuation(adapter, build(), execution_device)


@pytest.mark.parametrize("fresh", [True, False])
@pytest.mark.parametrize("assign", [True, False])
def test_load_state_dict_continues_bit_for_bit(build, execution_device, fresh, assign):
    adapter, other = (
        serve_stream(build(), execution_device),
        build() if fresh else serve_stream(build(), execution_device, seed=1),
    )
    state = adapter.state_dict()
    retained = copy.deepcopy(state)
    other.load_state_dict(state, assign=assign)
    assert other.diagnostics()["gathered_rows"] == 51
    assert_same_continuation(adapter, other, execution_device)
    toy.assert_same_state(state, retained)


@pytest.mark.parametrize("assign", [True, False])
def test_parent_state_dict_holds_adapter_state(build, execution_device, assign):
    parent, other = (
        nn.Sequential(serve_stream(build(), execution_device)),
        nn.Sequential(serve_stream(build(), execution_device, seed=1)),
    )
    other.load_state_dict(parent.state_dict(), assign=assign)
    assert_same_continuation(parent, other, execution_device)
    with pytest.raises(RuntimeError, match="Missing key"):
        other.load_state_dict({})


def test_load_continues_bit_for_bit(build, execution_device, tmp_path):
    adapter, other = serve_stream(build(), execution_device), build()
    adapter.save(tmp_path / "state")
    other.load(tmp_path / "state")
    assert_same_continuation(adapter, other, execution_device)
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def test_deepcopy_is_independent(build, execution_device):
    adapter = serve_stream(build(), execution_device)
    with torch.inference_mode():
        clone = copy.deepcopy(adapter)
    assert_same_continuation(adapter, clone, execution_device)


class StatefulLinear(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last

    def get_extra_state(self):
        return {"trained": "yesterday"}

    def set_extra_state(self, state):
        pass


def test_save_supports_model_with_extra_state(tmp_path):
    adapter = serve_stream(PFT3A(StatefulLinear(toy.COLUMNS, 2)), "cpu")
    adapter.save(tmp_path / "state")
    clone = copy.deepcopy(adapter)
    clone.reset()
    clone.load(tmp_path / "state")
    assert_same_continuation(adapter, clone, "cpu")


def test_pickle_continues_bit_for_bit(execution_device):
    adapter = serve_stream(PFT3A(toy.build_model().to(execution_device)), execution_device)
    assert_same_continuation(adapter, pickle.loads(pickle.dumps(adapter)), execution_device)


def test_to_keeps_state(build, execution_device):
    adapter, moved = serve_stream(build(), execution_device), serve_stream(build(), execution_device)
    moved.to("cpu", torch.float64).to(execution_device, torch.float32)
    assert_same_continuation(adapter, moved, execution_device)
    moved(*toy.sample_batches(6, device=execution_device))  # these rows stay buffered
    moved.cpu().double()
    assert moved(toy.sample_batches(250)[0].double()).dtype == torch.float64
    assert moved.diagnostics()["updates"] == adapter.diagnostics()["updates"] + 1


def test_to_same_device_keeps_graphs(graphed):
    adapter = serve_stream(PFT3A(toy.build_model().to(graphed)), graphed)
    graphs = adapter.diagnostics()["graphs"]
    assert adapter.to(graphed).diagnostics()["graphs"] == graphs > 0


def test_frozen_call_is_read_only(execution_device):
    model = toy.build_model().to(execution_device)
    adapter = serve_stream(PFT3A.paper(model, lr=0), execution_device)
    before, correction = adapter.state_dict(), adapter.diagnostics()["correction"]
    batches = toy.sample_batches(1, 200, 200, 600, device=execution_device)
    with adapter.frozen():
        outputs = toy.serve_batches(adapter, batches)
    toy.assert_same_state(adapter.state_dict(), before)
    torch.testing.assert_close(outputs, toy.serve_batches(model, batches) + (correction[1] - correction[0]))
    assert correction[1] > 0.1


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def save_other_model(path):
    model = toy.build_model()
    model[0].bias.data += 1e-3
    serve_stream(PFT3A(model), "cpu").save(path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (truncate_file, "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save({}, path), "not a saved PFT3A state"),
        (save_other_model, "another model"),
        (lambda path: PFT3A(toy.build_model(3)).save(path), "another model"),
        (lambda path: PFT3A(toy.build_model(), parameters="0").save(path), "other adapted parameters"),
        (lambda path: PFT3A(toy.build_model(), optimizer=adam).save(path), "optimizer"),
        (lambda path: PFT3A.paper(toy.build_model()).save(path), "'shift_test': False"),
        (lambda path: files.write_tensors(path, {}, checkpoint.KIND, 99), "format version 99"),
    ],
)
def test_load_rejects_invalid_file(tmp_path, corrupt, message):
    adapter = serve_stream(PFT3A(toy.build_model()), "cpu")
    before = adapter.state_dict()
    adapter.save(tmp_path / "state")
    corrupt(tmp_path / "state")
    with pytest.raises(ValueError, match=message):
        adapter.load(tmp_path / "state")
    toy.assert_same_state(adapter.state_dict(), before)


def test_failed_write_keeps_old_file(tmp_path):
    path = tmp_path / "state"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), files.write_atomically(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def load_through_file(saved, adapter, directory):
    saved.save(directory / "state")
    adapter.load(directory / "state")


SOURCE, OTHER_SOURCE = toy.sample_batches(300, 300, shift=0)


@pytest.mark.parametrize(
    "load",
    [
        load_through_file,
        lambda saved, adapter, _: adapter.load_state_dict(saved.state_dict()),
        lambda saved, adapter, _: adapter.load_state_dict(saved.state_dict(), strict=False, assign=True),
        lambda saved, adapter, _: nn.Sequential(adapter).load_state_dict(nn.Sequential(saved).state_dict(), False),
    ],
    ids=["file", "state_dict", "not strict", "parent"],
)
@pytest.mark.parametrize(
    ("saved_options", "current_options", "message"),
    [
        ({"model": toy.build_model(1, nn.Identity(), nn.Identity())}, {}, "another model"),
        ({"source_rows": SOURCE}, {}, "its own source_rows"),
        ({}, {"source_rows": SOURCE}, "no source_rows"),
        ({"source_rows": SOURCE}, {"source_rows": OTHER_SOURCE}, "other source_rows"),
        ({"source_prior": (0.7, 0.3)}, {}, r"'source_prior': \[0.7, 0.3\]"),
        ({"zeta": 0.5}, {}, "'zeta': 0.5"),
    ],
)
def test_load_rejects_state_of_other_adapter(tmp_path, load, saved_options, current_options, message):
    saved, adapter = (
        serve_stream(PFT3A(**{"model": toy.build_model(), **options}), "cpu")
        for options in (saved_options, current_options)
    )
    before = adapter.state_dict()
    with pytest.raises(ValueError, match=message):
        load(saved, adapter, tmp_path)
    toy.assert_same_state(adapter.state_dict(), before)


@pytest.mark.filterwarnings("ignore")
def test_load_distinguishes_quantized_models():
    first, second = (torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(toy.COLUMNS, 2))) for _ in range(2))
    state = serve_stream(PFT3A(first), "cpu").state_dict()
    PFT3A(first).load_state_dict(state)
    with pytest.raises(ValueError, match="another model"):
        PFT3A(second).load_state_dict(state)


class AnyWidth(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, : toy.COLUMNS])


def test_reset_forgets_column_layout():
    model, wide = AnyWidth(toy.COLUMNS, 2), torch.randn(300, 9)
    adapter, new = serve_stream(PFT3A(model), "cpu"), PFT3A(model)
    adapter(wide)
    adapter.reset()
    adapter(wide), new(wide)
    toy.assert_same_state(adapter.state_dict(), new.state_dict())


def test_load_rejects_state_with_missing_entry():
    adapter = serve_stream(PFT3A(toy.build_model()), "cpu")
    state = adapter.state_dict()
    for missing in state:
        with pytest.raises(ValueError):
            adapter.load_state_dict({name: value for name, value in state.items() if name != missing})
    toy.assert_same_state(adapter.state_dict(), state)


def test_non_strict_load_allows_unexpected_keys():
    adapter = serve_stream(PFT3A(toy.build_model(), cuda_graphs=False), "cpu")
    state, other = adapter.state_dict() | {"epoch": torch.tensor(3)}, PFT3A(toy.build_model())
    with pytest.raises(ValueError, match="epoch"):
        other.load_state_dict(state)
    assert other.load_state_dict(state, strict=False).unexpected_keys == ["epoch"]
    assert_same_continuation(adapter, other, "cpu")


def test_pickle_names_no_internal_class():
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    adapter = serve_stream(
        PFT3A(toy.build_model(), source_rows=SOURCE, column_names=list("abcdef"), parameters="0"), "cpu"
    )
    clone = Recorder(io.BytesIO(pickle.dumps(adapter))).load()
    assert {name for name in named if name.startswith("pft3a_fast")} == {"pft3a_fast.adapter.pft3a.PFT3A"}
    assert_same_continuation(adapter, clone, "cpu")
    assert clone.diagnostics() == adapter.diagnostics()
    clone.reset()
    toy.assert_same_state(clone.network.model.state_dict(), toy.build_model().state_dict())
