// Launches kernels on the caller's stream, and partitions their scratch memory. Nothing here synchronizes.
#pragma once
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/context.h"
#include "common/view.h"

namespace pft3a::cuda {

constexpr size_t kDefaultSharedBytes = 48 * 1024;  // more requires an opt-in per kernel

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // clears the error state
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
}

inline int get_current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

inline int get_device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, get_current_device()));
  return value;
}

// Always opts in to the maximum, because other threads may be launching `kernel` with other sizes.
template <class Kernel> void allow_shared_bytes(Kernel kernel, size_t bytes) {
  if (bytes <= kDefaultSharedBytes) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  const int max_bytes = get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - int(attributes.sharedSizeBytes);
  if (attributes.maxDynamicSharedSizeBytes < max_bytes)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_bytes));
}

// The blocks of a cooperative grid or of a single cluster are co-resident, so they may synchronize.
enum class Blocks { kIndependent, kCooperative, kCluster };

inline cudaLaunchAttribute make_launch_attribute(Blocks blocks, dim3 grid) {
  cudaLaunchAttribute attribute{};
  if (blocks == Blocks::kCooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  if (blocks == Blocks::kCluster) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {grid.x, grid.y, grid.z};
  }
  return attribute;
}

// An empty grid does nothing.
template <Blocks BLOCKS = Blocks::kIndependent, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, const Context& context,
            const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  allow_shared_bytes(kernel, shared_bytes);
  cudaLaunchAttribute attribute = make_launch_attribute(BLOCKS, grid);
  const cudaLaunchConfig_t config{
      grid, block, shared_bytes, static_cast<cudaStream_t>(context.stream), &attribute, BLOCKS != Blocks::kIndependent};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Whether one cluster of `grid` blocks can be resident, which may be false on a small MIG partition.
template <class Kernel> bool can_launch_cluster(Kernel kernel, dim3 grid, dim3 block, size_t shared_bytes) {
  allow_shared_bytes(kernel, shared_bytes);
  cudaLaunchAttribute attribute = make_launch_attribute(Blocks::kCluster, grid);
  const cudaLaunchConfig_t config{grid, block, shared_bytes, nullptr, &attribute, 1};
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, kernel, &config) != cudaSuccess) {
    cudaGetLastError();  // clears the error state
    return false;
  }
  return clusters > 0;
}

// Returns the launch's dynamic shared memory, aligned to 16 bytes.
template <class T> __device__ __forceinline__ T* get_dynamic_shared() {
#ifdef __CUDACC__
  extern __shared__ float4 memory[];
#else
  void* memory = emulation::get_shared_memory();
#endif
  return reinterpret_cast<T*>(memory);
}

// Suballocates the arrays of one call from a single allocation.
class Workspace {
 public:
  // `layout(workspace)` calls `take` for each array. It runs twice: to compute the total size, then to assign pointers.
  template <class Layout> static auto divide(Context& context, Layout layout) {
    Workspace sizing_pass(nullptr);
    layout(sizing_pass);
    Workspace allocation_pass(sizing_pass.bytes_ ? context.scratch<char>(sizing_pass.bytes_) : nullptr);
    return layout(allocation_pass);
  }

  template <class T> T* take(size_t count) {
    const size_t start = bytes_;
    const size_t end = start + count * sizeof(T);
    bytes_ = (end / kAlignment + 2) * kAlignment;
    if (!base_) return nullptr;
#ifndef __CUDACC__
    emulation::fill_with_poison(base_ + start, end - start);
    emulation::mark_inaccessible(base_ + end, bytes_ - end);  // detects an overrun into the next array
#endif
    return reinterpret_cast<T*>(base_ + start);
  }

 private:
  static constexpr size_t kAlignment = 128;
  explicit Workspace(char* base) : base_(base) {}
  char* base_;
  size_t bytes_ = 0;
};

}  // namespace pft3a::cuda
