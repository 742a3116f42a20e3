// Turns torch tensors into checked views through DLPack's C exchange API, so that nothing here links torch.
#pragma once
#include <pybind11/pybind11.h>

#include <cstdlib>
#include <initializer_list>
#include <memory>
#include <vector>

#include "binding/dlpack.h"
#include "common/kernels.h"

namespace pft3a {
namespace py = pybind11;

// The set of element types that an argument may have.
struct DTypes {
  unsigned bits;
  constexpr DTypes(DType dtype) : bits(1u << int(dtype)) {}
  constexpr explicit DTypes(unsigned bits) : bits(bits) {}
  constexpr bool has(DType dtype) const { return bits >> int(dtype) & 1; }
};
constexpr DTypes operator|(DTypes a, DTypes b) { return DTypes(a.bits | b.bits); }
constexpr DTypes kReal = DTypes(DType::kFloat32) | DType::kFloat64;
constexpr DTypes kFloat = kReal | DType::kFloat16 | DType::kBFloat16;

// The dtype in which kernels compute on `input`.
constexpr DType get_real_dtype(const View& input) {
  return input.dtype == DType::kFloat64 ? input.dtype : DType::kFloat32;
}

// In bytes.
int64_t get_element_size(DType dtype);

constexpr int64_t kAnySize = -1;
using Shape = std::initializer_list<int64_t>;

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

// The newest instruction set that this processor supports, or the older one that PFT3A_CPU_ISA names.
InstructionSet get_instruction_set();

// One call from Python: checks its tensors, which must share a device, then runs kernels on that device.
class Launch final : public Context {
 public:
  Launch() = default;
  Launch(const Launch&) = delete;
  ~Launch();

  // For a tensor that kernels write. It must be contiguous.
  View view(py::handle tensor, const char* name, DTypes dtypes, Shape shape);
  View optional_view(py::handle tensor, const char* name, DTypes dtypes, Shape shape) {
    return tensor.is_none() ? View{} : view(tensor, name, dtypes, shape);
  }
  View flat_view(py::handle tensor, const char* name, DTypes dtypes);  // of any shape

  // For a tensor that kernels only read. It is copied if it is strided, lazily negated or lazily zero.
  View input(py::handle tensor, const char* name, DTypes dtypes, Shape shape);
  View optional_input(py::handle tensor, const char* name, DTypes dtypes, Shape shape) {
    return tensor.is_none() ? View{} : input(tensor, name, dtypes, shape);
  }

  bool on_gpu() const { return device_index_ >= 0; }

  // Runs the kernels of each of `calls`, in order. The emulation passes CPU tensors to the CUDA kernels.
  template <class... Calls> void run(const Calls&... calls) {
#if PFT3A_WITH_CUDA
    if (on_gpu() || PFT3A_EMULATED) {
      const cuda::DeviceGuard guard(device_index_);
      stream = get_current_stream();
      return (cuda::run(calls, *this), ...);
    }
#endif
    prepare_cpu_launch();
#if !PFT3A_EMULATED
    [[maybe_unused]] const InstructionSet selected = get_instruction_set();
    const py::gil_scoped_release release;
#ifdef __x86_64__
    if (selected == InstructionSet::kAvx512) return (avx512::run(calls, *this), ...);
    if (selected == InstructionSet::kAvx2) return (avx2::run(calls, *this), ...);
#endif
    (baseline::run(calls, *this), ...);
#endif
  }

 private:
  // A range of scratch memory that is handed out from its start.
  struct ScratchBlock {
    char* next = nullptr;
    size_t free_bytes = 0;
  };

  View read_tensor(py::handle tensor, const char* name, DTypes dtypes, const Shape* shape, bool may_copy);
  void check_device(py::handle tensor, const char* name, const dlpack::Tensor& descriptor);
  void* get_current_stream() const;
  void prepare_cpu_launch();
  void* allocate(size_t bytes) override;
  void* allocate_on_gpu(size_t bytes);
  void* allocate_on_cpu(size_t bytes);

  py::object first_tensor_;              // its device is the call's
  int device_index_ = -1;                // -1 on the CPU
  std::vector<py::object> temporaries_;  // torch's allocator reuses freed memory in stream order, and supports capture
  std::vector<std::unique_ptr<void, void (*)(void*)>> cpu_scratch_;
  struct Arena* arena_ = nullptr;  // this thread's, while this call holds it
  ScratchBlock block_;             // serves the small requests
};

}  // namespace pft3a
