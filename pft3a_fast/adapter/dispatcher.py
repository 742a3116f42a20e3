"""Chooses each call's path: a step or the row buffer, and a graph or eager execution."""

import contextlib
import os
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pft3a_fast.adapter.adaptation_step import AdaptationStep, Prediction
from pft3a_fast.adapter.adapter_state import SCORED_ROWS
from pft3a_fast.adapter.graph_runner import StepGraphRunner
from pft3a_fast.adapter.replicas import Replicas
from pft3a_fast.correction import MIN_SOURCE_ROWS, STEP_ROWS
from pft3a_fast.graphs import GraphEntry, supports_graphs
from pft3a_fast.online import CallMode
from pft3a_fast.utils.modes import run_single_threaded
from pft3a_fast.wrapper import Batch

_IMPORTING_PROCESS_ID = os.getpid()


class CallDispatcher:
    """Holds nothing that was learned: only what it has found out about the calls, and the graphs."""

    def __init__(self, step: AdaptationStep, replicas: Replicas | None) -> None:
        self._step = step
        self._state = step.state
        self._replicas = replicas
        self._graph_runner: StepGraphRunner | None = None
        self._used_graph = False  # in the last call
        self._signature: Hashable = None  # of the calls that the state is prepared for
        self._input_format = ""  # their `buffer_format`
        self._buffered_call: Batch | None = None  # a call with inputs like the buffered ones
        self._can_join_calls = True
        self._is_advice_due = True
        self._warnings: set[str] = set()

    def dispatch_call(self, batch: Batch, returns_probabilities: bool, is_frozen: bool) -> Any:
        if self._graph_runner is not None:
            self._graph_runner.wait_for_update()
        if not batch.row_count:
            return self._step.runner.predict_empty_batch(batch, returns_probabilities)
        if batch.signature != self._signature:
            self.prepare_call(batch)
        if is_frozen:
            return self._run_batch(batch, CallMode.FROZEN, returns_probabilities)
        run_call = self._run_small_call if batch.row_count < STEP_ROWS else self._run_step
        return self._state.run_transaction(run_call, batch, returns_probabilities)

    def prepare_call(self, batch: Batch) -> None:
        """Prepare the state and the graph runner for calls with the signature of `batch`."""
        self._state.initialize_for_batch(batch)
        self.invalidate_caches()
        device = self._state.device
        if not supports_graphs(device):
            self._graph_runner = None
        elif self._graph_runner is None or self._graph_runner.device != device:
            self._graph_runner = StepGraphRunner(self._step, self._replicas)
        if (reason := batch.spec.non_trainable_reason) and self._step.options.lr > 0:
            self._warn_once(f"PFT3A corrects this model, but keeps its weights fixed because {reason}")
        input_shapes = {name: tuple(tensor.shape[1:]) for name, tensor in batch.tensors.items()}
        self._input_format = repr(input_shapes)
        self._signature = batch.signature

    def wait_for_update(self) -> None:
        if self._graph_runner is not None:
            self._graph_runner.wait_for_update()

    def get_diagnostics(self) -> dict[str, Any]:
        if self._graph_runner is None:
            return {"graph": False, "graphs": 0, "eager_reason": "no call has run on CUDA kernels"}
        executor = self._graph_runner.executor
        return {
            "graph": self._used_graph,
            "graphs": executor.entry_count,
            "eager_reason": executor.eager_reason or None,
        }

    def start_stream(self) -> None:
        """Call after the state was reset or loaded."""
        self._buffered_call = None
        self._can_join_calls = True
        self.invalidate_caches()

    def invalidate_caches(self) -> None:
        """Call after the state's tensors may have been replaced."""
        self._signature = None
        if self._graph_runner is not None:
            self._graph_runner.drop_stale_graphs()

    def warm_up(self, batch: Batch, is_frozen: bool) -> None:
        """Capture graphs, and give advice now, so that no request waits for the device."""
        self.prepare_call(batch)
        if self._graph_runner is not None:
            self._graph_runner.warm_up(batch, is_frozen)
        if self._is_advice_due and batch.row_count >= MIN_SOURCE_ROWS:
            sample = batch.repeat_rows(STEP_ROWS) if batch.is_separable else batch
            online = self._state.online
            with online.run_dry():
                online.update(self._step.predict_batch(sample, CallMode.BUFFERED_STEP).scored)
                self._give_advice()

    def _run_step(self, batch: Batch, returns_probabilities: bool) -> Any:
        self._state.online.begin_step()
        if os.getpid() != _IMPORTING_PROCESS_ID:  # OpenMP can hang in a forked worker
            return run_single_threaded(self._run_batch, batch, CallMode.STEP, returns_probabilities)
        return self._run_batch(batch, CallMode.STEP, returns_probabilities)

    def _run_small_call(self, batch: Batch, returns_probabilities: bool) -> Any:
        """Buffer the model's inputs, from which the weights can learn too, or else the columns and logits."""
        state = self._state
        row_buffer = state.online.row_buffer
        buffer_format = self._input_format if batch.is_separable and self._can_join_calls else SCORED_ROWS
        if not row_buffer.row_count:
            state.replace_buffered_rows(buffer_format, [])
            self._buffered_call = batch
        is_joinable = buffer_format == state.buffer_format and _can_join(batch, self._buffered_call or batch)
        if not is_joinable or buffer_format == SCORED_ROWS:
            return self._run_scored_small_call(batch, returns_probabilities)
        self._buffered_call = batch
        is_filling = row_buffer.row_count + batch.row_count >= STEP_ROWS
        if is_filling and self._graph_runner is None:
            state.include_step_in_transaction()
        output = self._run_batch(batch, CallMode.SMALL, returns_probabilities)
        if is_filling:
            try:
                run_single_threaded(self._run_buffered_step, batch)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # such as from a model that needs its rows sorted; the output is still right
                self._can_join_calls = False
                self._warn_once(f"PFT3A's weights will not learn from small calls, which cannot be joined: {error}")
        return output

    def _run_buffered_step(self, last_call: Batch) -> None:
        """The buffer holds the inputs and then, if every call ran eagerly on the CPU, their logits."""
        tensors = self._state.online.row_buffer.pop_rows()
        input_count = len(last_call.tensors)
        served_logits = tensors[input_count] if len(tensors) > input_count else None
        self._run_batch(last_call.with_tensors(tensors[:input_count]), CallMode.BUFFERED_STEP, False, served_logits)

    def _run_scored_small_call(self, batch: Batch, returns_probabilities: bool) -> Any:
        state = self._state
        state.include_step_in_transaction()
        if state.buffer_format != SCORED_ROWS:
            state.replace_buffered_rows(SCORED_ROWS, self._score_buffered_inputs())
        self._used_graph = False
        prediction = self._step.predict_batch(batch, CallMode.SMALL, returns_probabilities)
        prediction.scored.columns = state.read_columns(batch)
        if scored := run_single_threaded(state.online.buffer_scored_batch, prediction.scored):
            run_single_threaded(self._update_state, Prediction(scored))
        return prediction.output

    def _score_buffered_inputs(self) -> list[Tensor]:
        """Return the columns and logits of the buffered inputs, or [] if the model refuses them together."""
        with contextlib.suppress(Exception):
            if self._buffered_call is not None:
                inputs = self._state.online.row_buffer.get_rows()[: len(self._buffered_call.tensors)]
                batch = self._buffered_call.with_tensors(inputs)
                return [self._state.read_columns(batch), self._step.compute_logits(batch)]
        return []

    def _run_batch(
        self, batch: Batch, mode: CallMode, returns_probabilities: bool, served_logits: Tensor | None = None
    ) -> Any:
        """Return the output, from a graph if such calls can have one."""
        graph_runner = self._graph_runner
        valid_row_count = None
        if graph_runner is not None and graph_runner.is_enabled:
            online = self._state.online
            if mode.is_step and online.is_before_first_step:  # eager, but still without a host synchronization
                valid_row_count = torch.full((), batch.row_count, dtype=torch.int32, device=self._state.device)
            elif graph := graph_runner.get_graph(batch, mode, returns_probabilities):
                self._used_graph = True
                return self._replay_graph(graph_runner, graph, batch, mode)
        self._used_graph = False
        if mode.is_step:
            self._state.include_step_in_transaction()
        prediction = self._step.predict_batch(batch, mode, returns_probabilities, valid_row_count, served_logits)
        if mode.is_step:
            self._update_state(prediction)
        elif mode is CallMode.SMALL:
            logits = [prediction.scored.logits] if graph_runner is None else []
            self._state.online.row_buffer.append_rows([*batch.tensors.values(), *logits])
        return prediction.output

    def _replay_graph(self, graph_runner: StepGraphRunner, graph: GraphEntry, batch: Batch, mode: CallMode) -> Any:
        online = self._state.online
        if mode.is_step:
            online.log_verdict()  # of the last step, since this one's is computed behind the output
        output = graph_runner.replay_graph(graph, batch)
        if mode is CallMode.SMALL:
            online.row_buffer.append_rows(list(batch.tensors.values()))
        return output

    def _update_state(self, prediction: Prediction) -> None:
        payload = self._step.update_state(prediction)
        if self._replicas is not None and payload is not None:
            self._replicas.share_payload(payload)
        self._state.online.log_verdict()
        if self._is_advice_due and not self._state.online.is_before_first_step:
            self._give_advice()

    def _give_advice(self) -> None:
        self._is_advice_due = False
        self._warn_once(self._state.online.get_advice(), UserWarning)

    def _warn_once(self, message: str | None, category: type[Warning] = RuntimeWarning) -> None:
        if message and message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, category, stacklevel=2)


def _can_join(batch: Batch, other: Batch) -> bool:
    """Return whether two calls with inputs of the same shapes may run as one. Their precision may differ."""
    if batch.signature is other.signature:
        return True
    is_floating = [{name: x.is_floating_point() for name, x in call.tensors.items()} for call in (batch, other)]
    return batch.treespec == other.treespec and is_floating[0] == is_floating[1]
