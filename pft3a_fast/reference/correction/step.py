"""A step's arguments, and the quantities that several stages derive from them."""

import dataclasses

import torch
from torch import Tensor

from pft3a_fast.correction.fields import PackedTensorViews, Sizes, constants
from pft3a_fast.correction.logits import expand_logits, find_finite_rows

TINY = constants.TINY


def ramp(x: Tensor, zero: Tensor | float, one: Tensor | float) -> Tensor:
    """0 at `zero`, 1 at `one`, linear in between and constant outside."""
    return ((x - zero) / (one - zero)).clamp(0, 1)


def gate_significance(ratio: Tensor) -> Tensor:
    return ramp(ratio, 1, 1 - constants.SIGNIFICANCE_GATE_WIDTH)


def gate_softly(ratio: Tensor) -> Tensor:
    return ramp(ratio, 1, 1 - constants.SOFT_GATE_WIDTH)


def find_max(values: Tensor) -> Tensor:
    """Return 0 if no value is positive."""
    return torch.nn.functional.pad(values.double().flatten(), (0, 1)).max()


def compute_variance(mean: Tensor, mean_square: Tensor) -> Tensor:
    return (mean_square - mean**2).maximum(constants.VARIANCE_RESOLUTION * mean_square) + TINY


def square_excess(change: Tensor, tolerance: Tensor) -> Tensor:
    return (change.abs() - tolerance).clamp_min(0) ** 2


@dataclasses.dataclass
class Step:
    source: PackedTensorViews
    state: PackedTensorViews
    statistics: PackedTensorViews
    logits: Tensor  # without padding
    max_cost: float

    @property
    def sizes(self) -> Sizes:
        return self.state.sizes

    def select_columns(self, moments: Tensor) -> Tensor:
        """Return the columns' part of `moments`, as [3, c]: u, u^2 and the missing indicator."""
        return moments[: 3 * self.sizes.column_count].view(3, self.sizes.column_count)

    def select_classes(self, moments: Tensor) -> Tensor:
        return moments[3 * self.sizes.column_count :]

    @property
    def variance(self) -> Tensor:
        return compute_variance(self.state.mean, self.state.mean_square)

    @property
    def drift(self) -> Tensor:
        return self.state.mean - self.source.mean

    @property
    def mean_probabilities(self) -> Tensor:
        return self.select_classes(self.state.mean)

    @property
    def explained_variance(self) -> Tensor:
        mean = self.mean_probabilities
        return self.select_classes(self.variance).sum() / (mean @ (1 - mean) + TINY)

    @property
    def window_noise(self) -> Tensor:
        return self.state.sampling_noise + self.state.repeat_noise

    @property
    def drift_noise(self) -> Tensor:
        return self.window_noise + 1 / self.source.row_count

    @property
    def critical_value(self) -> float:
        return ((self.sizes.class_count - 1) ** 0.5 + constants.CRITICAL_OFFSET) ** 2

    @property
    def is_window_large(self) -> bool:
        return bool(self.state.window_rows >= constants.MIN_WINDOW_ROWS)

    @property
    def is_window_predictive(self) -> bool:
        return self.is_window_large and not self.state.is_unpredictable

    @property
    def sampled_row_count(self) -> int:
        return min(len(self.logits), constants.MAX_SAMPLED_ROWS, constants.MAX_SAMPLED_LOGITS // self.sizes.class_count)

    def get_tolerance(self, noise: Tensor) -> Tensor:
        weight = ramp(noise.sqrt(), self.source.long_batch_noise.sqrt(), constants.SHORT_BATCH_ROWS**-0.5)
        return self.source.long_tolerance.lerp(self.source.short_tolerance, weight)

    def square_excess_drift(self, tolerance_fraction: float = 1) -> Tensor:
        return square_excess(self.drift, tolerance_fraction * self.get_tolerance(self.state.sampling_noise))

    def sample_logits(self) -> Tensor:
        """Return the finite ones among evenly spaced rows."""
        indices = torch.arange(self.sampled_row_count) * len(self.logits) // self.sampled_row_count
        logits = expand_logits(self.logits.float())[indices]
        return logits[find_finite_rows(logits)]

    def calibrate_logits(self, logits: Tensor) -> Tensor:
        return self.source.calibration_scale * logits + self.source.calibration_bias

    def set_confidence(
        self, significance: Tensor, sufficiency: Tensor, misfit: Tensor, reliability: Tensor, relative_variance: Tensor
    ) -> None:
        sufficiency_gate = ramp(sufficiency, 1, 1 - constants.SUFFICIENCY_GATE_WIDTH)
        gate = gate_significance(significance).minimum(sufficiency_gate).minimum(gate_softly(misfit))
        confidence = self.is_window_predictive * reliability * gate
        self.state.set_fields({"significance_ratio": significance, "sufficiency_ratio": sufficiency})
        self.state.set_fields({"misfit_ratio": misfit, "confidence": confidence})
        self.state.strength.copy_(confidence / (1 + relative_variance))
