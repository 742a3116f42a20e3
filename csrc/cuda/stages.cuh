// The stages shared by the single operators and the objective. Each function only launches kernels.
#pragma once
#include "common/projected_kl.h"
#include "cuda/elements.cuh"

namespace pft3a::cuda {

// ---- entropy.cu ----

// NaN for the rows that Split excludes. `features` and `row_count` are optional.
void compute_row_entropies(const View& logits, const View& features, const int* row_count, float* entropy,
                           Context& context);

// ---- percentile_threshold.cu ----

struct SelectionArguments {
  View values;
  double q;
  Group nan_group;
  float* threshold;  // optional
  uint8_t* groups;
  int* counts;   // optional
  int64_t* row;  // optional
};

void select_threshold(const SelectionArguments& selection, Context& context);

// ---- top_eigh.cu ----

// A symmetric matrix with its zero rows and columns moved to the end, so that a smaller solver can take it.
struct CompactMatrix {
  int d, stride;         // the stride is d rounded up to a multiple of 64
  bool is_semidefinite;  // true if known to be positive semidefinite
  float* entries;        // [stride, stride], padded with zeros
  float* magnitudes;     // [stride]: a row's diagonal entry if semidefinite, or else its largest absolute entry
  int* columns;          // [stride]: each column's original index
  int* nonzero_count;    // []: the number of columns before the zero columns
};

struct EigenPlan {
  CompactMatrix matrix;
  int m;
  float* scratch;
  EigenPlan(int d, int m, bool is_semidefinite, Workspace& workspace);
};

// As in TopEigh.
struct Eigenpairs {
  float *values, *vectors;
  int* status;
};

void compute_top_eigenpairs(const EigenPlan& plan, const Eigenpairs& pairs, Context& context);

// ---- top_eigh_of_rows.cu ----

struct RowsEigenPlan {
  int m, blocks;
  float *basis, *saved_vector, *variances;  // [vectors, d], [d], [d]
  float* row_products;                      // [n]: the centered rows times a basis vector, scaled
  float *overlaps, *ritz;                   // [vectors], and each block's Tridiagonal::workspace
  float2* means;                            // [d], each as the sum of two floats
  int* columns;                             // [d]: 0, 1, ...
  RowsEigenPlan(const View& x, int m, Workspace& workspace);
};

// Of the source rows' covariance, for more than kMaxMatrixSize features.
void compute_top_eigenpairs(const RowsEigenPlan& plan, const View& x, const uint8_t* groups, const int* counts,
                            const Eigenpairs& pairs, Context& context);

// ---- projected_kl.cu ----

// Inputs of `compute_alignment`, written by find_pivots.
struct Pivots {
  float* rows;                // [2, d]: each set's first row, by Group
  unsigned* finished_blocks;  // []: zero
};

// Sums over the rows of both sets, along one direction.
struct SetSums {
  // The first three are offset by Group. kPivotDifference is the target pivot minus the source pivot, from one block.
  enum Field { kCount = 0, kSum = 2, kSquares = 4, kEntropy = 6, kPivotDifference, kFields };
  double fields[kFields];
};

struct AlignmentPlan {
  int m, block_rows, row_blocks;
  int width;  // the number of lanes that reduce one direction's partial sums
  Pivots pivots;
  double* partial_sums;  // [row_blocks / width, kFields, m, width], so that those lanes' reads coalesce
  float4* staged_basis;  // for rows too wide for a StagedBasis in shared memory; else null
  AlignmentPlan(const View& x, const View& basis, Workspace& workspace);

  __device__ double* get_partial_sum(int block, int direction, int field) const {
    const int lane = block & (width - 1);
    return partial_sums + ((block - lane) * SetSums::kFields + field * width) * m + direction * width + lane;
  }
};

// The members of ProjectedKl and Objective. Those of the operator that is not running are null.
struct AlignmentArguments {
  View x;
  const uint8_t* groups;
  const float* basis;
  float* projected;
  Slope<float>* slopes;

  const float* floor;
  float *kl, *grad_floor;

  const float* entropy;
  double kl_weight, entropy_weight;
  float *loss, *mean_entropy;
  float* values;  // `values` is an input with a basis, and an output without
  int* status;    // written only without a basis
};

void choose_pivots(const View& x, const uint8_t* groups, const Pivots& pivots, Context& context);
void compute_alignment(const AlignmentPlan& plan, const AlignmentArguments& alignment, Context& context);

// ---- masked_moments.cu ----

// The rows are partitioned into splits, and the lower triangle of the covariance into tiles of 64 x 64.
struct MomentsPlan {
  static constexpr int kTile = 64;
  int tiles_per_side;
  int block_tiles_per_side;  // 1 or 2
  int split_count, split_rows;
  float* products;         // [splits, tiles, 64, 64]: sums of products of x - pivot
  float2* centers;         // [splits, 64 tiles_per_side]: the pivot, and the mean minus the pivot
  int* counts;             // [splits]
  unsigned* varying_bits;  // [splits, 2 tiles_per_side]: one bit per column, clear only if it is constant
  MomentsPlan(const View& x, Workspace& workspace);
};

// Computes the source set's covariance for the eigensolver. An additional block finds the pivots.
void compute_compact_covariance(const MomentsPlan& plan, const View& x, const uint8_t* groups,
                                const CompactMatrix& covariance, const Pivots& pivots, Context& context);

}  // namespace pft3a::cuda
