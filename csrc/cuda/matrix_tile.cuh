// The product of the scaled matrix with a vector, by one block or by several.
#pragma once
#include <cooperative_groups.h>

#include "cuda/eigen_problem.cuh"

namespace pft3a::cuda {

// Only this product is partitioned. Every block repeats all other work bit for bit, so all take the same branches.
constexpr int kSolverBlocks = 8;

// One thread's part of a matrix padded to D x D. Eight lanes share kRows rows, each taking every eighth float4. Up to
// 192 values are in registers and the rest, a quarter of a single block's 256 x 256, in shared memory. At D = 1024
// nothing is cached: every product reloads the matrix.
template <int D, int BLOCKS> class MatrixTile {
 public:
  static constexpr int kRows = D / BLOCKS / 32;
  static constexpr int kFloat4PerRow = D / 32;
  static constexpr bool kIsStreamed = D > 512;
  static constexpr int kRegisterRows = kRows * kFloat4PerRow <= 48 ? kRows : 48 / kFloat4PerRow;
  static constexpr int kSharedFloat4Count = kIsStreamed ? 0 : (kRows - kRegisterRows) * kFloat4PerRow * kThreads;

  __device__ static int get_result_row() { return get_first_row() + threadIdx.x % 8 * kRows / 8; }
  __device__ static bool is_result_writer() { return threadIdx.x % (8 / kRows) == 0; }

  __device__ __forceinline__ MatrixTile(const CompactMatrix& matrix, int size, float4* shared)
      : entries_(matrix.entries), stride_(matrix.stride), size_(size), shared_(shared) {
    if constexpr (!kIsStreamed) {
#pragma unroll
      for (int r = kRows - 1; r >= 0; --r)
#pragma unroll
        for (int c = 0; c < kFloat4PerRow; ++c) get_cached(r, c) = load_entry(r, c);
    }
  }

  // Scales the matrix, and returns the squared norm of row get_result_row().
  __device__ __forceinline__ float scale_by(float scale) {
    scale_ = scale;
    return compute_row_dot([&](int r, int c) {
      if constexpr (!kIsStreamed) get_cached(r, c) = apply_scale(get_cached(r, c));
      const float4 m = get_entry(r, c);
      return Pair{m, m};
    });
  }

  // Returns entry get_result_row() of the product with `x`.
  __device__ __forceinline__ float multiply(const float* x) {
    return compute_row_dot([&](int r, int c) {
      return Pair{get_entry(r, c), reinterpret_cast<const float4*>(x)[8 * c + threadIdx.x % 8]};
    });
  }

 private:
  struct Pair {
    float4 a, b;
  };

  __device__ static int get_first_row() { return ((BLOCKS > 1 ? blockIdx.x * 32 : 0) + threadIdx.x / 8) * kRows; }

  __device__ __forceinline__ float4 load_entry(int r, int c) const {
    const int row = get_first_row() + r;
    const int column = 32 * c + threadIdx.x % 8 * 4;
    return row < size_ && column < size_ ? *reinterpret_cast<const float4*>(entries_ + row * stride_ + column)
                                         : float4{};
  }

  __device__ __forceinline__ float4& get_cached(int r, int c) {
    return r < kRegisterRows ? registers_[r][c]
                             : shared_[((r - kRegisterRows) * kFloat4PerRow + c) * kThreads + threadIdx.x];
  }

  __device__ float4 apply_scale(float4 m) const { return {scale_ * m.x, scale_ * m.y, scale_ * m.z, scale_ * m.w}; }
  __device__ __forceinline__ float4 get_entry(int r, int c) {
    return kIsStreamed ? apply_scale(load_entry(r, c)) : get_cached(r, c);
  }

  template <class Factors> __device__ __forceinline__ float compute_row_dot(Factors factors) {
    float sums[kRows] = {};
#pragma unroll(kIsStreamed ? 8 : kFloat4PerRow)
    for (int c = 0; c < kFloat4PerRow; ++c) {
      // Skips trailing padding. A test at every column would keep the loads from overlapping.
      if (D >= 256 && (8 * c == 5 * kFloat4PerRow || 8 * c == 6 * kFloat4PerRow) && size_ <= 32 * c) break;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto [a, b] = factors(r, c);
        sums[r] = fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sums[r]))));
      }
    }
    return warp_sum_each<8>(sums);
  }

  const float* entries_;
  int stride_, size_;
  float scale_;
  float4* shared_;
  float4 registers_[kRegisterRows][kFloat4PerRow];
};

// All-gathers the entries of a product, so that every warp of every block holds the whole vector. Double-buffered,
// because a fast block may send the next product while a slow block still reads this one.
template <int D, int BLOCKS> struct ProductExchange {
  using Tile = MatrixTile<D, BLOCKS>;
  float rows[2][D];
  unsigned long long barriers[2];  // a cluster's mbarriers

  __device__ __forceinline__ WarpVector<D> all_gather(const EigenProblem& problem, float value, int round) {
    float* buffer = rows[round & 1];
    if (is_in_cluster(problem)) {
      send_to_cluster(buffer + Tile::get_result_row(), value, round);
    } else if constexpr (BLOCKS == 1) {
      if (Tile::is_result_writer()) buffer[Tile::get_result_row()] = value;
      __syncthreads();
    } else {
      buffer = problem.scratch + (round & 1) * D;
      if (Tile::is_result_writer()) buffer[Tile::get_result_row()] = value;
      cooperative_groups::this_grid().sync();
    }
    return WarpVector<D>::load(buffer);
  }

  __device__ static bool is_in_cluster(const EigenProblem& problem) {
    return kHasClusters && BLOCKS > 1 && D <= 512 && problem.is_clustered;
  }

  // The 8 / kRows lanes that hold a row partition the 8 peers.
  __device__ static int get_peer_rank(int r) { return (threadIdx.x * Tile::kRows + r) % kSolverBlocks; }

#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1000
  static constexpr bool kHasClusters = true;
  __device__ static unsigned get_shared_address(const void* shared) {
    return unsigned(__cvta_generic_to_shared(shared));
  }

  __device__ __forceinline__ void open(const EigenProblem& problem) {
    if (!is_in_cluster(problem)) return;
    if (threadIdx.x < 2)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(get_shared_address(&barriers[threadIdx.x]))
                   : "memory");
    cooperative_groups::this_cluster().sync();
  }

  // No block may exit while stores to or from it are in flight.
  __device__ __forceinline__ void close(const EigenProblem& problem) {
    if (is_in_cluster(problem)) cooperative_groups::this_cluster().sync();
  }

  // Stores `value` in each peer's shared memory, whose mbarrier counts the bytes, then waits on this block's mbarrier.
  __device__ __forceinline__ void send_to_cluster(float* slot, float value, int round) {
    const unsigned barrier = get_shared_address(&barriers[round & 1]);
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r)
      asm volatile(
          "{ .reg .b32 slot, bar; mapa.shared::cluster.u32 slot, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [slot], %3, [bar]; }" ::"r"(
              get_shared_address(slot)),
          "r"(barrier), "r"(get_peer_rank(r)), "f"(value)
          : "memory");
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(4 * D) : "memory");
    for (int is_done = 0, attempt_count = 0; !is_done; ++attempt_count) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; "
          "}"
          : "=r"(is_done)
          : "r"(barrier), "r"(round >> 1 & 1)
          : "memory");
      if (attempt_count > 1 << 24) __trap();
    }
  }
#else
  __device__ void open(const EigenProblem&) {}
  __device__ void close(const EigenProblem&) {}
#ifdef __CUDACC__
  static constexpr bool kHasClusters = false;
  __device__ void send_to_cluster(float*, float, int) {}
#else
  static constexpr bool kHasClusters = true;
  void send_to_cluster(float* slot, float value, int) {
    for (int r = 0; r < Tile::kRows; ++r) emulation::store_in_peer(slot, get_peer_rank(r), value);
    emulation::sync_grid({});
  }
#endif
#endif
};

}  // namespace pft3a::cuda
