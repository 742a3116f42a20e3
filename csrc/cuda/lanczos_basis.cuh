// A MatrixSpace's memory layout, and its orthonormal Lanczos basis.
#pragma once
#include "cuda/lanczos.cuh"
#include "cuda/matrix_tile.cuh"

namespace pft3a::cuda {

// Shared memory holds this struct, then part of the matrix tile, then as many basis vectors as fit.
template <int D, int BLOCKS> struct LanczosShared : LanczosState<D> {
  static constexpr int kRitzFloats = D <= 256 ? 2600 : kWarps * D;  // five eigenpairs of a full-size T for D <= 256
  alignas(16) float recent[2][D];                                   // basis vector i is also at [i & 1]
  float saved_vector[D];                                            // the next Lanczos vector, during a probe
  union {
    float partial[kWarps][D];
    float ritz[kRitzFloats];  // Tridiagonal::workspace, if it fits
  };
  ProductExchange<D, BLOCKS> exchange;
  float removed_squared[kWarps];

  static constexpr size_t get_fixed_bytes() {
    return sizeof(LanczosShared) + MatrixTile<D, BLOCKS>::kSharedFloat4Count * sizeof(float4);
  }
  static constexpr int kMinSharedVectors = D <= 512 ? 2 * kWarps : 0;
};

// Global scratch holds two product vectors, then each block's remaining basis vectors and Tridiagonal::workspace.
PFT3A_HOST_DEVICE size_t count_scratch_floats(size_t padded_size) {
  return (padded_size + 1) * padded_size + 2 * kMaxDirections * Tridiagonal::compute_stride(padded_size);
}

// Calls body(row) for this thread's rows of a vector.
template <int D, class Body> __device__ __forceinline__ void for_each_thread_row(Body body) {
#pragma unroll
  for (int first = 0; first < D; first += kThreads)
    if (D >= kThreads || threadIdx.x < D) body(first + int(threadIdx.x));
}

template <int D, int BLOCKS> class LanczosBasis {
 public:
  using Shared = LanczosShared<D, BLOCKS>;

  __device__ __forceinline__ LanczosBasis(const EigenProblem& problem) : problem_(problem) {}

  __device__ static Shared& get_shared() { return *get_dynamic_shared<Shared>(); }

  // Aligned groups of kPackSize vectors are contiguous.
  __device__ float* get_vector(int i) const {
    return (i < count_shared_vectors() ? get_shared_basis() : get_global_basis()) + i * D;
  }

  __device__ float* get_ritz_workspace(int k) const {
    const bool fits_in_shared = D <= 64 || 2 * problem_.m * Tridiagonal::compute_stride(k) <= Shared::kRitzFloats;
    return fits_in_shared ? get_shared().ritz : get_global_basis() + (D + 1) * D;
  }

  __device__ __forceinline__ void set_entry(int k, int row, float x) const {
    get_shared().recent[k & 1][row] = x;
    if (k < count_shared_vectors())
      get_shared_basis()[k * D + row] = x;
    else
      get_global_basis()[k * D + row] = x;
  }

  // Given w = A q[k-1] - beta[k-1] q[k-2], computes alpha[k-1], beta[k] and q[k], orthogonal to all previous vectors.
  // If `w` vanishes, q[k] is a random direction and beta[k] is zero.
  __device__ __forceinline__ LanczosCoefficients append_vector(WarpVector<D> w, int k, int size, unsigned seed) const {
    Shared& state = get_shared();
    const auto load_leading_vector = [&](int i) {
      return WarpVector<D>::load(Shared::kMinSharedVectors ? get_shared_basis() + i * D : get_vector(i));
    };
    LanczosCoefficients step{};
    bool has_restarted = false;
#pragma unroll 1
    for (int pass = 0;; ++pass) {
      // Every warp removes the component along q[k-1], then those along its subset of the basis.
      WarpVector<D> remainder = WarpVector<D>::load(state.recent[~k & 1]);
      WarpVector<D> p;
      WarpVector<D> q;
      if (warp_id() < k) p = load_leading_vector(warp_id());
      if (warp_id() + kWarps < k) q = load_leading_vector(warp_id() + kWarps);
      const float alpha = w.dot(remainder);
      if (pass == 0) step.alpha = alpha;
      w.subtract_scaled(alpha, remainder);
      const float norm_squared = w.dot(w);
      float removed_squared = 0;
      remainder = warp_id() == 0 ? w : WarpVector<D>{};
      const auto remove_pair = [&] {
        const float overlap_p = w.dot(p);
        const float overlap_q = w.dot(q);
        remainder.subtract_scaled(overlap_p, p);
        remainder.subtract_scaled(overlap_q, q);
        removed_squared += overlap_p * overlap_p + overlap_q * overlap_q;
      };
      remove_pair();
#pragma unroll 1
      for (int first = 2 * kWarps; first < k; first += 2 * kWarps) {
        const int i = first + warp_id();
        q = {};
        p = {};
        if (i < k) p = WarpVector<D>::load(get_vector(i));
        if (i + kWarps < k) q = WarpVector<D>::load(get_vector(i + kWarps));
        remove_pair();
      }
      remainder.store(state.partial[warp_id()]);
      if (lane_id() == 0) state.removed_squared[warp_id()] = removed_squared;
      __syncthreads();

      removed_squared = sum_over_warps([&](int warp) { return state.removed_squared[warp]; });
      const OrthogonalizationPass result(norm_squared, removed_squared, pass, k == size);
      step.beta = has_restarted || k == size ? 0.f : (norm_squared - removed_squared) * result.scale;
      for_each_thread_row<D>([&](int row) {
        float x = result.scale * sum_over_warps([&](int warp) { return state.partial[warp][row]; });
        if (result.has_vanished) x = row < size ? hash_to_uniform(row, 16 * seed + pass) : 0.f;
        set_entry(k, row, x);
      });
      __syncthreads();
      if (result.is_accepted) return step;
      has_restarted |= result.has_vanished;
      w = WarpVector<D>::load(state.recent[k & 1]);
    }
  }

 protected:
  const EigenProblem& problem_;

 private:
  template <class Term> __device__ __forceinline__ static float sum_over_warps(Term x) {
    static_assert(kWarps == 8);
    return ((x(0) + x(1)) + (x(2) + x(3))) + ((x(4) + x(5)) + (x(6) + x(7)));
  }

  __device__ static float* get_shared_basis() {
    return get_dynamic_shared<float>() + Shared::get_fixed_bytes() / sizeof(float);
  }
  __device__ int count_shared_vectors() const {
    return (problem_.shared_bytes - Shared::get_fixed_bytes()) / (kPackSize * D * sizeof(float)) * kPackSize;
  }
  __device__ float* get_global_basis() const {
    return problem_.scratch + 2 * D + (BLOCKS > 1 ? blockIdx.x : 0) * count_scratch_floats(D);
  }
};

}  // namespace pft3a::cuda
