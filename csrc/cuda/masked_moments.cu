// The mean and covariance of the source rows: sums per split (gram.cuh), then a merge in a fixed order.
#include <algorithm>

#include "cuda/gram.cuh"

namespace pft3a::cuda {
namespace {

// The moments of two columns over some rows. A mean is stored as pivot + offset, to keep precision at a large pivot.
struct PairMoments {
  float count, scatter;  // the sum of (x_i - mean_i) (x_j - mean_j)
  float pivot_i, offset_i, pivot_j, offset_j;

  __device__ void merge(const PairMoments& other) {
    if (other.count == 0) return;
    if (count == 0) {
      *this = other;
      return;
    }
    const float gap_i = (other.pivot_i - pivot_i) + (other.offset_i - offset_i);
    const float gap_j = (other.pivot_j - pivot_j) + (other.offset_j - offset_j);
    const float other_weight = other.count / (count + other.count);
    scatter += other.scatter + count * other_weight * gap_i * gap_j;
    offset_i += other_weight * gap_i;
    offset_j += other_weight * gap_j;
    count += other.count;
  }
};

// One block per row of a tile. The first kTile threads receive the moments of entry (i, j).
__device__ __forceinline__ PairMoments merge_splits(const MomentsPlan& plan, int d, int i, int j) {
  constexpr int kLayers = kThreads / kTile;
  constexpr int kLoadBatchSize = 4;
  __shared__ PairMoments layers[kThreads];
  const float* products = plan.products + (blockIdx.x * kTile + blockIdx.y) * kTile + j % kTile;
  PairMoments merged{};
  for (int first = threadIdx.x / kTile; i < d && j <= i && first < plan.split_count;
       first += kLayers * kLoadBatchSize) {
    PairMoments parts[kLoadBatchSize];
#pragma unroll
    for (int part = 0; part < kLoadBatchSize; ++part) {
      const int split = min(first + part * kLayers, plan.split_count - 1);
      const float2 a = plan.centers[split * plan.tiles_per_side * kTile + i];
      const float2 b = plan.centers[split * plan.tiles_per_side * kTile + j];
      const float count = plan.counts[split];
      const float product = products[split * gridDim.x * kTile * kTile];
      parts[part] = {count, product - count * a.y * b.y, a.x, a.y, b.x, b.y};
    }
#pragma unroll
    for (int part = 0; part < kLoadBatchSize; ++part)
      if (first + part * kLayers < plan.split_count) merged.merge(parts[part]);
  }
  layers[threadIdx.x] = merged;
  __syncthreads();
  if (threadIdx.x < kTile)
    for (int layer = 1; layer < kLayers; ++layer) merged.merge(layers[layer * kTile + threadIdx.x]);
  return merged;
}

__device__ __forceinline__ int2 get_thread_entry() {
  const int2 tile = unravel_triangle_index(blockIdx.x);
  return {tile.x * kTile + int(blockIdx.y), tile.y * kTile + int(threadIdx.x % kTile)};
}

__global__ void __launch_bounds__(kThreads) covariance_kernel(MomentsPlan plan, int d, float* mean, float* covariance) {
  const auto [i, j] = get_thread_entry();
  const PairMoments moments = merge_splits(plan, d, i, j);
  if (threadIdx.x >= kTile || i >= d || j > i) return;
  const float entry = moments.scatter / fmaxf(moments.count, 1.f);
  covariance[j * d + i] = entry;
  covariance[i * d + j] = entry;
  if (i == j) mean[i] = moments.pivot_i + moments.offset_i;
}

// Writes the covariance with a stable partition of its columns: the non-constant ones first.
__global__ void __launch_bounds__(kThreads) compact_covariance_kernel(MomentsPlan plan, CompactMatrix output) {
  __shared__ unsigned varying_bits[kMaxMatrixSize / 32];
  const int word_count = output.stride / 32;
  if (threadIdx.x < kMaxMatrixSize / 32) varying_bits[threadIdx.x] = 0;
  __syncthreads();
  const unsigned first_word = int(threadIdx.x) < plan.split_count * word_count ? plan.varying_bits[threadIdx.x] : 0;
  const auto [i, j] = get_thread_entry();
  const PairMoments moments = merge_splits(plan, output.d, i, j);
  for (int index = threadIdx.x; index < plan.split_count * word_count; index += kThreads)
    atomicOr(&varying_bits[index % word_count], index < kThreads ? first_word : plan.varying_bits[index]);
  __syncthreads();
  if (threadIdx.x >= kTile) return;

  const unsigned word = varying_bits[lane_id()];
  const int inclusive_count = warp_prefix_sum(__popc(word));
  const int nonzero_count = __shfl_sync(kAllLanes, inclusive_count, 31);
  const auto get_compact_index = [&](int column) {
    const unsigned remaining_bits = varying_bits[column / 32] >> column % 32;
    const int preceding_count = __shfl_sync(kAllLanes, inclusive_count, column / 32) - __popc(remaining_bits);
    return remaining_bits & 1 ? preceding_count : nonzero_count + column - preceding_count;
  };
  const int p = get_compact_index(i);
  const int q = get_compact_index(j);
  if (j > i) return;
  const float entry = moments.scatter / fmaxf(moments.count, 1.f);
  output.entries[q * output.stride + p] = entry;
  output.entries[p * output.stride + q] = entry;
  if (i == j) {
    output.magnitudes[p] = fabsf(entry);
    output.columns[p] = i;
  }
  if (i == 0) *output.nonzero_count = nonzero_count;
}

void launch_gram(const MomentsPlan& plan, const View& x, const uint8_t* groups, const Pivots& pivots,
                 Context& context) {
  const int blocks =
      plan.split_count * count_triangle_entries(ceil_div(plan.tiles_per_side, plan.block_tiles_per_side)) +
      (pivots.rows != nullptr);
  dispatch_float_type<false>(x.dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = plan.block_tiles_per_side == 1 ? gram_kernel<T, 1> : gram_kernel<T, 2>;
    launch(kernel, blocks, kThreads, 0, context, x.as<const T>(), int(x.rows), int(x.cols), groups, plan, pivots);
  });
}

}  // namespace

MomentsPlan::MomentsPlan(const View& x, Workspace& workspace) {
  const int n = x.rows;
  tiles_per_side = ceil_div<int>(x.cols, kTile);
  // Squares of four tiles halve the shared-memory reads per product. They are faster once every block has many rows,
  // unless a quarter of their width would be padding.
  const int64_t rows_per_block = int64_t(n) * count_triangle_entries(tiles_per_side) / kTargetBlocks;
  block_tiles_per_side = rows_per_block >= 1024 && tiles_per_side != 1 && tiles_per_side != 3 ? 2 : 1;
  const int waves = block_tiles_per_side == 2 ? 2 : std::clamp<int64_t>(rows_per_block / 128, 1, 3);
  const int max_splits =
      std::max(waves * kTargetBlocks / count_triangle_entries(ceil_div(tiles_per_side, block_tiles_per_side)), 1);
  split_rows = std::max(ceil_div(n, max_splits), 32);
  split_count = ceil_div(n, split_rows);
  products = workspace.take<float>(size_t(split_count) * count_triangle_entries(tiles_per_side) * kTile * kTile);
  centers = workspace.take<float2>(split_count * tiles_per_side * kTile);
  counts = workspace.take<int>(split_count);
  varying_bits = workspace.take<unsigned>(split_count * tiles_per_side * kTile / 32);
}

void compute_compact_covariance(const MomentsPlan& plan, const View& x, const uint8_t* groups,
                                const CompactMatrix& covariance, const Pivots& pivots, Context& context) {
  launch_gram(plan, x, groups, pivots, context);
  launch(compact_covariance_kernel, dim3(count_triangle_entries(plan.tiles_per_side), kTile), kThreads, 0, context,
         plan, covariance);
}

void run(const MaskedMoments& call, Context& context) {
  const auto plan = Workspace::divide(context, [&](Workspace& workspace) { return MomentsPlan(call.x, workspace); });
  launch_gram(plan, call.x, call.mask.as<uint8_t>(), Pivots{}, context);
  launch(covariance_kernel, dim3(count_triangle_entries(plan.tiles_per_side), kTile), kThreads, 0, context, plan,
         int(call.x.cols), call.mean.as<float>(), call.covariance.as<float>());
}

}  // namespace pft3a::cuda
