// Small kernels with one fault each, to test that the emulation detects it. `faults NAME ORDER` prints a result.
#include <cooperative_groups.h>

#include <cstdio>
#include <map>
#include <vector>

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

extern "C" void emulation_set_order(int);

namespace pft3a::cuda {
namespace {

using Kernel = void (*)(float*);

__global__ void correct_sum(float* output) {
  __shared__ float staging[2];
  const float sum = block_sum(float(threadIdx.x), staging);
  if (threadIdx.x == 0) *output = sum;
}

__global__ void missing_barrier(float* output) {
  __shared__ float value;
  if (threadIdx.x == 0) value = 1;
  if (threadIdx.x == 32) *output = value;
}

__global__ void race_between_blocks(float* output) { *output = blockIdx.x; }

__global__ void unwritten_shared(float* output) {
  __shared__ float values[2];
  values[0] = 1;
  *output = values[1 - blockDim.x % 2];
}

__global__ void atomic_fraction(float* output) { atomicAdd(new (output) double(0), 0.5); }

__global__ void divergent_barrier(float*) {
  if (warp_id() == 0) __syncthreads();
}

__global__ void divergent_shuffle(float* output) {
  if (lane_id() < 16) *output = warp_sum(1.f);
  __syncthreads();
}

__global__ void grid_barrier(float*) { cooperative_groups::this_grid().sync(); }

__global__ void static_overrun(float* output) {
  __shared__ float values[2][63];
  *output = values[0][threadIdx.x];
}

__global__ void dynamic_overrun(float*) { get_dynamic_shared<float>()[threadIdx.x + 1] = 0; }

__global__ void workspace_overrun(float* output) { output[threadIdx.x + 1] = 0; }

__global__ void misaligned_vector(float* output) { *output = reinterpret_cast<float4*>(output + 1)->x; }

struct HostContext final : Context {
  std::vector<char> memory;
  void* allocate(size_t bytes) override {
    memory.resize(bytes);
    return memory.data();
  }
};

float run_fault(const std::string& name) {
  HostContext context;
  float* output;
  Workspace::divide(context, [&](Workspace& workspace) {
    output = workspace.take<float>(64);
    workspace.take<float>(64);
  });
#define NAMED(kernel) \
  {                   \
    #kernel, kernel   \
  }
  const std::map<std::string, Kernel> kernels{
      NAMED(correct_sum),     NAMED(missing_barrier),   NAMED(race_between_blocks), NAMED(unwritten_shared),
      NAMED(grid_barrier),    NAMED(divergent_barrier), NAMED(divergent_shuffle),   NAMED(static_overrun),
      NAMED(dynamic_overrun), NAMED(workspace_overrun), NAMED(misaligned_vector),   NAMED(atomic_fraction)};
  const cudaLaunchConfig_t empty{0, 64, 0, nullptr, nullptr, 0};
  const cudaLaunchConfig_t oversized{1, 64, 49 * 1024, nullptr, nullptr, 0};
  if (name == "empty_grid") cudaLaunchKernelEx(&empty, correct_sum, output);
  if (name == "shared_without_opt_in") cudaLaunchKernelEx(&oversized, correct_sum, output);
  if (name == "tall_grid") launch(correct_sum, dim3(1, 65536), 64, 0, context, output);
  if (name == "large_block") launch(correct_sum, 1, 1056, 0, context, output);
  if (name == "too_much_shared") launch(correct_sum, 1, 64, 228 * 1024, context, output);
  if (kernels.count(name)) launch(kernels.at(name), 2, 64, 64 * sizeof(float), context, output);
  return *output;
}

}  // namespace
}  // namespace pft3a::cuda

int main(int, char** arguments) {
  emulation_set_order(atoi(arguments[2]));
  printf("%g", fabsf(pft3a::cuda::run_fault(arguments[1])));
}
