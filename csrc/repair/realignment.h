// Whole-column repair: gives a column that the user declared stationary its source mean and standard deviation back.
#pragma once
#include <cmath>

#include "repair/plan.h"
#include "repair/sample.h"

namespace pft3a::repair {

struct RobustMoments {
  double mean = 0;
  double stddev = 0;
  double inverse_cutoff = 0;

  // Tukey's biweight; 0 for NaN and inf.
  PFT3A_HOST_DEVICE double get_weight(double cell) const {
    const double distance = (cell - mean) * inverse_cutoff;
    const double complement = 1 - distance * distance;
    return complement > 0 ? complement * complement : 0;
  }
};

// Reweighting removes the outliers, in any unit. The mean is NaN if no cell is finite.
template <class Group, class T>
PFT3A_HOST_DEVICE RobustMoments compute_robust_moments(const Group& group, const T* cells, int count) {
  RobustMoments moments;
  for (int round = 0; round <= kBiweightRoundCount; ++round) {
    double sums[2] = {};
    for (int i = group.rank; i < count; i += group.size) {
      const double weight = moments.get_weight(cells[i]);
      sums[0] += weight;
      sums[1] += weight > 0 ? weight * cells[i] : 0;
    }
    group.sum_each(sums);
    const double mean = sums[1] / sums[0];
    double squares[1] = {};
    for (int i = group.rank; i < count; i += group.size) {
      const double weight = moments.get_weight(cells[i]);
      squares[0] += weight > 0 ? weight * (cells[i] - mean) * (cells[i] - mean) : 0;
    }
    group.sum_each(squares);
    const double stddev = std::sqrt(squares[0] / sums[0]);
    if (!(stddev > kConstantTolerance * std::fabs(mean))) return {mean, 0, 0};
    moments = {mean, stddev, 1 / (kBiweightCutoff * stddev)};
  }
  return moments;
}

// A batch of rows that are sorted by the column shows only a part of its distribution.
template <class Group, class T>
PFT3A_HOST_DEVICE bool is_sorted(const Group& group, const T* cells, int count, const RobustMoments& moments) {
  double sums[2] = {};
  for (int i = group.rank + 1; i < count; i += group.size) {
    if (moments.get_weight(cells[i - 1]) == 0 || moments.get_weight(cells[i]) == 0) continue;
    const double step = double(cells[i]) - cells[i - 1];
    sums[0] += 1;
    sums[1] += step * step;
  }
  group.sum_each(sums);
  return sums[1] < kSortedStepRatio * 2 * moments.stddev * moments.stddev * sums[0];
}

// Whether `cell` equals a value that repeats among the source's quantiles.
PFT3A_HOST_DEVICE bool is_source_level(const SourceDistribution& source, double cell) {
  const double z = source.normalize_cell(cell);
  int first = 0;
  int end = kSourceQuantileCount - 2;
  while (first < end) {
    const int middle = (first + end) / 2;
    if (source.quantiles[middle] < z - kLevelTolerance)
      first = middle + 1;
    else
      end = middle;
  }
  return source.quantiles[first] >= z - kLevelTolerance && source.quantiles[first + 1] <= z + kLevelTolerance;
}

// If a discrete column keeps the source's values, only their proportions have changed. Without quantiles, whole
// numbers count as such values.
template <class Group, class T>
PFT3A_HOST_DEVICE bool keeps_source_levels(const Group& group, const ColumnSource& source,
                                           const SourceDistribution& distribution, const T* cells, int count) {
  if (source[Source::level_proportion] <= 0.5) return false;
  const bool has_quantiles = source[Source::has_quantiles] > 0;
  double sums[2] = {};
  for (int i = group.rank; i < count; i += group.size) {
    if (!is_finite(cells[i])) continue;
    sums[0] += 1;
    sums[1] += has_quantiles ? is_source_level(distribution, cells[i]) : cells[i] == std::floor(cells[i]);
  }
  group.sum_each(sums);
  return has_quantiles ? 2 * sums[1] > source[Source::level_proportion] * sums[0] : sums[1] == sums[0];
}

// 0 for a deviation up to kRealignTolerance, 1 from twice that, and linear in between.
PFT3A_HOST_DEVICE double compute_realignment_strength(double deviation) {
  return std::fmin(std::fmax(std::fabs(deviation) / kRealignTolerance - 1, 0.0), 1.0);
}

// Returns whether `plan` was set. It keeps its sentinel, whose cells do not enter the moments.
template <class Group, class T> PFT3A_HOST_DEVICE bool fit_realignment(const Group& group, const UpdateRepairPlan& call,
                                                                       int64_t column, int row_count, T* cells,
                                                                       Plan& plan) {
  const ColumnSource source(call.source, column);
  const int count = get_sample_size(row_count);
  load_sample(group, call.columns, column, row_count, cells);
  for (int i = group.rank; i < count && plan.has_sentinel; i += group.size)
    if (cells[i] == plan.sentinel) cells[i] = NAN;
  group.sync();
  if (keeps_source_levels(group, source, SourceDistribution(call, column), cells, count)) return false;
  const RobustMoments moments = compute_robust_moments(group, cells, count);
  if (!is_finite(moments.mean) || is_sorted(group, cells, count, moments)) return false;

  double gain = 1;  // a constant is only shifted
  if (moments.stddev > 0) gain = source[Source::std] / moments.stddev;
  if (source[Source::has_quantiles] == 0) gain = std::fmin(gain, double(kMaxUnverifiedGain));
  const double gain_strength = compute_realignment_strength(std::log(gain));
  const double shift = source[Source::mean] - moments.mean;
  const double shift_strength = compute_realignment_strength(shift / source[Source::std]);
  gain = std::pow(gain, gain_strength);
  const double offset = moments.mean + shift_strength * shift - gain * moments.mean;
  if ((gain_strength == 0 && shift_strength == 0) || !is_finite(offset)) return false;

  plan.keep_low = FLT_MAX;
  plan.keep_high = -FLT_MAX;
  plan.gain = gain;
  plan.offset = offset;
  plan.accept_low = -FLT_MAX;
  plan.accept_high = FLT_MAX;
  return true;
}

}  // namespace pft3a::repair
