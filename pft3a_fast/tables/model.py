"""A backbone with its encoder and classes: training and serialization."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pft3a_fast import backbones
from pft3a_fast.backend import native
from pft3a_fast.compat import table_models
from pft3a_fast.correction import MIN_SOURCE_ROWS
from pft3a_fast.online import SourceProfile
from pft3a_fast.tables.encoder import TableEncoder
from pft3a_fast.tables.labels import ClassName
from pft3a_fast.tables.source_statistics import build_source_profile, measure_source
from pft3a_fast.utils.devices import choose_device
from pft3a_fast.utils.files import PathLike, read_tensors, write_tensors
from pft3a_fast.utils.priors import compute_prior_offset

FILE_KIND = "table model"
FORMAT_VERSION = 3

_SOURCE_PREFIX = "source_moments."  # of the saved keys of `source_statistics`
_METADATA_FIELDS = ("architecture", "columns", "label", "classes", "source_prior", "known_proportions", "clips_inputs")
_MIN_ROWS_TO_SPLIT = 256  # into those that select the levels and those that measure the source
_MIN_LEVEL_SAMPLE_ROWS = 4096
_INFERENCE_BATCH_SIZE = 1024


class Clip(nn.Module):
    """Clamps each z-score to its training range plus a margin, because a network extrapolates without bound.

    It belongs to the network rather than the encoder, so that the adapter sees a broken column's actual values.
    """

    low: Tensor
    high: Tensor

    def __init__(self, encoder: TableEncoder) -> None:
        super().__init__()
        self.register_buffer("low", torch.zeros(encoder.feature_count))
        self.register_buffer("high", torch.ones(encoder.feature_count))
        for feature_index, column in encoder.numeric_columns.items():
            self.low[feature_index] = column.min_z_score
            self.high[feature_index] = column.max_z_score

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


@dataclasses.dataclass
class TableModel:
    network: nn.Module  # [n, features] -> logits [n, classes]
    encoder: TableEncoder
    source_statistics: dict[str, Tensor]
    architecture: dict[str, Any]  # the arguments of backbones.build
    columns: list[str]  # of the training table, in its order
    label: str
    classes: list[ClassName]
    source_prior: list[float]
    known_proportions: list[float]  # per encoded column: the training cells that are neither missing nor rare
    clips_inputs: bool  # whether `network` starts with `Clip`

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        targets: np.ndarray,
        classes: list[ClassName],
        *,
        encoder: TableEncoder,
        label: str = "",
        backbone: str = "mlp",
        backbone_options: Mapping[str, Any] | None = None,
        sample_weight: np.ndarray | None = None,
        device: str | torch.device | None = None,
        seed: int = 0,
        **training_options: Any,
    ) -> Self:
        """Train a backbone. `targets` [n] are indices into `classes`; `training_options` go to `backbones.train`."""
        if len(classes) > native.MAX_CLASSES:
            raise ValueError(f"the labels must have at most {native.MAX_CLASSES} classes, got {len(classes):,}")
        device = choose_device(device)
        # Sorting makes the model independent of the column order.
        sorted_frame = frame.sort_index(axis=1, key=lambda names: names.astype(str).str.lower())
        encoder.fit(sorted_frame)
        is_source = np.ones(len(frame), bool)
        if encoder.has_rare_levels and len(frame) >= _MIN_ROWS_TO_SPLIT:
            is_source[_sample_level_rows(len(frame))] = False
            encoder.reselect_levels(sorted_frame, ~is_source)
        feature_array, is_known = encoder.encode(sorted_frame)
        features = torch.from_numpy(feature_array)
        labels = torch.tensor(targets)
        weights = torch.ones(len(frame)) if sample_weight is None else sample_weight

        architecture: dict[str, Any] = {
            "name": backbone,
            "n_features": encoder.feature_count,
            "n_classes": len(classes),
        }
        if backbone == "tab_transformer":
            architecture["one_hot_groups"] = encoder.one_hot_groups
        architecture |= backbone_options or {}
        network = backbones.build(**architecture, seed=seed).to(device, torch.float32)
        backbones.train(network, features, targets, sample_weight=weights, seed=seed, **training_options)

        logits = compute_logits(network, features, device)
        logits = _match_prior(network, logits, labels, torch.as_tensor(weights / weights.mean()).float())
        return cls(
            network=nn.Sequential(Clip(encoder), network).to("cpu", torch.float32).eval(),
            encoder=encoder,
            source_statistics=measure_source(encoder, features, logits, labels, torch.from_numpy(is_source)),
            architecture=architecture,
            columns=[str(name) for name in frame.columns],
            label=label,
            classes=classes,
            source_prior=(np.bincount(targets, minlength=len(classes)) / len(targets)).tolist(),
            known_proportions=is_known[is_source].mean(0).tolist(),
            clips_inputs=True,
        )

    @functools.cached_property
    def _source_profile(self) -> SourceProfile:
        return build_source_profile(self.encoder, self.source_statistics, self.source_prior)

    def get_refit_advice(self) -> str | None:
        """Return a message if the model lacks the labeled statistics and valid ranges of its source."""
        if self._source_profile.statistics.has_labels:
            return None
        return (
            "the model has no source labels or valid ranges, so it repairs only realigned columns and cannot estimate "
            f"its accuracy. Fit it again with this release, on at least {MIN_SOURCE_ROWS} rows"
        )

    def build_adapter_options(self) -> dict[str, Any]:
        """Return the `PFT3A` options that describe the source."""
        return {
            "source_rows": self._source_profile,
            "source_prior": self.source_prior,
            "column_names": self.encoder.get_feature_names_out().tolist(),
        }

    def export_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors and the JSON-serializable metadata."""
        source_tensors = {_SOURCE_PREFIX + name: tensor for name, tensor in self.source_statistics.items()}
        metadata = {name: getattr(self, name) for name in _METADATA_FIELDS}
        return self.network.state_dict() | source_tensors, metadata | {"encoder": self.encoder.to_dict()}

    @classmethod
    def from_state(cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> Self:
        metadata = table_models.upgrade_model_metadata(metadata)
        encoder = TableEncoder.from_dict(metadata["encoder"])
        network = backbones.build(**metadata["architecture"])
        if metadata["clips_inputs"]:
            network = nn.Sequential(Clip(encoder), network)
        weights = dict(tensors)
        source_keys = [key for key in tensors if key.startswith(_SOURCE_PREFIX)]
        source_statistics = {key.removeprefix(_SOURCE_PREFIX): weights.pop(key) for key in source_keys}
        network.float().eval().load_state_dict(weights)
        return cls(network, encoder, source_statistics, **{name: metadata[name] for name in _METADATA_FIELDS})

    def save(self, path: PathLike) -> None:
        tensors, metadata = self.export_state()
        write_tensors(path, tensors, FILE_KIND, FORMAT_VERSION, metadata)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        tensors, metadata = read_tensors(path, FILE_KIND, FORMAT_VERSION)
        try:
            model = cls.from_state(tensors, metadata)
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged: its tensors do not match its metadata ({error!r})") from error
        if not all(weight.isfinite().all() for weight in model.network.parameters()):
            raise ValueError(f"{path} is damaged: some of its weights are not finite. Use another copy")
        return model

    def __getstate__(self) -> dict[str, Any]:
        tensors, metadata = self.export_state()
        return {"tensors": tensors, "metadata": metadata}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.from_state(*table_models.upgrade_model_pickle(state))))


@torch.no_grad()
def compute_logits(network: nn.Module, features: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Run `network`, which is on `device`, in batches. `features` and the result are on the CPU."""
    return torch.cat([network(batch.to(device)).cpu() for batch in features.split(_INFERENCE_BATCH_SIZE)])


@torch.no_grad()
def _match_prior(network: nn.Module, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Shift the head's bias until the mean probabilities equal the class proportions, and return the new logits.

    Early stopping leaves the two a percentage point or two apart, which the adapter would detect as a shift.
    """
    class_count = logits.shape[1]
    linear_layers = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
    head = [layer for layer in linear_layers if layer.out_features == class_count][-1]
    prior = labels.bincount(weights, class_count) / len(logits)
    offset = compute_prior_offset(logits, prior, weights)
    head.bias.add_(offset.to(head.bias))
    return logits + offset


def _sample_level_rows(row_count: int) -> np.ndarray:
    """Return the indices of the rows that select the levels: half of a small table, and a tenth of a large one.

    The remaining rows must stay nearly consecutive, because the variation between their batches sets the tolerances.
    """
    sample_size = min(row_count // 2, max(row_count // 10, _MIN_LEVEL_SAMPLE_ROWS))
    return np.random.default_rng(0).permutation(row_count)[:sample_size]
