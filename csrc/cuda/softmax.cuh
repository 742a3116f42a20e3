// A row of logits, read by `width` adjacent lanes. Whole warps must call these functions; lanes without a row pass
// `has_row = false`.
#pragma once
#include "common/entropy.h"
#include "cuda/elements.cuh"

namespace pft3a::cuda {

// Up to four columns per lane, and at most one warp per row.
inline int choose_lanes_per_row(int64_t columns) { return round_up_to_power_of_two(ceil_div<int64_t>(columns, 4), 32); }

struct Softmax {
  float max_logit;
  SoftmaxSums<float> sums;  // `weighted_sum` is NaN if a logit is NaN or +inf, or if all are -inf
};

template <class T> __device__ __forceinline__ Softmax compute_row_softmax(const T* logits, int classes, int width) {
  float max_logit = -INFINITY;
  float tie_count = 0;
  float tail_sum = 0;
  float weighted_sum = 0;
#pragma unroll 4
  for (int k = threadIdx.x & (width - 1); k < classes; k += width) max_logit = fmaxf(max_logit, logits[k]);
  max_logit = warp_max(max_logit, width);
#pragma unroll 4
  for (int k = threadIdx.x & (width - 1); k < classes; k += width) {
    const float gap = compute_logit_gap<float>(logits[k], max_logit);
    const float exp_gap = expf(gap);  // a class at -inf adds nothing
    tie_count += gap == 0;
    tail_sum += gap == 0 ? 0.f : exp_gap;
    weighted_sum += exp_gap * gap;
  }
  return {max_logit, {warp_sum(tail_sum, width) + (warp_sum(tie_count, width) - 1), warp_sum(weighted_sum, width)}};
}

__device__ __forceinline__ float compute_row_entropy(const View& logits, int64_t row, bool has_row, int width) {
  return dispatch_elements(logits, [&](const auto* data) {
    if (logits.cols == 1) return compute_binary_entropy(has_row ? float(data[row]) : 0.f);
    return compute_row_softmax(data + row * logits.cols, has_row ? logits.cols : 0, width).sums.compute_entropy();
  });
}

// Writes weight dH/dlogits. Zeros if the entropy is NaN.
__device__ __forceinline__ void write_entropy_gradient(const View& logits, void* grad_logits, int64_t row, bool has_row,
                                                       int width, float weight) {
  dispatch_elements(logits, [&](auto* data) {
    const auto* input = data + row * logits.cols;
    auto* output = static_cast<decltype(data)>(grad_logits) + row * logits.cols;
    if (logits.cols == 1) {
      if (has_row)
        store(output, is_finite<float>(*input) ? weight * compute_binary_entropy_gradient<float>(*input) : 0.f);
      return;
    }
    const int classes = has_row ? logits.cols : 0;
    const Softmax softmax = compute_row_softmax(input, classes, width);
#pragma unroll 4
    for (int k = threadIdx.x & (width - 1); k < classes; k += width) {
      const float gap = compute_logit_gap<float>(input[k], softmax.max_logit);
      store(output + k,
            is_finite(softmax.sums.weighted_sum) ? weight * softmax.sums.compute_gradient(gap, expf(gap)) : 0.f);
    }
  });
}

}  // namespace pft3a::cuda
