"""One batch: `predict_batch` repairs, scores and corrects it, and `update_state` can run behind that."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor

from pft3a_fast.adapter.adapter_state import AdapterState
from pft3a_fast.adapter.options import Options
from pft3a_fast.adapter.replicas import ReplicaPayload
from pft3a_fast.online import CallMode, ScoredBatch
from pft3a_fast.ops import stages
from pft3a_fast.utils.torch_private import compute_gradients
from pft3a_fast.wrapper import Batch, ForwardResult, ModelRunner, get_autocast_device_type


@dataclasses.dataclass(slots=True)
class Prediction:
    """What `predict_batch` hands to `update_state`."""

    scored: ScoredBatch
    trainable_batch: Batch | None = None  # as the model saw it, if the weights may learn from it
    recorded: ForwardResult | None = None  # if the forward pass recorded features and an autograd graph
    output: Any = None  # for the caller


@dataclasses.dataclass(frozen=True, slots=True)
class AdaptationStep:
    runner: ModelRunner
    state: AdapterState
    options: Options
    is_replicated: bool

    def predict_batch(
        self,
        batch: Batch,
        mode: CallMode,
        returns_probabilities: bool = False,
        valid_row_count: Tensor | None = None,
        served_logits: Tensor | None = None,
    ) -> Prediction:
        """Repair the inputs, run the model and add the correction.

        A buffered step at rest takes the `served_logits` of its small calls in place of a second forward pass.
        """
        state = self.state
        online = state.online
        columns = repaired = None
        if online.needs_columns(mode):
            columns = state.read_columns(batch)
            repaired = online.repair_columns(columns, mode, valid_row_count)
            if repaired is not columns:
                batch = state.layout.write_columns(batch, repaired)

        trainable_batch = batch if mode.is_step and self.can_train(batch) else None
        # Reading the weight gate synchronizes the device, which a graph capture forbids.
        needs_gradients = trainable_batch is not None and (valid_row_count is not None or online.may_update_weights())
        if served_logits is not None and repaired is columns and not needs_gradients:
            return Prediction(ScoredBatch(columns, repaired, served_logits), trainable_batch)
        result = self.runner.run_model(batch, state.weights.values if needs_gradients else None)
        logits = result.logits.detach() if needs_gradients else result.logits
        has_kernels = logits.is_cpu if state.is_on_cpu else logits.device == state.device
        scored = ScoredBatch(columns, repaired, logits if has_kernels else logits.to(state.device), valid_row_count)
        prediction = Prediction(scored, trainable_batch)
        if needs_gradients:
            prediction.recorded = result
            scored.split_inputs = logits, result.features.detach()
        if mode is not CallMode.BUFFERED_STEP:
            corrected = online.correct_logits(scored, mode)
            corrected = corrected if has_kernels else corrected.to(logits.device)
            prediction.output = result.build_output(corrected, returns_probabilities)
        return prediction

    def can_train(self, batch: Batch) -> bool:
        return bool(self.state.weights.values) and not batch.spec.non_trainable_reason

    def update_state(self, prediction: Prediction) -> ReplicaPayload | None:
        """Update the correction and then, if that opens the gate, the weights. A replica only returns its payload."""
        scored = prediction.scored
        statistics = self.state.online.update(scored)
        if self.is_replicated:
            gradients, loss_terms = self._compute_gradients(prediction) if prediction.recorded else ([], None)
            weights = self.state.weights.values
            return ReplicaPayload.pack(
                statistics, gradients, weights, scored.logits, scored.valid_row_count, loss_terms
            )
        allows_host_sync = scored.valid_row_count is None
        if prediction.trainable_batch and (not allows_host_sync or self.state.online.weight_gate.item() > 0):
            self.update_weights(prediction)
        return None

    def update_weights(self, prediction: Prediction) -> None:
        """The kernel reads the weight gate on the device, and changes nothing while it is closed."""
        self.state.update_weights(*self._compute_gradients(prediction), self.state.online.weight_gate)

    def update_from_replicas(self, payload: ReplicaPayload) -> None:
        online = self.state.online
        statistics, gradients, gradient_count = payload.unpack(self.state.weights.values)
        online.update_from_statistics(statistics, payload.logits, payload.valid_row_count)
        if gradients:
            self.state.update_weights(gradients, payload.loss_terms, online.weight_gate * gradient_count)

    def _compute_gradients(self, prediction: Prediction) -> tuple[list[Tensor], Tensor]:
        """Return the weights' gradients and the terms of the loss, which aligns uncertain rows with confident ones."""
        options = self.options
        weights = self.state.weights.values
        assert prediction.trainable_batch is not None
        # A batch that is the first to open the gate was predicted without an autograd graph.
        result = prediction.recorded or self.runner.run_model(prediction.trainable_batch, weights)
        with _disable_autocast(result.logits.device):  # the backward pass must keep the dtypes of the forward pass
            loss_terms, logit_gradients, feature_gradients = stages.objective_gradients(
                result.logits.detach(),
                result.features.detach(),
                prediction.scored.split or options.zeta,
                options.subspace_dim,
                options.kl_weight,
                options.entropy_weight,
                prediction.scored.valid_row_count,
            )
            # The features require no gradient if only the head adapts.
            pairs = [(result.logits, logit_gradients), (result.features, feature_gradients)]
            outputs, output_gradients = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            gradients = compute_gradients(outputs, output_gradients, inputs=tuple(weights))
        dense_gradients = [
            torch.zeros_like(weight) if gradient is None else gradient.to_dense().contiguous()
            for weight, gradient in zip(weights, gradients, strict=True)
        ]
        return dense_gradients, loss_terms

    def add_feedback(self, batch: Batch, labels: Any) -> None:
        state = self.state
        with state.weights.use_source_values():
            unadapted_logits = self.compute_logits(batch)

        def compute_adapted_logits(columns: Tensor) -> Tensor:
            return self.compute_logits(state.layout.write_columns(batch, columns))

        state.online.add_feedback(state.read_columns(batch), labels, compute_adapted_logits, unadapted_logits)
        state.mark_changed()

    def compute_logits(self, batch: Batch) -> Tensor:
        """Return the model's logits, with no repair and no correction."""
        return self.runner.run_model(batch).logits.to(self.state.device)


def _disable_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    device_type = get_autocast_device_type(device)
    if torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()
