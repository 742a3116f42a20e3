"""The self-check detects faults in the adapter's kernels."""

import pytest
import torch

from pft3a_fast import selfcheck
from pft3a_fast.backend import native
from pft3a_fast.selfcheck import adapter_cases, comparison

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def only_adapter_cases(monkeypatch):
    monkeypatch.setattr(comparison, "FIRST_USE_CASES", adapter_cases.FIRST_USE_CASES)


def test_selfcheck_passes_correct_adapter_kernels():
    assert selfcheck.choose_path(CPU) == ""


@pytest.mark.parametrize(
    ("kernel_name", "get_output"),
    [
        ("paper_statistics", lambda args, kwargs: args[-1]),
        ("paper_update", lambda args, kwargs: args[-1]),
        ("paper_apply", lambda args, kwargs: args[-1]),
        ("weight_update", lambda args, kwargs: args[0][0]),
    ],
)
def test_selfcheck_detects_error_in_step_kernel(monkeypatch, kernel_name, get_output):
    kernel = getattr(native, kernel_name)

    def run_faulty_kernel(*args, **kwargs):
        kernel(*args, **kwargs)
        output = get_output(args, kwargs)
        if output is not None:
            output.view(-1)[1::2] *= 1.05

    monkeypatch.setattr(native, kernel_name, run_faulty_kernel)
    assert "is off by" in selfcheck.choose_path(CPU)


@pytest.mark.parametrize(
    "kernel_name",
    ["accumulate_statistics", "update_correction", "apply_correction", "update_repair_plan", "repair_cells"],
)
def test_selfcheck_detects_skipped_kernel(monkeypatch, kernel_name):
    # Reused memory might hold the reference's result.
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    monkeypatch.setattr(native, kernel_name, lambda *arguments: None)
    assert "is off by" in selfcheck.choose_path(CPU)


@pytest.mark.parametrize("case", adapter_cases.EXTENDED_CASES, ids=lambda case: case.func.__name__)
def test_extended_case_matches_reference(monkeypatch, case):
    monkeypatch.setattr(comparison, "FIRST_USE_CASES", [case])
    assert selfcheck.choose_path(CPU) == ""
