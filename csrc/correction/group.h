// The stages are written for a group of threads: one thread on the CPU, and a block or a run of lanes on a GPU. A group
// has `rank`, `size`, `sync()`, `sum(x)` and `max(x)`. All members get each result, so all take the same branches.
#pragma once
#include <cmath>

#include "common/view.h"

namespace pft3a::correction {

template <class Group, class Body> PFT3A_HOST_DEVICE void for_each(const Group& group, int count, Body body) {
  for (int i = group.rank; i < count; i += group.size) body(i);
  group.sync();
}

template <class Group, class Term> PFT3A_HOST_DEVICE double sum_terms(const Group& group, int count, Term term) {
  double sum = 0;
  for (int i = group.rank; i < count; i += group.size) sum += term(i);
  return group.sum(sum);
}

// Returns 0 if no term is positive.
template <class Group, class Term> PFT3A_HOST_DEVICE double find_max(const Group& group, int count, Term term) {
  double result = 0;
  for (int i = group.rank; i < count; i += group.size) {
    const double value = term(i);
    result = value > result ? value : result;
  }
  return group.max(result);
}

// sums[j] = sum over i < height of term(i, j), for j < width. Both loop orders read a row-major matrix contiguously.
template <class Group, class Term>
PFT3A_HOST_DEVICE void sum_matrix_rows(const Group& group, int height, int width, double* sums, Term term) {
  if constexpr (Group::kIsSerial) {
    for (int j = 0; j < width; ++j) sums[j] = 0;
    for (int64_t i = 0; i < height; ++i)
      for (int j = 0; j < width; ++j) sums[j] += term(i, j);
  } else {
    for_each(group, width, [&](int j) {
      double sum = 0;
      for (int64_t i = 0; i < height; ++i) sum += term(i, j);
      sums[j] = sum;
    });
  }
}

// Writes scalars, after every member has read them.
template <class Group, class Body> PFT3A_HOST_DEVICE void run_once(const Group& group, Body body) {
  group.sync();
  if (group.rank == 0) body();
  group.sync();
}

PFT3A_HOST_DEVICE double square(double x) { return x * x; }
PFT3A_HOST_DEVICE double maximum(double a, double b) { return a > b ? a : b; }
PFT3A_HOST_DEVICE double minimum(double a, double b) { return a < b ? a : b; }
PFT3A_HOST_DEVICE double clamp(double x, double low, double high) { return minimum(maximum(x, low), high); }

// 0 at `zero`, 1 at `one`, linear in between and constant outside. Either may be the larger.
PFT3A_HOST_DEVICE double ramp(double x, double zero, double one) { return clamp((x - zero) / (one - zero), 0, 1); }

}  // namespace pft3a::correction
