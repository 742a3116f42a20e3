"""The state as a flat dict of tensors, and the checks on a loaded one. docs/architecture.md lists the keys."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pft3a_fast.adapter.adapter_state import AdapterState
from pft3a_fast.adapter.options import Options
from pft3a_fast.compat import adapter_states
from pft3a_fast.utils.tensors import decode_json, encode_json, select_section
from pft3a_fast.wrapper import find_large_sparse_tables

KIND = "PFT3A state"
VERSION = 3
_METADATA_KEY = "notes"
_SECTIONS = ("network.model.", "counters.", "repair.", "correction.", "gathered.", "optimizer.")


class Checkpointer:
    """Writes and reads the states of one source model, which `model_fingerprint` identifies, and one set of options."""

    def __init__(self, state: AdapterState, model: nn.Module, model_fingerprint: str, options: Options) -> None:
        self._state = state
        self._model = model
        self.model_fingerprint = model_fingerprint
        keywords = {name: value for name, value in options.get_keywords().items() if name != "cuda_graphs"}
        self._options = json.loads(json.dumps(keywords))  # tuples become lists, as in a loaded state

    def build_state_dict(self) -> dict[str, Tensor]:
        """Return copies, which later calls leave alone."""
        state = self._state
        pending = state.pending_correction
        entries, optimizer_metadata = state.weights.build_entries()
        entries |= state.online.state_dict(includes_stages=state.has_learned and not pending)
        entries |= pending.build_entries() if pending else {}
        metadata = {
            "version": VERSION,
            "model": self.model_fingerprint,
            "source": state.source.fingerprint,
            "options": self._options,
            "adapted": state.weights.names,
            "optimizer": optimizer_metadata,
            "classes": state.class_count if state.has_learned else 0,
            "inputs": state.layout.inputs if state.has_learned else [],
            "gathered": state.buffer_format if state.online.row_buffer.row_count else "",
            "gathered_tensor_count": len(state.online.row_buffer.get_rows()),
        }
        return entries | {_METADATA_KEY: encode_json(metadata)}

    def load_state_dict(self, entries: Mapping[str, Tensor], strict: bool) -> list[str]:
        """Load all of `entries` or raise, and return the unexpected keys."""
        known_prefixes = (*_SECTIONS, _METADATA_KEY, *adapter_states.SECTIONS)
        unexpected_keys = [key for key in entries if not key.startswith(known_prefixes)]
        if _METADATA_KEY not in entries or (strict and unexpected_keys):
            keys = (unexpected_keys or list(entries))[:4]
            raise ValueError(f"the state must come from PFT3A.state_dict(), got one with keys {keys}")
        metadata = decode_json(entries[_METADATA_KEY])
        if (version := metadata["version"]) > VERSION:
            raise ValueError(f"the state has format version {version}, but this release reads up to {VERSION}")
        weights = self._state.weights
        source_weights = dict(zip(weights.names, weights.source_values, strict=True))
        target = adapter_states.Target(
            self._model,
            source_weights,
            self.model_fingerprint,
            self._state.online.config,
            self._state.source.compat_data,
        )
        entries, metadata, initialize_stages, pending = adapter_states.upgrade_state(entries, metadata, target)
        self._check_origin(metadata)
        self._check_weights(entries, metadata)
        if (actual := len(select_section(entries, "gathered"))) != (expected := metadata["gathered_tensor_count"]):
            raise ValueError(f"the state must hold {expected} gathered tensors, got {actual}")
        self._state.load_state_dict(entries, metadata, initialize_stages, pending)
        return unexpected_keys

    def _check_origin(self, metadata: Mapping[str, Any]) -> None:
        """The model, the options and the source rows decide what the state's numbers mean."""
        if metadata["model"] != self.model_fingerprint:
            raise ValueError("the state was saved from another model, whose weights differ from this one's")
        if expected := {name: value for name, value in metadata["options"].items() if value != self._options[name]}:
            actual = {name: self._options[name] for name in expected}
            raise ValueError(f"the state needs the options that it was saved with, {expected}, got {actual}")
        saved_source = metadata["source"]  # None if it was not recorded, and "" without source rows
        current_source = self._state.source.fingerprint
        if saved_source not in (None, current_source):
            description = "its own" if not current_source else "other" if saved_source else "no"
            raise ValueError(f"the state was saved with {description} source_rows or source_labels; pass the same ones")

    def _check_weights(self, entries: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        weights = self._state.weights
        if differing := sorted(({*metadata["adapted"]} ^ {*weights.names}) - find_large_sparse_tables(self._model)):
            raise ValueError(f"the state is for other adapted parameters; they differ in {differing[:4]}")
        expected_type = weights.optimizer and type(weights.optimizer).__name__
        saved_type = metadata["optimizer"] and metadata["optimizer"]["type"]
        if saved_type != expected_type:
            raise ValueError(f"the state must be for optimizer={expected_type}, like this adapter, got {saved_type}")
        parameters = dict(self._model.named_parameters())
        expected = {f"network.model.{name}": list(parameters[name].shape) for name in metadata["adapted"]}
        expected |= {f"counters.{name}": [] for name in weights.get_counters()}
        actual = {key: list(value.shape) for key, value in entries.items() if key.startswith(_SECTIONS[:2])}
        for key in sorted({*expected, *actual}):
            if actual.get(key) != expected.get(key):
                raise ValueError(f"the state's {key} must have shape {expected.get(key)}, got {actual.get(key)}")
