// The parts of the DLPack 1.3 ABI that read a tensor. Every version with the same major number keeps this layout.
#pragma once
#include <cstdint>

namespace pft3a::dlpack {

constexpr uint32_t kMajorVersion = 1;

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device_id;
  int32_t ndim;
  TypeCode type_code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;    // owned by the tensor, like `strides`
  int64_t* strides;  // in elements
  uint64_t byte_offset;
};

// The table in the capsule `Tensor.__dlpack_c_exchange_api__`. A function that fails sets a Python exception and
// returns -1.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  void* prev_api;
  void* managed_tensor_allocator;
  void* managed_tensor_from_py_object_no_sync;
  void* managed_tensor_to_py_object_no_sync;
  int (*dltensor_from_py_object_no_sync)(void* object, Tensor* tensor);
  int (*current_work_stream)(DeviceType device_type, int32_t device_id, void** stream);
};

}  // namespace pft3a::dlpack
