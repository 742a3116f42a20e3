"""The adapter's options, checked at construction and constant from then on. `PFT3A` describes them."""

import dataclasses
from typing import Any, Literal

from pft3a_fast.correction import CorrectionConfig
from pft3a_fast.utils.validation import check_boolean, check_integer, check_number

_CORRECTION_OPTIONS = ("calibrate", "shift_test", "realign", "max_accuracy_cost", "source_prior", "zeta", "output")
_WEIGHT_UPDATE_OPTIONS = ("subspace_dim", "kl_weight", "entropy_weight", "pull", "parameters", "optimizer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    zeta: float = 0.7
    subspace_dim: int | None = 5
    kl_weight: float = 1.0
    entropy_weight: float = 0.1
    lr: float = 1e-4
    pull: float = 0.05
    calibrate: bool = True
    shift_test: bool = True
    max_accuracy_cost: float | None = 0.12
    source_prior: Any = None
    realign: Any = False
    output: Literal["model", "calibrated"] = "model"
    cuda_graphs: bool = True
    correction: CorrectionConfig = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        """Replace each option by its checked value, in plain Python types."""
        values = vars(self)
        config = CorrectionConfig.resolve(**{name: values[name] for name in _CORRECTION_OPTIONS})
        values["correction"] = config
        for name in ("zeta", "max_accuracy_cost", "source_prior", "realign"):
            values[name] = getattr(config, name)
        for name in ("calibrate", "shift_test", "cuda_graphs"):
            values[name] = check_boolean(name, values[name])
        for name in ("kl_weight", "entropy_weight", "lr"):
            values[name] = check_number(name, values[name], 0)
        values["pull"] = check_number("pull", self.pull, 0, 1)
        if self.subspace_dim is not None:
            values["subspace_dim"] = check_integer("subspace_dim", self.subspace_dim, 1)

    def get_keywords(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "correction"}

    def list_ignored_options(self, parameters: Any, optimizer: Any) -> list[str]:
        """Return a message for each option that was set, and that another one disables."""
        disabled_by = {}
        if self.kl_weight == 0:
            disabled_by["subspace_dim"] = "kl_weight=0"
        if self.lr == 0:
            disabled_by |= dict.fromkeys(_WEIGHT_UPDATE_OPTIONS, "lr=0")
            if self.shift_test:
                disabled_by["zeta"] = "lr=0"
        elif optimizer is not None:
            disabled_by["lr"] = "optimizer=, which has its own rate"
        if self.correction.mode in ("watch", "none") and self.max_accuracy_cost is not None:
            disabled_by["max_accuracy_cost"] = "realign=True" if self.calibrate else "calibrate=False"
        defaults = Options().get_keywords() | {"parameters": False, "optimizer": False}
        values = self.get_keywords() | {"parameters": parameters is not None, "optimizer": optimizer is not None}
        return [
            f"{name} has no effect beside {cause}"
            for name, cause in disabled_by.items()
            if values[name] != defaults[name]
        ]
