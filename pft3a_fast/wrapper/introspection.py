"""Infers, from a few forward passes, which of a call's inputs have a row per example and how its output is read."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pft3a_fast.utils.torch_private import buffer_table, write_count
from pft3a_fast.wrapper.head import HeadFinder, build_no_scores_error, list_score_candidates
from pft3a_fast.wrapper.inputs import Batch, copy_tensor, get_row_count, is_dense
from pft3a_fast.wrapper.layers import run_with_hook
from pft3a_fast.wrapper.outputs import Output
from pft3a_fast.wrapper.pytree import Leaves
from pft3a_fast.wrapper.scores import OutputSpec, ScoreKind

PROBE_ROW_COUNT = 7
_SECOND_PROBE_ROW_COUNT = 3
_BUFFERED_ROW_COUNT = 256  # a separable model must accept this many rows of unrelated calls


@dataclasses.dataclass(slots=True)
class CallSpec:
    """What is known about the calls with one treespec."""

    output: OutputSpec
    row_input_names: list[str]  # the leaves with a row per example; if empty, only a pass can count the rows
    is_separable: bool
    is_conclusive: bool  # False if the inspected batch was empty or gave only NaN; the next call is inspected again
    row_shapes: dict[str, torch.Size] = dataclasses.field(default_factory=dict)  # of the first call's inputs


class ModelInspector:
    """Runs forward passes that leave the caller's inputs and the model unchanged."""

    def __init__(self, model: nn.Module, head_name: str | None, score_kind: ScoreKind | None) -> None:
        self.model = model
        self._head_name = head_name
        self._score_kind = score_kind
        self.mutates_inputs = False  # some pass has written to an input in place

    def prepare_input(self, tensor: Tensor) -> Tensor:
        """Return `tensor` detached and contiguous, and as a copy if the model could not use it or would modify it."""
        # Outside inference mode, an inference tensor can be neither written nor saved for the backward pass.
        if self.mutates_inputs or tensor.is_inference():
            return copy_tensor(tensor)
        return tensor.detach().contiguous() if tensor.requires_grad or not tensor.is_contiguous() else tensor

    def run_probe(self, batch: Batch) -> Leaves:
        """Return the leaves of the model's output."""
        with _preserve_attributes(self.model):
            return self._run_on_copies(batch)

    def verify_call(self, batch: Batch, spec: OutputSpec) -> int:
        """Raise unless the model accepts `batch` and scores the classes of `spec`. Return the scores' row count."""
        leaves = self.run_probe(batch)
        spec.check_class_count(leaves)
        return len(spec.reshape_scores(leaves[spec.score_name]))

    def infer_call_spec(self, batch: Batch) -> CallSpec:
        """Inspect a `batch` that `Batch.from_shapes` built."""
        scores_follow_rows = self._do_scores_follow_rows(batch) if self._can_slice_rows(batch) else None
        if scores_follow_rows:
            probe = select_probe_rows(batch)
            row_count = PROBE_ROW_COUNT
            row_input_names = list(batch.tensors)
        else:
            probe = batch
            row_count = self._count_rows(batch)
            row_input_names = self.list_row_inputs(batch.all_leaves, row_count) if scores_follow_rows is None else []

        def run_pass() -> Leaves:
            leaves = self.run_probe(probe)
            return {name: _add_row_axis(leaf) for name, leaf in leaves.items()} if row_count == 1 else leaves

        finder = HeadFinder(self.model, run_pass, row_count, self._head_name)
        spec = finder.find_output_spec(self._score_kind)
        spec = spec._replace(
            non_trainable_reason=self._explain_non_trainable(probe, spec),
            is_plain_logits=spec.is_plain_logits and bool(scores_follow_rows),
        )
        is_separable = (
            bool(scores_follow_rows)
            and all(get_row_count(leaf) is None for leaf in batch.other_leaves.values())
            and not self._has_sequence_lengths(batch)
            and self._are_rows_independent(probe, spec, finder.leaves)
        )
        is_empty = bool(batch.tensors) and not batch.row_count
        is_conclusive = not is_empty and not finder.leaves[spec.score_name].isnan().all()
        return CallSpec(spec, row_input_names, is_separable, is_conclusive)

    def list_row_inputs(self, leaves: Leaves, row_count: int) -> list[str]:
        """Return the leaves with `row_count` rows. A vector may have that length by chance, so one must be a matrix."""
        names = [
            name for name, leaf in leaves.items() if get_row_count(leaf) == row_count and not self._is_bag_offsets(leaf)
        ]
        return names if any(_is_matrix_like(leaves[name]) for name in names) else []

    def _count_rows(self, batch: Batch) -> int:
        """Count the rows of the scores for the whole `batch`."""
        outputs = self.run_probe(batch)
        inputs = list(batch.all_leaves.values())
        scores = [outputs[name] for name in list_score_candidates(outputs)]
        input_row_counts = {get_row_count(leaf) for leaf in inputs if _is_matrix_like(leaf)}
        if matching := [len(tensor) for tensor in scores if len(tensor) in input_row_counts]:
            return matching[0]
        if matrix_row_counts := [len(tensor) for tensor in scores if tensor.ndim > 1]:
            return matrix_row_counts[0]
        has_float_output = any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in outputs.values())
        if 1 in input_row_counts and has_float_output:
            return 1  # the model squeezed the row axis
        # A vector could also be the scores of one row that was passed without its axis.
        is_ragged = any(
            self._is_bag_offsets(leaf) or (input_row_counts and _is_integer_vector(leaf)) for leaf in inputs
        )
        if scores and (is_ragged or None in input_row_counts or len(scores[0]) == len(inputs) > 2):
            return len(scores[0])
        raise build_no_scores_error(outputs, batch.describe_inputs())

    def _run_on_copies(self, batch: Batch) -> Leaves:
        copies: list[tuple[Tensor, Tensor, int]] = []

        def copy_input(original: Tensor) -> Tensor:
            clone = copy_tensor(original)
            copies.append((original, clone, write_count(clone)))
            return clone

        leaves = Output.from_value(batch.call_model(self.model, copy_input)).leaves
        self.mutates_inputs |= any(
            write_count(clone) != version or not ((clone == original) | original.isnan()).all()
            for original, clone, version in copies
        )
        return leaves

    def _has_module(self, module_type: type[nn.Module]) -> bool:
        return any(isinstance(module, module_type) for module in self.model.modules())

    def _is_bag_offsets(self, leaf: Any) -> bool:
        return _is_integer_vector(leaf) and self._has_module(nn.EmbeddingBag)

    def _has_sequence_lengths(self, batch: Batch) -> bool:
        """A recurrent model may need its lengths sorted, which those of concatenated calls are not."""
        return any(map(_is_integer_vector, batch.tensors.values())) and self._has_module(nn.RNNBase)

    def _can_slice_rows(self, batch: Batch) -> bool:
        """An index into rows that were sliced away would trip a device assertion, from which a GPU does not recover."""
        other_inputs = [leaf for leaf in batch.other_leaves.values() if get_row_count(leaf) is not None]
        if not all(is_dense(leaf) and leaf.is_floating_point() for leaf in other_inputs):
            return False
        return bool(batch.tensors) and not any(map(self._is_bag_offsets, batch.tensors.values()))

    def _do_scores_follow_rows(self, batch: Batch) -> bool | None:
        """Return whether slicing the inputs' first axis slices the scores; None if the model fails on a slice."""
        try:
            probe = select_probe_rows(batch)
            first = self.run_probe(probe)
            second = self.run_probe(probe.repeat_rows(_SECOND_PROBE_ROW_COUNT))
        except Exception:  # the pass on the whole batch raises again if the input is at fault
            return None
        if list_score_candidates(first, PROBE_ROW_COUNT) and list_score_candidates(second, _SECOND_PROBE_ROW_COUNT):
            return True
        for name in set(list_score_candidates(first)) & set(second):
            size_pairs = zip(first[name].shape, second[name].shape, strict=False)
            if (PROBE_ROW_COUNT, _SECOND_PROBE_ROW_COUNT) in size_pairs:  # the rows are on a later axis
                raise build_no_scores_error(first, f"n = {PROBE_ROW_COUNT}")
        return False

    def _are_rows_independent(self, probe: Batch, spec: OutputSpec, leaves: Leaves) -> bool:
        try:
            large_batch = probe.map(lambda tensor: tensor.flip(0)).repeat_rows(_BUFFERED_ROW_COUNT)
            actual = spec.compute_probabilities(self.run_probe(large_batch))
            expected = spec.compute_probabilities(leaves)
        except Exception:
            return False
        if len(actual) != _BUFFERED_ROW_COUNT:
            return False
        # The tolerance is wide, because kernels round differently at different batch sizes.
        return expected.allclose(actual[:PROBE_ROW_COUNT].flip(0), rtol=0, atol=0.05, equal_nan=True)

    def _explain_non_trainable(self, probe: Batch, spec: OutputSpec) -> str:
        """Return why the model's weights cannot adapt, or "" if they can."""
        modules = list(self.model.modules())
        if any(hasattr(module, "_packed_params") for module in modules):
            return "it is quantized"
        if spec.head_name is None:
            if self._has_module(torch.fx.GraphModule):
                return "its head is exported, which hides its features"
            if self._head_name is not None:
                return f"head={self._head_name!r} is not called as a module on features [rows, ...]"
            return "no linear layer that it calls as a module produces its scores (head= can name another module)"
        embeddings = {id(module.weight) for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
        weights = [
            weight for weight in self.model.parameters() if weight.requires_grad and id(weight) not in embeddings
        ]
        try:
            with torch.enable_grad(), _preserve_attributes(self.model):
                for _ in range(2 if weights else 0):  # the second pass exposes a graph that is kept between passes
                    roots = self._sum_scores_and_features(probe, spec.head_name, spec.score_name)
                    torch.autograd.grad(roots, weights, allow_unused=True)
        except RuntimeError as error:
            return f"it cannot be differentiated ({str(error).splitlines()[0]})"
        return ""

    def _sum_scores_and_features(self, probe: Batch, head_name: str, score_name: str) -> list[Tensor]:
        """Return the sum of the scores, and of the features if they depend on a weight."""
        head_inputs: list[Tensor] = []
        leaves = run_with_hook(
            lambda: self._run_on_copies(probe),
            [self.model.get_submodule(head_name)],
            lambda _module, features, _output: head_inputs.append(features),
        )
        return [leaves[score_name].sum(), *(features.sum() for features in head_inputs if features.requires_grad)]


def select_probe_rows(batch: Batch) -> Batch:
    """Return `PROBE_ROW_COUNT` finite rows, whatever `batch` holds."""
    if not batch.row_count:
        return batch.map(lambda tensor: tensor.new_zeros(PROBE_ROW_COUNT, *tensor.shape[1:]))
    indices = [index * batch.row_count // PROBE_ROW_COUNT for index in range(PROBE_ROW_COUNT)]
    return batch.map(lambda tensor: tensor[indices].nan_to_num(0, 0, 0))


def _is_integer_vector(leaf: Any) -> bool:
    return is_dense(leaf) and leaf.ndim == 1 and leaf.dtype in (torch.int32, torch.int64)


def _is_matrix_like(leaf: Any) -> bool:
    """Return whether `leaf` has two or more axes, or is an opaque object that may."""
    return getattr(leaf, "ndim", 2) > 1


def _add_row_axis(leaf: Any) -> Any:
    return leaf[None] if isinstance(leaf, Tensor) and leaf.shape[:1] != (1,) else leaf


@contextlib.contextmanager
def _preserve_attributes(model: nn.Module) -> Iterator[None]:
    """Restore attributes and buffers on exit: a model may cache a value between passes, such as a batch-sized mask."""
    tables = [table for module in model.modules() for table in (vars(module), buffer_table(module))]
    tables = [table for table in tables if type(table) is dict]
    backups = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, backup in zip(tables, backups, strict=True):
            table.update(backup)
            for name in table.keys() - backup.keys():
                del table[name]
