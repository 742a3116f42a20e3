// The 16-bit storage types, and the dispatch from a DType to a C++ type.
#pragma once
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "common/view.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace pft3a {

template <class To, class From> PFT3A_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Both types round to nearest even, as torch does.
struct BFloat16 {
  uint16_t bits;
  BFloat16() = default;
  PFT3A_HOST_DEVICE explicit BFloat16(float x) {
    const uint32_t float_bits = bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (float_bits + 0x7fff + (float_bits >> 16 & 1)) >> 16;
  }
  PFT3A_HOST_DEVICE operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

struct Float16 {
  uint16_t bits;
  Float16() = default;
#ifdef __CUDA_ARCH__
  PFT3A_HOST_DEVICE explicit Float16(float x) : bits(__half_as_ushort(__float2half_rn(x))) {}
  PFT3A_HOST_DEVICE operator float() const { return __half2float(__ushort_as_half(bits)); }
#else
  // Branchless, so that conversion loops vectorize. 112 is the difference of the exponent biases.
  PFT3A_HOST_DEVICE explicit Float16(float x) {
    const uint32_t float_bits = bit_cast<uint32_t>(x);
    const uint32_t magnitude = float_bits & 0x7fffffff;
    const uint32_t normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Adding 0.5 rounds the mantissa.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    const uint32_t finite = magnitude < 113 << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    bits = (float_bits >> 16 & 0x8000) | (magnitude > 0x7f800000 ? 0x7e00 : finite);
  }
  PFT3A_HOST_DEVICE operator float() const {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(float(int(magnitude)) * 0x1p-24f);
    return bit_cast<float>(uint32_t(bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
  }
#endif
};

// The type in which elements of type T are accumulated.
template <class T> using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls body(T{}) with the element type T of `dtype`. CUDA kernels do not support float64.
template <bool WITH_FLOAT64, class Body> void dispatch_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(Float16{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if constexpr (WITH_FLOAT64)
    if (dtype == DType::kFloat64) return body(double{});
  throw std::invalid_argument("unsupported dtype: expected float32, float16 or bfloat16, or float64 on the CPU");
}

}  // namespace pft3a
