// The objective's two halves, composed of the single operators' stages.
#include <tuple>

#include "cuda/stages.cuh"

namespace pft3a::cuda {

void run(const Split& call, Context& context) {
  compute_row_entropies(call.logits, call.features, call.row_count.as<int>(), call.entropy.as<float>(), context);
  select_threshold({call.entropy, call.zeta, kExcluded, call.threshold.as<float>(), call.groups.as<uint8_t>(),
                    call.counts.as<int>(), nullptr},
                   context);
}

void run(const Objective& call, Context& context) {
  const View& x = call.features;
  const uint8_t* groups = call.groups.as<uint8_t>();
  AlignmentArguments alignment{x, groups, call.basis.as<float>(), call.projected.as<float>(),
                               call.slopes.as<Slope<float>>()};
  alignment.entropy = call.entropy.as<float>();
  alignment.kl_weight = call.kl_weight;
  alignment.entropy_weight = call.entropy_weight;
  alignment.loss = call.loss.as<float>();
  alignment.kl = call.kl.as<float>();
  alignment.mean_entropy = call.mean_entropy.as<float>();
  alignment.values = call.values.as<float>();
  alignment.status = call.status.as<int>();

  if (!call.basis.present) {
    const auto plan =
        Workspace::divide(context, [&](Workspace& workspace) { return AlignmentPlan(x, call.basis, workspace); });
    choose_pivots(x, groups, plan.pivots, context);
    return compute_alignment(plan, alignment, context);
  }
  const int m = call.basis.cols;
  const Eigenpairs pairs{alignment.values, call.basis.as<float>(), alignment.status};
  if (x.cols > kMaxMatrixSize) {
    const auto [eigen_plan, plan] = Workspace::divide(context, [&](Workspace& workspace) {
      return std::tuple{RowsEigenPlan(x, m, workspace), AlignmentPlan(x, call.basis, workspace)};
    });
    choose_pivots(x, groups, plan.pivots, context);
    compute_top_eigenpairs(eigen_plan, x, groups, call.counts.as<int>(), pairs, context);
    return compute_alignment(plan, alignment, context);
  }
  const auto [moments_plan, eigen_plan, plan] = Workspace::divide(context, [&](Workspace& workspace) {
    return std::tuple{MomentsPlan(x, workspace), EigenPlan(x.cols, m, true, workspace),
                      AlignmentPlan(x, call.basis, workspace)};
  });
  compute_compact_covariance(moments_plan, x, groups, eigen_plan.matrix, plan.pivots, context);
  compute_top_eigenpairs(eigen_plan, pairs, context);
  compute_alignment(plan, alignment, context);
}

}  // namespace pft3a::cuda
