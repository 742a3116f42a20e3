// An order statistic, and the mask of the values up to it.
#include "common/percentile_threshold.h"

#include "cpu/stages.h"

namespace pft3a::PFT3A_ISA {
namespace {

// Both functions are branchless, as branches on the data would be mispredicted. `output` may alias `input`, and must be
// padded to whole vectors.
template <class Real, class Predicate>
int64_t copy_if(const Real* input, int64_t size, Real* output, Predicate predicate) {
  int64_t count = 0;
  for_each_vector<Real>(size, [&](int i, auto lanes) {
    const Vec<Real> value = load_first(input + i, lanes);
    count += compress_store(output + count, value, predicate(value) & make_prefix_mask<Real>(lanes));
  });
  return count;
}

template <class T, class Predicate> int32_t count_if(const T* values, int64_t size, Predicate predicate) {
  int32_t count = 0;
  for (int64_t i = 0; i < size; ++i) count += predicate(values[i]);
  return count;
}

// Quickselect that keeps only the partition containing `rank`. The round limit guards against bad pivots.
template <class Real> Real select_order_statistic(Real* values, int64_t size, int64_t rank) {
  constexpr int kSampleSize = 7;
  for (int round = 0; size > 2 * kSampleSize && round < 40; ++round) {
    Real sample[kSampleSize];
    for (int i = 0; i < kSampleSize; ++i) sample[i] = values[(2 * i + 1) * size / (2 * kSampleSize)];
    std::sort(sample, sample + kSampleSize);
    const Real pivot = sample[rank * kSampleSize / size];
    const auto is_below = [pivot](auto value) { return value < pivot; };
    const auto is_above = [pivot](auto value) { return value > pivot; };
    const int64_t less_equal_count = size - count_if(values, size, is_above);
    if (rank >= less_equal_count) {
      size = copy_if(values, size, values, is_above);
      rank -= less_equal_count;
    } else {
      size = copy_if(values, size, values, is_below);
      if (rank >= size) return pivot;
    }
  }
  std::nth_element(values, values + rank, values + size);
  return values[rank];
}

template <class Real> void compute_percentile_threshold(const PercentileThreshold& call, Context& context) {
  const uint32_t n = call.values.rows;
  const Real* values = call.values.as<Real>();
  if constexpr (std::is_same_v<Real, float>) {
    if (is_half(call.values)) {
      float* widened = context.scratch<float>(n);
      convert_to_float(call.values, 0, n, widened);
      values = widened;
    }
  }
  const Threshold<Real> threshold = find_threshold(values, n, call.q, context);
  uint8_t* __restrict mask = call.mask.as<uint8_t>();
  for (size_t i = 0; i < n; ++i) mask[i] = assign_group(values[i], threshold.value, threshold.includes_ties) == kSource;
  uint32_t row = n;  // a branchless minimum, so that the loop vectorizes
  for (uint32_t i = 0; i < n; ++i) row = std::min(row, i | -uint32_t(values[i] != threshold.value));
  *call.row.as<int64_t>() = row < n ? row : 0;
}

}  // namespace

template <class Real> Threshold<Real> find_threshold(const Real* values, int64_t size, double q, Context& context) {
  Real* valid_values = context.scratch<Real>(round_up(size, kLanes<Real>));
  const int64_t count = copy_if(values, size, valid_values, [](auto value) { return value == value; });
  if (count == 0) return {};
  const int64_t rank = compute_threshold_rank(q, count);
  const Real threshold = select_order_statistic(valid_values, count, rank);
  const int64_t less_equal_count = count_if(values, size, [threshold](Real value) { return value <= threshold; });
  return {threshold, should_include_ties(rank, less_equal_count, count)};
}

template Threshold<float> find_threshold(const float*, int64_t, double, Context&);
template Threshold<double> find_threshold(const double*, int64_t, double, Context&);

void run(const PercentileThreshold& call, Context& context) {
  dispatch_real_type(call.values, [&](auto real) { compute_percentile_threshold<decltype(real)>(call, context); });
}

}  // namespace pft3a::PFT3A_ISA
