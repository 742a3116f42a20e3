// Finds a pivot row for each set, which is subtracted before the projection. The variance of a set that lies far from
// the other set, or from the origin, then keeps full precision.
#pragma once
#include "cuda/stages.cuh"

namespace pft3a::cuda {

// Runs on one block. The pivot of an empty set is zero.
template <class T>
__device__ __forceinline__ void find_pivots(const T* x, int n, int d, const uint8_t* groups, const Pivots& pivots) {
  constexpr int kLoadBatchSize = 16;
  __shared__ int first_rows[2];
  if (threadIdx.x < 2) first_rows[threadIdx.x] = n;
  if (threadIdx.x == 0) *pivots.finished_blocks = 0;
  __syncthreads();
  bool is_searching = n > 0;
  for (int base = 0; is_searching; base += kLoadBatchSize * kThreads) {
    int target_row = n;
    int source_row = n;
#pragma unroll
    for (int i = 0; i < kLoadBatchSize; ++i) {
      const int row = min(base + i * kThreads + int(threadIdx.x), n - 1);
      const int group = groups[row];
      if (group == kTarget) target_row = min(target_row, row);
      if (group == kSource) source_row = min(source_row, row);
    }
    target_row = warp_min(target_row);
    source_row = warp_min(source_row);
    if (lane_id() == 0) {
      atomicMin(&first_rows[kTarget], target_row);
      atomicMin(&first_rows[kSource], source_row);
    }
    __syncthreads();
    is_searching = max(first_rows[kTarget], first_rows[kSource]) == n && base + kLoadBatchSize * kThreads < n;
    __syncthreads();
  }
  for (int i = threadIdx.x; i < 2 * d; i += kThreads) {
    const int row = first_rows[i / d];
    pivots.rows[i] = row < n ? float(x[int64_t(row) * d + i % d]) : 0.f;
  }
}

}  // namespace pft3a::cuda
