// The host's side of the CUDA runtime.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include "common/kernels.h"
#include "cuda/launch.cuh"

namespace {

// The module must load where there is no driver, so it links none.
struct Driver {
#ifdef __CUDACC__
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
#else
  void* library = emulation::driver();
#endif
  int (*get_context)(void**) = reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent"));
  int (*set_context)(void*) = reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"));
};

const Driver& driver() {
  static const Driver found;
  return found;
}

}  // namespace

namespace pft3a::cuda {

// To go back by cudaSetDevice would create a context on GPU 0 for a thread that had none.
DeviceGuard::DeviceGuard(int device) {
  get_current_device();  // throws unless there is a driver
  driver().get_context(&previous_context_);
  check(cudaSetDevice(device));
}

DeviceGuard::~DeviceGuard() { driver().set_context(previous_context_); }

void* create_stream(int device) {
  const DeviceGuard guard(device);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

std::string unusable_reason(int device) {
  int major = 0;
  const cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  return error == cudaSuccess ? "" : (cudaGetLastError(), cudaGetErrorString(error));
}

}  // namespace pft3a::cuda
