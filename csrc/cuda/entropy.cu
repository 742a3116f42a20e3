// The entropy of each row, and its gradient.
#include <algorithm>

#include "cuda/softmax.cuh"
#include "cuda/stages.cuh"

namespace pft3a::cuda {
namespace {

// Returns zero if this lane's elements of `row` are finite, and NaN otherwise.
__device__ __forceinline__ float detect_non_finite(const View& features, int64_t row, int width) {
  return dispatch_elements(features, [&](const auto* data) {
    constexpr int kLoadBatchSize = 8;
    const int d = features.cols;
    data += row * d;
    float nan_flag = 0;
    for (int first = threadIdx.x & (width - 1); first < d; first += kLoadBatchSize * width) {
      float x[kLoadBatchSize];
#pragma unroll
      for (int i = 0; i < kLoadBatchSize; ++i) x[i] = data[min(first + i * width, d - 1)];
#pragma unroll
      for (int i = 0; i < kLoadBatchSize; ++i) nan_flag = fmaf(x[i], 0.f, nan_flag);
    }
    return nan_flag;
  });
}

__global__ void __launch_bounds__(kThreads)
    entropy_kernel(View logits, View features, const int* row_count, int width, float* entropy) {
  const int64_t row = unsigned(global_thread_id()) / width;
  const bool has_row = row < logits.rows;
  const bool is_padding = row_count && row >= *row_count;
  const float nan_flag = has_row && features.present ? detect_non_finite(features, row, width) : 0.f;
  const float result = compute_row_entropy(logits, row, has_row, width) + warp_sum(nan_flag, width);
  if (has_row && (threadIdx.x & (width - 1)) == 0) entropy[row] = is_padding ? NAN : result;
}

__global__ void __launch_bounds__(kThreads) entropy_backward_kernel(EntropyBackward call, int width) {
  const int64_t row = unsigned(global_thread_id()) / width;
  const bool has_row = row < call.logits.rows;
  const float weight = has_row ? call.grad_entropy.as<float>()[row] : 0.f;
  write_entropy_gradient(call.logits, call.grad_logits.data, row, has_row, width, weight);
}

}  // namespace

void compute_row_entropies(const View& logits, const View& features, const int* row_count, float* entropy,
                           Context& context) {
  reject_float64(logits);
  const int width = choose_lanes_per_row(std::max(logits.cols, features.cols));
  launch(entropy_kernel, count_row_blocks(logits.rows, width), kThreads, 0, context, logits, features, row_count, width,
         entropy);
}

void run(const Entropy& call, Context& context) {
  compute_row_entropies(call.logits, View{}, nullptr, call.entropy.as<float>(), context);
}

void run(const EntropyBackward& call, Context& context) {
  reject_float64(call.logits);
  const int width = choose_lanes_per_row(call.logits.cols);
  launch(entropy_backward_kernel, count_row_blocks(call.logits.rows, width), kThreads, 0, context, call, width);
}

}  // namespace pft3a::cuda
