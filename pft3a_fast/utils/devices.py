"""Choosing a device, and measuring the memory that work takes on it."""

import argparse
import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def choose_device(name: str | torch.device | None) -> torch.device:
    """None is the GPU if there is one. A GPU comes back with its index."""
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} is not available: {str(error).splitlines()[0][:200]}") from error


def _read_resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """Runs `work`, and returns how far it raised the memory in use.

    On a GPU that is the peak of torch's allocator. On the CPU it is the peak of the process's resident memory, which
    includes the kernels' scratch and other libraries' arrays; the result is None where Linux does not report it.
    """
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed memory would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        work()
        return None
    before = _read_resident_bytes("VmRSS")
    work()
    return max(0, _read_resident_bytes("VmHWM") - before)
