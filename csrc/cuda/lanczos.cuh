// The top eigenpairs of a symmetric matrix A, by Lanczos with full reorthogonalization.
//
// A small residual does not prove that the eigenpairs are the top ones: a Krylov space contains one copy of a repeated
// eigenvalue. Let B be the block of A outside that space, r the next Lanczos vector, and x a threshold just above the
// last returned eigenvalue. By the Schur complement, A has no more eigenvalues above x than T has if
//
//   B + c r r^T < x,   where c = -beta^2 / (last pivot of T - x).
//
// A small remaining trace or Frobenius norm of B proves this. With a slowly decaying spectrum neither is small, and a
// randomized Probe tests it instead. If the probe finds an eigenvalue, the iteration continues, at worst to A's size.
#pragma once
#include "cuda/eigen_problem.cuh"
#include "cuda/tridiagonal.cuh"

namespace pft3a::cuda {

// The entries that a step adds to T.
struct LanczosCoefficients {
  float alpha, beta;
};

// Each block's shared-memory state of an iteration with up to LENGTH basis vectors.
template <int LENGTH> struct alignas(16) LanczosState {
  float alpha[LENGTH], beta[LENGTH + 4];
  float theta[kMaxDirections];
  Tridiagonal::RitzCheck ritz_check;
  float scale, trace, frobenius_squared;  // rarely read, so kept out of registers

  __device__ void clear() {
    for (int i = threadIdx.x; i < LENGTH; i += kThreads) {
      alpha[i] = kPaddingDiagonal;
      beta[i + 1] = 0;
    }
    if (threadIdx.x == 0) beta[0] = 0;
  }
  __device__ void set_scale(double magnitude_sum) {
    scale = EigenProblem::compute_scale(magnitude_sum);
    trace = magnitude_sum * scale;
  }
};

// The result of one pass of orthogonalizing w against the basis, from |w|^2 and the squared norm of the removed part.
struct OrthogonalizationPass {
  bool has_vanished;  // w is numerically zero, so the next pass starts from a random vector
  bool is_accepted;   // false if cancellation was large, and the pass must be repeated
  float scale;        // normalizes w if the pass is accepted

  __device__ OrthogonalizationPass(float norm_squared, float removed_squared, int index, bool is_basis_complete)
      : has_vanished(norm_squared <= 1e-20f),
        is_accepted((!has_vanished && removed_squared <= 0.25f * norm_squared) || is_basis_complete || index == 9),
        scale(is_accepted ? fast_rsqrt(norm_squared - removed_squared) : 1.f) {}
};

// A second Lanczos iteration, on B + c r r^T, from a random vector q. Its unit vectors are p_j(B + c r r^T) q, for
// polynomials p_j that grow above its Ritz values. So an eigenvector at or above the threshold x has a component of at
// most 1 / p_j(x) in q. In n dimensions, that has a probability of about sqrt(n) / p_j(x).
struct Probe {
  static constexpr float kMissProbability = 1e-6f;
  enum Outcome { kUndecided, kNoEigenvalueAbove, kEigenvalueAbove };

  int start = 0;            // the size of T; zero while no probe is active
  float value = 1;          // p_j(x)
  float previous_term = 0;  // beta_j p_{j-1}(x)

  __device__ Outcome advance(LanczosCoefficients step, float threshold, int size) {
    const float next_times_beta = (threshold - step.alpha) * value - previous_term;
    if (!(next_times_beta > 0)) return kEigenvalueAbove;  // a Ritz value has reached the threshold
    if (next_times_beta * kMissProbability * fast_rsqrt(size) >= step.beta) return kNoEigenvalueAbove;
    previous_term = step.beta * value;
    value = next_times_beta * fast_reciprocal(step.beta);
    return kUndecided;
  }
};

// Every thread holds the same scalars, and so takes the same branches. A Space holds the basis q and multiplies by A:
//
//   initialize()    sets the LanczosState's scalars and q[0], and returns whether A is finite
//   extend_basis(k, beta, is_random, is_probing)
//                   computes q[k] from A q[k-1] - beta q[k-2], where a probe adds c r r^T to A. If `is_random` is set
//                   or that vector vanishes, q[k] is random and the returned beta is zero
//   save_vector(k), restore_vector(k)
//                   copy q[k] to r, and back
template <class Space> class Lanczos {
 public:
  __device__ __forceinline__ Lanczos(const EigenProblem& problem, Space& space, int size)
      : problem_(problem), space_(space), size_(size) {}

  __device__ __forceinline__ EigenStatus iterate() {
    auto& state = Space::get_shared();
    if (!space_.initialize()) return kNotFinite;
    int next_check = ceil_div(2 * problem_.m + 6, kPackSize) * kPackSize;
    int next_probe = 0;
    float beta = 0;
    bool needs_random_vector = false;
    for (;;) {
      k_ += !needs_random_vector;
      if (Space::is_full(k_)) return kNotConverged;
      const LanczosCoefficients step = space_.extend_basis(k_, beta, needs_random_vector, probe_.start);
      beta = step.beta;

      if (needs_random_vector) {
        needs_random_vector = false;
      } else if (probe_.start) {
        const Probe::Outcome outcome = probe_.advance(step, state.ritz_check.threshold, size_);
        if (outcome == Probe::kNoEigenvalueAbove) return kConverged;
        if (outcome == Probe::kEigenvalueAbove) {  // discards the probe's vectors
          k_ = probe_.start;
          probe_.start = 0;
          space_.restore_vector(k_);
          beta = state.beta[k_];
        }
      } else {
        if (threadIdx.x == 0) {
          state.alpha[k_ - 1] = step.alpha;
          state.beta[k_] = step.beta;
        }
        if (k_ < min(next_check, size_)) continue;
        const auto [t, remainder_bound] = find_ritz_pairs();
        const Tridiagonal::RitzCheck ritz_check = state.ritz_check;
        const bool is_accurate = ritz_check.residual <= kLanczosTolerance;
        const bool is_certified = remainder_bound + ritz_check.coupling < ritz_check.threshold;
        next_check = k_ + choose_check_interval(ritz_check.residual);
        if (is_accurate && (is_certified || k_ >= next_probe)) {
          write_eigenpairs(t);
          if (is_certified) return kConverged;
          probe_ = {k_};
          space_.save_vector(k_);
          needs_random_vector = true;
          next_probe = k_ + k_ / 2;
        }
        if (k_ == size_) return kNotConverged;
      }
    }
  }

 private:
  struct RitzResult {
    Tridiagonal t;
    float remainder_bound;  // an upper bound on B's eigenvalues
  };

  // Computes T's top eigenpairs and their RitzCheck, and stores both.
  __device__ __forceinline__ RitzResult find_ritz_pairs() const {
    auto& state = Space::get_shared();
    const int m = problem_.m;
    __syncthreads();
    float partial_trace = 0;
    float partial_frobenius_squared = 0;
    float max_entry = 0.3f / space_.get_stride();
#pragma unroll 1
    for (int i = lane_id(); i < k_; i += 32) {
      partial_trace += state.alpha[i];
      partial_frobenius_squared += state.alpha[i] * state.alpha[i] + 2 * state.beta[i + 1] * state.beta[i + 1];
      max_entry = fmaxf(max_entry, fmaxf(fabsf(state.alpha[i]), state.beta[i + 1]));
    }
    // The part of A that T does not account for, with a margin for rounding.
    const float remaining_trace = state.trace * (1 + 1e-6f) - warp_sum(partial_trace);
    const float remaining_frobenius_squared =
        state.frobenius_squared * (1 + 4e-6f) - warp_sum(partial_frobenius_squared);
    const float bound = fminf(problem_.matrix.is_semidefinite ? remaining_trace : INFINITY,
                              sqrtf(fmaxf(remaining_frobenius_squared, 0.f)));
    const Tridiagonal t{
        state.alpha, state.beta, k_, m, warp_max(max_entry), state.theta, space_.get_ritz_workspace(k_)};

#pragma unroll 1
    for (int j = warp_id(); j < m; j += kWarps) {
      const float theta = t.find_eigenvalue(j, problem_.matrix.is_semidefinite);
      if (lane_id() == 0) state.theta[j] = theta;
    }
#pragma unroll 1
    for (int j = kWarps - 1 - warp_id(); j < m; j += kWarps)  // in reverse, so that idle warps go first
#pragma unroll 1
      for (int i = lane_id(); i < Tridiagonal::compute_stride(k_); i += 32)
        t.get_vector(j)[i] = i < k_ ? hash_to_uniform(i * m + j, k_) : 0.f;
    __syncthreads();
    if (warp_id() == 0) {
      const Tridiagonal::RitzCheck ritz_check = t.find_vectors();
      if (lane_id() == 0) state.ritz_check = ritz_check;
    }
    __syncthreads();
    return {t, k_ < size_ ? bound : -INFINITY};
  }

  // A check costs as much as several steps, so the interval grows with `residual`.
  __device__ int choose_check_interval(float residual) const {
    const int pack_count = residual > 3e-3f ? 3 : residual > 1e-4f ? 2 : 1;
    return kPackSize * (min(pack_count, k_ / kPackSize) + k_ / 128);
  }

  // The eigenvectors of A are the basis times the eigenvectors of T.
  __device__ __forceinline__ void write_eigenpairs(const Tridiagonal& t) const {
    constexpr int kUnrollCount = 3;  // a larger value would spill the matrix tile's registers
    if (!Space::should_write_vectors()) return;
    if (const int j = Space::get_first_row(); j < t.m)
      problem_.write_eigenvalue(j, t.theta[j], Space::get_shared().scale);
#pragma unroll 1
    for (int row = Space::get_first_row(); row < size_; row += Space::get_row_step()) {
      float* entries = problem_.get_vector_row(row);
#pragma unroll 1
      for (int first_direction = 0; first_direction < t.m; first_direction += kUnrollCount) {
        float sums[kUnrollCount] = {};
#pragma unroll 1
        for (int first = 0; first < k_; first += kPackSize) {
          const float* vectors = space_.get_vector(first);
          FloatPack q;
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) q[i] = first + i < k_ ? vectors[i * space_.get_stride() + row] : 0.f;
#pragma unroll
          for (int j = 0; j < kUnrollCount; ++j) {
            const FloatPack weights = FloatPack::view_at(t.get_vector(min(first_direction + j, t.m - 1)) + first);
#pragma unroll
            for (int i = 0; i < kPackSize; ++i) sums[j] += q[i] * weights[i];
          }
        }
#pragma unroll
        for (int j = 0; j < kUnrollCount; ++j)
          if (first_direction + j < t.m) entries[first_direction + j] = sums[j];
      }
    }
  }

  const EigenProblem& problem_;
  Space& space_;
  const int size_;
  int k_ = 0;  // basis vector k_ is the next to be multiplied
  Probe probe_;
};

}  // namespace pft3a::cuda
