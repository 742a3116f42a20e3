"""Upgrades the adapter states that earlier releases saved."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pft3a_fast.compat.correction_0_2 import load_corrector_state
from pft3a_fast.correction import CorrectionConfig
from pft3a_fast.correction.protocol import COUNTER_NAMES
from pft3a_fast.online import StageInitializer, Stages
from pft3a_fast.utils.files import hash_tensors
from pft3a_fast.utils.tensors import add_prefix, select_section
from pft3a_fast.wrapper import Batch, ColumnLayout

FILE_KINDS = ("prediction state",)  # what `pft3a predict --state` of release 0.1.0 called the adapter's state
SECTIONS = ("weights.", "state.", "inherited.")  # key prefixes that only upgraded states have
UPDATE_COUNTERS = ("updates", "non_finite_updates", "kl", "entropy")

_VERSION_2_SOURCE_ROWS = 8192  # release 0.2.0 thinned the source rows to about this many


class Target(NamedTuple):
    """The adapter that loads a state."""

    model: nn.Module
    source_weights: Mapping[str, Tensor]
    model_fingerprint: str
    config: CorrectionConfig
    source_summary: Mapping[str, Any]  # from `summarize_source`, or empty


class UpgradedState(NamedTuple):
    entries: Mapping[str, Tensor]
    metadata: dict[str, Any]
    initialize_stages: StageInitializer | None = None  # if `entries` cannot
    pending_correction: "PendingCorrection | None" = None


def summarize_source(batch: Batch, layout: ColumnLayout) -> dict[str, Any]:
    """Return what old states need of the source rows: version 2's fingerprint, and version 1's mean and deviation."""
    stride = max(1, batch.row_count // _VERSION_2_SOURCE_ROWS) if batch.is_separable else 1
    columns = layout.read_columns(batch)[::stride].cpu()
    values = columns[:, ~layout.codes].double()
    values = values.where(values.isfinite(), torch.nan)
    mean = values.nanmean(0).nan_to_num()
    scales = torch.stack([mean, (values - mean).square().nanmean(0).sqrt().nan_to_num()])
    return {"fingerprint": hash_tensors({"columns": columns}), "scales": scales}


def upgrade_state(entries: Mapping[str, Tensor], metadata: dict[str, Any], target: Target) -> UpgradedState:
    """Return a state of any version in the current format."""
    version = metadata["version"]
    if version == 1:
        entries, metadata = _upgrade_version_1(entries, metadata, target)
    if version <= 2:
        metadata = metadata | {"gathered_tensor_count": len(select_section(entries, "gathered"))}
    if metadata["source"] == target.source_summary.get("fingerprint"):
        metadata = metadata | {"source": None}  # release 0.2.0's fingerprint matches, so skip the current one
    if inherited := select_section(entries, "inherited"):
        pending = PendingCorrection({name: value.to("cpu", copy=True) for name, value in inherited.items()}, target)
        return UpgradedState(entries, metadata, pending.start_stages, pending)
    if version == 2:
        return UpgradedState(entries, metadata, functools.partial(load_version_2_stages, entries))
    return UpgradedState(entries, metadata)


def load_version_2_stages(entries: Mapping[str, Tensor], stages: Stages) -> None:
    """Make new `stages` predict as release 0.2.0 did with these entries, until their next step."""
    fields = select_section(entries, "correction")
    load_corrector_state(stages.corrector, fields)
    if fields.get("repairing", False):
        is_broken = fields["broken"] > 0
        stages.repairer.start_from_affine(fields["gain"].where(is_broken, 1), fields["offset"].where(is_broken, 0))


@dataclasses.dataclass(frozen=True)
class PendingCorrection:
    """A version 1 correction. It counted only floating-point columns, so the first call must show all of them."""

    fields: Mapping[str, Tensor]
    target: Target

    def build_entries(self) -> dict[str, Tensor]:
        return add_prefix("inherited", {name: value.clone() for name, value in self.fields.items()})

    def start_stages(self, stages: Stages) -> None:
        """Make new `stages` predict as release 0.1.0 did, until their next step."""
        fields = self.fields
        config = self.target.config
        counters: dict[str, Any] = {name: int(fields[name]) for name in COUNTER_NAMES}
        if not counters["steps"]:  # its vectors are then empty
            stages.corrector.start_from(torch.zeros(stages.class_count, dtype=torch.float64, device="cpu"), counters)
            return
        if not config.tests_for_shift:
            counters |= {name: fields[name] for name in ("source_prior", "target_prior", "predicted_shares")}
        stages.corrector.start_from((1 - fields["withheld"]) * fields["correction"], counters)
        if config.realign:
            stages.repairer.start_from_affine(*self._compute_realignment(len(stages.column_names)))

    def _compute_realignment(self, column_count: int) -> tuple[Tensor, Tensor]:
        """Return each column's gain and offset. Integer inputs, which come last, were left alone."""
        mean = self.fields["column_mean"]
        is_tested = self.fields["column_tested"] > 0
        if len(mean) > column_count:
            raise ValueError(
                f"the input must have {len(mean)} floating-point columns like the saved stream, got {column_count}"
            )
        scales = self.target.source_summary.get("scales")
        source_mean, source_std = (0.0, 1.0) if scales is None or scales.shape[1] != len(mean) else scales.cpu()
        log_std = (self.fields["column_square"] - mean**2).clamp(1 / 9, 9).log() / 2
        gain = (-_shrink_to_zero(log_std, 0.3)).exp()
        offset = source_mean - gain * (source_mean + _shrink_to_zero(mean, 0.15) * source_std)
        padding = mean.new_zeros(column_count - len(mean))
        return torch.cat([gain.where(is_tested, 1), padding + 1]), torch.cat([offset.where(is_tested, 0), padding])


def _shrink_to_zero(value: Tensor, tolerance: float) -> Tensor:
    return value * (1 - tolerance**2 / (value**2 + 1e-12)).clamp_min(0)


def _upgrade_version_1(
    entries: Mapping[str, Tensor], metadata: dict[str, Any], target: Target
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Version 1 held the whole model, and recorded neither its source rows nor most of its options."""
    upgraded = {key: entries[key] for key in (f"network.model.{name}" for name in metadata["adapted"])}
    for key, value in entries.items():
        section, _, field = key.partition(".")
        if section == "state":
            upgraded[f"{'counters' if field in UPDATE_COUNTERS else 'inherited'}.{field}"] = value
        elif section in ("gathered", "optimizer"):
            upgraded[key] = value
    return upgraded, metadata | {
        "model": target.model_fingerprint if _holds_same_model(entries, metadata["adapted"], target) else "",
        "options": metadata["rule"],
        "source": None,
        "classes": len(entries["state.correction"]),
        "inputs": [["input[0]", [len(entries["state.column_mean"])], False]],  # a guess, until a call shows them
    }


def _holds_same_model(entries: Mapping[str, Tensor], adapted_names: list[str], target: Target) -> bool:
    parameters = dict(target.model.named_parameters())
    source_keys = {id(parameters.get(name)): f"weights.{index}" for index, name in enumerate(adapted_names)}
    source_values = {id(parameters[name]): value for name, value in target.source_weights.items()}
    pairs = [
        (entries.get(source_keys.get(id(value), f"network.model.{name}")), source_values.get(id(value), value))
        for name, value in target.model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    ]
    return len(pairs) == sum(key.startswith("network.") for key in entries) and all(
        saved is not None
        and saved.shape == value.shape
        and torch.allclose(saved.to(value), value, 0, 0, equal_nan=True)
        for saved, value in pairs
    )
