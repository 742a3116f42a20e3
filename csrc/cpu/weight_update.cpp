// The weight update on the CPU.
#include <algorithm>
#include <numeric>

#include "common/kernels.h"

namespace pft3a::PFT3A_ISA {
namespace {

// Chunks have a fixed size, so that the norm does not depend on the thread count.
constexpr int64_t kChunkSize = 1 << 15;
constexpr int64_t kMinChunksPerThread = 4;

struct Chunk {
  const Weight* weight;
  int64_t begin, end;
};

template <class T> double sum_squares(const T* x, int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += double(RealOf<T>(x[i])) * double(RealOf<T>(x[i]));
  return sum;
}

}  // namespace

void run(const WeightUpdate& call, Context& context) {
  std::vector<Chunk> chunks;
  int64_t element_count = 0;
  for (const Weight& weight : call.weights) {
    for (int64_t begin = 0; begin < weight.value.size(); begin += kChunkSize)
      chunks.push_back({&weight, begin, std::min(begin + kChunkSize, weight.value.size())});
    element_count += weight.value.size();
  }
  const auto for_each_chunk = [&](auto body) {
    [[maybe_unused]] const bool is_parallel =
        context.threads > 1 && element_count >= 2 * kMinChunksPerThread * kChunkSize;
#pragma omp parallel for num_threads(context.threads) if (is_parallel)
    for (size_t i = 0; i < chunks.size(); ++i)
      dispatch_float_type<true>(chunks[i].weight->value.dtype, [&](auto zero) { body(zero, chunks[i], i); });
  };

  std::vector<double> squares(chunks.size());
  for_each_chunk([&](auto zero, const Chunk& chunk, size_t i) {
    squares[i] = sum_squares(chunk.weight->gradient.as<decltype(zero)>() + chunk.begin, chunk.end - chunk.begin);
  });
  const double squared_norm = std::accumulate(squares.begin(), squares.end(), 0.0);
  const UpdateRule& rule = call.rule;
  rule.update_counters(squared_norm);
  if (!rule.should_update(squared_norm)) return;
  for_each_chunk([&](auto zero, const Chunk& chunk, size_t) {
    using T = decltype(zero);
    const auto rate = RealOf<T>(rule.compute_clipped_rate(squared_norm));
    const auto pull = RealOf<T>(rule.pull);
    T* value = chunk.weight->value.as<T>();
    const T* gradient = chunk.weight->gradient.as<T>();
    const T* source = chunk.weight->source.as<T>();
    for (int64_t i = chunk.begin; i < chunk.end; ++i)
      value[i] = compute_updated_weight(value[i], gradient[i], source[i], rate, pull);
  });
}

}  // namespace pft3a::PFT3A_ISA
