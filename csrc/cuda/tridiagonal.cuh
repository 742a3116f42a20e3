// The top eigenpairs of the tridiagonal matrix T that Lanczos builds: Sturm counts, then inverse iteration.
#pragma once
#include "cuda/vectors.cuh"

namespace pft3a::cuda {

// T is loaded in packs, and padded to a whole pack with uncoupled rows far below its spectrum.
constexpr int kPackSize = 8;
constexpr float kPaddingDiagonal = -8;
using FloatPack = Floats<kPackSize>;

// Tolerances, in units of T's largest entry, which lies between a third of its norm and all of it.
constexpr float kLanczosTolerance = 2e-6f;  // for the residual of an eigenpair of A
constexpr float kRitzTolerance = 5e-6f;     // for the residual of an eigenpair of T
constexpr float kMissedTolerance = 4e-6f;   // by which a missed eigenvalue may exceed the last returned one

// Each function runs on one warp.
struct Tridiagonal {
  const float* alpha;  // the diagonal
  const float* beta;  // beta[i] couples rows i - 1 and i; beta[0] = 0, and beta[k] couples T to the next Lanczos vector
  int k, m;
  float max_entry;
  const float* theta;  // [m]: the eigenvalues, once found
  float* workspace;    // [2, m, stride]: the eigenvectors, and the inverse pivots of their shifted factorizations

  // 4 more zeros avoid bank conflicts.
  PFT3A_HOST_DEVICE static int compute_stride(int k) { return ceil_div(k, kPackSize) * kPackSize + 4; }
  __device__ float* get_vector(int j) const { return workspace + j * compute_stride(k); }
  __device__ float* get_inverse_pivots(int j) const { return get_vector(m + j); }

  // Returns the eigenvalue of `rank`, 0 being the largest. Each round computes Sturm counts at 64 shifts.
  __device__ __forceinline__ float find_eigenvalue(int rank, bool is_semidefinite) const {
    float low = (is_semidefinite ? -1e-3f : -3.01f) * max_entry;
    float step = (is_semidefinite ? 2.01f : 6.02f) * max_entry;
#pragma unroll 1
    for (int round = is_semidefinite ? 4 : 5; round > 0; --round) {
      step *= 1.f / 65;
      const float x0 = low + step * (lane_id() + 1);
      const float x1 = low + step * (lane_id() + 33);
      float pivot0 = 1;
      float pivot1 = 1;
      int count_above0 = 0;
      int count_above1 = 0;
#pragma unroll 1
      for (int first = 0; first < k; first += kPackSize) {
        const FloatPack a = FloatPack::view_at(alpha + first);
        const FloatPack b = FloatPack::view_at(beta + first);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) {  // a zero pivot makes the next one infinite, and counts correctly
          const float beta_squared = fmaf(b[i], b[i], 1e-30f);
          pivot0 = fmaf(-beta_squared, fast_reciprocal(pivot0), a[i] - x0);
          pivot1 = fmaf(-beta_squared, fast_reciprocal(pivot1), a[i] - x1);
          count_above0 += ~__float_as_uint(pivot0) >> 31;
          count_above1 += ~__float_as_uint(pivot1) >> 31;
        }
      }
      low += step * (__popc(__ballot_sync(kAllLanes, count_above0 > rank)) +
                     __popc(__ballot_sync(kAllLanes, count_above1 > rank)));
    }
    return low + 0.5f * step;
  }

  // No eigenvalue of A above this threshold may be missing from T.
  __device__ float get_threshold() const { return theta[m - 1] + kMissedTolerance * max_entry; }

  // Lane j < m factors T - (theta[j] + offset) = L D L^T. The other lanes factor T - get_threshold(), which gives the
  // return value: the coefficient c of r r^T in the Schur complement (see lanczos.cuh).
  __device__ __forceinline__ float factor_shifted(float offset) const {
    const int j = lane_id();
    const float shift = j < m ? theta[j] + offset : get_threshold();
    float inverse = 0;
#pragma unroll 1
    for (int first = 0; first < k; first += kPackSize) {
      const FloatPack a = FloatPack::view_at(alpha + first);
      const FloatPack b = FloatPack::view_at(beta + first);
      FloatPack inverses;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const float pivot = fmaf(-b[i] * b[i], inverse, a[i] - shift);
        inverse = fast_reciprocal(fabsf(pivot) < 1e-12f ? -1e-12f : pivot);
        inverses[i] = inverse;
      }
      if (j < m) FloatPack::view_at(get_inverse_pivots(j) + first) = inverses;
    }
    return __shfl_sync(kAllLanes, fmaxf(0.f, -beta[k] * beta[k] * inverse), 31);
  }

  // Runs on one lane: vector j <- scale (T - shift)^-1 vector j.
  __device__ __forceinline__ void solve_shifted(int j, float scale) const {
    float* x = get_vector(j);
    const float* inverses = get_inverse_pivots(j);
    float carry = 0;
    int first = 0;
#pragma unroll 1
    for (; first < k; first += kPackSize) {
      FloatPack v = FloatPack::view_at(x + first);
      const FloatPack b = FloatPack::view_at(beta + first);
      const FloatPack inverse = FloatPack::view_at(inverses + first);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        carry = fmaf(-b[i] * inverse[i], carry, scale * v[i] * inverse[i]);
        v[i] = carry;
      }
      FloatPack::view_at(x + first) = v;
    }
    carry = 0;
#pragma unroll 1
    while ((first -= kPackSize) >= 0) {
      FloatPack v = FloatPack::view_at(x + first);
      const FloatPack b = FloatPack::view_at(beta + first);
      const FloatPack inverse = FloatPack::view_at(inverses + first);
#pragma unroll
      for (int i = kPackSize - 1; i >= 0; --i) {
        v[i] -= inverse[i] * carry;
        carry = b[i] * v[i];
      }
      FloatPack::view_at(x + first) = v;
    }
  }

  // In the next two functions, two lanes share a vector, each taking half of every pack. Surplus lanes repeat the last
  // vector.
  using HalfPack = Floats<kPackSize / 2>;
  __device__ int get_lane_vector() const { return min(lane_id() / 2, m - 1); }
  __device__ static int get_lane_offset() { return lane_id() % 2 * (kPackSize / 2); }

  // Modified Gram-Schmidt. Returns false if cancellation requires another pass.
  __device__ __forceinline__ bool orthonormalize() const {
    const int j = get_lane_vector();
    const bool is_writer = lane_id() / 2 < m;
    float* current = get_vector(j) + get_lane_offset();
    float removed_squared = 0;
    float norm_squared = 0;
#pragma unroll 1
    for (int c = 0; c < m; ++c) {
      const float* previous = get_vector(c) + get_lane_offset();
      float dot = 0;
#pragma unroll 1
      for (int first = 0; first < k; first += kPackSize) {
        const HalfPack x = HalfPack::view_at(current + first);
        const HalfPack y = HalfPack::view_at(previous + first);
        dot += (x[0] * y[0] + x[1] * y[1]) + (x[2] * y[2] + x[3] * y[3]);
      }
      dot = warp_sum(dot, 2);
      const float previous_squared = __shfl_sync(kAllLanes, dot, 2 * c) + 1e-30f;
      const float coefficient = dot * fast_reciprocal(previous_squared);
      if (j == c) norm_squared = dot;
      if (j > c) removed_squared += coefficient * dot;
      const float current_weight = j == c ? 0.f : 1.f;
      const float previous_weight = j == c ? fast_rsqrt(previous_squared) : -coefficient;
      __syncwarp();
#pragma unroll 1
      for (int first = 0; first < k; first += kPackSize) {
        HalfPack x = HalfPack::view_at(current + first);
        const HalfPack y = HalfPack::view_at(previous + first);
#pragma unroll
        for (int i = 0; i < kPackSize / 2; ++i) x[i] = fmaf(previous_weight, y[i], current_weight * x[i]);
        __syncwarp();
        if (is_writer && j >= c) HalfPack::view_at(current + first) = x;
      }
      __syncwarp();
    }
    return __all_sync(kAllLanes, norm_squared > 1e-22f && norm_squared > 2 * removed_squared);
  }

  // Whether |T s - theta s| is small for every vector s.
  __device__ __forceinline__ bool are_residuals_small() const {
    const float* current = get_vector(get_lane_vector());
    const float value = theta[get_lane_vector()];
    float sum = 0;
#pragma unroll 1
    for (int first = get_lane_offset(); first < k + get_lane_offset(); first += kPackSize) {
      const HalfPack inner = HalfPack::view_at(current + first);
      const HalfPack a = HalfPack::view_at(alpha + first);
      const HalfPack b = HalfPack::view_at(beta + first);
      const float x[] = {current[max(first - 1, 0)], inner[0], inner[1], inner[2], inner[3], current[first + 4]};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float r = b[i] * x[i] + (a[i] - value) * x[i + 1] + (i < 3 ? b[i + 1] : beta[first + 4]) * x[i + 2];
        sum += r * r;
      }
    }
    return __all_sync(kAllLanes, warp_sum(sum, 2) <= kRitzTolerance * kRitzTolerance * max_entry * max_entry);
  }

  struct RitzCheck {
    float residual;  // the maximum residual in A, divided by max_entry; infinite if inverse iteration failed
    float threshold, coupling;
  };

  // Inverse iteration from the start vectors in `workspace`. Each shift is just above its eigenvalue, so that all
  // members of a cluster are amplified equally, and increases on a retry.
  __device__ __forceinline__ RitzCheck find_vectors() const {
    float coupling = 0;
    bool is_converged = false;
#pragma unroll 1
    for (int attempt = 0; attempt < 6 && !is_converged; ++attempt) {
      coupling = factor_shifted((7e-7f + 3e-7f * attempt) * max_entry);
#pragma unroll 1
      for (int solve = 0; solve < 2 && lane_id() < m; ++solve) solve_shifted(lane_id(), 1e-6f * max_entry);
      __syncwarp();
#pragma unroll 1
      for (int repeat = 0; repeat < 4 && !is_converged; ++repeat) is_converged = orthonormalize();
      is_converged &= are_residuals_small();
      __syncwarp();
    }
    const float residual = warp_max(fabsf(beta[k] * get_vector(get_lane_vector())[k - 1]));
    return {is_converged ? residual * fast_reciprocal(max_entry) : INFINITY, get_threshold(), coupling};
  }
};

}  // namespace pft3a::cuda
