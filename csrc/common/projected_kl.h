// KL(source || target) between Gaussians fitted to the two sets along one direction, and its derivatives.
#pragma once
#include <cmath>

#include "common/operators.h"

namespace pft3a {

constexpr double kRelativeVarianceFloor = 1e-3;  // of the largest eigenvalue
constexpr double kAbsoluteVarianceFloor = 1e-12;

// The objective adds this to every variance.
PFT3A_HOST_DEVICE double compute_variance_floor(double top_eigenvalue) {
  return kRelativeVarianceFloor * top_eigenvalue + kAbsoluteVarianceFloor;
}

struct Gaussian {
  double count, mean, variance;  // the variance is biased, and excludes the floor

  // From the sums of (u - pivot) and its square. A pivot near the mean keeps the variance accurate.
  static PFT3A_HOST_DEVICE Gaussian from_sums(double count, double sum, double sum_of_squares, double pivot = 0) {
    if (count == 0) return {0, 0, 0};
    const double mean = sum / count;
    const double variance = sum_of_squares / count - mean * mean;
    return {count, pivot + mean, variance < 0 ? 0 : variance};
  }
};

// dKL/du for a row of one set: an entry of the `slopes` arrays.
template <class Real> struct Slope {
  Real constant, gain, center;
  PFT3A_HOST_DEVICE Real evaluate(Real u) const { return constant + gain * (u - center); }

  // From the gradients of the set's mean and variance. `constant` compensates for the rounding of a large `center`.
  static PFT3A_HOST_DEVICE Slope from_gradients(const Gaussian& set, double grad_mean, double grad_variance) {
    const double weight = 1 / set.count;
    const double gain = 2 * grad_variance * weight;
    const Real center = Real(set.mean);
    return {Real(grad_mean * weight + gain * (center - set.mean)), Real(gain), center};
  }
};

// One direction's term of the mean over all directions.
template <class Real> struct KlTerm {
  double kl, grad_floor;
  Slope<Real> slopes[2];  // by Group
};

// All zero when a set has fewer than two rows. `target.mean` is relative to `target_origin`.
template <class Real> PFT3A_HOST_DEVICE KlTerm<Real> compute_kl_term(const Gaussian& source, const Gaussian& target,
                                                                     double floor, int direction_count,
                                                                     double target_origin = 0) {
  KlTerm<Real> term{};
  if (source.count < 2 || target.count < 2) return term;
  const double weight = 1.0 / direction_count;
  const double mean_difference = source.mean - target.mean - target_origin;
  const double source_precision = 1 / (source.variance + floor);
  const double target_precision = 1 / (target.variance + floor);
  const double variance_difference = source.variance - target.variance;
  const double excess = (mean_difference * mean_difference + variance_difference) * target_precision;
  const double grad_mean = weight * mean_difference * target_precision;
  const double grad_source_variance = weight * 0.5 * variance_difference * source_precision * target_precision;
  const double grad_target_variance = weight * -0.5 * excess * target_precision;
  term.kl = weight * 0.5 * (excess - std::log((source.variance + floor) * target_precision));
  term.grad_floor = grad_source_variance + grad_target_variance;
  term.slopes[kSource] = Slope<Real>::from_gradients(source, grad_mean, grad_source_variance);
  term.slopes[kTarget] = Slope<Real>::from_gradients(target, -grad_mean, grad_target_variance);
  return term;
}

}  // namespace pft3a
