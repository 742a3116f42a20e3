// What the fits of one column share: a sample of its cells, its source quantiles, and working memory.
//
// The fits are written for a group of threads: one thread on the CPU, and a block on a GPU. A group has
//   rank, size, sync()
//   sum_each(double (&)[N])                  every member gets each sum, so all take the same branches
//   sort_selected(cells, count, predicate)   moves the selected cells to the front in ascending order, overwrites the
//                                            others, and returns their number
#pragma once
#include "common/repair.h"
#include "repair/constants.h"

namespace pft3a::repair {

template <class T> struct FitWorkspace {
  T cells[kMaxSampleSize];
  double percentiles[kPercentileCount];
  double scales[kOverlapCount], offsets[kOverlapCount], misfits[kOverlapCount];
};

PFT3A_HOST_DEVICE int get_sample_size(int row_count) { return row_count < kMaxSampleSize ? row_count : kMaxSampleSize; }

// One row from each of sample_size equal strata. A fixed stride would miss a fault in every second row.
PFT3A_HOST_DEVICE int64_t get_sample_row(int index, int row_count) {
  if (row_count <= kMaxSampleSize) return index;
  const int64_t first = int64_t(index) * row_count / kMaxSampleSize;
  const int64_t stratum_size = int64_t(index + 1) * row_count / kMaxSampleSize - first;
  const uint32_t fraction = uint32_t(index) * 2654435769u;  // Fibonacci hashing
  return first + (fraction * stratum_size >> 32);
}

template <class Group, class T>
PFT3A_HOST_DEVICE void load_sample(const Group& group, const View& columns, int64_t column, int row_count, T* cells) {
  group.sync();
  for (int i = group.rank; i < get_sample_size(row_count); i += group.size)
    cells[i] = columns.as<T>()[get_sample_row(i, row_count) * columns.cols + column];
  group.sync();
}

// The source's distribution in units z in which the valid range is [-1, 1].
struct SourceDistribution {
  const float* quantiles;  // [kSourceQuantileCount]
  double center, radius;

  PFT3A_HOST_DEVICE SourceDistribution(const UpdateRepairPlan& call, int64_t column)
      : quantiles(call.quantiles.as<float>() + column * kSourceQuantileCount) {
    const ColumnSource source(call.source, column);
    center = (source[Source::high] + source[Source::low]) / 2;
    radius = (source[Source::high] - source[Source::low]) / 2;
  }

  PFT3A_HOST_DEVICE double normalize_cell(double cell) const { return (cell - center) / radius; }

  // For 0 <= rank <= 1.
  PFT3A_HOST_DEVICE double interpolate_quantile(double rank) const {
    const double position = rank * (kSourceQuantileCount - 1);
    const int index = position < kSourceQuantileCount - 2 ? int(position) : kSourceQuantileCount - 2;
    const double lower = quantiles[index];
    return lower + (position - index) * (quantiles[index + 1] - lower);
  }
};

}  // namespace pft3a::repair
