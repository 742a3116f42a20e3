#include "binding/tensor.h"

#include <pybind11/gil_safe_call_once.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <utility>

namespace pft3a {
namespace {

struct DTypeInfo {
  const char* name;
  dlpack::TypeCode type_code;
  uint8_t bits;
};

// In the order of DType.
constexpr DTypeInfo kDTypeInfos[] = {
    {"float32", dlpack::kFloat, 32},   {"float64", dlpack::kFloat, 64}, {"float16", dlpack::kFloat, 16},
    {"bfloat16", dlpack::kBFloat, 16}, {"bool", dlpack::kBool, 8},      {"uint8", dlpack::kUInt, 8},
    {"int32", dlpack::kInt, 32},       {"int64", dlpack::kInt, 64},
};

constexpr size_t kCpuAlignment = 64;
constexpr size_t kGpuAlignment = 256;  // as from cudaMalloc, so that rows coalesce alike
constexpr size_t kGpuBlockBytes = 64 << 10;

py::str intern_string(const char* text) { return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(text)); }

// Takes the new reference that a C API function returned, or throws the exception that it set.
py::object steal_result(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Looked up once, because the lookups would be most of a small call's cost.
struct TorchApi {
  py::module_ module = py::module_::import("torch");
  py::object tensor_type = module.attr("Tensor");
  py::object empty = module.attr("empty");
  py::object uint8 = module.attr("uint8");
  py::object get_num_threads = module.attr("get_num_threads");
  py::str device = intern_string("device");
  py::str is_neg = intern_string("is_neg");
  py::str storage_offset = intern_string("storage_offset");
  py::tuple empty_keywords = py::make_tuple(intern_string("dtype"), device);
  const dlpack::ExchangeApi* exchange = py::capsule(tensor_type.attr("__dlpack_c_exchange_api__"));

  TorchApi() {
    if (exchange->major_version != dlpack::kMajorVersion)
      throw py::import_error("torch's DLPack major version must be " + std::to_string(dlpack::kMajorVersion) +
                             ", got " + std::to_string(exchange->major_version));
  }
};

const TorchApi& get_torch_api() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<TorchApi> storage;
  return storage.call_once_and_store_result([] { return TorchApi(); }).get_stored();
}

// tensor.name(), without the bound method that pybind11 would build.
py::object call_tensor_method(py::handle tensor, const py::str& name) {
  return steal_result(PyObject_CallMethodNoArgs(tensor.ptr(), name.ptr()));
}

std::string format_mismatch(const char* name, const std::string& expected, py::handle actual) {
  return std::string(name) + " must " + expected + ", got " + std::string(py::str(actual));
}

std::string format_dtypes(DTypes dtypes) {
  std::string text;
  for (size_t i = 0; i < std::size(kDTypeInfos); ++i)
    if (dtypes.has(DType(i))) text += std::string(text.empty() ? "" : " or ") + kDTypeInfos[i].name;
  return text;
}

std::string format_shape(Shape shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  return "[" + text + "]";
}

// The result's `data` includes its `byte_offset`. DLPack does not report torch's negative bit.
dlpack::Tensor describe_tensor(py::handle tensor, const char* name) {
  const TorchApi& torch = get_torch_api();
  if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr())))
    throw py::type_error(format_mismatch(name, "be a tensor", py::type::handle_of(tensor)));
  dlpack::Tensor descriptor;
  if (torch.exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &descriptor) != 0) {
    py::raise_from(PyExc_ValueError, (std::string(name) + " must be a dense tensor with data on cpu or cuda").c_str());
    throw py::error_already_set();
  }
  descriptor.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(descriptor.data) + descriptor.byte_offset);
  return descriptor;
}

std::optional<DType> find_dtype(const dlpack::Tensor& descriptor) {
  for (size_t i = 0; i < std::size(kDTypeInfos); ++i)
    if (kDTypeInfos[i].type_code == descriptor.type_code && kDTypeInfos[i].bits == descriptor.bits) return DType(i);
  return std::nullopt;
}

bool has_shape(const dlpack::Tensor& descriptor, Shape shape) {
  return std::equal(shape.begin(), shape.end(), descriptor.shape, descriptor.shape + descriptor.ndim,
                    [](int64_t expected, int64_t actual) { return expected == kAnySize || expected == actual; });
}

// For a tensor that is not empty. The stride of a dimension of size 1 is arbitrary.
bool is_contiguous(const dlpack::Tensor& descriptor) {
  int64_t expected_stride = 1;
  for (int i = descriptor.ndim - 1; i >= 0; --i) {
    if (descriptor.shape[i] != 1 && descriptor.strides[i] != expected_stride) return false;
    expected_stride *= descriptor.shape[i];
  }
  return true;
}

// True for lazy zeros, which autograd passes on from some operators, and for freed storage. Their storage has a null
// pointer, so their address equals their storage offset.
bool has_null_storage(py::handle tensor, const dlpack::Tensor& descriptor) {
  constexpr uint64_t kMaxStorageBytes = uint64_t(1) << 40;  // most real addresses are higher, which saves the call
  const uint64_t address = reinterpret_cast<uintptr_t>(descriptor.data);
  if (address >= kMaxStorageBytes) return false;
  return address == call_tensor_method(tensor, get_torch_api().storage_offset).cast<uint64_t>() * (descriptor.bits / 8);
}

InstructionSet detect_instruction_set() {
  InstructionSet supported = InstructionSet::kBaseline;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2"))
    supported = InstructionSet::kAvx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    supported = InstructionSet::kAvx512;
#endif
  const char* variable = std::getenv("PFT3A_CPU_ISA");
  const std::string limit = variable ? variable : "avx512";
  if (limit == "baseline") return InstructionSet::kBaseline;
  if (limit == "avx2") return std::min(supported, InstructionSet::kAvx2);
  if (limit == "avx512") return supported;
  throw py::value_error("PFT3A_CPU_ISA must be baseline, avx2 or avx512, got " + limit);
}

}  // namespace

// Each thread keeps one block for small CPU scratch. The block stays in cache, and malloc does not return its pages to
// the system between calls.
struct Arena {
  alignas(kCpuAlignment) char bytes[1 << 20];
};
static thread_local std::unique_ptr<Arena> idle_arena;

Launch::~Launch() {
  if (arena_) idle_arena.reset(arena_);
}

int64_t get_element_size(DType dtype) { return kDTypeInfos[int(dtype)].bits / 8; }

InstructionSet get_instruction_set() {
  static const InstructionSet selected = detect_instruction_set();
  return selected;
}

View Launch::view(py::handle tensor, const char* name, DTypes dtypes, Shape shape) {
  return read_tensor(tensor, name, dtypes, &shape, /*may_copy=*/false);
}

View Launch::input(py::handle tensor, const char* name, DTypes dtypes, Shape shape) {
  return read_tensor(tensor, name, dtypes, &shape, /*may_copy=*/true);
}

View Launch::flat_view(py::handle tensor, const char* name, DTypes dtypes) {
  return read_tensor(tensor, name, dtypes, nullptr, /*may_copy=*/false);
}

View Launch::read_tensor(py::handle tensor, const char* name, DTypes dtypes, const Shape* shape, bool may_copy) {
  const dlpack::Tensor descriptor = describe_tensor(tensor, name);
  check_device(tensor, name, descriptor);
  const std::optional<DType> dtype = find_dtype(descriptor);
  if (!dtype || !dtypes.has(*dtype))
    throw py::type_error(format_mismatch(name, "be " + format_dtypes(dtypes), tensor.attr("dtype")));
  if (shape && !has_shape(descriptor, *shape))
    throw py::value_error(format_mismatch(name, "have shape " + format_shape(*shape), py::list(tensor.attr("shape"))));

  View view{descriptor.data, 1, 1, *dtype, true};
  for (int i = 0; i < descriptor.ndim; ++i) (i == 0 ? view.rows : view.cols) *= descriptor.shape[i];
  if (view.size() == 0) return view;

  const TorchApi& torch = get_torch_api();
  if (has_null_storage(tensor, descriptor)) {
    if (tensor.attr("untyped_storage")().attr("nbytes")().cast<size_t>() == 0)
      throw py::value_error(std::string(name) + " must hold data, got a tensor whose storage was freed");
  } else if (is_contiguous(descriptor) && call_tensor_method(tensor, torch.is_neg).ptr() == Py_False) {
    return view;
  }
  if (!may_copy) throw py::value_error(std::string(name) + " must be contiguous and not lazy, as it is written");
  temporaries_.push_back(tensor.attr("clone")(py::arg("memory_format") = torch.module.attr("contiguous_format")));
  view.data = describe_tensor(temporaries_.back(), name).data;
  if (!view.data)  // a subclass that only wraps other tensors
    throw py::value_error(format_mismatch(name, "hold data", py::type::handle_of(tensor)));
  return view;
}

void Launch::check_device(py::handle tensor, const char* name, const dlpack::Tensor& descriptor) {
  const bool is_cuda = descriptor.device_type == dlpack::kCuda;
  if (!is_cuda && descriptor.device_type != dlpack::kCpu && descriptor.device_type != dlpack::kCudaHost)
    throw py::value_error(format_mismatch(name, "be on cpu or cuda", tensor.attr("device")));
  const int device_index = is_cuda ? descriptor.device_id : -1;
  if (!first_tensor_) {
    first_tensor_ = py::reinterpret_borrow<py::object>(tensor);
    device_index_ = device_index;
  } else if (device_index != device_index_) {
    const std::string expected_device = py::str(first_tensor_.attr("device"));
    throw py::value_error(format_mismatch(name, "be on " + expected_device, tensor.attr("device")));
  }
}

void* Launch::get_current_stream() const {
  void* current_stream = nullptr;
  if (on_gpu() && get_torch_api().exchange->current_work_stream(dlpack::kCuda, device_index_, &current_stream) != 0)
    throw py::error_already_set();
  return current_stream;
}

void Launch::prepare_cpu_launch() {
  if (on_gpu()) throw std::runtime_error("got CUDA tensors, but this build has no CUDA kernels");
  // OpenMP's own setting does not reach a new Python thread.
  threads = steal_result(PyObject_CallNoArgs(get_torch_api().get_num_threads.ptr())).cast<int>();
}

void* Launch::allocate(size_t bytes) {
  if (PFT3A_EMULATED) return allocate_on_cpu(bytes);  // the address sanitizer needs separate allocations
  const size_t alignment = on_gpu() ? kGpuAlignment : kCpuAlignment;
  const size_t aligned_bytes = ceil_div(bytes, alignment) * alignment;
  if (!block_.next && on_gpu() && aligned_bytes <= kGpuBlockBytes) {
    block_ = {static_cast<char*>(allocate_on_gpu(kGpuBlockBytes)), kGpuBlockBytes};
  } else if (!block_.next && !on_gpu()) {
    arena_ = idle_arena ? idle_arena.release() : new Arena;
    block_ = {arena_->bytes, sizeof(Arena)};
  }
  if (aligned_bytes > block_.free_bytes) return on_gpu() ? allocate_on_gpu(bytes) : allocate_on_cpu(bytes);
  block_.free_bytes -= aligned_bytes;
  return std::exchange(block_.next, block_.next + aligned_bytes);
}

// torch.empty(bytes, dtype=torch.uint8, device=device). DLPack's allocator would not raise torch.OutOfMemoryError.
void* Launch::allocate_on_gpu(size_t bytes) {
  const TorchApi& torch = get_torch_api();
  const py::int_ size(bytes);
  const py::object device = first_tensor_.attr(torch.device);
  PyObject* const arguments[] = {size.ptr(), torch.uint8.ptr(), device.ptr()};
  temporaries_.push_back(
      steal_result(PyObject_Vectorcall(torch.empty.ptr(), arguments, 1, torch.empty_keywords.ptr())));
  return describe_tensor(temporaries_.back(), "scratch").data;
}

void* Launch::allocate_on_cpu(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, kCpuAlignment, std::max<size_t>(bytes, 1))) throw std::bad_alloc();
  cpu_scratch_.emplace_back(memory, std::free);
  if (PFT3A_EMULATED) std::memset(memory, 0xff, bytes);  // NaN, which exposes a read of uninitialized memory
  return memory;
}

}  // namespace pft3a
