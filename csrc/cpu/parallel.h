// OpenMP loops. Slices depend only on the problem size, so results do not depend on the thread count.
#pragma once
#include <algorithm>

#include "common/context.h"
#include "cpu/simd.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace pft3a::PFT3A_ISA {

struct Slice {
  int64_t first, end;
  int thread;
};

class Slices {
 public:
  // Equal slices of at most about `length` items, which start at multiples of 16.
  Slices(const Context& context, int64_t size, int64_t length)
      : size_(size), length_(round_up(std::max<int64_t>(1, ceil_div(size, ceil_div(size + 1, length))), 16)) {
    threads_ = int(std::clamp<int64_t>(ceil_div(size_, length_), 1, context.threads));
  }

  // For a pass over rows: the shortest slices that amortize a thread's wake-up.
  static Slices of_rows(const Context& context, int64_t rows, int64_t columns) {
    return Slices(context, rows, (1 << 17) / (columns + 16));
  }

  int threads() const { return threads_; }

  template <class Process> void each(Process process) const {
#ifdef _OPENMP
    if (threads_ > 1) {
#pragma omp parallel for num_threads(threads_) schedule(static)
      for (int64_t first = 0; first < size_; first += length_) process(make_slice(first, omp_get_thread_num()));
      return;
    }
#endif
    for (int64_t first = 0; first < size_; first += length_) process(make_slice(first, 0));
  }

  // A slice's thread calls `process`, then `merge`. The merges are serialized in slice order.
  template <class Process, class Merge> void reduce(Process process, Merge merge) const {
#ifdef _OPENMP
    if (threads_ > 1) {
#pragma omp parallel for num_threads(threads_) schedule(static, 1) ordered
      for (int64_t first = 0; first < size_; first += length_) {
        const Slice current = make_slice(first, omp_get_thread_num());
        process(current);
#pragma omp ordered
        merge(current);
      }
      return;
    }
#endif
    for (int64_t first = 0; first < size_; first += length_) {
      process(make_slice(first, 0));
      merge(make_slice(first, 0));
    }
  }

 private:
  Slice make_slice(int64_t first, int thread) const { return {first, std::min(first + length_, size_), thread}; }

  int64_t size_, length_;
  int threads_;
};

}  // namespace pft3a::PFT3A_ISA
