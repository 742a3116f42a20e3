// The eigensolvers' arithmetic: fast approximations, and vectors stored in registers.
#pragma once
#include "cuda/elements.cuh"

namespace pft3a::cuda {

// These two are single instructions, accurate to 2 ulp. They flush subnormal numbers to zero.
__device__ __forceinline__ float fast_reciprocal(float x) {
#ifdef __CUDACC__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return emulation::approximate_result(1 / emulation::approximate_result(x));
#endif
}

__device__ __forceinline__ float fast_rsqrt(float x) {
#ifdef __CUDACC__
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return emulation::approximate_result(rsqrtf(emulation::approximate_result(x)));
#endif
}

// A fixed hash into (-1, 1).
__device__ __forceinline__ float hash_to_uniform(unsigned index, unsigned seed) {
  unsigned hash = (index + 1) * 0x9e3779b1u + seed * 0x85ebca6bu;
  hash = (hash ^ hash >> 16) * 0x7feb352du;
  hash = (hash ^ hash >> 15) * 0x846ca68bu;
  return int(hash ^ hash >> 16) * 0x1p-31f;
}

// N floats, aligned for vector loads and stores.
template <int N> struct alignas(N < 4 ? 4 * N : 16) Floats {
  float v[N];
  __device__ float& operator[](int i) { return v[i]; }
  __device__ float operator[](int i) const { return v[i]; }
  __device__ static Floats& view_at(float* p) { return *reinterpret_cast<Floats*>(p); }
  __device__ static const Floats& view_at(const float* p) { return *reinterpret_cast<const Floats*>(p); }
};

// A vector of length D, distributed over the lanes of one warp.
template <int D> struct WarpVector {
  static constexpr int kSize = D / 32;
  static constexpr int kWidth = kSize < 4 ? kSize : 4;
  Floats<kWidth> packs[kSize / kWidth] = {};

  __device__ float& operator[](int e) { return packs[e / kWidth][e % kWidth]; }
  __device__ float operator[](int e) const { return packs[e / kWidth][e % kWidth]; }

  __device__ static WarpVector load(const float* source) {
    WarpVector x;
#pragma unroll
    for (int c = 0; c < kSize / kWidth; ++c)
      x.packs[c] = Floats<kWidth>::view_at(source + (32 * c + lane_id()) * kWidth);
    return x;
  }
  __device__ void store(float* destination) const {
#pragma unroll
    for (int c = 0; c < kSize / kWidth; ++c)
      Floats<kWidth>::view_at(destination + (32 * c + lane_id()) * kWidth) = packs[c];
  }
  __device__ void subtract_scaled(float factor, const WarpVector& x) {
#pragma unroll
    for (int e = 0; e < kSize; ++e) (*this)[e] -= factor * x[e];
  }
  __device__ float dot(const WarpVector& x) const {
    float sum = 0;
#pragma unroll
    for (int e = 0; e < kSize; ++e) sum += (*this)[e] * x[e];
    return warp_sum(sum);
  }
  template <class Sum> __device__ Sum sum() const {
    Sum sum = 0;
#pragma unroll
    for (int e = 0; e < kSize; ++e) sum += (*this)[e];
    return warp_sum(sum);
  }
};

}  // namespace pft3a::cuda
