// Appends a small call's rows to the row buffer, in a fraction of the time that indexing a tensor takes.
#include <cstring>

#include "binding/tensor.h"

namespace pft3a {
namespace {

// Copies each of `tensors` into its storage from row `start` on. Returns false, perhaps after copying some, unless
// every pair is contiguous on the CPU, with one supported dtype and one row size.
bool copy_cpu_rows(const py::list& storages, const py::list& tensors, int64_t start) {
  if (storages.size() != tensors.size() || start < 0) return false;
  Launch launch;
  try {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const View storage = launch.flat_view(storages[i], "a storage", DTypes(~0u));
      if (launch.on_gpu()) return false;
      const View rows = launch.flat_view(tensors[i], "a tensor", storage.dtype);
      if (rows.cols != storage.cols || start + rows.rows > storage.rows) return false;
      const int64_t row_bytes = rows.cols * get_element_size(rows.dtype);
      if (rows.size()) std::memcpy(storage.as<char>() + start * row_bytes, rows.data, rows.rows * row_bytes);
    }
  } catch (const py::builtin_exception&) {  // a check of `flat_view`
    return false;
  }
  return true;
}

}  // namespace

void bind_row_buffer(py::module_& module) {
  using namespace py::literals;
  module.def("copy_cpu_rows", copy_cpu_rows, "storages"_a, "tensors"_a, "start"_a);
}

}  // namespace pft3a
