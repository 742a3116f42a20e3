// The KL's gradient with respect to the rows: dKL/du from the slopes, times the transposed basis.
#include "cpu/parallel.h"
#include "cpu/stages.h"
#include "cpu/tile.h"

namespace pft3a::PFT3A_ISA {
namespace {

// The slopes, times the upstream gradient, regrouped so that a vector covers several directions.
template <class Real> class SlopeTable {
 public:
  SlopeTable(const View& slopes, Real upstream, Context& context)
      : m_(slopes.cols / 3), stride_(round_up(m_, kLanes<Real>)), table_(allocate_zeros<Real>(context, 6 * stride_)) {
    for (const Group group : {kTarget, kSource}) {
      for (int j = 0; j < m_; ++j) {
        const Slope<Real> slope = slopes.as<Slope<Real>>()[group * m_ + j];
        Real* entry = table_ + 3 * group * stride_ + j;
        entry[0] = upstream * slope.constant;
        entry[stride_] = upstream * slope.gain;
        entry[2 * stride_] = slope.center;
      }
    }
  }

  // Calls emit(first direction, gradients, count) for one row.
  template <class Emit> PFT3A_INLINE void compute_row_gradient(uint8_t group, const Real* u, Emit emit) const {
    const Real* entry = table_ + 3 * (group & kSource) * stride_;
    for_each_vector<Real>(m_, [&](int j, auto count) {
      const Slope<Vec<Real>> slope{load(entry + j), load(entry + stride_ + j), load(entry + 2 * stride_ + j)};
      emit(j, group == kExcluded ? Vec<Real>{} : slope.evaluate(load_first(u + j, count)), count);
    });
  }

 private:
  const int m_, stride_;
  Real* const table_;
};

}  // namespace

template <class Real> void compute_kl_gradient(const View& groups, const View& basis, const View& projected,
                                               const View& slopes, Real grad_kl, Real* grad_projected,
                                               const View& grad_x, Context& context) {
  const int d = grad_x.cols;
  const int m = projected.cols;
  const uint8_t* group = groups.as<uint8_t>();
  advise_huge_pages(grad_x);
  const SlopeTable<Real> table(slopes, grad_kl, context);
  const Slices slices = Slices::of_rows(context, grad_x.rows, d);
  if (!basis.present) {
    return slices.each([&](Slice slice) {
      RowBuffer<Real> input(projected);
      RowBuffer<Real> output(grad_x);
      for (int64_t row = slice.first; row < slice.end; ++row) {
        Real* output_row = output.get_pointer(row);
        table.compute_row_gradient(group[row], input.read(row), [&](int j, auto gradient, auto count) {
          store_first(output_row + j, gradient, count);
        });
        output.commit(row);
      }
    });
  }

  constexpr int kRows = 4;
  constexpr int kVectors = kRegisters / 8;
  constexpr int kStrip = kVectors * kLanes<Real>;
  const int stride = compute_padded_stride<Real>(d);
  const Real* directions = transpose(basis, stride, allocate_zeros<Real>(context, m * stride));
  slices.each([&](Slice slice) {
    RowBuffer<Real, kRows * kMaxFeatures> output(grad_x);
    alignas(64) Real weights[kRows][kMaxDirections] = {};
    for (int64_t row = slice.first; row < slice.end; row += kRows) {
      const int rows = std::min<int64_t>(kRows, slice.end - row);
      for (int i = 0; i < rows; ++i)
        table.compute_row_gradient(group[row + i], projected.as<Real>() + (row + i) * m,
                                   [&](int j, auto gradient, auto count) {
                                     store(weights[i] + j, gradient);
                                     if (grad_projected)
                                       store_first(grad_projected + (row + i) * m + j, gradient, count);
                                   });
      Real* output_row = output.get_pointer(row);
      int left = 0;
      for (; rows == kRows && left + kStrip <= d; left += kStrip)
        multiply_tile<kRows, kVectors, kMaxDirections>(
            weights[0], 1, directions + left, stride, m,
            [&](int i, int v, auto sum) { store(output_row + i * d + left + v * kLanes<Real>, sum); });
      for_each_vector<Real>(d - left, [&](int c, auto count) {
        multiply_tile<kRows, 1, kMaxDirections>(weights[0], 1, directions + left + c, stride, m,
                                                [&](int i, int, auto sum) {
                                                  if (i < rows) store_first(output_row + i * d + left + c, sum, count);
                                                });
      });
      output.commit(row, rows);
    }
  });
}

template void compute_kl_gradient(const View&, const View&, const View&, const View&, float, float*, const View&,
                                  Context&);
template void compute_kl_gradient(const View&, const View&, const View&, const View&, double, double*, const View&,
                                  Context&);

void run(const ProjectedKlBackward& call, Context& context) {
  dispatch_real_type(call.grad_x, [&](auto real) {
    using Real = decltype(real);
    compute_kl_gradient(call.mask, call.basis, call.projected, call.slopes, *call.grad_kl.as<Real>(),
                        call.grad_projected.as<Real>(), call.grad_x, context);
  });
}

}  // namespace pft3a::PFT3A_ISA
