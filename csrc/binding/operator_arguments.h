// Reads the arguments that several operators share. The sizes n, d and m are as in common/operators.h.
#pragma once
#include <algorithm>
#include <string>

#include "binding/tensor.h"

namespace pft3a {

// Each method checks a tensor against the sizes and the dtype that earlier calls have set.
class OperatorArguments {
 public:
  enum Access { kRead, kWrite };

  Launch launch;
  int64_t n = kAnySize;
  int64_t d = kAnySize;
  int64_t m = kAnySize;
  DType real_dtype = DType::kFloat32;

  template <class Number> static Number check_range(const char* name, Number value, int64_t min, int64_t max) {
    if (!(value >= min && value <= max))
      throw py::value_error(py::str("{} must be from {} to {}, got {}").format(name, min, max, value));
    return value;
  }

  View read_tensor(py::handle tensor, const char* name, DTypes dtypes, Shape shape, Access access = kRead) {
    return access == kRead ? launch.input(tensor, name, dtypes, shape) : launch.view(tensor, name, dtypes, shape);
  }

  View read_real(py::handle tensor, const char* name, Shape shape, Access access = kRead) {
    return read_tensor(tensor, name, real_dtype, shape, access);
  }

  View read_gradient(py::handle tensor, const char* name, const View& input) {
    return read_tensor(tensor, name, input.dtype, {input.rows, input.cols}, kWrite);
  }

  // Sets n and `real_dtype`. Either all such tensors of a call are float64, or none is.
  View read_rows(py::handle tensor, const char* name, Shape shape, Access access = kRead) {
    constexpr DTypes kNarrowFloat = DTypes(DType::kFloat32) | DType::kFloat16 | DType::kBFloat16;
    const DTypes compatible_dtypes = real_dtype == DType::kFloat64 ? real_dtype : kNarrowFloat;
    const View view = read_tensor(tensor, name, n == kAnySize ? kFloat : compatible_dtypes, shape, access);
    n = check_range("the number of rows", view.rows, 0, kMaxRows);
    real_dtype = get_real_dtype(view);
    return view;
  }

  View read_logits(py::handle tensor) {
    const View view = read_rows(tensor, "logits", {n, kAnySize});
    check_range("the number of classes", view.cols, 1, kMaxClasses);
    return view;
  }

  // Sets d.
  View read_features(py::handle tensor, const char* name, Access access = kRead) {
    const View view = read_rows(tensor, name, {n, kAnySize}, access);
    d = check_range("the number of features", view.cols, 1, kMaxFeatures);
    return view;
  }

  // Sets d and `real_dtype`.
  View read_matrix(py::handle tensor) {
    const View view = read_tensor(tensor, "matrix", kReal, {kAnySize, kAnySize});
    const int64_t max_size = launch.on_gpu() || PFT3A_EMULATED ? cuda::kMaxMatrixSize : kMaxFeatures;
    d = check_range("the matrix's size", view.rows, 1, max_size);
    check_range("the matrix's width", view.cols, d, d);
    real_dtype = view.dtype;
    return view;
  }

  // Sets m. A count of 0 means no subspace: the directions are then the d features.
  void set_direction_count(int64_t count, int64_t min_count, int64_t max_count) {
    check_range("the number of directions", count, min_count, std::min(max_count, kMaxDirections));
    m = count == 0 ? d : count;
  }

  // Sets m. A basis without columns gives an absent view.
  View read_basis(py::handle tensor, const char* name, int64_t min_count, int64_t max_count, Access access = kRead) {
    const View view = read_real(tensor, name, {d, kAnySize}, access);
    set_direction_count(view.cols, min_count, max_count);
    return view.cols == 0 ? View{} : view;
  }

  View read_projected(py::handle tensor, const View& basis, Access access = kRead) {
    return basis.present ? read_real(tensor, "projected", {n, m}, access) : View{};
  }

  View read_mask_or_groups(py::handle tensor) {
    return read_tensor(tensor, "mask", DTypes(DType::kBool) | DType::kUInt8, {n});
  }

  View read_groups(py::handle tensor, Access access = kRead) {
    return read_tensor(tensor, "groups", DType::kUInt8, {n}, access);
  }

  View read_counts(py::handle tensor, Access access = kRead) {
    return read_tensor(tensor, "counts", DType::kInt32, {2}, access);
  }

  View read_row_count(py::handle tensor) { return launch.optional_input(tensor, "row_count", DType::kInt32, {}); }

  View read_slopes(py::handle tensor, Access access = kRead) { return read_real(tensor, "slopes", {2, m, 3}, access); }

  // With None, the status goes to scratch. A failure also shows as NaN.
  View read_status(py::handle tensor) {
    if (tensor.is_none()) return allocate_view(DType::kInt32, 2);
    return read_tensor(tensor, "status", DType::kInt32, {2}, kWrite);
  }

  View allocate_view(DType dtype, int64_t rows, int64_t cols = 1) {
    return {launch.scratch<char>(rows * cols * get_element_size(dtype)), rows, cols, dtype, true};
  }
};

}  // namespace pft3a
