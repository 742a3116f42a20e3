// The extension module. Its functions write into outputs that Python has allocated.
#include "binding/tensor.h"
#include "build_facts.h"

namespace pft3a {

void bind_correction(py::module_& module);
void bind_operators(py::module_& module);
void bind_paper_rule(py::module_& module);
void bind_repair(py::module_& module);
void bind_row_buffer(py::module_& module);
void bind_weight_update(py::module_& module);

static std::string cuda_unusable_reason([[maybe_unused]] int device) {
#if PFT3A_WITH_CUDA
  return cuda::unusable_reason(device);
#else
  return kCudaOffReason;
#endif
}

static py::dict build_facts() {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
  using namespace py::literals;
  return py::dict("cuda"_a = bool(PFT3A_WITH_CUDA), "cuda_off_reason"_a = kCudaOffReason, "nvcc"_a = kNvccVersion,
                  "cuda_architectures"_a = kCudaArchitectures, "compiler"_a = kCompiler, "openmp"_a = kOpenMp,
                  "cpu_instructions"_a = kNames[int(get_instruction_set())]);
}

}  // namespace pft3a

PYBIND11_MODULE(_native, module, pybind11::mod_gil_not_used()) {
  using namespace pft3a;
  module.def("build_facts", build_facts);
  module.def("cuda_unusable_reason", cuda_unusable_reason, py::arg("device"));
#if PFT3A_WITH_CUDA
  module.def("cuda_use_clusters", cuda::use_clusters, py::arg("device"), py::arg("enabled"));
  module.def(
      "create_stream", [](int device) { return reinterpret_cast<uintptr_t>(cuda::create_stream(device)); },
      py::arg("device"));
#endif
  module.attr("MAX_ROWS") = kMaxRows;
  module.attr("MAX_FEATURES") = kMaxFeatures;
  module.attr("MAX_CUDA_MATRIX_SIZE") = cuda::kMaxMatrixSize;
  module.attr("MAX_CLASSES") = kMaxClasses;
  module.attr("MAX_DIRECTIONS") = kMaxDirections;
  bind_correction(module);
  bind_operators(module);
  bind_paper_rule(module);
  bind_repair(module);
  bind_row_buffer(module);
  bind_weight_update(module);
}
