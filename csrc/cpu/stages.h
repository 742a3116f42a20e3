// The stages shared by the single operators and the fused objective. Real is float or double.
#pragma once
#include "common/kernels.h"
#include "common/projected_kl.h"
#include "cpu/rows.h"
#include "cpu/symmetric.h"

namespace pft3a::PFT3A_ISA {

// entropy.cpp
template <class Real> void compute_row_entropies(const View& logits, Real* entropy, Context& context);
template <class Real>
void compute_entropy_gradient(const View& logits, const Real* grad_entropy, const View& grad_logits, Context& context);

// percentile_threshold.cpp
template <class Real> struct Threshold {
  Real value = kNaN<Real>;
  bool includes_ties = false;
};
template <class Real> Threshold<Real> find_threshold(const Real* values, int64_t size, double q, Context& context);

// masked_moments.cpp. The top eigenpairs of the set's covariance; `basis` is [d, m].
template <class Real> void compute_principal_directions(const View& x, RowIndices set, Real* values, const View& basis,
                                                        int32_t* status, Context& context);

// top_eigh.cpp. Overwrites `matrix`. `vectors` is [d, k], where d includes the columns omitted from `matrix`.
template <class Real> void compute_top_eigenpairs(const SymmetricMatrix<Real>& matrix, Real* values,
                                                  const View& vectors, int32_t* status, Context& context);

// projected_kl.cpp. A Gaussian for each set and direction; without a basis, the directions are x's columns.
struct GaussianFits {
  const Gaussian *source, *target;
  const double* target_origins;  // see compute_kl_term
};
struct KlSums {
  double kl, grad_floor;
};
template <class Real> GaussianFits fit_gaussians(const View& x, const RowSets& sets, const View& basis,
                                                 const View& projected, Context& context);
template <class Real> KlSums sum_kl_terms(const GaussianFits& fits, double floor, const View& slopes);

// projected_kl_backward.cpp. Without a basis, `projected` is x itself. `grad_projected` may be null.
template <class Real> void compute_kl_gradient(const View& groups, const View& basis, const View& projected,
                                               const View& slopes, Real grad_kl, Real* grad_projected,
                                               const View& grad_x, Context& context);

}  // namespace pft3a::PFT3A_ISA
