// The paper rule's kernels: the loops and reductions around the arithmetic in paper_rule/.
#include <cooperative_groups.h>

#include <algorithm>

#include "common/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "paper_rule/cost_cap.h"
#include "paper_rule/priors.h"

namespace pft3a::cuda {
namespace {

using paper::kFirstPredictionTable, paper::kCostCount, paper::sum_terms;

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxBlocks = 132;

int choose_block_count(int64_t work, int64_t per_block, int64_t max_blocks = kMaxBlocks) {
  return int(std::max<int64_t>(1, std::min(ceil_div(work, per_block), max_blocks)));
}

// The interface of paper::SingleLane. A row of more than 16 classes uses a whole warp, for coalesced reads.
struct Lanes {
  int rank, size;

  PFT3A_HOST_DEVICE static int choose_size(const View& logits) { return logits.cols > 16 ? 32 : 1; }
  __device__ explicit Lanes(int size) : rank(threadIdx.x & (size - 1)), size(size) {}
  __device__ int get_group_index(int thread) const { return size > 1 ? thread / 32 : thread; }

  __device__ bool any(bool x) const { return size > 1 ? __any_sync(kAllLanes, x) : x; }
  __device__ float sum(float x) const { return size > 1 ? warp_sum(x) : x; }
  template <class Real> __device__ paper::IndexedValue<Real> reduce_argmax(paper::IndexedValue<Real> local) const {
    if (size == 1) return local;
    const Real value = warp_max(local.value);  // NaN only if it is in all lanes, which then hold one index
    return {value, warp_min(local.value < value ? INT32_MAX : local.index)};
  }
};

// Rows are staged in shared memory one tile at a time. A task sums kTaskClasses entries of one table over the tile, and
// belongs to one warp, so that no two threads add to the same entry.
constexpr int kTileRows = 1024;
constexpr int kTaskClasses = 8;

PFT3A_HOST_DEVICE int count_tasks(int classes) {
  return (kFirstPredictionTable + classes) * ceil_div(classes, kTaskClasses);
}

// blockIdx.x partitions the rows, with separate partial sums. blockIdx.y partitions the tasks.
template <class T> __global__ void __launch_bounds__(kThreads, 1)
    paper_statistics_kernel(PaperStatistics call, double* partial) {
  __shared__ paper::Softmax<T> softmaxes[kTileRows];
  __shared__ int16_t tables[2][kTileRows];
  const Lanes lanes(Lanes::choose_size(call.logits));
  double* sums = partial + blockIdx.x * call.statistics.size();
  const int classes = paper::class_count(call.logits);
  const int tasks_per_table = ceil_div(classes, kTaskClasses);
  const bool is_usable = paper::is_usable(call);
  if (blockIdx.y == 0 && threadIdx.x == 0) sums[0] = is_usable && blockIdx.x == 0;

  const int count = is_usable ? call.logits.rows : 0;
  const int start = blockIdx.x * kTileRows;
  for (int first = start; first == start || first < count; first += gridDim.x * kTileRows) {
    const int size = min(count - first, kTileRows);
    for (int i = lanes.get_group_index(threadIdx.x); i < size; i += lanes.get_group_index(kThreads)) {
      const paper::StatisticsRow<T> row(lanes, call, first + i);
      if (lanes.rank == 0) {
        softmaxes[i] = row.softmax;
        tables[0][i] = row.tables[0];
        tables[1][i] = row.tables[1];
      }
    }
    __syncthreads();
    for (int task = blockIdx.y * kWarps + warp_id(); task < count_tasks(classes); task += gridDim.y * kWarps) {
      const int table = task / tasks_per_table;
      const int begin = task % tasks_per_table * kTaskClasses;
      const int length = min(kTaskClasses, classes - begin);
      float sum[kTaskClasses] = {};
      for (int i = lane_id(); i < size; i += 32) {
        if (tables[table >= kFirstPredictionTable][i] != table) continue;
        const paper::Softmax<T> softmax = softmaxes[i];
        if (classes == 2) {
          sum[0] += softmax.compute_probability(0);
          sum[1] += softmax.compute_probability(1);
          continue;
        }
        float logits[kTaskClasses];  // all loads come before the first use
#pragma unroll
        for (int k = 0; k < kTaskClasses; ++k) logits[k] = softmax.logits[begin + min(k, length - 1)];
#pragma unroll
        for (int k = 0; k < kTaskClasses; ++k) sum[k] += softmax.compute_probability_from_logit(logits[k]);
      }
      const float total = warp_sum_each<32>(sum);
      const int k = lane_id() / (32 / kTaskClasses);
      if (k >= length || lane_id() % (32 / kTaskClasses) > 0) continue;
      double& entry = sums[paper::get_table_offset(table, classes) + begin + k];
      entry = first == start ? total : entry + total;
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kThreads) sum_blocks_kernel(const double* partial, int blocks, View total) {
  const int64_t i = global_thread_id();
  if (i < total.size()) total.as<double>()[i] = sum_terms(blocks, [&](int b) { return partial[b * total.size() + i]; });
}

template <bool GRID> struct Threads {
  int rank = GRID ? global_thread_id() : threadIdx.x;
  int size = GRID ? gridDim.x * blockDim.x : blockDim.x;
  Lanes lanes{32};

  __device__ void sync() const { GRID ? cooperative_groups::this_grid().sync() : __syncthreads(); }
};

// The update is a long sequence of small dependent steps, which global memory latency would dominate. So one block
// runs it in shared memory, if it fits.
__global__ void __launch_bounds__(kThreads, 1) paper_update_kernel(PaperUpdate call) {
  constexpr int kLoadBatchSize = 4;
  const Threads<false> threads;
  const int sums_size = call.statistics.size();
  const int size = sums_size + call.state.size();
  double* sums = get_dynamic_shared<double>();
  double* state = sums + sums_size;
  for (int first = threads.rank; first < size; first += kLoadBatchSize * threads.size) {
    double values[kLoadBatchSize];
#pragma unroll
    for (int j = 0; j < kLoadBatchSize; ++j) {
      const int i = min(first + j * threads.size, size - 1);
      values[j] = *(i < sums_size ? call.statistics.as<double>() + i : call.state.as<double>() + (i - sums_size));
    }
#pragma unroll
    for (int j = 0; j < kLoadBatchSize; ++j)
      if (first + j * threads.size < size) sums[first + j * threads.size] = values[j];
  }
  threads.sync();
  paper::update_priors(threads, call, sums, state, sums + size);
  threads.sync();
  for (int i = threads.rank; i < call.state.size(); i += threads.size) call.state.as<double>()[i] = state[i];
}

__global__ void __launch_bounds__(kThreads, 1) paper_large_update_kernel(PaperUpdate call, double* scratch) {
  paper::update_priors(Threads<true>{}, call, call.statistics.as<double>(), call.state.as<double>(), scratch);
}

enum Phase { kComputeCosts = 1, kChooseScale = 2, kWriteLogits = 4 };

// `partial` is [blocks, kCostCount] and then the scale. With all phases at once there is one block, and no `partial`.
template <class T> __global__ void __launch_bounds__(kThreads, 1)
    paper_apply_kernel(PaperApply call, int phases, int blocks, double* partial) {
  __shared__ float warp_sums[kWarps][kCostCount], offsets[kMaxClasses];
  __shared__ double costs[kCostCount + 1];
  double* scale = partial ? partial + blocks * kCostCount : costs + kCostCount;
  const Lanes lanes(Lanes::choose_size(call.logits));
  const int first_row = lanes.get_group_index(global_thread_id());
  const int row_step = lanes.get_group_index(gridDim.x * kThreads);
  if (phases & kComputeCosts) {
    const float max_scale = float(paper::get_max_scale(call));
    const int evaluated_rows = call.counted ? paper::get_valid_row_count(call) : 0;
    for (int k = threadIdx.x; k < paper::class_count(call.logits); k += kThreads)
      offsets[k] = float(paper::get_correction(call)[k]);
    __syncthreads();
    float local[kCostCount] = {};
    for (int row = first_row; row < evaluated_rows; row += row_step)
      paper::accumulate_level_costs<T>(lanes, call, row, offsets, max_scale, local);
    warp_sum_all(local, 32 / lanes.size);
#pragma unroll
    for (int i = 0; i < kCostCount; ++i)
      if (lane_id() == 0) warp_sums[warp_id()][i] = local[i];
    __syncthreads();
    if (threadIdx.x < kCostCount)
      (partial ? partial + blockIdx.x * kCostCount : costs)[threadIdx.x] =
          sum_terms(kWarps, [&](int warp) { return warp_sums[warp][threadIdx.x]; });
  }
  if (phases & kChooseScale) {
    for (int i = warp_id(); partial && i < kCostCount; i += kWarps) {
      double total = 0;
      for (int block = lane_id(); block < blocks; block += 32) total += partial[block * kCostCount + i];
      total = warp_sum(total);
      if (lane_id() == 0) costs[i] = total;
    }
    __syncthreads();
    if (threadIdx.x == 0) *scale = paper::choose_scale(call, costs);
    __syncthreads();
  }
  if (phases & kWriteLogits) {
    for (int k = threadIdx.x; k < call.logits.cols; k += kThreads)
      offsets[k] = float(paper::compute_logit_offset(call, *scale, k));
    __syncthreads();
    for (int row = first_row; row < call.corrected.rows; row += row_step)
      paper::write_corrected_row<T>(lanes, call, row, [&](int k) { return offsets[k]; });
  }
}

}  // namespace

void run(const PaperStatistics& call, Context& context) {
  const int64_t size = call.statistics.size();
  const int64_t max_row_blocks = std::min<int64_t>(kMaxBlocks, (1 << 22) / size);  // at most 32 MB of partial sums
  const int row_blocks = choose_block_count(call.logits.rows, 4 * kTileRows, max_row_blocks);
  const dim3 grid(row_blocks,
                  choose_block_count(count_tasks(paper::class_count(call.logits)), kWarps, kMaxBlocks / row_blocks));
  double* partial = row_blocks > 1 ? context.scratch<double>(row_blocks * size) : call.statistics.as<double>();
  dispatch_float_type<false>(call.logits.dtype, [&](auto zero) {
    launch(paper_statistics_kernel<decltype(zero)>, grid, kThreads, 0, context, call, partial);
  });
  if (row_blocks > 1)
    launch(sum_blocks_kernel, unsigned(ceil_div<int64_t>(size, kThreads)), kThreads, 0, context, partial, row_blocks,
           call.statistics);
}

// Each warp processes one row of the linear system at a time.
void run(const PaperUpdate& call, Context& context) {
  const int64_t scratch = paper::get_update_scratch_size(call.classes);
  const int64_t bytes = sizeof(double) * (call.statistics.size() + call.state.size() + scratch);
  if (bytes <= get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin))
    return launch(paper_update_kernel, 1, 32 * choose_block_count(call.classes, 2, kWarps), bytes, context, call);
  const int blocks = choose_block_count(call.classes, kWarps, get_device_attribute(cudaDevAttrMultiProcessorCount));
  launch<Blocks::kCooperative>(paper_large_update_kernel, blocks, kThreads, 0, context, call,
                               context.scratch<double>(scratch));
}

// One launch for a small batch, and one per phase for a large one.
void run(const PaperApply& call, Context& context) {
  const int64_t threads = call.logits.rows * Lanes::choose_size(call.logits);
  const int blocks =
      threads <= 8 * kThreads && call.logits.size() <= 32 * kThreads ? 1 : choose_block_count(threads, kThreads);
  double* partial = blocks > 1 ? context.scratch<double>(blocks * kCostCount + 1) : nullptr;
  dispatch_float_type<false>(call.logits.dtype, [&](auto zero) {
    const auto launch_phases = [&](int phases, int grid) {
      launch(paper_apply_kernel<decltype(zero)>, grid, kThreads, 0, context, call, phases, blocks, partial);
    };
    const int write_phase = call.corrected.present ? kWriteLogits : 0;
    if (blocks == 1) return launch_phases(kComputeCosts | kChooseScale | write_phase, 1);
    launch_phases(kComputeCosts, blocks);
    launch_phases(kChooseScale, 1);
    if (write_phase) launch_phases(kWriteLogits, blocks);
  });
}

}  // namespace pft3a::cuda
