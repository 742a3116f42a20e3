// View, the kernels' only representation of a tensor.
#pragma once
#include <cstdint>

// Always inlined, so that no copy compiled for one instruction set is linked into another's kernels.
#ifdef __CUDACC__
#define PFT3A_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define PFT3A_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace pft3a {

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16, kBool, kUInt8, kInt32, kInt64 };

// A contiguous row-major array, aligned to its element only. `rows` is the first dimension (1 for a scalar) and
// `cols` the product of the others. An omitted optional argument has `present == false`.
struct View {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  DType dtype = DType::kFloat32;
  bool present = false;

  PFT3A_HOST_DEVICE int64_t size() const { return rows * cols; }
  template <class T> PFT3A_HOST_DEVICE T* as() const { return static_cast<T*>(data); }
};

template <class T> PFT3A_HOST_DEVICE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

template <class Real> PFT3A_HOST_DEVICE bool is_finite(Real x) { return x - x == 0; }

}  // namespace pft3a
