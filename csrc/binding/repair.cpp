// Checks the tensors of the cell repair against common/repair.h.
#include <pybind11/stl.h>

#include "binding/tensor.h"
#include "repair/constants.h"

namespace pft3a {
namespace {

// The state comes first, since its width is the expected number of columns.
template <class Call> void read_state_and_columns(Launch& launch, py::handle state, py::handle columns, Call& call) {
  call.state = launch.view(state, "state", DType::kFloat64, {int(repair::State::kFieldCount), kAnySize});
  call.columns = launch.input(columns, "columns", kReal, {kAnySize, call.state.cols});
}

// Only the CPU kernels can answer without waiting for a device, so elsewhere the result is true.
bool may_repair_cells(py::handle columns, py::handle state) {
  Launch launch;
  RepairCells call;
  read_state_and_columns(launch, state, columns, call);
  if (launch.on_gpu() || PFT3A_EMULATED) return true;
  bool changes_cells = false;
  call.changes_cells = &changes_cells;
  if (call.columns.size() > 0) launch.run(call);
  return changes_cells;
}

void repair_cells(py::handle columns, py::handle state, py::handle output) {
  Launch launch;
  RepairCells call;
  read_state_and_columns(launch, state, columns, call);
  call.output = launch.view(output, "output", call.columns.dtype, {call.columns.rows, call.columns.cols});
  if (call.columns.size() > 0) launch.run(call);
}

void update_repair_plan(py::handle columns, py::handle row_count, py::handle source, py::handle quantiles,
                        py::handle state, bool precedes_output) {
  Launch launch;
  UpdateRepairPlan call;
  read_state_and_columns(launch, state, columns, call);
  if (call.columns.rows > kMaxRows)
    throw py::value_error(py::str("columns must have at most {} rows, got {}").format(kMaxRows, call.columns.rows));
  const int64_t column_count = call.columns.cols;
  call.row_count = launch.optional_input(row_count, "row_count", DType::kInt32, {});
  call.source = launch.input(source, "source", DType::kFloat64, {int(repair::Source::kFieldCount), column_count});
  call.quantiles = launch.input(quantiles, "quantiles", DType::kFloat32, {column_count, repair::kSourceQuantileCount});
  call.precedes_output = precedes_output;
  if (call.columns.size() > 0) launch.run(call);
}

}  // namespace

void bind_repair(py::module_& module) {
  using namespace py::literals;
  using repair::Method;
  module.def("may_repair_cells", may_repair_cells, "columns"_a, "state"_a);
  module.def("repair_cells", repair_cells, "columns"_a, "state"_a, "output"_a);
  module.def("update_repair_plan", update_repair_plan, "columns"_a, "row_count"_a, "source"_a, "quantiles"_a, "state"_a,
             "precedes_output"_a);
  module.attr("REPAIR_METHODS") = py::dict("NONE"_a = int(Method::kNone), "RESCALE"_a = int(Method::kRescale),
                                           "SENTINEL"_a = int(Method::kSentinel), "REALIGN"_a = int(Method::kRealign));

#define PFT3A_REPAIR_NAME(name) #name,
  module.attr("REPAIR_SOURCE_FIELDS") = std::vector<std::string>{PFT3A_REPAIR_SOURCE_FIELDS(PFT3A_REPAIR_NAME)};
  module.attr("REPAIR_STATE_FIELDS") = std::vector<std::string>{PFT3A_REPAIR_STATE_FIELDS(PFT3A_REPAIR_NAME)};
#undef PFT3A_REPAIR_NAME

  py::dict constants;
#define PFT3A_REPAIR_EXPORT(Type, name, value) constants[#name] = repair::name;
  PFT3A_REPAIR_CONSTANTS(PFT3A_REPAIR_EXPORT)
#undef PFT3A_REPAIR_EXPORT
  module.attr("REPAIR_CONSTANTS") = constants;
}

}  // namespace pft3a
