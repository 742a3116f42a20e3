// Reductions in a fixed order. Blocks are one-dimensional and made of whole warps, and every lane must make each call.
#pragma once
#include <cuda_runtime.h>

#include <cstdint>

namespace pft3a::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_id() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_id() { return threadIdx.x / 32; }
__device__ __forceinline__ int64_t global_thread_id() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Reduces each aligned group of `width` lanes, a power of two. All lanes of a group receive the same bits.
template <class T, class Combine> __device__ __forceinline__ T warp_reduce(T x, Combine combine, int width = 32) {
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2)
    if (offset < width) x = combine(x, __shfl_xor_sync(kAllLanes, x, offset));
  return x;
}

template <class T> __device__ __forceinline__ T warp_sum(T x, int width = 32) {
  return warp_reduce(x, [](T a, T b) { return a + b; }, width);
}

// warp_sum of each value, in place. A run-time `width` needs a branch before every shuffle; here the values share
// those branches, and their shuffles overlap.
template <class T, int N> __device__ __forceinline__ void warp_sum_all(T (&x)[N], int width = 32) {
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2)
    if (offset < width)
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] += __shfl_xor_sync(kAllLanes, x[i], offset);
}

// Ignores NaN unless all lanes hold it.
template <class T> __device__ __forceinline__ T warp_max(T x, int width = 32) {
  return warp_reduce(x, [](T a, T b) { return max(a, b); }, width);
}

template <class T> __device__ __forceinline__ T warp_min(T x, int width = 32) {
  return warp_reduce(x, [](T a, T b) { return min(a, b); }, width);
}

// Sums each of N values over a group of WIDTH lanes, halving at each shuffle the values that a lane keeps. Lane l of
// the group receives the sum of value l N / WIDTH.
template <int WIDTH, int N> __device__ __forceinline__ float warp_sum_each(float (&x)[N]) {
#pragma unroll
  for (int offset = WIDTH / 2; offset > 0; offset /= 2) {
    const int half = N * offset / WIDTH;
    const bool is_upper_half = threadIdx.x & offset;
    if (half == 0) x[0] += __shfl_xor_sync(kAllLanes, x[0], offset);
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      if (i < half)
        x[i] = (is_upper_half ? x[i + half] : x[i]) +
               __shfl_xor_sync(kAllLanes, is_upper_half ? x[i] : x[i + half], offset);
  }
  return x[0];
}

// warp_sum of integers, which is one instruction from Ampere on.
__device__ __forceinline__ int warp_count(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, x);
#else
  return warp_sum(x);
#endif
}

// Inclusive prefix sum over the warp.
__device__ __forceinline__ int warp_prefix_sum(int x) {
#pragma unroll
  for (int offset = 1; offset < 32; offset *= 2) {
    const int preceding_sum = __shfl_up_sync(kAllLanes, x, offset);
    if (lane_id() >= offset) x += preceding_sum;
  }
  return x;
}

// Every thread of the block must call this, and receives the same bits. `staging` is shared memory with one slot per
// warp; it is reusable on return.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T x, T* staging, T identity, Combine combine) {
  x = warp_reduce(x, combine);
  if (lane_id() == 0) staging[warp_id()] = x;
  __syncthreads();
  x = lane_id() < int(blockDim.x / 32) ? staging[lane_id()] : identity;
  __syncthreads();
  return warp_reduce(x, combine);
}

template <class T> __device__ __forceinline__ T block_sum(T x, T* staging) {
  return block_reduce(x, staging, T(0), [](T a, T b) { return a + b; });
}

// Requires x >= 0.
template <class T> __device__ __forceinline__ T block_max(T x, T* staging) {
  return block_reduce(x, staging, T(0), [](T a, T b) { return max(a, b); });
}

}  // namespace pft3a::cuda
