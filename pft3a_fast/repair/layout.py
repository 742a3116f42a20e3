"""The fields and constants that the repair's kernels define, in csrc/common/repair.h and csrc/repair/constants.h."""

import enum
import re
from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import Tensor

from pft3a_fast.backend import native

SOURCE_FIELDS: list[str] = native.REPAIR_SOURCE_FIELDS
STATE_FIELDS: list[str] = native.REPAIR_STATE_FIELDS
FLOAT32_MAX = torch.finfo(torch.float32).max

# kMinCellCount becomes CONSTANTS.min_cell_count.
CONSTANTS = SimpleNamespace(
    **{
        re.sub("(?=[A-Z])", "_", name).lower().removeprefix("k_"): value
        for name, value in native.REPAIR_CONSTANTS.items()
    }
)

# The plan that rewrites no finite cell.
IDENTITY_PLAN = {
    "keep_low": -FLOAT32_MAX,
    "keep_high": FLOAT32_MAX,
    "gain": 1.0,
    "offset": 0.0,
    "accept_low": -FLOAT32_MAX,
    "accept_high": FLOAT32_MAX,
    "has_sentinel": 0.0,
    "sentinel": 0.0,
}


class Method(enum.IntEnum):
    """How a column's plan rewrites finite cells."""

    NONE = native.REPAIR_METHODS["NONE"]
    RESCALE = native.REPAIR_METHODS["RESCALE"]
    SENTINEL = native.REPAIR_METHODS["SENTINEL"]
    REALIGN = native.REPAIR_METHODS["REALIGN"]


def unpack_fields(table: Tensor, names: list[str]) -> dict[str, Tensor]:
    """Returns views of the rows of `table` [len(names), c]."""
    return {name: table[index] for index, name in enumerate(names)}


def pack_fields(fields: Mapping[str, Tensor], names: list[str]) -> Tensor:
    """Returns float64 [len(names), c]."""
    return torch.stack([fields[name].double() for name in names])


def find_planned_columns(state: Mapping[str, Tensor]) -> Tensor:
    """Returns bool [c]: the columns in which the last step found a fault that the plan repairs, unless overruled."""
    return (state["method"] != Method.NONE) | (state["is_missing"] * state["imputes_missing"] > 0)
