"""Lets pickle find the classes of earlier releases under the module paths that they had then."""

import functools
import pkgutil
import sys
import types
from typing import Any

_LEGACY = "pft3a_fast.compat.module_pickles"
_STUB = "pft3a_fast.compat.adapter_pickles:LegacyPickleStub"

# Old module -> old class name -> current location. Each is imported when a pickle first names it.
_MOVED_CLASSES = {
    "pft3a_fast.adapter.batch": {"Batch": _STUB},
    "pft3a_fast.adapter.gather": {"Gatherer": _STUB},
    "pft3a_fast.adapter.nested": {"Node": _STUB},
    "pft3a_fast.adapter.network": {"Network": _STUB},
    "pft3a_fast.adapter.rule": {"Rule": _STUB},
    "pft3a_fast.adapter.runner": {"Runner": _STUB},
    "pft3a_fast.adapter.scores": {"Reading": _STUB},
    "pft3a_fast.adapter.state": {"State": _STUB},
    "pft3a_fast.adapter.step": {"Step": _STUB},
    "pft3a_fast.adapter.weights": {"Weights": f"{_LEGACY}:LegacyRecord"},
    "pft3a_fast.snapshot": {
        "Snapshot": f"{_LEGACY}:LegacySnapshot",
        "_Repair": f"{_LEGACY}:AffineRepair",
    },
    "pft3a_fast.wrapper.batch": {"Batch": f"{_LEGACY}:LegacyRecord"},
    "pft3a_fast.wrapper.nested": {"Node": "pft3a_fast.wrapper.pytree:Node"},
    "pft3a_fast.wrapper.network": {"Network": f"{_LEGACY}:LegacyNetwork"},
    "pft3a_fast.wrapper.trial": dict.fromkeys(["CallSpec", "Trials"], f"{_LEGACY}:LegacyRecord"),
    "pft3a_fast.methods.adaptable": {
        "AdapTable": f"{_LEGACY}:LegacyMethods.AdapTable",
        "Calibrator": "pft3a_fast.methods.gradient_free.adaptable:Calibrator",
    },
    "pft3a_fast.methods.cotta": {"CoTTA": f"{_LEGACY}:LegacyMethods.CoTTA"},
    "pft3a_fast.methods.entropy": {name: f"{_LEGACY}:LegacyMethods.{name}" for name in ("EATA", "SAR", "TENT")},
    "pft3a_fast.methods.ftat": {"FTAT": f"{_LEGACY}:LegacyMethods.FTAT"},
    "pft3a_fast.methods.laplacian": {
        "LAME": f"{_LEGACY}:LegacyMethods.LAME",
        "ODS": f"{_LEGACY}:LegacyMethods.ODS",
        "Smoother": "pft3a_fast.methods.gradient_free.lame:LaplacianSmoother",
    },
    "pft3a_fast.methods.priors": {name: f"{_LEGACY}:LegacyMethods.{name}" for name in ("BBSE", "DivideByPrior", "EM")},
}


def _resolve_class(locations: dict[str, str], class_name: str) -> Any:
    if class_name not in locations:
        raise AttributeError(class_name)
    return pkgutil.resolve_name(locations[class_name])


def register_module_alias(module_name: str, locations: dict[str, str]) -> None:
    """Add a module `module_name` whose attributes resolve to `locations`, given as "module:class"."""
    module = sys.modules[module_name] = types.ModuleType(module_name)
    vars(module)["__getattr__"] = functools.partial(_resolve_class, locations)


for _module_name, _locations in _MOVED_CLASSES.items():
    register_module_alias(_module_name, _locations)
