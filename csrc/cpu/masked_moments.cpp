// Mean, covariance and principal directions of a set of rows. The non-constant columns are centered into a
// cache-resident buffer, whose Gram matrix is accumulated.
#include <numeric>

#include "common/half.h"
#include "cpu/column_means.h"
#include "cpu/stages.h"
#include "cpu/tile.h"
#include "cpu/tridiagonal.h"

namespace pft3a::PFT3A_ISA {
namespace {

constexpr int kPackedRows = 128;
// Zero padding after a packed row, which completes the last vector and the last tile.
template <class Real> constexpr int kPadding = std::max(kLanes<Real>, kTileRows);

// Centers rows and compacts the selected columns, with one shuffle per vector.
template <class Real> class RowPacker {
 public:
  RowPacker(const ColumnMeans<Real>& means, int width, const SymmetricMatrix<Real>& matrix)
      : means_(means), width_(width), size_(matrix.size) {
    std::fill_n(source_lanes_, round_up(width, kLanes<Real>), 0);
    std::fill_n(counts_, ceil_div(width, kLanes<Real>), 0);
    for (int i = 0; i < size_; ++i) {
      const int vector = matrix.columns[i] / kLanes<Real>;
      source_lanes_[vector * kLanes<Real> + counts_[vector]++] = matrix.columns[i] % kLanes<Real>;
    }
  }

  template <int ROWS> PFT3A_INLINE void pack_rows(const Real* const* rows, Real* output, int stride) const {
    const bool keeps_all_columns = size_ == width_;
    for_each_vector<Real>(width_, [&](int c, auto lanes) __attribute__((always_inline)) {
      const auto source_lanes = load(source_lanes_ + c);
      const int count = counts_[unsigned(c) / kLanes<Real>];
      Vec<Real> centered[ROWS];
      PFT3A_UNROLL for (int i = 0; i < ROWS; ++i) {
        centered[i] = means_.load_centered(rows[i], c, lanes);
        prefetch_ahead(rows[i] + c);
      }
      PFT3A_UNROLL for (int i = 0; i < ROWS; ++i) {
        store(output + i * stride, keeps_all_columns ? centered[i] : permute(centered[i], source_lanes));
      }
      output += count;
    });
    for (int i = 0; i < ROWS; ++i)
      for (int c = 0; c < kTileRows; c += kLanes<Real>) store(output + i * stride + c, Vec<Real>{});
  }

 private:
  const ColumnMeans<Real>& means_;
  int width_, size_;
  alignas(64) IndexOf<Real> source_lanes_[kMaxFeatures];
  uint8_t counts_[kMaxFeatures / kLanes<Real>];
};

// gram = packed^T packed, or += unless `should_overwrite`. A strip of columns stays in the L1 cache for all of its
// tiles.
template <class Real> void accumulate_gram(const Real* packed, int stride, int rows, const SymmetricMatrix<Real>& gram,
                                           bool should_overwrite) {
  constexpr int kWidth = kLanes<Real>;
  for (int left = 0; left < gram.size; left += kTileVectors * kWidth) {
    for (int top = left / kTileRows * kTileRows; top < gram.size; top += kTileRows) {
      const int vectors = ceil_div(std::min(top + kTileRows, gram.size) - left, kWidth);
      Real* tile_origin = gram.row(top) + left;
      const int gram_stride = gram.stride;
      dispatch_constant<kTileVectors>(vectors, [&](auto constant) {
        multiply_tile<kTileRows, constant>(packed + top, stride, packed + left, stride, rows,
                                           [&](int i, int v, auto sum) {
                                             Real* output = tile_origin + i * gram_stride + v * kWidth;
                                             store(output, should_overwrite ? sum : sum + load(output));
                                           });
      });
    }
  }
}

template <class Real> void expand_to_dense(const SymmetricMatrix<Real>& matrix, const View& dense) {
  constexpr int kBlock = 16;  // blocked, because the transposed writes are strided
  const int d = dense.cols;
  Real* output = dense.as<Real>();
  if (matrix.size < d) std::fill_n(output, dense.size(), 0);
  for (int top = 0; top < matrix.size; top += kBlock) {
    const int bottom = std::min(top + kBlock, matrix.size);
    for (int i = top; i < bottom; ++i)
      for (int j = 0; j < i; ++j) output[matrix.columns[i] * d + matrix.columns[j]] = matrix.row(i)[j];
    for (int j = 0; j < bottom; ++j)
      for (int i = std::max(top, j); i < bottom; ++i)
        output[matrix.columns[j] * d + matrix.columns[i]] = matrix.row(i)[j];
  }
}

// total = scale * (the sum of v v^T over `count` vectors v).
// pack_rows(first, rows, output, stride) writes `rows` of the vectors.
template <class Real, class Pack> void sum_outer_products(const SymmetricMatrix<Real>& total, int64_t count, Real scale,
                                                          Context& context, Pack pack_rows) {
  const auto for_each_row = [&](auto body) {
    for (int i = 0; i < total.size; ++i) body(i, total.get_row_length(i));
  };
  if (count == 0 || total.size == 0)
    return for_each_row([&](int i, int length) { std::fill_n(total.row(i), length, 0); });

  // About eight slices for parallelism, each short enough that its float32 sums stay accurate.
  const int64_t min_slice_rows = std::max(kPackedRows, (1 << 22) / (total.size * total.size + 256));
  const Slices slices(context, count, std::min<int64_t>(std::max(count / 8, min_slice_rows), 4096));
  const int stride = compute_padded_stride<Real>(total.size + kPadding<Real>);
  const size_t gram_size = size_t(round_up(total.size, kTileRows)) * total.stride;
  const size_t thread_scratch_size = kPackedRows * stride + gram_size;
  Real* memory = context.scratch<Real>(slices.threads() * thread_scratch_size);
  const auto get_slice_gram = [&](Slice slice) {
    SymmetricMatrix<Real> gram = total;
    if (slice.first > 0) gram.data = memory + slice.thread * thread_scratch_size + kPackedRows * stride;
    return gram;
  };
  slices.reduce(
      [&](Slice slice) {
        Real* packed = memory + slice.thread * thread_scratch_size;
        for (int64_t first = slice.first; first < slice.end; first += kPackedRows) {
          const int rows = std::min<int64_t>(kPackedRows, slice.end - first);
          pack_rows(first, rows, packed, stride);
          accumulate_gram(packed, stride, rows, get_slice_gram(slice), first == slice.first);
        }
      },
      [&](Slice slice) {
        const SymmetricMatrix<Real> gram = get_slice_gram(slice);
        if (slice.first > 0)
          for_each_row([&](int i, int length) { add_scaled<Real>(total.row(i), 1, gram.row(i), length); });
      });
  for_each_row([&](int i, int length) {
    for (int c = 0; c < length; c += kLanes<Real>) store(total.row(i) + c, load(total.row(i) + c) * scale);
  });
}

// X^T X / count for the centered rows X. Keeps at least `min_size` columns, constant ones if necessary.
template <class Real> SymmetricMatrix<Real> compute_covariance(const View& x, RowIndices set,
                                                               const ColumnMeans<Real>& means, int min_size,
                                                               Context& context) {
  int* columns = context.scratch<int>(x.cols);
  const int size =
      select_columns(x.cols, min_size - means.varying_count, columns, [&](int c) { return means.is_varying[c]; });
  const SymmetricMatrix<Real> total(size, columns, context);
  const RowPacker<Real> packer(means, x.cols, total);
  sum_outer_products(total, set.count, Real(1) / set.count, context,
                     [&](int64_t first, int rows, Real* output, int stride) {
                       // An incomplete last group repeats a row, and its output is not read.
                       constexpr int kUnrollCount = 4;
                       RowBuffers<Real, kUnrollCount> inputs(x);
                       for (int top = 0; top < rows; top += kUnrollCount) {
                         const Real* group[kUnrollCount];
                         for (int i = 0; i < kUnrollCount; ++i)
                           group[i] = inputs[i].read(set.rows[first + std::min(top + i, rows - 1)]);
                         packer.template pack_rows<kUnrollCount>(group, output + top * stride, stride);
                       }
                     });
  return total;
}

// X X^T / count, which has the covariance's nonzero eigenvalues. Zero-padded to `min_size` rows.
template <class Real> SymmetricMatrix<Real> compute_row_gram(const View& x, RowIndices set,
                                                             const ColumnMeans<Real>& means, int min_size,
                                                             Context& context) {
  const int size = std::max<int>(set.count, min_size);
  int* rows = context.scratch<int>(size + x.cols);
  int* columns = rows + size;
  std::iota(rows, rows + size, 0);
  select_columns(x.cols, 0, columns, [&](int c) { return means.is_varying[c]; });
  const SymmetricMatrix<Real> total(size, rows, context);
  sum_outer_products(total, means.varying_count, Real(1) / set.count, context,
                     [&](int64_t first, int count, Real* output, int stride) {
                       dispatch_float_type<true>(x.dtype, [&](auto element) {
                         for (int i = 0; i < set.count; ++i) {
                           const auto* row = x.as<decltype(element)>() + set.rows[i] * x.cols;
                           for (int t = 0; t < count; ++t) {
                             const int c = columns[first + t];
                             output[t * stride + i] = Real(row[c]) - means.pivot[c] - means.offset[c];
                           }
                         }
                       });
                       for (int t = 0; t < count; ++t)
                         std::fill(output + t * stride + set.count, output + t * stride + size + kPadding<Real>, 0);
                     });
  return total;
}

// For an eigenvector `u` of the row Gram matrix, X^T u is an eigenvector of the covariance. Small noise is added, so
// that a zero X^T u yields a direction orthogonal to all rows.
template <class Real> void recover_directions(const View& x, RowIndices set, const ColumnMeans<Real>& means,
                                              const Real* u, double top_value, const View& basis, Context& context) {
  const int d = x.cols;
  const int m = basis.cols;
  const int stride = compute_padded_stride<Real>(d);
  Real* sums = allocate_zeros<Real>(context, m * stride);
  RowBuffer<Real> input(x);
  for (int i = 0; i < set.count; ++i) {
    const Real* row = input.read(set.rows[i]);
    for_each_vector<Real>(d, [&](int c, auto lanes) {
      const Vec<Real> centered = means.load_centered(row, c, lanes);
      for (int j = 0; j < m; ++j) store(sums + j * stride + c, load(sums + j * stride + c) + u[i * m + j] * centered);
    });
  }
  const double noise_scale = 1e-4 * std::numeric_limits<Real>::epsilon() * std::sqrt(std::abs(top_value)) + 1e-100;
  double* directions = context.scratch<double>(m * d);
  RandomGenerator random;
  for (int j = 0; j < m; ++j) {
    double* direction = directions + j * d;
    for (int c = 0; c < d; ++c) direction[c] = sums[j * stride + c] + noise_scale * random();
    orthonormalize(direction, j, d);
    for (int c = 0; c < d; ++c) basis.as<Real>()[c * m + j] = direction[c];
  }
}

}  // namespace

template <class Real> void compute_principal_directions(const View& x, RowIndices set, Real* values, const View& basis,
                                                        int32_t* status, Context& context) {
  constexpr int kMinSizeReduction = 384;  // by which the row Gram matrix must be smaller than the covariance
  const int m = basis.cols;
  const ColumnMeans<Real> means(x, set, context);
  if (set.count + kMinSizeReduction > means.varying_count)
    return compute_top_eigenpairs(compute_covariance(x, set, means, m, context), values, basis, status, context);
  const SymmetricMatrix<Real> gram = compute_row_gram(x, set, means, m, context);
  const View u{context.scratch<Real>(gram.size * m), gram.size, m};
  compute_top_eigenpairs(gram, values, u, status, context);
  recover_directions(x, set, means, u.as<Real>(), values[0], basis, context);
}

template void compute_principal_directions(const View&, RowIndices, float*, const View&, int32_t*, Context&);
template void compute_principal_directions(const View&, RowIndices, double*, const View&, int32_t*, Context&);

void run(const MaskedMoments& call, Context& context) {
  dispatch_real_type(call.x, [&](auto real) {
    using Real = decltype(real);
    const RowIndices set = RowSets(call.mask, context).source;
    const ColumnMeans<Real> means(call.x, set, context);
    std::copy_n(means.pivot, call.x.cols, call.mean.as<Real>());
    expand_to_dense(compute_covariance(call.x, set, means, 0, context), call.covariance);
  });
}

}  // namespace pft3a::PFT3A_ISA
