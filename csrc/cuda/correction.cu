// The default correction on a GPU: the launches and reductions around the maths in correction/. The output takes one
// launch. Behind it, three accumulate the statistics and one updates the state.
#include <algorithm>

#include "common/kernels.h"
#include "correction/stages.h"
#include "correction/statistics.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace pft3a::cuda {
namespace {

using namespace correction;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kSliceRows = 64;  // at least; each slice of rows writes partial sums of its own
constexpr int kMaxSlices = 256;
constexpr int kMaxPartialSums = 1 << 22;
constexpr int kClassesPerBlock = 8;                                   // of posterior_sums
constexpr int kMaxThreadSums = kColumnSums + 2 * kClassesPerBlock;    // that one thread accumulates
constexpr int kRowSums = Statistics::hash_sums_index + kHashBuckets;  // the scalars, then hash_sums
constexpr int64_t kSharedDoubles = kDefaultSharedBytes / sizeof(double) - kWarps;

struct BlockGroup {
  static constexpr bool kIsSerial = false;
  int rank;
  int size;
  double* staging;  // shared, a slot per warp

  __device__ void sync() const { __syncthreads(); }
  __device__ double sum(double x) const {
    return reduce(x, [](double a, double b) { return a + b; });
  }
  __device__ double max(double x) const {
    return reduce(x, [](double a, double b) { return maximum(a, b); });
  }

  // There are few warps, and reading all their results is quicker than five more exchanges.
  template <class Combine> __device__ double reduce(double x, Combine combine) const {
    x = warp_reduce(x, combine);
    if (lane_id() == 0) staging[warp_id()] = x;
    sync();
    x = staging[0];
#pragma unroll 1
    for (int warp = 1; warp < size / 32; ++warp) x = combine(x, staging[warp]);
    sync();
    return x;
  }
};

// The lanes that share a row. Those past the last row repeat it, since every lane of a warp must take part.
struct RowLanes {
  int rank;
  int size;  // a power of two
  int64_t row;
  bool is_active;

  __device__ RowLanes(int lane_count, int64_t row_count) : rank(threadIdx.x & (lane_count - 1)), size(lane_count) {
    const int64_t index = global_thread_id() >> (__ffs(lane_count) - 1);
    is_active = index < row_count;
    row = is_active ? index : row_count - 1;
  }

  template <class T> __device__ T sum(T x) const { return warp_sum(x, size); }
  template <class T> __device__ T max(T x) const { return warp_max(x, size); }
  template <class Exponent, class Use> __device__ void for_each_exp(int count, Exponent exponent, Use use) const {
    for (int k = rank; k < count; k += size) use(k, expf(exponent(k)));
  }
};

// Launches kernel(lane_count, arguments...) with about one lane for every two of a row's `width` elements.
template <class Kernel, class... Arguments> void launch_over_rows(Kernel kernel, int64_t row_count, int64_t width,
                                                                  Context& context, const Arguments&... arguments) {
  int lane_count = 1;
  while (lane_count < 32 && 2 * lane_count < width) lane_count *= 2;
  const auto block_count = unsigned(ceil_div<int64_t>(row_count * lane_count, kThreads));
  launch(kernel, block_count, kThreads, 0, context, lane_count, arguments...);
}

template <class T> __global__ void __launch_bounds__(kThreads) apply_kernel(int lane_count, const Correction call) {
  // Every block repeats the test, in the same order, which saves a launch on the output's path.
  __shared__ double staging[kWarps];
  const bool is_withheld = detect_ended_shift(BlockGroup{int(threadIdx.x), kThreads, staging}, call);
  const RowLanes lanes(lane_count, call.logits.rows);
  const bool is_finite = correct_row<T>(lanes, call, lanes.row, lanes.is_active, is_withheld);
  if (!call.is_counted || !lanes.is_active || lanes.rank > 0) return;
  if (lanes.row == 0) call.state().rows() += count_valid_rows(call);
  // The counter holds a whole number, so its sum is exact in any order.
  if (!is_finite && lanes.row < count_valid_rows(call)) atomicAdd(&call.state().bad_rows(), 1.0);
}

template <class T> __global__ void __launch_bounds__(kThreads)
    score_rows_kernel(int lane_count, const Correction call, const ScoredRows rows) {
  const RowLanes lanes(lane_count, call.logits.rows);
  score_row<T>(lanes, call, rows, lanes.row, lanes.is_active);
}

// One block of `sum_slices_kernel`. A lane has a feature, and the warps divide the slice's rows.
struct SliceTile {
  const Correction& call;
  ScoredRows rows;
  int feature;
  float* partial_sums;                   // this slice's, laid out like the statistics
  float (*staging)[kMaxThreadSums][32];  // shared, [kWarps]

  // Calls body(index, summary) for this warp's finite rows.
  template <class Body> __device__ void for_each_row(Body body) const {
    const int row_count = count_valid_rows(call);
    const int warp_rows = ceil_div<int>(row_count, gridDim.y * kWarps);
    const int begin = min(row_count, (int(blockIdx.y) * kWarps + warp_id()) * warp_rows);
    for (int64_t i = begin; i < min(row_count, begin + warp_rows); ++i)
      if (const RowSummary row = rows.summaries[i]; row.weight > 0) body(i, row);
  }

  // Adds the warps' `sums`, and stores total i for the statistic at get_address(i), unless that is null.
  template <int COUNT, class Address>
  __device__ void store_sums(const float (&sums)[COUNT], Address get_address) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) staging[warp_id()][i][lane_id()] = sums[i];
    __syncthreads();
    for (int i = warp_id(); i < COUNT; i += kWarps) {
      float total = 0;
      for (int warp = 0; warp < kWarps; ++warp) total += staging[warp][i][lane_id()];
      if (const double* address = get_address(i)) partial_sums[address - call.statistics_data] = total;
    }
  }

  __device__ void sum_rows() const {
    float sum[1] = {};
    for_each_row([&](int64_t i, const RowSummary& row) {
      if (feature == Statistics::row_count_index) sum[0] += 1;
      if (feature == Statistics::repeat_count_index) sum[0] += i > 0 && row.repeats(rows.summaries[i - 1]);
      if (feature == Statistics::squared_weight_sum_index) sum[0] += row.weight * row.weight;
      if (feature == Statistics::hash_sums_index + row.get_bucket()) sum[0] += row.get_sign();
    });
    store_sums(sum, [&](int) { return feature < kRowSums ? call.statistics_data + feature : nullptr; });
  }

  __device__ void sum_classes() const {
    const int class_count = call.sizes.class_count;
    const int k = min(feature, class_count - 1);
    const float factor = get_shift_factor(call.state(), k);
    float sums[kClassSums] = {};
    for_each_row([&](int64_t i, const RowSummary& row) {
      add_class_terms(sums, row, float(k), rows.probabilities[i * class_count + k], factor);
    });
    store_sums(sums,
               [&](int i) { return k == feature ? call.statistics().class_sums() + i * class_count + k : nullptr; });
  }

  template <bool HAS_SOURCE_ROWS> __device__ void sum_columns() const {
    constexpr int kPosteriorClasses = HAS_SOURCE_ROWS ? 0 : kClassesPerBlock;
    const Sizes& sizes = call.sizes;
    const int c = min(feature, sizes.column_count - 1);
    const int first_class = blockIdx.z * kClassesPerBlock;
    const int class_count = sizes.matched_class_count() - first_class;
    const ColumnTransform<float> transform = load_column_transform(call.source(), c);
    float factors[kClassesPerBlock] = {};
#pragma unroll
    for (int k = 0; k < kPosteriorClasses; ++k)
      if (k < class_count) factors[k] = get_shift_factor(call.state(), first_class + k);
    float sums[kColumnSums + 2 * kPosteriorClasses] = {};
    for_each_row([&](int64_t i, const RowSummary& row) {
      const auto cell =
          transform.add_cell<HAS_SOURCE_ROWS>(sums, row, call.columns.as<float>()[i * sizes.column_count + c]);
#pragma unroll
      for (int k = 0; k < kPosteriorClasses; ++k) {
        const float probability = k < class_count ? rows.probabilities[i * sizes.class_count + first_class + k] : 0;
        const float posterior = weight_posterior(row, probability, factors[k]);
        sums[kColumnSums + 2 * k] += posterior * cell.u;
        sums[kColumnSums + 2 * k + 1] += posterior * cell.u2;
      }
    });
    store_sums(sums, [&](int i) -> const double* {
      const int posterior_index = i - kColumnSums;  // posterior_sums is [K, 2, c]
      if (c != feature) return nullptr;
      if (i < sizes.column_sum_count() && blockIdx.z == 0)
        return call.statistics().column_sums() + i * sizes.column_count + c;
      if (posterior_index < 0 || posterior_index >= 2 * class_count) return nullptr;
      return call.statistics().posterior_sums() + (2 * first_class + posterior_index) * sizes.column_count + c;
    });
  }
};

// The grid is (tiles of 32 features, slices of rows, groups of posterior classes). The tiles are those of the columns,
// of the classes, and of the row sums.
__global__ void __launch_bounds__(kThreads)
    sum_slices_kernel(const Correction call, const ScoredRows rows, float* partial_sums) {
  __shared__ float staging[kWarps][kMaxThreadSums][32];
  const int class_tile = int(blockIdx.x) - ceil_div(call.sizes.column_count, 32);
  const int row_tile = class_tile - ceil_div(call.sizes.class_count, 32);
  const int tile_index = row_tile >= 0 ? row_tile : class_tile >= 0 ? class_tile : int(blockIdx.x);
  float* slice_sums = partial_sums + blockIdx.y * count_summed_statistics(call.sizes);
  const SliceTile tile{call, rows, 32 * tile_index + lane_id(), slice_sums, staging};
  if (class_tile < 0)
    call.sizes.has_source_rows ? tile.sum_columns<true>() : tile.sum_columns<false>();
  else if (blockIdx.z == 0)
    row_tile < 0 ? tile.sum_classes() : tile.sum_rows();
}

// A thread per statistic.
__global__ void __launch_bounds__(kThreads)
    add_slices_kernel(const Correction call, int slice_count, const float* partial_sums) {
  const int64_t index = global_thread_id();
  const int64_t summed_count = count_summed_statistics(call.sizes);
  if (index >= call.statistics().size()) return;
  double row_count = 0;
  double repeat_count = 0;
  double total = 0;
#pragma unroll 4
  for (int slice = 0; slice < slice_count; ++slice) {
    const float* sums = partial_sums + slice * summed_count;
    row_count += sums[Statistics::row_count_index];
    repeat_count += sums[Statistics::repeat_count_index];
    total += sums[min(index, summed_count - 1)];
  }
  if (index >= summed_count) total = row_count * get_constant_statistic(call, index - summed_count);
  call.statistics_data[index] = is_batch_usable(row_count, repeat_count) ? total : 0;
}

// How many doubles of each array `update_kernel` keeps in shared memory: all or none.
struct SharedSizes {
  int state;
  int source;
  int statistics;
};

__device__ double* copy_to_shared(double* array, int size, double* shared) {
  for (int i = threadIdx.x; i < size; i += blockDim.x) shared[i] = array[i];
  return size > 0 ? shared : array;
}

// The stages are chains of small dependent steps, so memory latency decides their time.
__global__ void __launch_bounds__(kThreads, 1) update_kernel(const Correction call, const SharedSizes sizes) {
  __shared__ double staging[kWarps];
  double* shared = get_dynamic_shared<double>();
  Correction local = call;
  local.state_data = copy_to_shared(call.state_data, sizes.state, shared);
  local.source_data = copy_to_shared(call.source_data, sizes.source, shared + sizes.state);
  local.statistics_data = copy_to_shared(call.statistics_data, sizes.statistics, shared + sizes.state + sizes.source);
  __syncthreads();
  update_state(BlockGroup{int(threadIdx.x), int(blockDim.x), staging}, local);
  __syncthreads();
  // The counters before `steps` are apply_kernel's.
  for (int i = State::steps_index + threadIdx.x; i < sizes.state; i += blockDim.x) call.state_data[i] = shared[i];
}

template <class T> void accumulate_statistics(const Correction& call, Context& context) {
  const Sizes& sizes = call.sizes;
  const int64_t row_count = call.logits.rows;
  const int64_t summed_count = count_summed_statistics(sizes);
  const int64_t max_slices = std::clamp<int64_t>(kMaxPartialSums / summed_count, 1, kMaxSlices);
  const int slice_count = int(std::min(ceil_div<int64_t>(row_count, kSliceRows), max_slices));
  const ScoredRows rows{context.scratch<RowSummary>(row_count), context.scratch<float>(row_count * sizes.class_count)};
  float* partial_sums = context.scratch<float>(slice_count * summed_count);

  launch_over_rows(score_rows_kernel<T>, row_count, std::max(sizes.class_count, sizes.column_count / 2), context, call,
                   rows);
  const int tile_count = ceil_div(sizes.column_count, 32) + ceil_div(sizes.class_count, 32) + ceil_div(kRowSums, 32);
  const int class_groups = std::max(1, ceil_div(sizes.matched_class_count(), kClassesPerBlock));
  launch(sum_slices_kernel, dim3(tile_count, slice_count, class_groups), kThreads, 0, context, call, rows,
         partial_sums);
  const auto block_count = unsigned(ceil_div<int64_t>(call.statistics().size(), kThreads));
  launch(add_slices_kernel, block_count, kThreads, 0, context, call, slice_count, partial_sums);
}

void launch_update(const Correction& call, Context& context) {
  int used_size = 0;
  const auto reserve = [&](int64_t size) {
    const int reserved = used_size + size <= kSharedDoubles ? int(size) : 0;
    used_size += reserved;
    return reserved;
  };
  const SharedSizes sizes{reserve(call.state().size()), reserve(call.source().size()),
                          reserve(call.statistics_data ? call.statistics().size() : 0)};
  const int thread_count = std::clamp(32 * ceil_div(call.sizes.moment_count(), 32), kHashBuckets, kThreads);
  launch(update_kernel, 1, thread_count, used_size * sizeof(double), context, call, sizes);
}

}  // namespace

void run(const Correction& call, Context& context) {
  if (call.operation == Operation::kUpdate) return launch_update(call, context);
  dispatch_float_type<false>(call.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (call.operation == Operation::kAccumulate) return accumulate_statistics<T>(call, context);
    launch_over_rows(apply_kernel<T>, call.logits.rows, call.logits.cols, context, call);
  });
}

}  // namespace pft3a::cuda
