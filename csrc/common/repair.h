// The cell repair's calls, and the layout of its tensors. The maths is in repair/.
#pragma once
#include "common/view.h"

// clang-format off
#define PFT3A_REPAIR_SOURCE_FIELDS(X)                                                                              \
  X(low) X(high)             /* the valid range; exact in float32, and all finite values if it is unknown */       \
  X(far_low) X(far_high)     /* cells beyond these are far from the range; exact in float32 */                     \
  X(minimum) X(maximum)                                                                                            \
  X(has_quantiles)                                                                                                 \
  X(is_measurement)          /* 0 for flags, codes and constants, which get no unit error or sentinel */           \
  X(missing_rate)            /* 1 if it is unknown */                                                              \
  X(mean) X(std)             /* robust; the target of a realignment */                                             \
  X(level_proportion)        /* of the cells that lie on repeated values */                                        \
  X(is_relevant)             /* whether the model's output depends on the column */                                \
  X(is_realigned)

#define PFT3A_REPAIR_STATE_FIELDS(X)                                                                               \
  /* The plan, which is all that the output path reads. */                                                         \
  X(keep_low) X(keep_high)          /* cells in this interval are never rewritten; exact in float32 */             \
  X(gain) X(offset)                 /* other cells become gain * x + offset, */                                    \
  X(accept_low) X(accept_high)      /* if that lies in this interval */                                            \
  X(has_sentinel) X(sentinel)                                                                                      \
  X(imputes_missing) X(fill_value)  /* fill_value replaces the sentinel, and NaN and inf if imputes_missing */     \
  X(overruled_row_count)            /* the plan is not applied for this many further rows */                       \
  /* What the last step showed. */                                                                                 \
  X(method)                         /* a repair::Method */                                                         \
  X(is_out_of_range) X(is_missing)                                                                                 \
  X(is_broken)                      /* the verdict: a unit error, a sentinel, missing, or far off and unplanned */ \
  X(is_excluded)                    /* broken, or far off as the model received it */                              \
  X(was_plan_late)                  /* the model received a fault that the new plan repairs */                     \
  X(step_weight)                    /* the same in every column: 0 if any plan was late, and 1 otherwise */        \
  X(is_withheld)                    /* a unit error is not repaired, since another fault may cancel it */          \
  X(may_cancel)                     /* an unplanned fault that may cancel another in the model */                  \
  X(out_of_range_row_count)         /* rows since the column left its range */                                     \
  X(rewritten_count)                /* finite cells that were rewritten */                                         \
  /* Moving averages over window_row_count rows. */                                                                \
  X(window_row_count) X(missing_rate) X(out_of_range_rate) X(repaired_rate)
// clang-format on

namespace pft3a::repair {

// One column of a float64 [field_count, column_count] tensor.
template <class Field> struct ColumnFields {
  double* first;
  int64_t column_count;

  PFT3A_HOST_DEVICE ColumnFields(const View& table, int64_t column)
      : first(table.as<double>() + column), column_count(table.cols) {}
  PFT3A_HOST_DEVICE double& operator[](Field field) const { return first[int(field) * column_count]; }
};

#define PFT3A_REPAIR_ENUMERATOR(name) name,
enum class Source { PFT3A_REPAIR_SOURCE_FIELDS(PFT3A_REPAIR_ENUMERATOR) kFieldCount };
enum class State { PFT3A_REPAIR_STATE_FIELDS(PFT3A_REPAIR_ENUMERATOR) kFieldCount };
#undef PFT3A_REPAIR_ENUMERATOR

using ColumnSource = ColumnFields<Source>;
using ColumnState = ColumnFields<State>;

enum class Method { kNone, kRescale, kSentinel, kRealign };

}  // namespace pft3a::repair

namespace pft3a {

#define PFT3A_REPAIR(X) X(RepairCells) X(UpdateRepairPlan)

// The output path. Without `output`, a CPU kernel only sets `*changes_cells`.
struct RepairCells {
  View columns;  // real [n, c]
  View state;    // float64 [repair::State::kFieldCount, c]
  View output;   // like columns
  bool* changes_cells = nullptr;
};

// Detection: counts the cells of each column, then replaces the plan by the one that these rows support.
struct UpdateRepairPlan {
  View columns;          // real [n, c], unrepaired
  View row_count;        // optional int32 []: the index of the first padding row
  View source;           // float64 [repair::Source::kFieldCount, c]
  View quantiles;        // float32 [c, repair::kSourceQuantileCount], in units in which the valid range is [-1, 1]
  View state;            // updated in place
  bool precedes_output;  // whether these rows are served with the new plan, and not with the previous one

  PFT3A_HOST_DEVICE int get_valid_row_count() const {
    const int64_t count = row_count.present ? *row_count.as<int32_t>() : columns.rows;
    return int(count < 0 ? 0 : count > columns.rows ? columns.rows : count);
  }
};

}  // namespace pft3a
