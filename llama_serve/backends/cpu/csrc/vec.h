// The thin vector layer: with dot.h, the only file that names a processor's instructions.
// Kernels add up in fp32. ELEMENT, set by the build, is the type of weights and the KV cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#if defined(__AVX512F__)
#define VECTOR_BITS 512
#else
#define VECTOR_BITS 256
#endif
#else
#define VECTOR_BITS 128
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 32")

constexpr int LANES = VECTOR_BITS / 32;
// A tile keeps two vectors of sums per row, and needs four more registers to work with.
#if VECTOR_BITS == 512 || defined(__aarch64__)
constexpr int TILE_ROWS = 12;
#else
constexpr int TILE_ROWS = 6;
#endif

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));

struct bfloat16 {
  uint16_t bits;
};
struct float16 {
  uint16_t bits;
};
using float32 = float;
using Element = ELEMENT;

template <class To>
INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec abs(Vec v) { return (Vec)((Bits)v & 0x7fffffff); }
INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

INLINE Vec multiply_add(Vec sums, const float* x, Vec weights) { return sums + *x * weights; }

// AMD's Zen 4 and later, known by SSE4a, multiply couples of bf16 as fast as single fp32.
#if VECTOR_BITS == 512 && defined(__AVX512BF16__) && defined(__SSE4A__)
#define HAS_BF16_DOT
constexpr bool IS_LATE_ZEN = true;
INLINE Vec couple_up(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }
INLINE Vec multiply_add(Vec sums, const float* couple, Bits couples) {
  return _mm512_dpbf16_ps(sums, (__m512bh)couples, (__m512bh)(Bits{} + read<uint32_t>(couple)));
}
#else
constexpr bool IS_LATE_ZEN = false;
#endif

INLINE Bits load_halves(const void* from) {
#if VECTOR_BITS == 512
  return (Bits)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif VECTOR_BITS == 256
  return (Bits)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Halves>(from), Bits);
#endif
}

INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE Vec load(const bfloat16* from) { return (Vec)(load_halves(from) << 16); }
INLINE Vec load(const float16* from) {
#if VECTOR_BITS == 512
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif VECTOR_BITS == 256
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  Bits bits = load_halves(from);  // The product moves the exponent's bias from 15 to 127.
  Bits not_finite = (Bits)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | not_finite) * 0x1p112f;
#endif
}

// The ragged end of a row: `count` may be less than LANES, or more.
INLINE Vec load(const float* from, int64_t count, float filler = 0) {
  if (count >= LANES) return load(from);
  Vec v = splat(filler);
  for (int i = 0; i < count; i++) v[i] = from[i];
  return v;
}
INLINE void store(float* to, Vec v, int64_t count) {
  if (count >= LANES) return store(to, v);
  for (int i = 0; i < count; i++) to[i] = v[i];
}

// Loads after stores: where speculative store bypass is off, as a hypervisor or sandbox may set it,
// a load waits for all the stores before it. A loop that loads, computes and stores then runs at
// the latency of its body. So inner loops keep their sums in registers, and this one stores
// `compute(i)` at `place(i)`, for each vector of `count` floats, only after computing several.
template <class Compute, class Place>
INLINE void map_vectors(int64_t count, Compute compute, Place place) {
  constexpr int TOGETHER = 4;
  int64_t i = 0;
  for (; i + TOGETHER * LANES <= count; i += TOGETHER * LANES) {
    Vec results[TOGETHER];
    UNROLLED for (int j = 0; j < TOGETHER; j++) results[j] = compute(i + j * LANES, LANES);
    UNROLLED for (int j = 0; j < TOGETHER; j++) store(place(i + j * LANES), results[j]);
  }
  for (; i < count; i += LANES) store(place(i), compute(i, count - i), count - i);
}
// The same for results that lie in a row. `compute` also gets how many floats are left, or LANES.
template <class Compute>
INLINE void map_vectors(float* to, int64_t count, Compute compute) {
  map_vectors(count, compute, [=](int64_t i) { return to + i; });
}

INLINE float widen(float x) { return x; }
template <class Half>
INLINE float widen(Half x) {
  Half lanes[LANES] = {x};
  return load(lanes)[0];
}

// Rounding is to nearest, ties to even, as torch's is.
INLINE void narrow(float* to, float x) { *to = x; }
INLINE void narrow(bfloat16* to, float x) {
  uint32_t bits = read<uint32_t>(&x);
  to->bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE void narrow(float16* to, float x) {
  x = x > 65504 ? 65504 : x < -65504 ? -65504 : x;
#if VECTOR_BITS > 128
  to->bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
  x *= 0x1p-112f;
  uint32_t bits = read<uint32_t>(&x);
  to->bits = (bits >> 16 & 0x8000) | ((bits + 0xfff + (bits >> 13 & 1)) >> 13 & 0x7fff);
#endif
}

INLINE Ints lane_indices() {
  Ints indices = {};
  for (int i = 0; i < LANES; i++) indices[i] = i;
  return indices;
}

// Exchanges each lane with the one `distance` away, a power of two.
INLINE Vec swap_lanes(Vec v, int distance) {
#if defined(__clang__)
  Vec swapped = {};
  UNROLLED for (int i = 0; i < LANES; i++) swapped[i] = v[i ^ distance];
  return swapped;
#else  // From that loop, GCC would move the lanes one by one when it tunes for Intel.
  return __builtin_shuffle(v, lane_indices() ^ distance);
#endif
}

// Each round swaps the off-diagonal quarters of squares of twice its `distance`.
INLINE void transpose(Vec (&rows)[LANES]) {
  UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
    Ints is_right = (lane_indices() & distance) != 0;
    UNROLLED for (int i = 0; i < LANES; i++) {
      if (i & distance) continue;
      Vec upper = rows[i], lower = rows[i + distance];
      rows[i] = is_right ? swap_lanes(lower, distance) : upper;
      rows[i + distance] = is_right ? lower : swap_lanes(upper, distance);
    }
  }
}

// Combines the lanes pairwise, halving their number each round.
template <class Combine>
INLINE float reduce(Vec v, Combine combine) {
  UNROLLED for (int half = LANES / 2; half > 0; half /= 2) v = combine(v, swap_lanes(v, half));
  return v[0];
}
INLINE float sum_of(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return a + b; });
}
INLINE float max_of(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return max(a, b); });
}

constexpr float ROUNDER = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.

// e^x = 2^n * e^r, with |r| <= ln(2) / 2. For x <= 88; exactly 0 below -87 and 1 at 0.
INLINE Vec exp(Vec x) {
  Vec shifted = x * 1.44269504f + ROUNDER;
  Vec n = shifted - ROUNDER;
  Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, to lose no digits
  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
  return x < -87.f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

// NaN stays NaN.
INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-max(splat(-88), x))); }
INLINE float sigmoid(float x) { return sigmoid(splat(x))[0]; }

INLINE float dot(const float* a, const float* b, int64_t count) {
  Vec sums = {};
  for (int64_t i = 0; i < count; i += LANES)
    sums += load(a + i, count - i) * load(b + i, count - i);
  return sum_of(sums);
}

INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}
