// The inputs and outputs of the eigensolvers.
#pragma once
#include "cuda/stages.cuh"
#include "cuda/vectors.cuh"

namespace pft3a::cuda {

struct EigenProblem {
  CompactMatrix matrix;
  Eigenpairs pairs;
  int m;
  float* scratch;
  int shared_bytes;
  int max_single_block_size;  // larger sizes take kSolverBlocks blocks
  bool is_clustered;          // whether those blocks form a Hopper cluster or a cooperative grid

  // Returns the size of the leading submatrix that contains all nonzero entries, at least `m`.
  __device__ int get_size() const { return max(*matrix.nonzero_count, m); }

  // The magnitudes add up to at least the matrix's norm, and to its trace if it is semidefinite. The solvers divide by
  // that sum, so that no square leaves float32's range.
  __device__ static float compute_scale(double magnitude_sum) { return magnitude_sum > 1e-38 ? 1 / magnitude_sum : 0; }

  __device__ void write_eigenvalue(int rank, float scaled, float scale) const {
    pairs.values[rank] = scale == 0 || (matrix.is_semidefinite && scaled < 0) ? 0.f : scaled / scale;
  }

  __device__ float* get_vector_row(int row) const { return pairs.vectors + matrix.columns[row] * m; }

  // Writes `status` and zeroes the rows from `size` on; on failure, fills the outputs with NaN. Called by a whole
  // block, after the eigenpairs are written.
  __device__ void write_status(EigenStatus status, int size, int iterations) const {
    __syncthreads();
    const bool has_failed = status != kConverged;
    for (int row = (has_failed ? 0 : size) + threadIdx.x; row < matrix.d; row += kThreads) {
      float* entries = get_vector_row(row);
      for (int j = 0; j < m; ++j) entries[j] = has_failed ? NAN : 0.f;
    }
    if (has_failed && int(threadIdx.x) < m) pairs.values[threadIdx.x] = NAN;
    if (threadIdx.x == 0) {
      pairs.status[0] = status;
      pairs.status[1] = iterations;
    }
  }
};

}  // namespace pft3a::cuda
