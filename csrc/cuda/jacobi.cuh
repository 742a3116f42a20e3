// All eigenpairs of a matrix of at most 8 x 8, by Jacobi rotations: one thread per entry, and one barrier per round.
// In round r, index i is paired with i ^ r, so the seven rounds of a sweep visit every pair once.
#pragma once
#include "cuda/eigen_problem.cuh"

namespace pft3a::cuda {

constexpr int kJacobiSize = 8;
constexpr int kMaxJacobiRounds = 200;
constexpr float kNegligibleEntry = 1e-8f;  // of the scaled matrix, whose norm is at least 1 / 8

struct JacobiShared {
  using Square = float[kJacobiSize][kJacobiSize];
  Square matrix[2], vectors[2];  // double-buffered by round
};

// The rotation that zeroes entry (index, paired_index). It replaces row or column `index` by
// own_weight * itself + paired_weight * row or column `paired_index`.
struct Rotation {
  float own_weight, paired_weight;

  __device__ Rotation(const JacobiShared::Square& a, int index, int paired_index) {
    const int low = min(index, paired_index);
    const int high = max(index, paired_index);
    const float twice_entry = 2 * a[low][high];
    const float diagonal_difference = a[high][high] - a[low][low];
    const float radius_squared = fmaf(diagonal_difference, diagonal_difference, twice_entry * twice_entry);
    const float adjacent = fmaf(radius_squared, fast_rsqrt(radius_squared), fabsf(diagonal_difference));
    const float inverse = fast_rsqrt(fmaf(adjacent, adjacent, twice_entry * twice_entry));
    const bool is_negligible = fabsf(twice_entry) <= kNegligibleEntry;
    own_weight = is_negligible ? 1.f : adjacent * inverse;
    paired_weight = is_negligible                                 ? 0.f
                    : (diagonal_difference < 0) == (index == low) ? twice_entry * inverse
                                                                  : -twice_entry * inverse;
  }
};

__device__ __forceinline__ void solve_by_jacobi(const EigenProblem& problem, int size) {
  JacobiShared& shared = *get_dynamic_shared<JacobiShared>();
  const CompactMatrix& input = problem.matrix;
  const bool is_active = threadIdx.x < kJacobiSize * kJacobiSize;
  const int i = threadIdx.x / kJacobiSize % kJacobiSize;
  const int j = threadIdx.x % kJacobiSize;
  float entry = input.entries[i * input.stride + j];
  const double magnitude_sum = warp_sum<double>(input.magnitudes[j], kJacobiSize);
  if (!is_finite(magnitude_sum)) return problem.write_status(kNotFinite, size, 0);
  const float scale = EigenProblem::compute_scale(magnitude_sum);
  entry *= scale;
  if (is_active) {
    shared.matrix[0][i][j] = entry;
    shared.vectors[0][i][j] = i == j;
  }

  int round = 0;
  for (; __syncthreads_or(is_active && i != j && fabsf(entry) > kNegligibleEntry); ++round) {
    if (round == kMaxJacobiRounds) return problem.write_status(kNotConverged, size, round);
    if (!is_active) continue;
    const auto& a = shared.matrix[round & 1];
    const auto& v = shared.vectors[round & 1];
    const int distance = round % (kJacobiSize - 1) + 1;
    const int p = i ^ distance;
    const int q = j ^ distance;
    const Rotation row(a, i, p);
    const Rotation column(a, j, q);
    entry = row.own_weight * (column.own_weight * a[i][j] + column.paired_weight * a[i][q]) +
            row.paired_weight * (column.own_weight * a[p][j] + column.paired_weight * a[p][q]);
    if (j == p) entry = 0;
    shared.matrix[~round & 1][i][j] = entry;
    shared.vectors[~round & 1][i][j] = column.own_weight * v[i][j] + column.paired_weight * v[i][q];
  }

  // Renormalizes: rounding in the rotations has perturbed the vectors' norms, and with them the eigenvalues.
  const auto& v = shared.vectors[round & 1];
  float norm_squared = 0;
#pragma unroll
  for (int k = 0; k < kJacobiSize; ++k) norm_squared += v[k][j] * v[k][j];
  const float value = shared.matrix[round & 1][j][j] / norm_squared;
  int rank = 0;
#pragma unroll
  for (int k = 0; k < kJacobiSize; ++k) {
    const float other_value = __shfl_sync(kAllLanes, value, k);
    rank += k < size && (other_value > value || (other_value == value && k < j));
  }
  if (is_active && i < size && j < size && rank < problem.m) {
    problem.get_vector_row(i)[rank] = v[i][j] * fast_rsqrt(norm_squared);
    if (i == 0) problem.write_eigenvalue(rank, value, scale);
  }
  problem.write_status(kConverged, size, round);
}

}  // namespace pft3a::cuda
