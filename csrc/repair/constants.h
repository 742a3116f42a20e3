// The repair's thresholds. Python reads them from _native.REPAIR_CONSTANTS.
#pragma once

// clang-format off
#define PFT3A_REPAIR_CONSTANTS(X)                                                                                     \
  X(int, kSourceQuantileCount, 257)                                                                                   \
  X(int, kMaxSampleSize, 4096)        /* rows that a fit reads; a power of two */                                     \
  X(int, kRateWindowRowCount, 4096)                                                                                   \
                                                                                                                      \
  /* Fewer out-of-range cells may be a healthy tail, and are too few for a fit. */                                    \
  X(int, kMinCellCount, 16)                                                                                           \
  X(double, kMinCellProportion, 1.0 / 64)                                                                             \
  /* A healthy tail adjoins the range. Cells are detached from it if this proportion of them is far from it. */       \
  X(double, kMinDetachedProportion, 0.9)                                                                              \
                                                                                                                      \
  /* Cells without a plan count as a fault from this proportion of the rows. Healthy heavy tails stay below it. */    \
  X(double, kMinFaultProportion, 0.1)                                                                                 \
  /* A sentinel is this many times as far from the range's center as the source's extreme on its side. */             \
  X(double, kSentinelMargin, 2.0)                                                                                     \
  /* Two faults began together if each left its range at most this many rows before the current step. */              \
  X(int, kOnsetRowCount, 1024)                                                                                        \
                                                                                                                      \
  /* The fit of a unit error uses the percentiles from kTrimmedPercent to 100 - kTrimmedPercent. */                   \
  X(int, kTrimmedPercent, 2)                                                                                          \
  X(int, kOverlapCount, 24)                                                                                           \
  X(double, kSmallScale, 1.6)         /* above inflation (1.3) plus noise, below Celsius to Fahrenheit (1.8) */       \
  X(double, kLargeScale, 5.0)         /* healthy drift has reached 3.3 with the source's shape */                     \
  X(double, kContraction, 1.0 / 30)   /* a season narrows a column about 10-fold; a division by 60 must pass */       \
  X(double, kStrictMisfit, 0.15)      /* sampling noise is about 0.07; a healthy heavy tail has reached 0.2 */        \
  X(double, kLooseMisfit, 0.5)        /* admits a label shift, discrete columns and small samples */                  \
                                                                                                                      \
  /* Realignment. */                                                                                                  \
  X(int, kBiweightRoundCount, 2)                                                                                      \
  X(double, kBiweightCutoff, 8.0)     /* in standard deviations */                                                    \
  X(double, kConstantTolerance, 1e-12) /* a standard deviation below this fraction of the mean is rounding error */   \
  X(double, kRealignTolerance, 0.15)  /* of the mean, in standard deviations, and of the log standard deviation */    \
  X(double, kMaxUnverifiedGain, 3.0)  /* without quantiles, a heavy tail that a batch lacks must not stretch it */    \
  X(double, kSortedStepRatio, 0.1)    /* von Neumann's ratio is 1 for shuffled rows, and near 0 for sorted rows */    \
  X(double, kLevelTolerance, 5e-4)    /* in half-widths of the valid range */
// clang-format on

namespace pft3a::repair {

#define PFT3A_REPAIR_DEFINE(Type, name, value) constexpr Type name = value;
PFT3A_REPAIR_CONSTANTS(PFT3A_REPAIR_DEFINE)
#undef PFT3A_REPAIR_DEFINE

constexpr int kPercentileCount = 101 - 2 * kTrimmedPercent;

}  // namespace pft3a::repair
