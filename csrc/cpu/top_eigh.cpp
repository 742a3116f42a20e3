// The top eigenpairs of a symmetric matrix, and their backward pass.
#include <limits>

#include "cpu/householder.h"
#include "cpu/stages.h"
#include "cpu/tile.h"

namespace pft3a::PFT3A_ISA {
namespace {

template <class Real> constexpr double kEpsilon = std::numeric_limits<Real>::epsilon();

// Divides `a` by the power of two that scales its largest entry to about 1, and returns it; NaN if `a` is not finite.
template <class Real> double normalize_matrix(const SymmetricMatrix<Real>& a) {
  using Bits = Vec<IndexOf<Real>>;
  Bits max_bits{};  // magnitudes have the order of their bit patterns, with NaN above infinity
  for (int i = 0; i < a.size; ++i)
    for (int c = 0; c <= i; c += kLanes<Real>)
      max_bits = max(max_bits, (Bits)load(a.row(i) + c) & std::numeric_limits<IndexOf<Real>>::max());
  const Real max_entry = ((Vec<Real>)broadcast(reduce_max(max_bits)))[0];
  if (!std::isfinite(max_entry)) return kNaN<double>;
  constexpr int kSafeExponent = std::numeric_limits<Real>::max_exponent - 2;
  const int exponent = max_entry > 0 ? std::clamp(std::ilogb(max_entry), -kSafeExponent, kSafeExponent) : 0;
  const Real factor = std::ldexp(1.0, -exponent);
  for (int i = 0; i < a.size; ++i)
    for (int c = 0; c <= i; c += kLanes<Real>) store(a.row(i) + c, load(a.row(i) + c) * factor);
  return std::ldexp(1.0, exponent);
}

// A small residual shows that an eigenpair of T is one of the matrix, but not that it is among the largest: a Krylov
// space contains one copy of a repeated eigenvalue. So the unreduced block must be bounded too. By the Schur
// complement, the matrix has no more eigenvalues above x than T has if
//   (bound on the unreduced block) - off_diagonal^2 / (last pivot of T - x) < x.
template <class Real>
bool find_certified_pairs(const Householder<Real>& reduction, int k, double* values, double* vectors) {
  constexpr int kBits = sizeof(Real) == 4 ? 33 : 51;
  const Tridiagonal& t = reduction.get_tridiagonal();
  if (reduction.get_unreduced_size() == 0) return t.find_top_eigenpairs(k, kBits, values, vectors);

  const double tolerance = std::max(kEpsilon<Real> / 4, 1e-14) * t.compute_norm_bound();
  const double margin = 16 * tolerance;
  const double bound = reduction.compute_unreduced_bound();
  const double off_diagonal = t.off_diagonal[t.size];
  if (t.compute_inertia(bound - margin).count_above < k) return false;  // the final test would fail
  if (!t.find_top_eigenpairs(k, kBits, values, vectors)) return false;
  for (int j = 1; j <= k; ++j)
    if (std::abs(off_diagonal * vectors[j * t.size - 1]) > tolerance) return false;
  const double x = values[k - 1] + margin;
  return bound + std::max(0.0, -off_diagonal * off_diagonal / t.compute_inertia(x).last_pivot) < x;
}

// Returns the symmetric part of `matrix`, restricted to the rows that are nonzero in it or in `vectors`, plus up to
// `extra_count` zero rows.
template <class Real> SymmetricMatrix<Real> copy_nonzero_submatrix(const View& matrix, const View& vectors,
                                                                   int extra_count, Context& context) {
  using Bits = Vec<IndexOf<Real>>;
  const int d = matrix.cols;
  const Real* dense = matrix.as<Real>();
  auto* bits = allocate_zeros<IndexOf<Real>>(context, round_up(d, kLanes<Real>));
  bool* is_row_nonzero = context.scratch<bool>(d);
  for (int i = 0; i < d; ++i) {
    Bits row{};
    for_each_vector<Real>(d, [&](int c, auto count) {
      const Bits entries = (Bits)load_first(dense + i * d + c, count) & std::numeric_limits<IndexOf<Real>>::max();
      row |= entries;
      store(bits + c, load(bits + c) | entries);
    });
    is_row_nonzero[i] = reduce_max(row) > 0;
    for (int j = 0; j < vectors.cols; ++j) is_row_nonzero[i] |= vectors.as<Real>()[i * vectors.cols + j] != 0;
  }
  int* columns = context.scratch<int>(d);
  const int size = select_columns(d, extra_count, columns, [&](int c) { return is_row_nonzero[c] || bits[c]; });

  constexpr int kBlock = kLanes<Real>;  // blocked, because the transposed reads are strided
  const SymmetricMatrix<Real> a(size, columns, context);
  for (int top = 0; top < size; top += kBlock) {
    const int bottom = std::min(top + kBlock, size);
    for (int i = top; i < bottom; ++i) store(a.row(i) + top, Vec<Real>{});
    for (int j = 0; j < bottom; ++j)
      for (int i = top; i < bottom; ++i)
        a.row(i)[j] = dense[columns[i] * d + columns[j]] / 2 + dense[columns[j] * d + columns[i]] / 2;
  }
  return a;
}

// With v_j the vectors and g_j their gradients, grad_matrix is the symmetric part of the sum of x_j v_j^T, where
//   x_j = grad_values[j] v_j + sum over i != j of v_i (v_i . g_j) / (value_j - value_i).
// The terms of the vectors that were not returned add up to one solve with value_j - matrix.
template <class Real> void compute_top_eigh_gradient(const TopEighBackward& call, Context& context) {
  const int d = call.matrix.cols;
  const int k = call.values.rows;
  const int stride = round_up(d, 16);
  const SymmetricMatrix<Real> a = copy_nonzero_submatrix<Real>(call.matrix, call.vectors, 0, context);
  const double scale = normalize_matrix(a);
  const auto get_eigenvalue = [&](int j) { return call.values.as<Real>()[j] / scale; };
  const double norm = std::max({1.0, std::abs(get_eigenvalue(0)), std::abs(get_eigenvalue(k - 1))});
  const double tie_width = 2 * kEpsilon<Real> * norm;
  const auto invert_gap = [&](double gap) { return gap / (gap * gap + tie_width * tie_width) / scale; };

  // [x; v; x], so that the halves [x; v] and [v; x] multiply to x^T v + v^T x.
  Real* const x = allocate_zeros<Real>(context, 3 * k * stride);
  Real* const v = x + k * stride;
  transpose(call.grad_vectors, stride, x);
  transpose(call.vectors, stride, v);
  Real overlaps[kMaxDirections][kMaxDirections];
  for (int i = 0; i < k; ++i)
    for (int j = 0; j < k; ++j) overlaps[i][j] = dot(v + i * stride, x + j * stride, d);
  const auto project_out_span = [&](Real* y) {
    for (int i = 0; i < k; ++i) add_scaled(y, -dot(v + i * stride, y, d), v + i * stride, d);
  };
  Real* const compact = allocate_zeros<Real>(context, stride);
  double* const y = context.scratch<double>(d);
  const auto gather = [&](const Real* dense) {
    for (int i = 0; i < a.size; ++i) compact[i] = dense[a.columns[i]];
  };

  // Deflation: shifts the returned eigenvalues below the smallest of them, so that the solves are nonsingular.
  for (int j = 0; j < k; ++j) {
    gather(v + j * stride);
    for (int i = 0; i < a.size; ++i)
      add_scaled<Real>(a.row(i), (get_eigenvalue(k - 1) - norm - get_eigenvalue(j)) * compact[i], compact,
                       a.get_row_length(i));
  }
  Householder<Real> reduction(a, context);
  reduction.advance_to(a.size);
  for (int j = 0; j < k; ++j) {
    Real* x_j = x + j * stride;
    project_out_span(x_j);
    gather(x_j);
    reduction.transform_to_tridiagonal(compact, y);
    Resolvent(reduction.get_tridiagonal(), get_eigenvalue(j), tie_width).apply_real_part(y);
    reduction.transform_to_matrix(y, compact);
    // A zero column is an eigenvector with eigenvalue zero.
    const Real inverse_zero_gap = invert_gap(get_eigenvalue(j));
    for (int i = 0; i < d; ++i) x_j[i] *= inverse_zero_gap;
    for (int i = 0; i < a.size; ++i) x_j[a.columns[i]] = k < a.size ? compact[i] / scale : 0;
    project_out_span(x_j);
    for (int i = 0; i < k; ++i) {
      const double rotation = (overlaps[i][j] - overlaps[j][i]) / 2 * invert_gap(get_eigenvalue(j) - get_eigenvalue(i));
      add_scaled<Real>(x_j, i == j ? call.grad_values.as<Real>()[j] : rotation, v + i * stride, d);
    }
  }

  std::copy_n(x, k * stride, v + k * stride);
  Real* const output = call.grad_matrix.as<Real>();
  for (int top = 0; top < d; top += kTileRows)
    for_each_vector<Real>(d, [&](int c, auto count) {
      multiply_tile<kTileRows, 1>(x + top, stride, v + c, stride, 2 * k, [&](int i, int, Vec<Real> sum) {
        if (top + i < d) store_first(output + (top + i) * d + c, sum / 2, count);
      });
    });
}

}  // namespace

template <class Real> void compute_top_eigenpairs(const SymmetricMatrix<Real>& matrix, Real* values,
                                                  const View& vectors, int32_t* status, Context& context) {
  constexpr int kMinSkippedRows = 24;  // with fewer rows left, completing the reduction is faster than testing
  const int k = vectors.cols;
  const double scale = normalize_matrix(matrix);
  Householder<Real> reduction(matrix, context);
  const Tridiagonal& t = reduction.get_tridiagonal();
  double ritz_values[kMaxDirections];
  double* ritz_vectors = context.scratch<double>(k * matrix.size);
  bool is_converged = false;
  for (int step_count = 2 * k + 8; scale == scale && !is_converged && reduction.get_unreduced_size() > 0;
       step_count += 2 + step_count / 4) {
    reduction.advance_to(step_count + kMinSkippedRows < matrix.size ? step_count : matrix.size);
    is_converged = find_certified_pairs(reduction, k, ritz_values, ritz_vectors);
  }
  status[0] = is_converged ? kConverged : scale == scale ? kNotConverged : kNotFinite;
  status[1] = t.size;

  std::fill_n(values, k, kNaN<Real>);
  std::fill_n(vectors.as<Real>(), vectors.size(), is_converged ? 0 : kNaN<Real>);
  Real* x = context.scratch<Real>(matrix.size);
  for (int j = 0; is_converged && j < k; ++j) {
    reduction.transform_to_matrix(ritz_vectors + j * t.size, x);
    values[j] = ritz_values[j] * scale;
    for (int i = 0; i < matrix.size; ++i) vectors.as<Real>()[matrix.columns[i] * k + j] = x[i];
  }
}

template void compute_top_eigenpairs(const SymmetricMatrix<float>&, float*, const View&, int32_t*, Context&);
template void compute_top_eigenpairs(const SymmetricMatrix<double>&, double*, const View&, int32_t*, Context&);

void run(const TopEigh& call, Context& context) {
  dispatch_real_type(call.matrix, [&](auto real) {
    using Real = decltype(real);
    compute_top_eigenpairs(copy_nonzero_submatrix<Real>(call.matrix, View{}, call.values.rows, context),
                           call.values.as<Real>(), call.vectors, call.status.as<int32_t>(), context);
  });
}

void run(const TopEighBackward& call, Context& context) {
  dispatch_real_type(call.matrix, [&](auto real) { compute_top_eigh_gradient<decltype(real)>(call, context); });
}

}  // namespace pft3a::PFT3A_ISA
