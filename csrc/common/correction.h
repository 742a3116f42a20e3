// The arguments of the default correction's kernels, and the layout of their three float64 arrays. docs/method.md has
// the method, and pft3a_fast/reference/correction has each stage's reference.
//
// There are K >= 2 classes and c input columns. The M = 3c + K moments are, in this order, the means of each column's
// standardized cell u, of u^2, of its missing indicator, and of each class's calibrated probability.
#pragma once
#include "common/view.h"
#include "correction/constants.h"

// clang-format off
// What is known of the source. It never changes.
#define PFT3A_SOURCE_FIELDS(X)                                                                                         \
  X(row_count, kScalar)               /* the sample size behind the moments */                                         \
  X(tie_rate, kScalar)                /* the probability that two rows are equal */                                    \
  X(has_labels, kScalar)                                                                                               \
  X(assumes_standardized, kScalar)    /* nothing is known, but the columns may have been standardized */               \
  X(has_large_inputs, kScalar)        /* a weight update would move the logits far */                                  \
  X(has_calibrated_output, kScalar)                                                                                    \
  X(calibration_scale, kScalar)       /* calibrated logits are scale * logits + bias */                                \
  X(calibration_bias, kClass)                                                                                          \
  X(class_weight_bias, kClass)        /* would undo the class weights that the model has, or may have */               \
  X(prior, kClass)                    /* zeros if it was not given */                                                  \
  X(center, kColumn)                  /* z = (x - center) / scale; u is z, bounded if there are source rows */         \
  X(scale, kColumn)                                                                                                    \
  X(is_numeric, kColumn)              /* neither a flag nor a code; without source rows, of known moments */           \
  X(mean, kMoment)                                                                                                     \
  X(variance, kMoment)                                                                                                 \
  X(short_tolerance, kMoment)         /* normal variation of a mean over kShortBatchRows, beyond sampling noise */     \
  X(long_tolerance, kMoment)          /* the same over 1 / long_batch_noise rows */                                    \
  X(long_batch_noise, kScalar)                                                                                         \
  /* The mixture model, with source rows. Its K - 1 scores have mean 0 and unit covariance on the source. */           \
  X(class_row_counts, kClass)                                                                                          \
  X(class_variances, kClass)          /* summed over the column moments */                                             \
  X(class_means, kClassByColumnMoment)                                                                                 \
  X(whitening, kClassByScore)         /* scores = (probabilities - their source mean) @ whitening */                   \
  X(share_basis, kScoreByClass)       /* a share change of w @ share_basis moves the scores by correlations * w */     \
  X(correlations, kScore)                                                                                              \
  X(basis_norms, kScore)              /* squared, of the rows of share_basis */                                        \
  X(whitening_norms, kScore)          /* variance of the probabilities @ whitening^2 */

// What the stream has shown. Saved files hold these fields by name, and zeros are a new corrector.
#define PFT3A_STATE_FIELDS(X)                                                                                          \
  X(rows, kScalar) X(bad_rows, kScalar) X(steps, kScalar) X(unusable_batches, kScalar)                                 \
  /* update_window */                                                                                                  \
  X(is_usable, kScalar)               /* the last batch */                                                             \
  X(window_rows, kScalar)             /* the sum of the rows' decayed weights */                                       \
  X(blend_rate, kScalar)              /* the last batch's part of that sum */                                          \
  X(sampling_noise, kScalar)          /* variance of a window mean, per unit of row variance */                        \
  X(repeat_noise, kScalar)            /* what repeated rows add to it */                                               \
  X(clock, kScalar)                   /* traffic rows; it jumps by kLabelHorizon when the scores change abruptly */    \
  X(reversal_step, kScalar)           /* the last at which an abrupt change undid the previous one */                  \
  X(reversal_interval, kScalar)       /* since the reversal before it; 0 if over kMaxReversalInterval */               \
  X(resume_step, kScalar)             /* before it, the traffic counts as unpredictable */                             \
  X(is_unpredictable, kScalar)                                                                                         \
  X(last_change, kClass)              /* of the mean probabilities, at the last abrupt change */                       \
  X(mean, kMoment)                                                                                                     \
  X(mean_square, kMoment)                                                                                              \
  X(predicted_shares, kClass)                                                                                          \
  X(is_excluded, kColumn)             /* far off, and left out of the tests */                                         \
  X(last_class_covariance, kColumn)   /* of u and the last class's probability */                                      \
  X(hash_means, kBucket)                                                                                               \
  X(cell_fractions, kFractionByColumn)                                                                                 \
  /* estimate_shift */                                                                                                 \
  X(precision, kColumnMoment)         /* 1 / variance, or 0 for a moment that is not tested */                         \
  X(source_shares, kClass)                                                                                             \
  X(target_shares, kClass)                                                                                             \
  X(shift, kClass)                    /* log(target share / source share), up to a constant */                         \
  X(class_weight_bias, kClass)                                                                                         \
  X(significance_ratio, kScalar)      /* each test passes below 1 */                                                   \
  X(sufficiency_ratio, kScalar)                                                                                        \
  X(misfit_ratio, kScalar)                                                                                             \
  X(confidence, kScalar)                                                                                               \
  X(strength, kScalar)                /* the applied fraction of `shift` */                                            \
  /* ... with source rows */                                                                                           \
  X(scores, kScore)                                                                                                    \
  X(score_variances, kScore)                                                                                           \
  X(fitted_moments, kColumnMoment)    /* the mixture's; without source rows, the reweighted stream's */                \
  /* ... without source rows */                                                                                        \
  X(shift_expm1, kClass)                                                                                               \
  X(last_step, kScalar)                                                                                                \
  X(weighted_noise, kScalar)          /* sampling_noise of the reweighted rows */                                      \
  X(intercept, kMatchedMoment)        /* reweighted moments = intercept + shift @ slope */                             \
  X(slope, kClassByMatchedMoment)                                                                                      \
  X(shift_covariance, kMatchedClassByClass) /* per unit of noise */                                                    \
  /* compute_fallback */                                                                                               \
  X(fallback, kScalar)                /* added to the log odds of class 1 */                                           \
  /* classify_shift */                                                                                                 \
  X(drift_scores, kColumn)            /* above 1 for a column that has moved */                                        \
  X(verdict, kScalar)                                                                                                  \
  X(weight_gate, kScalar)                                                                                              \
  X(baseline_rows, kScalar)           /* without source rows, the stream's own first rows */                           \
  X(baseline_mean, kBaselineMoment)                                                                                    \
  X(baseline_variance, kBaselineMoment)                                                                                \
  /* choose_correction. Python fits the label_ fields. */                                                              \
  X(label_target, kClass)             /* the offset of the calibrated logits that the labels ask for */                \
  X(label_weight, kScalar)            /* their precision's part of the posterior's */                                  \
  X(label_probability, kScalar)       /* that a further offset is needed */                                            \
  X(label_clock, kScalar)                                                                                              \
  X(label_noise, kScalar)             /* 1 / effective number of labelled rows; 0 for none */                          \
  X(label_shares, kClass)                                                                                              \
  X(label_mean, kClass)               /* of the labelled rows' calibrated probabilities */                             \
  X(label_mean_square, kClass)                                                                                         \
  X(is_label_sample_unfair, kScalar)                                                                                   \
  X(unsupervised_correction, kClass)                                                                                   \
  X(correction, kClass)                                                                                                \
  /* estimate_accuracy */                                                                                              \
  X(estimated_accuracy, kScalar)

// Sums over one batch's finite rows, so that replicas can add theirs. All are 0 for an unusable batch.
#define PFT3A_STATISTICS_FIELDS(X)                                                                                     \
  X(row_count, kScalar)                                                                                                \
  X(repeat_count, kScalar)            /* rows that equal their predecessor */                                          \
  X(squared_weight_sum, kScalar)      /* the weight r = 1 / sum_k exp(shift_k) p_k undoes the shift */                 \
  X(hash_sums, kBucket)               /* each row adds +1 or -1 to one bucket, both chosen by its hash */              \
  X(class_sums, kSumByClass)                                                                                           \
  X(column_sums, kSumByColumn)                                                                                         \
  X(posterior_sums, kClassByMatchedMoment) /* of r q_k times u and u^2, where q is the corrected probability */        \
  X(shift_sums, kClass)               /* row_count times the shift that r undoes */                                    \
  X(excluded_counts, kColumn)         /* row_count for an excluded column */
// clang-format on

namespace pft3a {
namespace correction {

enum Verdict { kUnknown, kNone, kLabelShift, kBrokenColumns, kOther };

enum ClassSum { kProbability, kSquaredProbability, kPredicted, kWeightedProbability, kWeightedPosterior, kClassSums };

// The sums from kPositive on are counts of cells, which only moment matching needs.
enum ColumnSum { kU, kU2, kMissing, kU4, kLastClassU, kPositive, kNegative, kBeyondOne, kFractional, kColumnSums };

// A field's shape. Those of one estimator are empty under the other.
enum Extent {
  kScalar,
  kClass,
  kColumn,
  kColumnMoment,
  kMoment,
  kBucket,
  kScore,
  kMatchedMoment,
  kBaselineMoment,
  kSumByClass,  // the first matrix
  kSumByColumn,
  kFractionByColumn,
  kClassByColumnMoment,
  kClassByScore,
  kScoreByClass,
  kClassByMatchedMoment,
  kMatchedClassByClass,
  kExtents
};

struct Sizes {
  int class_count;
  int column_count;
  bool has_source_rows;

  PFT3A_HOST_DEVICE int column_moment_count() const { return 3 * column_count; }
  PFT3A_HOST_DEVICE int moment_count() const { return 3 * column_count + class_count; }
  PFT3A_HOST_DEVICE int score_count() const { return has_source_rows ? class_count - 1 : 0; }
  PFT3A_HOST_DEVICE int column_sum_count() const { return has_source_rows ? kPositive : kColumnSums; }
  PFT3A_HOST_DEVICE bool matches_moments() const { return !has_source_rows && class_count <= kMaxMatchedClasses; }
  PFT3A_HOST_DEVICE int matched_class_count() const { return matches_moments() ? class_count : 0; }
  PFT3A_HOST_DEVICE int matched_moment_count() const { return matches_moments() ? 2 * column_count : 0; }

  struct Shape {
    int64_t height;
    int64_t width;
  };

  // clang-format off
  PFT3A_HOST_DEVICE Shape get_shape(Extent extent) const {
    switch (extent) {
      case kClass: return {1, class_count};
      case kColumn: return {1, column_count};
      case kColumnMoment: return {1, column_moment_count()};
      case kMoment: return {1, moment_count()};
      case kBucket: return {1, kHashBuckets};
      case kScore: return {1, score_count()};
      case kMatchedMoment: return {1, matched_moment_count()};
      case kBaselineMoment: return {1, has_source_rows ? 0 : column_moment_count()};
      case kSumByClass: return {kClassSums, class_count};
      case kSumByColumn: return {column_sum_count(), column_count};
      case kFractionByColumn: return {column_sum_count() - kPositive, column_count};
      case kClassByColumnMoment: return {has_source_rows ? class_count : 0, column_moment_count()};
      case kClassByScore: return {class_count, score_count()};
      case kScoreByClass: return {score_count(), class_count};
      case kClassByMatchedMoment: return {class_count, matched_moment_count()};
      case kMatchedClassByClass: return {matched_class_count(), class_count};
      default: return {1, 1};
    }
  }
  // clang-format on
};

// The extents of an array's fields, in order.
template <Extent... EXTENTS> struct Layout {
  static constexpr int count_fields(Extent extent, int end) {
    int index = 0;
    int count = 0;
    ((count += index++ < end && EXTENTS == extent), ...);
    return count;
  }

  // Of field INDEX. The counts are compile-time constants, so this is a short linear form in the sizes.
  template <int INDEX, int EXTENT = 0> PFT3A_HOST_DEVICE static int64_t get_offset(const Sizes& sizes) {
    if constexpr (EXTENT == kExtents) {
      return 0;
    } else if constexpr (constexpr int count = count_fields(Extent(EXTENT), INDEX); count == 0) {
      return get_offset<INDEX, EXTENT + 1>(sizes);
    } else {
      const Sizes::Shape shape = sizes.get_shape(Extent(EXTENT));
      return count * shape.height * shape.width + get_offset<INDEX, EXTENT + 1>(sizes);
    }
  }
};

template <Extent EXTENT> PFT3A_HOST_DEVICE decltype(auto) access_field(double* address) {
  if constexpr (EXTENT == kScalar)
    return *address;
  else
    return address;
}

// A view of one array. Each field has an accessor, which returns a reference to a scalar or a pointer to the rest.
#define PFT3A_FIELD_EXTENT(name, extent) extent,
#define PFT3A_FIELD_INDEX(name, extent) name##_index,
#define PFT3A_FIELD_VISIT(name, extent) visit(#name, extent);
#define PFT3A_FIELD_ACCESSOR(name, extent)                                       \
  PFT3A_HOST_DEVICE decltype(auto) name() const {                                \
    return access_field<extent>(data + Fields::get_offset<name##_index>(sizes)); \
  }
#define PFT3A_DEFINE_ARRAY(Name, FIELDS)                                                          \
  struct Name {                                                                                   \
    using Fields = Layout<FIELDS(PFT3A_FIELD_EXTENT) kExtents>;                                   \
    enum { FIELDS(PFT3A_FIELD_INDEX) kFieldCount };                                               \
    double* data;                                                                                 \
    Sizes sizes;                                                                                  \
    PFT3A_HOST_DEVICE int64_t size() const { return Fields::get_offset<kFieldCount>(sizes); }     \
    template <class Visit>                                                                        \
    static void visit_fields(Visit visit){FIELDS(PFT3A_FIELD_VISIT)} FIELDS(PFT3A_FIELD_ACCESSOR) \
  };
PFT3A_DEFINE_ARRAY(Source, PFT3A_SOURCE_FIELDS)
PFT3A_DEFINE_ARRAY(State, PFT3A_STATE_FIELDS)
PFT3A_DEFINE_ARRAY(Statistics, PFT3A_STATISTICS_FIELDS)
#undef PFT3A_DEFINE_ARRAY
#undef PFT3A_FIELD_ACCESSOR
#undef PFT3A_FIELD_VISIT
#undef PFT3A_FIELD_INDEX
#undef PFT3A_FIELD_EXTENT

enum class Operation { kAccumulate, kUpdate, kApply };

// The stages of kUpdate, in order.
enum Stage {
  kUpdateWindow,
  kEstimateShift,
  kComputeFallback,
  kClassifyShift,
  kChooseCorrection,
  kEstimateAccuracy,
  kStages
};

}  // namespace correction

// One operation. It is given only the arrays that it uses.
struct Correction {
  correction::Operation operation;
  correction::Sizes sizes;
  double* source_data;
  double* state_data;
  double* statistics_data;
  View columns;           // float32 [n, c]
  View logits;            // float [n, K], or [n, 1] for two classes
  View row_count;         // optional int32 [], where padding starts
  View excluded_columns;  // optional float64 [c]
  View output;            // like logits
  int only_stage;         // kUpdate runs this Stage, or all for kStages
  double max_cost;        // of the fallback, in expected accuracy; 0 turns off every correction
  bool is_counted;        // kApply counts its rows

  PFT3A_HOST_DEVICE correction::Source source() const { return {source_data, sizes}; }
  PFT3A_HOST_DEVICE correction::State state() const { return {state_data, sizes}; }
  PFT3A_HOST_DEVICE correction::Statistics statistics() const { return {statistics_data, sizes}; }
};

}  // namespace pft3a
