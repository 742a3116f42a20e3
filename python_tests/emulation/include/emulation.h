// Runs a kernel on the host, with one fiber per thread. A violation of CUDA's rules prints a message and aborts.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// These always describe the fiber that is running.
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

struct Device {
  int shared_bytes = 227 * 1024;  // the opt-in limit per block
  int multiprocessor_count = 8;
  int max_cluster_count = 1;  // resident at once
};
const Device& get_device();

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  bool is_cooperative, is_cluster;
  const void* kernel;
  std::function<void()> thread_body;
};
void run_kernel(const Launch& launch);
void allow_shared_bytes(const void* kernel, int bytes);

void* driver();  // for dlsym
int get_current_device();
void set_device(int device);  // creates its context

[[noreturn]] void fail(const char* format, ...);

// Identifies a barrier or warp operation.
struct SourceLocation {
  const char* file;
  int line;
  SourceLocation(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, SourceLocation location);  // the values of all 32 lanes
int count_block_votes(bool vote, SourceLocation location);                                 // a barrier
void sync_grid(SourceLocation location);

void* get_shared_memory();
void store_in_peer(float* local_address, int peer, float value);  // within a cluster
void fill_with_poison(void* start, size_t bytes);                 // simulates uninitialized memory
void mark_inaccessible(const void* start, size_t bytes);          // makes any access to them an error

// Simulates an approximate instruction: clears the last bit, and flushes subnormal numbers to zero.
float approximate_result(float exact);

}  // namespace emulation
