// The widest SIMD vectors of the target instruction set, built on the compiler's vector extensions.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "common/view.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define PFT3A_INLINE inline __attribute__((always_inline))
#define PFT3A_UNROLL _Pragma("GCC unroll 32")

namespace pft3a::PFT3A_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
constexpr int kRegisters = 16;
#else
constexpr int kVectorBytes = 16;
constexpr int kRegisters = 16;
#endif

template <class T, int BYTES> struct VectorType {
  typedef T type __attribute__((vector_size(BYTES)));
  typedef T unaligned __attribute__((vector_size(BYTES), aligned(sizeof(T))));
};
template <class T, int BYTES = kVectorBytes> using Vec = typename VectorType<T, BYTES>::type;
template <class V> using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;
template <class Real> using IndexOf = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
template <class T> constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T> constexpr T round_up(T size, int multiple) { return ceil_div<T>(size, multiple) * multiple; }

template <class T> PFT3A_INLINE Vec<T> broadcast(T value) { return value - Vec<T>{}; }

// Unlike memcpy, these alias only elements of type T, so other values stay in registers.
template <class T> PFT3A_INLINE Vec<T> load(const T* source) {
  return *reinterpret_cast<const typename VectorType<T, kVectorBytes>::unaligned*>(source);
}

template <class T> PFT3A_INLINE void store(T* destination, Vec<T> v) {
  *reinterpret_cast<typename VectorType<T, kVectorBytes>::unaligned*>(destination) = v;
}

// The hardware prefetcher lags on interleaved or bursty row reads. A prefetch cannot fault.
PFT3A_INLINE void prefetch_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 8192), 0, 2);
}

// True in the first `count` lanes.
template <class Real> PFT3A_INLINE Vec<IndexOf<Real>> make_prefix_mask(int count) {
  static constexpr IndexOf<Real> kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndices) < IndexOf<Real>(count);
}

// These two access only the first `count` elements, 0 <= count <= kLanes. The other lanes load as zero.
template <class Real> PFT3A_INLINE Vec<Real> load_first(const Real* source, int count) {
#if defined(__AVX512F__)
  return (Vec<Real>)_mm512_maskz_loadu_ps((1u << count * sizeof(Real) / 4) - 1, source);
#elif defined(__AVX2__)
  return (Vec<Real>)_mm256_maskload_ps(reinterpret_cast<const float*>(source), (__m256i)make_prefix_mask<Real>(count));
#else
  if (count == kLanes<Real>) return load(source);
  Vec<Real> v{};
  PFT3A_UNROLL for (int i = 0; i < kLanes<Real> - 1; ++i) v[i] = i < count ? source[i] : 0;
  return v;
#endif
}

template <class Real> PFT3A_INLINE void store_first(Real* destination, Vec<Real> v, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(destination, (1u << count * sizeof(Real) / 4) - 1, (__m512)v);
#else  // AVX2's masked store is microcoded on AMD
  if (count == kLanes<Real>) return store(destination, v);
  PFT3A_UNROLL for (int i = 0; i < kLanes<Real> - 1; ++i) if (i < count) destination[i] = v[i];
#endif
}

// Calls body(first, count) for each vector of `size` elements. Only the last call has a count that is not constant.
template <class Real, class Body> PFT3A_INLINE void for_each_vector(int size, Body body) {
  int first = 0;
  for (; first + kLanes<Real> <= size; first += kLanes<Real>) body(first, std::integral_constant<int, kLanes<Real>>{});
  if (first < size) body(first, size - first);
}

template <class Real> PFT3A_INLINE Vec<Real> load_first(const Real* source, std::integral_constant<int, kLanes<Real>>) {
  return load(source);
}

template <class Real>
PFT3A_INLINE void store_first(Real* destination, Vec<Real> v, std::integral_constant<int, kLanes<Real>>) {
  store(destination, v);
}

template <class V, class Indices> PFT3A_INLINE V permute(V v, Indices source) {
#ifdef __clang__
  V result;
  for (size_t i = 0; i < sizeof(V) / sizeof(v[0]); ++i) result[i] = v[source[i]];
  return result;
#else
  return __builtin_shuffle(v, source);
#endif
}

// For each byte, the positions of its set bits, in four bits each.
inline constexpr auto kSetBits = [] {
  std::array<uint32_t, 256> table{};
  for (int byte = 0; byte < 256; ++byte)
    for (int bit = 7; bit >= 0; --bit) table[byte] = byte >> bit & 1 ? table[byte] << 4 | bit : table[byte];
  return table;
}();

// Stores the lanes selected by `mask` contiguously, and returns their count. May overwrite a whole vector.
template <class Real, class Mask> PFT3A_INLINE int compress_store(Real* destination, Vec<Real> v, Mask mask) {
#if defined(__AVX512F__)
  const __mmask16 word_mask = _mm512_movepi32_mask((__m512i)mask);
  store(destination, (Vec<Real>)_mm512_maskz_compress_ps(word_mask, (__m512)v));
  return __builtin_popcount(word_mask) * 4 / sizeof(Real);
#elif defined(__AVX2__)
  const int word_mask = _mm256_movemask_ps((__m256)mask);
  const Vec<uint32_t> sources = broadcast(kSetBits[word_mask]) >> Vec<uint32_t>{0, 4, 8, 12, 16, 20, 24, 28};
  store(destination, (Vec<Real>)_mm256_permutevar8x32_ps((__m256)v, (__m256i)sources));
  return __builtin_popcount(word_mask) * 4 / sizeof(Real);
#else
  int count = 0;
  PFT3A_UNROLL for (int i = 0; i < kLanes<Real>; ++i) {
    destination[count] = v[i];
    count -= mask[i];
  }
  return count;
#endif
}

template <class V> PFT3A_INLINE V max(V a, V b) { return a > b ? a : b; }

// Lane i is lane STEP i + OFFSET of a followed by b.
template <int STEP, int OFFSET, class V, int... I> PFT3A_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (STEP * I + OFFSET)...);
#else
  return __builtin_shuffle(a, b, Vec<IndexOf<LaneOf<V>>>{(STEP * I + OFFSET)...});
#endif
}

template <int STEP, int OFFSET, class V> PFT3A_INLINE V shuffle(V a, V b) {
  return shuffle<STEP, OFFSET>(a, b, std::make_integer_sequence<int, kLanes<LaneOf<V>>>{});
}

// Reduces the first LANES lanes by recursive halving.
template <class V, int LANES = kLanes<LaneOf<V>>, class Combine> PFT3A_INLINE LaneOf<V> reduce(V v, Combine combine) {
  if constexpr (LANES == 1)
    return v[0];
  else
    return reduce<V, LANES / 2>(combine(v, shuffle<1, LANES / 2>(v, v)), combine);
}

// Lane i is the sum of the lanes of v[i], for i < COUNT <= kLanes. The sums share their shuffles.
template <int COUNT, class V, int GROUP = kLanes<LaneOf<V>>> PFT3A_INLINE V sum_each(const V* v) {
  if constexpr (GROUP == 1) {
    return v[0];
  } else {
    const V low = sum_each<std::min(COUNT, GROUP / 2), V, GROUP / 2>(v);
    V high = low;
    if constexpr (COUNT > GROUP / 2) high = sum_each<COUNT - GROUP / 2, V, GROUP / 2>(v + GROUP / 2);
    return shuffle<2, 0>(low, high) + shuffle<2, 1>(low, high);
  }
}

// Stores the sum of the lanes of v[i] in destination[i], for any COUNT.
template <int COUNT, class Real> PFT3A_INLINE void store_sums(Real* destination, const Vec<Real>* v) {
  constexpr int kFirst = std::min(COUNT, kLanes<Real>);
  const Vec<Real> sums = sum_each<kFirst>(v);
  std::memcpy(destination, &sums, kFirst * sizeof(Real));
  if constexpr (COUNT > kFirst) store_sums<COUNT - kFirst>(destination + kFirst, v + kFirst);
}

template <class V> PFT3A_INLINE LaneOf<V> sum_lanes(V v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

template <class V> PFT3A_INLINE LaneOf<V> reduce_max(V v) {
  return reduce(v, [](auto a, auto b) { return max(a, b); });
}

template <class Real> PFT3A_INLINE Real dot(const Real* a, const Real* b, int size) {
  Vec<Real> total{};
  for_each_vector<Real>(size, [&](int i, auto count) { total += load_first(a + i, count) * load_first(b + i, count); });
  return sum_lanes(total);
}

// y += factor x
template <class Real> PFT3A_INLINE void add_scaled(Real* y, Real factor, const Real* x, int size) {
  for_each_vector<Real>(size, [&](int i, auto count) {
    store_first(y + i, load_first(y + i, count) + factor * load_first(x + i, count), count);
  });
}

// exp(x) for x <= 0, to 2 ulp; zero where it would be subnormal. x = k ln 2 + r, and exp(r) is its Taylor series.
PFT3A_INLINE Vec<float> exp_nonpositive(Vec<float> x) {
  constexpr float kRoundingConstant = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec<float> rounded = x * 1.44269504f + kRoundingConstant;
  const Vec<float> k = rounded - kRoundingConstant;
  const Vec<float> r = x - k * 0.693359375f + k * 2.12194440e-4f;
  const Vec<float> r2 = r * r;
  const Vec<float> tail = (1 / 24.f + r * (1 / 120.f)) + r2 * (1 / 720.f + r * (1 / 5040.f));
  const Vec<float> series = (1 + r) + r2 * ((0.5f + r * (1 / 6.f)) + r2 * tail);
  return x > -86.f ? (Vec<float>)((Vec<uint32_t>)series + ((Vec<uint32_t>)rounded << 23)) : Vec<float>{};
}

// log(1 + x) for x >= 0, to 2 ulp. 1 + x = 2^k m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
PFT3A_INLINE Vec<float> log1p_nonnegative(Vec<float> x) {
  constexpr uint32_t kSqrtHalfBits = 0x3f3504f3;
  const Vec<float> sum = 1 + x;
  const Vec<float> rounding = (x - (sum - 1)) / sum;
  const Vec<uint32_t> k = ((Vec<uint32_t>)sum - kSqrtHalfBits) >> 23;
  const Vec<float> m = (Vec<float>)((Vec<uint32_t>)sum - (k << 23));
  const Vec<float> s = (m - 1) / (m + 1);
  const Vec<float> s2 = s * s;
  const Vec<float> log_m = s * (2 + s2 * (2 / 3.f + s2 * (2 / 5.f + s2 * (2 / 7.f + s2 * (2 / 9.f)))));
  return __builtin_convertvector((Vec<int32_t>)k, Vec<float>) * 0.693147181f + (log_m + rounding);
}

inline Vec<double> exp_nonpositive(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::exp(x[i]);
  return x;
}

inline Vec<double> log1p_nonnegative(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::log1p(x[i]);
  return x;
}

}  // namespace pft3a::PFT3A_ISA
