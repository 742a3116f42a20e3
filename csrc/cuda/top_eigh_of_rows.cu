// The top eigenpairs of the source rows' covariance, for rows too wide for it to be stored. With X the centered rows,
// Lanczos multiplies by X and then by its transpose, so a product costs n d. A cooperative grid divides all the work.
#include <cooperative_groups.h>

#include <algorithm>

#include "cuda/lanczos.cuh"

namespace pft3a::cuda {
namespace {

constexpr int kMaxBasisSize = 1024;  // a flat spectrum needs a few hundred vectors
constexpr int kLoadBatchSize = 16;

PFT3A_HOST_DEVICE int count_ritz_floats(int m) { return 2 * m * Tridiagonal::compute_stride(kMaxBasisSize); }

struct RowsShared : LanczosState<kMaxBasisSize> {
  static constexpr int kRitzFloats = 4096;
  alignas(16) float ritz[kRitzFloats];  // Tridiagonal::workspace, if it fits
  float overlaps[kMaxBasisSize], float_staging[kWarps];
  double staging[kWarps], warp_sums[kWarps][32];
};

struct Rows {
  View x;
  const uint8_t* groups;
  const int* counts;
  RowsEigenPlan plan;
};

// The Lanczos Space of an implicit covariance. Every step ends with a grid barrier.
class RowsSpace {
 public:
  __device__ __forceinline__ RowsSpace(const EigenProblem& problem, const Rows& rows)
      : problem_(problem), rows_(rows), plan_(rows.plan), n_(rows.x.rows), d_(rows.x.cols) {}

  int product_count = 0;

  __device__ static RowsShared& get_shared() { return *get_dynamic_shared<RowsShared>(); }
  __device__ static bool should_write_vectors() { return true; }
  __device__ static int get_first_row() { return global_thread_id(); }
  __device__ static int get_row_step() { return gridDim.x * kThreads; }
  __device__ static bool is_full(int k) { return k == kMaxBasisSize; }
  __device__ int get_stride() const { return d_; }
  __device__ float* get_vector(int i) const { return plan_.basis + i * d_; }

  __device__ float* get_ritz_workspace(int k) const {
    const bool fits = 2 * problem_.m * Tridiagonal::compute_stride(k) <= RowsShared::kRitzFloats;
    return fits ? get_shared().ritz : plan_.ritz + blockIdx.x * count_ritz_floats(problem_.m);
  }

  __device__ __forceinline__ bool initialize() {
    const double inverse_count = 1.0 / max(rows_.counts[kSource], 1);
    sum_columns([&](int) { return [](float x, int) { return double(x); }; },
                [&](int column, double sum) {
                  const double mean = sum * inverse_count;
                  plan_.means[column] = {float(mean), float(mean - float(mean))};
                });
    sum_columns(
        [&](int column) {
          return [mean = plan_.means[column]](float x, int) {
            return double(subtract_mean(x, mean)) * subtract_mean(x, mean);
          };
        },
        [&](int column, double sum) {
          plan_.variances[column] = sum * inverse_count;
          plan_.columns[column] = column;
        });
    double trace = 0;
    for (int column = threadIdx.x; column < d_; column += kThreads) trace += plan_.variances[column];
    trace = block_sum(trace, get_shared().staging);
    get_shared().clear();
    if (threadIdx.x == 0) {
      get_shared().set_scale(trace);
      get_shared().frobenius_squared = INFINITY;  // the Frobenius norm is unknown
    }
    if (!is_finite(trace)) return false;
    extend_basis(0, 0, true, false);
    return true;
  }

  __device__ __forceinline__ LanczosCoefficients extend_basis(int k, float beta, bool is_random, bool is_probing) {
    RowsShared& state = get_shared();
    float* w = get_vector(k);
    if (is_random) {
      for_each_column([&](int column) { w[column] = 0; });
    } else {
      multiply(k, beta, is_probing);
    }
    LanczosCoefficients step{};
    bool has_restarted = false;
    for (int pass = 0;; ++pass) {
      for (int i = blockIdx.x; i <= k; i += gridDim.x) {
        const float overlap = dot(get_vector(i), w);
        if (threadIdx.x == 0) plan_.overlaps[i] = overlap;
      }
      sync_grid();
      float removed_squared = 0;
      for (int i = threadIdx.x; i <= k; i += kThreads) {
        const float overlap = plan_.overlaps[i];
        state.overlaps[i] = overlap;
        if (i < k) removed_squared += overlap * overlap;
      }
      removed_squared = block_sum(removed_squared, state.float_staging);
      const OrthogonalizationPass result(state.overlaps[k], removed_squared, pass, false);
      if (pass == 0 && k > 0) step.alpha = state.overlaps[k - 1];
      step.beta = has_restarted ? 0.f : (state.overlaps[k] - removed_squared) * result.scale;
      for_each_column([&](int column) {
        const float projection = sum_strided(0, k, 1, [&](int i) { return state.overlaps[i] * get_vector(i)[column]; });
        w[column] = result.has_vanished ? hash_to_uniform(column, 32 * product_count + 16 * is_random + pass)
                                        : result.scale * (w[column] - projection);
      });
      if (result.is_accepted) return step;
      has_restarted |= result.has_vanished;
    }
  }

  __device__ __forceinline__ void save_vector(int k) const {
    for_each_column([&](int column) { plan_.saved_vector[column] = get_vector(k)[column]; });
  }

  __device__ __forceinline__ void restore_vector(int k) const {
    for_each_column([&](int column) { get_vector(k)[column] = plan_.saved_vector[column]; });
  }

 private:
  __device__ static void sync_grid() { cooperative_groups::this_grid().sync(); }
  __device__ static float subtract_mean(float x, float2 mean) { return (x - mean.x) - mean.y; }

  // Sums term(i) for i = first, first + step, ... < end. The terms of a batch are all loaded before any is added.
  template <class Term> __device__ __forceinline__ static double sum_strided(int first, int end, int step, Term term) {
    double total = 0;
#pragma unroll 1
    for (; first < end; first += kLoadBatchSize * step) {
      decltype(term(0)) terms[kLoadBatchSize];
      decltype(term(0)) sum = 0;
#pragma unroll
      for (int i = 0; i < kLoadBatchSize; ++i) terms[i] = term(min(first + i * step, end - 1));
#pragma unroll
      for (int i = 0; i < kLoadBatchSize; ++i) sum += first + i * step < end ? terms[i] : 0;
      total += sum;
    }
    return total;
  }

  // Runs on one block.
  __device__ __forceinline__ float dot(const float* a, const float* b) const {
    return block_sum<float>(sum_strided(threadIdx.x, d_, kThreads, [&](int i) { return a[i] * b[i]; }),
                            get_shared().float_staging);
  }

  template <class Body> __device__ __forceinline__ void for_each_column(Body body) const {
    for (int column = get_first_row(); column < d_; column += get_row_step()) body(column);
    sync_grid();
  }

  // Calls write(column, the sum of term(column)(x[row, column], row) over the source rows). A block takes 32
  // columns at a time, and its warps partition the rows.
  template <class Term, class Write> __device__ __forceinline__ void sum_columns(Term term, Write write) const {
    auto& warp_sums = get_shared().warp_sums;
    for (int first = 32 * blockIdx.x; first < d_; first += 32 * gridDim.x) {
      const int column = min(first + lane_id(), d_ - 1);
      const auto column_term = term(column);
      warp_sums[warp_id()][lane_id()] = dispatch_elements(rows_.x, [&](const auto* x) {
        return sum_strided(warp_id(), n_, kWarps, [&](int row) {
          const auto value = column_term(float(x[int64_t(row) * d_ + column]), row);
          return rows_.groups[row] == kSource ? value : 0;
        });
      });
      __syncthreads();
      if (warp_id() == 0 && first + lane_id() < d_) {
        double total = 0;
        for (int warp = 0; warp < kWarps; ++warp) total += warp_sums[warp][lane_id()];
        write(column, total);
      }
      __syncthreads();
    }
    sync_grid();
  }

  __device__ __forceinline__ void multiply(int k, float beta, bool is_probing) {
    const float* q = get_vector(k - 1);
    const float* previous = get_vector(max(k - 2, 0));
    const float probe_weight = is_probing ? get_shared().ritz_check.coupling * dot(plan_.saved_vector, q) : 0.f;
    const double weight = double(get_shared().scale) / max(rows_.counts[kSource], 1);
    for (int row = get_first_row() / 32; row < n_; row += get_row_step() / 32) {
      const int end = rows_.groups[row] == kSource ? d_ : 0;
      const double row_product = warp_sum(dispatch_elements(rows_.x, [&](const auto* x) {
        x += int64_t(row) * d_;
        return sum_strided(lane_id(), end, 32,
                           [&](int column) { return subtract_mean(x[column], plan_.means[column]) * q[column]; });
      }));
      if (lane_id() == 0) plan_.row_products[row] = weight * row_product;
    }
    sync_grid();
    sum_columns(
        [&](int column) {
          return [mean = plan_.means[column], row_products = plan_.row_products](float x, int row) {
            return subtract_mean(x, mean) * row_products[row];
          };
        },
        [&](int column, double sum) {
          get_vector(k)[column] =
              float(sum) - beta * previous[column] + (is_probing ? probe_weight * plan_.saved_vector[column] : 0.f);
        });
    ++product_count;
  }

  const EigenProblem& problem_;
  const Rows& rows_;
  const RowsEigenPlan& plan_;
  const int n_, d_;
};

__global__ void __launch_bounds__(kThreads, 1)
    rows_eigen_kernel(const __grid_constant__ EigenProblem problem, const __grid_constant__ Rows rows) {
  RowsSpace space(problem, rows);
  const EigenStatus status = Lanczos(problem, space, problem.matrix.d).iterate();
  if (blockIdx.x == 0) problem.write_status(status, problem.matrix.d, space.product_count);
}

}  // namespace

RowsEigenPlan::RowsEigenPlan(const View& x, int m, Workspace& workspace)
    : m(m),
      blocks(std::min(get_device_attribute(cudaDevAttrMultiProcessorCount), kTargetBlocks)),
      basis(workspace.take<float>(kMaxBasisSize * x.cols)),
      saved_vector(workspace.take<float>(x.cols)),
      variances(workspace.take<float>(x.cols)),
      row_products(workspace.take<float>(x.rows)),
      overlaps(workspace.take<float>(kMaxBasisSize)),
      ritz(workspace.take<float>(blocks * count_ritz_floats(m))),
      means(workspace.take<float2>(x.cols)),
      columns(workspace.take<int>(x.cols)) {}

void compute_top_eigenpairs(const RowsEigenPlan& plan, const View& x, const uint8_t* groups, const int* counts,
                            const Eigenpairs& pairs, Context& context) {
  EigenProblem problem{{int(x.cols), 0, true}, pairs, plan.m};
  problem.matrix.columns = plan.columns;
  launch<Blocks::kCooperative>(rows_eigen_kernel, plan.blocks, kThreads, sizeof(RowsShared), context, problem,
                               Rows{x, groups, counts, plan});
}

}  // namespace pft3a::cuda
