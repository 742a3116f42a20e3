// The objective: the split of the rows, the alignment of the two sets, and the backward pass.
#include "common/percentile_threshold.h"
#include "cpu/parallel.h"
#include "cpu/stages.h"

namespace pft3a::PFT3A_ISA {
namespace {

// Without the sign bit, a bit pattern of at least `infinity` is an infinity or a NaN.
template <class Bits> bool are_all_finite(const void* data, int64_t first, int64_t count, Bits infinity) {
  typedef Bits __attribute__((may_alias)) Aliased;
  const Aliased* bits = static_cast<const Aliased*>(data) + first;
  Bits max_bits = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) max_bits = std::max<Bits>(max_bits, bits[i] & std::numeric_limits<Bits>::max());
  return max_bits < infinity;
}

bool are_rows_finite(const View& x, int64_t row, int64_t rows) {
  const int64_t first = row * x.cols;
  const int64_t count = rows * x.cols;
  if (x.dtype == DType::kFloat32) return are_all_finite<int32_t>(x.data, first, count, 0x7f800000);
  if (x.dtype == DType::kFloat64) return are_all_finite<int64_t>(x.data, first, count, int64_t(0x7ff) << 52);
  return are_all_finite<int16_t>(x.data, first, count, x.dtype == DType::kFloat16 ? 0x7c00 : 0x7f80);
}

template <class Real> void split_rows(const Split& call, Context& context) {
  const int64_t n = call.logits.rows;
  View logits = call.logits;
  if (call.row_count.present) logits.rows = std::clamp<int64_t>(*call.row_count.as<int32_t>(), 0, n);
  Real* entropy = call.entropy.as<Real>();
  compute_row_entropies(logits, entropy, context);
  std::fill(entropy + logits.rows, entropy + n, kNaN<Real>);
  Slices::of_rows(context, logits.rows, call.features.cols).each([&](Slice slice) {
    if (are_rows_finite(call.features, slice.first, slice.end - slice.first)) return;
    for (int64_t row = slice.first; row < slice.end; ++row)
      if (!are_rows_finite(call.features, row, 1)) entropy[row] = kNaN<Real>;
  });

  const Threshold<Real> threshold = find_threshold(entropy, logits.rows, call.zeta, context);
  uint8_t* __restrict groups = call.groups.as<uint8_t>();
  for (int64_t i = 0; i < n; ++i) groups[i] = assign_group(entropy[i], threshold.value, threshold.includes_ties);
  for (const Group group : {kTarget, kSource}) call.counts.as<int32_t>()[group] = std::count(groups, groups + n, group);
  *call.threshold.as<Real>() = threshold.value;
}

int64_t count_included_rows(const View& counts) {
  return int64_t(counts.as<int32_t>()[kSource]) + counts.as<int32_t>()[kTarget];
}

template <class Real> double sum_ignoring_nan(const Real* values, int64_t size) {
  constexpr int kFlushSize = 256;  // elements between flushes to the double total
  double total = 0;
  for (int64_t first = 0; first < size; first += kFlushSize) {
    Vec<Real> sum{};
    for_each_vector<Real>(std::min<int64_t>(kFlushSize, size - first), [&](int i, auto count) {
      const Vec<Real> value = load_first(values + first + i, count);
      sum += value == value ? value : Vec<Real>{};
    });
    total += sum_lanes(sum);
  }
  return total;
}

template <class Real> void compute_objective(const Objective& call, Context& context) {
  const RowSets sets(call.groups, context);
  const int m = call.values.rows;
  Real* values = call.values.as<Real>();
  int32_t* status = call.status.as<int32_t>();
  if (call.basis.present) {
    compute_principal_directions(call.features, sets.source, values, call.basis, status, context);
    for (int j = 0; j < m; ++j) values[j] = values[j] < 0 ? 0 : values[j];  // negative only through rounding
  }
  const GaussianFits fits = fit_gaussians<Real>(call.features, sets, call.basis, call.projected, context);
  if (!call.basis.present) {
    values[0] = 0;
    status[0] = kConverged;
    status[1] = 0;
    for (int c = 0; c < call.features.cols; ++c) values[0] = std::max<Real>(values[0], fits.source[c].variance);
  }
  const double kl = sum_kl_terms<Real>(fits, compute_variance_floor(values[0]), call.slopes).kl;
  const double mean_entropy = sum_ignoring_nan(call.entropy.as<Real>(), call.entropy.rows) /
                              std::max<int64_t>(count_included_rows(call.counts), 1);
  *call.loss.as<Real>() = call.kl_weight * kl + call.entropy_weight * mean_entropy;
  *call.kl.as<Real>() = kl;
  *call.mean_entropy.as<Real>() = mean_entropy;
}

template <class Real> void compute_objective_gradients(const ObjectiveBackward& call, Context& context) {
  const double grad_loss = call.grad_loss.present ? *call.grad_loss.as<Real>() : 1;
  const Real row_weight = grad_loss * call.entropy_weight / std::max<int64_t>(count_included_rows(call.counts), 1);
  const uint8_t* groups = call.groups.as<uint8_t>();
  Real* __restrict grad_entropy = context.scratch<Real>(call.groups.rows);
  for (int64_t i = 0; i < call.groups.rows; ++i) grad_entropy[i] = groups[i] == kExcluded ? 0 : row_weight;
  compute_entropy_gradient<Real>(call.logits, grad_entropy, call.grad_logits, context);
  compute_kl_gradient<Real>(call.groups, call.basis, call.basis.present ? call.projected : call.features, call.slopes,
                            grad_loss * call.kl_weight, nullptr, call.grad_features, context);
}

}  // namespace

void run(const Split& call, Context& context) {
  dispatch_real_type(call.logits, [&](auto real) { split_rows<decltype(real)>(call, context); });
}

void run(const Objective& call, Context& context) {
  dispatch_real_type(call.features, [&](auto real) { compute_objective<decltype(real)>(call, context); });
}

void run(const ObjectiveBackward& call, Context& context) {
  dispatch_real_type(call.features, [&](auto real) { compute_objective_gradients<decltype(real)>(call, context); });
}

}  // namespace pft3a::PFT3A_ISA
