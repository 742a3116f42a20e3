"""Models, logits and features to measure on."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from pft3a_fast import backbones, demo
from pft3a_fast.utils.synthetic import synthetic

BATCH_SIZE = 1024
STREAM_ROW_COUNT = 4 * BATCH_SIZE
# The sizes of TableShift's HELOC models, whose features are 256, 64 and 8 wide.
MODEL_OPTIONS: dict[str, dict[str, Any]] = {"mlp": {}, "ft_transformer": {}, "tab_transformer": {"hidden": (16, 8)}}
_COLUMN_COUNT = 38
_MIN_FILE_DIMENSION = 8


class AdultRows(NamedTuple):
    unshifted: Tensor
    unshifted_labels: Tensor
    shifted: Tensor


@functools.cache
def load_adult_rows() -> AdultRows:
    """Return the demo's rows, restricted to the columns with the highest variance."""
    task = demo.load()
    rows, labels = task.unshifted
    columns = rows.std(0).topk(_COLUMN_COUNT).indices
    return AdultRows(rows[:, columns], labels, task.shifted[0][:STREAM_ROW_COUNT, columns])


@functools.cache
def train_model(backbone: str) -> nn.Module:
    """Return a model with one logit, trained on the unshifted Adult rows."""
    model = backbones.build(backbone, _COLUMN_COUNT, 1, **MODEL_OPTIONS[backbone])
    adult = load_adult_rows()
    backbones.train(model, adult.unshifted, adult.unshifted_labels, epochs=5)
    return model


@dataclasses.dataclass(frozen=True)
class ModelInput:
    """A trained model's logits and features on one shifted batch."""

    backbone: str

    def __str__(self) -> str:
        return f"real {self.backbone}"

    @torch.no_grad()
    def load_tensors(self) -> tuple[Tensor, Tensor]:
        model = train_model(self.backbone)
        head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        head_inputs: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, arguments: head_inputs.extend(arguments)):
            logits = model(load_adult_rows().shifted[:BATCH_SIZE])
        return logits, head_inputs[0].contiguous()


@dataclasses.dataclass(frozen=True)
class SyntheticInput:
    """Random logits, and features whose covariance has the eigenvalues i^-decay."""

    row_count: int
    feature_count: int
    decay: float = 2
    class_count: int = 1

    def __str__(self) -> str:
        spectrum = f"i^-{self.decay}" if self.decay else "flat"
        suffix = f" K={self.class_count}" if self.class_count > 1 else ""
        return f"{spectrum} {self.row_count}x{self.feature_count}{suffix}"

    def load_tensors(self) -> tuple[Tensor, Tensor]:
        return synthetic(self.row_count, self.feature_count, self.class_count, self.decay)


@dataclasses.dataclass(frozen=True)
class FileInput:
    """Logits and features from a safetensors file."""

    path: Path

    def __str__(self) -> str:
        return f"file {self.path.stem}"

    def load_tensors(self) -> tuple[Tensor, Tensor]:
        requirement = (
            f"{self.path} must be safetensors with finite `logits` [n, K] and "
            f"`features` [n >= {_MIN_FILE_DIMENSION}, d >= {_MIN_FILE_DIMENSION}]"
        )
        try:
            tensors = safetensors.torch.load(self.path.read_bytes())
        except safetensors.SafetensorError as error:
            raise ValueError(f"{requirement}, got: {error}") from error
        logits = tensors.get("logits", torch.empty(0)).float()
        features = tensors.get("features", torch.empty(0)).float()
        has_valid_shapes = (
            logits.ndim == features.ndim == 2
            and len(logits) == len(features)
            and min(features.shape) >= _MIN_FILE_DIMENSION
        )
        if not (has_valid_shapes and logits.isfinite().all() and features.isfinite().all()):
            shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
            raise ValueError(f"{requirement}, got {shapes}")
        return logits, features


type OperatorInput = ModelInput | SyntheticInput | FileInput
