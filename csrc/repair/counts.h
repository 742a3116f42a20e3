// The first stage of detection: how many cells of a column are missing, out of range, and far from the range.
#pragma once
#include "common/repair.h"
#include "repair/constants.h"

namespace pft3a::repair {

enum Counter { kMissing, kBelow, kAbove, kFar, kCounterCount };

// `Value` is a scalar or a vector of cells.
template <class Value> struct Range {
  Value low, high, far_low, far_high;

  // Adds `cell` to counts [kCounterCount], whose type is that of a comparison's result or an integer.
  template <class Count> PFT3A_HOST_DEVICE void count_cell(Value cell, Count* counts) const {
    const auto is_present = cell - cell == 0;
    counts[kMissing] += (is_present == 0) & 1;
    counts[kBelow] += is_present & (cell < low) & 1;
    counts[kAbove] += is_present & (cell > high) & 1;
    counts[kFar] += is_present & ((cell < far_low) | (cell > far_high)) & 1;
  }
};

template <class T> PFT3A_HOST_DEVICE Range<T> load_range(const ColumnSource& source) {
  return {T(source[Source::low]), T(source[Source::high]), T(source[Source::far_low]), T(source[Source::far_high])};
}

// int32 [slice_count, kCounterCount, column_count]: the counts of each slice of the rows.
struct PartialCounts {
  int* data;
  int slice_count;
  int64_t column_count;

  PFT3A_HOST_DEVICE int& at(int slice, int counter, int64_t column) const {
    return data[(int64_t(slice) * kCounterCount + counter) * column_count + column];
  }
};

struct Counts {
  double rows, missing, below, above, far;

  template <class Group> PFT3A_HOST_DEVICE static Counts sum_slices(const Group& group, const PartialCounts& partial,
                                                                    int64_t column, int row_count) {
    double totals[kCounterCount] = {};
    for (int slice = group.rank; slice < partial.slice_count; slice += group.size)
      for (int counter = 0; counter < kCounterCount; ++counter) totals[counter] += partial.at(slice, counter, column);
    group.sum_each(totals);
    return {double(row_count), totals[kMissing], totals[kBelow], totals[kAbove], totals[kFar]};
  }

  PFT3A_HOST_DEVICE double get_outside_count() const { return below + above; }
  PFT3A_HOST_DEVICE double get_outside_proportion() const { return get_outside_count() / (rows - missing); }
  PFT3A_HOST_DEVICE bool is_significant(double count) const {
    return count >= kMinCellCount && count >= kMinCellProportion * rows;
  }
  PFT3A_HOST_DEVICE bool is_out_of_range() const { return is_significant(get_outside_count()); }
  PFT3A_HOST_DEVICE bool is_mostly_outside() const { return is_out_of_range() && get_outside_proportion() > 0.5; }
  PFT3A_HOST_DEVICE bool is_far_off() const { return is_significant(far) && far >= kMinFaultProportion * rows; }
  // Weaker than is_far_off: a small factor leaves most of its cells near the range.
  PFT3A_HOST_DEVICE bool may_be_fault() const {
    return is_mostly_outside() || (is_significant(far) && get_outside_count() >= kMinFaultProportion * rows);
  }
  PFT3A_HOST_DEVICE bool is_detached() const { return far >= kMinDetachedProportion * get_outside_count(); }
  PFT3A_HOST_DEVICE bool is_below_range() const { return 100 * above <= kTrimmedPercent * get_outside_count(); }
};

}  // namespace pft3a::repair
