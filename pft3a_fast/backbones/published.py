"""Loads TableShift checkpoints, such as FTAT's public source models, which keep the names of older packages."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pft3a_fast.backbones.models import build
from pft3a_fast.utils.files import PathLike

# rtdl 0.0.13 -> rtdl-revisiting-models
_FT_TRANSFORMER_NAMES = {
    "feature_tokenizer.num_tokenizer.": "cont_embeddings.",
    "cls_token.": "cls_embedding.",
    "transformer.head.": "backbone.output.",
    "transformer.blocks.": "backbone.blocks.",
    "linear_first.": "linear1.",
    "linear_second.": "linear2.",
}


def load_published(path: PathLike) -> nn.Module:
    """Load a TableShift checkpoint, or a state dict saved by torch or NumPy. The keys identify the backbone."""
    weights = _read_state_dict(Path(path))
    if "cls_token.weight" in weights:
        return _load_ft_transformer(weights)
    if "categories_offset" in weights:
        raise ValueError(
            f"{path} holds a TabTransformer with categorical tokens, whose layout the current package has changed"
        )
    if "mlp.mlp.0.weight" in weights:  # without tokens, the transformer's weights never run
        head_weights = [weight for name, weight in weights.items() if name.startswith(("norm.", "mlp."))]
        return _load_sequential("tab_transformer", head_weights)
    if "blocks.0.linear.weight" in weights:
        return _load_sequential("mlp", list(weights.values()))
    raise ValueError(f"{path} must hold a TableShift MLP, TabTransformer or FT-Transformer, got {list(weights)[:3]}")


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}. FTAT's source models are at github.com/WNJXYK/FTTA")
    try:
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return dict((saved[0] if isinstance(saved, tuple) else saved).items())  # TableShift adds the optimizer's state
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{path} must hold a state dict, but is damaged or holds other objects") from error


def _load_sequential(backbone: str, weights: list[Tensor]) -> nn.Module:
    """Build `backbone` from `weights`, which are in execution order."""
    matrices = [weight for weight in weights if weight.ndim == 2]
    *hidden, n_classes = map(len, matrices)
    model = build(backbone, matrices[0].shape[1], n_classes, hidden=hidden)
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    return model.eval()


def _load_ft_transformer(weights: dict[str, Tensor]) -> nn.Module:
    renamed: dict[str, Any] = {}
    for name, weight in weights.items():
        for old_prefix, new_prefix in _FT_TRANSFORMER_NAMES.items():
            name = name.replace(old_prefix, new_prefix)
        renamed[f"network.{name}"] = weight
    n_features, width = renamed["network.cont_embeddings.weight"].shape
    depth = sum(name.endswith("W_q.weight") for name in renamed)
    model = build("ft_transformer", n_features, len(weights["transformer.head.linear.bias"]), width=width, depth=depth)
    model.load_state_dict(renamed)
    return model.eval()
