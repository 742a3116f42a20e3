"""Evaluates methods on one task, backbone and seed."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pft3a_fast.datasets import Task
from pft3a_fast.shifts import ORDERED_STREAMS, RARE_POSITIVE_STREAMS, Stream, StreamKind, serve_stream
from pft3a_fast.study import metrics
from pft3a_fast.study.candidates import ORACLE, Candidate, Source
from pft3a_fast.study.config import Settings
from pft3a_fast.study.source_models import Trainer, validate_model
from pft3a_fast.study.streams import TASK_DERIVATIONS, TaskDerivation, build_stream
from pft3a_fast.study.variants import Variant
from pft3a_fast.utils.devices import measure_peak_bytes
from pft3a_fast.wrapper import Adapter

type Record = dict[str, Any]  # one run: a variant on a stream
type AdapterFactory = Callable[[], Any]

_MAX_SOURCE_ROW_COUNT = 8192


class _Scenario(NamedTuple):
    """The study's task or one derived from it, and the model that was trained on it."""

    task: Task
    source: Source


@dataclasses.dataclass
class Evaluator:
    """Owns the source models of one task, backbone and seed. Each is trained or loaded only when a run needs it."""

    task: Task
    backbone: str
    seed: int
    trainer: Trainer
    settings: Settings
    measures_memory: bool  # costs an extra pass
    is_pretrained: bool  # `trainer` ignores its task, so derived tasks are skipped
    _scenarios: dict[TaskDerivation | None, _Scenario | None] = dataclasses.field(default_factory=dict, init=False)

    def evaluate_variant(
        self, candidate: Candidate, variant: Variant, kinds: Sequence[StreamKind]
    ) -> dict[StreamKind, Record | None]:
        """Serve each of the streams `kinds` to a new adapter.

        A record is None if the task has no such stream, or if the variant needs a torch model and this is none.
        """
        records: dict[StreamKind, Record | None] = dict.fromkeys(kinds)
        factories: dict[str, AdapterFactory] = {}  # by the scenario's task name
        for kind in kinds:
            scenario = self._get_scenario(TASK_DERIVATIONS.get(kind))
            if scenario is None or (not scenario.source.is_torch and (candidate.torch_only or variant.option)):
                continue
            stream = build_stream(kind, scenario.task, self.seed, self.settings.shuffle)
            if stream is None:
                continue
            if scenario.task.name not in factories:
                factories[scenario.task.name] = _build_adapter_factory(candidate, variant, scenario.source)
            create_adapter = factories[scenario.task.name]
            records[kind] = self._evaluate_stream(candidate, variant, scenario, kind, stream, create_adapter)
        return records

    def _get_scenario(self, derive_task: TaskDerivation | None) -> _Scenario | None:
        if derive_task and self.is_pretrained:
            return None
        if derive_task not in self._scenarios:
            task = derive_task(self.task) if derive_task else self.task
            self._scenarios[derive_task] = None if task is None else _Scenario(task, self._build_source(task))
        return self._scenarios[derive_task]

    def _build_source(self, task: Task) -> Source:
        device = self.settings.device
        model = validate_model(self.backbone, self.trainer(task, self.seed), task).module
        rows, labels = task.validation.shuffle_rows(self.seed).sample_rows(_MAX_SOURCE_ROW_COUNT)
        prior = task.compute_prior(task.train).tolist()
        return Source(model.to(device), prior, rows.to(device), labels.to(device), self.seed)

    def _evaluate_stream(
        self,
        candidate: Candidate,
        variant: Variant,
        scenario: _Scenario,
        kind: StreamKind,
        stream: Stream,
        create_adapter: AdapterFactory,
    ) -> Record:
        batch_size = self.settings.batch_size
        adapter = create_adapter()
        is_oracle = candidate.name == ORACLE
        rows = (stream.clean_x if is_oracle else stream.x).to(self.settings.device)
        late_labels = stream.y if candidate.late_labels else None
        log_probabilities, ms_per_batch = serve_stream(adapter, rows, batch_size, late_labels)
        expected_shape = [len(rows), scenario.task.n_classes]
        if list(log_probabilities.shape) != expected_shape or log_probabilities.isnan().any():
            raise ValueError(
                f"{variant.name} must return logits {expected_shape} without NaN on the {kind} stream of "
                f"{self.task.name}, got {list(log_probabilities.shape)} with {log_probabilities.isnan().sum()} NaN"
            )
        if is_oracle:
            log_probabilities = self._apply_true_prior(log_probabilities, stream.y, kind, scenario.source)
        scores: Record = metrics.compute_metrics(log_probabilities, stream.y)
        if kind in ORDERED_STREAMS:
            scores["batch_accuracies"] = metrics.compute_batch_accuracies(log_probabilities, stream.y, batch_size)
        if kind in RARE_POSITIVE_STREAMS:
            scorer = create_adapter() if candidate.rescales_scores else scenario.source.model
            threshold = self._choose_threshold(scorer, scenario.source)
            scores |= metrics.compute_threshold_metrics(log_probabilities, stream.y, threshold)
        diagnostics: dict[str, Any] = getattr(adapter, "diagnostics", dict)()
        measures_memory = self.measures_memory and kind is StreamKind.SHIFTED and not variant.option
        return {
            "task": self.task.name,
            "backbone": self.backbone,
            "seed": self.seed,
            "stream": kind.value,
            "variant": variant.name,
            **variant._asdict(),
            "torch": scenario.source.is_torch,
            **scores,
            "ms_per_batch": ms_per_batch,
            "peak_mb": self._measure_peak_mb(create_adapter(), rows) if measures_memory else None,
            "estimated_source_prior": diagnostics.get("source_prior"),
            "estimated_target_prior": diagnostics.get("target_prior"),
            "verdict": diagnostics.get("shift"),
        }

    def _apply_true_prior(self, log_probabilities: Tensor, labels: Tensor, kind: StreamKind, source: Source) -> Tensor:
        """Return the oracle's output. In an ordered stream, it knows the class proportions of each batch."""
        if kind in RARE_POSITIVE_STREAMS:
            return metrics.apply_prior_ratio(log_probabilities, labels, source.prior)
        size = self.settings.batch_size if kind in ORDERED_STREAMS else len(labels)
        return torch.cat(list(map(metrics.match_true_prior, log_probabilities.split(size), labels.split(size))))

    def _choose_threshold(self, scorer: Any, source: Source) -> float:
        log_probabilities = serve_stream(scorer, source.rows, self.settings.batch_size).log_probabilities
        return metrics.choose_threshold(log_probabilities, source.labels.cpu())

    def _measure_peak_mb(self, adapter: Any, rows: Tensor) -> float | None:
        batch_size = self.settings.batch_size
        peak_bytes = measure_peak_bytes(lambda: serve_stream(adapter, rows[: 2 * batch_size], batch_size), rows.device)
        return None if peak_bytes is None else peak_bytes / 1e6


def _build_adapter_factory(candidate: Candidate, variant: Variant, source: Source) -> AdapterFactory:
    def build_adapter() -> Any:  # on a copy, since a custom method may modify the model in place
        return candidate.build(copy.deepcopy(source), **variant.options)

    prototype = build_adapter()
    if isinstance(prototype, Adapter):  # some are much slower to build than to copy
        return functools.partial(copy.deepcopy, prototype)
    return build_adapter
