// The weight update: its arguments, and its elementwise arithmetic.
#pragma once
#include <cmath>
#include <vector>

#include "common/entropy.h"
#include "common/half.h"

// clang-format off
#define PFT3A_UPDATE_COUNTERS(X)                                                      \
  X(updates) X(non_finite_updates)                                                    \
  X(kl) X(entropy) /* the terms of the last update */                                 \
  X(squared_norm)  /* of the last gradient, even if the gate is closed; not saved */
// clang-format on

namespace pft3a {

struct Weight {
  View value, gradient, source;  // float, all of one size and type
};

// Clips the gradient to norm 1, takes an SGD step, and decays the weights towards the source weights by `pull`. The
// weights are unchanged if the gate is closed or the gradient is not finite.
struct UpdateRule {
#define PFT3A_FIELD(name) name,
  enum Counter { PFT3A_UPDATE_COUNTERS(PFT3A_FIELD) kCounters };
#undef PFT3A_FIELD

  View gate;      // float64 [1]: open if positive
  View terms;     // optional real [3], as in Objective
  View counters;  // float64 [kCounters], updated in place
  double lr, pull;

  PFT3A_HOST_DEVICE bool is_gate_open() const { return *gate.as<double>() > 0; }
  PFT3A_HOST_DEVICE bool should_update(double gradient_norm_squared) const {
    return is_gate_open() && is_finite(gradient_norm_squared);
  }

  // Returns `lr` times the clipping factor, with torch.nn.utils.clip_grad_norm_'s epsilon of 1e-6.
  PFT3A_HOST_DEVICE double compute_clipped_rate(double gradient_norm_squared) const {
    return lr * std::fmin(1.0, 1 / (std::sqrt(gradient_norm_squared) + 1e-6));
  }

  PFT3A_HOST_DEVICE void update_counters(double gradient_norm_squared) const {
    double* counts = counters.as<double>();
    counts[squared_norm] = gradient_norm_squared;
    if (!is_gate_open()) return;
    counts[is_finite(gradient_norm_squared) ? updates : non_finite_updates] += 1;
    if (!terms.present) return;
    const bool is_float64 = terms.dtype == DType::kFloat64;
    counts[kl] = is_float64 ? terms.as<double>()[1] : terms.as<float>()[1];
    counts[entropy] = is_float64 ? terms.as<double>()[2] : terms.as<float>()[2];
  }
};

struct WeightUpdate {
  std::vector<Weight> weights;  // separate from `rule`, because a CUDA kernel cannot take a std::vector
  UpdateRule rule;
};

template <class T>
PFT3A_HOST_DEVICE T compute_updated_weight(T value, T gradient, T source, RealOf<T> rate, RealOf<T> pull) {
  using Real = RealOf<T>;
  const Real stepped = Real(value) - rate * Real(gradient);
  const Real source_difference = Real(source) - stepped;
  // An infinite weight, such as a mask, stays infinite.
  return T(is_finite(source_difference) ? stepped + pull * source_difference : stepped);
}

}  // namespace pft3a
