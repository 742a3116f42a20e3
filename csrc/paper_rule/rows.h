// One row's probabilities, and the statistics tables that it contributes to.
#pragma once
#include <cmath>

#include "common/entropy.h"
#include "common/half.h"
#include "common/paper_rule.h"

namespace pft3a::paper {

PFT3A_HOST_DEVICE int class_count(const View& logits) { return logits.cols < 2 ? 2 : int(logits.cols); }

template <class Real> struct IndexedValue {
  Real value;
  int index;
};

// The lanes that process a row: one thread, or on CUDA optionally a warp. Every lane receives each reduction's result.
struct SingleLane {
  static constexpr int rank = 0;
  static constexpr int size = 1;
  PFT3A_HOST_DEVICE bool any(bool x) const { return x; }
  template <class Real> PFT3A_HOST_DEVICE Real sum(Real x) const { return x; }
  template <class Real> PFT3A_HOST_DEVICE IndexedValue<Real> reduce_argmax(IndexedValue<Real> x) const { return x; }
};

// Returns the maximum of value(i) over begin <= i < end, with its lowest index.
template <class Lanes, class Value> PFT3A_HOST_DEVICE auto argmax(const Lanes& lanes, int begin, int end, Value value) {
  IndexedValue<decltype(value(0))> local_max{value(begin), begin};
  for (int i = begin + 1 + lanes.rank; i < end; i += lanes.size)
    if (const auto x = value(i); x > local_max.value) local_max = {x, i};
  return lanes.reduce_argmax(local_max);
}

// A row with masked classes (-inf) counts as finite, unless all of its classes are masked.
template <class T, class Lanes>
PFT3A_HOST_DEVICE bool is_finite_row(const Lanes& lanes, const View& logits, int64_t row) {
  bool has_finite = false;
  bool has_invalid = false;
  for (int k = lanes.rank; k < logits.cols; k += lanes.size) {
    const auto logit = RealOf<T>(logits.as<T>()[row * logits.cols + k]);
    has_finite |= is_finite(logit);
    has_invalid |= !(logit < INFINITY);
  }
  return lanes.any(has_finite) && !lanes.any(has_invalid);
}

// A finite row of logits, read as a softmax over C classes.
template <class T> struct Softmax {
  using Real = RealOf<T>;
  const T* logits;
  int16_t width, top_class;
  Real max_logit;
  Real top_probability, other_probability;  // they sum to 1

  Softmax() = default;
  template <class Lanes> PFT3A_HOST_DEVICE Softmax(const Lanes& lanes, const View& batch, int64_t row)
      : logits(batch.as<T>() + row * batch.cols), width(int16_t(batch.cols)) {
    const int classes = class_count(batch);
    const auto best = argmax(lanes, 0, classes, [&](int k) { return get_logit(k); });
    max_logit = best.value;
    top_class = int16_t(best.index);
    Real sum = 0;
    for (int k = lanes.rank; k < classes; k += lanes.size)
      sum += k == top_class ? 0 : std::exp(get_logit(k) - max_logit);
    sum = lanes.sum(sum);
    top_probability = 1 / (1 + sum);
    other_probability = sum * top_probability;
  }

  PFT3A_HOST_DEVICE Real get_logit(int k) const { return width > 1 ? Real(logits[k]) : k ? Real(logits[0]) : 0; }
  PFT3A_HOST_DEVICE Real compute_probability(int k) const {
    return k == top_class ? top_probability
           : width <= 2   ? other_probability
                          : compute_probability_from_logit(get_logit(k));
  }
  PFT3A_HOST_DEVICE Real compute_probability_from_logit(Real logit) const {
    return std::exp(logit - max_logit) * top_probability;
  }
};

// Each set must hold at least a third of its nominal proportion, which fails for a batch of duplicate rows.
PFT3A_HOST_DEVICE bool is_usable(const PaperStatistics& call) {
  const double source = call.counts.as<int32_t>()[kSource];
  const double target = call.counts.as<int32_t>()[kTarget];
  const double one_third = (source + target) / 3;
  return one_third > 0 && source >= call.zeta * one_third && target >= (1 - call.zeta) * one_third;
}

template <class T> struct StatisticsRow {
  Softmax<T> softmax{};
  int16_t tables[2] = {-1, -1};  // the table of its group, and that of its predicted class

  template <class Lanes> PFT3A_HOST_DEVICE StatisticsRow(const Lanes& lanes, const PaperStatistics& call, int64_t row) {
    const uint8_t group = call.groups.as<uint8_t>()[row];
    if (group == kExcluded) return;
    softmax = Softmax<T>(lanes, call.logits, row);
    tables[0] = group == kSource ? kSourceRows : kTargetRows;
    tables[1] = int16_t(kFirstPredictionTable + softmax.top_class);
  }
};

}  // namespace pft3a::paper
