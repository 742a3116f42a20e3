// The entropy of one row of logits.
#pragma once
#include <cmath>

#include "common/operators.h"

namespace pft3a {

// Returns gap_k = logit_k - max_logit, clamped to a value at which exp is zero in any precision. The clamp keeps
// 0 * gap finite for a class masked with -inf. A row with NaN, +inf or only -inf has a gap of NaN.
template <class Real> PFT3A_HOST_DEVICE Real compute_logit_gap(Real logit, Real max_logit) {
  const Real gap = logit - max_logit;
  const Real min_gap = Real{} - 1e4f;
  return gap < min_gap ? min_gap : gap;
}

// Real may be a SIMD vector with one row per lane; the caller then computes `log1p_tail_sum`.
template <class Real> struct SoftmaxSums {
  Real tail_sum;      // sum of exp(gap_k) without the 1 of one maximum logit, which would round away a small entropy
  Real weighted_sum;  // sum of exp(gap_k) gap_k

  PFT3A_HOST_DEVICE Real compute_entropy(Real log1p_tail_sum) const {
    return log1p_tail_sum - weighted_sum / (1 + tail_sum);
  }
  PFT3A_HOST_DEVICE Real compute_entropy() const { return compute_entropy(std::log1p(tail_sum)); }

  // dH/dlogit_k = -p_k (log p_k + H), given gap_k and exp(gap_k).
  PFT3A_HOST_DEVICE Real compute_gradient(Real gap, Real exp_gap) const {
    const Real inverse = 1 / (1 + tail_sum);
    return exp_gap * inverse * (weighted_sum * inverse - gap);
  }
};

// A single logit represents the pair (0, logit). Both functions return NaN unless `logit` is finite.
template <class Real> PFT3A_HOST_DEVICE Real compute_binary_entropy(Real logit) {
  const Real gap = -std::fabs(logit);
  const Real tail_sum = std::exp(gap);
  return SoftmaxSums<Real>{tail_sum, tail_sum * gap}.compute_entropy();
}

template <class Real> PFT3A_HOST_DEVICE Real compute_binary_entropy_gradient(Real logit) {
  const Real tail_sum = std::exp(-std::fabs(logit));
  return -logit * tail_sum / ((1 + tail_sum) * (1 + tail_sum));
}

}  // namespace pft3a
