// Explains a column's out-of-range cells by a unit error or a sentinel, where healthy drift cannot explain them.
#pragma once
#include <cmath>

#include "repair/counts.h"
#include "repair/plan.h"
#include "repair/sample.h"

namespace pft3a::repair {

// z_observed = scale * z_source + offset
struct AffineFit {
  double scale, offset, misfit;
};

PFT3A_HOST_DEVICE double get_percentile_rank(int index) { return (kTrimmedPercent + index) / 100.0; }

// `overlap` is the proportion of the faulty cells that fall inside the range. They occupy the source ranks between
// those of the cells below and above it, so the overlap fixes the source rank of each `observed` percentile.
// The misfit is a Wasserstein-1 distance, relative to the mean absolute deviation of `observed`.
PFT3A_HOST_DEVICE AffineFit fit_percentiles(const double* observed, const SourceDistribution& source, double overlap) {
  const auto get_expected = [&](int i) {
    return source.interpolate_quantile((1 - overlap) * get_percentile_rank(i) + overlap * (observed[i] > 0));
  };
  double observed_mean = 0;
  double expected_mean = 0;
  double below_proportion = 0;
  for (int i = 0; i < kPercentileCount; ++i) {
    observed_mean += observed[i];
    expected_mean += get_expected(i);
    below_proportion += observed[i] < 0;
  }
  observed_mean /= kPercentileCount;
  expected_mean /= kPercentileCount;
  below_proportion /= kPercentileCount;

  double observed_spread = 0;
  double expected_spread = 0;
  for (int i = 0; i < kPercentileCount; ++i) {
    observed_spread += std::fabs(observed[i] - observed_mean);
    expected_spread += std::fabs(get_expected(i) - expected_mean);
  }
  const bool is_constant = observed[0] == observed[kPercentileCount - 1];
  if (is_constant || get_expected(0) == get_expected(kPercentileCount - 1)) return {INFINITY, 0, INFINITY};
  const double scale = observed_spread / expected_spread;
  const double offset = observed_mean - scale * expected_mean;

  double distance = 0;
  for (int i = 0; i < kPercentileCount; ++i) {
    // The ranks of the overlap must map into the range, or they would have been observed.
    const double overlap_rank = (1 - overlap) * below_proportion + overlap * get_percentile_rank(i);
    const double excess = std::fabs(scale * source.interpolate_quantile(overlap_rank) + offset) - 1;
    distance += std::fabs(scale * get_expected(i) + offset - observed[i]);
    distance += excess > 0 ? excess * overlap / (1 - overlap) : 0;
  }
  const double misfit = distance / observed_spread;
  return {scale, offset, is_finite(misfit) ? misfit : INFINITY};
}

// The largest misfit at which a change of scale counts as a fault, or -1 if healthy drift could explain any.
// `min_scale` is over all overlaps, since a shifted heavy tail also looks stretched.
PFT3A_HOST_DEVICE double get_max_misfit(const Counts& counts, double min_scale, double best_scale) {
  if (counts.is_detached() && min_scale >= kLargeScale) return kLooseMisfit;
  if (counts.is_detached() && min_scale >= kSmallScale) return kStrictMisfit;
  if (counts.is_mostly_outside() && min_scale >= kLargeScale) return kStrictMisfit;
  if (counts.is_below_range() && best_scale <= kContraction) return kStrictMisfit;  // above it may be a recent date
  return -1;
}

// workspace.cells starts with the `count` sorted out-of-range cells. Returns whether `plan` was set.
template <class Group, class T> PFT3A_HOST_DEVICE bool fit_unit_error(const Group& group, const ColumnSource& source,
                                                                      const SourceDistribution& distribution,
                                                                      const Counts& counts, int count,
                                                                      FitWorkspace<T>& workspace, Plan& plan) {
  for (int i = group.rank; i < kPercentileCount; i += group.size) {
    const int index = ceil_div((kTrimmedPercent + i) * count, 100) - 1;
    workspace.percentiles[i] = distribution.normalize_cell(workspace.cells[index]);
  }
  group.sync();
  for (int i = group.rank; i < kOverlapCount; i += group.size) {
    const double overlap = (1 - counts.get_outside_proportion()) * i / (kOverlapCount - 1);
    const AffineFit fit = fit_percentiles(workspace.percentiles, distribution, overlap);
    workspace.scales[i] = fit.scale;
    workspace.offsets[i] = fit.offset;
    workspace.misfits[i] = fit.misfit;
  }
  group.sync();

  int best = 0;
  double min_scale = INFINITY;
  for (int i = 0; i < kOverlapCount; ++i) {
    if (workspace.misfits[i] < workspace.misfits[best]) best = i;
    if (workspace.scales[i] < min_scale) min_scale = workspace.scales[i];
  }
  if (workspace.misfits[best] > get_max_misfit(counts, min_scale, workspace.scales[best])) return false;

  // If few cells adjoin the range, they may be its healthy tail, which often holds the rare class.
  const bool rewrites_near_cells = counts.is_significant(counts.get_outside_count() - counts.far);
  plan.keep_low = source[rewrites_near_cells ? Source::low : Source::far_low];
  plan.keep_high = source[rewrites_near_cells ? Source::high : Source::far_high];
  plan.gain = 1 / workspace.scales[best];
  plan.offset = distribution.center - plan.gain * (distribution.center + distribution.radius * workspace.offsets[best]);
  plan.accept_low = source[Source::low];
  plan.accept_high = source[Source::high];
  return true;
}

// Finds a far value that nearly all of the `count` sorted out-of-range `cells` equal. Returns whether `plan` was set.
template <class Group, class T> PFT3A_HOST_DEVICE bool find_sentinel(const Group& group, const ColumnSource& source,
                                                                     const Counts& counts, const T* cells, int count,
                                                                     Plan& plan) {
  const double value = cells[count / 2];
  if (value >= source[Source::far_low] && value <= source[Source::far_high]) return false;
  // A value near the source's own may be a top code, or one extreme reading that was joined to many rows.
  const double center = (source[Source::low] + source[Source::high]) / 2;
  const double extreme = source[value > center ? Source::maximum : Source::minimum];
  if (std::fabs(value - center) <= kSentinelMargin * std::fabs(extreme - center)) return false;
  if (value > source[Source::high] && counts.is_mostly_outside()) return false;  // may be the current date
  double match_count[1] = {};
  for (int i = group.rank; i < count; i += group.size) match_count[0] += cells[i] == value;
  group.sum_each(match_count);
  if (match_count[0] < kMinDetachedProportion * count) return false;
  plan.keep_low = source[Source::far_low];
  plan.keep_high = source[Source::far_high];
  plan.has_sentinel = true;
  plan.sentinel = value;
  return true;
}

template <class Group, class T>
PFT3A_HOST_DEVICE Method fit_cell_fault(const Group& group, const UpdateRepairPlan& call, int64_t column,
                                        const Counts& counts, FitWorkspace<T>& workspace, Plan& plan) {
  const ColumnSource source(call.source, column);
  if (source[Source::is_measurement] == 0 || !counts.is_out_of_range()) return Method::kNone;
  if (!counts.is_detached() && !counts.is_mostly_outside() && !counts.is_below_range()) return Method::kNone;

  const Range<T> range = load_range<T>(source);
  const auto is_outside = [&](T cell) { return is_finite(cell) && (cell < range.low || cell > range.high); };
  load_sample(group, call.columns, column, int(counts.rows), workspace.cells);
  const int count = group.sort_selected(workspace.cells, get_sample_size(int(counts.rows)), is_outside);
  if (count < kMinCellCount) return Method::kNone;
  if (fit_unit_error(group, source, SourceDistribution(call, column), counts, count, workspace, plan))
    return Method::kRescale;
  return find_sentinel(group, source, counts, workspace.cells, count, plan) ? Method::kSentinel : Method::kNone;
}

}  // namespace pft3a::repair
