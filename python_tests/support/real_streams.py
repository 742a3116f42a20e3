"""Encoded real streams with trained source models, from $PFT3A_DATA/streams/*.npz, which the project may not ship."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from pft3a_fast.backbones import load_published


def _build_mlp(weights):
    layers = []
    for key in sorted(key for key in weights if key.endswith(".weight")):
        shape = weights[key].shape
        layers += [nn.LayerNorm(shape)] if len(shape) == 1 else [nn.Linear(shape[1], shape[0]), nn.ReLU()]
    model = nn.Sequential(*layers[:-1])
    model.load_state_dict(weights)
    return model.eval()


def load(path):
    """Return `name`, `model`, `source_prior`, and the rows and labels of the streams `shifted` and `unshifted`."""
    data = {key: torch.from_numpy(array) for key, array in np.load(path).items()}
    if path.stem == "heloc_ft_transformer":
        model = load_published(path.parents[1] / "heloc" / "weights_ft_transformer.npz")
    else:
        model = _build_mlp(
            {key.removeprefix("model."): value for key, value in data.items() if key.startswith("model.")}
        )
    streams = {name: (data[f"x_{name}"], data[f"y_{name}"].long()) for name in ("shifted", "unshifted")}
    return SimpleNamespace(name=path.stem, model=model, source_prior=data["source_prior"], **streams)


def load_all_streams(directory):
    return [load(path) for path in sorted(directory.glob("*.npz"))]
