// Reduces a symmetric matrix to tridiagonal form by Householder reflections, a row at a time from the bottom.
//
// Stopped early, this equals Lanczos iteration from the last unit vector, with two advantages: the basis needs no
// reorthogonalization, and the unreduced block is explicit, so its eigenvalues can be bounded.
#pragma once
#include "cpu/symmetric.h"
#include "cpu/tridiagonal.h"

namespace pft3a::PFT3A_ISA {

// Works in place: a reduced row stores its reflector u, with H = I - u u^T. Entries must be scaled to order 1.
template <class Real> class Householder {
 public:
  Householder(const SymmetricMatrix<Real>& matrix, Context& context)
      : matrix_(matrix),
        tridiagonal_(matrix_.size, context),
        pending_w_(allocate_zeros<Real>(context, 3 * matrix_.stride)),
        product_(pending_w_ + matrix_.stride),
        row_products_(product_ + matrix_.stride),
        pending_u_(pending_w_) {}

  const Tridiagonal& get_tridiagonal() const { return tridiagonal_; }
  int get_unreduced_size() const { return matrix_.size - tridiagonal_.size; }

  void advance_to(int step_count) {
    while (tridiagonal_.size < step_count) reduce_next_row();
  }

  // Bounds the unreduced block's eigenvalues by its mean diagonal entry plus the Frobenius norm of the remainder.
  double compute_unreduced_bound() const {
    const int size = get_unreduced_size();
    double trace = 0;
    double squares = 0;
    for (int i = 0; i < size; ++i) {
      const double diagonal = matrix_.row(i)[i];
      trace += diagonal;
      squares += diagonal * diagonal + 2 * dot(matrix_.row(i), matrix_.row(i), i);
    }
    constexpr double kRoundingAllowance = 1 + 1e-5;
    return trace / size + std::sqrt(kRoundingAllowance * squares - trace * trace / size);
  }

  // These two convert between `x` in the matrix's basis and `y` in T's basis, whose index order is reversed.
  void transform_to_matrix(const double* y, Real* x) const {
    for (int i = 0; i < matrix_.size; ++i) x[matrix_.size - 1 - i] = i < tridiagonal_.size ? y[i] : 0;
    for (int row = std::max(1, get_unreduced_size()); row < matrix_.size; ++row) apply_reflector(row, x);
  }

  void transform_to_tridiagonal(Real* x, double* y) const {
    for (int row = matrix_.size - 1; row >= std::max(1, get_unreduced_size()); --row) apply_reflector(row, x);
    for (int i = 0; i < tridiagonal_.size; ++i) y[i] = x[matrix_.size - 1 - i];
  }

 private:
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kBlockRows = kRegisters / 8;

  void apply_reflector(int row, Real* x) const { add_scaled(x, -dot(matrix_.row(row), x, row), matrix_.row(row), row); }

  // The previous reflection's update, A -= u w^T + w u^T, is deferred, and fused into the pass over memory that
  // multiplies the block by the next reflector.
  void reduce_next_row() {
    const int last = get_unreduced_size() - 1;
    const int length = matrix_.get_row_length(last);
    Real* u = matrix_.row(last);
    const Real u_last = pending_u_[last];
    const Real w_last = pending_w_[last];
    tridiagonal_.diagonal[tridiagonal_.size] = u[last] - 2 * u_last * w_last;
    const Real lead = last > 0 ? u[last - 1] - u_last * pending_w_[last - 1] - w_last * pending_u_[last - 1] : 0;
    V squares{};
    for (int c = 0; c < length; c += kWidth) {
      const V updated = load(u + c) - u_last * load(pending_w_ + c) - w_last * load(pending_u_ + c);
      const V tail = make_prefix_mask<Real>(last - 1 - c) ? updated : V{};
      store(u + c, tail);
      store(product_ + c, V{});
      squares += tail * tail;
    }

    // The reflector maps (tail, lead) to (0, off_diagonal). A tail whose square would underflow is dropped.
    const double tail_squares = sum_lanes(squares);
    const double norm = std::sqrt(tail_squares + double(lead) * lead);
    const bool needs_reflection = tail_squares > (sizeof(Real) == 4 ? 1e-30 : 1e-100);
    const double off_diagonal = needs_reflection ? -std::copysign(norm, lead) : lead;
    const double scale = needs_reflection ? 1 / std::sqrt(norm * (norm + std::abs(lead))) : 0;
    ++tridiagonal_.size;
    tridiagonal_.off_diagonal[tridiagonal_.size] = off_diagonal;
    if (last == 0) return;
    for (int c = 0; c < length; c += kWidth) store(u + c, load(u + c) * Real(scale));
    u[last - 1] = (lead - off_diagonal) * scale;

    int row = 0;
    for (; row + kBlockRows <= last; row += kBlockRows) update_and_multiply<kBlockRows>(row, u);
    for (; row < last; ++row) update_and_multiply<1>(row, u);

    V product_dot_u{};
    for (int c = 0; c < last; c += kWidth) {
      const V product = make_prefix_mask<Real>(last - c) ? load(product_ + c) + load(row_products_ + c) : V{};
      store(product_ + c, product);
      product_dot_u += product * load(u + c);
    }
    const Real half_dot = sum_lanes(product_dot_u) / 2;
    for (int c = 0; c < last; c += kWidth) store(pending_w_ + c, load(product_ + c) - half_dot * load(u + c));
    pending_u_ = u;
  }

  // An entry left of the diagonal block also contributes as its transposed entry.
  template <int ROWS> PFT3A_INLINE void update_and_multiply(int first_row, const Real* u) {
    Real* const rows = matrix_.row(first_row);
    const Real* const pending_u = pending_u_;
    const int stride = matrix_.stride;
    const int diagonal_block = first_row / kWidth * kWidth;
    V old_u[ROWS], old_w[ROWS], new_u[ROWS], sums[ROWS];
    PFT3A_UNROLL for (int i = 0; i < ROWS; ++i) {
      old_u[i] = broadcast(pending_u[first_row + i]);
      old_w[i] = broadcast(pending_w_[first_row + i]);
      new_u[i] = broadcast(u[first_row + i]);
      sums[i] = V{};
    }
    const auto update_columns = [&](int c, bool is_off_diagonal) __attribute__((always_inline)) {
      const V column_old_u = load(pending_u + c);
      const V column_old_w = load(pending_w_ + c);
      const V column_new_u = load(u + c);
      V product{};
      PFT3A_UNROLL for (int i = 0; i < ROWS; ++i) {
        const V entry = load(rows + i * stride + c) - old_u[i] * column_old_w - old_w[i] * column_old_u;
        store(rows + i * stride + c, entry);
        product = i ? product + entry * new_u[i] : load(product_ + c) + entry * new_u[i];
        if (is_off_diagonal) sums[i] += entry * column_new_u;
      }
      store(product_ + c, product);
    };
    for (int c = 0; c < diagonal_block; c += kWidth) update_columns(c, true);
    update_columns(diagonal_block, false);
    store_sums<ROWS>(row_products_ + first_row, sums);
  }

  const SymmetricMatrix<Real> matrix_;
  Tridiagonal tridiagonal_;
  Real *const pending_w_, *const product_, *const row_products_;
  const Real* pending_u_;
};

}  // namespace pft3a::PFT3A_ISA
