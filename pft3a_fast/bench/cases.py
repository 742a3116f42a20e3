"""Benchmark cases, and how one is verified and measured."""

import dataclasses
import enum
import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pft3a_fast.backend import explain_missing_kernels
from pft3a_fast.bench.timing import Clock, Timing, Workload, get_capture_stream, time_interleaved
from pft3a_fast.utils.devices import measure_peak_bytes

RELATIVE_TOLERANCE = 1e-3  # float32 eigenvectors of a flat spectrum are accurate to about 1e-4


class Role(enum.StrEnum):
    """How a variant enters the summary. The values are written to the JSON report."""

    LIBRARY = "ours"
    EXACT_BASELINE = "exact"  # needs no knowledge of the input
    FITTED_BASELINE = "fitted"  # iterative, with the fewest iterations that pass the check on this input
    LOWER_BOUND = "yardstick"  # does part of the job, to give the scale


class ResultMismatchError(ValueError):
    """A variant's result differs from the expected one."""


@dataclasses.dataclass
class Variant:
    name: str
    role: Role
    build: Callable[[], Workload]  # returns a warmed-up, verified workload, or raises ResultMismatchError
    uses_compiler: bool = False


@dataclasses.dataclass
class Case:
    """One job on one input. The first of `variants` is the library's public call."""

    job: str
    input: str
    prepare_inputs: Callable[[], object]  # runs first, so that the inputs count towards no variant's memory
    variants: list[Variant]
    is_quick: bool

    @property
    def name(self) -> str:
        return f"{self.job}: {self.input}"


@dataclasses.dataclass
class Measurement:
    job: str
    input: str
    variant: str
    role: Role
    timing: Timing | None = None
    peak_bytes: int | None = None
    failure: str | None = None  # why a baseline was not timed


def check_results(actual_results: Sequence[Tensor], expected_results: Sequence[Tensor]) -> None:
    """Raise ResultMismatchError unless each result is within `RELATIVE_TOLERANCE` of the expected CPU tensor."""
    for actual, expected in zip(actual_results, expected_results, strict=True):
        difference = actual.detach().cpu().double() - expected.double()
        error = (difference.norm() / expected.double().norm().clamp_min(1e-30)).item()
        if not error <= RELATIVE_TOLERANCE:
            raise ResultMismatchError(f"the relative error must be at most {RELATIVE_TOLERANCE}, got {error:.1e}")


def prepare_device(device: torch.device) -> None:
    """Check that `device` has kernels, and allocate cuBLAS's workspaces, which would count as a variant's memory."""
    if reason := explain_missing_kernels(device, torch.float32):
        raise ValueError(f"there are no kernels to measure on {device}, because {reason}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        for stream in (torch.cuda.current_stream(), get_capture_stream(device.index)):
            with torch.cuda.stream(stream):  # the backward pass runs on another thread, with a separate workspace
                layer = torch.nn.Linear(64, 64, device=device)
                layer(layer(torch.ones(64, 64, device=device))).sum().backward()
        torch.cuda.synchronize()


def build_with_peak_memory(variant: Variant, device: torch.device) -> tuple[Workload, int | None]:
    """Return the workload and its peak bytes. On a GPU these include the build, where CUDA graphs allocate."""
    gc.collect()
    if device.type == "cuda":
        workloads: list[Workload] = []
        peak_bytes = measure_peak_bytes(lambda: workloads.append(variant.build()), device)
        return workloads[0], peak_bytes
    workload = variant.build()
    return workload, measure_peak_bytes(workload, device)


def measure_case(
    case: Case, device: torch.device, seconds: float, clock: Clock, with_compiler: bool
) -> list[Measurement]:
    """Time each variant of `case`. A failure of the library raises; a failed baseline is reported and not timed."""
    measurements = []
    workloads = []
    case.prepare_inputs()
    for variant in case.variants:
        if variant.uses_compiler and not with_compiler:
            continue
        measurement = Measurement(case.job, case.input, variant.name, variant.role)
        measurements.append(measurement)
        try:
            workload, measurement.peak_bytes = build_with_peak_memory(variant, device)
            workloads.append(workload)
        except (ResultMismatchError, RuntimeError, ImportError) as error:
            if variant.role is Role.LIBRARY and isinstance(error, ResultMismatchError):
                raise ResultMismatchError(f"{variant.name} fails its check in {case.name}: {error}") from error
            if variant.role is Role.LIBRARY:
                raise
            measurement.failure = str(error).partition("\n")[0]
    verified = [measurement for measurement in measurements if measurement.failure is None]
    for measurement, timing in zip(verified, time_interleaved(workloads, device, seconds, clock), strict=True):
        measurement.timing = timing
    return measurements
