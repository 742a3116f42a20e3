"""Runs the cases on the kernels and on the reference, and falls back to a safer path if they differ."""

import math
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from pft3a_fast.backend import native, skip_verification
from pft3a_fast.selfcheck import adapter_cases, operator_cases
from pft3a_fast.selfcheck.case import Case

FIRST_USE_CASES = operator_cases.FIRST_USE_CASES + adapter_cases.FIRST_USE_CASES
EXTENDED_CASES = operator_cases.EXTENDED_CASES + adapter_cases.EXTENDED_CASES

TOLERANCE = 1e-3  # far above rounding error, because a false positive disables the kernels


class CaseResult(NamedTuple):
    case: str
    passed: bool
    detail: str  # the worst output and its relative error, or the exception

    def __str__(self) -> str:
        return f"{self.case}: {self.detail}"


def choose_path(device: torch.device) -> str:
    """Enable clusters on `device` only if they pass. Return why the kernels must not run even without them, or ""."""
    failures: list[CaseResult] = []
    for uses_clusters in _list_cluster_settings(device):
        results = _run_cases(device, FIRST_USE_CASES, uses_clusters)
        failure = next((result for result in results if not result.passed), None)
        if failure is None:
            _use_clusters(device, uses_clusters)
            if failures:
                reason = _describe_failure(failures[0])
                message = f"pft3a_fast runs without thread block clusters on {device}, as {reason}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return ""
        failures.append(failure)
    return _describe_failure(failures[-1])


def run_all_cases(device: torch.device) -> dict[str, list[CaseResult]]:
    """Return every case's result, for each kernel path that `device` has."""
    results = {}
    for uses_clusters in _list_cluster_settings(device):
        path = f"{device} with clusters" if uses_clusters else str(device)
        results[path] = _run_cases(device, FIRST_USE_CASES + EXTENDED_CASES, uses_clusters)
    return results


def _describe_failure(result: CaseResult) -> str:
    return f"they failed their self-check ({result}). Please report this with the output of `pft3a info --check`"


def _use_clusters(device: torch.device, enabled: bool) -> bool:
    """Request thread block clusters on or off, and return whether they are now on."""
    return device.type == "cuda" and native.cuda_use_clusters(device.index, enabled)


def _list_cluster_settings(device: torch.device) -> list[bool]:
    """Return the settings that `device` supports, the fastest first."""
    supports_clusters = os.environ.get("PFT3A_CUDA_CLUSTERS") != "0" and _use_clusters(device, True)
    _use_clusters(device, False)
    return [True, False] if supports_clusters else [False]


def _run_cases(device: torch.device, cases: Sequence[Case], uses_clusters: bool) -> list[CaseResult]:
    """Run `cases` on a new thread, which has none of the caller's modes, such as autocast or fake tensors."""

    def compare_cases() -> list[CaseResult]:
        torch.autograd.set_multithreading_enabled(False)  # the caller may be autograd's only thread for this GPU
        with skip_verification():
            return [_compare_case(case, device) for case in cases]

    sync_debug_mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0  # applies to all threads
    try:
        if sync_debug_mode:
            torch.cuda.set_sync_debug_mode(0)
        _use_clusters(device, uses_clusters)
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(compare_cases).result()
    finally:
        _use_clusters(device, False)
        if sync_debug_mode:
            torch.cuda.set_sync_debug_mode(sync_debug_mode)


def _compare_case(case: Case, device: torch.device) -> CaseResult:
    arguments = ", ".join(f"{key}={value}" for key, value in case.keywords.items())
    case_name = f"{case.func.__name__.removeprefix('run_')}({arguments})"
    try:
        expected = case(None)
        actual = case(device)
        errors = {name: _compute_relative_error(output, expected[name]) for name, output in actual.items()}
    except torch.OutOfMemoryError:
        raise  # it says nothing about the kernels
    except Exception as error:
        return CaseResult(case_name, False, f"{type(error).__name__}: {error}".partition("\n")[0])
    worst_name = max(errors, key=lambda name: errors[name] / _get_tolerance(actual[name].dtype))
    passed = errors[worst_name] <= _get_tolerance(actual[worst_name].dtype)
    return CaseResult(case_name, passed, f"{worst_name} is off by {errors[worst_name]:.1e}")


def _get_tolerance(dtype: torch.dtype) -> float:
    return TOLERANCE + torch.finfo(dtype).eps if dtype.is_floating_point else 1e-12


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the error relative to the norm of `expected`, or infinity if their non-finite elements differ."""
    actual = actual.detach().cpu().double()
    expected = expected.detach().double()
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    error_norm = (actual - expected).masked_fill(is_equal, 0).norm()
    expected_norm = expected.nan_to_num(0, 0, 0).norm().clamp_min(1e-30)
    return (error_norm / expected_norm).nan_to_num(math.inf, math.inf).item()
