// The operators' arguments: inputs, then outputs. Kernels write every element of every output, for any n >= 0.
//
// "float" is float32, float16 or bfloat16, or float64 on the CPU. "real" is float64 for float64 inputs, and float32
// otherwise. A single logit l represents the pair (0, l). A logit of -inf masks its class. A row of logits is invalid
// if it contains NaN, +inf or only -inf.
#pragma once
#include "common/view.h"

namespace pft3a {

constexpr int64_t kMaxRows = 1 << 24;
constexpr int64_t kMaxFeatures = 8192;
constexpr int64_t kMaxClasses = 1000;
constexpr int64_t kMaxDirections = 16;
namespace cuda {
constexpr int64_t kMaxMatrixSize = 1024;  // the maximum d of TopEigh
}

// The set that a row belongs to. A boolean mask is a valid array of Groups.
enum Group : uint8_t { kTarget = 0, kSource = 1, kExcluded = 2 };

enum EigenStatus : int32_t { kConverged = 0, kNotConverged = 1, kNotFinite = 2 };

struct Entropy {
  View logits;   // float [n, K]
  View entropy;  // real [n]; NaN for an invalid row
};

struct EntropyBackward {
  View logits;        // float [n, K]
  View grad_entropy;  // real [n]
  View grad_logits;   // like logits; zero for invalid rows and masked classes
};

// Among the c values that are not NaN, the threshold has 0-based rank floor(q (c - 1) + 1e-9), computed in double. The
// mask is value <= threshold, or value < threshold if ties alone would otherwise select all c values.
struct PercentileThreshold {
  View values;  // float [n], of any sign
  double q;
  View row;   // int64 []: the index of the first value equal to the threshold, 0 if c = 0
  View mask;  // bool [n]
};

// The biased moments of the masked rows; zero for an empty mask. The other rows are ignored.
struct MaskedMoments {
  View x;           // float [n, d]
  View mask;        // bool [n]
  View mean;        // real [d]
  View covariance;  // real [d, d], exactly symmetric
};

// The k algebraically largest eigenpairs. The matrix may be indefinite.
struct TopEigh {
  View matrix;   // real [d, d]; its symmetric part is decomposed
  View values;   // real [k], descending; NaN, like the vectors, unless the status is kConverged
  View vectors;  // real [d, k], orthonormal
  View status;   // int32 [2]: EigenStatus, iterations
};

// Uses only the gaps between a returned eigenvalue and the others.
struct TopEighBackward {
  View matrix, values, vectors;    // as in TopEigh, but the matrix is exactly symmetric
  View grad_values, grad_vectors;  // like values, like vectors
  View grad_matrix;                // real [d, d], symmetric
};

// KL(masked rows || the others) of Gaussians fitted to u = x basis, averaged over the m directions, with `floor` added
// to both variances. Zero, with zero gradients, when a set has fewer than two rows.
struct ProjectedKl {
  View x;           // float [n, d]
  View mask;        // bool [n], or uint8 Groups, whose excluded rows must be finite
  View basis;       // real [d, m], not necessarily orthonormal
  View floor;       // real []
  View kl;          // real []
  View grad_floor;  // real []: dKL/dfloor
  View projected;   // real [n, m]: u minus an arbitrary constant per set and direction
  View slopes;      // real [2, m, 3]: (a, b, c) with dKL/du = a + b (projected - c), by Group and direction
};

struct ProjectedKlBackward {
  View mask, basis, projected, slopes;  // as in ProjectedKl
  View grad_kl;                         // real []
  View grad_projected;                  // optional real [n, m]: grad_kl dKL/du, from which the basis gets its gradient
  View grad_x;                          // float [n, d]
};

// The objective's first half, which suffices for a prediction: Entropy, then PercentileThreshold. A row is excluded if
// its logits are invalid, if a feature is not finite, or if its index is at least `row_count`.
struct Split {
  View logits;     // float [n, K]
  View features;   // float [n, d]; its type may differ from the logits', unless one is float64
  View row_count;  // optional int32 [], on the device: the rows after these are padding
  double zeta;
  View entropy;    // real [n]; NaN for excluded rows
  View groups;     // uint8 [n]: Group
  View counts;     // int32 [2], by Group
  View threshold;  // real []
};

// The second half: MaskedMoments of the source set, TopEigh, then ProjectedKl with floor 1e-3 values[0] + 1e-12.
// Without `basis` the directions are the d features themselves (m = d, projected = features), and the floor comes from
// the largest source variance, which is values[0].
struct Objective {
  View features, entropy, groups, counts;  // as in Split
  double kl_weight, entropy_weight;
  View loss, kl, mean_entropy;  // real []; the mean is over the rows that are not excluded, 0 if there are none
  View values;                  // real [m], or [1] without a basis
  View basis, projected;        // optional real [d, m] and [n, m], as in ProjectedKl; m <= d
  View slopes;                  // real [2, m, 3], as in ProjectedKl
  View status;                  // int32 [2], as in TopEigh
};

// The basis and the floor are constants. Excluded rows get zeros.
struct ObjectiveBackward {
  View logits, features, groups, counts;  // as in Split
  View basis, projected, slopes;          // as in Objective
  View grad_loss;                         // optional real []; defaults to 1
  double kl_weight, entropy_weight;
  View grad_logits, grad_features;  // like logits, like features
};

}  // namespace pft3a

// clang-format off
#define PFT3A_OPERATORS(X)                                                                           \
  X(Entropy) X(EntropyBackward) X(PercentileThreshold) X(MaskedMoments) X(TopEigh) X(TopEighBackward) \
  X(ProjectedKl) X(ProjectedKlBackward) X(Split) X(Objective) X(ObjectiveBackward)
// clang-format on
