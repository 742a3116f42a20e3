// The Lanczos Space of a stored matrix. Each warp holds whole vectors in its registers.
#pragma once
#include "cuda/lanczos_basis.cuh"

namespace pft3a::cuda {

// D is at least the problem's size.
template <int D, int BLOCKS> class MatrixSpace : public LanczosBasis<D, BLOCKS> {
  using Basis = LanczosBasis<D, BLOCKS>;
  using Tile = MatrixTile<D, BLOCKS>;

 public:
  using Basis::get_shared;

  __device__ __forceinline__ static void solve(const EigenProblem& problem, int size) {
    get_shared().exchange.open(problem);
    MatrixSpace space(problem, size);
    const EigenStatus status = Lanczos(problem, space, size).iterate();
    if (should_write_vectors()) problem.write_status(status, size, max(space.gather_count_ - 1, 0));
    get_shared().exchange.close(problem);
  }

  __device__ static bool should_write_vectors() { return BLOCKS == 1 || blockIdx.x == 0; }
  __device__ static int get_first_row() { return threadIdx.x; }
  __device__ static int get_row_step() { return kThreads; }
  __device__ static int get_stride() { return D; }
  __device__ static bool is_full(int) { return false; }

  // The start vector is random, with each entry scaled by the square root of its row's magnitude.
  __device__ __forceinline__ bool initialize() {
    auto& state = get_shared();
    for_each_thread_row<D>([&](int row) {
      const float magnitude = row < size_ ? problem_.matrix.magnitudes[row] : 0.f;
      state.recent[1][row] = magnitude;
      state.partial[0][row] = hash_to_uniform(row, 0) * sqrtf(magnitude) * 0x1p-8f;  // the square cannot overflow
    });
    state.clear();
    __syncthreads();
    const double magnitude_sum = WarpVector<D>::load(state.recent[1]).template sum<double>();
    const auto start_vector = WarpVector<D>::load(state.partial[0]);
    const float start_norm_squared = start_vector.dot(start_vector);
    if (threadIdx.x == 0) state.set_scale(magnitude_sum);
    for_each_thread_row<D>([&](int row) {
      Basis::set_entry(0, row,
                       start_norm_squared > 1e-30f ? state.partial[0][row] * fast_rsqrt(start_norm_squared) : row == 0);
    });
    __syncthreads();
    const float frobenius_squared = all_gather(tile_.scale_by(state.scale)).template sum<float>();
    if (threadIdx.x == 0) state.frobenius_squared = frobenius_squared;
    return is_finite(magnitude_sum);  // an early return would raise the main loop's register use
  }

  __device__ __forceinline__ LanczosCoefficients extend_basis(int k, float beta, bool is_random, bool is_probing) {
    auto& state = get_shared();
    WarpVector<D> w;  // if it stays zero, append_vector generates a random vector
    if (!is_random) {
      const float previous_term = beta * state.recent[k & 1][Tile::get_result_row()];
      w = all_gather(tile_.multiply(state.recent[~k & 1]) - previous_term);
      if (is_probing) {
        const auto r = WarpVector<D>::load(state.saved_vector);
        w.subtract_scaled(-state.ritz_check.coupling * r.dot(WarpVector<D>::load(state.recent[~k & 1])), r);
      }
    }
    return Basis::append_vector(w, k, size_, 2 * gather_count_ + is_random);
  }

  __device__ __forceinline__ void save_vector(int k) const {
    for_each_thread_row<D>([&](int row) { get_shared().saved_vector[row] = get_shared().recent[k & 1][row]; });
    __syncthreads();
  }

  __device__ __forceinline__ void restore_vector(int k) const {
    for_each_thread_row<D>([&](int row) {
      Basis::set_entry(k, row, get_shared().saved_vector[row]);
      get_shared().recent[~k & 1][row] = Basis::get_vector(k - 1)[row];
    });
    __syncthreads();
  }

 private:
  using Basis::problem_;

  __device__ __forceinline__ MatrixSpace(const EigenProblem& problem, int size)
      : Basis(problem), size_(size), tile_(problem.matrix, size, reinterpret_cast<float4*>(&get_shared() + 1)) {}

  __device__ __forceinline__ WarpVector<D> all_gather(float row_value) {
    return get_shared().exchange.all_gather(problem_, row_value, gather_count_++);
  }

  const int size_;
  Tile tile_;
  int gather_count_ = 0;
};

}  // namespace pft3a::cuda
