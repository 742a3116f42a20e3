"""Finds which output holds the class scores, their kind, and the layer that produces them.

It adds large offsets of both signs to each candidate layer's output, and observes the model's outputs. Values alone
are ambiguous: a logit can lie between 0 and 1, and two outputs can have the same shape.
"""

import functools
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pft3a_fast.wrapper.inputs import is_dense
from pft3a_fast.wrapper.layers import ProductHookMode, is_convolution, is_linear, perturb_output, run_with_hook
from pft3a_fast.wrapper.pytree import Leaves
from pft3a_fast.wrapper.scores import DerivedKind, OutputSpec, ScoreKind

type LayerId = str | int  # a module's name, or the index of a matrix product in the pass
type Perturbation = tuple[float, float]  # the offsets of the even and the odd units

_RAISE_EVEN = (200.0, -100.0)
_RAISE_ODD = (-200.0, 100.0)
_RAISE_ALL = (200.0, 200.0)
_MULTI_LABEL_LOSSES = nn.BCEWithLogitsLoss | nn.MultiLabelSoftMarginLoss | nn.MultiLabelMarginLoss


class _LayerCall(NamedTuple):
    layer: LayerId
    output: Any
    is_convolution: bool

    @property
    def unit_axis(self) -> int:
        return 1 if self.is_convolution else -1

    def rate_shape_match(self, scores: Tensor) -> int:
        """Return 2 if the output has the width of `scores`, 1 if the widths are 1 and 2, and 0 otherwise."""
        if not is_dense(self.output):
            return 0
        width = self.output.shape[self.unit_axis]
        score_widths = {scores.shape[-1], scores.shape[self.unit_axis]} if scores.ndim > 1 else {1}
        if width in score_widths or self.output.numel() == scores.numel():
            return 2
        return int({width, *score_widths} == {1, 2})


def list_score_candidates(leaves: Leaves, row_count: int | None = None) -> list[str]:
    """Return the names of the outputs that could be class scores for `row_count` rows, or for any number."""
    names = [
        name
        for name, leaf in leaves.items()
        if is_dense(leaf) and leaf.is_floating_point() and row_count in (None, len(leaf))
        if leaf.ndim <= 3 or leaf.shape[2:].numel() == 1
    ]
    return [name for name in names if name.endswith("['logits']")][:1] or names


def build_no_scores_error(leaves: Leaves, input_description: str) -> ValueError:
    actual = [f"{leaf.dtype} {list(leaf.shape)}" if is_dense(leaf) else type(leaf).__name__ for leaf in leaves.values()]
    return ValueError(
        "the model must return floating-point class scores of shape [n], [n, K] or [n, members, K] for a batch of n "
        f"rows; for {input_description} it returned {actual}"
    )


class HeadFinder:
    """`run_pass` runs the model on `row_count` rows, and returns the leaves of its output."""

    def __init__(self, model: nn.Module, run_pass: Callable[[], Leaves], row_count: int, head_name: str | None) -> None:
        self._model = model
        self._run_pass = run_pass
        self._row_count = row_count
        self._head_name = head_name
        modules = dict(model.named_modules(remove_duplicate=head_name is None))
        names = [name for name, module in modules.items() if is_linear(module)] if head_name is None else [head_name]
        self._module_names = {modules[name]: name for name in names}
        self._perturbed_outputs: dict[tuple[LayerId, Perturbation], Leaves] = {}
        self._module_calls: list[_LayerCall] = []
        self.leaves = run_with_hook(run_pass, self._module_names, self._record_module_call)

    def find_output_spec(self, kind: ScoreKind | None) -> OutputSpec:
        """Return how to read the model's output. The kind of its scores is inferred if `kind` is None."""
        score_name, producer = self._find_scores()
        scores = self.leaves[score_name]
        head_name = producer.layer if producer is not None and isinstance(producer.layer, str) else None
        has_classes_first = scores.ndim > 3 or (
            scores.ndim == 3
            and producer is not None
            and producer.is_convolution
            and scores.shape == producer.output.shape
        )
        spec = OutputSpec(score_name, kind or "logits", tuple(scores.shape[1:]), has_classes_first, head_name=head_name)
        if kind is None:
            spec = spec._replace(kind=self._infer_score_kind(spec, producer))
            self._reject_multi_label(spec, producer)
        kinds = {name: self._infer_derived_kind(name, spec, producer) for name in self.leaves if name != score_name}
        return spec._replace(
            derived_outputs=tuple((name, kind) for name, kind in kinds.items() if kind is not None),
            is_plain_logits=spec.kind == "logits" and scores.ndim < 3,
        )

    def _record_module_call(self, module: nn.Module, features: Any, output: Any) -> None:
        if not is_dense(features) or not features.is_floating_point():
            return
        if features.ndim > 1 and len(features) == self._row_count:
            self._module_calls.append(_LayerCall(self._module_names[module], output, is_convolution(module)))

    @functools.cached_property
    def _product_calls(self) -> list[_LayerCall]:
        calls: list[_LayerCall] = []
        with ProductHookMode(lambda index, convolves, output: calls.append(_LayerCall(index, output, convolves))):
            self._run_pass()
        return calls

    def _run_perturbed(self, call: _LayerCall, perturbation: Perturbation) -> Leaves:
        """Return the model's output when the layer of `call` is perturbed. Results are cached."""

        def perturb_layer(layer: LayerId, output: Any) -> Any:
            return perturb_output(output, *perturbation, call.unit_axis) if layer == call.layer else None

        key = call.layer, perturbation
        if key not in self._perturbed_outputs:
            if isinstance(call.layer, str):
                names = self._module_names
                leaves = run_with_hook(
                    self._run_pass, names, lambda module, _, output: perturb_layer(names[module], output)
                )
            else:
                with ProductHookMode(lambda index, _, output: perturb_layer(index, output)):
                    leaves = self._run_pass()
            self._perturbed_outputs[key] = leaves
        return self._perturbed_outputs[key]

    def _run_both_directions(self, call: _LayerCall) -> list[Leaves]:
        return [self._run_perturbed(call, perturbation) for perturbation in (_RAISE_EVEN, _RAISE_ODD)]

    def _collect_outputs(self, *calls: _LayerCall | None) -> list[Leaves]:
        """Return the unperturbed output, and the outputs when each of `calls` is perturbed."""
        return [self.leaves, *(leaves for call in calls if call for leaves in self._run_both_directions(call))]

    def _affects_output(self, call: _LayerCall, name: str) -> bool:
        return not torch.equal(*(leaves[name].nan_to_num() for leaves in self._run_both_directions(call)))

    def _list_matching_calls(self, name: str, calls: list[_LayerCall]) -> list[_LayerCall]:
        """Return the calls whose output's shape matches the leaf `name`: best match first, then latest first."""
        leaf = self.leaves[name]
        return [call for rating in (2, 1) for call in reversed(calls) if call.rate_shape_match(leaf) == rating]

    def _find_producer(self, name: str, calls: list[_LayerCall]) -> _LayerCall | None:
        return next((call for call in self._list_matching_calls(name, calls) if self._affects_output(call, name)), None)

    def _find_producers(self, candidates: list[str]) -> dict[str, _LayerCall]:
        """Map each of the outputs `candidates` that has a producing layer to that layer's call."""
        calls = self._module_calls
        if self._head_name is not None and calls:
            affected = [name for name in candidates if self._affects_output(calls[-1], name)]
            if not affected:
                raise self._build_head_error(f"head={self._head_name!r} does not affect the model's output")
            affected.sort(key=lambda name: not self._list_matching_calls(name, calls))
            return dict.fromkeys(affected, calls[-1])
        producers = {
            name: self._find_producer(name, calls) or self._find_producer(name, self._product_calls)
            for name in candidates
        }
        return {name: call for name, call in producers.items() if call is not None}

    def _find_scores(self) -> tuple[str, _LayerCall | None]:
        """Return the name of the output that holds the class scores, and the call that produces it."""
        candidates = list_score_candidates(self.leaves, self._row_count)
        producers = self._find_producers(candidates)
        if not producers and len(candidates) == 1:
            return candidates[0], None

        def is_hidden_activation(name: str, call: _LayerCall) -> bool:
            return any(
                other_call.layer != call.layer
                and self._affects_output(call, other_name)
                and not self._affects_output(other_call, name)
                for other_name, other_call in producers.items()
            )

        final = {name: call for name, call in producers.items() if not is_hidden_activation(name, call)}
        if len({call.layer for call in final.values()}) != 1:
            raise self._build_head_error(f"several outputs could be the class scores: {list(final) or candidates}")
        return max(final.items(), key=lambda item: self._rank_output(*item))

    def _rank_output(self, name: str, producer: _LayerCall) -> tuple[bool, int]:
        """Rank logits above their softmax, and the scores of all classes above those of one class."""
        leaf = self.leaves[name]
        output = producer.output
        return is_dense(output) and not output.is_quantized and torch.equal(leaf, output), leaf.numel()

    def _build_head_error(self, problem: str) -> ValueError:
        if not self._module_calls:
            return ValueError(f"{problem}. Have the model return the scores alone, or in a dict under 'logits'")
        names = [name for name, module in self._model.named_modules() if name and list(module.parameters())]
        return ValueError(
            f"{problem}. Pass head=, the name of the module that maps the features to class scores. "
            f"The last modules are {names[-6:]}"
        )

    def _infer_score_kind(self, spec: OutputSpec, producer: _LayerCall | None) -> ScoreKind:
        """Logits follow a perturbation, while probabilities stay in range.

        A gate's shape matches the scores too, so every matching layer is perturbed.
        """
        calls = self._module_calls if spec.head_name is not None else self._product_calls
        calls = self._list_matching_calls(spec.score_name, calls) or calls[-1:]
        outputs = self._collect_outputs(producer, *calls)
        scores = torch.cat([spec.reshape_scores(leaves[spec.score_name]).float().flatten(0, -2) for leaves in outputs])
        scores = scores[~scores.isnan().any(1)]
        is_single_score = scores.shape[1] == 1
        hypotheses: dict[ScoreKind, Tensor] = {"probabilities": scores, "log_probabilities": scores.exp()}
        for kind, probabilities in hypotheses.items():
            if not len(probabilities) or not ((probabilities >= 0) & (probabilities <= 1 + 1e-6)).all():
                continue
            if is_single_score and not any(self._affects_output(call, spec.score_name) for call in calls):
                raise ValueError(
                    f"the model returns one score per row, which could be logits or {kind}, and has no linear layer "
                    f"that would show which. Pass scores='logits' or scores={kind!r}"
                )
            if is_single_score or ((probabilities.sum(1) - 1).abs() < 0.02).all():
                return kind
            if kind == "probabilities":
                raise _build_multi_label_error("the model's outputs lie between 0 and 1 but do not sum to 1")
        return "logits"

    def _reject_multi_label(self, spec: OutputSpec, producer: _LayerCall | None) -> None:
        """Multi-label logits look like any others, so check the model's other outputs and its loss modules."""
        scores = self.leaves[spec.score_name]
        if spec.kind != "logits" or spec.reshape_scores(scores).shape[-1] == 1:
            return
        for name, leaf in self.leaves.items():
            is_candidate = is_dense(leaf) and leaf.shape == scores.shape and (leaf is not scores or (leaf <= 0).all())
            if producer is not None and is_candidate and self._saturates_all_classes(producer, name):
                raise _build_multi_label_error(f"the model's {name} can give every class probability 1 at once")
        modules = list(self._model.modules())
        losses = [module for module in modules if isinstance(module, _MULTI_LABEL_LOSSES)]
        if losses and not any(isinstance(module, nn.CrossEntropyLoss) for module in modules):
            raise _build_multi_label_error(f"the model has several outputs and a {type(losses[0]).__name__}")
        hyperparameters = getattr(self._model, "hparams", None)  # pytorch-tabular
        if len(getattr(hyperparameters, "output_cardinality", None) or ()) > 1:
            raise _build_multi_label_error("the model concatenates the logits of several targets")

    def _saturates_all_classes(self, producer: _LayerCall, name: str) -> bool:
        """Return whether the output `name`, or its exponential, is a probability that can be 1 for every class."""
        all_raised = self._run_perturbed(producer, _RAISE_ALL)[name].float()
        odd_raised = self._run_perturbed(producer, _RAISE_ODD)[name].float()
        pairs = (all_raised, odd_raised), (all_raised.exp(), odd_raised.exp())
        return any((high == 1).all() and (mixed < 0.01).any() for high, mixed in pairs)

    def _infer_derived_kind(self, name: str, spec: OutputSpec, producer: _LayerCall | None) -> DerivedKind | None:
        """Return which function of the scores the output `name` is, if any."""
        leaf = self.leaves[name]
        if not is_dense(leaf) or len(leaf) != self._row_count:
            return None
        is_one_per_row = leaf.numel() == self._row_count
        kinds: list[DerivedKind] = ["labels"] if is_one_per_row else []
        if leaf.is_floating_point():
            is_one_per_logit = leaf.ndim < 3 and leaf.numel() == spec.compute_logits(self.leaves).numel()
            if is_one_per_logit or leaf.shape == self.leaves[spec.score_name].shape:
                kinds += typing.get_args(ScoreKind)
            if is_one_per_row:
                kinds += ["positive_probability", "top_probability"]

        def matches_kind(leaves: Leaves, kind: DerivedKind) -> bool:
            expected = spec.compute_leaf(leaves[name], kind, spec.compute_logits(leaves))
            # A saturated probability does not determine its logit, so large values need only agree in sign.
            expected, actual = (values.float().clamp(-8, 8) for values in (expected, leaves[name]))
            return torch.allclose(expected, actual, rtol=0.02, atol=0.02, equal_nan=True)

        for kind in kinds:
            if all(matches_kind(leaves, kind) for leaves in self._collect_outputs(producer)):
                return kind
        return None


def _build_multi_label_error(evidence: str) -> ValueError:
    return ValueError(
        f"{evidence}, as in multi-label classification. Wrap one model for each label, which returns that label's "
        "logit alone, or pass scores='logits' if the classes are mutually exclusive"
    )
