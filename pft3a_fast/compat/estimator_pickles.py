"""Upgrades the attributes of a `PFT3AClassifier` that release 0.1.0 or 0.2.0 pickled."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from pft3a_fast.adapter.source import Source
from pft3a_fast.compat.adapter_pickles import LegacyPickleStub
from pft3a_fast.compat.estimator_states import convert_classifier_source
from pft3a_fast.wrapper import ModelRunner

_REFIT_WARNING = (
    "this estimator was pickled by release 0.2.0, without source labels or valid ranges, so it repairs only realigned "
    "columns after its next step, and cannot estimate its accuracy. Call fit again"
)


def resolve_removed_class(name: str) -> type:
    """Serve as `pft3a_fast.sklearn.__getattr__`, since pickles of 0.1.0 name that module's `_Stream`."""
    if name != "_Stream":
        raise AttributeError(f"module 'pft3a_fast.sklearn' has no attribute {name!r}")
    return LegacyPickleStub


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` in the format of the current `PFT3AClassifier.__getstate__`."""
    if "_version" not in state:
        state = _upgrade_version_1(state)
    if state["_version"] == 2:
        state = _upgrade_version_2(state)
    return state


def _upgrade_version_2(old: dict[str, Any]) -> dict[str, Any]:
    new: dict[str, Any] = old | {"_version": 3}
    column_names = new.pop("_columns", None)
    if "_state" not in old:  # not fitted
        return new
    table_model = new.pop("_trained")
    source_options = new.pop("_source")
    batch_size, adapter_options = new.pop("_settings")
    prior = None if old["source_prior_"] is None else old["source_prior_"].tolist()
    predictor: dict[str, Any] = {"column_names": None if column_names is None else list(map(str, column_names))}
    if table_model is not None:
        kind = "backbone"
        predictor["table_model"] = table_model
    elif isinstance(old["model"], nn.Module):
        kind = "module"
        rows = source_options.get("source_rows")
        source = None if rows is None else _measure_module_source(old["model"], rows, adapter_options, prior)
        predictor |= {"classes": old["classes_"], "source": source}
    else:
        kind = "classifier"
        predictor |= {"classes": old["classes_"], "score_kind": None, "decision_offsets": None}
        predictor["source"] = convert_classifier_source(source_options, prior) if source_options else None
        if source_options:
            warnings.warn(_REFIT_WARNING, stacklevel=2)
    new["_fitted"] = {
        "predictor_kind": kind,
        "predictor": predictor,
        "adapter": new.pop("_state"),
        "stream_options": {"batch_size": batch_size, "adapter_options": adapter_options},
    }
    return new


def _measure_module_source(model: nn.Module, rows: Any, options: dict[str, Any], prior: Any) -> dict[str, Any]:
    runner = ModelRunner(model, options.get("head"), options.get("scores"))
    return Source.from_rows(runner, rows, None, prior).to_dict()


def _upgrade_version_1(old: dict[str, Any]) -> dict[str, Any]:
    new: dict[str, Any] = {"missing": (), "decimal": None, "class_weight": None, "_version": 2} | old
    if "_stream" not in old:  # not fitted
        return new
    predictor = new.pop("_stream").predictor
    del new["model_"], new["encoder_"]
    if (table_model := old["_trained"]) is None:
        new["_columns"] = old.get("feature_names_in_", getattr(old["preprocessor"], "feature_names_in_", None))
    else:
        new["_trained"] = table_model.export_state()
    new["_source"] = {}
    if batch := new.pop("_source_rows"):
        leaves = iter((batch.leaves | batch.tensors).values())
        new["_source"]["source_rows"] = _unflatten_batch(batch.skeleton[0], leaves)

    # The new adapter gets more source statistics. Its other options are those that were in effect, not the parameters.
    state = predictor.adapter.state_dict()
    metadata = json.loads(bytes(state["notes"].tolist()))
    defaults = type(predictor.adapter.options)().get_keywords()
    effective = {name: value for name, value in metadata["options"].items() if name != "source_prior"}
    options = {name: value for name, value in effective.items() if value != defaults[name]}
    options |= {name: value for name, value in (old["adapter_options"] or {}).items() if name not in effective}
    text = json.dumps(metadata | {"source": None, "options": effective})
    state["notes"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return new | {"_settings": (predictor.batch_size, options), "_state": state}


def _unflatten_batch(node: Any, leaves: Iterator[Any]) -> Any:
    """Rebuild the tuples, lists and dicts of a pickled batch from its tree `node` and its `leaves`."""
    if not isinstance(node, LegacyPickleStub):
        return next(leaves) if node is ... else node
    container, keys, children = node.fields
    values = [_unflatten_batch(child, leaves) for child in children]
    if container in (tuple, list):
        return container(values)
    items = dict(zip(keys, values, strict=True))
    return container(items) if issubclass(container, dict) else container(**items)
