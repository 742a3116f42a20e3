"""A small classifier and streams for it, quick enough for every test."""

import torch
from torch import nn

from pft3a_fast import PFT3A

COLUMNS = 6


def build_model(outputs=1, *middle):
    """Predicts mostly class 0 on centred rows, and other classes more as the rows' mean rises."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        first, head = nn.Linear(COLUMNS, 16), nn.Linear(16, outputs)
        first.weight.abs_()
        head.weight.abs_().mul_(torch.linspace(1, 0, outputs).flip(0)[:, None])
        head.bias.copy_(-1.6 * torch.linspace(1, 0, outputs).flip(0))
    return nn.Sequential(first, *middle, nn.ReLU(), head).eval()


def sample_batches(*sizes, device="cpu", shift=0.3, seed=0):
    """A shift moves the spread too, as a change of population does."""
    generator = torch.Generator().manual_seed(seed)
    return [((1 + shift / 2) * torch.randn(size, COLUMNS, generator=generator) + shift).to(device) for size in sizes]


def create_adapter(model, **options):
    """Return an adapter with unshifted source rows on the device of `model`, to which `sample_batches` is a shift."""
    if options.get("shift_test", True):
        weight = next(model.parameters())
        options.setdefault("source_rows", sample_batches(1024, shift=0, seed=9)[0].to(weight))
    return PFT3A(model, **options)


def serve_batches(adapter, batches):
    return torch.cat([adapter(x) for x in batches])


def assert_same_state(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def get_learned_state(adapter):
    """The state without its counters and its record of the last batch, which includes the repair's plan."""
    counters = ("rows", "bad_rows", "unusable_batches", "is_usable", "weight_gate")
    state = {name: value for name, value in adapter.state_dict().items() if not name.startswith("repair.")}
    return {name: value for name, value in state.items() if name.split(".")[-1] not in counters}
