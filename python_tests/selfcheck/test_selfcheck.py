"""The kernels' self-check. The emulation's tests run it on the CUDA sources, clusters included."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from pft3a_fast import backend, ops, reference, selfcheck
from pft3a_fast.backend import explain_missing_kernels
from pft3a_fast.cli import main
from pft3a_fast.ops import checks, plan
from pft3a_fast.selfcheck import comparison

CPU = torch.device("cpu")
GPU = torch.device("cuda", 1)


def inject_fault(monkeypatch, operator_name, corrupt, output_index=0):
    """Pass an operator's output through `corrupt`, or with `output_index=None` its first argument's gradient."""
    operator = getattr(ops, operator_name)

    def run_faulty_operator(first_input, *args, **kwargs):
        if output_index is None and first_input.requires_grad:
            first_input.register_hook(corrupt)
        result = operator(first_input, *args, **kwargs)
        if output_index is not None:
            output = (result[output_index] if isinstance(result, tuple) else result).data
            output.copy_(corrupt(output))
        return result

    monkeypatch.setattr(ops, operator_name, run_faulty_operator)


@pytest.fixture
def mock_gpu(monkeypatch):
    """Simulates an unverified GPU: the operators query its status, and run on the CPU's kernels."""
    state = SimpleNamespace(check_count=0, is_capturing=False)

    def verify_kernels(device):
        state.check_count += 1
        return selfcheck.choose_path(CPU)

    monkeypatch.setattr(backend, "_verification_results", {})
    monkeypatch.setattr(backend, "_verify_kernels", verify_kernels)
    monkeypatch.setattr(backend, "explain_unusable_gpu", lambda device: "")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    monkeypatch.setattr(checks, "explain_missing_kernels", lambda *_: explain_missing_kernels(GPU, torch.float32))
    monkeypatch.setattr(plan, "is_verified", lambda device: backend.is_verified(GPU))
    monkeypatch.setattr(plan, "_plans", {})
    backend.warn_reference_fallback.cache_clear()
    return state


def test_package_import_installs_selfcheck():
    assert backend._verify_kernels is selfcheck.choose_path


@pytest.mark.slow
def test_selfcheck_passes_correct_kernels_on_every_path(device):
    device = torch.empty(0, device=device).device
    results = [result for path_results in selfcheck.run_all_cases(device).values() for result in path_results]
    assert [result for result in results if not result.passed] == []
    assert selfcheck.choose_path(device) == ""


@pytest.mark.parametrize(
    ("operator_name", "output_index"),
    [
        *((name, None) for name in ("entropy", "top_eigh", "projected_kl", "objective")),
        *((name, 0) for name in ("entropy", "masked_moments", "top_eigh", "projected_kl", "objective")),
        *((name, 1) for name in ("masked_moments", "top_eigh")),
    ],
)
def test_selfcheck_detects_one_percent_error(monkeypatch, operator_name, output_index):
    inject_fault(monkeypatch, operator_name, lambda tensor: 1.01 * tensor, output_index)
    assert "failed their self-check" in selfcheck.choose_path(CPU)


def raise_launch_error(tensor):
    raise RuntimeError("CUDA error: too many resources requested for launch")


@pytest.mark.parametrize(
    ("corrupt", "detail"),
    [(lambda tensor: tensor * torch.nan, "is off by inf"), (raise_launch_error, "too many resources")],
)
def test_failed_selfcheck_selects_reference_with_one_warning(monkeypatch, mock_gpu, corrupt, detail):
    inject_fault(monkeypatch, "projected_kl", corrupt)
    logits = torch.randn(50, 1)
    features = torch.randn(50, 8)
    with pytest.warns(RuntimeWarning, match=f"PyTorch reference.*{detail}") as records:
        losses = [ops.objective(logits, features).loss for _ in range(2)]
    assert losses == 2 * [reference.objective(logits, features).loss]
    assert [record.filename for record in records] == [__file__]
    assert mock_gpu.check_count == 1


def test_selfcheck_is_retried_after_out_of_memory(monkeypatch, mock_gpu):
    def raise_out_of_memory(tensor):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        inject_fault(patch, "objective", raise_out_of_memory)
        explain_missing_kernels(GPU, torch.float32)
    assert explain_missing_kernels(GPU, torch.float32) == ""


def test_selfcheck_is_deferred_during_capture(mock_gpu):
    features = torch.randn(50, 8)
    mock_gpu.is_capturing = True
    ops.objective(features, features)
    assert explain_missing_kernels(GPU, torch.float32) == ""
    assert mock_gpu.check_count == 0
    mock_gpu.is_capturing = False
    ops.objective(features, features)
    assert mock_gpu.check_count == 1
    assert backend.is_verified(GPU)


def test_selfcheck_runs_once_for_concurrent_threads(monkeypatch, mock_gpu):
    inject_fault(monkeypatch, "top_eigh", torch.zeros_like)
    barrier = threading.Barrier(4)

    def query_status(_):
        barrier.wait()
        return explain_missing_kernels(GPU, torch.float16)

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(query_status, range(4)))
    assert mock_gpu.check_count == 1


def wrap_entropy(create_context):
    def compute_entropy(logits):
        with create_context() as mode:
            return ops.entropy(mode.from_tensor(logits) if isinstance(mode, FakeTensorMode) else logits)

    return compute_entropy


@pytest.mark.parametrize(
    "first_call",
    [
        pytest.param(wrap_entropy(torch.inference_mode), id="inference"),
        pytest.param(wrap_entropy(lambda: torch.autocast("cpu")), id="autocast"),
        pytest.param(wrap_entropy(lambda: torch.device("meta")), id="default device"),
        pytest.param(wrap_entropy(lambda: torch.autograd.set_detect_anomaly(True)), id="anomaly detection"),
        pytest.param(wrap_entropy(torch.autograd.forward_ad.dual_level), id="forward mode"),
        pytest.param(wrap_entropy(FakeTensorMode), id="fake tensors", marks=pytest.mark.slow),
        pytest.param(lambda x: torch.func.grad(lambda x: ops.entropy(x).sum())(x), id="func", marks=pytest.mark.slow),
        pytest.param(
            lambda x: torch.compile(lambda x: ops.entropy(x), backend="aot_eager", fullgraph=True)(x),
            id="compile",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_selfcheck_passes_under_any_caller_mode(mock_gpu, first_call):
    logits = torch.randn(5, 3)
    random_state = torch.get_rng_state()
    assert first_call(logits).shape[0] == 5
    assert mock_gpu.check_count == 1
    assert backend.is_verified(GPU)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_selfcheck_passes_under_any_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        assert selfcheck.choose_path(CPU) == ""
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_info_command_reports_fault_in_extended_case(monkeypatch, capsys):
    inject_fault(monkeypatch, "top_eigh", lambda vectors: vectors * (torch.nan if len(vectors) == 60 else 1), 1)
    assert selfcheck.choose_path(CPU) == ""
    with pytest.raises(SystemExit, match="1 checks failed"):
        main(["info", "--check", "cpu"])
    report = capsys.readouterr().out
    assert "FAILED cpu: top_eigh(size=60, k=16)" in report
    assert all(text in report for text in (torch.__version__, "cpu_instructions", "platform"))


def test_info_command_passes_correct_kernels(monkeypatch, capsys):
    monkeypatch.setattr(comparison, "EXTENDED_CASES", [])
    main(["info", "--check", "cpu"])
    case_count = len(comparison.FIRST_USE_CASES)
    assert f"cpu: {case_count} of {case_count} cases agree" in capsys.readouterr().out
