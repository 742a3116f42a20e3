// The scheduler. A lane runs until it must wait for its warp, and a warp until it must wait for its block, so threads
// diverge as far as CUDA allows. A missing barrier then gives a wrong result in some thread order.
//
// This file is compiled without the sanitizers, so that it may fill shared memory across their redzones.
#include "emulation.h"

#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

extern "C" char static_shared_begin[], static_shared_end[];

// Saves the running fiber's stack pointer in *from, and resumes the fiber whose stack pointer is `to`.
extern "C" void switch_fiber(void** from, void* to);
asm(R"(
  .pushsection .text
  switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
  .popsection
)");

namespace emulation {
namespace {

enum class Order { kShuffled, kForward, kBackward };
enum class Defect { kNone, kClusterStores, kApproximations };  // injected into the emulated GPU
enum class Wait { kWarp, kBlock, kGrid, kExit };

struct WaitPoint {
  Wait wait = Wait::kExit;
  SourceLocation location;
};

struct Block {
  dim3 index;
  std::vector<void*> stack_pointers;
  std::vector<char> get_dynamic_shared, saved_static_shared;
};

Device emulated_device;
Order order = Order::kShuffled;
Defect defect = Defect::kNone;
char poison_byte = char(0xff);  // NaN, or an index out of range
int launch_count = 0;
int cluster_count = 0;
uintptr_t context = 0;  // the current one: its device's index plus 1, or 0 for none
unsigned devices_with_context = 0;
std::mt19937 generator;
std::map<const void*, size_t> allowed_shared_bytes;

const Launch* launch;
Block *block, *resident_blocks;
void* scheduler;
std::vector<unsigned> lane_order;  // the order in which a warp's lanes run
int lane_position;                 // the running lane's index in `lane_order`
WaitPoint warp_wait_point;         // where the running warp's first lane stopped
uint64_t slots[2][32];  // double-buffered: a lane may write the next exchange before another has read this one
int slot_buffer;
int votes, counted_votes;

std::vector<unsigned> make_schedule(size_t count) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kBackward) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), generator);
  return indices;
}

void check_convergence(const WaitPoint& a, const WaitPoint& b) {
  if (a.wait == b.wait && a.location.line == b.location.line) return;
  constexpr const char* kActions[] = {"waits for its warp", "waits for its block", "waits for the grid", "has ended"};
  fail("divergence or deadlock: a thread %s (%s:%d) while another %s (%s:%d)", kActions[int(a.wait)], a.location.file,
       a.location.line, kActions[int(b.wait)], b.location.file, b.location.line);
}

// Switches to the warp's next lane. After the last lane, a warp operation completes, or the scheduler resumes.
void yield_lane(WaitPoint wait_point) {
  if (lane_position == 0) warp_wait_point = wait_point;
  check_convergence(warp_wait_point, wait_point);
  void** current = &block->stack_pointers[threadIdx.x];
  lane_position = (lane_position + 1) % 32;
  if (lane_position == 0 && wait_point.wait != Wait::kWarp) return switch_fiber(current, scheduler);
  if (lane_position == 0) slot_buffer ^= 1;
  threadIdx.x = threadIdx.x / 32 * 32 + lane_order[lane_position];
  switch_fiber(current, block->stack_pointers[threadIdx.x]);
}

void run_thread() {
  launch->thread_body();
  yield_lane({Wait::kExit, {}});
}

// Returns a stack on which switch_fiber starts run_thread. The odd size spreads the stacks over the cache sets.
void* initialize_stack(size_t index) {
  constexpr size_t kStackBytes = 128 * 1024 + 320;
  constexpr size_t kMaxStacks = 16 * 1024;
  static char* const stacks = static_cast<char*>(mmap(nullptr, kMaxStacks * kStackBytes, PROT_READ | PROT_WRITE,
                                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  void** top = reinterpret_cast<void**>(stacks + (index + 1) * kStackBytes);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(run_thread);
  return top - 8;
}

// Not memset and memcpy, which the sanitizer intercepts.
void copy_unchecked(char* to, const char* from, size_t bytes) {
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes)::"memory");
}

size_t count_static_shared_bytes() { return static_shared_end - static_shared_begin; }

void start_block(Block& new_block, size_t index, size_t first_stack) {
  const dim3 grid = launch->grid;
  new_block.index = dim3(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
  new_block.stack_pointers.resize(blockDim.x);
  for (size_t i = 0; i < blockDim.x; ++i) new_block.stack_pointers[i] = initialize_stack(first_stack + i);
  new_block.get_dynamic_shared.resize(launch->shared_bytes);
  fill_with_poison(new_block.get_dynamic_shared.data(), launch->shared_bytes);
  fill_with_poison(static_shared_begin, count_static_shared_bytes());
}

// Runs a block until it ends or waits for the grid.
WaitPoint run_block(Block& running) {
  block = &running;
  blockIdx = running.index;
  for (;;) {
    const std::vector<unsigned> warps = make_schedule(blockDim.x / 32);
    WaitPoint first;
    for (unsigned warp : warps) {
      threadIdx = dim3(32 * warp + lane_order[0], 0, 0);
      switch_fiber(&scheduler, running.stack_pointers[threadIdx.x]);
      if (warp == warps[0]) first = warp_wait_point;
      check_convergence(first, warp_wait_point);
    }
    if (first.wait != Wait::kBlock) return first;
    counted_votes = votes;
    votes = 0;
  }
}

void run_independent(size_t count) {
  Block running;
  for (unsigned index : make_schedule(count)) {
    start_block(running, index, 0);
    if (run_block(running).wait == Wait::kGrid) fail("deadlock: a grid barrier outside a cooperative launch");
  }
}

void run_cooperative(size_t count) {
  if (count > size_t(emulated_device.multiprocessor_count))
    fail("%zu cooperative blocks might not all be resident", count);
  std::vector<Block> blocks(count);
  resident_blocks = blocks.data();
  for (size_t index = 0; index < count; ++index) {
    start_block(blocks[index], index, index * blockDim.x);
    blocks[index].saved_static_shared.assign(count_static_shared_bytes(), poison_byte);
  }
  WaitPoint first;
  do {
    const std::vector<unsigned> indices = make_schedule(count);
    for (unsigned index : indices) {
      char* saved = blocks[index].saved_static_shared.data();
      copy_unchecked(static_shared_begin, saved, count_static_shared_bytes());
      const WaitPoint reached = run_block(blocks[index]);
      copy_unchecked(saved, static_shared_begin, count_static_shared_bytes());
      if (index == indices[0]) first = reached;
      check_convergence(first, reached);
    }
  } while (first.wait == Wait::kGrid);
}

void check_limits(const Launch& next) {
  const dim3 grid = next.grid;
  const dim3 threads = next.block;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
    fail("invalid grid of %u x %u x %u blocks", grid.x, grid.y, grid.z);
  if (threads.x == 0 || threads.x > 1024 || threads.x % 32 != 0 || threads.y != 1 || threads.z != 1)
    fail("invalid block of %u x %u x %u threads: expected one dimension of 1 to 32 warps", threads.x, threads.y,
         threads.z);
  if (next.is_cluster && emulated_device.max_cluster_count == 0)
    fail("a cluster launch on a device with max_cluster_count 0");
  const size_t allowed = allowed_shared_bytes.try_emplace(next.kernel, 48 * 1024).first->second;
  if (next.shared_bytes > allowed)
    fail("%zu bytes of shared memory exceed the limit of %zu", next.shared_bytes, allowed);
}

}  // namespace

const Device& get_device() { return emulated_device; }

void run_kernel(const Launch& next) {
  check_limits(next);
  ++launch_count;
  cluster_count += next.is_cluster;
  launch = &next;
  gridDim = next.grid;
  blockDim = next.block;
  lane_order = make_schedule(32);
  const size_t block_count = size_t(gridDim.x) * gridDim.y * gridDim.z;
  if (next.is_cooperative || next.is_cluster) {
    run_cooperative(block_count);
  } else {
    run_independent(block_count);
  }
}

void allow_shared_bytes(const void* kernel, int bytes) {
  if (bytes > emulated_device.shared_bytes)
    fail("%d bytes of shared memory exceed the device's %d", bytes, emulated_device.shared_bytes);
  allowed_shared_bytes[kernel] = bytes;
}

void* driver() {
  Dl_info current;
  dladdr(reinterpret_cast<void*>(driver), &current);
  return dlopen(current.dli_fname, RTLD_LAZY);
}

int get_current_device() { return context ? context - 1 : 0; }

// CPU tensors have the index -1.
void set_device(int device) {
  context = std::max(device, 0) + 1;
  devices_with_context |= 1u << get_current_device();
}

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  fputs("emulation: ", stderr);
  vfprintf(stderr, format, values);
  fputc('\n', stderr);
  abort();
}

const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, SourceLocation location) {
  if (mask != ~0u) fail("%s:%d: only whole warps are emulated", location.file, location.line);
  uint64_t* values = slots[slot_buffer];
  values[threadIdx.x % 32] = value;
  yield_lane({Wait::kWarp, location});
  return values;
}

int count_block_votes(bool vote, SourceLocation location) {
  votes += vote;
  yield_lane({Wait::kBlock, location});
  return counted_votes;
}

void sync_grid(SourceLocation location) { yield_lane({Wait::kGrid, location}); }

void* get_shared_memory() { return block->get_dynamic_shared.data(); }

void store_in_peer(float* local_address, int peer, float value) {
  if (!launch->is_cluster) fail("a store to another block's shared memory outside a cluster");
  const ptrdiff_t offset = local_address - static_cast<float*>(get_shared_memory());
  const bool is_corrupted = defect == Defect::kClusterStores && offset % 64 == 0;
  reinterpret_cast<float*>(resident_blocks[peer].get_dynamic_shared.data())[offset] = is_corrupted ? 0.f : value;
}

void fill_with_poison(void* start, size_t bytes) {
  asm volatile("rep stosb" : "+D"(start), "+c"(bytes) : "a"(poison_byte) : "memory");
}

void mark_inaccessible(const void* start, size_t bytes) { __asan_poison_memory_region(start, bytes); }

float approximate_result(float exact) {
  if (defect == Defect::kApproximations) return 1.01f * exact;
  if (std::fpclassify(exact) == FP_SUBNORMAL) return std::copysign(0.f, exact);
  return std::isnormal(exact) ? __builtin_bit_cast(float, __builtin_bit_cast(unsigned, exact) & ~1u) : exact;
}

// For the tests, through ctypes.
#pragma GCC visibility push(default)
extern "C" void emulation_set_order(int value) { order = Order(value); }
extern "C" void emulation_set_shared_bytes(int bytes) { emulated_device.shared_bytes = bytes; }
extern "C" void emulation_set_max_cluster_count(int count) { emulated_device.max_cluster_count = count; }
extern "C" void emulation_set_defect(int value) { defect = Defect(value); }
extern "C" void emulation_set_poison(int byte) { poison_byte = char(byte); }
extern "C" int emulation_get_launch_count() { return launch_count; }
extern "C" int emulation_get_cluster_count() { return cluster_count; }
extern "C" int emulation_get_current_device() { return int(context) - 1; }
extern "C" unsigned emulation_pop_context_mask() { return std::exchange(devices_with_context, 0); }

// The driver API.
extern "C" int cuCtxGetCurrent(void** current) {
  *current = reinterpret_cast<void*>(context);
  return 0;
}
extern "C" int cuCtxSetCurrent(void* current) {
  context = reinterpret_cast<uintptr_t>(current);
  return 0;
}
#pragma GCC visibility pop

}  // namespace emulation
