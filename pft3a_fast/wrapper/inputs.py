"""The arguments of one call, as tensors that have a row per example."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pft3a_fast.wrapper.pytree import LEAF, Leaves, Node, flatten, unflatten
from pft3a_fast.wrapper.scores import OutputSpec

type CallTreespec = tuple[Node, Node]  # of the positional and the keyword arguments
type TensorTransform = Callable[[Tensor], Tensor]

_UNKNOWN_OUTPUT = OutputSpec()


@dataclasses.dataclass(slots=True)
class Batch:
    row_count: int
    tensors: dict[str, Tensor]  # the inputs with `row_count` rows, sorted by name, such as "input[0]"
    leaves: Leaves  # every leaf in the treespec's order; None where one of `tensors` goes
    treespec: CallTreespec
    signature: Hashable  # equal for calls that differ only in their rows
    spec: OutputSpec = _UNKNOWN_OUTPUT  # set by the ModelRunner that parsed the call
    is_separable: bool = True  # its rows may be concatenated with other calls' rows, padded and split
    is_positional: bool = False  # the arguments are positional, and are constants or `tensors` in their order

    @classmethod
    def from_call(cls, /, *args: Any, **kwargs: Any) -> "Batch":
        batch = cls.from_shapes(*flatten_call(args, kwargs))
        if not batch.tensors:
            raise build_no_tensor_error(args, kwargs)
        return batch

    @classmethod
    def from_shapes(cls, treespec: CallTreespec, leaves: Leaves) -> "Batch":
        """Take the row count from the first matrix, and not from a placeholder such as `torch.empty(0)`."""
        tensors = {name: leaf for name, leaf in leaves.items() if is_dense(leaf)}
        row_count = len(max(tensors.values(), key=lambda tensor: (tensor.ndim > 1, tensor.numel() > 0), default=()))
        names = [name for name, tensor in tensors.items() if len(tensor) == row_count]
        return cls.from_leaves(treespec, leaves, row_count, names)

    @classmethod
    def from_leaves(cls, treespec: CallTreespec, leaves: Leaves, row_count: int, names: Iterable[str]) -> "Batch":
        """Build a batch in which the leaves called `names` have a row per example."""
        tensors = {name: leaves[name] for name in sorted(names) if is_dense(leaves[name])}
        positional, keywords = treespec
        is_flat = not keywords.children and not any(isinstance(child, Node) for child in positional.children)
        return cls(
            row_count,
            tensors,
            leaves | dict.fromkeys(tensors),
            treespec,
            _compute_signature(treespec, tensors),
            is_positional=is_flat and list(tensors) == list(leaves),
        )

    @property
    def all_leaves(self) -> Leaves:
        return self.leaves | self.tensors

    @property
    def other_leaves(self) -> Leaves:
        """The arguments that have no row per example, and that the treespec does not hold."""
        return {
            name: leaf
            for name, leaf in self.leaves.items()
            if leaf is not None and not (isinstance(leaf, Tensor) and leaf.numel() == 0)
        }

    @property
    def device(self) -> torch.device:
        for leaf in (*self.tensors.values(), *self.leaves.values()):
            tensor = leaf if isinstance(leaf, Tensor) else getattr(leaf, "data", None)
            if isinstance(tensor, Tensor):
                return tensor.device
        return torch.device("cpu")

    def build_arguments(self, transform: Callable[[Any], Any] | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the call's `args` and `kwargs`, with `transform` applied to each leaf."""
        leaves = self.all_leaves.values()
        remaining = iter(leaves) if transform is None else map(transform, leaves)
        return unflatten(self.treespec[0], remaining), unflatten(self.treespec[1], remaining)

    def call_model(self, model: Callable[..., Any], prepare_tensor: TensorTransform) -> Any:
        """Return the model's output for the prepared tensors, and for copies of other objects, which it may modify."""
        if not self.is_positional:
            return self._call_with_copies(model, prepare_tensor)
        tensors = iter(self.tensors.values())
        return model(*[prepare_tensor(next(tensors)) if arg is LEAF else arg for arg in self.treespec[0].children])

    def _call_with_copies(self, model: Callable[..., Any], prepare_tensor: TensorTransform) -> Any:
        def try_call(copy_object: Callable[[Any], Any]) -> Any:
            args, kwargs = self.build_arguments(
                lambda leaf: prepare_tensor(leaf) if is_dense(leaf) else _copy_leaf(leaf, copy_object)
            )
            return model(*args, **kwargs)

        try:
            return try_call(copy.copy)
        except RuntimeError:
            if all(map(is_dense, self.other_leaves.values())):
                raise
        return try_call(copy.deepcopy)  # an object may hold inference tensors, which autograd rejects

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Batch":
        """Return the same call on other rows."""
        named = dict(zip(self.tensors, tensors, strict=True))
        row_count = next(iter(named.values())).shape[0] if named else self.row_count
        signature = _compute_signature(self.treespec, named)
        return Batch(
            row_count, named, self.leaves, self.treespec, signature, self.spec, self.is_separable, self.is_positional
        )

    def map(self, transform: TensorTransform) -> "Batch":
        return self.with_tensors(map(transform, self.tensors.values()))

    def repeat_rows(self, row_count: int) -> "Batch":
        """Return the first `row_count` rows, repeated cyclically if there are fewer."""
        return self.map(lambda tensor: tensor[torch.arange(row_count, device=tensor.device) % self.row_count])

    def split(self, max_row_count: int) -> list["Batch"]:
        """Return consecutive batches of at most `max_row_count` rows, or this batch alone if it is not separable."""
        if not self.is_separable or self.row_count <= max_row_count:
            return [self]
        chunks = (tensor.split(max_row_count) for tensor in self.tensors.values())
        return [self.with_tensors(tensors) for tensors in zip(*chunks, strict=True)]

    def describe_inputs(self) -> str:
        return "; ".join(
            f"{name} of shape {list(leaf.shape)}, {leaf.dtype} on {leaf.device}"
            if is_dense(leaf)
            else f"{name}, a {type(leaf).__name__}"
            for name, leaf in self.all_leaves.items()
        )


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CallTreespec, Leaves]:
    leaves: Leaves = {}
    return (flatten(args, leaves, "input"), flatten(kwargs, leaves, "input")), leaves


def build_no_tensor_error(args: tuple[Any, ...], kwargs: dict[str, Any]) -> TypeError:
    type_names = ", ".join(type(value).__name__ for value in (*args, *kwargs.values())) or "nothing"
    return TypeError(f"the input must hold a tensor with a row per example, got {type_names}")


def is_dense(leaf: Any) -> bool:
    """Return whether `leaf` is a strided tensor with a first axis."""
    return isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested and leaf.ndim > 0


def get_row_count(leaf: Any) -> int | None:
    """Return the row count that `leaf` would have as an input with a row per example; None if it cannot be one."""
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    return leaf.size(0) if isinstance(leaf, Tensor) and leaf.ndim else None


def copy_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    device_type = get_autocast_device_type(device)
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


@functools.cache
def get_autocast_device_type(device: torch.device) -> str:
    """Return "cpu" for a device without autocast, whose settings torch cannot read."""
    return device.type if torch.amp.is_autocast_available(device.type) else "cpu"


def _copy_leaf(leaf: Any, copy_object: Callable[[Any], Any]) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone() if leaf.is_inference() else leaf
    try:
        return copy_object(leaf)
    except TypeError:  # not copyable, such as a lock
        return leaf


def _compute_signature(treespec: CallTreespec, tensors: dict[str, Tensor]) -> Hashable:
    row_types = [(tensor.shape[1:], tensor.dtype, tensor.device) for tensor in tensors.values()]
    autocast_dtype = get_autocast_dtype(row_types[0][2]) if row_types else None
    return treespec, autocast_dtype, *row_types
