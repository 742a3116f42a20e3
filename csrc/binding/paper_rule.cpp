// Checks the tensors of the paper rule's kernels against common/paper_rule.h.
#include <pybind11/stl.h>

#include "binding/tensor.h"
#include "paper_rule/rows.h"

namespace pft3a {
namespace paper_bindings {

using Tensor = py::handle;

void check_class_count(int64_t class_count) {
  if (class_count < 1 || class_count > kMaxClasses)
    throw py::value_error("the model must score 1 to " + std::to_string(kMaxClasses) + " classes, got " +
                          std::to_string(class_count));
}

View read_logits(Launch& launch, Tensor logits) {
  const View view = launch.view(logits, "logits", kFloat, {kAnySize, kAnySize});
  check_class_count(view.cols);
  return view;
}

View read_statistics(Launch& launch, Tensor statistics, int class_count) {
  return launch.view(statistics, "statistics", DType::kFloat64, {paper::statistics_size(class_count)});
}

View read_state(Launch& launch, Tensor state, int class_count) {
  return launch.view(state, "state", DType::kFloat64, {paper::get_vector_offset(paper::kVectors, class_count)});
}

void run_paper_statistics(Tensor logits, Tensor groups, Tensor counts, double zeta, Tensor statistics) {
  Launch launch;
  const View logits_view = read_logits(launch, logits);
  launch.run(PaperStatistics{logits_view, launch.view(groups, "groups", DType::kUInt8, {logits_view.rows}),
                             launch.view(counts, "counts", DType::kInt32, {2}), zeta,
                             read_statistics(launch, statistics, paper::class_count(logits_view))});
}

void run_paper_update(int class_count, bool calibrate, Tensor statistics, Tensor state) {
  Launch launch;
  check_class_count(class_count);
  launch.run(PaperUpdate{class_count, calibrate, read_statistics(launch, statistics, class_count),
                         read_state(launch, state, class_count)});
}

void run_paper_apply(Tensor logits, Tensor row_count, double max_cost, bool counted, Tensor state, Tensor corrected) {
  Launch launch;
  const View logits_view = read_logits(launch, logits);
  launch.run(PaperApply{
      logits_view, launch.optional_view(row_count, "row_count", DType::kInt32, {}), max_cost, counted,
      read_state(launch, state, paper::class_count(logits_view)),
      launch.optional_view(corrected, "corrected", logits_view.dtype, {logits_view.rows, logits_view.cols})});
}

}  // namespace paper_bindings

void bind_paper_rule(py::module_& module) {
  using namespace py::literals;
  using namespace paper_bindings;
  module.def("paper_statistics", run_paper_statistics, "logits"_a, "groups"_a, "counts"_a, "zeta"_a, "statistics"_a);
  module.def("paper_update", run_paper_update, "classes"_a, "calibrate"_a, "statistics"_a, "state"_a);
  module.def("paper_apply", run_paper_apply, "logits"_a, "row_count"_a, "max_cost"_a, "counted"_a, "state"_a,
             "corrected"_a);
  module.attr("STEP_ROWS") = paper::kStepRows;
#define PFT3A_NAME(name) #name,
  module.attr("PAPER_SCALARS") = std::vector<std::string>{PFT3A_PAPER_SCALARS(PFT3A_NAME)};
  module.attr("PAPER_VECTORS") = std::vector<std::string>{PFT3A_PAPER_VECTORS(PFT3A_NAME)};
}

}  // namespace pft3a
