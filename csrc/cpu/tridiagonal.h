// A symmetric tridiagonal matrix T, in double: its largest eigenpairs, and solves with it.
#pragma once
#include "common/context.h"
#include "common/operators.h"

namespace pft3a::PFT3A_ISA {

// Makes `x` a unit vector orthogonal to the `count` vectors of length `size` that precede it in memory.
void orthonormalize(double* x, int count, int size);

// A linear congruential generator with a fixed seed, uniform in [-1, 1).
struct RandomGenerator {
  uint64_t state = 0;
  double operator()() {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return 0x1p-63 * int64_t(state);
  }
};

struct Tridiagonal {
  int size = 0;
  double* diagonal;
  double* off_diagonal;  // [i] couples rows i - 1 and i; [0] is zero, and [size] couples T to the unreduced block
  double* workspace;     // for one Resolvent at a time

  Tridiagonal(int capacity, Context& context)
      : diagonal(context.scratch<double>(6 * capacity + 1)),
        off_diagonal(diagonal + capacity),
        workspace(off_diagonal + capacity + 1) {
    off_diagonal[0] = 0;
  }

  // At least the magnitude of every eigenvalue, and at most three times the largest.
  double compute_norm_bound() const;

  // Of the factorization T - shift = L D L^T: the number of eigenvalues above the shift, and the last pivot.
  struct Inertia {
    int count_above;
    double last_pivot;
  };
  Inertia compute_inertia(double shift) const;

  // Finds the `k` largest eigenvalues to `bits` bits of the norm, and writes their eigenvectors as rows of `vectors`.
  // Returns false if inverse iteration does not converge.
  bool find_top_eigenpairs(int k, int bits, double* values, double* vectors) const;
};

// (shift + i width - T)^-1. With g the distance from the shift down to an eigenvalue, the real part of this inverse is
// g / (g^2 + width^2): 1 / g, regularized at a tie. Its imaginary part, -width / (g^2 + width^2), amplifies the
// eigenvalues near the shift, all members of a cluster equally. Every pivot's magnitude is at least `width`.
class Resolvent {
 public:
  Resolvent(const Tridiagonal& matrix, double shift, double width);
  void apply_real_part(double* x) { apply_part(x, 0); }
  void apply_imaginary_part(double* x) { apply_part(x, 1); }

 private:
  void apply_part(double* x, int part);

  const Tridiagonal& matrix_;
  double (*const inverse_pivots_)[2];
};

}  // namespace pft3a::PFT3A_ISA
