// Sums of products over the source rows of one split (a range of rows), relative to a per-split pivot.
//
// The pivot is the mean of the split's first rows. That removes an offset without a pass for the mean, and unlike a
// single row it stays close to the mean when some rows are outliers.
#pragma once
#include "cuda/pivots.cuh"

namespace pft3a::cuda {

constexpr int kTile = MomentsPlan::kTile;

PFT3A_HOST_DEVICE int count_triangle_entries(int size) { return size * (size + 1) / 2; }

// Returns the (row, column) of entry `index` of a lower triangle in row-major order.
__device__ __forceinline__ int2 unravel_triangle_index(int index) {
  int row = 0;
  while (index > row) {
    ++row;
    index -= row;
  }
  return {row, index};
}

// One thread per row. Writes the selected rows' element offsets from the first row, and returns their count. The
// remaining `offsets` are zero, so that all of them are safe to dereference.
__device__ __forceinline__ int compact_row_offsets(bool is_selected, int d, unsigned* offsets) {
  __shared__ int warp_counts[kWarps];
  const unsigned ballot = __ballot_sync(kAllLanes, is_selected);
  if (lane_id() == 0) warp_counts[warp_id()] = __popc(ballot);
  __syncthreads();
  int position = __popc(ballot & ((1u << lane_id()) - 1));
  int count = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < warp_id()) position += warp_counts[warp];
    count += warp_counts[warp];
  }
  offsets[is_selected ? position : count + threadIdx.x - position] = is_selected ? threadIdx.x * d : 0;
  __syncthreads();
  return count;
}

// A block's square of SIDE x SIDE tiles. A thread holds 4 x 4 entries of each.
template <int SIDE> struct TileAccumulator {
  static constexpr int kWidth = SIDE * kTile;
  float sums[SIDE][SIDE][4][4] = {};

  // Adds the outer products of the panels' rows. If DIAGONAL, the tile above the diagonal is skipped.
  template <bool DIAGONAL>
  __device__ __forceinline__ void accumulate(const float (*left)[kWidth], const float (*right)[kWidth], int rows) {
#pragma unroll(4 / SIDE)
    for (int row = 0; row < rows; ++row) {
      float4 a[SIDE], b[SIDE];
#pragma unroll
      for (int p = 0; p < SIDE; ++p) {
        a[p] = reinterpret_cast<const float4*>(left[row])[16 * p + threadIdx.x / 16];
        b[p] = reinterpret_cast<const float4*>(right[row])[16 * p + threadIdx.x % 16];
      }
#pragma unroll
      for (int p = 0; p < SIDE; ++p)
#pragma unroll
        for (int q = 0; q < (DIAGONAL ? p + 1 : SIDE); ++q) {
          add_scaled(sums[p][q][0], a[p].x, b[q]);
          add_scaled(sums[p][q][1], a[p].y, b[q]);
          add_scaled(sums[p][q][2], a[p].z, b[q]);
          add_scaled(sums[p][q][3], a[p].w, b[q]);
        }
    }
  }

  // Stores the sums in `tiles`, or adds them if `should_accumulate`, and resets them.
  __device__ __forceinline__ void flush(float* tiles, int2 square_index, int tiles_per_side, bool should_accumulate) {
#pragma unroll
    for (int p = 0; p < SIDE; ++p)
#pragma unroll
      for (int q = 0; q < SIDE; ++q) {
        const int row = SIDE * square_index.x + p;
        const int column = SIDE * square_index.y + q;
        if (row >= tiles_per_side || column > row) continue;
        float4* out = reinterpret_cast<float4*>(tiles + (count_triangle_entries(row) + column) * kTile * kTile);
        out += threadIdx.x / 16 * kTile + threadIdx.x % 16;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float (&sum)[4] = sums[p][q][i];
          if (should_accumulate) add_scaled(sum, 1.f, out[16 * i]);
          out[16 * i] = {sum[0], sum[1], sum[2], sum[3]};
          sum[0] = sum[1] = sum[2] = sum[3] = 0;
        }
      }
  }
};

// Sums a pair of values over the threads that share a column.
template <int WIDTH> __device__ __forceinline__ float2 reduce_column(float2 value, float2* staging) {
  staging[threadIdx.x] = value;
  __syncthreads();
  float2 total = {};
#pragma unroll
  for (int i = threadIdx.x % WIDTH; i < kThreads; i += WIDTH) {
    total.x += staging[i].x;
    total.y += staging[i].y;
  }
  return total;
}

// One block per split and square of tiles, and optionally one more for the pivots. In a float2 or int2, x refers to
// the square's rows and y to its columns.
template <class T, int SIDE> __global__ void __launch_bounds__(kThreads, SIDE == 1 ? 3 : 2)
    gram_kernel(const T* x, int n, int d, const uint8_t* groups, MomentsPlan plan, Pivots pivots) {
  constexpr int kWidth = SIDE * kTile;
  constexpr int kLoads = 8;
  constexpr int kChunk = kThreads / kWidth * kLoads;
  constexpr int kFlushRows = 8 * kThreads;  // longer float32 sums would lose accuracy
  __shared__ __align__(16) float left[kChunk][kWidth];
  __shared__ __align__(16) float right[kChunk][kWidth];
  __shared__ float2 staging[2][kThreads];
  __shared__ __align__(16) unsigned offsets[kThreads];

  const int square_count = count_triangle_entries(ceil_div(plan.tiles_per_side, SIDE));
  const int split = blockIdx.x / square_count;
  if (split == plan.split_count) return find_pivots(x, n, d, groups, pivots);
  const int2 square_index = unravel_triangle_index(blockIdx.x % square_count);
  const int begin = split * plan.split_rows;
  const int end = min(n, begin + plan.split_rows);
  // Of each chunk, a thread loads one column of each panel, in kLoads rows from `first_local_row` on.
  const int local_column = threadIdx.x % kWidth;
  const int first_local_row = threadIdx.x / kWidth * kLoads;
  const int2 column = {square_index.x * kWidth + local_column, square_index.y * kWidth + local_column};
  // Sums for columns >= d are not used.
  const int2 clamped_column = {min(column.x, d - 1), min(column.y, d - 1)};
  const T* xs = x + int64_t(begin) * d + clamped_column.x;
  const T* ys = x + int64_t(begin) * d + clamped_column.y;
  const auto load_group = [&](int base) { return groups[min(base + int(threadIdx.x), n - 1)]; };
  int next_group = load_group(begin);

  // A column is constant if it always equals this value. Any value that all splits agree on would be correct.
  const unsigned source_ballot = __ballot_sync(kAllLanes, groups[min(lane_id(), n - 1)] == kSource);
  const float reference_value = source_ballot ? float(x[(__ffs(source_ballot) - 1) * d + clamped_column.x]) : 0.f;
  int total = 0;
  float2 pivot = {};
  float column_sum = 0;
  float deviation = 0;
  TileAccumulator<SIDE> products;
  for (int base = begin; base < end; base += kThreads, xs += kThreads * d, ys += kThreads * d) {
    const int count = compact_row_offsets(base + int(threadIdx.x) < end && next_group == kSource, d, offsets);
    next_group = load_group(base + kThreads);
    const auto load_row = [&](int list_index) {
      return float2{float(xs[offsets[list_index]]), float(ys[offsets[list_index]])};
    };
    float2 next[kLoads];
    const auto prefetch = [&](int first) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) next[i] = load_row(first + first_local_row + i);
    };
    if (count > 0) prefetch(0);
    if (count > 0 && total == 0) {
      const float2 anchor = load_row(0);  // relative to one row, the mean of a constant column is exact
      float2 difference_sum = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        if (first_local_row + i < count) {
          difference_sum.x += next[i].x - anchor.x;
          difference_sum.y += next[i].y - anchor.y;
        }
      difference_sum = reduce_column<kWidth>(difference_sum, staging[0]);
      const float inverse_count = 1.f / min(count, kChunk);
      pivot = {fmaf(difference_sum.x, inverse_count, anchor.x), fmaf(difference_sum.y, inverse_count, anchor.y)};
    }
    for (int first = 0; first < count; first += kChunk) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int row = first_local_row + i;
        left[row][local_column] = next[i].x - pivot.x;
        right[row][local_column] = next[i].y - pivot.y;
        if (first + row >= count) continue;
        column_sum += next[i].x - pivot.x;
        deviation += fabsf(next[i].x - reference_value);
      }
      __syncthreads();
      if (first + kChunk < count) prefetch(first + kChunk);
      // Warps that hold no entry of the covariance skip the products.
      const bool has_output = square_index.x * kWidth + 8 * warp_id() < d;
      const int row_count = has_output ? min(count - first, kChunk) : 0;
      if (SIDE > 1 && square_index.x == square_index.y)
        products.template accumulate<true>(left, right, row_count);
      else
        products.template accumulate<false>(left, right, row_count);
      __syncthreads();
    }
    total += count;
    if (base + kThreads >= end || (base + kThreads - begin) % kFlushRows == 0)
      products.flush(plan.products + int64_t(split) * count_triangle_entries(plan.tiles_per_side) * kTile * kTile,
                     square_index, plan.tiles_per_side, base - begin >= kFlushRows);
  }

  if (square_index.x != square_index.y) return;
  const float2 summary = reduce_column<kWidth>({column_sum, deviation}, staging[1]);
  const unsigned varying_bits = __ballot_sync(kAllLanes, summary.y > 0 && column.x < d);
  if (first_local_row > 0 || column.x >= plan.tiles_per_side * kTile) return;
  const int index = split * plan.tiles_per_side * kTile + column.x;
  plan.centers[index] = {pivot.x, summary.x / max(total, 1)};
  if (lane_id() == 0) plan.varying_bits[index / 32] = varying_bits;
  if (column.x == 0) plan.counts[split] = total;
}

}  // namespace pft3a::cuda
