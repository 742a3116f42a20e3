"""Delayed labels: they score the adapter, and refine its correction if they are a fair sample of the traffic."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pft3a_fast.backend import native
from pft3a_fast.correction.feedback_scores import (
    compute_log_losses,
    count_outcomes,
    score_rows,
    sum_scores,
    summarize_scores,
)
from pft3a_fast.correction.fields import PackedTensorViews, constants
from pft3a_fast.correction.logits import find_finite_rows

_MAX_ROWS = 4096  # kept at a time; the oldest go first
_MAX_LOGITS = 1 << 20
_MIN_ROWS = 16  # fewer cannot show whether they are a fair sample
_OFFSET_PRIOR_STD = 0.7  # how wrong, in logits, labels may show the correction to be
_MAX_NEWTON_STEPS = 12
_FAR_CELL = 10.0  # in source standard deviations


class DelayedLabelBuffer:
    """The most recent labelled rows' logits, and scores over all. Every tensor, `state` included, is on the CPU.

    `add_rows` judges each call's rows. The kernels judge the whole buffer at every step, as the traffic changes.
    """

    def __init__(self, source: PackedTensorViews) -> None:
        class_count = source.sizes.class_count
        self._source = source
        self._capacity = min(_MAX_ROWS, _MAX_LOGITS // class_count)
        self._rows = {
            "label_logits": source.flat.new_zeros(0, class_count, dtype=torch.float32),
            "label_classes": source.flat.new_zeros(0, dtype=torch.int64),
            "label_clocks": source.flat.new_zeros(0),
            "label_scores": source.flat.new_zeros(0, 2, 2),  # of `score_rows`
            "label_predictions": source.flat.new_zeros(0, 2, dtype=torch.int64),
        }
        self._totals = {
            "label_totals": source.flat.new_zeros(7),  # of `sum_scores`
            "label_outcomes": source.flat.new_zeros(2, 3, class_count, dtype=torch.int64),  # of `count_outcomes`
            "label_unfair": source.flat.new_zeros((), dtype=torch.bool),  # the last call's rows
        }

    def add_rows(
        self, state: PackedTensorViews, columns: Tensor, logits: Tensor, labels: Tensor, outputs: Tensor
    ) -> None:
        """Score the adapted and unadapted `outputs` [n, 2, K]. Keep the rows, to learn from, unless they are unfair."""
        is_finite = find_finite_rows(outputs).all(1)
        if not is_finite.any():
            return
        is_stale = self._find_stale_rows(columns[is_finite])
        outputs = outputs[is_finite]
        labels = labels[is_finite]
        rows = {
            "label_logits": logits[is_finite].float(),
            "label_classes": labels,
            "label_clocks": state.clock - constants.LABEL_HORIZON * is_stale.double(),
            "label_scores": score_rows(outputs, labels),
            "label_predictions": outputs.argmax(2),
        }
        outcomes = count_outcomes(rows["label_predictions"], labels, logits.shape[1])
        totals = {
            "label_totals": self._totals["label_totals"] + sum_scores(rows["label_scores"]),
            "label_outcomes": self._totals["label_outcomes"] + outcomes,
        }
        if len(labels) > self._capacity:  # a random sample, since a file may be sorted by anything
            generator = torch.Generator().manual_seed(int(totals["label_totals"][0]))
            indices = torch.randperm(len(labels), generator=generator, device="cpu")[: self._capacity]
            rows = {name: values[indices] for name, values in rows.items()}
        totals["label_unfair"] = self._detect_unfair_rows(state, rows)
        if totals["label_unfair"]:
            rows["label_clocks"] = rows["label_clocks"] - constants.LABEL_HORIZON
        self._rows = {name: torch.cat([self._rows[name], rows[name]])[-self._capacity :] for name in rows}
        self._totals = totals

    def fit_labels(self, state: PackedTensorViews) -> None:
        """Set the `label_` fields of `state`, from which the kernels take the labels' part of the correction."""
        state.set_fields(self._summarize_rows(state, self._rows))
        if not state.label_noise:
            return
        # The unsupervised correction is on the output's scale, and the fit on the calibrated logits'.
        scale = self._source.calibration_scale.clamp_min(constants.MIN_CALIBRATION_SCALE)
        base = state.unsupervised_correction * (1 if self._source.has_calibrated_output else scale)
        logits = self._calibrate_logits(self._rows) + base
        weights = _compute_weights(state, self._rows)
        offset, probability, weight = _fit_offset(logits, self._rows["label_classes"], weights)
        target = base + offset / weight.clamp_min(1e-3)  # the kernels shrink it again, more as the labels age
        state.set_fields({"label_target": target, "label_weight": weight, "label_probability": probability})

    def get_scores(self, state: PackedTensorViews) -> dict[str, Any] | None:
        """Return the scores over all labelled rows, and under "recent" over those that still have weight."""
        summary = summarize_scores(self._totals["label_totals"], self._totals["label_outcomes"])
        if summary is None:
            return None
        has_weight = _compute_weights(state, self._rows) > 0
        rows = {name: values[has_weight] for name, values in self._rows.items()}
        outcomes = count_outcomes(rows["label_predictions"], rows["label_classes"], state.sizes.class_count)
        summary["recent"] = summarize_scores(sum_scores(rows["label_scores"]), outcomes)
        summary["fair_sample"] = not (self._totals["label_unfair"] or state.is_label_sample_unfair)
        return summary

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in (self._rows | self._totals).items()}

    def get_state_shapes(self, state: Mapping[str, Tensor]) -> dict[str, Sequence[int]]:
        """Return the shapes that the entries must have, for as many rows as `state` has labels."""
        row_count = state["label_classes"].shape[:1] if "label_classes" in state else (0,)
        shapes: dict[str, Sequence[int]] = {name: (*row_count, *rows.shape[1:]) for name, rows in self._rows.items()}
        return shapes | {name: total.shape for name, total in self._totals.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._rows = {name: state[name].to(rows, copy=True) for name, rows in self._rows.items()}
        self._totals = {name: state[name].to(total, copy=True) for name, total in self._totals.items()}

    def _find_stale_rows(self, columns: Tensor) -> Tensor:
        """Return a mask of the rows from a fault: those that are far off in a column in which most of the rows are."""
        source = self._source
        if source.assumes_standardized:
            return columns.new_zeros(len(columns), dtype=torch.bool)
        is_far = ((columns - source.center).abs() > _FAR_CELL * source.scale) & (source.is_numeric > 0)
        return (is_far & (is_far.sum(0) > len(columns) / 2)).any(1)

    def _calibrate_logits(self, rows: Mapping[str, Tensor]) -> Tensor:
        return self._source.calibration_scale * rows["label_logits"].double() + self._source.calibration_bias

    def _summarize_rows(self, state: PackedTensorViews, rows: Mapping[str, Tensor]) -> dict[str, Tensor | float]:
        """Return the state's fields that the fairness tests read."""
        weights = _compute_weights(state, rows)
        if weights.count_nonzero() < _MIN_ROWS:
            return {"label_noise": 0}
        weights = weights / weights.sum()
        probabilities = self._calibrate_logits(rows).softmax(1)
        return {
            "label_clock": state.clock,
            "label_noise": weights @ weights,
            "label_shares": rows["label_classes"].bincount(weights, state.sizes.class_count),
            "label_mean": weights @ probabilities,
            "label_mean_square": weights @ probabilities**2,
        }

    def _detect_unfair_rows(self, state: PackedTensorViews, rows: Mapping[str, Tensor]) -> Tensor:
        trial = state.copy_to("cpu")
        trial.set_fields(self._summarize_rows(state, rows))
        arrays = (self._source.flat, trial.flat)
        native.update_correction(state.sizes, *arrays, None, None, None, 0, constants.CHOOSE_CORRECTION)
        return trial.is_label_sample_unfair > 0


def _compute_weights(state: PackedTensorViews, rows: Mapping[str, Tensor]) -> Tensor:
    return (1 - (state.clock - rows["label_clocks"]) / constants.LABEL_HORIZON).clamp_min(0) ** 2


def _fit_offset(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the MAP offset [K] of `logits`, the posterior probability that one is needed, and the labels' weight.

    That weight is their part of the offset's posterior precision. The probability uses Laplace's approximation.
    """
    class_count = logits.shape[1]
    label_counts = weights @ nn.functional.one_hot(labels, class_count).double()
    prior_precision = _OFFSET_PRIOR_STD**-2
    offset = torch.zeros_like(label_counts)
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = (logits + offset).softmax(1)
        expected_counts = weights @ probabilities
        curvature = expected_counts.diag() - probabilities.T @ (probabilities * weights[:, None])
        factor = torch.linalg.cholesky(curvature + torch.full_like(offset, prior_precision).diag())
        gradient = label_counts - expected_counts - prior_precision * offset
        step = torch.cholesky_solve(gradient[:, None], factor)[:, 0]
        offset += step / step.abs().max().clamp_min(1)
        if step.abs().max() < 1e-3:
            break
    loss_before, loss_after = weights @ compute_log_losses(torch.stack([logits, logits + offset], 1), labels)
    complexity = prior_precision * offset @ offset / 2 + (factor.diagonal() * _OFFSET_PRIOR_STD).log().sum()
    label_precision = curvature.trace() / (class_count - 1)
    return (
        offset,
        (loss_before - loss_after - complexity).sigmoid(),
        label_precision / (label_precision + prior_precision),
    )
