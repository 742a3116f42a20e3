// What each row and each cell adds to a batch's statistics. The back ends supply the loops.
#pragma once
#include "correction/rows.h"

namespace pft3a::correction {

struct RowSummary {
  float weight;  // r; 0 for a row that is not finite
  float last_probability;
  int predicted_class;  // before calibration and correction
  uint32_t hash;        // of the input columns

  PFT3A_HOST_DEVICE int get_bucket() const { return hash % kHashBuckets; }
  PFT3A_HOST_DEVICE int get_sign() const { return hash >> 31 ? -1 : 1; }
  PFT3A_HOST_DEVICE bool repeats(const RowSummary& previous) const {
    return previous.weight > 0 && hash == previous.hash && last_probability == previous.last_probability;
  }
};

// Working memory, written by `score_row`.
struct ScoredRows {
  RowSummary* summaries;  // [n]
  float* probabilities;   // [n, K], calibrated
};

// exp(shift_k) for moment matching, and 1 otherwise.
PFT3A_HOST_DEVICE float get_shift_factor(const State& state, int k) { return float(1 + state.shift_expm1()[k]); }

// A sum of the cells' hashes, so that lanes may divide the columns in any way.
template <class Lanes> PFT3A_HOST_DEVICE uint32_t hash_row(const Lanes& lanes, const float* cells, int column_count) {
  uint32_t hash = 0;
  for (int c = lanes.rank; c < column_count; c += lanes.size) {
    const uint32_t bits = bit_cast<uint32_t>(cells[c]);
    const uint32_t mixed = ((bits ^ bits >> 16) + uint32_t(c) * 0x9e3779b9u) * 0x85ebca6bu;
    hash += (mixed ^ mixed >> 13) * 0xc2b2ae35u;
  }
  hash = lanes.sum(hash);
  return hash ^ hash >> 16;
}

// Lanes past the last row repeat it and are not active. Lanes have `for_each_exp(count, exponent, use)`, which calls
// use(k, exp(exponent(k))) for each of the lane's classes.
template <class T, class Lanes> PFT3A_HOST_DEVICE void score_row(const Lanes& lanes, const Correction& call,
                                                                 const ScoredRows& rows, int64_t index,
                                                                 bool is_active) {
  const int class_count = call.sizes.class_count;
  const auto row = get_logit_row<T>(call.logits, index);
  const bool is_finite = row.is_finite(lanes);
  const float scale = float(call.source().calibration_scale());
  const double* bias = call.source().calibration_bias();

  float max_logit = -INFINITY;
  for (int k = lanes.rank; k < class_count; k += lanes.size) max_logit = row[k] > max_logit ? row[k] : max_logit;
  max_logit = lanes.max(max_logit);
  const auto calibrate = [&](int k) { return is_finite ? scale * (row[k] - max_logit) + float(bias[k]) : 0.f; };
  float max_calibrated = -INFINITY;
  int reversed_argmax = 0;  // K - k, so that the first of equal logits wins
  for (int k = lanes.rank; k < class_count; k += lanes.size) {
    max_calibrated = calibrate(k) > max_calibrated ? calibrate(k) : max_calibrated;
    const int candidate = row[k] == max_logit ? class_count - k : 0;
    reversed_argmax = candidate > reversed_argmax ? candidate : reversed_argmax;
  }
  max_calibrated = lanes.max(max_calibrated);

  float* probabilities = rows.probabilities + index * class_count;
  float total = 0;
  float shifted_total = 0;
  float last_odds = 0;
  const auto get_exponent = [&](int k) { return calibrate(k) - max_calibrated; };
  lanes.for_each_exp(class_count, get_exponent, [&](int k, float odds) {
    total += odds;
    shifted_total += odds * get_shift_factor(call.state(), k);
    last_odds = k == class_count - 1 ? odds : last_odds;
    if (is_active) probabilities[k] = odds;
  });
  total = lanes.sum(total);
  const float inverse_total = 1 / total;
  RowSummary summary;
  summary.weight = is_finite * total / lanes.sum(shifted_total);
  summary.last_probability = lanes.sum(last_odds) * inverse_total;
  summary.predicted_class = class_count - lanes.max(reversed_argmax);
  summary.hash = hash_row(lanes, call.columns.as<float>() + index * call.columns.cols, call.sizes.column_count);
  if (!is_active) return;
  for (int k = lanes.rank; k < class_count; k += lanes.size) probabilities[k] *= inverse_total;
  if (lanes.rank == 0) rows.summaries[index] = summary;
}

// r q_k, where q_k = r exp(shift_k) p_k is the corrected probability.
template <class Real> PFT3A_HOST_DEVICE Real weight_posterior(const RowSummary& row, Real probability, Real factor) {
  return row.weight * row.weight * probability * factor;
}

// Adds a row to one class's ClassSums. `factor` is exp(shift_k). Here and below, Real may be a SIMD vector.
template <class Real> PFT3A_HOST_DEVICE void add_class_terms(Real* sums, const RowSummary& row, Real class_index,
                                                             Real probability, Real factor) {
  sums[kProbability] += probability;
  sums[kSquaredProbability] += probability * probability;
  sums[kPredicted] += class_index == float(row.predicted_class) ? Real{} + 1 : Real{};
  sums[kWeightedProbability] += row.weight * probability;
  sums[kWeightedPosterior] += weight_posterior(row, probability, factor);
}

PFT3A_HOST_DEVICE float compute_sqrt(float x) { return std::sqrt(x); }
template <class Vector> PFT3A_HOST_DEVICE Vector compute_sqrt(Vector x) {
  for (size_t i = 0; i < sizeof(x) / sizeof(float); ++i) x[i] = std::sqrt(x[i]);
  return x;
}

// Turns one column's cells into moments.
template <class Real> struct ColumnTransform {
  Real center;
  Real inverse_scale;
  Real missing_u;  // the source's means, so that a missing cell moves neither moment
  Real missing_u2;

  struct Cell {
    Real u;
    Real u2;
  };

  // Adds a cell to the column's ColumnSums.
  template <bool HAS_SOURCE_ROWS> PFT3A_HOST_DEVICE Cell add_cell(Real* sums, const RowSummary& row, Real x) const {
    const Real zero{};
    const Real one = zero + 1;
    const Real z = (x - center) * inverse_scale;
    const Real magnitude = z < 0 ? -z : z;
    Real u = z;
    Real limit = zero + float(kMaxStandardizedCell);
    if constexpr (HAS_SOURCE_ROWS) {
      const Real largest = zero + 1e15f;  // its square is finite
      const Real clamped = magnitude < largest ? z : z < 0 ? -largest : largest;
      u = clamped / compute_sqrt(1 + clamped * clamped * float(1 / (kMomentBound * kMomentBound)));
      limit = zero + INFINITY;
    }
    const Cell cell{magnitude < limit ? u : missing_u, magnitude < limit ? u * u : missing_u2};
    const Real is_present = magnitude < limit ? one : zero;
    sums[kU] += cell.u;
    sums[kU2] += cell.u2;
    sums[kMissing] += one - is_present;
    sums[kU4] += cell.u2 * cell.u2;
    sums[kLastClassU] += row.last_probability * cell.u;
    if constexpr (!HAS_SOURCE_ROWS) {
      constexpr float kRounder = 1 << 23;  // floats from here on are whole numbers, so adding it rounds
      const Real absolute = x < 0 ? -x : x;
      const Real small = absolute < kRounder ? absolute : zero;
      sums[kPositive] += z > 0 ? is_present : zero;
      sums[kNegative] += z < 0 ? is_present : zero;
      sums[kBeyondOne] += magnitude > 1.001f ? is_present : zero;  // a column scaled to [-1, 1] has no such cell
      sums[kFractional] += small + kRounder - kRounder != small ? one : zero;
    }
    return cell;
  }
};

PFT3A_HOST_DEVICE ColumnTransform<float> load_column_transform(const Source& source, int c) {
  return {float(source.center()[c]), float(1 / source.scale()[c]), float(source.mean()[c]),
          float(source.mean()[source.sizes.column_count + c])};
}

// The statistics before this index are summed over the rows.
PFT3A_HOST_DEVICE int64_t count_summed_statistics(const Sizes& sizes) {
  return Statistics::Fields::get_offset<Statistics::shift_sums_index>(sizes);
}

// A burst of duplicates is no sample of the traffic.
PFT3A_HOST_DEVICE bool is_batch_usable(double row_count, double repeat_count) {
  return row_count >= kMinBatchRows && repeat_count <= kMaxRepeatedFraction * row_count;
}

// Entry `index` of shift_sums followed by excluded_counts, per row.
PFT3A_HOST_DEVICE double get_constant_statistic(const Correction& call, int64_t index) {
  const int class_count = call.sizes.class_count;
  if (index < class_count) return call.sizes.matches_moments() ? call.state().shift()[index] : 0;
  return call.excluded_columns.present && call.excluded_columns.as<double>()[index - class_count] != 0;
}

}  // namespace pft3a::correction
