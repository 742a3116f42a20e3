// Checks the tensors of the default correction's kernels against common/correction.h.
#include <pybind11/stl.h>

#include <cctype>

#include "binding/tensor.h"

namespace pft3a {
namespace correction {
namespace {

using SizeTuple = std::tuple<int, int, bool>;  // the members of Sizes

constexpr int kMaxColumns = 1 << 20;

Sizes check_sizes(const SizeTuple& sizes) {
  const auto [class_count, column_count, has_source_rows] = sizes;
  if (class_count < 2 || class_count > kMaxClasses || column_count < 0 || column_count > kMaxColumns)
    throw py::value_error(py::str("sizes must have 2 to {} classes and up to {} input columns, got {} and {}")
                              .format(kMaxClasses, kMaxColumns, class_count, column_count));
  return {class_count, column_count, has_source_rows};
}

template <class Array> py::dict list_field_shapes(const Sizes& sizes) {
  py::dict shapes;
  Array::visit_fields([&](const char* name, Extent extent) {
    const Sizes::Shape shape = sizes.get_shape(extent);
    py::list dimensions;
    if (extent >= kSumByClass) dimensions.append(shape.height);
    if (extent != kScalar) dimensions.append(shape.width);
    shapes[name] = dimensions;
  });
  return shapes;
}

py::dict get_correction_layouts(const SizeTuple& size_tuple) {
  using namespace py::literals;
  const Sizes sizes = check_sizes(size_tuple);
  return py::dict("source"_a = list_field_shapes<Source>(sizes), "state"_a = list_field_shapes<State>(sizes),
                  "statistics"_a = list_field_shapes<Statistics>(sizes));
}

double* read_array(Launch& launch, py::handle tensor, const char* name, int64_t size) {
  return launch.view(tensor, name, DType::kFloat64, {size}).as<double>();
}

// Reads the arguments that every operation has.
Correction create_call(Launch& launch, Operation operation, const SizeTuple& sizes, py::handle source,
                       py::handle state) {
  Correction call{};
  call.operation = operation;
  call.sizes = check_sizes(sizes);
  call.source_data = read_array(launch, source, "source", call.source().size());
  call.state_data = read_array(launch, state, "state", call.state().size());
  return call;
}

void read_logits(Launch& launch, Correction& call, py::handle logits, py::handle row_count) {
  call.logits = launch.input(logits, "logits", kFloat, {kAnySize, kAnySize});
  if (std::max<int64_t>(call.logits.cols, 2) != call.sizes.class_count || call.logits.cols == 0)
    throw py::value_error(
        py::str("logits must score {} classes, got {}").format(call.sizes.class_count, call.logits.cols));
  if (call.logits.rows < 1 || call.logits.rows > kMaxRows)
    throw py::value_error(py::str("logits must have 1 to {} rows, got {}").format(kMaxRows, call.logits.rows));
  if (call.logits.dtype == DType::kFloat64 && launch.on_gpu())
    throw py::type_error("logits on a GPU must be float32, float16 or bfloat16, got float64");
  call.row_count = launch.optional_view(row_count, "row_count", DType::kInt32, {});
}

void accumulate_statistics(const SizeTuple& sizes, py::handle source, py::handle state, py::handle columns,
                           py::handle logits, py::handle row_count, py::handle excluded_columns,
                           py::handle statistics) {
  Launch launch;
  Correction call = create_call(launch, Operation::kAccumulate, sizes, source, state);
  const int column_count = call.sizes.column_count;
  read_logits(launch, call, logits, row_count);
  call.columns = launch.input(columns, "columns", DType::kFloat32, {call.logits.rows, column_count});
  call.excluded_columns = launch.optional_input(excluded_columns, "excluded_columns", DType::kFloat64, {column_count});
  call.statistics_data = read_array(launch, statistics, "statistics", call.statistics().size());
  launch.run(call);
}

void update_correction(const SizeTuple& sizes, py::handle source, py::handle state, py::handle statistics,
                       py::handle logits, py::handle row_count, double max_cost, std::optional<int> only_stage) {
  Launch launch;
  Correction call = create_call(launch, Operation::kUpdate, sizes, source, state);
  call.only_stage = only_stage.value_or(kStages);
  if (only_stage && (*only_stage < 0 || *only_stage >= kStages))
    throw py::value_error(py::str("only_stage must be 0 to {}, or None, got {}").format(kStages - 1, *only_stage));
  if (call.only_stage != kChooseCorrection) {  // which reads no batch
    read_logits(launch, call, logits, row_count);
    call.statistics_data = read_array(launch, statistics, "statistics", call.statistics().size());
  }
  call.max_cost = max_cost;
  launch.run(call);
}

void apply_correction(const SizeTuple& sizes, py::handle source, py::handle state, py::handle logits,
                      py::handle row_count, bool is_counted, py::handle output) {
  Launch launch;
  Correction call = create_call(launch, Operation::kApply, sizes, source, state);
  read_logits(launch, call, logits, row_count);
  call.output = launch.view(output, "output", call.logits.dtype, {call.logits.rows, call.logits.cols});
  call.is_counted = is_counted;
  launch.run(call);
}

// "kWindowRows" becomes "WINDOW_ROWS".
std::string convert_constant_name(const std::string& name) {
  std::string result;
  for (size_t i = 1; i < name.size(); ++i) {
    if (i > 1 && std::isupper(name[i])) result += '_';
    result += char(std::toupper(name[i]));
  }
  return result;
}

py::dict list_constants() {
  py::dict constants;
#define PFT3A_EXPORT(name) constants[py::str(convert_constant_name(#name))] = +name;
  // clang-format off
  PFT3A_EXPORT(kTiny) PFT3A_EXPORT(kMinBatchRows) PFT3A_EXPORT(kMaxRepeatedFraction) PFT3A_EXPORT(kMomentBound)
  PFT3A_EXPORT(kMaxStandardizedCell) PFT3A_EXPORT(kHashBuckets) PFT3A_EXPORT(kVarianceResolution)
  PFT3A_EXPORT(kMaxSampledRows) PFT3A_EXPORT(kMaxSampledLogits) PFT3A_EXPORT(kWindowRows) PFT3A_EXPORT(kMinWindowRows)
  PFT3A_EXPORT(kCriticalOffset) PFT3A_EXPORT(kColumnCriticalValue) PFT3A_EXPORT(kDesignEffect) PFT3A_EXPORT(kTieGrowth)
  PFT3A_EXPORT(kShortBatchRows) PFT3A_EXPORT(kShiftTolerance) PFT3A_EXPORT(kMaxShortfall)
  PFT3A_EXPORT(kMaxReversalInterval) PFT3A_EXPORT(kReversalTimeout) PFT3A_EXPORT(kSignificanceGateWidth)
  PFT3A_EXPORT(kSufficiencyGateWidth) PFT3A_EXPORT(kSoftGateWidth) PFT3A_EXPORT(kMaxMisfit)
  PFT3A_EXPORT(kMaxUnlabelledMisfit) PFT3A_EXPORT(kMaxUnexplained) PFT3A_EXPORT(kHalfStrengthError)
  PFT3A_EXPORT(kMinShareRatio) PFT3A_EXPORT(kReliableClassRows) PFT3A_EXPORT(kMinCalibrationScale)
  PFT3A_EXPORT(kMinWeightedShare) PFT3A_EXPORT(kMaxMatchedClasses) PFT3A_EXPORT(kShiftPriorStd) PFT3A_EXPORT(kMaxShift)
  PFT3A_EXPORT(kLinearRange) PFT3A_EXPORT(kMinCellFraction) PFT3A_EXPORT(kFarMean) PFT3A_EXPORT(kFarStd)
  PFT3A_EXPORT(kSkewedVariance) PFT3A_EXPORT(kMinIndependentTests) PFT3A_EXPORT(kNearlyEmptyShare)
  PFT3A_EXPORT(kMinMedianDrift) PFT3A_EXPORT(kMinReshaping) PFT3A_EXPORT(kConclusiveTests)
  PFT3A_EXPORT(kMatchingHalfStrengthError) PFT3A_EXPORT(kBaselineRows) PFT3A_EXPORT(kCostGridSize)
  PFT3A_EXPORT(kFallbackExplained) PFT3A_EXPORT(kMinImbalance) PFT3A_EXPORT(kFaultDrift) PFT3A_EXPORT(kLargeDrift)
  PFT3A_EXPORT(kStrongModel) PFT3A_EXPORT(kDominantFraction) PFT3A_EXPORT(kLabelHorizon) PFT3A_EXPORT(kUnfairChiSquare)
  PFT3A_EXPORT(kMaxSelectionLogOdds) PFT3A_EXPORT(kUnknown) PFT3A_EXPORT(kNone) PFT3A_EXPORT(kLabelShift)
  PFT3A_EXPORT(kBrokenColumns) PFT3A_EXPORT(kOther) PFT3A_EXPORT(kUpdateWindow) PFT3A_EXPORT(kEstimateShift)
  PFT3A_EXPORT(kComputeFallback) PFT3A_EXPORT(kClassifyShift) PFT3A_EXPORT(kChooseCorrection)
  PFT3A_EXPORT(kEstimateAccuracy)
  // clang-format on
#undef PFT3A_EXPORT
                                                                                  return constants;
}

}  // namespace
}  // namespace correction

void bind_correction(py::module_& module) {
  using namespace py::literals;
  module.def("get_correction_layouts", correction::get_correction_layouts, "sizes"_a);
  module.def("accumulate_statistics", correction::accumulate_statistics, "sizes"_a, "source"_a, "state"_a, "columns"_a,
             "logits"_a, "row_count"_a, "excluded_columns"_a, "statistics"_a);
  module.def("update_correction", correction::update_correction, "sizes"_a, "source"_a, "state"_a, "statistics"_a,
             "logits"_a, "row_count"_a, "max_cost"_a, "only_stage"_a);
  module.def("apply_correction", correction::apply_correction, "sizes"_a, "source"_a, "state"_a, "logits"_a,
             "row_count"_a, "is_counted"_a, "output"_a);
  module.attr("CORRECTION_CONSTANTS") = correction::list_constants();
}

}  // namespace pft3a
