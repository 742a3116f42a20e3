// A kernel's execution context: its stream or thread count, and its scratch allocator.
#pragma once
#include <cstddef>

namespace pft3a {

class Context {
 public:
  void* stream = nullptr;  // CUDA: the caller's cudaStream_t, on the current device
  int threads = 1;         // CPU: the maximum thread count

  // Returns `count` uninitialized elements, aligned to 64 bytes and valid for all work that this call enqueues. On CUDA
  // an allocation costs a few microseconds of host time, so a call makes one and partitions it.
  template <class T> T* scratch(size_t count) { return static_cast<T*>(allocate(count * sizeof(T))); }

 protected:
  ~Context() = default;
  virtual void* allocate(size_t bytes) = 0;
};

}  // namespace pft3a
