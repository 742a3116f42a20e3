// The arguments of the paper rule's kernels, and the layout of their state. Types are named as in operators.h.
// C = max(K, 2) is the number of classes.
#pragma once
#include "common/view.h"

// The field names are keys in saved files. An all-zero state is a new corrector.
// clang-format off
#define PFT3A_PAPER_SCALARS(X)                                                           \
  X(weight_gate)      /* positive if the last batch was usable */                        \
  X(steps) X(unusable_batches) X(rows) X(bad_rows)                                       \
  X(withheld)         /* the fraction of the correction removed by the last cap */       \
  X(cost_credit) X(error_credit) /* the budgets left for small calls, in rows */
#define PFT3A_PAPER_VECTORS(X)                                                           \
  X(source_prior) X(target_prior)                                                        \
  X(correction)       /* added to the logits, before the cost cap; it sums to 0 */       \
  X(predicted_shares) /* running mean of the proportion of rows predicted per class */
// clang-format on

namespace pft3a {
namespace paper {

constexpr int kStepRows = 256;  // smaller calls are buffered until they total this many rows

// The state, float64: the scalars, then vectors of length C.
#define PFT3A_FIELD(name) name,
enum Scalar { PFT3A_PAPER_SCALARS(PFT3A_FIELD) kScalars };
enum Vector { PFT3A_PAPER_VECTORS(PFT3A_FIELD) kVectors };
#undef PFT3A_FIELD
PFT3A_HOST_DEVICE int64_t get_vector_offset(int vector, int64_t classes) { return kScalars + vector * classes; }

// A batch's statistics, float64: 1, then tables of length C, each the sum of the probabilities over some rows. All
// are sums, so replicas can all-reduce them. An unusable batch gives zeros.
enum Table { kTargetRows, kSourceRows, kFirstPredictionTable };  // then one table per predicted class
PFT3A_HOST_DEVICE int64_t get_table_offset(int64_t table, int64_t classes) { return 1 + table * classes; }
PFT3A_HOST_DEVICE int64_t statistics_size(int64_t classes) {
  return get_table_offset(kFirstPredictionTable + classes, classes);
}

}  // namespace paper

struct PaperStatistics {
  View logits, groups, counts;  // as in Split
  double zeta;
  View statistics;
};

// Updates the priors and sets the correction. An unusable batch only increments a counter.
struct PaperUpdate {
  int classes;
  bool calibrate;  // if false, the correction stays zero
  View statistics;
  View state;  // updated in place
};

// Adds the correction, scaled to satisfy the cost cap. Rows that are not finite are copied. Without `corrected`, the
// call follows an update, and sets `withheld` for later calls.
struct PaperApply {
  View logits, row_count;  // as in Split
  double max_cost;         // infinity disables the cap
  bool counted;            // if false, the last step's scale is applied and `state` is read-only
  View state;
  View corrected;  // optional, like logits
};

}  // namespace pft3a

#define PFT3A_PAPER_RULE(X) X(PaperStatistics) X(PaperUpdate) X(PaperApply)
