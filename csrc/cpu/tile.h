// The register tile of a matrix product, which the covariance and the features' gradient share.
#pragma once
#include "cpu/simd.h"

namespace pft3a::PFT3A_ISA {

// Leaves registers for one step's operands.
constexpr int kTileRows = kRegisters / 4;
constexpr int kTileVectors = 3;

// Calls emit(i, v, sum over t < depth of a[t][i A_STEP] * (vector v of b[t])) for i < ROWS and v < VECTORS.
template <int ROWS, int VECTORS, int A_STEP = 1, class Real, class Emit>
PFT3A_INLINE void multiply_tile(const Real* a, int64_t a_stride, const Real* b, int64_t b_stride, int depth,
                                Emit emit) {
  Vec<Real> sums[ROWS][VECTORS];
  PFT3A_UNROLL for (int i = 0; i < ROWS; ++i) PFT3A_UNROLL for (int v = 0; v < VECTORS; ++v) sums[i][v] = Vec<Real>{};
  for (int t = 0; t < depth; ++t, a += a_stride, b += b_stride) {
    Vec<Real> right[VECTORS];
    PFT3A_UNROLL for (int v = 0; v < VECTORS; ++v) right[v] = load(b + v * kLanes<Real>);
    PFT3A_UNROLL for (int i = 0; i < ROWS; ++i) {
      PFT3A_UNROLL for (int v = 0; v < VECTORS; ++v) sums[i][v] += a[i * A_STEP] * right[v];
    }
  }
  PFT3A_UNROLL for (int i = 0; i < ROWS; ++i) PFT3A_UNROLL for (int v = 0; v < VECTORS; ++v) emit(i, v, sums[i][v]);
}

// Calls body(std::integral_constant<int, count>{}), for 1 <= count <= MAX_COUNT.
template <int MAX_COUNT, class Body> PFT3A_INLINE void dispatch_constant(int count, Body body) {
  if constexpr (MAX_COUNT > 1)
    if (count < MAX_COUNT) return dispatch_constant<MAX_COUNT - 1>(count, body);
  body(std::integral_constant<int, MAX_COUNT>{});
}

}  // namespace pft3a::PFT3A_ISA
