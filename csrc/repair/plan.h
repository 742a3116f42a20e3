// A column's plan, and what it makes of one cell.
#pragma once
#include <cfloat>

#include "common/repair.h"

namespace pft3a::repair {

// The plan's fields of the state. By default it rewrites no finite cell.
struct Plan {
  double keep_low = -FLT_MAX;
  double keep_high = FLT_MAX;
  double gain = 1;
  double offset = 0;
  double accept_low = -FLT_MAX;
  double accept_high = FLT_MAX;
  bool has_sentinel = false;
  double sentinel = 0;
  bool imputes_missing = false;
  double fill_value = 0;

  // The plan that is in force, which is the default one while late labels overrule the stored one.
  PFT3A_HOST_DEVICE static Plan load(const ColumnState& state) {
    if (state[State::overruled_row_count] > 0) return {};
    return {state[State::keep_low],         state[State::keep_high],  state[State::gain],
            state[State::offset],           state[State::accept_low], state[State::accept_high],
            state[State::has_sentinel] > 0, state[State::sentinel],   state[State::imputes_missing] > 0,
            state[State::fill_value]};
  }

  // imputes_missing and fill_value depend on the source alone, so no step writes them.
  PFT3A_HOST_DEVICE void store(const ColumnState& state) const {
    state[State::keep_low] = keep_low;
    state[State::keep_high] = keep_high;
    state[State::gain] = gain;
    state[State::offset] = offset;
    state[State::accept_low] = accept_low;
    state[State::accept_high] = accept_high;
    state[State::has_sentinel] = has_sentinel;
    state[State::sentinel] = sentinel;
  }

  PFT3A_HOST_DEVICE bool rewrites_finite_cells() const { return keep_low > -FLT_MAX || keep_high < FLT_MAX; }

  // Returns whether `cell` was changed.
  template <class T> PFT3A_HOST_DEVICE bool repair_cell(T& cell) const {
    if (cell >= keep_low && cell <= keep_high) return false;
    if (is_finite(cell) ? has_sentinel && cell == sentinel : imputes_missing) {
      cell = T(fill_value);
      return true;
    }
    const double repaired = gain * cell + offset;
    if (!(repaired >= accept_low && repaired <= accept_high) || T(repaired) == cell) return false;
    cell = T(repaired);
    return true;
  }
};

}  // namespace pft3a::repair
