// The published correction, log(p_T / p_S), from the priors of the two sets of the entropy split.
//
// Runs on a thread group with `rank`, `size`, `lanes` and `sync()`: one CPU thread, or a CUDA block or grid. Threads
// partition the classes, and each computes every sum redundantly, so that all take the same branches.
#pragma once
#include "paper_rule/rows.h"

namespace pft3a::paper {

constexpr double kPriorStep = 0.1;
constexpr double kMinPrior = 1e-6;
constexpr double kMinMomentum = 0.2;  // of predicted_shares, which starts as a cumulative mean

template <class Threads, class Body>
PFT3A_HOST_DEVICE void for_each_index(const Threads& threads, int count, Body body) {
  for (int i = threads.rank; i < count; i += threads.size) body(i);
  threads.sync();
}

template <class Term> PFT3A_HOST_DEVICE double sum_terms(int count, Term term) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += term(i);
  return sum;
}

// Gaussian elimination with partial pivoting on the augmented matrix `system`, [n, n + 1]. If it is singular, `x` is
// not finite.
template <class Threads>
PFT3A_HOST_DEVICE void solve_linear_system(const Threads& threads, double* system, int n, double* x) {
  const auto at = [=](int row, int column) -> double& { return system[row * (n + 1) + column]; };
  const auto& lanes = threads.lanes;
  for (int step = 0; step < n; ++step) {
    const int pivot = argmax(lanes, step, n, [&](int row) { return std::fabs(at(row, step)); }).index;
    if (pivot != step) {
      threads.sync();
      for (int column = step + threads.rank; column <= n; column += threads.size) {
        const double swapped = at(step, column);
        at(step, column) = at(pivot, column);
        at(pivot, column) = swapped;
      }
      threads.sync();
    }
    const double inverse = 1 / at(step, step);
    for (int row = step + 1 + threads.rank / lanes.size; row < n; row += threads.size / lanes.size) {
      const double factor = at(row, step) * inverse;
      for (int column = step + 1 + lanes.rank; column <= n; column += lanes.size)
        at(row, column) -= factor * at(step, column);
    }
    threads.sync();
  }
  for (int step = n - 1; step >= 0; --step) {
    const double value = at(step, n) / at(step, step);
    if (threads.rank == 0) x[step] = value;
    for (int row = threads.rank; row < step; row += threads.size) at(row, n) -= at(row, step) * value;
    threads.sync();
  }
}

// The scratch holds each table's row count, two vectors, and the linear system.
PFT3A_HOST_DEVICE int64_t get_update_scratch_size(int64_t class_count) {
  return kFirstPredictionTable + (class_count + 4) * class_count;
}

// p_T <- softmax(p_T - 0.1 C^-1 mean_S p), where row j of C is the mean p of the rows predicted j. The first batch
// fixes p_S. `sums` and `state` replace the views in `call`, so that they may be copies in shared memory.
template <class Threads> PFT3A_HOST_DEVICE void update_priors(const Threads& threads, const PaperUpdate& call,
                                                              const double* sums, double* state, double* scratch) {
  const int class_count = call.classes;
  const double step = state[steps] + 1;
  const bool is_usable = sums[0] > 0;
  threads.sync();
  if (threads.rank == 0) {
    state[weight_gate] = is_usable;
    state[is_usable ? steps : unusable_batches] += 1;
  }
  if (!is_usable) return;

  double* row_counts = scratch;
  double* score = row_counts + kFirstPredictionTable + class_count;
  double* weight = score + class_count;
  double* system = weight + class_count;
  double* source = state + get_vector_offset(source_prior, class_count);
  double* target = state + get_vector_offset(target_prior, class_count);
  const auto for_each_class = [&](auto body) { for_each_index(threads, class_count, body); };
  const auto compute_mean = [&](int table, int k) {
    return sums[get_table_offset(table, class_count) + k] / row_counts[table];
  };
  for_each_index(threads, kFirstPredictionTable + class_count, [&](int table) {  // probabilities sum to 1
    row_counts[table] = sum_terms(class_count, [&](int k) { return sums[get_table_offset(table, class_count) + k]; });
  });
  for_each_class([&](int k) {
    double& proportion = state[get_vector_offset(predicted_shares, class_count) + k];
    const double batch_proportion =
        row_counts[kFirstPredictionTable + k] / (row_counts[kSourceRows] + row_counts[kTargetRows]);
    proportion += std::fmax(1 / step, kMinMomentum) * (batch_proportion - proportion);
  });
  if (!call.calibrate) return;

  for_each_index(threads, class_count * (class_count + 1), [&](int i) {
    const int j = i / (class_count + 1);
    const int k = i % (class_count + 1);
    const int table = kFirstPredictionTable + j;
    system[i] = k == class_count        ? compute_mean(kSourceRows, j)
                : row_counts[table] > 0 ? compute_mean(table, k)
                                        : j == k;
    if (step == 1 && k == class_count) {
      source[j] = system[i];
      target[j] = compute_mean(kTargetRows, j);
    }
  });
  solve_linear_system(threads, system, class_count, score);
  for_each_class([&](int k) { score[k] = target[k] - kPriorStep * score[k]; });
  double max_score = score[0];
  for (int k = 1; k < class_count; ++k) max_score = std::fmax(max_score, score[k]);
  for_each_class([&](int k) { weight[k] = is_finite(score[k]) ? std::exp(score[k] - max_score) : NAN; });
  const double total = sum_terms(class_count, [&](int k) { return weight[k]; });
  for_each_class([&](int k) {
    if (is_finite(total)) target[k] = weight[k] / total;
    score[k] = std::log(std::fmax(target[k], kMinPrior) / std::fmax(source[k], kMinPrior));
  });
  const double mean_score = sum_terms(class_count, [&](int k) { return score[k]; }) / class_count;
  for_each_class([&](int k) { state[get_vector_offset(correction, class_count) + k] = score[k] - mean_score; });
}

}  // namespace pft3a::paper
