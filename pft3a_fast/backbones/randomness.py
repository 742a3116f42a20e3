"""Seeded randomness for code that can only draw from torch's global generators, such as dropout."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def seed_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their state on exit."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
