"""Upgrades the pickled adapters of earlier releases."""

from typing import Any, Self

from torch import Tensor

from pft3a_fast.compat.adapter_states import UPDATE_COUNTERS
from pft3a_fast.compat.source_profiles import build_moment_tensors, load_source_profile
from pft3a_fast.utils.tensors import add_prefix, encode_json, flatten_optimizer_state

# The flat tensors of release 0.1.0's state, field by field.
_SCALARS = ("steps", "takes_missing", "window_rows", "noise", "variance", "doubt", "trust", "drift")
_PER_CLASS = ("source_prior", "target_prior", "correction", "predicted_shares", "mean_p", "given_p", "restored_p")
_PER_COLUMN = ("column_mean", "column_square", "column_above", "column_below", "column_tested")
_COUNTERS = ("withheld", "cost_credit", "error_credit", "rows", "bad_rows", "unusable_batches", *UPDATE_COUNTERS)


class LegacyPickleStub:
    """Stands in for a class of release 0.1.0 that is gone. `fields` are those of a named tuple."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> Self:
        instance = super().__new__(cls)
        instance.fields = fields
        return instance


def upgrade_pickle(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a pickled adapter of any release as `PFT3A.__getstate__` gives them now."""
    if "_runner" in saved:
        saved = _upgrade_release_0_1(saved)
    return saved if "profile" in saved["source"] else _upgrade_release_0_2(saved)


def _upgrade_release_0_2(saved: dict[str, Any]) -> dict[str, Any]:
    source = saved["source"]
    moments = source.get("moments")
    return saved | {
        "source": {
            "profile": moments and load_source_profile(moments, saved["options"]["source_prior"]).to_tensors(),
            "fingerprint": source.get("fingerprint", ""),
            "inputs": source.get("inputs"),
            "column_names": source.get("column_names"),
            "compat_data": {"scales": source.get("old_scales")},
        }
    }


def _upgrade_release_0_1(saved: dict[str, Any]) -> dict[str, Any]:
    network = vars(saved["_modules"]["network"])
    weights = vars(saved["_modules"]["weights"])
    step = vars(saved["_runner"].step)
    model = network["_modules"]["model"]
    entries = _build_version_1_state(model, weights, step["state"], saved["_runner"].gatherer)
    for value, source_value in zip(weights["values"], weights["_buffers"].values(), strict=True):
        value.data = source_value
    options = vars(step["options"]) | {
        "head": network["_head"],
        "scores": network["_scores"],
        "optimizer": weights["_factory"],
        "parameters": weights["names"] or None,
    }
    # It kept no source rows, only their mean probabilities, and their columns' means and standard deviations.
    *_, prior, scales, source_row_count = step["rule"].fields
    if source_row_count and options["shift_test"]:
        options["source_prior"] = prior.tolist()
    source: dict[str, Any] = {}
    input_shapes = network["_widths"]
    if scales is not None and sum(shape.numel() for shape in input_shapes.values()) == scales.shape[1]:
        source = {
            "moments": build_moment_tensors(scales[1].cpu() > 0, *scales.cpu()),
            "inputs": [[name, list(shape), False] for name, shape in input_shapes.items()],
            "old_scales": scales,
        }
    return {"model": model, "options": options, "source": source, "state": entries, "fingerprint": None}


def _build_version_1_state(model: Any, weights: dict[str, Any], state: Any, row_buffer: Any) -> dict[str, Tensor]:
    class_count, column_count = state.sizes
    sizes = (
        dict.fromkeys(_SCALARS, 1) | dict.fromkeys(_PER_CLASS, class_count) | dict.fromkeys(_PER_COLUMN, column_count)
    )
    fields = dict(zip(sizes, state.belief.split(list(sizes.values())), strict=True))
    fields |= {name: fields[name][0] for name in _SCALARS}
    fields |= dict(zip(_COUNTERS, state.account, strict=True))
    model_state = {name: value.clone() for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    entries = add_prefix("network.model", model_state) | add_prefix("weights", weights["_buffers"])
    entries |= add_prefix("state", fields)
    metadata = {"version": 1, "adapted": weights["names"], "rule": {}, "gathered": "", "optimizer": None}
    if row_buffer.count:
        metadata["gathered"] = row_buffer.call
        entries |= {f"gathered.{index}": rows[: row_buffer.count] for index, rows in enumerate(row_buffer._buffers)}
    if weights["optimizer"] is not None:
        optimizer_entries, metadata["optimizer"] = flatten_optimizer_state(weights["optimizer"])
        entries |= optimizer_entries
    return entries | {"notes": encode_json(metadata)}
