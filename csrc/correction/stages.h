// The stages that follow a batch's statistics. One group runs them all, in one launch.
#pragma once
#include "correction/fallback.h"
#include "correction/mixture.h"
#include "correction/offsets.h"
#include "correction/verdict.h"

namespace pft3a::correction {

template <class Group> PFT3A_HOST_DEVICE void update_state(const Group& group, const Correction& call) {
  const auto runs = [&](Stage stage) { return call.only_stage == kStages || call.only_stage == stage; };
  if (runs(kUpdateWindow)) update_window(group, call);
  if (call.only_stage == kStages && !(call.state().is_usable() > 0)) return;
  if (runs(kEstimateShift)) call.sizes.has_source_rows ? fit_mixture(group, call) : match_moments(group, call);
  if (runs(kComputeFallback)) compute_fallback(group, call);
  if (runs(kClassifyShift)) classify_shift(group, call);
  if (runs(kChooseCorrection)) choose_correction(group, call);
  if (runs(kEstimateAccuracy)) estimate_accuracy(group, call);
}

}  // namespace pft3a::correction
