// Emulates the subset of CUDA that the kernels use.
#pragma once
#include <math.h>

#include <tuple>
#include <type_traits>

#include "emulation.h"

// ---- The language ----

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // shared_memory.ld gathers these

// With CUDA's alignments, so that the sanitizer checks every vector access.
#define EMULATION_VECTORS(T, name)                   \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct name##3 { T x, y, z; };                     \
  struct alignas(16) name##4 { T x, y, z, w; };
EMULATION_VECTORS(float, float)
EMULATION_VECTORS(double, double)
EMULATION_VECTORS(int, int)
EMULATION_VECTORS(unsigned, uint)

// ---- Arithmetic ----

template <class A, class B> std::common_type_t<A, B> min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> std::common_type_t<A, B> max(A a, B b) { return b > a || a != a ? b : a; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

// ---- Memory. Atomics accept only integer values, whose sum does not depend on the order. ----

inline void __threadfence() {}
template <class T> T __ldcg(const T* address) { return *address; }

#define EMULATION_ATOMIC(name, result)                                                  \
  template <class T> T name(T* address, std::enable_if_t<std::is_integral_v<T>, T> x) { \
    const T old = *address;                                                             \
    *address = result;                                                                  \
    return old;                                                                         \
  }
EMULATION_ATOMIC(atomicAdd, old + x)
EMULATION_ATOMIC(atomicMin, min(old, x))
EMULATION_ATOMIC(atomicOr, old | x)

inline double atomicAdd(double* address, double x) {
  if (x != rint(x) || *address != rint(*address)) emulation::fail("atomicAdd of a non-integer value");
  const double old = *address;
  *address += x;
  return old;
}

// ---- Barriers and warp operations ----

inline void __syncthreads(emulation::SourceLocation location = {}) { emulation::count_block_votes(false, location); }
inline int __syncthreads_or(int vote, emulation::SourceLocation location = {}) {
  return emulation::count_block_votes(vote, location) > 0;
}
inline void __syncwarp(unsigned mask = ~0u, emulation::SourceLocation location = {}) {
  emulation::exchange_in_warp(mask, 0, location);
}

template <class T> T __shfl_sync(unsigned mask, T x, int lane, emulation::SourceLocation location = {}) {
  static_assert(std::is_arithmetic_v<T>);
  union {
    uint64_t bits;
    T value;
  } slot{};
  slot.value = x;
  slot.bits = emulation::exchange_in_warp(mask, slot.bits, location)[lane & 31];
  return slot.value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T x, int offset, emulation::SourceLocation location = {}) {
  return __shfl_sync(mask, x, threadIdx.x ^ offset, location);
}

template <class T> T __shfl_up_sync(unsigned mask, T x, unsigned offset, emulation::SourceLocation location = {}) {
  return __shfl_sync(mask, x, threadIdx.x - (threadIdx.x % 32 >= offset ? offset : 0), location);
}

inline unsigned __ballot_sync(unsigned mask, int vote, emulation::SourceLocation location = {}) {
  const uint64_t* votes = emulation::exchange_in_warp(mask, vote != 0, location);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

inline int __any_sync(unsigned mask, int vote, emulation::SourceLocation location = {}) {
  return !!__ballot_sync(mask, vote, location);
}
inline int __all_sync(unsigned mask, int vote, emulation::SourceLocation location = {}) {
  return !__ballot_sync(mask, !vote, location);
}

// ---- The runtime. No call synchronizes or allocates, so code that compiles here can be captured in a graph. ----

enum cudaError_t { cudaSuccess };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrComputeCapabilityMajor
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID {
  cudaLaunchAttributeIgnore,
  cudaLaunchAttributeCooperative,
  cudaLaunchAttributeClusterDimension
};
using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
  int ptxVersion = 90, maxDynamicSharedSizeBytes = 0;
  size_t sharedSizeBytes = 0;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    int cooperative;
    uint3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = emulation::get_current_device();
  return cudaSuccess;
}
inline cudaError_t cudaSetDevice(int device) {
  emulation::set_device(device);
  return cudaSuccess;
}
constexpr unsigned cudaStreamNonBlocking = 1;
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = nullptr;
  return cudaSuccess;
}
template <class Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) { return cudaSuccess; }
template <class Kernel> cudaError_t cudaOccupancyMaxActiveClusters(int* count, Kernel, const cudaLaunchConfig_t*) {
  *count = emulation::get_device().max_cluster_count;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const emulation::Device& device = emulation::get_device();
  const int values[] = {device.multiprocessor_count, device.shared_bytes, 9};
  *value = values[attribute];
  return cudaSuccess;
}

template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel kernel, cudaFuncAttribute, int bytes) {
  emulation::allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
  return cudaSuccess;
}

template <class... Parameters, class... Arguments> cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config,
                                                                                  void (*kernel)(Parameters...),
                                                                                  const Arguments&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...) && (sizeof(Parameters) + ... + 0) <= 4096);
  const std::tuple<Parameters...> parameters(arguments...);
  const auto attribute_id = config->numAttrs > 0 ? config->attrs->id : cudaLaunchAttributeIgnore;
  emulation::run_kernel({config->gridDim, config->blockDim, config->dynamicSmemBytes,
                         attribute_id == cudaLaunchAttributeCooperative,
                         attribute_id == cudaLaunchAttributeClusterDimension, reinterpret_cast<const void*>(kernel),
                         [&] { std::apply(kernel, parameters); }});
  return cudaSuccess;
}
