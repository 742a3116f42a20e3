// The default correction on the CPU: the loops around the maths in correction/.
#include "common/kernels.h"
#include "correction/stages.h"
#include "correction/statistics.h"
#include "cpu/parallel.h"

namespace pft3a::PFT3A_ISA {
namespace {

using namespace correction;
using Floats = Vec<float>;

constexpr int kWidth = kLanes<float>;
constexpr int kBlockRows = 128;  // floats sum a block of rows, and doubles sum the blocks

// A type of this file's own, so that no template is shared with another instruction set's copy.
struct SerialGroup : SingleLane {
  static constexpr bool kIsSerial = true;

  PFT3A_INLINE void sync() const {}

  // Each call of std::exp spills the caller's sums, so a vector pays from about six exponents on.
  template <class Exponent, class Use> PFT3A_INLINE void for_each_exp(int count, Exponent exponent, Use use) const {
    constexpr int kMinVectorCount = 6;
    constexpr int kChunkSize = 4 * kWidth;
    if (count < kMinVectorCount) {
      for (int k = 0; k < count; ++k) use(k, std::exp(exponent(k)));
      return;
    }
    float values[kChunkSize];
    for (int first = 0; first < count; first += kChunkSize) {
      const int chunk_size = std::min(kChunkSize, count - first);
      for (int i = 0; i < chunk_size; ++i) values[i] = exponent(first + i);
      for_each_vector<float>(
          chunk_size, [&](int i, auto lanes) { store(values + i, exp_nonpositive(load_first(values + i, lanes))); });
      for (int i = 0; i < chunk_size; ++i) use(first + i, values[i]);
    }
  }
};

// The rows from `begin` to `end`.
struct RowBlock {
  ScoredRows rows;
  int64_t begin;
  int64_t end;
};

PFT3A_INLINE void add_lanes(double* sums, Floats terms, int count) {
  float values[kWidth];
  store(values, terms);
  for (int i = 0; i < count; ++i) sums[i] += values[i];
}

void add_row_sums(const Correction& call, const RowSummary* summaries, int row_count) {
  const Statistics sums = call.statistics();
  int finite_count = 0;
  int repeat_count = 0;
  double squared_weight_sum = 0;
  for (int i = 0; i < row_count; ++i) {
    const RowSummary& row = summaries[i];
    if (!(row.weight > 0)) continue;
    finite_count += 1;
    repeat_count += i > 0 && row.repeats(summaries[i - 1]);
    squared_weight_sum += row.weight * row.weight;
    sums.hash_sums()[row.get_bucket()] += row.get_sign();
  }
  sums.row_count() = finite_count;
  sums.repeat_count() = repeat_count;
  sums.squared_weight_sum() = squared_weight_sum;
}

// For one vector of classes, from `first` on.
void add_class_sums(const Correction& call, const RowBlock& block, int first) {
  const int class_count = call.sizes.class_count;
  const int width = std::min(kWidth, class_count - first);
  Floats indices{};
  Floats factors{};
  for (int i = 0; i < width; ++i) {
    indices[i] = float(first + i);
    factors[i] = get_shift_factor(call.state(), first + i);
  }
  Floats sums[kClassSums] = {};
  for (int64_t i = block.begin; i < block.end; ++i) {
    const RowSummary& row = block.rows.summaries[i];
    const float* probabilities = block.rows.probabilities + i * class_count + first;
    if (row.weight > 0) add_class_terms(sums, row, indices, load_first(probabilities, width), factors);
  }
  PFT3A_UNROLL for (int sum = 0; sum < kClassSums; ++sum)
      add_lanes(call.statistics().class_sums() + sum * class_count + first, sums[sum], width);
}

using Cell = ColumnTransform<Floats>::Cell;

// `cells` are those of the block's rows in one vector of columns, from `first` on.
void add_posterior_sums(const Correction& call, const RowBlock& block, const Cell* cells, int first, int width) {
  const Sizes& sizes = call.sizes;
  for (int k = 0; k < sizes.matched_class_count(); ++k) {
    const float factor = get_shift_factor(call.state(), k);
    Floats u_sum{};
    Floats u2_sum{};
    for (int64_t i = block.begin; i < block.end; ++i) {
      const float probability = block.rows.probabilities[i * sizes.class_count + k];
      const float posterior = weight_posterior(block.rows.summaries[i], probability, factor);
      u_sum += posterior * cells[i - block.begin].u;
      u2_sum += posterior * cells[i - block.begin].u2;
    }
    double* sums = call.statistics().posterior_sums() + int64_t(k) * sizes.matched_moment_count() + first;
    add_lanes(sums, u_sum, width);
    add_lanes(sums + sizes.column_count, u2_sum, width);
  }
}

ColumnTransform<Floats> load_column_transforms(const Source& source, int first) {
  ColumnTransform<Floats> result{};
  for (int i = 0; i < std::min(kWidth, source.sizes.column_count - first); ++i) {
    const ColumnTransform<float> transform = load_column_transform(source, first + i);
    result.center[i] = transform.center;
    result.inverse_scale[i] = transform.inverse_scale;
    result.missing_u[i] = transform.missing_u;
    result.missing_u2[i] = transform.missing_u2;
  }
  return result;
}

// For one vector of columns, from `first` on.
template <bool HAS_SOURCE_ROWS>
void add_column_sums(const Correction& call, const RowBlock& block, ColumnTransform<Floats> transform, int first) {
  constexpr int kSumCount = HAS_SOURCE_ROWS ? kPositive : kColumnSums;
  const int column_count = call.sizes.column_count;
  const int width = std::min(kWidth, column_count - first);
  Floats sums[kColumnSums] = {};
  Cell cells[kBlockRows];
  for (int64_t i = block.begin; i < block.end; ++i) {
    const RowSummary& row = block.rows.summaries[i];
    const Floats x = load_first(call.columns.as<float>() + i * column_count + first, width);
    const Cell cell = row.weight > 0 ? transform.add_cell<HAS_SOURCE_ROWS>(sums, row, x) : Cell{};
    if constexpr (!HAS_SOURCE_ROWS) cells[i - block.begin] = cell;
  }
  PFT3A_UNROLL for (int sum = 0; sum < kSumCount; ++sum)
      add_lanes(call.statistics().column_sums() + int64_t(sum) * column_count + first, sums[sum], width);
  if constexpr (!HAS_SOURCE_ROWS) add_posterior_sums(call, block, cells, first, width);
}

// Calls body(block, first) for each block of rows and each vector of `width` features. Threads divide the features.
template <class Body>
void for_each_tile(const Context& context, const ScoredRows& rows, int row_count, int width, Body body) {
  Slices(context, width, std::max(kWidth, (1 << 19) / row_count)).each([&](Slice slice) {
    for (int begin = 0; begin < row_count; begin += kBlockRows)
      for (int first = int(slice.first); first < slice.end; first += kWidth)
        body(RowBlock{rows, begin, std::min(begin + kBlockRows, row_count)}, first);
  });
}

template <class T> void score_rows(const Correction& call, const ScoredRows& rows, Slice slice) {
  const Correction local = call;  // no store aliases a copy, so the fields' addresses stay in registers
  for (int64_t i = slice.first; i < slice.end; ++i) score_row<T>(SerialGroup{}, local, rows, i, true);
}

template <class T> void accumulate_statistics(const Correction& call, Context& context) {
  const Sizes& sizes = call.sizes;
  const Statistics sums = call.statistics();
  const int row_count = count_valid_rows(call);
  const ScoredRows rows{context.scratch<RowSummary>(row_count),
                        context.scratch<float>(int64_t(row_count) * sizes.class_count)};
  Slices::of_rows(context, row_count, sizes.class_count + sizes.column_count).each([&](Slice slice) {
    score_rows<T>(call, rows, slice);
  });
  std::fill_n(sums.data, sums.size(), 0.0);
  add_row_sums(call, rows.summaries, row_count);
  if (!is_batch_usable(sums.row_count(), sums.repeat_count())) return void(std::fill_n(sums.data, sums.size(), 0.0));

  for_each_tile(context, rows, row_count, sizes.class_count,
                [&](const RowBlock& block, int first) { add_class_sums(call, block, first); });
  auto* transforms = context.scratch<ColumnTransform<Floats>>(ceil_div(sizes.column_count, kWidth));
  for (int first = 0; first < sizes.column_count; first += kWidth)
    transforms[first / kWidth] = load_column_transforms(call.source(), first);
  const auto add_sums = sizes.has_source_rows ? add_column_sums<true> : add_column_sums<false>;
  for_each_tile(context, rows, row_count, sizes.column_count,
                [&](const RowBlock& block, int first) { add_sums(call, block, transforms[first / kWidth], first); });
  for (int i = 0; i < sizes.class_count + sizes.column_count; ++i)
    sums.shift_sums()[i] = sums.row_count() * get_constant_statistic(call, i);
}

template <class T> void apply_correction(const Correction call, bool is_withheld) {
  const int valid_count = count_valid_rows(call);
  int bad_count = 0;
  for (int64_t i = 0; i < call.logits.rows; ++i)
    bad_count += !correct_row<T>(SerialGroup{}, call, i, true, is_withheld) && i < valid_count;
  if (!call.is_counted) return;
  call.state().rows() += valid_count;
  call.state().bad_rows() += bad_count;
}

}  // namespace

void run(const Correction& call, Context& context) {
  if (call.operation == Operation::kUpdate) return update_state(SerialGroup{}, call);
  const bool is_withheld = call.operation == Operation::kApply && detect_ended_shift(SerialGroup{}, call);
  dispatch_float_type<true>(call.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (call.operation == Operation::kAccumulate) return accumulate_statistics<T>(call, context);
    apply_correction<T>(call, is_withheld);
  });
}

}  // namespace pft3a::PFT3A_ISA
