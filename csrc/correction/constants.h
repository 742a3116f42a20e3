// The correction's constants. binding/correction.cpp exports them to Python, where kWindowRows is WINDOW_ROWS.
#pragma once

namespace pft3a::correction {

constexpr double kTiny = 1e-12;  // added to a denominator that may be 0

// ---- Statistics ----

constexpr int kMinBatchRows = 32;             // finite rows in a usable batch
constexpr double kMaxRepeatedFraction = 0.5;  // of rows that equal their predecessor, in a usable batch
constexpr double kMomentBound = 2;            // with source rows, standardized cells are bounded to (-2, 2)
constexpr double kMaxStandardizedCell = 32;   // without them, a cell beyond this counts as missing
constexpr int kHashBuckets = 128;             // estimates the repeats to a relative error of sqrt(2 / 128)
constexpr double kVarianceResolution = 1e-5;  // relative to the mean square; a smaller variance is float32 rounding
constexpr int kMaxSampledRows = 1024;         // of a batch, for expected costs and the estimated accuracy
constexpr int kMaxSampledLogits = 1 << 16;

// ---- Window ----

constexpr double kWindowRows = 5000;         // time constant of the exponential window
constexpr double kMinWindowRows = 256;       // the tests use normal approximations
constexpr double kCriticalOffset = 2.3;      // (sqrt(dof) + 2.3)^2 approximates the 99.9% quantile of chi-square(dof)
constexpr double kColumnCriticalValue = 30;  // chi-square(1) of one moment among many, allowing for skew
constexpr double kDesignEffect = 2;          // variance inflation for rows that are not quite independent
constexpr double kTieGrowth = 4;             // a label shift can multiply the rate of naturally equal rows by this
constexpr int kShortBatchRows = 256;         // the smaller batch size at which the source's own variation is measured
constexpr double kShiftTolerance = 0.8;      // the part of that variation's tolerance that a label shift must exceed
constexpr double kMaxShortfall = 0.25;  // the part of the window's drift that a batch may lack and still be corrected
constexpr double kMaxReversalInterval = 10;  // steps between two reversals that suspend the correction
constexpr double kReversalTimeout = 2;       // it resumes after this many of their intervals without another

// ---- Tests and strength ----

// A test's weight rises from 0 at a ratio of 1, to 1 at a ratio of 1 - width.
constexpr double kSignificanceGateWidth = 0.05;
constexpr double kSufficiencyGateWidth = 0.2;  // under selection by a column, the ratio is only slightly above 1
constexpr double kSoftGateWidth = 0.5;         // for tests whose assumptions hold only roughly
constexpr double kMaxMisfit = 3;               // squared residual over its expectation, which is 1 under a label shift
constexpr double kMaxUnlabelledMisfit = 2.5;   // soft class memberships overstate the within-class variance
constexpr double kMaxUnexplained = 0.6;        // squared residual over squared drift
constexpr double kHalfStrengthError = 0.25;  // posterior root-mean-square error of the shares that halves the strength
constexpr double kMinShareRatio = 0.05;      // bounds target share / source share; the linear estimate can be negative
constexpr double kReliableClassRows = 50;    // source rows of a class, below which its growth gets less confidence
constexpr double kMinCalibrationScale = 0.25;  // bounds the offset of a model whose calibration slope is near 0
constexpr double kMinWeightedShare = 0.1;      // times 1 / classes; a smaller share rules out balanced class weights

// ---- Moment matching, without source rows ----

constexpr int kMaxMatchedClasses = 32;
constexpr double kShiftPriorStd = 1.5;  // of a log share ratio; also the longest Gauss-Newton step
constexpr double kMaxShift = 8;
constexpr double kLinearRange = 0.7;       // in logits; slopes from further away get less weight
constexpr double kMinCellFraction = 0.01;  // a fraction that a few outliers do not reach
constexpr double kFarMean = 2;             // in standard deviations; no label shift moves a column so far
constexpr double kFarStd = 5;
constexpr double kSkewedVariance = 0.125;   // of u^2 at least, times 1 / (p (1 - p))^2 for a fraction p of positive u
constexpr double kMinIndependentTests = 6;  // fewer can agree by chance
constexpr double kNearlyEmptyShare = 0.25;  // times 1 / classes
constexpr double kMinMedianDrift = 0.75;    // mean chi-square of the columns' medians
constexpr double kMinReshaping = 0.07;      // change of log standard deviation per unit change of the mean
constexpr double kConclusiveTests = 14;     // independent tests that are worth as much as kMinReshaping
constexpr double kMatchingHalfStrengthError = 0.18;
constexpr double kBaselineRows = 4096;  // the stream's first rows, against which drift is measured

// ---- Fallback ----

constexpr int kCostGridSize = 8;            // expected costs are computed at 1/8, 2/8, ..., 1 of the offset
constexpr double kFallbackExplained = 0.2;  // the fraction of the means' drift that a whole offset must explain
constexpr double kMinImbalance = 0.1;       // between the two classes' mean probabilities
constexpr double kFaultDrift = 2;           // one column's squared drift that suggests a fault
constexpr double kLargeDrift = 0.15;        // mean squared drift at which the whole cost cap is available
constexpr double kStrongModel = 0.45;       // explained label variance; such a model's shift would have been confirmed
constexpr double kDominantFraction = 0.7;   // one column's part of the total drift that suggests selection by it

// ---- Feedback ----

constexpr double kLabelHorizon = 32768;     // traffic rows after which a label has no weight
constexpr double kUnfairChiSquare = 8;      // plus 2 log(classes), between the labelled rows' scores and the traffic's
constexpr double kMaxSelectionLogOdds = 1;  // of selection by outcome, against a fair sample

}  // namespace pft3a::correction
