"""Calibrates the model on the source rows: calibrated logits are `scale * logits + bias`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pft3a_fast.correction.fields import constants
from pft3a_fast.utils.priors import compute_prior_offset

_SCALE_PRIOR_STD = 0.5  # the priors are Gaussian, and centered on the identity
_BIAS_PRIOR_STD = 2.0
_MIN_SCALE = 0.01  # a positive scale keeps the order of the rows' scores
_OUTLIER_FACTOR = 5  # times the 90% quantile of the logits' range; one such row would force the scale to 0
_MAX_NEWTON_STEPS = 50
_STEP_TOLERANCE = 1e-5
_EM_STEPS = 100


class Calibration(NamedTuple):
    scale: Tensor
    bias: Tensor  # [K]
    class_weight_bias: Tensor  # [K], would undo the class weights that the model has, or may have

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return (self.scale * logits + self.bias).softmax(1)


def fit_calibration(logits: Tensor, labels: Tensor | None, prior: Sequence[float] | None) -> Calibration:
    """Fit a scale and a bias to `labels`, or a bias to `prior`. With neither, the model counts as calibrated."""
    scale = logits.new_ones(())
    if labels is not None:
        scale, bias = _fit_scale_and_bias(logits, labels)
    elif prior is not None:
        bias = compute_prior_offset(logits, logits.new_tensor(prior))
    else:
        return Calibration(scale, torch.zeros_like(logits[0]), _estimate_class_weight_bias(logits))
    return Calibration(scale, bias - bias.mean(), bias - bias.mean())


def _fit_scale_and_bias(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the MAP estimate of bias-corrected temperature scaling, by Newton's method with backtracking."""
    is_masked = logits.isinf()
    logits = (logits - logits.amax(1, keepdim=True)).masked_fill(is_masked, 0)
    ranges = -logits.amin(1)
    is_used = (ranges <= _OUTLIER_FACTOR * ranges.quantile(0.9)) & ~is_masked.gather(1, labels[:, None])[:, 0]
    mask = torch.zeros_like(logits).masked_fill(is_masked, -torch.inf)[is_used]
    logits = logits[is_used]
    labels = labels[is_used]
    class_count = logits.shape[1]
    prior_mean = logits.new_tensor([1.0] + [0.0] * class_count)
    prior_precision = logits.new_tensor([_SCALE_PRIOR_STD] + [_BIAS_PRIOR_STD] * class_count) ** -2

    def calibrate_logits(parameters: Tensor) -> Tensor:
        return parameters[0] * logits + parameters[1:] + mask

    def compute_loss(parameters: Tensor) -> Tensor:
        log_loss = nn.functional.cross_entropy(calibrate_logits(parameters), labels, reduction="sum")
        return log_loss + prior_precision @ (parameters - prior_mean) ** 2 / 2

    parameters = torch.zeros_like(prior_mean)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = _differentiate_log_loss(logits, calibrate_logits(parameters).softmax(1), labels)
        gradient += prior_precision * (parameters - prior_mean)
        step = torch.linalg.solve(hessian + prior_precision.diag(), gradient)
        loss = compute_loss(parameters)
        while step.abs().max() > _STEP_TOLERANCE and compute_loss(parameters - step) > loss:
            step = step / 2
        parameters = parameters - step
        if step.abs().max() <= _STEP_TOLERANCE:
            break
    if parameters[0] >= _MIN_SCALE:
        return parameters[0].clone(), parameters[1:]
    shares = labels.bincount(minlength=class_count) / len(labels)
    return logits.new_tensor(_MIN_SCALE), compute_prior_offset(_MIN_SCALE * logits + mask, shares)


def _differentiate_log_loss(logits: Tensor, probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient and the Hessian of the summed log loss in (scale, bias)."""
    errors = probabilities - nn.functional.one_hot(labels, logits.shape[1])
    deviations = logits - (probabilities * logits).sum(1, keepdim=True)
    gradient = torch.cat([(errors * logits).sum()[None], errors.sum(0)])
    hessian = gradient.new_empty(len(gradient), len(gradient))
    hessian[0, 0] = (probabilities * deviations**2).sum()
    hessian[0, 1:] = hessian[1:, 0] = (probabilities * deviations).sum(0)
    hessian[1:, 1:] = probabilities.sum(0).diag() - probabilities.T @ probabilities
    return gradient, hessian


def _estimate_class_weight_bias(logits: Tensor) -> Tensor:
    """Return the offset that would undo balanced class weights, or zeros if the logits rule such weights out.

    EM from a uniform training prior finds the source shares of a class-weighted model. For an unweighted model of
    imbalanced classes, it drives a share towards 0.
    """
    probabilities = logits.softmax(1)
    shares = probabilities.mean(0).clamp_min(1e-6)
    for _ in range(_EM_STEPS):
        shares = (shares * ((1 / (probabilities @ shares)) @ probabilities) / len(logits)).clamp_min(1e-6)
    return shares.log() if shares.min() > constants.MIN_WEIGHTED_SHARE / len(shares) else torch.zeros_like(shares)
