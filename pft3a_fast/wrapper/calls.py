"""Parses a call into a `Batch`, and caches what inspection has shown about calls like it."""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pft3a_fast.utils.modes import inference_mode, run_single_threaded
from pft3a_fast.utils.torch_private import get_private
from pft3a_fast.wrapper.inputs import (
    Batch,
    CallTreespec,
    build_no_tensor_error,
    flatten_call,
    get_autocast_dtype,
    get_row_count,
)
from pft3a_fast.wrapper.introspection import CallSpec, ModelInspector, select_probe_rows
from pft3a_fast.wrapper.pytree import Leaves

type InspectionCallback = Callable[[], object]

MAX_CACHE_SIZE = 256  # an argument such as a request id gives every call a new key
EXPORT_ERROR = (
    "an adapter's state changes with every call, so it cannot be exported or compiled into one graph. "
    "Use the module that PFT3A's snapshot() returns"
)

_is_fake_tensor = get_private("torch._C._is_fake_tensor", lambda tensor: False)  # torch 2.11 has only the subclass
_is_any_autocast_enabled = get_private("torch._C._is_any_autocast_enabled", lambda: True)


class FlatCall(NamedTuple):
    """A call's arguments, bound to the model's parameters and flattened."""

    key: Hashable  # of its CallSpec: the treespec, since a flag may change what is returned, and each leaf's rank
    treespec: CallTreespec
    leaves: Leaves

    @property
    def is_traced(self) -> bool:
        """Decided by the tensors, since torch's flags can be global, and another thread may be exporting."""
        return any(
            _is_fake_tensor(leaf)
            if type(leaf) is Tensor
            else type(leaf).__name__ in ("FakeTensor", "FunctionalTensor", "Proxy")
            for leaf in self.leaves.values()
        )


class _BatchTemplate(NamedTuple):
    """Everything in a batch but its tensors."""

    call_spec: CallSpec
    tensor_indices: list[tuple[str, int]]  # each input's name, and its index among the call's tensors
    leaves: Leaves
    treespec: CallTreespec
    signature: Hashable
    is_positional: bool


class CallSpecCache:
    """Looks a call up in three caches, fastest first, and inspects the model if all of them miss."""

    def __init__(self, inspector: ModelInspector) -> None:
        self.inspector = inspector
        self.call_specs: dict[Hashable, CallSpec] = {}  # by `FlatCall.key`
        self.last_accepted_inputs = ""  # a description, for error messages
        self._verified_signatures: dict[Hashable, CallSpec] = {}  # each `Batch.signature` that the model accepts
        self._templates: dict[Hashable, _BatchTemplate] = {}  # for calls of tensors, flags and dicts alone
        self._forward_signature: inspect.Signature | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_verified_signatures": {}, "_templates": {}, "_forward_signature": None}

    def invalidate_signatures(self) -> None:
        """Verify each signature again at its next call. Needed after the model's dtype or device has changed."""
        self._verified_signatures = {}
        self._templates = {}

    def parse_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], before_inspection: InspectionCallback | None = None
    ) -> Batch:
        """Return the call's batch, once inspection has shown that the model accepts such a call."""
        key_parts: list[Hashable] = []
        tensors: list[Tensor] = []
        if not _describe_arguments((*args, kwargs) if kwargs else args, key_parts, tensors) or not tensors:
            return self._parse_any_call(args, kwargs, before_inspection)[1]
        autocast_dtype = get_autocast_dtype(tensors[0].device) if _is_any_autocast_enabled() else None
        key = (len(args), autocast_dtype, *key_parts)
        template = self._templates.get(key)
        if template is None:
            call_spec, batch = self._parse_any_call(args, kwargs, before_inspection)
            self._store_template(key, call_spec, batch, tensors)
            return batch
        call_spec, tensor_indices, leaves, treespec, signature, is_positional = template
        named = {name: tensors[index] for name, index in tensor_indices}
        row_count = tensors[0].shape[0]
        return Batch(
            row_count, named, leaves, treespec, signature, call_spec.output, call_spec.is_separable, is_positional
        )

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FlatCall:
        """Flatten the call, so that `model(a, b)` and `model(b=b, a=a)` are equal."""
        if kwargs:
            self._forward_signature = self._forward_signature or get_forward_signature(self.inspector.model)
            bound = self._forward_signature.bind(*args, **kwargs)
            args = bound.args
            kwargs = bound.kwargs
        treespec, leaves = flatten_call(args, kwargs)
        return FlatCall((treespec, *[getattr(leaf, "ndim", None) for leaf in leaves.values()]), treespec, leaves)

    def _store_template(self, key: Hashable, call_spec: CallSpec, batch: Batch, tensors: list[Tensor]) -> None:
        names = {id(tensor): name for name, tensor in batch.tensors.items()}
        if call_spec.is_conclusive and len(names) == len(tensors):  # all are distinct, and have a row per example
            indices = sorted((names[id(tensor)], index) for index, tensor in enumerate(tensors))
            template = _BatchTemplate(
                call_spec, indices, batch.leaves, batch.treespec, batch.signature, batch.is_positional
            )
            _insert_bounded(self._templates, key, template)

    def _parse_any_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], before_inspection: InspectionCallback | None
    ) -> tuple[CallSpec, Batch]:
        call = self.bind_arguments(args, kwargs)
        if call.is_traced:
            raise TypeError(EXPORT_ERROR)
        call_spec = self.call_specs.get(call.key)
        if call_spec is not None and (row_count := _get_common_row_count(call, call_spec)) is not None:
            batch = _build_batch(call, call_spec, row_count)
            if self._verified_signatures.get(batch.signature) is call_spec:
                return call_spec, batch
        if before_inspection is not None:
            before_inspection()
        unverified = Batch.from_shapes(call.treespec, call.leaves)
        try:
            with inference_mode(False), torch.no_grad():
                return self._inspect_call(call, unverified)
        except (RuntimeError, AssertionError, LookupError, TypeError, AttributeError) as error:
            if not any(isinstance(leaf, Tensor) or get_row_count(leaf) for leaf in call.leaves.values()):
                raise build_no_tensor_error(args, kwargs) from error
            raise ValueError(f"{self._explain_rejection(unverified, call_spec)}: {error}") from error

    def _inspect_call(self, call: FlatCall, unverified: Batch) -> tuple[CallSpec, Batch]:
        """Infer the call's spec if it is not known, verify that the model accepts the call, and cache both results."""
        inspector = self.inspector
        cached_spec = self.call_specs.get(call.key)
        if cached_spec is not None and cached_spec.is_conclusive:
            call_spec = cached_spec
        else:
            call_spec = run_single_threaded(inspector.infer_call_spec, unverified)

        row_count = _get_common_row_count(call, call_spec)
        is_verified = call_spec is not cached_spec
        if row_count is None:  # only the scores show it
            row_count = inspector.verify_call(unverified, call_spec.output)
            candidates = {name: call.leaves[name] for name in call_spec.row_input_names}
            call_spec.row_input_names = inspector.list_row_inputs(candidates, row_count)
            call_spec.is_separable = False
            is_verified = True
        batch = _build_batch(call, call_spec, row_count)
        if not is_verified:
            run_single_threaded(
                lambda: inspector.verify_call(select_probe_rows(batch) if batch.is_separable else batch, batch.spec)
            )

        row_shapes = {name: tensor.shape[1:] for name, tensor in batch.tensors.items()}
        call_spec.row_shapes = call_spec.row_shapes or row_shapes
        if row_shapes != call_spec.row_shapes:
            call_spec.is_separable = batch.is_separable = False
        _insert_bounded(self.call_specs, call.key, call_spec)
        if call_spec.is_conclusive and call_spec.row_input_names:
            _insert_bounded(self._verified_signatures, batch.signature, call_spec)
        self.last_accepted_inputs = batch.describe_inputs()
        return call_spec, batch

    def _explain_rejection(self, batch: Batch, call_spec: CallSpec | None) -> str:
        row_shapes = call_spec.row_shapes if call_spec is not None and call_spec.is_separable else {}
        for name, tensor in batch.tensors.items():
            if name in row_shapes and tensor.shape[1:] != row_shapes[name]:
                expected = ", ".join(map(str, ["n", *row_shapes[name]]))
                return f"{name} must have shape [{expected}] like earlier calls, got {list(tensor.shape)}"
        first_parameter = next(self.inspector.model.named_parameters(), None)
        if self.last_accepted_inputs:
            hint = f"It has accepted {self.last_accepted_inputs}"
        elif first_parameter is not None:
            name, weight = first_parameter
            hint = f"Its first parameter, {name}, is {list(weight.shape)}, {weight.dtype} on {weight.device}"
        else:
            hint = "It has no parameters"
        return f"the model cannot run on {batch.describe_inputs()}. {hint}"


def get_forward_signature(model: nn.Module) -> inspect.Signature:
    """Return the signature of `model.forward`, whose annotations may name types that are not imported."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(model.forward, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(model.forward)


def _describe_arguments(values: Iterable[Any], key_parts: list[Hashable], tensors: list[Tensor]) -> bool:
    """Append a description of `values` that omits the row count to `key_parts`, and their tensors to `tensors`.

    Return False unless they are dense tensors with one row count, flags, None, and dicts of these.
    """
    for value in values:
        if type(value) is Tensor:
            if value.layout is not torch.strided or value.is_nested or _is_fake_tensor(value):
                return False
            shape = tuple(value.shape)  # slicing a torch.Size is slower
            if not shape or (tensors and shape[0] != tensors[0].shape[0]):
                return False
            key_parts.append((shape[1:], value.dtype, value.device))
            tensors.append(value)
        elif value is None or type(value) is bool:
            key_parts.append(value)
        elif type(value) is dict:
            key_parts.append(tuple(value))
            if not _describe_arguments(value.values(), key_parts, tensors):
                return False
        else:
            return False
    return True


def _get_common_row_count(call: FlatCall, call_spec: CallSpec) -> int | None:
    """Return the row count on which all inputs with a row per example agree, or None."""
    row_counts = {get_row_count(call.leaves[name]) for name in call_spec.row_input_names}
    return (row_counts.pop() or 0) if len(row_counts) == 1 else None


def _build_batch(call: FlatCall, call_spec: CallSpec, row_count: int) -> Batch:
    batch = Batch.from_leaves(call.treespec, call.leaves, row_count, call_spec.row_input_names)
    batch.spec = call_spec.output
    batch.is_separable = call_spec.is_separable
    return batch


def _insert_bounded[Value](cache: dict[Hashable, Value], key: Hashable, value: Value) -> None:
    if len(cache) >= MAX_CACHE_SIZE:
        del cache[next(iter(cache))]  # the oldest entry
    cache[key] = value
