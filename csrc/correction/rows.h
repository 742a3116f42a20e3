// Reads a batch's logits, and adds the correction to them.
#pragma once
#include "common/correction.h"
#include "common/half.h"
#include "correction/group.h"

namespace pft3a::correction {

// The rows before the padding.
PFT3A_HOST_DEVICE int count_valid_rows(const Correction& call) {
  const int64_t count = call.row_count.present ? *call.row_count.as<int32_t>() : call.logits.rows;
  return int(count < 1 || count > call.logits.rows ? call.logits.rows : count);
}

// A row of logits over K classes. A single logit l stands for (0, l). Values is a pointer, or DynamicValues.
template <class Values> struct LogitRow {
  Values values;
  int width;

  PFT3A_HOST_DEVICE float operator[](int k) const { return width > 1 ? float(values[k]) : k ? float(values[0]) : 0; }

  // A masked class, of -inf, leaves its row finite.
  template <class Lanes> PFT3A_HOST_DEVICE bool is_finite(const Lanes& lanes) const {
    int status = 0;  // 1: some logit is finite; 2: one is NaN or +inf
    for (int k = lanes.rank; k < width; k += lanes.size) {
      const float logit = float(values[k]);
      const int logit_status = !(logit < INFINITY) ? 2 : logit > -INFINITY;
      status = logit_status > status ? logit_status : status;
    }
    return lanes.max(status) == 1;
  }
};

template <class T> PFT3A_HOST_DEVICE LogitRow<const T*> get_logit_row(const View& logits, int64_t index) {
  return {logits.as<T>() + index * logits.cols, int(logits.cols)};
}

// Reads elements whose type is known at run time, so that the stages are compiled once for all types.
struct DynamicValues {
  const View& view;
  int64_t offset;

  PFT3A_HOST_DEVICE float operator[](int index) const {
    if (view.dtype == DType::kFloat32) return view.as<float>()[offset + index];
    if (view.dtype == DType::kFloat16) return view.as<Float16>()[offset + index];
    if (view.dtype == DType::kBFloat16) return view.as<BFloat16>()[offset + index];
    return float(view.as<double>()[offset + index]);
  }
};
using SampledRow = LogitRow<DynamicValues>;

struct SingleLane {
  static constexpr int rank = 0;
  static constexpr int size = 1;
  template <class T> PFT3A_HOST_DEVICE T sum(T x) const { return x; }
  template <class T> PFT3A_HOST_DEVICE T max(T x) const { return x; }
};

PFT3A_HOST_DEVICE int count_sampled_rows(const Correction& call) {
  return int(minimum(minimum(count_valid_rows(call), kMaxSampledRows), kMaxSampledLogits / call.sizes.class_count));
}

// The mean of term(row) over the finite ones among evenly spaced rows of the batch, or `fallback` if there are none.
template <class Group, class Term>
PFT3A_HOST_DEVICE double average_sampled_rows(const Group& group, const Correction& call, double fallback, Term term) {
  const int valid_count = count_valid_rows(call);
  const int count = count_sampled_rows(call);
  double sum = 0;
  double finite_count = 0;
  for (int i = group.rank; i < count; i += group.size) {
    const int64_t index = count == valid_count ? i : int64_t(i) * valid_count / count;
    const SampledRow row{{call.logits, index * call.logits.cols}, int(call.logits.cols)};
    if (!row.is_finite(SingleLane{})) continue;
    sum += term(row);
    finite_count += 1;
  }
  sum = group.sum(sum);
  finite_count = group.sum(finite_count);
  return finite_count > 0 ? sum / finite_count : fallback;
}

// Writes one output row, and returns whether it is finite. A row that is not keeps the model's logits. Every lane of a
// warp must take part, so those past the last row repeat it and are not active.
template <class T, class Lanes> PFT3A_HOST_DEVICE bool correct_row(const Lanes& lanes, const Correction& call,
                                                                   int64_t index, bool is_active, bool is_withheld) {
  using Real = RealOf<T>;
  const Source source = call.source();
  const auto row = get_logit_row<T>(call.logits, index);
  const bool is_finite = row.is_finite(lanes);
  const bool is_calibrated = source.has_calibrated_output() > 0;
  const Real scale = is_calibrated ? Real(source.calibration_scale()) : 1;
  const auto get_offset = [&](int k) {
    return (is_withheld ? 0 : call.state().correction()[k]) + (is_calibrated ? source.calibration_bias()[k] : 0);
  };
  T* output = call.output.as<T>() + index * row.width;
  for (int k = lanes.rank; k < row.width && is_active; k += lanes.size) {
    const Real offset = Real(row.width > 1 ? get_offset(k) : get_offset(1) - get_offset(0));
    output[k] = is_finite ? T(scale * Real(row.values[k]) + offset) : row.values[k];
  }
  return is_finite;
}

}  // namespace pft3a::correction
