"""`pft3a info`"""

import argparse
import importlib.metadata
import json
import os
import platform
import sys

import torch

from pft3a_fast import selfcheck
from pft3a_fast.backend import build_info, explain_unusable_gpu
from pft3a_fast.utils.devices import choose_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        nargs="*",
        metavar="DEVICE",
        help="compare the kernels with the PyTorch reference on these devices (default: the CPU and the current GPU)",
    )


def run(args: argparse.Namespace) -> None:
    if args.check is None:
        print(json.dumps(build_info(), indent=2))
        return
    devices = dict.fromkeys(choose_device(name) for name in args.check or ("cpu", None))
    print(json.dumps(build_info() | _describe_environment(), indent=2), flush=True)
    failure_count = sum(map(_check_device, devices))
    if failure_count:
        sys.exit(f"pft3a info: {failure_count} checks failed. Please send all of this output with your bug report.")


def _describe_environment() -> dict[str, object]:
    return {
        "pft3a_fast": [package.version for package in importlib.metadata.distributions(name="pft3a-fast")],
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch_cuda": torch.version.cuda,
        "threads": torch.get_num_threads(),
        "settings": {name: os.environ.get(name) for name in ("PFT3A_CPU_ISA", "PFT3A_CUDA_CLUSTERS")},
    }


def _check_device(device: torch.device) -> int:
    """Print the failed cases on `device` and a summary, and return the number of failures."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"--check takes cpu and cuda devices, got {device}")
    if device.type == "cuda" and (reason := explain_unusable_gpu(device)):
        print(f"FAILED {device}: the kernels cannot start: {reason}")
        return 1
    failure_count = 0
    for path, results in selfcheck.run_all_cases(device).items():
        failures = [result for result in results if not result.passed]
        for failure in failures:
            print(f"FAILED {path}: {failure}")
        print(f"{path}: {len(results) - len(failures)} of {len(results)} cases agree with the reference", flush=True)
        failure_count += len(failures)
    return failure_count
