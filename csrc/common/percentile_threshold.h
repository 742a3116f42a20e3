// The rule that splits values at a threshold.
#pragma once
#include "common/operators.h"

namespace pft3a {

// The threshold's 0-based rank among count >= 1 values. The 1e-9 keeps 0.7 * 90 from rounding down to 62.
PFT3A_HOST_DEVICE int64_t compute_threshold_rank(double q, int64_t count) {
  return int64_t(q * double(count - 1) + 1e-9);
}

// Whether values equal to the threshold are in the mask. They are, unless that would select all `count` values
// although `rank` is below count - 1.
PFT3A_HOST_DEVICE bool should_include_ties(int64_t rank, int64_t less_equal_count, int64_t count) {
  return less_equal_count < count || rank == count - 1;
}

template <class Real> PFT3A_HOST_DEVICE Group assign_group(Real value, Real threshold, bool includes_ties) {
  // Branchless, so that loops vectorize.
  const bool is_source = (value < threshold) | (includes_ties & (value == threshold));
  return Group(is_source * kSource + (value != value) * kExcluded);
}

}  // namespace pft3a
