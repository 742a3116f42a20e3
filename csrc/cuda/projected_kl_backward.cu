// The gradient of the features, dKL/du times the transposed basis, fused with the objective's gradient of the logits.
#include <algorithm>

#include "common/projected_kl.h"
#include "cuda/softmax.cuh"

namespace pft3a::cuda {
namespace {

constexpr int kMaxBlockRows = 128;
constexpr int kFloat4Count = kMaxDirections / 4;

// A block covers `block_rows` rows and `width` columns. A thread covers one column, with a stride over the rows.
struct FeatureGradient {
  const uint8_t* groups;
  const float *basis, *projected;  // null if the directions are the features themselves
  const void* features;            // read only without a basis
  const Slope<float>* slopes;
  const float* upstream;  // null for 1
  float weight;
  int m;
  float* grad_projected;  // optional
  View grad_x;
  int width = round_up_to_power_of_two(grad_x.cols, kThreads);
  int column_blocks = ceil_div<int>(grad_x.cols, width);
  int block_rows = std::clamp(
      round_up_to_power_of_two(grad_x.rows * column_blocks / (4 * kTargetBlocks), kMaxBlockRows), 16, kMaxBlockRows);
  int blocks = ceil_div<int>(grad_x.rows, block_rows) * column_blocks;

  __device__ float get_scale() const { return upstream ? weight * *upstream : weight; }
  __device__ int get_first_row() const { return blockIdx.x / column_blocks * block_rows; }
  __device__ int get_row_count() const { return min(block_rows, int(grad_x.rows) - get_first_row()); }
  __device__ int get_column() const { return blockIdx.x % column_blocks * width + (threadIdx.x & (width - 1)); }
};

__device__ __forceinline__ void write_with_basis(const FeatureGradient& gradient) {
  __shared__ __align__(16) float grad_u[kMaxBlockRows][kMaxDirections];
  const int d = gradient.grad_x.cols;
  const int column = gradient.get_column();
  const int first_row = gradient.get_first_row();
  const int rows = gradient.get_row_count();
  float directions[kMaxDirections];
#pragma unroll
  for (int j = 0; j < kMaxDirections; ++j)
    directions[j] = column < d && j < gradient.m ? gradient.basis[column * gradient.m + j] : 0.f;

  const int j = threadIdx.x % kMaxDirections;
  const float scale = gradient.get_scale();
  const Slope<float> target = gradient.slopes[kTarget * gradient.m + min(j, gradient.m - 1)];
  const Slope<float> source = gradient.slopes[kSource * gradient.m + min(j, gradient.m - 1)];
  for (int r = threadIdx.x / kMaxDirections; r < rows; r += kThreads / kMaxDirections) {
    const int64_t index = int64_t(first_row + r) * gradient.m + j;
    const int group = gradient.groups[first_row + r];
    const float u = j < gradient.m ? gradient.projected[index] : 0.f;
    grad_u[r][j] = j >= gradient.m || group == kExcluded
                       ? 0.f
                       : scale * (group == kSource ? source.evaluate(u) : target.evaluate(u));
    if (gradient.grad_projected && j < gradient.m && blockIdx.x % gradient.column_blocks == 0)
      gradient.grad_projected[index] = grad_u[r][j];
  }
  __syncthreads();
  if (column >= d) return;

  dispatch_elements(gradient.grad_x, [&](auto* output) {
    output += int64_t(first_row) * d + column;
#pragma unroll 4
    for (int r = threadIdx.x / gradient.width; r < rows; r += kThreads / gradient.width) {
      float sum = 0;
#pragma unroll
      for (int q = 0; q < kFloat4Count; ++q) {
        if (4 * q >= gradient.m) break;
        const float4 u = reinterpret_cast<const float4*>(grad_u[r])[q];
        const float* v = directions + 4 * q;
        sum = fmaf(u.x, v[0], fmaf(u.y, v[1], fmaf(u.z, v[2], fmaf(u.w, v[3], sum))));
      }
      store(output + r * d, sum);
    }
  });
}

__device__ __forceinline__ void write_without_basis(const FeatureGradient& gradient) {
  const int d = gradient.grad_x.cols;
  const int column = gradient.get_column();
  const int first_row = gradient.get_first_row();
  const int rows = gradient.get_row_count();
  if (column >= d) return;
  const float scale = gradient.get_scale();
  const Slope<float> target = gradient.slopes[kTarget * d + column];
  const Slope<float> source = gradient.slopes[kSource * d + column];
  dispatch_elements(gradient.grad_x, [&](auto* output) {
    for (int r = threadIdx.x / gradient.width; r < rows; r += kThreads / gradient.width) {
      const int64_t index = int64_t(first_row + r) * d + column;
      const int group = gradient.groups[first_row + r];
      const float u = static_cast<const std::remove_pointer_t<decltype(output)>*>(gradient.features)[index];
      store(output + index,
            group == kExcluded ? 0.f : scale * (group == kSource ? source.evaluate(u) : target.evaluate(u)));
    }
  });
}

struct LogitGradient {
  View logits;
  void* grad_logits;
  const int* counts;
  float weight;
  int width = choose_lanes_per_row(logits.cols);
};

// The first `gradient.blocks` blocks write the features' gradient, and the others the logits'.
__global__ void __launch_bounds__(kThreads) gradient_kernel(FeatureGradient gradient, LogitGradient logit_gradient) {
  if (int(blockIdx.x) < gradient.blocks)
    return gradient.basis ? write_with_basis(gradient) : write_without_basis(gradient);
  const int64_t row = ((blockIdx.x - gradient.blocks) * kThreads + threadIdx.x) / logit_gradient.width;
  const bool has_row = row < logit_gradient.logits.rows;
  const float weight = logit_gradient.weight * (gradient.upstream ? *gradient.upstream : 1.f) /
                       max(logit_gradient.counts[kSource] + logit_gradient.counts[kTarget], 1);
  write_entropy_gradient(logit_gradient.logits, logit_gradient.grad_logits, row, has_row, logit_gradient.width,
                         has_row && gradient.groups[row] != kExcluded ? weight : 0.f);
}

void write_gradients(const FeatureGradient& features, const LogitGradient& logits, Context& context) {
  reject_float64(features.grad_x);
  const int blocks = features.blocks + count_row_blocks(logits.logits.rows, logits.width);
  launch(gradient_kernel, blocks, kThreads, 0, context, features, logits);
}

}  // namespace

void run(const ProjectedKlBackward& call, Context& context) {
  write_gradients({call.mask.as<uint8_t>(), call.basis.as<float>(), call.projected.as<float>(), nullptr,
                   call.slopes.as<Slope<float>>(), call.grad_kl.as<float>(), 1.f, int(call.basis.cols),
                   call.grad_projected.as<float>(), call.grad_x},
                  {}, context);
}

void run(const ObjectiveBackward& call, Context& context) {
  write_gradients({call.groups.as<uint8_t>(), call.basis.as<float>(), call.projected.as<float>(), call.features.data,
                   call.slopes.as<Slope<float>>(), call.grad_loss.as<float>(), float(call.kl_weight),
                   int(call.basis.cols), nullptr, call.grad_features},
                  {call.logits, call.grad_logits.data, call.counts.as<int>(), float(call.entropy_weight)}, context);
}

}  // namespace pft3a::cuda
