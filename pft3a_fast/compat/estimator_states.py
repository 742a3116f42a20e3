"""Converts the sources and the adapter states that release 0.2.0 saved for a wrapped model.

For a `predict_proba` model, that release divided the logits by a temperature before the correction saw them.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pft3a_fast.compat.adapter_states import UpgradedState, load_version_2_stages, summarize_source
from pft3a_fast.compat.source_profiles import load_source_profile
from pft3a_fast.correction import SourceStatistics
from pft3a_fast.utils.tensors import add_prefix, select_section
from pft3a_fast.wrapper import Batch, ColumnLayout

_SOURCE_ROW_COUNT = 8192
_TEMPERATURES = torch.logspace(0, 2, 13, base=2, dtype=torch.float64, device="cpu")
_LOGIT_FIELDS = ("correction", "unlabelled", "label_logits")
_IDENTITY_REPAIR = {"broken": 0, "gain": 1, "offset": 0}


def summarize_module_source(batch: Batch) -> dict[str, Any]:
    """Return `summarize_source` of the shuffled sample of `batch` that earlier estimators passed to `PFT3A`."""
    indices = torch.from_numpy(np.random.default_rng(0).permutation(batch.row_count)[:_SOURCE_ROW_COUNT])
    return summarize_source(batch.map(lambda tensor: tensor[indices]), ColumnLayout.from_batch(batch))


def convert_classifier_source(old: Mapping[str, Any], prior: Sequence[float] | None) -> dict[str, Any]:
    """Return the `ClassifierSource.to_dict()` for a pickled estimator's source options."""
    profile = load_source_profile(old["source_moments"], prior)
    tensors = profile.statistics.to_tensors()
    tensors["calibration_scale"] = tensors["calibration_scale"] / old["temperature"]
    return {
        "layout": _convert_layout(old["layout"]),
        "profile": dataclasses.replace(profile, statistics=SourceStatistics.from_tensors(tensors)).to_tensors(),
        "row_fingerprint": profile.fingerprint,
        "mean_square_probabilities": _compute_mean_squares(old["source_moments"]["logits"], old["temperature"]),
    }


def _convert_layout(old: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `FrameLayout.to_dict()` that has the same features."""
    names = iter(old["names"])
    numeric_columns = [{"index": index, "name": next(names), "parser": {}} for index in old["numbers"]]
    categorical_columns = []
    for index, levels in old["levels"].items():
        first_name, *_ = [next(names) for _ in levels]
        name = first_name.removesuffix(f"={levels[0]}")
        categorical_columns.append({"index": index, "name": name, "flagged_levels": levels, "source_levels": None})
    return {
        "input_column_count": old["width"],
        "numeric_columns": numeric_columns,
        "categorical_columns": categorical_columns,
        "notation": {},
    }


def _compute_mean_squares(tempered_logits: Tensor, temperature: float) -> list[float]:
    return (temperature * tempered_logits.double()).softmax(1).square().mean(0).tolist()


def _recover_temperature(tempered_logits: Tensor) -> float:
    """A state does not record it, but only one candidate turns the source's logits back into log probabilities."""
    errors = (_TEMPERATURES[:, None, None] * tempered_logits).logsumexp(2).abs().mean(1)
    return _TEMPERATURES[errors.argmin()].item()


def upgrade_classifier_state(
    entries: Mapping[str, Tensor], metadata: dict[str, Any], expected: Mapping[str, Any]
) -> UpgradedState:
    """Return a `ProbabilityAdapter` state in the current format. `expected` is the loading adapter's metadata."""
    if metadata["version"] != 1:
        return UpgradedState(entries, metadata)
    old_layout = metadata["layout"]
    old_names = old_layout["names"] if old_layout else None
    upgraded = {
        "version": 2,
        "options": metadata["options"] | {"output": "model"},
        "feature_names": old_names,
        "layout": old_layout and _convert_layout(old_layout),
        "row_fingerprint": None,
        "mean_square_probabilities": [],
        "indicator_rates": None,
    }
    fields = select_section(entries, "correction")
    buffered = select_section(entries, "gathered")
    if (source_logits := entries.get("source.logits")) is not None:
        temperature = _recover_temperature(source_logits)
        fields |= {name: temperature * fields[name] for name in _LOGIT_FIELDS if name in fields}
        buffered |= {"1": temperature * buffered["1"]} if buffered else {}
        upgraded |= _match_source(source_logits, temperature, expected)
    if old_names is not None and expected["feature_names"] not in (None, old_names):
        fields |= _remap_repair(fields, old_names, expected["feature_names"])
        buffered = {}  # their rows lack the current features
        upgraded |= {name: expected[name] for name in ("feature_names", "layout")}
    entries = add_prefix("correction", fields) | add_prefix("gathered", buffered)
    return UpgradedState(entries, upgraded, functools.partial(load_version_2_stages, entries))


def _match_source(source_logits: Tensor, temperature: float, expected: Mapping[str, Any]) -> dict[str, Any]:
    """The state holds the logits of a sample of its source rows, so it can match only up to sampling error."""
    mean_squares = _compute_mean_squares(source_logits, temperature)
    expected_squares = expected["mean_square_probabilities"]
    tolerance = 1.5 / len(source_logits) ** 0.5  # at least 3 standard errors
    if len(mean_squares) == len(expected_squares) and np.allclose(mean_squares, expected_squares, 0, tolerance):
        return {name: expected[name] for name in ("row_fingerprint", "mean_square_probabilities")}
    return {"row_fingerprint": "", "mean_square_probabilities": mean_squares}


def _remap_repair(fields: Mapping[str, Tensor], old_names: list[str], names: list[str]) -> dict[str, Tensor]:
    """Return the repair's fields for the features `names`. A new feature is not repaired."""
    old_indices = {name: index for index, name in enumerate(old_names)}
    indices = [old_indices.get(name, len(old_names)) for name in names]
    return {
        name: torch.cat([fields[name], fields[name].new_full((1,), identity)])[indices]
        for name, identity in _IDENTITY_REPAIR.items()
        if name in fields
    }
