"""Lists and flat dicts of tensors."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


def clone_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def copy_tensors(destinations: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Copy in place, because captured graphs hold the addresses of `destinations`."""
    for destination, source in zip(destinations, sources, strict=True):
        destination.detach().copy_(source)


def add_prefix(section: str, entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `entries` under the keys "<section>.<key>"."""
    return {f"{section}.{key}": value for key, value in entries.items()}


def select_section(entries: Mapping[str, Tensor], section: str) -> dict[str, Tensor]:
    """The inverse of `add_prefix`, which leaves out the entries of other sections."""
    prefix = f"{section}."
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}


def encode_json(value: Any) -> Tensor:
    """Return `value` as UTF-8 JSON in a uint8 tensor, which a state dict can hold."""
    return torch.frombuffer(bytearray(json.dumps(value, default=float).encode()), dtype=torch.uint8)


def decode_json(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))


def flatten_optimizer_state(optimizer: torch.optim.Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return its tensors under "optimizer.<parameter index>.<name>", and the rest as JSON values."""
    saved = optimizer.state_dict()
    values = {f"{index}.{name}": value for index, state in saved["state"].items() for name, value in state.items()}
    tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
    scalars = {key: value for key, value in values.items() if key not in tensors}
    metadata = {"type": type(optimizer).__name__, "groups": saved["param_groups"], "values": scalars}
    return add_prefix("optimizer", tensors), metadata
