// Shared by all stages: the block size, and access to arrays of any float type.
#pragma once
#include <cmath>

#include "common/half.h"
#include "common/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace pft3a::cuda {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// The H100's SM count. It is used on every GPU, so that the summation order depends only on the shapes.
constexpr int kTargetBlocks = 132;

// Returns the block count for `width` threads per row. Global thread indices fit in 32 bits.
inline int count_row_blocks(int64_t rows, int width) { return int(ceil_div<int64_t>(rows * width, kThreads)); }
static_assert(kMaxRows * 32 <= INT32_MAX);

inline void reject_float64(const View& view) {
  dispatch_float_type<false>(view.dtype, [](auto) {});
}

// Calls body(pointer to the view's elements). A kernel wraps whole loops in this, so one kernel handles all dtypes.
template <class Body> __device__ __forceinline__ auto dispatch_elements(const View& view, Body body) {
  if (view.dtype == DType::kFloat32) return body(view.as<float>());
  if (view.dtype == DType::kFloat16) return body(view.as<Float16>());
  return body(view.as<BFloat16>());
}

template <class T> __device__ __forceinline__ void store(T* destination, float x) { *destination = T(x); }

// sums[0..3] += factor * x
__device__ __forceinline__ void add_scaled(float* sums, float factor, float4 x) {
  sums[0] = fmaf(factor, x.x, sums[0]);
  sums[1] = fmaf(factor, x.y, sums[1]);
  sums[2] = fmaf(factor, x.z, sums[2]);
  sums[3] = fmaf(factor, x.w, sums[3]);
}

// Returns the smallest power of two that is at least `count`, capped at `limit`.
PFT3A_HOST_DEVICE int round_up_to_power_of_two(int64_t count, int limit) {
  int power = 1;
  while (power < count && power < limit) power *= 2;
  return power;
}

}  // namespace pft3a::cuda
