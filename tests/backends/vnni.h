// VNNI's one instruction as Intel's manual defines it, for processors that lack it.
#include <immintrin.h>

inline __m256i pretend_dpbusd(__m256i sums, __m256i a, __m256i b) {
  auto result = (__v8si)sums;
  for (int i = 0; i < 32; i++) result[i / 4] += ((__v32qu)a)[i] * ((__v32qs)b)[i];
  return (__m256i)result;
}
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 pretend_dpbusd
