"""The cases of `pft3a bench` under pytest-benchmark: `pytest benchmarks -m quick`, or all of them without `-m`."""

import pytest
import torch

from pft3a_fast.bench import (
    ResultMismatchError,
    Role,
    build_with_peak_memory,
    list_cases,
    prepare_device,
    synchronize_stream,
)

DEVICES = [torch.device("cpu"), *([torch.device("cuda", 0)] if torch.cuda.is_available() else [])]


@pytest.fixture(autouse=True)
def single_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("device", "case", "variant"),
    [
        pytest.param(
            device,
            case,
            variant,
            id=f"{device.type} | {case.name} | {variant.name}",
            marks=[pytest.mark.quick] if case.is_quick and not variant.uses_compiler else [],
        )
        for device in DEVICES
        for case in list_cases(device)
        for variant in case.variants
    ],
)
def test_variant_latency(benchmark, device, case, variant):
    prepare_device(device)
    try:
        case.prepare_inputs()
        workload, benchmark.extra_info["peak_bytes"] = build_with_peak_memory(variant, device)
    except ModuleNotFoundError as error:
        pytest.skip(f"the package {error.name} is not installed")
    except (ResultMismatchError, torch.linalg.LinAlgError) as error:
        if variant.role is Role.LIBRARY:
            raise
        pytest.skip(f"this baseline is not timed: {error}")

    def run_until_ready():
        workload()
        synchronize_stream(device)

    benchmark.group = f"{device.type} | {case.name}"
    benchmark(run_until_ready)
