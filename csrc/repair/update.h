// The second stage of detection: from a column's counts to its plan, its status and its rates.
#pragma once
#include "repair/cell_faults.h"
#include "repair/realignment.h"

namespace pft3a::repair {

// The cells that the model received, and the number of finite cells that were rewritten.
struct ServedCells {
  Counts counts;
  double rewritten_count;
};

// Estimated from the sample, unless `plan` can only impute.
template <class Group, class T>
PFT3A_HOST_DEVICE ServedCells count_served_cells(const Group& group, const UpdateRepairPlan& call, int64_t column,
                                                 const Counts& counts, const Plan& plan, T* cells) {
  if (!plan.rewrites_finite_cells()) return {counts, 0};
  const Range<T> range = load_range<T>(ColumnSource(call.source, column));
  const int sample_size = get_sample_size(int(counts.rows));
  load_sample(group, call.columns, column, int(counts.rows), cells);
  double sums[kCounterCount + 1] = {};
  for (int i = group.rank; i < sample_size; i += group.size) {
    T cell = cells[i];
    sums[kCounterCount] += is_finite(cell) && plan.repair_cell(cell);
    range.count_cell(cell, sums);
  }
  group.sum_each(sums);
  for (double& sum : sums) sum *= counts.rows / sample_size;
  return {{counts.rows, sums[kMissing], sums[kBelow], sums[kAbove], sums[kFar]}, sums[kCounterCount]};
}

// A column that had no missing cells needs a significant number. Any other must have lost over half of the rest.
PFT3A_HOST_DEVICE bool has_turned_missing(const Counts& counts, double source_missing_rate) {
  const double min_rate = source_missing_rate > 0 ? (1 + source_missing_rate) / 2 : 0;
  return counts.is_significant(counts.missing) && counts.missing > min_rate * counts.rows;
}

// withhold_repairs adds the finite cells to repaired_rate, once it is certain that they are rewritten.
PFT3A_HOST_DEVICE void update_rates(const ColumnState& state, const Counts& counts, double imputed_count) {
  const double max_window = counts.rows > kRateWindowRowCount ? counts.rows : kRateWindowRowCount;
  const double total = state[State::window_row_count] + counts.rows;
  const double window = total < max_window ? total : max_window;
  const auto update_rate = [&](State field, double count) {
    state[field] = (state[field] * (window - counts.rows) + count) / window;
  };
  update_rate(State::missing_rate, counts.missing);
  update_rate(State::out_of_range_rate, counts.get_outside_count());
  update_rate(State::repaired_rate, imputed_count);
  state[State::window_row_count] = window;
}

// A column that is in range, has no plan and is not realigned costs no pass over its cells.
template <class Group, class T> PFT3A_HOST_DEVICE void update_column(const Group& group, const UpdateRepairPlan& call,
                                                                     const PartialCounts& partial, int64_t column,
                                                                     FitWorkspace<T>& workspace) {
  const int row_count = call.get_valid_row_count();
  if (row_count == 0) return;
  const ColumnSource source(call.source, column);
  const ColumnState state(call.state, column);
  const Counts counts = Counts::sum_slices(group, partial, column, row_count);

  Plan plan;
  Method method = fit_cell_fault(group, call, column, counts, workspace, plan);
  if (source[Source::is_realigned] > 0 && fit_realignment(group, call, column, row_count, workspace.cells, plan))
    method = Method::kRealign;

  if (call.precedes_output) {
    if (group.rank == 0) plan.store(state);
    group.sync();
  }
  const Plan serving_plan = Plan::load(state);
  const ServedCells served = count_served_cells(group, call, column, counts, serving_plan, workspace.cells);
  group.sync();
  if (group.rank > 0) return;

  const bool is_missing = has_turned_missing(counts, source[Source::missing_rate]);
  const bool has_fault = method != Method::kNone || is_missing || counts.is_out_of_range();
  const double overruled_row_count = state[State::overruled_row_count] - row_count;
  plan.store(state);
  state[State::overruled_row_count] = has_fault && overruled_row_count > 0 ? overruled_row_count : 0;
  state[State::method] = int(method);
  state[State::is_out_of_range] = counts.is_out_of_range();
  state[State::is_missing] = is_missing;
  const bool has_cell_fault = method == Method::kRescale || plan.has_sentinel;
  const bool is_broken = has_cell_fault || is_missing || (method == Method::kNone && counts.is_far_off());
  const bool is_plan_new = !serving_plan.rewrites_finite_cells() && state[State::overruled_row_count] == 0;
  state[State::is_broken] = is_broken;
  // A fit gives a column the source's distribution, which erases a label shift in it. So do medians.
  state[State::is_excluded] = is_broken || served.counts.is_far_off();
  state[State::was_plan_late] = is_plan_new && (has_cell_fault || (method == Method::kRealign && counts.is_far_off()));
  state[State::out_of_range_row_count] =
      counts.is_out_of_range() ? state[State::out_of_range_row_count] + row_count : 0;
  state[State::may_cancel] = method == Method::kNone && counts.may_be_fault() && source[Source::is_relevant] > 0;
  state[State::rewritten_count] = served.rewritten_count;
  update_rates(state, counts, serving_plan.imputes_missing ? counts.missing : 0);
}

}  // namespace pft3a::repair
