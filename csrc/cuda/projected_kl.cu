// The two sets' moments along each direction, and from them the KL, its slopes and the loss.
//
// Each block sums its rows in double, relative to each set's pivot. The last block to finish reduces the partial sums,
// in an order that does not depend on which block that is.
#include <algorithm>

#include "cuda/pivots.cuh"

namespace pft3a::cuda {
namespace {

// The tile of the projection that one warp computes.
constexpr int kWarpRows = 4;
constexpr int kWarpDirections = 32 / kWarpRows;

__device__ __forceinline__ void accumulate_row(SetSums& sums, int group, double u, float entropy) {
#pragma unroll
  for (int set = 0; set < 2; ++set)
    if (group == set) {
      sums.fields[SetSums::kCount + set] += 1;
      sums.fields[SetSums::kSum + set] += u;
      sums.fields[SetSums::kSquares + set] += u * u;
      sums.fields[SetSums::kEntropy] += entropy;
    }
}

// Lane l holds the sums of this block's direction l % DIRECTIONS. Returns whether this block is the last to store.
template <int DIRECTIONS> __device__ __forceinline__ bool store_block_sums(const AlignmentPlan& plan, SetSums local) {
  static_assert(DIRECTIONS * SetSums::kFields <= kThreads);
  __shared__ SetSums warp_sums[kWarps][DIRECTIONS];
#pragma unroll
  for (int field = 0; field < SetSums::kFields; ++field)
#pragma unroll
    for (int offset = 16; offset >= DIRECTIONS; offset /= 2)
      local.fields[field] += __shfl_xor_sync(kAllLanes, local.fields[field], offset);
  if (lane_id() < DIRECTIONS) warp_sums[warp_id()][lane_id()] = local;
  __syncthreads();
  const int slot = threadIdx.x / SetSums::kFields;
  const int field = threadIdx.x % SetSums::kFields;
  const int direction = blockIdx.y * DIRECTIONS + slot;
  if (slot < DIRECTIONS && direction < plan.m) {
    double total = 0;
    for (int warp = 0; warp < kWarps; ++warp) total += warp_sums[warp][slot].fields[field];
    *plan.get_partial_sum(blockIdx.x, direction, field) = total;
    __threadfence();
  }
  __syncthreads();
  bool is_last_block = false;
  if (threadIdx.x == 0) {
    is_last_block = atomicAdd(plan.pivots.finished_blocks, 1u) == gridDim.x * gridDim.y - 1;
    __threadfence();
  }
  return __syncthreads_or(is_last_block);
}

// Reduces the sums of the first `blocks` blocks on `plan.width` lanes. For direction >= m, both sets are empty.
__device__ __forceinline__ SetSums sum_blocks(const AlignmentPlan& plan, int direction, int blocks) {
  constexpr int kLoadBatchSize = 2;
  const int end = direction < plan.m ? blocks : 0;
  SetSums sums{};
  for (int first = threadIdx.x & (plan.width - 1); first < end; first += kLoadBatchSize * plan.width) {
    SetSums parts[kLoadBatchSize];
#pragma unroll
    for (int i = 0; i < kLoadBatchSize * SetSums::kFields; ++i) {
      const int part = i / SetSums::kFields;
      const int field = i % SetSums::kFields;
      const int block = first + part * plan.width;
      parts[part].fields[field] = block < end ? __ldcg(plan.get_partial_sum(block, direction, field)) : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoadBatchSize * SetSums::kFields; ++i)
      sums.fields[i % SetSums::kFields] += parts[i / SetSums::kFields].fields[i % SetSums::kFields];
  }
  warp_sum_all(sums.fields, plan.width);
  return sums;
}

__device__ __forceinline__ Gaussian fit_gaussian(const SetSums& sums, Group set) {
  const double* fields = sums.fields + set;
  return Gaussian::from_sums(fields[SetSums::kCount], fields[SetSums::kSum], fields[SetSums::kSquares]);
}

// Without a basis, the maximum source variance replaces the top eigenvalue. Stores the totals as block 0's sums.
__device__ __forceinline__ float compute_max_variance(const AlignmentPlan& plan) {
  __shared__ float staging[kWarps];
  float max_variance = 0;
  for (int first = 0; first < plan.m; first += kThreads / plan.width) {
    const int direction = first + threadIdx.x / plan.width;
    const SetSums sums = sum_blocks(plan, direction, plan.row_blocks);
    max_variance = fmaxf(max_variance, fit_gaussian(sums, kSource).variance);
    if (direction >= plan.m || threadIdx.x % plan.width > 0) continue;
#pragma unroll
    for (int field = 0; field < SetSums::kFields; ++field)
      *plan.get_partial_sum(0, direction, field) = sums.fields[field];
  }
  return block_max(max_variance, staging);
}

// Runs on one block, with `plan.width` lanes per direction.
template <bool WITH_BASIS>
__device__ __forceinline__ void finalize_loss(const AlignmentPlan& plan, const AlignmentArguments& arguments) {
  __shared__ double staging[kWarps];
  const int m = plan.m;
  const int width = plan.width;
  const float top_eigenvalue = !WITH_BASIS ? compute_max_variance(plan) : arguments.floor ? 0.f : arguments.values[0];
  const double floor = arguments.floor ? *arguments.floor : compute_variance_floor(top_eigenvalue);
  double kl = 0;
  double grad_floor = 0;
  double mean_entropy = 0;
  for (int first = 0; first < m; first += kThreads / width) {
    const int direction = first + threadIdx.x / width;
    const SetSums sums = sum_blocks(plan, direction, WITH_BASIS ? plan.row_blocks : 1);
    if (direction >= m || threadIdx.x % width > 0) continue;
    // Each mean is relative to its set's pivot.
    Gaussian source = fit_gaussian(sums, kSource);
    Gaussian target = fit_gaussian(sums, kTarget);
    if (direction == 0) mean_entropy = sums.fields[SetSums::kEntropy] / fmax(source.count + target.count, 1.0);

    if (!WITH_BASIS) {  // the slopes apply to the features themselves
      target.mean += plan.pivots.rows[kTarget * m + direction];
      source.mean += plan.pivots.rows[kSource * m + direction];
    }
    const KlTerm<float> term = compute_kl_term<float>(source, target, floor, m, sums.fields[SetSums::kPivotDifference]);
    kl += term.kl;
    grad_floor += term.grad_floor;
    arguments.slopes[kTarget * m + direction] = term.slopes[kTarget];
    arguments.slopes[kSource * m + direction] = term.slopes[kSource];
  }
  kl = block_sum(kl, staging);
  if (arguments.grad_floor) grad_floor = block_sum(grad_floor, staging);
  if (threadIdx.x > 0) return;
  *arguments.kl = kl;
  if (arguments.grad_floor) *arguments.grad_floor = grad_floor;
  if (arguments.loss) {
    *arguments.loss = arguments.kl_weight * kl + arguments.entropy_weight * mean_entropy;
    *arguments.mean_entropy = mean_entropy;
  }
  if (!WITH_BASIS) {
    arguments.values[0] = top_eigenvalue;
    arguments.status[0] = kConverged;
    arguments.status[1] = 0;
  }
}

PFT3A_HOST_DEVICE int pad_column_count(int64_t d) { return ceil_div<int>(d, 32) * 32; }

// A block's directions and the pivots, padded with zeros.
struct StagedBasis {
  static constexpr int kFloat4Count = kWarpDirections / 4;
  static constexpr int kBytesPerColumn = kFloat4Count * sizeof(float4) + sizeof(float2);
  int columns;
  float4* packed_directions;  // [kFloat4Count, columns]
  float2* pivots;             // [columns]: target, source

  PFT3A_HOST_DEVICE static int count_bytes(int d) { return pad_column_count(d) * kBytesPerColumn; }

  __device__ StagedBasis(float4* memory, int d)
      : columns(pad_column_count(d)),
        packed_directions(memory),
        pivots(reinterpret_cast<float2*>(packed_directions + kFloat4Count * columns)) {}

  __device__ static StagedBasis from_scratch(const AlignmentPlan& plan, int d) {
    return {plan.staged_basis + blockIdx.y * count_bytes(d) / sizeof(float4), d};
  }

  __device__ void fill(const AlignmentPlan& plan, const AlignmentArguments& arguments, int first_column,
                       int step) const {
    const int d = arguments.x.cols;
    for (int column = first_column; column < columns; column += step) {
      const auto entry = [&](int slot) {
        const int direction = blockIdx.y * kWarpDirections + slot;
        return column < d && direction < plan.m ? arguments.basis[column * plan.m + direction] : 0.f;
      };
      const float* pivot = plan.pivots.rows + column;
      const float2 pair = column < d ? float2{pivot[kTarget * d], pivot[kSource * d]} : float2{};
#pragma unroll
      for (int q = 0; q < kFloat4Count; ++q)
        packed_directions[q * columns + column] = {entry(4 * q), entry(4 * q + 1), entry(4 * q + 2), entry(4 * q + 3)};
      pivots[column] = pair;
    }
  }

  // Returns this thread's terms of (target pivot - source pivot) . direction.
  __device__ double compute_partial_pivot_difference() const {
    const int slot = threadIdx.x % kWarpDirections;
    double difference = 0;
#pragma unroll 4
    for (int column = threadIdx.x / kWarpDirections; column < columns; column += kThreads / kWarpDirections) {
      const float* directions = &packed_directions[slot / 4 * columns + column].x;
      difference += (double(pivots[column].x) - pivots[column].y) * directions[slot % 4];
    }
    return difference;
  }
};

// Lane l receives row first_row + l / kWarpDirections, minus its pivot, projected on direction l % kWarpDirections.
template <class T> __device__ __forceinline__ float project_rows(const T* x, int d, int first_row, int last_row,
                                                                 const uint8_t* groups, const StagedBasis& staged) {
  constexpr int kSteps = 8;
  bool is_source[kWarpRows];
  const T* rows[kWarpRows];
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    const int row = min(first_row + r, last_row);
    is_source[r] = groups[row] == kSource;
    rows[r] = x + int64_t(row) * d;
  }
  float sums[kWarpRows * kWarpDirections] = {};
  for (int first = lane_id(); first < staged.columns; first += 32 * kSteps) {
    T values[kSteps][kWarpRows];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) values[step][r] = first + 32 * step < d ? rows[r][first + 32 * step] : T{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int column = first + 32 * step;
      if (column >= staged.columns) break;
      const float2 pivots = staged.pivots[column];
#pragma unroll
      for (int q = 0; q < StagedBasis::kFloat4Count; ++q) {
        const float4 directions = staged.packed_directions[q * staged.columns + column];
#pragma unroll
        for (int r = 0; r < kWarpRows; ++r)
          add_scaled(sums + r * kWarpDirections + 4 * q, values[step][r] - (is_source[r] ? pivots.y : pivots.x),
                     directions);
      }
    }
  }
  return warp_sum_each<32>(sums);
}

__global__ void __launch_bounds__(kThreads) stage_basis_kernel(AlignmentPlan plan, AlignmentArguments arguments) {
  StagedBasis::from_scratch(plan, arguments.x.cols).fill(plan, arguments, global_thread_id(), gridDim.x * kThreads);
}

// One block per range of rows and group of directions.
template <bool WIDE> __global__ void __launch_bounds__(kThreads, 2)
    project_kernel(AlignmentPlan plan, AlignmentArguments arguments) {
  const auto staged = WIDE ? StagedBasis::from_scratch(plan, arguments.x.cols)
                           : StagedBasis(get_dynamic_shared<float4>(), arguments.x.cols);
  if (!WIDE) {
    staged.fill(plan, arguments, threadIdx.x, kThreads);
    __syncthreads();
  }
  const int begin = blockIdx.x * plan.block_rows;
  const int end = min(int(arguments.x.rows), begin + plan.block_rows);
  const int direction = blockIdx.y * kWarpDirections + lane_id() % kWarpDirections;
  SetSums sums{};
  if (blockIdx.x == 0) sums.fields[SetSums::kPivotDifference] = staged.compute_partial_pivot_difference();
  for (int first = begin + kWarpRows * warp_id(); first < end; first += kWarpRows * kWarps) {
    const int row = first + lane_id() / kWarpDirections;
    const int group = row < end ? arguments.groups[row] : kExcluded;
    const float entropy = row < end && arguments.entropy ? arguments.entropy[row] : 0.f;
    const float u = dispatch_elements(arguments.x, [&](const auto* x) {
      return project_rows(x, arguments.x.cols, first, end - 1, arguments.groups, staged);
    });
    accumulate_row(sums, group, u, entropy);
    if (row < end && direction < plan.m)
      arguments.projected[int64_t(row) * plan.m + direction] = group == kExcluded ? 0.f : u;
  }
  if (store_block_sums<kWarpDirections>(plan, sums)) finalize_loss<true>(plan, arguments);
}

// Without a basis: one block per range of rows and 32 columns.
__global__ void __launch_bounds__(kThreads) column_moments_kernel(AlignmentPlan plan, AlignmentArguments arguments) {
  const int begin = blockIdx.x * plan.block_rows;
  const int end = min(int(arguments.x.rows), begin + plan.block_rows);
  const int d = plan.m;
  const int column = min(int(blockIdx.y * 32) + lane_id(), d - 1);
  const double target = plan.pivots.rows[kTarget * d + column];
  const double source = plan.pivots.rows[kSource * d + column];
  SetSums sums{};
  dispatch_elements(arguments.x, [&](const auto* x) {
#pragma unroll 4
    for (int row = begin + warp_id(); row < end; row += kWarps) {
      const int group = arguments.groups[row];
      accumulate_row(sums, group, float(x[int64_t(row) * d + column]) - (group == kSource ? source : target),
                     arguments.entropy[row]);
    }
  });
  if (store_block_sums<32>(plan, sums)) finalize_loss<false>(plan, arguments);
}

__global__ void __launch_bounds__(kThreads) pivots_kernel(View x, const uint8_t* groups, Pivots pivots) {
  dispatch_elements(x, [&](const auto* data) { find_pivots(data, x.rows, x.cols, groups, pivots); });
}

}  // namespace

AlignmentPlan::AlignmentPlan(const View& x, const View& basis, Workspace& workspace) {
  constexpr int kRowsPerPass = kWarpRows * kWarps;
  const int n = std::max<int>(x.rows, 1);  // an empty batch still needs one block to write the loss
  m = basis.present ? basis.cols : x.cols;
  const int max_row_blocks = basis.present ? 2 * kTargetBlocks : 3 * kTargetBlocks / ceil_div(m, 32);
  block_rows = ceil_div(n, max_row_blocks * kRowsPerPass) * kRowsPerPass;
  row_blocks = ceil_div(n, block_rows);
  pivots = {workspace.take<float>(2 * x.cols), workspace.take<unsigned>(1)};
  width = std::min(kThreads / round_up_to_power_of_two(m, kThreads), 32);
  partial_sums = workspace.take<double>(ceil_div(row_blocks, width) * width * SetSums::kFields * m);
  const size_t staged_bytes = ceil_div(m, kWarpDirections) * StagedBasis::count_bytes(x.cols);
  const bool is_wide = basis.present && x.cols > kMaxMatrixSize;
  staged_basis = is_wide ? workspace.take<float4>(staged_bytes / sizeof(float4)) : nullptr;
}

void choose_pivots(const View& x, const uint8_t* groups, const Pivots& pivots, Context& context) {
  reject_float64(x);
  launch(pivots_kernel, 1, kThreads, 0, context, x, groups, pivots);
}

void compute_alignment(const AlignmentPlan& plan, const AlignmentArguments& alignment, Context& context) {
  if (!alignment.basis)
    return launch(column_moments_kernel, dim3(plan.row_blocks, ceil_div(plan.m, 32)), kThreads, 0, context, plan,
                  alignment);
  const int d = alignment.x.cols;
  const dim3 grid(plan.row_blocks, ceil_div(plan.m, kWarpDirections));
  if (!plan.staged_basis)
    return launch(project_kernel<false>, grid, kThreads, StagedBasis::count_bytes(d), context, plan, alignment);
  launch(stage_basis_kernel, dim3(ceil_div(d, kThreads), grid.y), kThreads, 0, context, plan, alignment);
  launch(project_kernel<true>, grid, kThreads, 0, context, plan, alignment);
}

void run(const ProjectedKl& call, Context& context) {
  const auto plan =
      Workspace::divide(context, [&](Workspace& workspace) { return AlignmentPlan(call.x, call.basis, workspace); });
  choose_pivots(call.x, call.mask.as<uint8_t>(), plan.pivots, context);
  compute_alignment(
      plan,
      {call.x, call.mask.as<uint8_t>(), call.basis.as<float>(), call.projected.as<float>(),
       call.slopes.as<Slope<float>>(), call.floor.as<float>(), call.kl.as<float>(), call.grad_floor.as<float>()},
      context);
}

}  // namespace pft3a::cuda
