"""Upgrades the table models and encoders of releases 0.1.0 (format 1) and 0.2.0 (format 2) to format 3.

Their pickles also name `Notation`, `Vocabulary`, `NumberColumn`, `CategoryColumn`, `Clip` and `Predictor`, which must
stay importable from the modules `notation`, `cells`, `encoder`, `model` and `predictor` of `pft3a_fast.tables`.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_FORMAT_1_MAX_Z_SCORE = 10.0  # format 1 does not store the training range
_ENCODER_OPTIONS = ("categorical", "numeric", "ignore", "max_levels")
_COMMON_MODEL_FIELDS = ("architecture", "columns", "label", "classes", "source_prior")


def upgrade_model_metadata(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    if "known_shares" not in metadata:
        return metadata
    return {
        **{name: metadata[name] for name in _COMMON_MODEL_FIELDS},
        "encoder": metadata["encoder"],
        "known_proportions": metadata["known_shares"],
        "clips_inputs": metadata.get("clips", False),
    }


def upgrade_model_pickle(state: dict[str, Any]) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """Return the tensors and metadata of a pickled `TableModel`. Format 1 pickled its attributes."""
    if "network" not in state:
        return state["tensors"], state["metadata"]
    return state["network"].state_dict(), state | {"encoder": state["encoder"].to_dict()}


def upgrade_encoder_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Upgrade the result of `TableEncoder.to_dict`."""
    return {"notation": {}, **state, "columns": [_upgrade_column(fields) for fields in state["columns"]]}


def upgrade_encoder_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes that earlier releases pickled to the result of `TableEncoder.__getstate__`."""
    if "options" in state:
        return state
    notation = vars(state["notation"]) if "notation" in state else {}
    fitted = None
    if "columns_" in state:
        columns = [vars(column) for column in state["columns_"]]
        fitted = {"columns": columns, "left_out": state["left_out_"], "notation": notation}
    return {"options": {name: state[name] for name in _ENCODER_OPTIONS}, "notation": notation, "fitted": fitted}


def _upgrade_column(fields: dict[str, Any]) -> dict[str, Any]:
    if "has_other" in fields:
        return {"name": fields["name"], "levels": fields["levels"], "has_rare_feature": fields["has_other"]}
    if "flags_missing" not in fields:
        return fields
    return {
        "name": fields["name"],
        "mean": fields["mean"],
        "scale": fields["scale"],
        "has_missing_indicator": fields["flags_missing"],
        "min_z_score": fields.get("low", -_FORMAT_1_MAX_Z_SCORE),
        "max_z_score": fields.get("high", _FORMAT_1_MAX_Z_SCORE),
        "parser": {"is_duration": fields.get("is_duration", False)},
    }
