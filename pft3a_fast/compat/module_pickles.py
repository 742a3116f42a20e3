"""Upgrades the snapshots and peer methods that release 0.2.0 pickled.

`pickle_aliases` resolves each old class path to a class here. Once pickle has set its state, the instance becomes one
of the current class.
"""

import types
from typing import Any, ClassVar

from torch import Tensor, nn

from pft3a_fast import methods
from pft3a_fast.wrapper import ModelRunner
from pft3a_fast.wrapper.calls import CallSpecCache
from pft3a_fast.wrapper.introspection import CallSpec, ModelInspector
from pft3a_fast.wrapper.snapshot import Snapshot

type State = dict[str, Any]

_REMOVED_NETWORK_ATTRIBUTES = ("example", "_signatures", "_short_calls", "_parameter_list", "_hook_tables")
_RENAMED_METHOD_ATTRIBUTES = {
    "_autocast": "_autocast_dtype",
    "_confusion": "_confusion_matrix",
    "_counts": "_prediction_counts",
    "_invertible": "_is_invertible",
    "_mean": "_running_mean",
    "_places": "_weight_indices",
    "_random": "_generator",
    "_ratios": "_likelihood_ratios",
    "_rows_used": "_used_row_count",
    "_steps": "_step_count",
    "max_rows": "max_row_count",
    "queue": "label_queue",
    "smooth": "smoother",
}


class LegacyRecord:
    """Holds the attributes of an object whose class is gone, for its owner's upgrade to read."""

    def __setstate__(self, state: State | tuple[None, State]) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)  # a tuple if the class had slots


class _LegacyModule:
    current_class: ClassVar[type[nn.Module]]

    def upgrade_state(self, state: State) -> State:
        raise NotImplementedError

    def __setstate__(self, state: State) -> None:
        state = self.upgrade_state(state)
        self.__class__ = self.current_class  # type: ignore[assignment]
        self.__setstate__(state)


class LegacyNetwork(_LegacyModule):
    current_class = ModelRunner

    def upgrade_state(self, state: State) -> State:
        inspector = ModelInspector(state["_modules"]["model"], state["head"], state["scores"])
        inspector.mutates_inputs = state.pop("_trials").writes_input
        call_cache = CallSpecCache(inspector)
        for key, old in state.pop("_calls").items():
            call_cache.call_specs[key] = CallSpec(old.output, old.row_inputs, old.separable, old.settled, old.widths)
        state = {name: value for name, value in state.items() if name not in _REMOVED_NETWORK_ATTRIBUTES}
        return state | {"inspector": inspector, "call_cache": call_cache}


class AffineRepair(nn.Module):
    """The repair in a snapshot of release 0.2.0. Pickles of upgraded snapshots name this class by its current path."""

    gain: Tensor
    offset: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gain + self.offset).to(x.dtype) if x.shape[1:] == self.gain.shape else x


class LegacySnapshot(_LegacyModule):
    current_class = Snapshot

    def upgrade_state(self, state: State) -> State:
        state["_buffers"]["scale"] = state["_buffers"]["offset"].new_ones(1)
        state["_repaired_input_names"] = state.pop("_repaired")
        return state


class _LegacyMethod(_LegacyModule):
    def upgrade_state(self, state: State) -> State:
        if (old_weights := state["_modules"].get("adapted")) is not None:
            source_weights = state["_modules"]["adapted"] = nn.Module()
            for name, value in vars(old_weights)["_buffers"].items():
                source_weights.register_buffer(name, value)
        return {_RENAMED_METHOD_ATTRIBUTES.get(name, name): value for name, value in state.items()}


LegacyMethods = types.SimpleNamespace(
    **{name: type(name, (_LegacyMethod,), {"current_class": getattr(methods, name)}) for name in methods.__all__}
)
