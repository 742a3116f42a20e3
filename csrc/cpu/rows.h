// Access to rows of any float type as Real. Half types are converted through a buffer; others are used in place.
#pragma once
#include <array>
#include <limits>

#include "common/context.h"
#include "common/operators.h"
#include "cpu/simd.h"

namespace pft3a::PFT3A_ISA {

template <class Real> constexpr Real kNaN = std::numeric_limits<Real>::quiet_NaN();

// Calls body(Real{}) with the type in which this input is accumulated.
template <class Body> void dispatch_real_type(const View& input, Body body) {
  if (input.dtype == DType::kFloat64) return body(double{});
  body(float{});
}

template <class T> T* allocate_zeros(Context& context, size_t count) {
  return static_cast<T*>(std::memset(context.scratch<T>(count), 0, count * sizeof(T)));
}

// Writes a basis [d, m] as m rows, `stride` apart, and returns them.
template <class Real> Real* transpose(const View& basis, int stride, Real* rows) {
  for (int j = 0; j < basis.cols; ++j)
    for (int c = 0; c < basis.rows; ++c) rows[j * stride + c] = basis.as<Real>()[c * basis.cols + j];
  return rows;
}

inline bool is_half(const View& view) { return view.dtype == DType::kFloat16 || view.dtype == DType::kBFloat16; }

// `first` and `count` are in elements.
void convert_to_float(const View& input, int64_t first, int64_t count, float* output);
void convert_from_float(const float* input, int64_t count, const View& output, int64_t first);

// Buffers at most ELEMENTS elements.
template <class Real, int ELEMENTS = kMaxFeatures> class RowBuffer {
 public:
  explicit RowBuffer(const View& view) : view_(view), in_place_(!is_half(view)) {}

  const Real* read(int64_t row, int64_t rows = 1) {
    if constexpr (std::is_same_v<Real, float>)
      if (!in_place_) convert_to_float(view_, row * view_.cols, rows * view_.cols, buffer_);
    return get_pointer(row);
  }

  // Returns the address at which to write rows before `commit`.
  Real* get_pointer(int64_t row) { return in_place_ ? view_.as<Real>() + row * view_.cols : buffer_; }

  void commit(int64_t row, int64_t rows = 1) {
    if constexpr (std::is_same_v<Real, float>)
      if (!in_place_) convert_from_float(buffer_, rows * view_.cols, view_, row * view_.cols);
  }

 private:
  const View view_;
  const bool in_place_;
  alignas(64) Real buffer_[std::is_same_v<Real, float> ? ELEMENTS : 1];
};

// For reading several scattered rows at once.
template <class Real, int COUNT> struct RowBuffers : std::array<RowBuffer<Real>, COUNT> {
  explicit RowBuffers(const View& view) : RowBuffers(view, std::make_index_sequence<COUNT>{}) {}
  template <size_t... I> RowBuffers(const View& view, std::index_sequence<I...>)
      : std::array<RowBuffer<Real>, COUNT>{((void)I, RowBuffer<Real>(view))...} {}
};

// The indices of the rows in one set, ascending.
struct RowIndices {
  const int32_t* rows;
  int64_t count;
};

struct RowSets {
  const uint8_t* groups;
  RowIndices source, target;
  RowSets(const View& groups, Context& context);
};

// Requests huge pages for a large array that is about to be written. For newly mapped memory, faulting in 4 KB pages
// takes longer than the writes.
void advise_huge_pages(void* data, size_t bytes);

inline void advise_huge_pages(const View& x) {
  advise_huge_pages(x.data, x.size() * (is_half(x) ? 2 : x.dtype == DType::kFloat32 ? 4 : 8));
}

}  // namespace pft3a::PFT3A_ISA
