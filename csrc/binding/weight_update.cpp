// Checks the tensors of the weight update against common/weight_update.h.
#include <pybind11/stl.h>

#include "binding/tensor.h"

namespace pft3a {
namespace {

using Tensor = py::handle;
using Tensors = std::vector<Tensor>;

void run_weight_update(const Tensors& values, const Tensors& gradients, const Tensors& sources, Tensor gate,
                       Tensor terms, double lr, double pull, Tensor counters) {
  if (values.size() != gradients.size() || values.size() != sources.size())
    throw py::value_error(py::str("values, gradients and sources must have the same length, got {}, {} and {}")
                              .format(values.size(), gradients.size(), sources.size()));
  Launch launch;
  WeightUpdate call;
  for (size_t i = 0; i < values.size(); ++i) {
    const View value = launch.flat_view(values[i], "a weight", kFloat);
    const Weight weight{value, launch.flat_view(gradients[i], "a gradient", value.dtype),
                        launch.flat_view(sources[i], "a source weight", value.dtype)};
    if (weight.gradient.size() != value.size() || weight.source.size() != value.size())
      throw py::value_error(py::str("gradients[{0}] and sources[{0}] must have {1} elements, got {2} and {3}")
                                .format(i, value.size(), weight.gradient.size(), weight.source.size()));
    call.weights.push_back(weight);
  }
  call.rule = {launch.view(gate, "gate", DType::kFloat64, {1}), launch.optional_view(terms, "terms", kReal, {3}),
               launch.view(counters, "counters", DType::kFloat64, {UpdateRule::kCounters}), lr, pull};
  launch.run(call);
}

}  // namespace

void bind_weight_update(py::module_& module) {
  using namespace py::literals;
  module.def("weight_update", run_weight_update, "values"_a, "gradients"_a, "sources"_a, "gate"_a, "terms"_a, "lr"_a,
             "pull"_a, "counters"_a);
#define PFT3A_NAME(name) #name,
  module.attr("UPDATE_COUNTERS") = std::vector<std::string>{PFT3A_UPDATE_COUNTERS(PFT3A_NAME)};
}

}  // namespace pft3a
