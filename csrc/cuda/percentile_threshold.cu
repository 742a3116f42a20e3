// The order statistic that splits the rows, and each row's Group. Only integers are summed, so order is irrelevant.
#include <cooperative_groups.h>

#include <algorithm>

#include "common/percentile_threshold.h"
#include "cuda/stages.cuh"

namespace pft3a::cuda {
namespace {

constexpr int kMaxRankSelectRows = 4096;  // above this, n^2 comparisons cost more than a radix select

// A threshold, and the counts of the values that are < threshold, <= threshold, and not NaN.
struct ThresholdCounts {
  float threshold;
  int less_count, less_equal_count, valid_count;

  __device__ bool includes_ties(double q) const {
    return should_include_ties(compute_threshold_rank(q, valid_count), less_equal_count, valid_count);
  }

  __device__ void write(const SelectionArguments& selection) const {
    if (selection.threshold) *selection.threshold = threshold;
    if (!selection.counts) return;
    const int source_count = includes_ties(selection.q) ? less_equal_count : less_count;
    selection.counts[kSource] = source_count;
    selection.counts[kTarget] = valid_count - source_count;
  }
};

__device__ __forceinline__ void write_no_threshold(const SelectionArguments& selection) {
  ThresholdCounts{NAN, 0, 0, 0}.write(selection);
  if (selection.row) *selection.row = 0;
}

// One warp per row computes the rank of the row's value, which determines its Group.
__global__ void __launch_bounds__(kThreads) rank_kernel(SelectionArguments selection) {
  constexpr int kLoadBatchSize = 16;
  const int n = selection.values.rows;
  const int row = blockIdx.x * kWarps + warp_id();
  ThresholdCounts local{NAN, 0, 0, 0};
  int preceding_ties = 0;
  dispatch_elements(selection.values, [&](const auto* values) {
    if (row < n) local.threshold = values[row];
    for (int first = lane_id(); first < n; first += 32 * kLoadBatchSize) {
      float other[kLoadBatchSize];
#pragma unroll
      for (int i = 0; i < kLoadBatchSize; ++i) other[i] = first + 32 * i < n ? float(values[first + 32 * i]) : NAN;
#pragma unroll
      for (int i = 0; i < kLoadBatchSize; ++i) {
        local.less_count += other[i] < local.threshold;
        local.less_equal_count += other[i] <= local.threshold;
        local.valid_count += other[i] == other[i];
        preceding_ties += other[i] == local.threshold && first + 32 * i < row;
      }
    }
  });
  local = {local.threshold, warp_count(local.less_count), warp_count(local.less_equal_count),
           warp_count(local.valid_count)};
  preceding_ties = warp_count(preceding_ties);
  if (lane_id() > 0) return;
  if (row == 0 && local.valid_count == 0) write_no_threshold(selection);
  if (row >= n) return;

  const int64_t rank = compute_threshold_rank(selection.q, local.valid_count);
  const bool is_threshold = local.less_count <= rank && rank < local.less_equal_count;
  const bool is_source = is_threshold ? local.includes_ties(selection.q) : local.less_count <= rank;
  selection.groups[row] = local.threshold != local.threshold ? selection.nan_group : is_source ? kSource : kTarget;
  if (!is_threshold || preceding_ties > 0) return;
  local.write(selection);
  if (selection.row) *selection.row = row;
}

constexpr int kRadixThreads = 512;
constexpr int kPassCount = 3;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kBinsPerThread = kBins / kRadixThreads;
constexpr int kLoadBatchSize = 4;

// Keys have the order of the values. Adding zero maps -0 to +0.
__device__ __forceinline__ unsigned encode_key(float value) {
  const unsigned bits = __float_as_uint(value + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ __forceinline__ float decode_key(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

template <class Visit> __device__ __forceinline__ void for_each_value(const View& values, Visit visit) {
  dispatch_elements(values, [&](const auto* data) {
    const int n = values.rows;
    const int stride = gridDim.x * kRadixThreads;
    for (int first = global_thread_id(); first < n; first += kLoadBatchSize * stride) {
      float value[kLoadBatchSize];
#pragma unroll
      for (int i = 0; i < kLoadBatchSize; ++i) value[i] = data[min(first + i * stride, n - 1)];
#pragma unroll
      for (int i = 0; i < kLoadBatchSize; ++i)
        if (first + i * stride < n) visit(value[i], first + i * stride);
    }
  });
}

// Finds the bin of `histogram` that contains the rank, and sets its digit in `key`, whose higher digits are known.
__device__ __forceinline__ ThresholdCounts select_bin(ThresholdCounts threshold_counts, unsigned& key,
                                                      const int* histogram, int shift, double q) {
  __shared__ int warp_totals[kRadixThreads / 32], selected_bin, selected_less_count, selected_count;
  int counts[kBinsPerThread];
  int local = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    counts[i] = __ldcg(histogram + kBinsPerThread * threadIdx.x + i);
    local += counts[i];
  }
  const int inclusive_sum = warp_prefix_sum(local);
  if (lane_id() == 31) warp_totals[warp_id()] = inclusive_sum;
  if (threadIdx.x == 0) {
    selected_count = 0;
    selected_less_count = 0;
    selected_bin = 0;
  }
  __syncthreads();
  const int total = lane_id() < kRadixThreads / 32 ? warp_totals[lane_id()] : 0;
  int less_count = threshold_counts.less_count + warp_count(lane_id() < warp_id() ? total : 0) + inclusive_sum - local;
  // The first pass counts all valid values.
  const int valid_count = max(threshold_counts.valid_count, warp_count(total));
  const int64_t rank = compute_threshold_rank(q, valid_count);
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (less_count <= rank && rank < less_count + counts[i]) {
      selected_bin = kBinsPerThread * threadIdx.x + i;
      selected_less_count = less_count;
      selected_count = counts[i];
    }
    less_count += counts[i];
  }
  __syncthreads();
  key |= unsigned(selected_bin) << shift;
  return {decode_key(key), selected_less_count, selected_less_count + selected_count, valid_count};
}

// Finds the threshold's key one digit per pass. Every block searches the same global `histograms`.
__global__ void __launch_bounds__(kRadixThreads) radix_kernel(SelectionArguments selection, int* histograms) {
  __shared__ int histogram[kBins];
  const auto grid = cooperative_groups::this_grid();
  for (int i = global_thread_id(); i < kPassCount * kBins; i += gridDim.x * kRadixThreads) histograms[i] = 0;
  if (global_thread_id() == 0 && selection.row) *selection.row = selection.values.rows;
  grid.sync();

  ThresholdCounts threshold_counts{};
  unsigned key = 0;
#pragma unroll 1
  for (int shift = (kPassCount - 1) * kDigitBits; shift >= 0; shift -= kDigitBits, histograms += kBins) {
    for (int bin = threadIdx.x; bin < kBins; bin += kRadixThreads) histogram[bin] = 0;
    __syncthreads();
    for_each_value(selection.values, [&](float value, int) {
      const unsigned digit = (encode_key(value) ^ key) >> shift;
      if (value == value && digit < kBins) atomicAdd(&histogram[digit], 1);
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBins; bin += kRadixThreads)
      if (histogram[bin] > 0) atomicAdd(&histograms[bin], histogram[bin]);
    grid.sync();
    threshold_counts = select_bin(threshold_counts, key, histograms, shift, selection.q);
  }

  if (global_thread_id() == 0) {
    if (threshold_counts.valid_count > 0) {
      threshold_counts.write(selection);
    } else {
      write_no_threshold(selection);
    }
  }
  const bool includes_ties = threshold_counts.includes_ties(selection.q);
  int first_threshold_row = INT32_MAX;
  for_each_value(selection.values, [&](float value, int row) {
    const Group group = assign_group(value, threshold_counts.threshold, includes_ties);
    selection.groups[row] = group == kExcluded ? selection.nan_group : group;
    if (value == threshold_counts.threshold) first_threshold_row = min(first_threshold_row, row);
  });
  first_threshold_row = warp_min(first_threshold_row);
  if (selection.row && lane_id() == 0 && first_threshold_row < INT32_MAX)
    atomicMin(reinterpret_cast<unsigned long long*>(selection.row),
              static_cast<unsigned long long>(first_threshold_row));
}

}  // namespace

void select_threshold(const SelectionArguments& selection, Context& context) {
  const int n = selection.values.rows;
  if (n <= kMaxRankSelectRows)
    return launch(rank_kernel, count_row_blocks(std::max(n, 1), 32), kThreads, 0, context, selection);
  const int blocks =
      std::min(ceil_div(n, kLoadBatchSize * kRadixThreads), get_device_attribute(cudaDevAttrMultiProcessorCount));
  launch<Blocks::kCooperative>(radix_kernel, blocks, kRadixThreads, 0, context, selection,
                               context.scratch<int>(kPassCount * kBins));
}

void run(const PercentileThreshold& call, Context& context) {
  reject_float64(call.values);
  select_threshold({call.values, call.q, kTarget, nullptr, call.mask.as<uint8_t>(), nullptr, call.row.as<int64_t>()},
                   context);
}

}  // namespace pft3a::cuda
