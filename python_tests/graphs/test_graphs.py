import gc
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import simulated_cuda, toy
from support.populations import Population
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pft3a_fast import PFT3A
from pft3a_fast.backend import native
from pft3a_fast.graphs import PADDED_SIZES, HostSyncGuard, streams


def create_adapter_pair(model, **options):
    return toy.create_adapter(model, lr=1e-2, **options), toy.create_adapter(
        model, lr=1e-2, cuda_graphs=False, **options
    )


@pytest.mark.parametrize("options", [{}, {"source_prior": (0.7, 0.3)}, {"shift_test": False}, {"realign": [0]}])
def test_replayed_steps_equal_eager_steps(graphed, options):
    replayed, eager = create_adapter_pair(toy.build_model(1, nn.BatchNorm1d(16)).to(graphed), **options)
    batches = toy.sample_batches(*[256] * 50, *[512] * 25, *[256] * 25, device=graphed)
    assert torch.equal(toy.serve_batches(replayed, batches), toy.serve_batches(eager, batches))
    toy.assert_same_state(replayed.state_dict(), eager.state_dict())
    assert replayed.diagnostics()["graph"] and replayed.diagnostics()["updates"] == 100
    assert eager.diagnostics()["eager_reason"] == "cuda_graphs=False"


def test_replayed_steps_equal_eager_steps_without_source_rows(graphed):
    population = Population()
    replayed, eager = create_adapter_pair(population.model.to(graphed), source_rows=None)
    batches = population.draw_rows(20 * 512, (0.3, 0.7))[0].to(graphed).split(512)
    assert torch.equal(toy.serve_batches(replayed, batches), toy.serve_batches(eager, batches))
    toy.assert_same_state(replayed.state_dict(), eager.state_dict())
    assert replayed.diagnostics()["graph"]
    assert replayed.diagnostics()["shift"] == "label shift"


@pytest.mark.parametrize(("outputs", "realign"), [(1, False), (3, False), (3, True)])
def test_padding_enters_no_statistic(graphed, outputs, realign):
    replayed, eager = create_adapter_pair(toy.build_model(outputs).to(graphed), realign=realign)
    draw = random.Random(0)
    batches = toy.sample_batches(
        300, 700, 700, *(int(2 ** draw.uniform(0, 10.5)) - 1 for _ in range(300)), device=graphed
    )
    batches[1][1:] = torch.nan  # stays in the graph's input buffer
    torch.testing.assert_close(
        toy.serve_batches(replayed, batches), toy.serve_batches(eager, batches), rtol=0, atol=1e-3, equal_nan=True
    )
    torch.testing.assert_close(replayed.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-3)
    assert replayed.diagnostics()["graphs"] <= len([size for size in PADDED_SIZES if size <= 1536]) + 2


def test_replay_does_not_overwrite_earlier_outputs(graphed):
    adapter = PFT3A(toy.build_model().to(graphed))
    retained = [
        (output := adapter(x), output.clone()) for x in toy.sample_batches(*[256, 256, 3, 3] * 3, device=graphed)
    ]
    assert all(torch.equal(output, copy) for output, copy in retained)


def test_output_does_not_wait_for_update(monkeypatch):
    simulated_cuda.install(monkeypatch)
    model = toy.build_model()
    adapter = toy.create_adapter(model, lr=1e-2)
    first, second = toy.sample_batches(256, 256)
    adapter(first)
    before = adapter.state_dict()["network.model.0.weight"]
    adapter(second)
    assert torch.equal(adapter.network.model[0].weight, before)  # still put off
    assert not torch.equal(adapter.state_dict()["network.model.0.weight"], before)


@pytest.mark.parametrize("largest", [1, 100, 256, 600])
def test_warmup_captures_every_graph(graphed, largest):
    adapter = toy.create_adapter(toy.build_model().to(graphed))
    fresh = adapter.state_dict()
    adapter.warmup(*toy.sample_batches(largest, device=graphed))
    toy.assert_same_state(adapter.state_dict(), fresh)
    captured = adapter.diagnostics()["graphs"]
    sizes = [size for size in (1, 2, 5, 17, 100, 255, 256, 257, 400, 600) if size <= largest]
    toy.serve_batches(adapter, toy.sample_batches(*sizes, *[1] * 256, device=graphed))
    assert adapter.diagnostics()["graphs"] == captured and adapter.diagnostics()["updates"] > 0


class PostprocessedModel(nn.Module):
    def __init__(self, postprocess):
        super().__init__()
        self.inner, self.postprocess = toy.build_model(), postprocess

    def forward(self, x):
        return self.postprocess(self.inner(x))


@pytest.mark.parametrize(
    ("postprocess", "cause"),
    [
        (lambda y: y if y.abs().max().item() < 1e9 else -y, "reads a tensor's value"),
        (lambda y: y + 0 * y[y > 0].sum(), "reads a tensor's value"),
        (lambda y: y * torch.tensor([2.0], device=y.device), "builds a tensor"),
        (lambda y: y.index_put((y[:, 0] > 1e9, y.new_zeros(1).long()), y.new_ones(())), "reads a tensor's value"),
        (lambda y: y.masked_fill(y > 1e9, y.new_ones(())), "reads a tensor's value"),
        (lambda y: y + y.std(), "depends on the other rows"),
        (lambda y: (y, y.mean()), "does not have a row per example"),
    ],
)
def test_uncapturable_model_runs_eagerly(graphed, postprocess, cause):
    assert_falls_back(
        *create_adapter_pair(PostprocessedModel(postprocess).to(graphed)),
        toy.sample_batches(300, 5, 600, 300, device=graphed),
        cause,
    )


def assert_falls_back(replayed, eager, batches, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [replayed(x) for x in batches]
    assert len(caught) == 1 and cause in str(caught[0].message)
    torch.testing.assert_close(outputs, [eager(x) for x in batches], rtol=0, atol=0)
    toy.assert_same_state(replayed.state_dict(), eager.state_dict())
    assert cause in replayed.diagnostics()["eager_reason"] and not replayed.diagnostics()["graph"]


def omit_kernel_from_graphs(monkeypatch, kernel):
    simulated_cuda.install(monkeypatch)
    launch = getattr(native, kernel)
    monkeypatch.setattr(native, kernel, lambda *args, **named: simulated_cuda.is_capturing() or launch(*args, **named))


@pytest.mark.parametrize("kernel", ["paper_update", "paper_apply", "objective_gradients", "weight_update"])
def test_capture_detects_missing_paper_kernel(monkeypatch, kernel):
    omit_kernel_from_graphs(monkeypatch, kernel)
    assert_falls_back(
        *create_adapter_pair(toy.build_model(), shift_test=False), toy.sample_batches(256, 300, 5), "first replay"
    )


@pytest.mark.parametrize(
    "kernel", ["repair_cells", "update_repair_plan", "accumulate_statistics", "update_correction", "apply_correction"]
)
def test_capture_detects_missing_default_kernel(monkeypatch, kernel):
    omit_kernel_from_graphs(monkeypatch, kernel)
    batches = [x * (1 + 99 * torch.eye(toy.COLUMNS)[0]) for x in toy.sample_batches(512, 512, 5, shift=0)]
    assert_falls_back(
        *create_adapter_pair(toy.build_model(), source_rows=toy.sample_batches(512, shift=0, seed=9)[0]),
        batches,
        "first replay",
    )


def test_capture_detects_wrong_gradient_at_rest(monkeypatch):
    simulated_cuda.install(monkeypatch)
    launch = native.objective_gradients

    def doubled(*args):
        launch(*args)
        if simulated_cuda.is_capturing():
            args[-2].mul_(2), args[-1].mul_(2)

    monkeypatch.setattr(native, "objective_gradients", doubled)
    replayed, eager = create_adapter_pair(toy.build_model())
    assert_falls_back(replayed, eager, toy.sample_batches(256, 256, 256, shift=0), "first replay")
    assert eager.diagnostics()["updates"] == 0


def test_model_that_moves_weights_runs_eagerly(graphed):
    def flatten(model, _):
        model.retained = model[0].weight.data  # so that the allocator cannot hand the same address out again
        model[0].weight.data = model[0].weight.data.clone()

    model = toy.build_model().to(graphed)
    model.register_forward_pre_hook(flatten)
    assert_falls_back(
        *create_adapter_pair(model, shift_test=False), toy.sample_batches(256, 5, device=graphed), "moves its weights"
    )


def test_capture_is_guarded_on_private_stream(monkeypatch):
    simulated_cuda.install(monkeypatch)
    model, passes = toy.build_model(), []

    def record(*_):
        is_guarded = any(isinstance(mode, HostSyncGuard) for mode in _get_current_dispatch_mode_stack())
        passes.append((simulated_cuda.is_capturing(), is_guarded, simulated_cuda.current_stream()))

    model.register_forward_hook(record)
    PFT3A(model).warmup(*toy.sample_batches(256))
    assert {is_guarded for is_captured, is_guarded, _ in passes if is_captured} == {True}
    captured, eager = ({stream for is_captured, _, stream in passes if is_captured == side} for side in (True, False))
    assert captured.isdisjoint(eager)  # or cuBLAS's workspace would lie outside the graphs' pool


@pytest.mark.gpu
def test_capture_supports_product_derivative():
    """The derivative of `prod` reads a value on the host, but only where no dispatch mode is on."""
    replayed, eager = create_adapter_pair(
        PostprocessedModel(lambda y: y * y.sigmoid().repeat(1, 3).prod(1, True)).cuda(), shift_test=False
    )
    batches = toy.sample_batches(256, 256, device="cuda")
    torch.testing.assert_close(toy.serve_batches(replayed, batches), toy.serve_batches(eager, batches))
    assert replayed.diagnostics()["graph"]


@pytest.mark.parametrize("failing", ["capture_begin", "capture_end"])
def test_failed_capture_closes_memory_pool(monkeypatch, failing):
    cuda, calls = simulated_cuda.install(monkeypatch), []
    replayed, eager = create_adapter_pair(toy.build_model(), shift_test=False)
    assert torch.equal(*(adapter(*toy.sample_batches(1)) for adapter in (replayed, eager)))

    class Broken(simulated_cuda.Graph):
        def capture_begin(self, capture_error_mode, pool=None):
            if pool and failing == "capture_begin":
                raise RuntimeError("the driver said no")
            super().capture_begin(capture_error_mode, pool)

        def capture_end(self):
            super().capture_end()
            if self.pool:
                raise RuntimeError("the driver said no")
            calls.append("a capture that ends well")

    cuda.CUDAGraph = Broken
    monkeypatch.setattr(streams, "_end_pool", lambda index, pool: calls.append("end"))
    monkeypatch.setattr(streams, "_release_pool", lambda index, pool: calls.append("release"))
    assert_falls_back(replayed, eager, toy.sample_batches(256, 300), "the driver said no")
    del replayed
    assert calls == ["end", "release", "a capture that ends well"] and not any(streams._IDLE_CONTEXTS.values())


def test_calls_on_changing_streams_stay_in_order(monkeypatch):
    simulated_cuda.install(monkeypatch)
    replayed, eager = create_adapter_pair(toy.build_model(), shift_test=False)
    batches = toy.sample_batches(4, 4, 256, 4, 256, 256)
    replayed.warmup(batches[-1])
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:  # each thread has a stream of its own
        outputs = [thread.submit(replayed, x).result() for thread, x in zip([first, second] * 3, batches, strict=True)]
    assert torch.equal(torch.cat(outputs), toy.serve_batches(eager, batches))


def test_toggling_autocast_reuses_no_stale_graph(graphed):
    replayed, eager = create_adapter_pair(toy.build_model().to(graphed))
    for index, x in enumerate(toy.sample_batches(*[256] * 6, device=graphed)):
        with torch.autocast(graphed.type, torch.bfloat16, enabled=index % 2 == 1):
            output = replayed(x)
            assert output.dtype == (torch.bfloat16 if index % 2 else torch.float32)
            assert torch.equal(output, eager(x))


def test_dropped_adapter_is_freed_without_collection(execution_device):
    adapter = PFT3A(toy.build_model().to(execution_device))
    toy.serve_batches(adapter, toy.sample_batches(256, 3, device=execution_device))
    dispatcher = weakref.ref(adapter._dispatcher)
    gc.disable()
    try:
        del adapter
        assert dispatcher() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_warm_step_does_not_synchronize():
    adapter = toy.create_adapter(toy.build_model().cuda())
    batches = toy.sample_batches(512, 300, 200, 200, 1, shift=1, device="cuda")
    adapter.warmup(batches[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        toy.serve_batches(adapter, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert adapter.diagnostics()["updates"] == 3


@pytest.mark.gpu
def test_dropped_adapters_leave_no_gpu_memory_behind():
    def measure_allocated_bytes(adapters):
        for _ in range(adapters):
            PFT3A.paper(toy.build_model().cuda())(*toy.sample_batches(256, device="cuda"))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    baseline_bytes = measure_allocated_bytes(32)  # cuBLAS keeps a workspace for each stream of torch's pool
    assert measure_allocated_bytes(50) <= baseline_bytes + (1 << 20)


class Synchronizing(nn.Module):
    """No dispatch mode sees this wait, so the real capture fails."""

    def forward(self, x):
        torch.cuda.current_stream().synchronize()
        return x


@pytest.mark.gpu
def test_failed_gpu_capture_leaves_torch_usable():
    replayed, eager = create_adapter_pair(toy.build_model(1, Synchronizing()).cuda(), shift_test=False)
    assert_falls_back(replayed, eager, toy.sample_batches(256, 300, device="cuda"), "CUDA error")
    assert torch.rand(4, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()  # which releases nothing while the allocator takes a capture to be under way
    assert torch.cuda.memory_reserved() <= reserved
    later = PFT3A.paper(toy.build_model().cuda())
    assert later(*toy.sample_batches(256, device="cuda")).isfinite().all() and later.diagnostics()["graph"]


@pytest.mark.gpu
def test_graphs_outlive_the_cublas_workspaces_that_torch_compile_drops():
    replayed, eager = create_adapter_pair(
        nn.Sequential(nn.Linear(toy.COLUMNS, 512), nn.ReLU(), nn.Linear(512, 3)).cuda(), shift_test=False
    )
    for x in toy.sample_batches(4096, 4096, 4096, device="cuda"):
        torch.testing.assert_close(replayed(x), eager(x), rtol=1e-4, atol=1e-4)
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    assert replayed.diagnostics()["graph"]


@pytest.mark.gpu
def test_capture_succeeds_while_loader_pins_memory():
    adapter = PFT3A(toy.build_model().cuda())
    for x in torch.utils.data.DataLoader(torch.cat(toy.sample_batches(4096)), 256, num_workers=1, pin_memory=True):
        adapter(x.cuda(non_blocking=True))
    assert adapter.diagnostics()["graph"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_replay_supports_non_current_device():
    batches = toy.sample_batches(256, 300, 7)
    outputs = [
        toy.serve_batches(PFT3A(toy.build_model().to(gpu)), [x.to(gpu) for x in batches])
        for gpu in ("cuda:0", "cuda:1")
    ]
    torch.testing.assert_close(outputs[1].cpu(), outputs[0].cpu())
    assert outputs[1].device.index == 1 and torch.cuda.current_device() == 0
