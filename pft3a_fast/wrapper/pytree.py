"""Flattens and rebuilds the containers that models accept and return.

torch's own pytrees are private, and support neither plain dataclasses nor pytorch-frame's TensorFrame.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Leaves = dict[str, Any]  # tensors and opaque objects, named by their path, such as "output['logits']"


class Node(NamedTuple):
    """A container without its leaves. It is hashable."""

    container: type
    keys: tuple[Any, ...]
    children: tuple[Any, ...]  # each a Node, LEAF or a constant


LEAF = ...
_COPY_KEY = "<copy>"  # maps to a function that copies a mapping which has state besides its items
_CONSTANT_TYPES = (type(None), bool, int, float, str, enum.Enum)


def flatten(value: Any, leaves: Leaves, name: str) -> Any:
    """Return the treespec of `value`, and add its tensors and opaque objects to `leaves`, under paths from `name`."""
    if isinstance(value, Tensor):
        leaves[name] = value
        return LEAF
    if isinstance(value, _CONSTANT_TYPES):
        return value
    items = _get_items(value, name)
    if items is None:
        leaves[name] = value
        return LEAF
    children = [flatten(child, leaves, f"{name}[{key!r}]") for key, child in items.items()]
    return Node(type(value), tuple(items), tuple(children))


def unflatten(treespec: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(treespec, Node):
        return next(leaves) if treespec is LEAF else treespec
    container: Any = treespec.container
    children = [unflatten(child, leaves) for child in treespec.children]
    if container is tuple or (issubclass(container, (tuple, list)) and not hasattr(container, "_fields")):
        return container(children)
    items = dict(zip(treespec.keys, children, strict=True))
    if container is dict:
        return items
    if _COPY_KEY in items:
        mapping = items.pop(_COPY_KEY)()
        mapping.update(items)
        return mapping
    is_dataclass = hasattr(container, "__dataclass_fields__")
    if issubclass(container, Mapping):
        return container(**items) if is_dataclass else container(items)
    if is_dataclass:
        instance = object.__new__(container)  # `__post_init__` must not run a second time
        for key, item in items.items():
            object.__setattr__(instance, key, item)
        return instance
    return container(**items)


def _get_items(value: Any, name: str) -> Mapping[Any, Any] | None:
    """Return the children of `value` by key, or None if it cannot be rebuilt from them."""
    container = type(value)
    if container is tuple or container is list or container.__module__ == "torch.return_types":
        is_data = _is_data_list(value) and "['col_names_dict']" not in name
        return None if is_data else dict(enumerate(value))
    if isinstance(value, Mapping):
        return value if container is dict or dataclasses.is_dataclass(value) else _get_mapping_items(value)
    if isinstance(value, tuple) and hasattr(value, "_fields") and not isinstance(value, PackedSequence):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(container, "__dataclass_fields__"):
        attributes = getattr(value, "__dict__", None)
        return attributes or {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if container.__name__ == "TensorFrame":
        return {"feat_dict": value.feat_dict, "col_names_dict": value.col_names_dict}
    return vars(value) if container is SimpleNamespace else None


def _get_mapping_items(mapping: Any) -> Mapping[Any, Any] | None:
    items = dict(mapping.items())
    attributes = getattr(mapping, "__dict__", {}).keys()
    # A mapping that is not a dict needs one attribute to store its items.
    has_only_items = attributes <= items.keys() if isinstance(mapping, dict) else len(attributes) <= 1
    if has_only_items:
        with contextlib.suppress(TypeError):
            rebuilt = type(mapping)(items)
            if all(rebuilt.get(key) is item for key, item in items.items()):
                return items
    if isinstance(mapping, dict) or (hasattr(mapping, "__copy__") and hasattr(mapping, "update")):
        return items | {_COPY_KEY: functools.partial(copy.copy, mapping)}
    return None


def _is_data_list(value: Any) -> bool:
    """Return whether `value` is a list of ids, texts or lengths, which differs on every call, unlike a treespec."""
    if type(value) is not list or not value:
        return False
    return all(type(item) in (str, int, float) or _is_data_list(item) for item in value)
