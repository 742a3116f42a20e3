#include "cpu/rows.h"

#include <sys/mman.h>

#include "common/half.h"

namespace pft3a::PFT3A_ISA {
namespace {

template <class From, class To> void convert(const From* __restrict input, int64_t count, To* __restrict output) {
  int64_t i = 0;
#ifdef __F16C__
  for (; std::is_same_v<From, Float16> && i + 8 <= count; i += 8)
    _mm256_storeu_ps((float*)(output + i), _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(input + i))));
  for (; std::is_same_v<To, Float16> && i + 8 <= count; i += 8)
    _mm_storeu_si128((__m128i*)(output + i), _mm256_cvtps_ph(_mm256_loadu_ps((const float*)(input + i)), 0));
#endif
  for (; i < count; ++i) output[i] = To(input[i]);
}

}  // namespace

void convert_to_float(const View& input, int64_t first, int64_t count, float* output) {
  if (input.dtype == DType::kFloat16) return convert(input.as<Float16>() + first, count, output);
  convert(input.as<BFloat16>() + first, count, output);
}

void convert_from_float(const float* input, int64_t count, const View& output, int64_t first) {
  if (output.dtype == DType::kFloat16) return convert(input, count, output.as<Float16>() + first);
  convert(input, count, output.as<BFloat16>() + first);
}

RowSets::RowSets(const View& view, Context& context) : groups(view.as<uint8_t>()) {
  const int32_t n = view.rows;
  int32_t* source_rows = context.scratch<int32_t>(2 * n);
  int32_t* target_rows = source_rows + n;
  int64_t source_count = 0;
  int64_t target_count = 0;
  for (int32_t row = 0; row < n; ++row) {
    target_rows[target_count] = row;
    source_rows[source_count] = row;
    source_count += groups[row] == kSource;
    target_count += groups[row] == kTarget;
  }
  source = {source_rows, source_count};
  target = {target_rows, target_count};
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int kHugePage = 1 << 21;
  const uintptr_t first = round_up(uintptr_t(data), kHugePage);
  const uintptr_t end = (uintptr_t(data) + bytes) / kHugePage * kHugePage;
  if (bytes >= 2 * kHugePage)
    madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // a failure is harmless
#endif
}

}  // namespace pft3a::PFT3A_ISA
