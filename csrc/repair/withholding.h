// The last stage of detection, across columns. Two faults can cancel in the model, and then repairing only one of them
// does harm. So a unit error is not repaired if it began together with a fault that has no plan.
#pragma once
#include "repair/constants.h"
#include "repair/plan.h"

namespace pft3a::repair {

// Runs after update_column has finished for every column. It also completes repaired_rate and step_weight.
template <class Group> PFT3A_HOST_DEVICE void withhold_repairs(const Group& group, const UpdateRepairPlan& call) {
  const int row_count = call.get_valid_row_count();
  if (row_count == 0) return;
  const auto is_recent = [&](const ColumnState& state) {
    return state[State::out_of_range_row_count] - row_count <= kOnsetRowCount;
  };
  double unplanned_counts[2] = {};  // all faults that may cancel another, and the recent ones
  for (int64_t column = group.rank; column < call.columns.cols; column += group.size) {
    const ColumnState state(call.state, column);
    unplanned_counts[0] += state[State::may_cancel];
    unplanned_counts[1] += state[State::may_cancel] * is_recent(state);
  }
  group.sum_each(unplanned_counts);

  double late_plan_count[1] = {};
  for (int64_t column = group.rank; column < call.columns.cols; column += group.size) {
    const ColumnState state(call.state, column);
    const bool is_rescaled = state[State::method] == int(Method::kRescale);
    const bool starts = is_rescaled && is_recent(state) && unplanned_counts[1] > 0;
    const bool continues = state[State::is_withheld] > 0 && state[State::is_out_of_range] > 0;
    state[State::is_withheld] = starts || (continues && unplanned_counts[0] > 0);
    if (is_rescaled && state[State::is_withheld] > 0) {
      Plan{}.store(state);
      state[State::method] = int(Method::kNone);
      state[State::was_plan_late] = 0;
      if (call.precedes_output) state[State::rewritten_count] = 0;
    }
    state[State::repaired_rate] += state[State::rewritten_count] / state[State::window_row_count];
    late_plan_count[0] += state[State::was_plan_late];
  }
  group.sum_each(late_plan_count);
  for (int64_t column = group.rank; column < call.columns.cols; column += group.size)
    ColumnState(call.state, column)[State::step_weight] = late_plan_count[0] == 0;
}

}  // namespace pft3a::repair
