"""What a study runs, and the settings that all its runs share."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pft3a_fast.backbones import BACKBONES
from pft3a_fast.study.candidates import METHODS, Candidate
from pft3a_fast.study.source_models import TREES, Trainer, get_backbone_name
from pft3a_fast.study.variants import DEFAULT_STREAMS, PARTS, STREAMS
from pft3a_fast.utils.devices import choose_device
from pft3a_fast.utils.validation import check_integer


@dataclasses.dataclass(frozen=True)
class Settings:
    """What all the runs in an output directory have in common."""

    batch_size: int = 1024
    shuffle: bool = True  # gives each seed a different order of the rows
    max_rows: int | None = None  # of each split
    epochs: int = 100
    device: str | None = None  # None is the GPU, if there is one

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_rows", "epochs"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, minimum=1)
        object.__setattr__(self, "device", str(choose_device(self.device)))


@dataclasses.dataclass(frozen=True)
class Grid:
    """Which runs to make. It may grow or shrink between calls on one output directory."""

    backbones: Sequence[str | Trainer] = ("mlp",)  # trained for each task and seed
    models: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # already trained, by name
    methods: Sequence[str | Candidate] = tuple(METHODS)
    parts: Sequence[str] = PARTS
    seeds: int = 3
    streams: Sequence[str] = DEFAULT_STREAMS

    def __post_init__(self) -> None:
        require_choices("backbones", [name for name in self.backbones if not callable(name)], [*BACKBONES, TREES])
        require_choices("methods", [name for name in self.methods if not isinstance(name, Candidate)], METHODS)
        require_choices("parts", self.parts, PARTS)
        require_choices("streams", self.streams, STREAMS)
        check_integer("seeds", self.seeds, minimum=1)
        custom_method_names = [method.name for method in self.methods if isinstance(method, Candidate)]
        require_distinct_names("backbones and models", [*self.models, *map(get_backbone_name, self.backbones)])
        require_distinct_names("methods", [*METHODS, *custom_method_names])
        require_distinct_names("streams", self.streams)

    @property
    def candidates(self) -> dict[str, Candidate]:
        """The entries of `methods`, by name."""
        candidates = [METHODS[method] if isinstance(method, str) else method for method in self.methods]
        return {candidate.name: candidate for candidate in candidates}


def require_choices(argument: str, values: Collection[Any], choices: Collection[str]) -> None:
    for value in values:
        if value not in choices:
            raise ValueError(f"{argument} must be among {', '.join(choices)}, got {value!r}")


def require_distinct_names(argument: str, names: Sequence[str]) -> None:
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{argument} must be non-empty and have different names, got {list(names)}")
