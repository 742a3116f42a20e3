// The matrix storage of the covariance and the eigensolver.
#pragma once
#include "cpu/rows.h"

namespace pft3a::PFT3A_ISA {

// Returns a row stride of an odd number of cache lines, so that a column maps to all cache sets.
template <class Real> constexpr int compute_padded_stride(int size) {
  constexpr int kCacheLineElements = 64 / sizeof(Real);
  return (ceil_div(size, kCacheLineElements) | 1) * kCacheLineElements;
}

// The lower triangle. A row is initialized and finite up to the end of the vector that holds its diagonal entry. Zero
// rows and columns (dead units are common) may be omitted: row i is row `columns[i]` of the full matrix.
template <class Real> struct SymmetricMatrix {
  int size, stride;
  const int* columns;
  Real* data;

  SymmetricMatrix(int size, const int* columns, Context& context)
      : size(size), stride(compute_padded_stride<Real>(size)), columns(columns) {
    const size_t count = size_t(round_up(size, 8)) * stride;  // whole register tiles
    data = context.scratch<Real>(count);
    advise_huge_pages(data, count * sizeof(Real));
  }

  Real* row(int i) const { return data + i * stride; }
  static int get_row_length(int i) { return round_up(i + 1, kLanes<Real>); }
};

// Writes the indices of all nonzero columns and of up to `extra_count` zero ones, ascending. Returns their count.
template <class IsNonzero> int select_columns(int width, int extra_count, int* columns, IsNonzero is_nonzero) {
  int count = 0;
  for (int c = 0; c < width; ++c)
    if (is_nonzero(c) || extra_count-- > 0) columns[count++] = c;
  return count;
}

}  // namespace pft3a::PFT3A_ISA
