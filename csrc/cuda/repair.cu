// The cell repair on a GPU: one launch on the output path, and two for detection. The maths is in repair/.
#include <algorithm>

#include "common/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "repair/update.h"
#include "repair/withholding.h"

namespace pft3a::cuda {
namespace {

using namespace repair;

constexpr int kRepairThreadCount = 256;
constexpr int kRepairWarpCount = kRepairThreadCount / 32;
constexpr int kMinSliceRowCount = 64;
constexpr int kTargetBlockCount = 2048;
constexpr int kMaxSumCount = kCounterCount + 1;

struct RepairBlock {
  static constexpr int size = kRepairThreadCount;
  int rank;
  double (*warp_sums)[kMaxSumCount];  // shared, [kRepairWarpCount]

  __device__ void sync() const { __syncthreads(); }

  template <int N> __device__ void sum_each(double (&values)[N]) const {
    static_assert(N <= kMaxSumCount);
    warp_sum_all(values);
    for (int i = 0; i < N && lane_id() == 0; ++i) warp_sums[warp_id()][i] = values[i];
    sync();
    for (int i = 0; i < N; ++i) {
      values[i] = 0;
      for (int warp = 0; warp < kRepairWarpCount; ++warp) values[i] += warp_sums[warp][i];
    }
    sync();
  }

  // A bitonic sort, in which the cells that are not selected become +inf.
  template <class T, class Predicate> __device__ int sort_selected(T* cells, int count, Predicate is_selected) const {
    int padded_count = 2;
    while (padded_count < count) padded_count *= 2;
    double selected_count[1] = {};
    for (int i = rank; i < padded_count; i += size) {
      if (i < count && is_selected(cells[i]))
        selected_count[0] += 1;
      else
        cells[i] = INFINITY;
    }
    sum_each(selected_count);
    for (int run_length = 2; run_length <= padded_count; run_length *= 2) {
      for (int distance = run_length / 2; distance > 0; distance /= 2) {
        for (int pair = rank; pair < padded_count / 2; pair += size) {
          const int index = 2 * pair - (pair & (distance - 1));
          const T first = cells[index];
          const T second = cells[index + distance];
          if ((first > second) != ((index & run_length) == 0)) continue;
          cells[index] = second;
          cells[index + distance] = first;
        }
        sync();
      }
    }
    return int(selected_count[0]);
  }
};

// A thread per cell. A kept cell reads two fields of the plan.
template <class T> __global__ void __launch_bounds__(kRepairThreadCount) repair_cells_kernel(const RepairCells call) {
  const int64_t index = global_thread_id();
  if (index >= call.columns.size()) return;
  const bool has_32_bit_index = call.columns.size() <= UINT32_MAX;  // a 64-bit division is much slower
  const int64_t column = has_32_bit_index ? uint32_t(index) % uint32_t(call.columns.cols) : index % call.columns.cols;
  const ColumnState state(call.state, column);
  T cell = call.columns.as<T>()[index];
  if (!(cell >= state[State::keep_low] && cell <= state[State::keep_high])) Plan::load(state).repair_cell(cell);
  call.output.as<T>()[index] = cell;
}

// The grid is (tiles of 32 columns, slices of rows). A lane has a column, and the warps divide the slice's rows.
template <class T> __global__ void __launch_bounds__(kRepairThreadCount)
    count_cells_kernel(const UpdateRepairPlan call, const PartialCounts partial, int* finished_block_count) {
  __shared__ int warp_counts[kRepairWarpCount][kCounterCount][32];
  const int64_t column = int64_t(blockIdx.x) * 32 + lane_id();
  const bool is_valid_column = column < call.columns.cols;
  const int row_count = call.get_valid_row_count();
  const int slice = blockIdx.y;
  const int slice_row_count = ceil_div(row_count, partial.slice_count);
  const int end_row = min(row_count, (slice + 1) * slice_row_count);

  if (global_thread_id() == 0 && slice == 0) *finished_block_count = 0;  // of update_columns_kernel

  int counts[kCounterCount] = {};
  if (is_valid_column) {
    const Range<T> range = load_range<T>(ColumnSource(call.source, column));
#pragma unroll 8
    for (int row = slice * slice_row_count + warp_id(); row < end_row; row += kRepairWarpCount)
      range.count_cell(call.columns.as<T>()[row * call.columns.cols + column], counts);
  }
  for (int counter = 0; counter < kCounterCount; ++counter)
    warp_counts[warp_id()][counter][lane_id()] = counts[counter];
  __syncthreads();

  const int counter = warp_id();
  if (counter >= kCounterCount || !is_valid_column) return;
  int total = 0;
  for (int warp = 0; warp < kRepairWarpCount; ++warp) total += warp_counts[warp][counter][lane_id()];
  partial.at(slice, counter, column) = total;
}

// A block per column. The block that finishes last, whichever it is, runs the stage across columns.
template <class T> __global__ void __launch_bounds__(kRepairThreadCount)
    update_columns_kernel(const UpdateRepairPlan call, const PartialCounts partial, int* finished_block_count) {
  __shared__ FitWorkspace<T> workspace;
  __shared__ double warp_sums[kRepairWarpCount][kMaxSumCount];
  const RepairBlock block{int(threadIdx.x), warp_sums};
  update_column(block, call, partial, blockIdx.x, workspace);
  bool is_last_block = false;
  if (block.rank == 0) {  // the thread that wrote the column's state
    __threadfence();
    is_last_block = atomicAdd(finished_block_count, 1) == int(gridDim.x) - 1;
    __threadfence();
  }
  if (__syncthreads_or(is_last_block)) withhold_repairs(block, call);
}

}  // namespace

void run(const RepairCells& call, Context& context) {
  const bool is_float64 = call.columns.dtype == DType::kFloat64;
  const auto block_count = unsigned(ceil_div<int64_t>(call.columns.size(), kRepairThreadCount));
  launch(is_float64 ? repair_cells_kernel<double> : repair_cells_kernel<float>, block_count, kRepairThreadCount, 0,
         context, call);
}

void run(const UpdateRepairPlan& call, Context& context) {
  const bool is_float64 = call.columns.dtype == DType::kFloat64;
  const int column_count = int(call.columns.cols);
  const int tile_count = ceil_div(column_count, 32);
  const int slice_count =
      std::min(ceil_div(int(call.columns.rows), kMinSliceRowCount), ceil_div(kTargetBlockCount, tile_count));
  int* finished_block_count = context.scratch<int>(1 + int64_t(slice_count) * kCounterCount * column_count);
  const PartialCounts partial{finished_block_count + 1, slice_count, column_count};
  launch(is_float64 ? count_cells_kernel<double> : count_cells_kernel<float>, dim3(tile_count, slice_count),
         kRepairThreadCount, 0, context, call, partial, finished_block_count);
  launch(is_float64 ? update_columns_kernel<double> : update_columns_kernel<float>, column_count, kRepairThreadCount, 0,
         context, call, partial, finished_block_count);
}

}  // namespace pft3a::cuda
