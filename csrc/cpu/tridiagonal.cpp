#include "cpu/tridiagonal.h"

#include "cpu/simd.h"

namespace pft3a::PFT3A_ISA {
namespace {

// A zero pivot makes the next one infinite, which still counts correctly. The 1e-200 prevents 0 / 0.
template <class T> PFT3A_INLINE T compute_next_pivot(const Tridiagonal& t, int i, T shift, T pivot) {
  return (t.diagonal[i] - shift) - (t.off_diagonal[i] * t.off_diagonal[i] + 1e-200) / pivot;
}

// Bisection on Sturm counts, one eigenvalue per lane. Returns the final width of the intervals.
double bisect_eigenvalues(const Tridiagonal& t, int k, int round_count, double* values) {
  using V = Vec<double>;
  constexpr int kWidth = kLanes<double>;
  constexpr int kMaxVectors = kMaxDirections / kWidth;
  const int vectors = ceil_div(k, kWidth);
  V middle[kMaxVectors] = {};
  V rank[kMaxVectors];
  for (int j = 0; j < kMaxDirections; ++j) rank[j / kWidth][j % kWidth] = j;
  double step = t.compute_norm_bound();
  for (int round = 0; round < round_count; ++round) {
    V pivot[kMaxVectors];
    V count_above[kMaxVectors] = {};
    std::fill_n(pivot, kMaxVectors, broadcast(1.0));
    for (int i = 0; i < t.size; ++i) {
      PFT3A_UNROLL for (int v = 0; v < kMaxVectors; ++v) {
        if (v >= vectors) break;
        pivot[v] = compute_next_pivot(t, i, middle[v], pivot[v]);
        count_above[v] = pivot[v] >= 0 ? count_above[v] + 1 : count_above[v];
      }
    }
    step /= 2;
    for (int v = 0; v < kMaxVectors; ++v) middle[v] = count_above[v] > rank[v] ? middle[v] + step : middle[v] - step;
  }
  for (int j = 0; j < k; ++j) values[j] = middle[j / kWidth][j % kWidth];
  return 2 * step;
}

double compute_residual_norm(const Tridiagonal& t, double value, const double* x) {
  double squares = 0;
  for (int i = 0; i < t.size; ++i) {
    const double lower_term = i > 0 ? t.off_diagonal[i] * x[i - 1] : 0;
    const double upper_term = i + 1 < t.size ? t.off_diagonal[i + 1] * x[i + 1] : 0;
    const double entry = lower_term + (t.diagonal[i] - value) * x[i] + upper_term;
    squares += entry * entry;
  }
  return std::sqrt(squares);
}

}  // namespace

// The second pass corrects the cancellation error of the first.
void orthonormalize(double* x, int count, int size) {
  for (int pass = 0; pass < 2; ++pass)
    for (const double* other = x - count * size; other < x; other += size)
      add_scaled(x, -dot(x, other, size), other, size);
  const double scale = 1 / std::sqrt(dot(x, x, size));
  for (int i = 0; i < size; ++i) x[i] *= scale;
}

double Tridiagonal::compute_norm_bound() const {
  double bound = 0;
  for (int i = 0; i < size; ++i)
    bound = std::max(
        bound, std::abs(off_diagonal[i]) + std::abs(diagonal[i]) + (i + 1 < size ? std::abs(off_diagonal[i + 1]) : 0));
  return bound;
}

Tridiagonal::Inertia Tridiagonal::compute_inertia(double shift) const {
  Inertia result{0, 1};
  for (int i = 0; i < size; ++i) {
    result.last_pivot = compute_next_pivot(*this, i, shift, result.last_pivot);
    result.count_above += result.last_pivot >= 0;
  }
  return result;
}

bool Tridiagonal::find_top_eigenpairs(int k, int bits, double* values, double* vectors) const {
  constexpr int kMaxIterations = 12;
  const double width = 2 * bisect_eigenvalues(*this, k, bits, values) + 1e-50;
  RandomGenerator random;
  for (int j = 0; j < k; ++j) {
    double* x = vectors + j * size;
    for (int i = 0; i < size; ++i) x[i] = random();
    Resolvent resolvent(*this, values[j], width);
    for (int iteration = 0; iteration < 2 || !(compute_residual_norm(*this, values[j], x) <= 64 * width); ++iteration) {
      if (iteration == kMaxIterations) return false;
      resolvent.apply_imaginary_part(x);
      orthonormalize(x, j, size);
    }
  }
  return true;
}

Resolvent::Resolvent(const Tridiagonal& t, double shift, double width)
    : matrix_(t), inverse_pivots_(reinterpret_cast<double (*)[2]>(t.workspace)) {
  double real = 0;
  double imaginary = 0;
  for (int i = 0; i < t.size; ++i) {
    const double square = t.off_diagonal[i] * t.off_diagonal[i];
    const double pivot_real = shift - t.diagonal[i] - square * real;
    const double pivot_imaginary = width - square * imaginary;
    const double inverse_norm = 1 / (pivot_real * pivot_real + pivot_imaginary * pivot_imaginary);
    real = pivot_real * inverse_norm;
    inverse_pivots_[i][0] = real;
    imaginary = -pivot_imaginary * inverse_norm;
    inverse_pivots_[i][1] = imaginary;
  }
}

void Resolvent::apply_part(double* x, int part) {
  struct Complex {
    double parts[2];
    Complex multiply(const double* other) const {
      return {parts[0] * other[0] - parts[1] * other[1], parts[0] * other[1] + parts[1] * other[0]};
    }
  } carry{};
  Complex* forward = reinterpret_cast<Complex*>(inverse_pivots_ + matrix_.size);
  const double* off_diagonal = matrix_.off_diagonal;
  for (int i = 0; i < matrix_.size; ++i) {
    const Complex right_side{x[i] + off_diagonal[i] * carry.parts[0], off_diagonal[i] * carry.parts[1]};
    carry = right_side.multiply(inverse_pivots_[i]);
    forward[i] = carry;
  }
  carry = {};
  for (int i = matrix_.size - 1; i >= 0; --i) {
    const Complex back_term = carry.multiply(inverse_pivots_[i]);
    carry = {forward[i].parts[0] + off_diagonal[i + 1] * back_term.parts[0],
             forward[i].parts[1] + off_diagonal[i + 1] * back_term.parts[1]};
    x[i] = part ? carry.parts[1] : carry.parts[0];
  }
}

}  // namespace pft3a::PFT3A_ISA
