// The weight update, in two launches per kTableSize tensors.
#include <algorithm>

#include "common/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace pft3a::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTableSize = 64;
constexpr int64_t kMinChunkSize = 4 * kThreads;
constexpr int64_t kMaxChunks = 1024;  // every block reduces one partial sum per chunk

// Passed by value, so that a captured graph stores it. A block processes one chunk of one tensor.
struct TensorTable {
  void *value[kTableSize], *gradient[kTableSize], *source[kTableSize];
  int64_t size[kTableSize];
  int end_block[kTableSize];
  DType dtype[kTableSize];
  int64_t chunk_size;
  int tensor_count, first_chunk;

  int count_blocks() const { return tensor_count ? end_block[tensor_count - 1] : 0; }
};
static_assert(sizeof(TensorTable) + sizeof(UpdateRule) < 4000, "a kernel's arguments must fit 4 KB");

// Calls visit(T{}, tensor, i) on this thread's elements.
template <class Visit> __device__ __forceinline__ void for_each_chunk_element(const TensorTable& table, Visit visit) {
  int tensor = 0;
  while (int(blockIdx.x) >= table.end_block[tensor]) ++tensor;
  const int64_t begin = (int(blockIdx.x) - (tensor ? table.end_block[tensor - 1] : 0)) * table.chunk_size;
  const int64_t end = begin + table.chunk_size < table.size[tensor] ? begin + table.chunk_size : table.size[tensor];
  const auto loop = [&](auto zero) {
#pragma unroll 4
    for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) visit(zero, tensor, i);
  };
  if (table.dtype[tensor] == DType::kFloat32) loop(float{});
  if (table.dtype[tensor] == DType::kFloat16) loop(Float16{});
  if (table.dtype[tensor] == DType::kBFloat16) loop(BFloat16{});
}

__global__ void __launch_bounds__(kThreads) squared_norm_kernel(const TensorTable table, double* squares) {
  __shared__ double staging[kThreads / 32];
  double sum = 0;
  for_each_chunk_element(table, [&](auto zero, int tensor, int64_t i) {
    const double gradient = float(static_cast<const decltype(zero)*>(table.gradient[tensor])[i]);
    sum += gradient * gradient;
  });
  sum = block_sum(sum, staging);
  if (threadIdx.x == 0) squares[table.first_chunk + blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads)
    update_kernel(const TensorTable table, const UpdateRule rule, const double* squares, int chunk_count) {
  __shared__ double staging[kThreads / 32];
  double squared_norm = 0;
  for (int i = threadIdx.x; i < chunk_count; i += kThreads) squared_norm += squares[i];
  squared_norm = block_sum(squared_norm, staging);
  if (table.first_chunk == 0 && global_thread_id() == 0) rule.update_counters(squared_norm);
  if (!rule.should_update(squared_norm)) return;
  const float rate = float(rule.compute_clipped_rate(squared_norm));
  const float pull = float(rule.pull);
  for_each_chunk_element(table, [&](auto zero, int tensor, int64_t i) {
    using T = decltype(zero);
    T& value = static_cast<T*>(table.value[tensor])[i];
    value = compute_updated_weight(value, static_cast<const T*>(table.gradient[tensor])[i],
                                   static_cast<const T*>(table.source[tensor])[i], rate, pull);
  });
}

}  // namespace

void run(const WeightUpdate& call, Context& context) {
  int64_t element_count = 0;
  for (const Weight& weight : call.weights) {
    dispatch_float_type<false>(weight.value.dtype, [](auto) {});  // throws for float64
    element_count += weight.value.size();
  }
  const int64_t chunk_size = kMinChunkSize * std::max<int64_t>(1, ceil_div(element_count, kMinChunkSize * kMaxChunks));
  std::vector<TensorTable> tables;
  int chunk_count = 0;
  for (const Weight& weight : call.weights) {
    if (weight.value.size() == 0) continue;
    if (tables.empty() || tables.back().tensor_count == kTableSize) {
      tables.emplace_back();
      tables.back().chunk_size = chunk_size;
      tables.back().first_chunk = chunk_count;
    }
    TensorTable& table = tables.back();
    const int i = table.tensor_count++;
    chunk_count += int(ceil_div(weight.value.size(), chunk_size));
    table.value[i] = weight.value.data;
    table.gradient[i] = weight.gradient.data;
    table.source[i] = weight.source.data;
    table.size[i] = weight.value.size();
    table.dtype[i] = weight.value.dtype;
    table.end_block[i] = chunk_count - table.first_chunk;
  }
  double* squares = context.scratch<double>(chunk_count);
  for (const TensorTable& table : tables)
    launch(squared_norm_kernel, table.count_blocks(), kThreads, 0, context, table, squares);
  for (const TensorTable& table : tables)
    launch(update_kernel, table.count_blocks(), kThreads, 0, context, table, call.rule, squares, chunk_count);
}

}  // namespace pft3a::cuda
