"""What production traffic and serving code do to an adapter."""

import asyncio
import contextlib
import copy
import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import toy
from torch import nn

from pft3a_fast import PFT3A
from pft3a_fast.wrapper import compute_log_probabilities


def test_call_leaves_callers_objects_unchanged(execution_device):
    model = toy.build_model(1, nn.Dropout(0.5), nn.BatchNorm1d(16)).to(execution_device).train()
    weights, batches = copy.deepcopy(model.state_dict()), toy.sample_batches(300, 1, 300, device=execution_device)
    inputs, generator = copy.deepcopy(batches), torch.get_rng_state()
    first, second = PFT3A(model), nn.Sequential(PFT3A(model)).train().requires_grad_(False)
    outputs = toy.serve_batches(first, batches)
    assert torch.equal(outputs, toy.serve_batches(second, batches)) and not outputs.requires_grad
    toy.assert_same_state(first.state_dict(), second[0].state_dict())
    toy.assert_same_state((model.state_dict(), batches, torch.get_rng_state()), (weights, inputs, generator))
    assert model.training and all(value.requires_grad and value.grad is None for value in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_call_ignores_gradient_mode(execution_device, mode):
    def run():
        adapter = toy.create_adapter(toy.build_model(1, nn.BatchNorm1d(16)).to(execution_device), lr=1e-2)
        return toy.serve_batches(
            adapter, toy.sample_batches(256, 200, 200, 300, device=execution_device)
        ), adapter.state_dict()

    with mode():
        inside = run()
    toy.assert_same_state(inside, run())
    assert inside[1]["counters.updates"] == 3


@pytest.mark.parametrize("norm", [nn.Identity(), nn.BatchNorm1d(16), nn.LayerNorm(16)])
@pytest.mark.parametrize("rows", [0, 1, 2, 5])
def test_small_first_call_returns_model_output(execution_device, norm, rows):
    model = toy.build_model(1, norm).to(execution_device)
    adapter, (x,) = PFT3A(model), toy.sample_batches(rows, device=execution_device)
    torch.testing.assert_close(adapter(x), model(x))
    assert adapter.predict_proba(x).shape == (rows, 2)
    diagnostics = adapter.diagnostics()
    assert (diagnostics["steps"], diagnostics["source_prior"], diagnostics["gathered_rows"]) == (0, None, 2 * rows)


def test_buffered_step_equals_whole_batch(execution_device):
    buffering, whole = (toy.create_adapter(toy.build_model().to(execution_device), lr=1e-2) for _ in range(2))
    (x,) = toy.sample_batches(768, device=execution_device)
    toy.serve_batches(buffering, x.split(100))
    toy.serve_batches(whole, x.split(256))
    for name in ("steps", "rows", "source_prior", "target_prior", "correction", "kl"):
        assert buffering.diagnostics()[name] == whole.diagnostics()[name]


def compute_expected_cost(logits, outputs):
    p = compute_log_probabilities(logits).exp()
    return (p.amax(1) - p.gather(1, compute_log_probabilities(outputs).argmax(1, keepdim=True))[:, 0]).mean().item()


@pytest.mark.parametrize("rows", [1, 16, 300])
def test_cost_cap_holds_over_served_rows(execution_device, rows):
    """The correction is learned where it is cheap, and then meets rows that it would all flip."""
    model = toy.build_model().to(execution_device)
    adapter = PFT3A(model, shift_test=False, max_accuracy_cost=0.02, lr=0)
    toy.serve_batches(adapter, toy.sample_batches(512, 512, device=execution_device, shift=-0.3))
    low, high = adapter.diagnostics()["correction"]
    (pool,) = toy.sample_batches(20000, device=execution_device)
    costly = pool[((model(pool) < 0) & (model(pool) > low - high))[:, 0]][:300]
    assert compute_expected_cost(model(costly), model(costly) + (high - low)) > 0.04
    assert 0 < compute_expected_cost(model(costly), toy.serve_batches(adapter, costly.split(rows))) <= 0.02


@pytest.mark.parametrize("non_finite_value", [math.nan, math.inf])
def test_non_finite_rows_affect_no_other_output(execution_device, non_finite_value):
    model = toy.build_model().to(execution_device)
    adapter, clean = PFT3A.paper(model, lr=1e-2), PFT3A.paper(model, lr=1e-2)
    x, later = toy.sample_batches(400, 400, device=execution_device)
    bad = torch.arange(400, device=execution_device) % 50 == 0
    x[bad, 2] = non_finite_value
    outputs = adapter(x)
    torch.testing.assert_close(outputs[~bad], clean(x[~bad]))
    torch.testing.assert_close(outputs[bad], model(x)[bad], equal_nan=True)
    assert adapter(later).isfinite().all() and all(value.isfinite().all() for value in adapter.state_dict().values())
    diagnostics = adapter.diagnostics()
    assert (
        diagnostics["bad_rows"],
        diagnostics["steps"],
        diagnostics["non_finite_updates"],
        diagnostics["updates"],
    ) == (8, 2, 1, 1)


@pytest.mark.parametrize("corrupt", [lambda x: x[:1].expand_as(x), lambda x: x * math.nan], ids=["duplicates", "nan"])
def test_unusable_batch_is_skipped(execution_device, corrupt):
    adapter = toy.create_adapter(toy.build_model().to(execution_device), lr=1e-2)
    first, second = toy.sample_batches(300, 300, device=execution_device)
    adapter(first)
    before = toy.get_learned_state(adapter)
    assert adapter(corrupt(second)).shape == (300, 1)
    toy.assert_same_state(toy.get_learned_state(adapter), before)
    assert adapter.diagnostics()["unusable_batches"] == 1


@pytest.mark.parametrize("first_call", [True, False])
@pytest.mark.parametrize(
    ("corrupt", "error", "message"),
    [
        (lambda x: x[:, :5], ValueError, r"input\[0\].*\[300, 5\]"),
        (lambda x: x.double(), ValueError, r"input\[0\].*float64.*float32"),
        (lambda x: x.to("meta"), ValueError, r"input\[0\].*meta"),
        (lambda x: x[0], ValueError, r"input\[0\].*\[6\]"),
        (lambda x: x.tolist(), TypeError, "must hold a tensor"),
        (lambda x: x.cpu().numpy(), TypeError, "must hold a tensor.*ndarray"),
    ],
)
def test_invalid_input_raises_without_changing_state(execution_device, first_call, corrupt, error, message):
    adapter, (x,) = PFT3A(toy.build_model().to(execution_device)), toy.sample_batches(300, device=execution_device)
    if not first_call:
        adapter(x)
    before = adapter.state_dict()
    with pytest.raises(error, match=message):
        adapter(corrupt(x))
    toy.assert_same_state(adapter.state_dict(), before)
    assert adapter(x).isfinite().all()


def test_diagnostics_have_same_keys_in_every_mode():
    adapters = PFT3A(toy.build_model()), PFT3A.paper(toy.build_model()), PFT3A.paper(toy.build_model(), realign=True)
    keys = [set(adapter.diagnostics()) for adapter in adapters]
    for adapter in adapters:
        adapter(*toy.sample_batches(256))
        keys.append(set(json.loads(json.dumps(adapter.diagnostics()))))
    assert all(results == keys[0] for results in keys)


class NeedsSortedRows(nn.Module):
    def forward(self, x, time):
        if time.unique().numel() >= 100 and (time.diff() < 0).any():  # which trial passes do not show
            raise RuntimeError("the rows must be sorted")
        return self.inner(x)


def test_unjoinable_calls_still_update_correction():
    model = NeedsSortedRows()
    model.inner = toy.build_model()
    adapter = PFT3A.paper(model)
    with pytest.warns(RuntimeWarning, match="must be sorted") as caught:
        outputs = [adapter(x, torch.arange(100)) for x in toy.sample_batches(*[100] * 11)]
    assert len(caught) == 1 and torch.cat(outputs).isfinite().all() and adapter.diagnostics()["steps"] == 3


def test_concurrent_calls_are_serializable(execution_device):
    model = toy.build_model().to(execution_device)
    shared, batches = (
        toy.create_adapter(model, lr=1e-2),
        toy.sample_batches(256, 256, 256, 256, device=execution_device),
    )

    def call(x):
        on_gpu = execution_device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            return shared(x.cpu().to(execution_device)).cpu()

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(call, batches))

    def matches_order(order):
        serial = toy.create_adapter(model, lr=1e-2, cuda_graphs=False)
        return all(torch.equal(serial(batches[i]).cpu(), outputs[i]) for i in order)

    assert any(map(matches_order, itertools.permutations(range(4))))


def test_autocast_caches_no_stale_weights(execution_device):
    def run(cache):
        with torch.autocast(execution_device.type, torch.bfloat16, cache_enabled=cache):
            return toy.serve_batches(
                toy.create_adapter(toy.build_model().to(execution_device), lr=0.1),
                toy.sample_batches(*[256] * 4, device=execution_device),
            )

    assert torch.equal(run(True), run(False))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.filterwarnings("ignore:.*float64")
def test_call_supports_other_dtypes(execution_device, dtype):
    batches = toy.sample_batches(512, 512, 9, device=execution_device)
    adapter = PFT3A.paper(toy.build_model().to(execution_device)).to(dtype)
    outputs = toy.serve_batches(adapter, [x.to(dtype) for x in batches])
    assert outputs.dtype == dtype and adapter.diagnostics()["updates"] == 2
    torch.testing.assert_close(
        outputs.float(),
        toy.serve_batches(PFT3A.paper(toy.build_model().to(execution_device)), batches),
        rtol=0,
        atol=0.06,
    )


def test_correction_follows_label_shift(execution_device):
    model, (source, pool) = toy.build_model(), toy.sample_batches(4096, 100_000, shift=0)
    p = model(pool).detach().sigmoid()[:, 0]
    adapter, results = PFT3A(model.to(execution_device), source_rows=source.to(execution_device)), []
    for odds in (1, 5, 1):  # of class 1, over the source's
        toy.serve_batches(
            adapter, pool[torch.multinomial(odds * p + 1 - p, 30_000, True)].to(execution_device).split(1000)
        )
        results.append(adapter.diagnostics())
    assert [diagnostics["shift"] for diagnostics in results] == ["none", "label shift", "none"]
    assert [diagnostics["strength"] for diagnostics in results] == pytest.approx([0, math.log(5), 0], abs=0.25)


def test_realign_undoes_sensor_fault(execution_device):
    model, (x,) = toy.build_model().to(execution_device), toy.sample_batches(2048, shift=0, device=execution_device)
    faulty = x * torch.tensor([2.5, 1, 1, 1, 1, 1], device=execution_device) + torch.tensor(
        [0, 3, 0, 0, 0, 0], device=execution_device
    )
    outputs = toy.serve_batches(PFT3A(model, realign=True), faulty.split([1024, 1000, 23, 1]))
    assert (outputs - model(x)).abs().mean() < 0.2 * (model(faulty) - model(x)).abs().mean()


def test_frozen_is_local_to_task():
    adapter, (x,) = PFT3A(toy.build_model()), toy.sample_batches(256)

    async def health_check():
        with adapter.frozen():
            await asyncio.sleep(0)
            adapter(x)

    async def request():
        adapter(x)

    async def both():
        await asyncio.gather(health_check(), request())

    asyncio.run(both())
    assert adapter.diagnostics()["steps"] == 1


def test_warmup_warns_if_shift_test_cannot_run(execution_device):
    with pytest.warns(UserWarning, match="source_rows="):
        PFT3A(toy.build_model().to(execution_device)).warmup(torch.rand(64, toy.COLUMNS, device=execution_device))


class TimestampModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = toy.build_model()

    def forward(self, x):
        return self.inner((x - 1.7e9).float())


def test_healthy_float64_inputs_reach_model_unrounded(execution_device):
    model = TimestampModel().to(execution_device)
    source_rows, *batches = (
        x.double() + 1.7e9 for x in toy.sample_batches(1024, 512, 512, shift=0, device=execution_device)
    )
    adapter = PFT3A(model, source_rows=source_rows)
    torch.testing.assert_close(toy.serve_batches(adapter, batches), toy.serve_batches(model, batches))


def test_out_of_memory_in_buffered_step_is_rolled_back():
    errors = []

    def raise_once(_, args):
        if len(args[0]) == 256 and errors:
            raise errors.pop()

    model = toy.build_model()
    model.register_forward_pre_hook(raise_once)
    adapter = PFT3A.paper(model)
    first, second = toy.sample_batches(200, 100)
    adapter(first)
    before = adapter.state_dict()
    errors.append(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        adapter(second)
    toy.assert_same_state(adapter.state_dict(), before)
    adapter(second)
    assert adapter.diagnostics()["updates"] == 1


class BiasedModel(TimestampModel):
    def forward(self, x, bias):
        return self.inner(x) + bias


def test_buffer_scores_each_call_with_its_own_arguments():
    model = BiasedModel()
    adapter = PFT3A.paper(model, lr=0)
    first, second = toy.sample_batches(250, 6)
    adapter(first, 0.0)
    adapter(second, 5.0)
    reference = PFT3A.paper(nn.Identity(), lr=0, scores="logits")
    reference(torch.cat([model(first, 0.0), model(second, 5.0)]))
    assert adapter.diagnostics()["correction"] == pytest.approx(reference.diagnostics()["correction"])
