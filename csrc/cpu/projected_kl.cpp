// The projection of the rows onto a basis, and the KL between the Gaussians fitted to the two sets.
#include "cpu/parallel.h"
#include "cpu/stages.h"
#include "cpu/tile.h"

namespace pft3a::PFT3A_ISA {
namespace {

constexpr int kBlockRows = kRegisters / 8;
constexpr int kBlockDirections = 5;

// The origin that is subtracted from each set's rows, indexed by Group. It lies near those rows, so that neither a
// large offset nor a distant target set loses precision.
template <class Real> struct Origins {
  alignas(64) Real by_group[2][kMaxFeatures];

  // Sets the origin to the columnwise median of three rows, which is robust to one outlier.
  void set_origin(Group group, const View& x, RowIndices set) {
    std::fill_n(by_group[group], round_up(x.cols, kLanes<Real>), 0);
    if (set.count == 0) return;
    RowBuffers<Real, 3> inputs(x);
    const Real* a = inputs[0].read(set.rows[0]);
    const Real* b = inputs[1].read(set.rows[set.count / 2]);
    const Real* c = inputs[2].read(set.rows[set.count - 1]);
    for (int i = 0; i < x.cols; ++i)
      by_group[group][i] = std::max(std::min(a[i], b[i]), std::min(std::max(a[i], b[i]), c[i]));
  }
};

// Writes [kBlockRows, DIRECTIONS]. Not inlined, so that the compiler keeps all sums in registers.
template <int DIRECTIONS, class Real>
__attribute__((noinline)) void project_rows(const Real* const* rows, const Real* const* origins, int d,
                                            const Real* directions, int stride, Real* projected) {
  Vec<Real> sums[kBlockRows * DIRECTIONS];
  PFT3A_UNROLL for (Vec<Real>& sum : sums) sum = Vec<Real>{};
  for_each_vector<Real>(d, [&](int c, auto count) __attribute__((always_inline)) {
    Vec<Real> centered[kBlockRows];
    PFT3A_UNROLL for (int i = 0; i < kBlockRows; ++i) {
      centered[i] = load_first(rows[i] + c, count) - load(origins[i] + c);
      prefetch_ahead(rows[i] + c);
    }
    PFT3A_UNROLL for (int j = 0; j < DIRECTIONS; ++j) {
      const Vec<Real> direction = load(directions + j * stride + c);
      PFT3A_UNROLL for (int i = 0; i < kBlockRows; ++i) sums[i * DIRECTIONS + j] += centered[i] * direction;
    }
  });
  store_sums<kBlockRows * DIRECTIONS>(projected, sums);
}

template <class Real> PFT3A_INLINE Vec<double> load_as_double(const Real* input, int count) {
  const Vec<Real> loaded = load_first(input, count);
  Vec<Real, kLanes<double> * sizeof(Real)> low;
  std::memcpy(&low, &loaded, sizeof(low));
  return __builtin_convertvector(low, Vec<double>);
}

template <class Real> void project_batch(const View& x, const uint8_t* groups, const Origins<Real>& origins,
                                         const View& basis, Real* projected, Context& context) {
  const int d = x.cols;
  const int m = basis.cols;
  const int stride = compute_padded_stride<Real>(d);
  const Real* directions = transpose(basis, stride, allocate_zeros<Real>(context, m * stride));
  Slices::of_rows(context, x.rows, d).each([&](Slice slice) {
    RowBuffer<Real, kBlockRows * kMaxFeatures> input(x);
    for (int64_t row = slice.first; row < slice.end; row += kBlockRows) {
      const int count = std::min<int64_t>(kBlockRows, slice.end - row);
      const Real* values = input.read(row, count);
      const Real* rows[kBlockRows];
      const Real* row_origins[kBlockRows];
      PFT3A_UNROLL for (int i = 0; i < kBlockRows; ++i) {
        rows[i] = values + (i < count ? i * d : 0);
        row_origins[i] = origins.by_group[groups[row + (i < count ? i : 0)] & kSource];
      }
      for (int j = 0; j < m; j += kBlockDirections) {
        dispatch_constant<kBlockDirections>(m - j, [&](auto width) __attribute__((always_inline)) {
          Real* output = projected + row * m + j;
          Real tile[kBlockRows * width];
          const bool writes_directly = count == kBlockRows && width == m;
          project_rows<width>(rows, row_origins, d, directions + j * stride, stride, writes_directly ? output : tile);
          for (int i = 0; !writes_directly && i < count; ++i) std::copy_n(tile + i * width, int(width), output + i * m);
        });
      }
    }
  });
}

// Fits a Gaussian to each column. Sums are in double, relative to the set's first row.
template <class Real> const Gaussian* fit_columns(const View& x, RowIndices set, Context& context) {
  constexpr int kWidth = kLanes<double>;
  constexpr int kUnrollCount = 4;
  const int d = x.cols;
  const int padded = round_up(d, 8);
  const Slices slices = Slices::of_rows(context, set.count, d);
  // The pivot, then pairs of sums and squares: the totals, and one for each thread.
  double* const pivot = allocate_zeros<double>(context, (3 + 2 * slices.threads()) * padded);
  double* const totals = pivot + padded;
  const auto get_slice_sums = [&](Slice slice) { return totals + 2 * (1 + slice.thread) * padded; };
  RowBuffer<Real> first_row(x);
  const Real* pivot_row = set.count > 0 ? first_row.read(set.rows[0]) : nullptr;
  if (pivot_row) std::copy_n(pivot_row, d, pivot);
  slices.reduce(
      [&](Slice slice) {
        RowBuffers<Real, kUnrollCount> inputs(x);
        double* sums = get_slice_sums(slice);
        double* squares = sums + padded;
        std::fill_n(sums, 2 * padded, 0);
        for (int64_t first = slice.first; first < slice.end; first += kUnrollCount) {
          const Real* row[kUnrollCount];
          for (int i = 0; i < kUnrollCount; ++i)
            row[i] = first + i < slice.end ? inputs[i].read(set.rows[first + i]) : pivot_row;
          for (int c = 0; c < d; c += kWidth) {
            Vec<double> sum{};
            Vec<double> square{};
            PFT3A_UNROLL for (int i = 0; i < kUnrollCount; ++i) {
              const Vec<double> difference = load_as_double(row[i] + c, std::min(kWidth, d - c)) - load(pivot + c);
              sum += difference;
              square += difference * difference;
            }
            store(sums + c, load(sums + c) + sum);
            store(squares + c, load(squares + c) + square);
          }
        }
      },
      [&](Slice slice) { add_scaled(totals, 1.0, get_slice_sums(slice), 2 * padded); });
  Gaussian* fits = context.scratch<Gaussian>(d);
  for (int c = 0; c < d; ++c) fits[c] = Gaussian::from_sums(set.count, totals[c], totals[padded + c], pivot[c]);
  return fits;
}

}  // namespace

template <class Real> GaussianFits fit_gaussians(const View& x, const RowSets& sets, const View& basis,
                                                 const View& projected, Context& context) {
  const View& coordinates = basis.present ? projected : x;
  double* target_origins = allocate_zeros<double>(context, coordinates.cols);
  if (basis.present) {
    Origins<Real> origins;
    origins.set_origin(kSource, x, sets.source);
    origins.set_origin(kTarget, x, sets.target);
    project_batch(x, sets.groups, origins, basis, projected.as<Real>(), context);
    for (int c = 0; c < x.cols; ++c) {
      const double origin_difference = double(origins.by_group[kTarget][c]) - origins.by_group[kSource][c];
      for (int j = 0; j < basis.cols; ++j)
        target_origins[j] += origin_difference * basis.as<Real>()[c * basis.cols + j];
    }
  }
  return {fit_columns<Real>(coordinates, sets.source, context), fit_columns<Real>(coordinates, sets.target, context),
          target_origins};
}

template <class Real> KlSums sum_kl_terms(const GaussianFits& fits, double floor, const View& slopes) {
  const int m = slopes.cols / 3;
  KlSums sums{};
  for (int j = 0; j < m; ++j) {
    const KlTerm<Real> term = compute_kl_term<Real>(fits.source[j], fits.target[j], floor, m, fits.target_origins[j]);
    sums.kl += term.kl;
    sums.grad_floor += term.grad_floor;
    for (const Group group : {kTarget, kSource}) slopes.as<Slope<Real>>()[group * m + j] = term.slopes[group];
  }
  return sums;
}

template GaussianFits fit_gaussians<float>(const View&, const RowSets&, const View&, const View&, Context&);
template GaussianFits fit_gaussians<double>(const View&, const RowSets&, const View&, const View&, Context&);
template KlSums sum_kl_terms<float>(const GaussianFits&, double, const View&);
template KlSums sum_kl_terms<double>(const GaussianFits&, double, const View&);

void run(const ProjectedKl& call, Context& context) {
  dispatch_real_type(call.x, [&](auto real) {
    using Real = decltype(real);
    const GaussianFits fits =
        fit_gaussians<Real>(call.x, RowSets(call.mask, context), call.basis, call.projected, context);
    const KlSums sums = sum_kl_terms<Real>(fits, *call.floor.as<Real>(), call.slopes);
    *call.kl.as<Real>() = sums.kl;
    *call.grad_floor.as<Real>() = sums.grad_floor;
  });
}

}  // namespace pft3a::PFT3A_ISA
