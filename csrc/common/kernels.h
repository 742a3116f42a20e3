// Every back end overloads `run` for every call. Kernels report errors by throwing.
#pragma once
#include <string>

#include "common/context.h"
#include "common/correction.h"
#include "common/operators.h"
#include "common/paper_rule.h"
#include "common/repair.h"
#include "common/weight_update.h"

#define PFT3A_DECLARE_RUN(Call) void run(const Call& call, Context& context);
#define PFT3A_KERNELS                \
  PFT3A_OPERATORS(PFT3A_DECLARE_RUN) \
  PFT3A_REPAIR(PFT3A_DECLARE_RUN)    \
  PFT3A_PAPER_RULE(PFT3A_DECLARE_RUN) PFT3A_DECLARE_RUN(WeightUpdate) PFT3A_DECLARE_RUN(Correction)

// The sources in cpu/ are compiled once per instruction set, each time into the namespace pft3a::PFT3A_ISA.
namespace pft3a::baseline {
PFT3A_KERNELS
}
namespace pft3a::avx2 {
PFT3A_KERNELS
}
namespace pft3a::avx512 {
PFT3A_KERNELS
}

namespace pft3a::cuda {
PFT3A_KERNELS

// Makes a device current for its own lifetime.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  void* previous_context_ = nullptr;
};

// A cudaStream_t that does not wait for the default stream, and lives as long as the process.
void* create_stream(int device);

// Whether the eigensolver now runs as a cluster on this device. It does not until it is asked to.
bool use_clusters(int device, bool enabled);

// Why our CUDA runtime cannot reach a device, such as an old driver, or "" if it can. Creates no context.
std::string unusable_reason(int device);
}  // namespace pft3a::cuda
