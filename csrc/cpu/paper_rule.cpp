// The paper rule on the CPU: the loops around the arithmetic in paper_rule/.
#include <algorithm>

#include "common/kernels.h"
#include "paper_rule/cost_cap.h"
#include "paper_rule/priors.h"

namespace pft3a::PFT3A_ISA {
namespace {

constexpr paper::SingleLane kLane;

struct SingleThread {
  paper::SingleLane lanes;
  static constexpr int rank = 0;
  static constexpr int size = 1;
  void sync() const {}
};

}  // namespace

void run(const PaperStatistics& call, Context&) {
  double* sums = call.statistics.as<double>();
  std::fill_n(sums, call.statistics.size(), 0.0);
  if (!paper::is_usable(call)) return;
  const int classes = paper::class_count(call.logits);
  sums[0] = 1;
  dispatch_float_type<true>(call.logits.dtype, [&](auto zero) {
    for (int64_t index = 0; index < call.logits.rows; ++index) {
      const paper::StatisticsRow<decltype(zero)> row(kLane, call, index);
      for (int k = 0; k < classes && row.tables[0] >= 0; ++k) {
        const double probability = row.softmax.compute_probability(k);
        for (int table : row.tables) sums[paper::get_table_offset(table, classes) + k] += probability;
      }
    }
  });
}

void run(const PaperUpdate& call, Context& context) {
  double* scratch = context.scratch<double>(paper::get_update_scratch_size(call.classes));
  paper::update_priors(SingleThread{}, call, call.statistics.as<double>(), call.state.as<double>(), scratch);
}

void run(const PaperApply& call, Context&) {
  dispatch_float_type<true>(call.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    double costs[paper::kCostCount] = {};
    const auto max_scale = RealOf<T>(paper::get_max_scale(call));
    const int64_t evaluated_rows = call.counted ? paper::get_valid_row_count(call) : 0;
    for (int64_t row = 0; row < evaluated_rows; ++row)
      paper::accumulate_level_costs<T>(kLane, call, row, paper::get_correction(call), max_scale, costs);
    const double scale = paper::choose_scale(call, costs);
    const auto get_offset = [&](int k) { return paper::compute_logit_offset(call, scale, k); };
    for (int64_t row = 0; row < call.corrected.rows; ++row) paper::write_corrected_row<T>(kLane, call, row, get_offset);
  });
}

}  // namespace pft3a::PFT3A_ISA
