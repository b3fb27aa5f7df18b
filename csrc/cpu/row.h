// The sum of two dense rows.
#pragma once

#include "common/softmax.h"
#include "cpu/dispatch.h"

#ifdef CP_AVX2
#include <immintrin.h>
#endif

namespace cp {

struct PlainSum {
  CP_INLINE float operator()(float total, float block) const { return total + block; }
};

// One term of a merged row.
struct Share {
  float weight;
  uint32_t kept;  // all bits, or none for an empty term

  CP_INLINE float of(float x) const { return bit_cast<float>(bit_cast<uint32_t>(x) & kept) * weight; }
};

struct SoftmaxSum {
  Share share, block_share;

  CP_INLINE float operator()(float out, float block_out) const { return share.of(out) + block_share.of(block_out); }
};

struct PortableRow {
  template <typename Sum, typename Total, typename Block, typename Result>
  static CP_INLINE void add(Sum sum, const Total* total, const Block* block, Result* result, int64_t dim) {
#pragma omp simd simdlen(16)
    for (int64_t i = 0; i < dim; ++i) narrow(sum(widen(total[i]), widen(block[i])), result[i]);
  }
};

#ifdef CP_AVX2
// For fp16 and fp32, with the processor's conversions, which compilers do not vectorise into. Done in arithmetic,
// they cost more than the memory traffic does.
struct F16cRow {
  static constexpr int kLanes = 8;

  template <typename Sum, typename Total, typename Block, typename Result>
  CP_AVX2 static void add(Sum sum, const Total* total, const Block* block, Result* result, int64_t dim) {
    int64_t done = 0;
    for (; done + kLanes <= dim; done += kLanes) store(of(sum, load(total + done), load(block + done)), result + done);
    for (; done < dim; ++done) narrow(sum(widen(total[done]), widen(block[done])), result[done]);
  }

  CP_AVX2 static __m256 of(PlainSum, __m256 total, __m256 block) { return total + block; }

  CP_AVX2 static __m256 of(SoftmaxSum sum, __m256 out, __m256 block_out) {
    return of(sum.share, out) + of(sum.block_share, block_out);
  }

  CP_AVX2 static __m256 of(Share share, __m256 x) {
    return _mm256_and_ps(x, _mm256_castsi256_ps(_mm256_set1_epi32(int(share.kept)))) * _mm256_set1_ps(share.weight);
  }

  CP_AVX2 static __m256 load(const float* from) { return _mm256_loadu_ps(from); }

  CP_AVX2 static __m256 load(const Float16* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }

  CP_AVX2 static void store(__m256 lanes, float* to) { _mm256_storeu_ps(to, lanes); }

  CP_AVX2 static void store(__m256 lanes, Float16* to) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT));
  }
};
#endif

}  // namespace cp
