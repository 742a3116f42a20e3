"""The kernels' flat arrays, field by field, and their constants. csrc/common/correction.h describes each field."""

import math
import types
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pft3a_fast.backend import native

type ArrayName = Literal["source", "state", "statistics"]

constants = types.SimpleNamespace(**native.CORRECTION_CONSTANTS)  # of csrc/correction/constants.h, and the enums


class Sizes(NamedTuple):
    class_count: int
    column_count: int
    has_source_rows: bool


class PackedTensorViews:
    """One float64 array, `flat`, with a view of each field in `views` and as an attribute."""

    def __init__(self, sizes: Sizes, array_name: ArrayName, device: torch.device | str = "cpu") -> None:
        shapes = native.get_correction_layouts(sizes)[array_name]
        lengths = [math.prod(shape) for shape in shapes.values()]
        self.sizes = sizes
        self.flat = torch.zeros(sum(lengths), dtype=torch.float64, device=device)
        parts = zip(shapes.items(), self.flat.split(lengths), strict=True)
        self.views = {name: part.view(shape) for (name, shape), part in parts}
        self._array_name = array_name
        vars(self).update(self.views)

    def __getattr__(self, name: str) -> Tensor:  # tells type checkers what the fields are
        raise AttributeError(name)

    def set_fields(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            if isinstance(value, Tensor):
                self.views[name].copy_(value)
            else:
                self.views[name].fill_(value)

    def copy_to(self, device: torch.device | str) -> "PackedTensorViews":
        result = PackedTensorViews(self.sizes, self._array_name, device)
        result.flat.copy_(self.flat)
        return result
