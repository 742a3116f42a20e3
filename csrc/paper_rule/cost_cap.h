// The cost cap and the corrected logits.
//
// A correction that changes a row's prediction from class t to class j costs p_t - p_j: the expected loss of accuracy
// if there is no shift and the model is calibrated.
#pragma once
#include "paper_rule/rows.h"

namespace pft3a::paper {

constexpr int kLevelCount = 16;  // the cap scales the correction by 0, 1/16, ..., 1

// Indices of the sums over the call's rows: the cost at each level above 0, then these two.
enum Costs { kExpectedError = kLevelCount, kFiniteRows, kCostCount };

PFT3A_HOST_DEVICE int64_t get_valid_row_count(const PaperApply& call) {
  const int64_t count = call.row_count.present ? *call.row_count.as<int32_t>() : call.logits.rows;
  return count < 1 || count > call.logits.rows ? call.logits.rows : count;
}

// Returns the scale of the correction at the top level: 1 after an update, and 1 - withheld for a prediction.
PFT3A_HOST_DEVICE double get_max_scale(const PaperApply& call) {
  return call.corrected.present ? 1 - call.state.as<double>()[withheld] : 1;
}

PFT3A_HOST_DEVICE const double* get_correction(const PaperApply& call) {
  return call.state.as<double>() + get_vector_offset(correction, class_count(call.logits));
}

// `offsets` is the correction, in any precision.
template <class T, class Lanes, class Offset, class Sum>
PFT3A_HOST_DEVICE void accumulate_level_costs(const Lanes& lanes, const PaperApply& call, int64_t row,
                                              const Offset* offsets, RealOf<T> max_scale, Sum (&costs)[kCostCount]) {
  using Real = RealOf<T>;
  if (!is_finite_row<T>(lanes, call.logits, row)) return;
  costs[kFiniteRows] += 1;
  if (!is_finite(call.max_cost)) return;
  const Softmax<T> softmax(lanes, call.logits, row);
  costs[kExpectedError] += softmax.other_probability;

  int previous_class = softmax.top_class;
  Real cost = 0;
#ifdef __CUDA_ARCH__
#pragma unroll  // keeps the costs in registers
#endif
  for (int level = kLevelCount; level > 0; --level) {
    const Real scale = max_scale * (Real(level) / kLevelCount);
    const auto corrected = [&](int k) { return softmax.get_logit(k) + scale * Real(offsets[k]); };
    const int predicted_class = argmax(lanes, 0, class_count(call.logits), corrected).index;
    // A class is the argmax on an interval of scales, so all lower levels cost nothing either.
    if (predicted_class == softmax.top_class) return;
    if (predicted_class != previous_class) {
      previous_class = predicted_class;
      cost = softmax.top_probability - softmax.compute_probability(predicted_class);
    }
    costs[level - 1] += cost;
  }
}

// Chooses the highest level within the cap, updates the counters, and returns the scale. Runs on one thread.
//
// A large call must stay within its own budget. A single row's budget would forbid nearly any change, so small calls
// carry unused budget forward: the cap then holds over all their rows together.
PFT3A_HOST_DEVICE double choose_scale(const PaperApply& call, const double* costs) {
  double* state = call.state.as<double>();
  const double count = double(get_valid_row_count(call));
  const double max_scale = get_max_scale(call);
  const double cap = call.max_cost;
  if (!call.counted) return max_scale;
  int level = kLevelCount;
  if (is_finite(cap)) {
    const bool is_small_call = call.corrected.present && count < kStepRows;
    const double cost_budget = cap * costs[kFiniteRows] + (is_small_call ? state[cost_credit] : 0);
    const double error_budget = costs[kExpectedError] / 2 + (is_small_call ? state[error_credit] : 0);
    while (level > 0 && costs[level - 1] > std::fmin(cost_budget, error_budget)) --level;
    if (is_small_call) {
      const double incurred_cost = level > 0 ? costs[level - 1] : 0;
      state[cost_credit] = std::fmin(cost_budget - incurred_cost, cap * kStepRows);
      state[error_credit] = std::fmin(error_budget - incurred_cost, cap * kStepRows);
    }
  }
  if (call.corrected.present) {
    state[rows] += count;
    state[bad_rows] += count - costs[kFiniteRows];
  } else if (state[weight_gate] > 0) {
    state[withheld] = 1 - double(level) / kLevelCount;
  }
  return max_scale * level / kLevelCount;
}

// Returns the offset that is added to column `k` of the logits.
PFT3A_HOST_DEVICE double compute_logit_offset(const PaperApply& call, double scale, int k) {
  const double* offsets = get_correction(call);
  return scale * (call.logits.cols > 1 ? offsets[k] : offsets[1] - offsets[0]);
}

template <class T, class Lanes, class GetOffset>
PFT3A_HOST_DEVICE void write_corrected_row(const Lanes& lanes, const PaperApply& call, int64_t row,
                                           GetOffset get_offset) {
  const int64_t width = call.logits.cols;
  const bool is_row_finite = is_finite_row<T>(lanes, call.logits, row);
  for (int k = lanes.rank; k < width; k += lanes.size) {
    const T logit = call.logits.as<T>()[row * width + k];
    call.corrected.as<T>()[row * width + k] = is_row_finite ? T(RealOf<T>(logit) + RealOf<T>(get_offset(k))) : logit;
  }
}

}  // namespace pft3a::paper
