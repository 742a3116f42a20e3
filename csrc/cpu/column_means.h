// Computes the column means of a set of rows, and which columns are not constant, in one pass.
#pragma once
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace pft3a::PFT3A_ISA {

// The mean is pivot + offset. With the first row as pivot, a large common offset costs no precision.
template <class Real> struct ColumnMeans {
  alignas(64) Real pivot[kMaxFeatures], offset[kMaxFeatures];
  bool is_varying[kMaxFeatures];
  int varying_count = 0;

  // Returns the vector at column `c` of `row`, minus the mean.
  template <class Count> PFT3A_INLINE Vec<Real> load_centered(const Real* row, int c, Count lanes) const {
    return load_first(row + c, lanes) - load(pivot + c) - load(offset + c);
  }

  ColumnMeans(const View& x, RowIndices source, Context& context) {
    const int d = x.cols;
    const int padded = round_up(d, kLanes<Real>);
    std::fill_n(pivot, padded, 0);
    std::fill_n(offset, padded, 0);
    std::fill_n(is_varying, d, false);
    if (source.count == 0) return;
    std::copy_n(RowBuffer<Real>(x).read(source.rows[0]), d, pivot);

    const Slices slices = Slices::of_rows(context, source.count, d);
    Partial* partials = context.scratch<Partial>(slices.threads());
    double* totals = allocate_zeros<double>(context, d);
    slices.reduce(
        [&](Slice slice) {
          accumulate_rows(x, source.rows + slice.first, slice.end - slice.first, partials[slice.thread]);
        },
        [&](Slice slice) {
          const Partial& partial = partials[slice.thread];
          for (int c = 0; c < d; ++c) {
            totals[c] += partial.sums[c];
            is_varying[c] |= partial.bits[c] != 0;
          }
        });
    for (int c = 0; c < d; ++c) {
      const double shift = totals[c] / source.count;
      const Real mean = pivot[c] + shift;
      offset[c] = (double(pivot[c]) - mean) + shift;  // the rounding error of `mean`
      pivot[c] = mean;
      varying_count += is_varying[c];
    }
  }

 private:
  struct alignas(64) Partial {
    double sums[kMaxFeatures];
    IndexOf<Real> bits[kMaxFeatures];  // the bitwise OR of all differences from the pivot
  };

  void accumulate_rows(const View& x, const int32_t* rows, int count, Partial& partial) const {
    constexpr int kUnrollCount = 4;  // rows between stores
    constexpr int kFlushRows = 64;   // rows between flushes to the double sums
    using Bits = Vec<IndexOf<Real>>;
    const int d = x.cols;
    const int padded = round_up(d, kLanes<Real>);
    RowBuffers<Real, kUnrollCount> inputs(x);
    alignas(64) Real sums[kMaxFeatures];
    std::fill_n(partial.sums, padded, 0);
    std::fill_n(partial.bits, padded, 0);
    for (int chunk_start = 0; chunk_start < count; chunk_start += kFlushRows) {
      std::fill_n(sums, padded, 0);
      for (int first = chunk_start; first < std::min(count, chunk_start + kFlushRows); first += kUnrollCount) {
        const Real* row[kUnrollCount];
        for (int i = 0; i < kUnrollCount; ++i) row[i] = first + i < count ? inputs[i].read(rows[first + i]) : pivot;
        for_each_vector<Real>(d, [&](int c, auto lanes) {
          Vec<Real> sum{};
          Bits bits = load(partial.bits + c);
          PFT3A_UNROLL for (int i = 0; i < kUnrollCount; ++i) {
            const Vec<Real> difference = load_first(row[i] + c, lanes) - load(pivot + c);
            prefetch_ahead(row[i] + c);
            sum += difference;
            bits |= (Bits)difference;
          }
          store(sums + c, load(sums + c) + sum);
          store(partial.bits + c, bits);
        });
      }
      for (int c = 0; c < padded; ++c) partial.sums[c] += sums[c];
    }
  }
};

}  // namespace pft3a::PFT3A_ISA
