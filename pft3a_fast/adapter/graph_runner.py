"""Captures the adaptation step as CUDA graphs, and replays them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from pft3a_fast.adapter.adaptation_step import AdaptationStep, Prediction
from pft3a_fast.adapter.replicas import ReplicaPayload, Replicas
from pft3a_fast.correction import STEP_ROWS
from pft3a_fast.graphs import CaptureSpec, GraphEntry, GraphExecutor, list_warmup_sizes
from pft3a_fast.online import CallMode, select_call_mode
from pft3a_fast.wrapper import Batch, Output


class GraphKey(NamedTuple):
    signature: Hashable
    mode: CallMode
    returns_probabilities: bool


class StepGraphRunner:
    def __init__(self, step: AdaptationStep, replicas: Replicas | None) -> None:
        self._step = step
        self._replicas = replicas
        self._storage_version = step.state.storage_version
        self.device = step.state.device
        self.executor = GraphExecutor(self.device, self._explain_eager_options())

    def _explain_eager_options(self) -> str:
        if not self._step.options.cuda_graphs:
            return "cuda_graphs=False"
        return "a torch optimizer steps on the host" if self._step.state.weights.optimizer else ""

    @property
    def is_enabled(self) -> bool:
        return not self.executor.disabled_reason

    def wait_for_update(self) -> None:
        self.executor.streams.wait_for_update()

    def drop_stale_graphs(self) -> None:
        if self._storage_version != self._step.state.storage_version:
            self.executor.clear()
            self._storage_version = self._step.state.storage_version

    def warm_up(self, batch: Batch, is_frozen: bool) -> None:
        """Capture every graph that calls like `batch`, of up to its size, will need."""
        for row_count in list_warmup_sizes(batch.row_count, STEP_ROWS) if batch.is_separable else ():
            sample = batch.repeat_rows(row_count)
            for returns_probabilities in (False, True):
                self.get_graph(sample, select_call_mode(row_count, is_frozen), returns_probabilities)
        if not is_frozen:
            self.get_graph(batch.repeat_rows(STEP_ROWS) if batch.is_separable else batch, CallMode.BUFFERED_STEP, False)

    def get_graph(self, batch: Batch, mode: CallMode, returns_probabilities: bool) -> GraphEntry | None:
        """Return the graphs of such calls, which the first one captures, or None if they must run eagerly."""
        if not batch.is_separable:
            self.executor.report_eager_call("the rows of its calls cannot be padded")
            return None
        key = GraphKey(batch.signature, mode, returns_probabilities)
        if entry := self.executor.find_entry(key, batch.row_count):
            return entry
        spec = self._build_capture_spec(batch, key)
        with self._step.state.online.assume_later_step():
            return self.executor.capture_entry(key, list(batch.tensors.values()), spec)

    def replay_graph(self, entry: GraphEntry, batch: Batch) -> Any:
        return self.executor.replay_entry(entry, batch.tensors.values(), batch.row_count)

    def _build_capture_spec(self, batch: Batch, key: GraphKey) -> CaptureSpec:
        step = self._step
        predictions: list[Prediction] = []  # carries the last prediction from `predict` to `update`

        def predict(inputs: list[Tensor], valid_row_count: Tensor) -> Output:
            padded_batch = batch.with_tensors(inputs)
            predictions[:] = [step.predict_batch(padded_batch, key.mode, key.returns_probabilities, valid_row_count)]
            return Output.from_value(predictions[0].output)

        def update(inputs: list[Tensor], valid_row_count: Tensor) -> ReplicaPayload | None:
            if key.mode is CallMode.BUFFERED_STEP:
                predict(inputs, valid_row_count)
            return step.update_state(predictions.pop())

        # The paper's rule updates its correction before the output, so only weights or replicas leave work behind it.
        has_deferred_update = step.is_replicated or step.options.shift_test or step.can_train(batch)
        has_update = key.mode is CallMode.BUFFERED_STEP or (key.mode is CallMode.STEP and has_deferred_update)
        return CaptureSpec(
            predict=None if key.mode is CallMode.BUFFERED_STEP else predict,
            update=update if has_update else None,
            constant_tensors=[*step.runner.parameters(), *step.runner.buffers(), *step.state.weights.source_values],
            mutable_tensors=step.state.get_mutable_tensors(),
            after_update=self._replicas.share_payload if self._replicas else None,
        )
