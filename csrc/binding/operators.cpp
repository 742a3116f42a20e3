// Checks each operator's tensors against common/operators.h. A function takes its struct's members, in their order.
//
// Braced lists are evaluated from left to right, so each argument is checked against the sizes of the earlier ones.
#include <array>

#include "binding/operator_arguments.h"
#include "common/projected_kl.h"

namespace pft3a {
namespace operator_bindings {

using Tensor = py::handle;
using Terms = std::array<View, 3>;  // loss, kl, mean_entropy
constexpr auto kWrite = OperatorArguments::kWrite;

void run_entropy(Tensor logits, Tensor entropy) {
  OperatorArguments args;
  args.launch.run(Entropy{args.read_logits(logits), args.read_real(entropy, "entropy", {args.n}, kWrite)});
}

void run_entropy_backward(Tensor logits, Tensor grad_entropy, Tensor grad_logits) {
  OperatorArguments args;
  const View logits_view = args.read_logits(logits);
  args.launch.run(EntropyBackward{logits_view, args.read_real(grad_entropy, "grad_entropy", {args.n}),
                                  args.read_gradient(grad_logits, "grad_logits", logits_view)});
}

// On the CPU, `row` may be None. The index is then returned, because a tensor for it would cost more than the kernel.
int64_t run_percentile_threshold(Tensor values, double q, Tensor row, Tensor mask) {
  OperatorArguments args;
  int64_t row_index = 0;
  const View values_view = args.read_rows(values, "values", {kAnySize});
  const View row_view = row.is_none() && !args.launch.on_gpu()
                            ? View{&row_index, 1, 1, DType::kInt64, true}
                            : args.read_tensor(row, "row", DType::kInt64, {}, kWrite);
  args.launch.run(PercentileThreshold{values_view, args.check_range("q", q, 0, 1), row_view,
                                      args.read_tensor(mask, "mask", DType::kBool, {args.n}, kWrite)});
  return row_index;
}

void run_masked_moments(Tensor x, Tensor mask, Tensor mean, Tensor covariance) {
  OperatorArguments args;
  args.launch.run(MaskedMoments{args.read_features(x, "x"), args.read_tensor(mask, "mask", DType::kBool, {args.n}),
                                args.read_real(mean, "mean", {args.d}, kWrite),
                                args.read_real(covariance, "covariance", {args.d, args.d}, kWrite)});
}

void run_top_eigh(Tensor matrix, Tensor values, Tensor vectors, Tensor status) {
  OperatorArguments args;
  const View matrix_view = args.read_matrix(matrix);
  const View vectors_view = args.read_basis(vectors, "vectors", 1, args.d, kWrite);
  args.launch.run(
      TopEigh{matrix_view, args.read_real(values, "values", {args.m}, kWrite), vectors_view, args.read_status(status)});
}

void run_top_eigh_backward(Tensor matrix, Tensor values, Tensor vectors, Tensor grad_values, Tensor grad_vectors,
                           Tensor grad_matrix) {
  OperatorArguments args;
  const View matrix_view = args.read_matrix(matrix);
  const View vectors_view = args.read_basis(vectors, "vectors", 1, args.d);
  args.launch.run(TopEighBackward{matrix_view, args.read_real(values, "values", {args.m}), vectors_view,
                                  args.read_real(grad_values, "grad_values", {args.m}),
                                  args.read_real(grad_vectors, "grad_vectors", {args.d, args.m}),
                                  args.read_gradient(grad_matrix, "grad_matrix", matrix_view)});
}

void run_projected_kl(Tensor x, Tensor mask, Tensor basis, Tensor floor, Tensor kl, Tensor grad_floor, Tensor projected,
                      Tensor slopes) {
  OperatorArguments args;
  args.launch.run(
      ProjectedKl{args.read_features(x, "x"), args.read_mask_or_groups(mask),
                  args.read_basis(basis, "basis", 1, kMaxDirections), args.read_real(floor, "floor", {}),
                  args.read_real(kl, "kl", {}, kWrite), args.read_real(grad_floor, "grad_floor", {}, kWrite),
                  args.read_real(projected, "projected", {args.n, args.m}, kWrite), args.read_slopes(slopes, kWrite)});
}

void run_projected_kl_backward(Tensor mask, Tensor basis, Tensor projected, Tensor slopes, Tensor grad_kl,
                               Tensor grad_projected, Tensor grad_x) {
  OperatorArguments args;
  const View grad_x_view = args.read_features(grad_x, "grad_x", kWrite);
  args.launch.run(ProjectedKlBackward{
      args.read_mask_or_groups(mask), args.read_basis(basis, "basis", 1, kMaxDirections),
      args.read_real(projected, "projected", {args.n, args.m}), args.read_slopes(slopes),
      args.read_real(grad_kl, "grad_kl", {}),
      args.launch.optional_view(grad_projected, "grad_projected", args.real_dtype, {args.n, args.m}), grad_x_view});
}

Split read_split(OperatorArguments& args, Tensor logits, Tensor features, Tensor row_count, double zeta, Tensor entropy,
                 Tensor groups, Tensor counts, Tensor threshold) {
  return {args.read_logits(logits),
          args.read_features(features, "features"),
          args.read_row_count(row_count),
          args.check_range("zeta", zeta, 0, 1),
          args.read_real(entropy, "entropy", {args.n}, kWrite),
          args.read_groups(groups, kWrite),
          args.read_counts(counts, kWrite),
          args.read_real(threshold, "threshold", {}, kWrite)};
}

// A split that has already run. Only the members that Objective takes are set.
Split read_finished_split(OperatorArguments& args, const View& features, Tensor entropy, Tensor groups, Tensor counts) {
  Split split{};
  split.features = features;
  split.entropy = args.read_real(entropy, "entropy", {args.n});
  split.groups = args.read_groups(groups);
  split.counts = args.read_counts(counts);
  return split;
}

// `terms` is a tuple of three scalars, or a tensor [3].
Terms read_terms(OperatorArguments& args, py::handle terms) {
  Terms views;
  if (py::isinstance<py::tuple>(terms)) {
    const auto scalars = py::reinterpret_borrow<py::tuple>(terms);
    for (size_t i = 0; i < views.size(); ++i) views[i] = args.read_real(scalars[i], "terms", {}, kWrite);
    return views;
  }
  const View vector = args.read_real(terms, "terms", {3}, kWrite);
  for (size_t i = 0; i < views.size(); ++i)
    views[i] = {vector.as<char>() + i * get_element_size(vector.dtype), 1, 1, vector.dtype, true};
  return views;
}

// Leaves `values` and the members after it unset.
Objective create_objective(const Split& split, double kl_weight, double entropy_weight, const Terms& terms) {
  Objective objective{};
  objective.features = split.features;
  objective.entropy = split.entropy;
  objective.groups = split.groups;
  objective.counts = split.counts;
  objective.kl_weight = kl_weight;
  objective.entropy_weight = entropy_weight;
  objective.loss = terms[0];
  objective.kl = terms[1];
  objective.mean_entropy = terms[2];
  return objective;
}

void read_alignment(OperatorArguments& args, Objective& objective, Tensor values, Tensor basis, Tensor projected,
                    Tensor slopes, Tensor status) {
  objective.basis = args.read_basis(basis, "basis", 0, args.d, kWrite);
  objective.values = args.read_real(values, "values", {objective.basis.present ? args.m : 1}, kWrite);
  objective.projected = args.read_projected(projected, objective.basis, kWrite);
  objective.slopes = args.read_slopes(slopes, kWrite);
  objective.status = args.read_status(status);
}

void allocate_alignment(OperatorArguments& args, Objective& objective, int64_t direction_count) {
  args.set_direction_count(direction_count, 0, args.d);
  if (direction_count > 0) {
    objective.basis = args.allocate_view(args.real_dtype, args.d, args.m);
    objective.projected = args.allocate_view(args.real_dtype, args.n, args.m);
  }
  objective.values = args.allocate_view(args.real_dtype, direction_count > 0 ? args.m : 1);
  objective.slopes = args.allocate_view(args.real_dtype, 2, 3 * args.m);
  objective.status = args.read_status(py::none());
}

void run_split(Tensor logits, Tensor features, Tensor row_count, double zeta, Tensor entropy, Tensor groups,
               Tensor counts, Tensor threshold) {
  OperatorArguments args;
  args.launch.run(read_split(args, logits, features, row_count, zeta, entropy, groups, counts, threshold));
}

void run_objective(Tensor features, Tensor entropy, Tensor groups, Tensor counts, double kl_weight,
                   double entropy_weight, py::handle terms, Tensor values, Tensor basis, Tensor projected,
                   Tensor slopes, Tensor status) {
  OperatorArguments args;
  const Split split = read_finished_split(args, args.read_features(features, "features"), entropy, groups, counts);
  Objective objective = create_objective(split, kl_weight, entropy_weight, read_terms(args, terms));
  read_alignment(args, objective, values, basis, projected, slopes, status);
  args.launch.run(objective);
}

// Split, then Objective. It takes the inputs and then the outputs of torch.ops.pft3a_fast.objective.
void run_objective_forward(Tensor logits, Tensor features, double zeta, int64_t direction_count, double kl_weight,
                           double entropy_weight, Tensor loss, Tensor kl, Tensor mean_entropy, Tensor entropy,
                           Tensor groups, Tensor counts, Tensor threshold, Tensor values, Tensor basis,
                           Tensor projected, Tensor slopes) {
  OperatorArguments args;
  const Split split = read_split(args, logits, features, py::none(), zeta, entropy, groups, counts, threshold);
  const Terms terms{args.read_real(loss, "loss", {}, kWrite), args.read_real(kl, "kl", {}, kWrite),
                    args.read_real(mean_entropy, "mean_entropy", {}, kWrite)};
  Objective objective = create_objective(split, kl_weight, entropy_weight, terms);
  read_alignment(args, objective, values, basis, projected, slopes, py::none());
  args.check_range("the basis's width", objective.basis.cols, direction_count, direction_count);
  args.launch.run(split, objective);
}

void run_objective_backward(Tensor logits, Tensor features, Tensor groups, Tensor counts, Tensor basis,
                            Tensor projected, Tensor slopes, Tensor grad_loss, double kl_weight, double entropy_weight,
                            Tensor grad_logits, Tensor grad_features) {
  OperatorArguments args;
  const View logits_view = args.read_logits(logits);
  const View features_view = args.read_features(features, "features");
  const View basis_view = args.read_basis(basis, "basis", 0, args.d);
  args.launch.run(ObjectiveBackward{logits_view, features_view, args.read_groups(groups), args.read_counts(counts),
                                    basis_view, args.read_projected(projected, basis_view), args.read_slopes(slopes),
                                    args.launch.optional_input(grad_loss, "grad_loss", args.real_dtype, {}), kl_weight,
                                    entropy_weight, args.read_gradient(grad_logits, "grad_logits", logits_view),
                                    args.read_gradient(grad_features, "grad_features", features_view)});
}

// Objective, then ObjectiveBackward, with their intermediate arrays in scratch. `split_or_zeta` is a tuple that starts
// with the entropy, groups and counts of a Split, or the zeta of a Split that runs first.
void run_objective_gradients(Tensor logits, Tensor features, py::handle split_or_zeta, Tensor row_count,
                             int64_t direction_count, double kl_weight, double entropy_weight, Tensor terms,
                             Tensor grad_logits, Tensor grad_features) {
  OperatorArguments args;
  const View logits_view = args.read_logits(logits);
  const View features_view = args.read_features(features, "features");
  const bool has_split = py::isinstance<py::tuple>(split_or_zeta);
  Split split{};
  if (has_split) {
    const auto outputs = py::reinterpret_borrow<py::tuple>(split_or_zeta);
    split = read_finished_split(args, features_view, outputs[0], outputs[1], outputs[2]);
  } else {
    split = {logits_view,
             features_view,
             args.read_row_count(row_count),
             args.check_range("zeta", split_or_zeta.cast<double>(), 0, 1),
             args.allocate_view(args.real_dtype, args.n),
             args.allocate_view(DType::kUInt8, args.n),
             args.allocate_view(DType::kInt32, 2),
             args.allocate_view(args.real_dtype, 1)};
  }
  Objective objective = create_objective(split, kl_weight, entropy_weight, read_terms(args, terms));
  allocate_alignment(args, objective, direction_count);
  const ObjectiveBackward backward{logits_view,
                                   features_view,
                                   split.groups,
                                   split.counts,
                                   objective.basis,
                                   objective.projected,
                                   objective.slopes,
                                   /*grad_loss=*/View{},
                                   kl_weight,
                                   entropy_weight,
                                   args.read_gradient(grad_logits, "grad_logits", logits_view),
                                   args.read_gradient(grad_features, "grad_features", features_view)};
  if (has_split) return args.launch.run(objective, backward);
  args.launch.run(split, objective, backward);
}

}  // namespace operator_bindings

void bind_operators(py::module_& module) {
  using namespace py::literals;
  using namespace operator_bindings;
  module.attr("RELATIVE_VARIANCE_FLOOR") = kRelativeVarianceFloor;
  module.attr("ABSOLUTE_VARIANCE_FLOOR") = kAbsoluteVarianceFloor;
  module.attr("TARGET") = int(kTarget);
  module.attr("SOURCE") = int(kSource);
  module.attr("EXCLUDED") = int(kExcluded);
  module.def("entropy", run_entropy, "logits"_a, "entropy"_a);
  module.def("entropy_backward", run_entropy_backward, "logits"_a, "grad_entropy"_a, "grad_logits"_a);
  module.def("percentile_threshold", run_percentile_threshold, "values"_a, "q"_a, "row"_a, "mask"_a);
  module.def("masked_moments", run_masked_moments, "x"_a, "mask"_a, "mean"_a, "covariance"_a);
  module.def("top_eigh", run_top_eigh, "matrix"_a, "values"_a, "vectors"_a, "status"_a = py::none());
  module.def("top_eigh_backward", run_top_eigh_backward, "matrix"_a, "values"_a, "vectors"_a, "grad_values"_a,
             "grad_vectors"_a, "grad_matrix"_a);
  module.def("projected_kl", run_projected_kl, "x"_a, "mask"_a, "basis"_a, "floor"_a, "kl"_a, "grad_floor"_a,
             "projected"_a, "slopes"_a);
  module.def("projected_kl_backward", run_projected_kl_backward, "mask"_a, "basis"_a, "projected"_a, "slopes"_a,
             "grad_kl"_a, "grad_projected"_a, "grad_x"_a);
  module.def("split", run_split, "logits"_a, "features"_a, "row_count"_a, "zeta"_a, "entropy"_a, "groups"_a, "counts"_a,
             "threshold"_a);
  module.def("objective", run_objective, "features"_a, "entropy"_a, "groups"_a, "counts"_a, "kl_weight"_a,
             "entropy_weight"_a, "terms"_a, "values"_a, "basis"_a, "projected"_a, "slopes"_a, "status"_a = py::none());
  module.def("objective_forward", run_objective_forward, "logits"_a, "features"_a, "zeta"_a, "directions"_a,
             "kl_weight"_a, "entropy_weight"_a, "loss"_a, "kl"_a, "mean_entropy"_a, "entropy"_a, "groups"_a, "counts"_a,
             "threshold"_a, "values"_a, "basis"_a, "projected"_a, "slopes"_a);
  module.def("objective_backward", run_objective_backward, "logits"_a, "features"_a, "groups"_a, "counts"_a, "basis"_a,
             "projected"_a, "slopes"_a, "grad_loss"_a, "kl_weight"_a, "entropy_weight"_a, "grad_logits"_a,
             "grad_features"_a);
  module.def("objective_gradients", run_objective_gradients, "logits"_a, "features"_a, "split"_a, "row_count"_a,
             "directions"_a, "kl_weight"_a, "entropy_weight"_a, "terms"_a, "grad_logits"_a, "grad_features"_a);
}

}  // namespace pft3a
