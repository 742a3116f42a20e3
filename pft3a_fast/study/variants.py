"""The parts of a study, and their variants: methods with at most one option changed."""

import enum
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pft3a_fast.shifts import StreamKind
from pft3a_fast.study.candidates import DEFAULT, PAPER, UNADAPTED, WITH_LABELLED_ROWS, WITH_ROWS


class Part(enum.StrEnum):
    COMPARISON = "comparison"
    ABLATION = "ablation"
    SENSITIVITY = "sensitivity"
    LEARNING_RATES = "rates"


PARTS = tuple(part.value for part in Part)
STREAMS = tuple(kind.value for kind in StreamKind)
DEFAULT_STREAMS = (StreamKind.SHIFTED, StreamKind.UNSHIFTED)


class Variant(NamedTuple):
    method: str
    option: str = ""
    value: Any = None

    @property
    def name(self) -> str:
        return f"{self.method}({self.option}={self.value})" if self.option else self.method

    @property
    def options(self) -> dict[str, Any]:
        return {self.option: self.value} if self.option else {}


ABLATIONS = {
    Variant(PAPER): "as published",
    Variant(PAPER, "calibrate", False): "without class prior estimating (CPE)",
    Variant(PAPER, "kl_weight", 0.0): "without feature alignment (RFL)",
    Variant(PAPER, "subspace_dim", None): "without the subspace (RSE)",
    Variant(PAPER, "lr", 0.0): "without the weight update",
    Variant(DEFAULT): "the default",
    Variant(DEFAULT, "calibrate", False): "without the prior correction",
    Variant(DEFAULT, "lr", 0.0): "without the weight update",
    Variant(DEFAULT, "shift_test", False): "without the shift test",
    Variant(DEFAULT, "max_accuracy_cost", None): "without the cost cap",
    Variant(DEFAULT, "realign", True): "realigning the input columns instead",
    Variant(WITH_ROWS): "the default with source rows",
    Variant(WITH_ROWS, "lr", 0.0): "without the weight update",
    Variant(WITH_LABELLED_ROWS): "the default with labelled source rows",
    Variant(WITH_LABELLED_ROWS, "lr", 0.0): "without the weight update",
}

# The paper's ranges, without the default values.
SENSITIVITY_VALUES: dict[str, Sequence[float]] = {
    "kl_weight": (0.2, 0.6, 1.4, 1.8),
    "entropy_weight": (0.05, 0.2, 0.35, 0.5),
    "zeta": (0.55, 0.625, 0.775, 0.85),
    "subspace_dim": (2, 3, 6, 8),
}
SWEEP_VARIANTS = [
    Variant(method, option, value)
    for method in (PAPER, DEFAULT)
    for option, values in SENSITIVITY_VALUES.items()
    for value in values
]

# CoTTA is omitted: it predicts with a moving-average teacher, which no learning rate changes within a stream.
LEARNING_RATE_VARIANTS = [
    Variant(method, "lr", rate) for method in ("tent", "eta", "sar", "ods") for rate in (1e-5, 1e-4, 1e-3, 1e-2)
]


def plan_variants(
    parts: Collection[str], methods: Collection[str], streams: Sequence[str]
) -> dict[Variant, list[StreamKind]]:
    """Return the variants of `methods` that `parts` need, each with its streams. Sweeps use only the shifted one."""
    variants_by_part = {
        Part.COMPARISON: [Variant(method) for method in methods],
        Part.ABLATION: list(ABLATIONS),
        Part.SENSITIVITY: [Variant(PAPER), Variant(DEFAULT), *SWEEP_VARIANTS],
        Part.LEARNING_RATES: LEARNING_RATE_VARIANTS,
    }
    variants = [Variant(UNADAPTED)]
    for part in parts:
        variants += [variant for variant in variants_by_part[Part(part)] if variant.method in methods]
    kinds = [StreamKind(stream) for stream in streams]
    sweep_kinds: list[StreamKind] = [kind for kind in kinds if kind is StreamKind.SHIFTED]
    return {variant: sweep_kinds if variant in SWEEP_VARIANTS else kinds for variant in variants}
