// Entropies and their gradients. Short rows are vectorized across rows, one per lane; long rows across classes.
#include "common/entropy.h"

#include <limits>

#include "cpu/parallel.h"
#include "cpu/stages.h"

namespace pft3a::PFT3A_ISA {
namespace {

constexpr int kMaxShortRowWidth = 12;

// Per-lane sums over logits. An invalid row makes `weighted_sum` NaN.
template <class V> struct LaneSums {
  V below_max_sum{};
  V tie_count{};
  V weighted_sum{};

  PFT3A_INLINE V accumulate(V gap) {
    const V weight = exp_nonpositive(gap);
    below_max_sum += gap < 0 ? weight : V{};
    tie_count += gap < 0 ? V{} : weight;
    weighted_sum += weight * gap;
    return weight;
  }
};

// Up to kLanes rows, transposed.
template <class Real> struct ShortRows {
  using V = Vec<Real>;
  int count, width;
  int implicit_columns;  // 1 for a single logit, which is preceded by an implicit zero
  V gaps[kMaxShortRowWidth], weights[kMaxShortRowWidth];
  SoftmaxSums<V> sums;

  PFT3A_INLINE ShortRows(const Real* logits, int count, int width)
      : count(count), width(width), implicit_columns(width == 1) {
    if (implicit_columns) {
      gaps[0] = V{};
      gaps[1] = load_first(logits, count);
      gaps[1] += gaps[1] - gaps[1];  // a single logit of -inf is an invalid row, so it becomes NaN
    } else {
      alignas(64) Real columns[kMaxShortRowWidth][kLanes<Real>];
      for (int k = 0; k < width; ++k) {
        PFT3A_UNROLL for (int i = 0; i < kLanes<Real>; ++i) columns[k][i] = logits[std::min(i, count - 1) * width + k];
      }
      for (int k = 0; k < width; ++k) gaps[k] = load(columns[k]);
    }
    V max_logit = gaps[0];
    for (int k = 1; k < width + implicit_columns; ++k) max_logit = max(max_logit, gaps[k]);
    LaneSums<V> lanes;
    for (int k = 0; k < width + implicit_columns; ++k) {
      gaps[k] = compute_logit_gap(gaps[k], max_logit);
      weights[k] = lanes.accumulate(gaps[k]);
    }
    sums = {lanes.below_max_sum + (lanes.tie_count - 1), lanes.weighted_sum};
  }

  PFT3A_INLINE void write_gradient(V upstream, Real* output) const {
    for (int k = 0; k < width; ++k) {
      const V derivative = sums.compute_gradient(gaps[k + implicit_columns], weights[k + implicit_columns]);
      const V gradient = derivative == derivative ? upstream * derivative : V{};
      if (implicit_columns) return store_first(output, gradient, count);
      for (int i = 0; i < count; ++i) output[i * width + k] = gradient[i];
    }
  }
};

template <class Real> struct LongRow {
  using V = Vec<Real>;
  int width;
  V gaps[ceil_div<int>(kMaxClasses, kLanes<Real>)];
  V weights[ceil_div<int>(kMaxClasses, kLanes<Real>)];
  SoftmaxSums<Real> sums;

  PFT3A_INLINE LongRow(const Real* logits, int width) : width(width) {
    const V lowest = broadcast(std::numeric_limits<Real>::lowest());
    V max_logit = broadcast(-std::numeric_limits<Real>::infinity());
    for_each_vector<Real>(width, [&](int k, auto count) {
      max_logit = max(max_logit, make_prefix_mask<Real>(count) ? load_first(logits + k, count) : max_logit);
    });
    max_logit = broadcast(reduce_max(max_logit));
    LaneSums<V> lanes;
    for_each_vector<Real>(width, [&](int k, auto count) {
      prefetch_ahead(logits + k);
      const V gap =
          make_prefix_mask<Real>(count) ? compute_logit_gap(load_first(logits + k, count), max_logit) : lowest;
      gaps[k / kLanes<Real>] = gap;
      weights[k / kLanes<Real>] = lanes.accumulate(gap);
    });
    sums = {sum_lanes(lanes.below_max_sum) + (sum_lanes(lanes.tie_count) - 1), sum_lanes(lanes.weighted_sum)};
  }

  PFT3A_INLINE void write_gradient(Real upstream, Real* output) const {
    if (!is_finite(sums.weighted_sum)) {
      std::fill_n(output, width, 0);
      return;
    }
    const SoftmaxSums<V> broadcast_sums{broadcast(sums.tail_sum), broadcast(sums.weighted_sum)};
    for_each_vector<Real>(width, [&](int k, auto count) {
      store_first(output + k,
                  upstream * broadcast_sums.compute_gradient(gaps[k / kLanes<Real>], weights[k / kLanes<Real>]), count);
    });
  }
};

template <class Real> using LogitBuffer = RowBuffer<Real, kMaxClasses>;
static_assert(kMaxShortRowWidth * kLanes<float> <= kMaxClasses);

Slices partition_logits(const View& logits, const Context& context) {
  return Slices::of_rows(context, logits.rows, 8 * logits.cols);  // exp costs about 8 elementwise operations
}

}  // namespace

template <class Real> void compute_row_entropies(const View& logits, Real* entropy, Context& context) {
  const int width = logits.cols;
  partition_logits(logits, context).each([&](Slice slice) {
    LogitBuffer<Real> input(logits);
    for (int64_t row = slice.first; row < slice.end; row += kLanes<Real>) {
      const int count = std::min<int64_t>(kLanes<Real>, slice.end - row);
      SoftmaxSums<Vec<Real>> sums{};
      if (width <= kMaxShortRowWidth) {
        sums = ShortRows<Real>(input.read(row, count), count, width).sums;
      } else {
        Real tail_sum[kLanes<Real>] = {};
        Real weighted_sum[kLanes<Real>] = {};
        for (int i = 0; i < count; ++i) {
          const LongRow<Real> long_row(input.read(row + i), width);
          tail_sum[i] = long_row.sums.tail_sum;
          weighted_sum[i] = long_row.sums.weighted_sum;
        }
        sums = {load(tail_sum), load(weighted_sum)};
      }
      store_first(entropy + row, sums.compute_entropy(log1p_nonnegative(sums.tail_sum)), count);
    }
  });
}

template <class Real>
void compute_entropy_gradient(const View& logits, const Real* grad_entropy, const View& grad_logits, Context& context) {
  const int width = logits.cols;
  const int step = width <= kMaxShortRowWidth ? kLanes<Real> : 1;
  advise_huge_pages(grad_logits);
  partition_logits(logits, context).each([&](Slice slice) {
    LogitBuffer<Real> input(logits);
    LogitBuffer<Real> output(grad_logits);
    for (int64_t row = slice.first; row < slice.end; row += step) {
      const int count = std::min<int64_t>(step, slice.end - row);
      const Real* values = input.read(row, count);
      if (step == 1)
        LongRow<Real>(values, width).write_gradient(grad_entropy[row], output.get_pointer(row));
      else
        ShortRows<Real>(values, count, width)
            .write_gradient(load_first(grad_entropy + row, count), output.get_pointer(row));
      output.commit(row, count);
    }
  });
}

template void compute_row_entropies(const View&, float*, Context&);
template void compute_row_entropies(const View&, double*, Context&);
template void compute_entropy_gradient(const View&, const float*, const View&, Context&);
template void compute_entropy_gradient(const View&, const double*, const View&, Context&);

void run(const Entropy& call, Context& context) {
  dispatch_real_type(
      call.logits, [&](auto real) { compute_row_entropies(call.logits, call.entropy.as<decltype(real)>(), context); });
}

void run(const EntropyBackward& call, Context& context) {
  dispatch_real_type(call.logits, [&](auto real) {
    compute_entropy_gradient(call.logits, call.grad_entropy.as<const decltype(real)>(), call.grad_logits, context);
  });
}

}  // namespace pft3a::PFT3A_ISA
