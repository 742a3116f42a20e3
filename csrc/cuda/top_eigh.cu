// Chooses an eigensolver: on the host by the matrix's size, and on the device by its number of nonzero columns.
#include <algorithm>
#include <atomic>

#include "cuda/jacobi.cuh"
#include "cuda/matrix_space.cuh"

namespace pft3a::cuda {
namespace {

// Shared memory is carved out of the L1 cache, which the matrix loads also need.
constexpr size_t kMaxSharedBytes = 195 * 1024;

__global__ void __launch_bounds__(kThreads, 1) eigen_kernel(const __grid_constant__ EigenProblem problem) {
  const int size = problem.get_size();
  if (size > 512) return MatrixSpace<1024, kSolverBlocks>::solve(problem, size);
  if (size > 256) return MatrixSpace<512, kSolverBlocks>::solve(problem, size);
  if (size > problem.max_single_block_size) return MatrixSpace<256, kSolverBlocks>::solve(problem, size);
  if (blockIdx.x > 0) return;
  if (size > 128) return MatrixSpace<256, 1>::solve(problem, size);
  if (size > 64) return MatrixSpace<128, 1>::solve(problem, size);
  if (size > kJacobiSize) return MatrixSpace<64, 1>::solve(problem, size);
  solve_by_jacobi(problem, size);
}

// Writes the padded symmetric part, one warp per row. Zero rows are not moved: in an indefinite matrix, zero may be a
// top eigenvalue.
__global__ void __launch_bounds__(kThreads) pad_kernel(const float* matrix, CompactMatrix output) {
  const int row = blockIdx.x * kWarps + warp_id();
  float max_entry = 0;
  float nan_flag = 0;
#pragma unroll 4
  for (int column = lane_id(); column < output.stride; column += 32) {
    const bool is_in_bounds = row < output.d && column < output.d;
    const float entry =
        is_in_bounds ? 0.5f * matrix[row * output.d + column] + 0.5f * matrix[column * output.d + row] : 0.f;
    output.entries[row * output.stride + column] = entry;
    max_entry = fmaxf(max_entry, fabsf(entry));
    nan_flag = fmaf(entry, 0.f, nan_flag);  // NaN unless every entry is finite
  }
  max_entry = warp_max(max_entry) + warp_sum(nan_flag);
  if (lane_id() == 0) {
    output.magnitudes[row] = max_entry;
    output.columns[row] = row;
  }
  if (global_thread_id() == 0) *output.nonzero_count = output.d;
}

template <int D, int BLOCKS>
constexpr size_t count_shared_bytes(int shared_vector_count = LanczosShared<D, BLOCKS>::kMinSharedVectors) {
  return LanczosShared<D, BLOCKS>::get_fixed_bytes() + shared_vector_count * D * sizeof(float);
}

static_assert(std::max({count_shared_bytes<128, 1>(), count_shared_bytes<256, kSolverBlocks>(),
                        count_shared_bytes<512, kSolverBlocks>(), count_shared_bytes<1024, kSolverBlocks>()}) <=
                  64 * 1024,
              "Turing's limit");
static_assert(count_shared_bytes<256, 1>() <= 99 * 1024, "the minimum limit of GPUs after Turing");

// Returns D of the largest solver that may run.
int compute_padded_size(int d) { return std::max(round_up_to_power_of_two(d, kMaxMatrixSize), 64); }

size_t choose_shared_bytes(int size) {
  size_t requested = kMaxSharedBytes;
  if (size == 64) requested = count_shared_bytes<64, 1>(64);
  if (size == 128) requested = count_shared_bytes<128, 1>(128);
  return std::min<size_t>(requested, get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
}

// True if the kernel was compiled for Hopper, and the device or MIG partition can hold a cluster.
bool supports_clusters() {
  if (get_device_attribute(cudaDevAttrComputeCapabilityMajor) != 9) return false;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, eigen_kernel));
  return attributes.ptxVersion == 90 &&
         can_launch_cluster(eigen_kernel, kSolverBlocks, kThreads, choose_shared_bytes(256));
}

std::atomic<bool> uses_clusters[128];  // by device, whose index torch keeps in an int8

}  // namespace

bool use_clusters(int device, bool enabled) {
  const DeviceGuard guard(device);
  const bool is_enabled = enabled && supports_clusters();
  uses_clusters[get_current_device()] = is_enabled;
  return is_enabled;
}

EigenPlan::EigenPlan(int d, int m, bool is_semidefinite, Workspace& workspace) : m(m) {
  const int stride = ceil_div(d, 64) * 64;
  const int size = compute_padded_size(d);
  matrix = {d,
            stride,
            is_semidefinite,
            workspace.take<float>(stride * stride),
            workspace.take<float>(stride),
            workspace.take<int>(stride),
            workspace.take<int>(1)};
  scratch = workspace.take<float>(2 * size + (size > 128 ? kSolverBlocks : 1) * count_scratch_floats(size));
}

void compute_top_eigenpairs(const EigenPlan& plan, const Eigenpairs& pairs, Context& context) {
  const int size = compute_padded_size(plan.matrix.d);
  const size_t bytes = choose_shared_bytes(size);
  // At 256 x 256 a cluster is faster than one block, and a cooperative grid is slower.
  const bool is_clustered = (size == 256 || size == 512) && uses_clusters[get_current_device()];
  const int max_single_block_size = is_clustered || bytes < count_shared_bytes<256, 1>() ? 128 : 256;
  const EigenProblem problem{plan.matrix, pairs, plan.m, plan.scratch, int(bytes), max_single_block_size, is_clustered};
  if (size <= max_single_block_size)
    launch(eigen_kernel, 1, kThreads, bytes, context, problem);
  else if (is_clustered)
    launch<Blocks::kCluster>(eigen_kernel, kSolverBlocks, kThreads, bytes, context, problem);
  else
    launch<Blocks::kCooperative>(eigen_kernel, kSolverBlocks, kThreads, bytes, context, problem);
}

void run(const TopEigh& call, Context& context) {
  reject_float64(call.matrix);
  const auto plan = Workspace::divide(
      context, [&](Workspace& workspace) { return EigenPlan(call.matrix.rows, call.values.rows, false, workspace); });
  launch(pad_kernel, plan.matrix.stride / kWarps, kThreads, 0, context, call.matrix.as<float>(), plan.matrix);
  compute_top_eigenpairs(plan, {call.values.as<float>(), call.vectors.as<float>(), call.status.as<int>()}, context);
}

}  // namespace pft3a::cuda
