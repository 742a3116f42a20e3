// With v_j the vectors and g_j their gradients, the matrix's gradient is the symmetric part of sum_j x_j v_j^T, where
//
//   x_j = grad_values[j] v_j + sum over i != j of v_i (v_i . g_j) / (value_j - value_i).
//
// The terms of the vectors that were not returned add up to one solve with value_j - matrix, outside the span of the
// returned ones. There that operator is positive definite, so conjugate gradients apply. Tied eigenvalues add no term.
#include <algorithm>

#include "cuda/elements.cuh"

namespace pft3a::cuda {
namespace {

constexpr float kTieWidth = 1e-6f;  // relative to the matrix's largest entry or eigenvalue
constexpr float kResidualReduction = 1e-6f;
constexpr int kMaxIterations = 3000;  // enough for any eigenvalue gap that float32 resolves

// One block's conjugate gradient solver. Thread i < d holds entry i of each vector; the other threads hold zeros.
struct Solver {
  const float *matrix, *vectors;
  int d, k;

  __device__ bool has_entry() const { return int(threadIdx.x) < d; }
  __device__ float get_vector_entry(int j) const { return has_entry() ? vectors[threadIdx.x * k + j] : 0.f; }

  __device__ static float dot(float x, float y) {
    __shared__ float staging[32];
    return block_sum(x * y, staging);
  }

  __device__ static float compute_max_abs(float x) {
    __shared__ float staging[32];
    return block_max(fabsf(x), staging);
  }

  // The matrix is symmetric, so a thread reads a column. Groups of `width` threads partition the rows.
  template <class Visit> __device__ void for_each_thread_entry(Visit visit) const {
    const int width = ceil_div(d, 32) * 32;
    const int column = threadIdx.x % width;
#pragma unroll 8
    for (int row = column < d ? threadIdx.x / width : d; row < d; row += blockDim.x / width)
      visit(row, matrix[row * d + column]);
  }

  __device__ float multiply(float x, float scale) const {
    __shared__ float shared_vector[kMaxMatrixSize], layers[kMaxMatrixSize];
    shared_vector[threadIdx.x] = x;
    __syncthreads();
    float sum = 0;
    for_each_thread_entry([&](int row, float entry) { sum = fmaf(scale * entry, shared_vector[row], sum); });
    layers[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    for (int i = threadIdx.x; has_entry() && i < int(blockDim.x); i += ceil_div(d, 32) * 32) sum += layers[i];
    return sum;
  }

  // The sum of get_weight(i, v_i . x) v_i over the returned vectors.
  template <class GetWeight> __device__ float combine_eigenvectors(float x, GetWeight get_weight) const {
    __shared__ float shared_vector[kMaxMatrixSize], weights[kMaxDirections];
    shared_vector[threadIdx.x] = x;
    __syncthreads();
    for (int i = warp_id(); i < k; i += blockDim.x / 32) {
      float overlap = 0;
      for (int row = lane_id(); row < d; row += 32) overlap += vectors[row * k + i] * shared_vector[row];
      overlap = warp_sum(overlap);
      if (lane_id() == 0) weights[i] = get_weight(i, overlap);
    }
    __syncthreads();
    float sum = 0;
    for (int i = 0; i < k; ++i) sum += weights[i] * get_vector_entry(i);
    return sum;
  }

  __device__ float project_out_span(float x) const {
    return x - combine_eigenvectors(x, [](int, float overlap) { return overlap; });
  }

  // Solves (shift - scale matrix) y = b outside the span, for b of about unit size.
  __device__ float solve(float b, float shift, float scale) const {
    float y = 0;
    float residual = project_out_span(project_out_span(b));
    float direction = residual;
    float residual_squared = dot(residual, residual);
    const float tolerance_squared = fmaxf(kResidualReduction * kResidualReduction * residual_squared, 1e-20f);
    for (int iteration = 0; iteration < kMaxIterations && residual_squared > tolerance_squared; ++iteration) {
      const float product = shift * direction - multiply(direction, scale);
      const float curvature = dot(direction, product);
      if (!(curvature > kTieWidth * dot(direction, direction))) break;  // the residual is in a tied eigenspace
      const float step = residual_squared / curvature;
      const float previous_residual_squared = residual_squared;
      y += step * direction;
      residual = project_out_span(residual - step * product);
      residual_squared = dot(residual, residual);
      direction = residual + residual_squared / previous_residual_squared * direction;
    }
    return y;
  }
};

// Block j finds x_j.
__global__ void __launch_bounds__(kMaxMatrixSize) solve_kernel(TopEighBackward call, float* solutions) {
  const int d = call.vectors.rows;
  const int k = call.vectors.cols;
  const int j = blockIdx.x;
  const Solver solver{call.matrix.as<float>(), call.vectors.as<float>(), d, k};
  const float* values = call.values.as<float>();
  float matrix_scale = fmaxf(fabsf(values[0]), fabsf(values[k - 1]));
  solver.for_each_thread_entry([&](int, float entry) { matrix_scale = fmaxf(matrix_scale, fabsf(entry)); });
  matrix_scale = fmaxf(Solver::compute_max_abs(matrix_scale), 1e-37f);

  const float gradient = solver.has_entry() ? call.grad_vectors.as<float>()[threadIdx.x * k + j] : 0.f;
  const float gradient_scale = fmaxf(Solver::compute_max_abs(gradient), 1e-37f);
  const float complement_term =
      k < d ? solver.solve(gradient / gradient_scale, values[j] / matrix_scale, 1 / matrix_scale) * gradient_scale /
                  matrix_scale
            : 0.f;
  const float span_term = solver.combine_eigenvectors(gradient, [&](int i, float overlap) {
    const float gap = values[j] - values[i];
    return i == j ? call.grad_values.as<float>()[j] : fabsf(gap) <= kTieWidth * matrix_scale ? 0.f : overlap / gap;
  });
  if (solver.has_entry()) solutions[threadIdx.x * k + j] = complement_term + span_term;
}

__global__ void __launch_bounds__(kThreads)
    symmetric_product_kernel(const float* x, const float* v, int d, int k, float* product) {
  const int index = global_thread_id();
  if (index >= d * d) return;
  // Ordered, so that both triangles are bit-identical.
  const int low = min(index / d, index % d) * k;
  const int high = max(index / d, index % d) * k;
  float sum = 0;
  for (int j = 0; j < k; ++j) sum += x[low + j] * v[high + j] + x[high + j] * v[low + j];
  product[index] = sum / 2;
}

}  // namespace

void run(const TopEighBackward& call, Context& context) {
  reject_float64(call.matrix);
  const int d = call.vectors.rows;
  const int k = call.vectors.cols;
  const int width = ceil_div(d, 32) * 32;
  const int layers = std::min<int>(kMaxMatrixSize / width, ceil_div(d, 32));
  float* solutions = context.scratch<float>(d * k);
  launch(solve_kernel, k, layers * width, 0, context, call, solutions);
  launch(symmetric_product_kernel, ceil_div(d * d, kThreads), kThreads, 0, context, solutions, call.vectors.as<float>(),
         d, k, call.grad_matrix.as<float>());
}

}  // namespace pft3a::cuda
