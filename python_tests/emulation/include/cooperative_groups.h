// Emulates the grid barrier.
#pragma once
#include "emulation.h"

namespace cooperative_groups {

struct grid_group {
  void sync(emulation::SourceLocation location = {}) const { emulation::sync_grid(location); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups
