"""The adapters in adapters_0.1.0/. Run with release 0.1.0 installed, this file writes them again."""

import functools
import pickle
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from pft3a_fast import PFT3A

DIRECTORY = Path(__file__).with_name("adapters_0.1.0")


def sample_rows(count, shift, seed):
    return (1 + shift / 2) * torch.randn(count, 3, generator=torch.Generator().manual_seed(seed)) + shift


def build_model():
    network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1)).eval()
    for index, weight in enumerate(network.parameters()):
        weight.data = 0.5 + (index + torch.arange(weight.numel())).sin().view_as(weight) / 4
    network[3].bias.data.fill_(-2.5)
    return network


OPTIONS = {
    "default": {"lr": 1e-2},
    "paper": {
        "shift_test": False,
        "max_accuracy_cost": None,
        "optimizer": functools.partial(torch.optim.Adam, lr=1e-2),
    },
    "source_rows": {"source_rows": sample_rows(300, 0, 0)},
    "realign": {"source_rows": 2 + sample_rows(300, 0, 0), "realign": True},
}
STREAM, QUERY, REST = (
    sample_rows(520, 0.3, 1).split([256, 256, 8]),
    sample_rows(16, 0.3, 2),
    sample_rows(504, 0.3, 3).split([248, 256]),
)

if __name__ == "__main__":
    from pft3a_fast import files  # its path in release 0.1.0

    outputs = {}
    for name, options in OPTIONS.items():
        adapter = PFT3A(build_model(), **options)
        for x in STREAM:
            adapter(x)
        adapter.save(DIRECTORY / f"{name}.safetensors")
        if name == "default":
            files.write_tensors(
                DIRECTORY / "prediction_state", adapter.state_dict(), "prediction state", 1, {"model": ""}
            )
        adapter._runner.gatherer.load(adapter._runner.gatherer.call, adapter._runner.gatherer.rows())  # no stale memory
        (DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(adapter))
        with adapter.frozen():
            outputs[name] = adapter(QUERY.repeat(16, 1))[:16].clone()
        outputs[f"{name}, continued"] = [adapter(x) for x in REST][-1][:16].clone()
    early = PFT3A(build_model())
    early(STREAM[-1])
    early.save(DIRECTORY / "before_a_step.safetensors")
    save_file(outputs, DIRECTORY / "answers.safetensors")
