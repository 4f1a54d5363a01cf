// The vector layer's integer half: dot products of bytes, four to a lane.
#pragma once

#include "vec.h"

using Shorts = int16_t __attribute__((vector_size(4 * LANES)));

// Without VNNI, products are added in pairs in 16 bits. Nothing overflows there as long as the two
// x of a pair, and their sum, stay within this.
constexpr int X_LIMIT = 128;

INLINE void store_low_bytes(int8_t* to, Bits v) {
#if VECTOR_BITS == 512 && defined(__AVX512BW__)  // GCC would move them one by one.
  __m128i bytes = _mm512_cvtepi32_epi8((__m512i)v);
#elif VECTOR_BITS == 256
  auto halves = (Bits)_mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  uint32_t bytes[] = {halves[0], halves[4]};
#else
  using Bytes = int8_t __attribute__((vector_size(LANES)));
  auto bytes = __builtin_convertvector(v, Bytes);
#endif
  std::memcpy(to, &bytes, sizeof bytes);
}

// Widens LANES bytes, signed or not.
template <class Byte>
INLINE Ints load_bytes(const Byte* from) {
  [[maybe_unused]] constexpr bool SIGNED = Byte(-1) < 0;
#if VECTOR_BITS == 512 && defined(__AVX512BW__)
  auto bytes = read<__m128i>(from);
  return (Ints)(SIGNED ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif VECTOR_BITS == 256
  auto bytes = _mm_cvtsi64_si128(read<int64_t>(from));
  return (Ints)(SIGNED ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  Ints lanes = {};
  UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = from[i];
  return lanes;
#endif
}

// Repeats 16 bytes over a vector, with `bias` added to each, as `look_up` takes them.
INLINE Bits spread_table(const int8_t* table, uint8_t bias) {
  using Bytes = uint8_t __attribute__((vector_size(4 * LANES)));
  Bits words = {};
  UNROLLED for (int i = 0; i < LANES; i++) words[i] = read<uint32_t>(table + i % 4 * 4);
  return (Bits)((Bytes)words + bias);
}

// Replaces each byte, which is less than 16, by its entry in `table`.
INLINE Bits look_up(Bits table, Bits indices) {
  using Bytes [[maybe_unused]] = uint8_t __attribute__((vector_size(4 * LANES)));
#if VECTOR_BITS == 512 && defined(__AVX512BW__)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif VECTOR_BITS == 256
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif VECTOR_BITS == 128 && !defined(__clang__)
  return (Bits)__builtin_shuffle((Bytes)table, (Bytes)indices);
#else
  auto bytes = (Bytes)indices;
  for (int i = 0; i < 4 * LANES; i++) bytes[i] = ((Bytes)table)[bytes[i]];
  return (Bits)bytes;
#endif
}

INLINE Bits splat_quad(const int8_t* x) { return Bits{} + read<uint32_t>(x); }

// How many rows of x meet how many panels at once, when there are many rows.
struct TileShape {
  int rows, panels;
};

#if (VECTOR_BITS == 512 && defined(__AVX512VNNI__)) || (VECTOR_BITS == 256 && defined(__AVXVNNI__))

INLINE Ints add_quads(Ints sums, Bits codes, Bits x) {
#if VECTOR_BITS == 512 && defined(__AVX512BW__)  // GCC would copy the sums around the intrinsic.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
  return sums;
#elif VECTOR_BITS == 512
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
#else
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
#endif
}

constexpr int longest_run(int) { return 8; }  // Sums of 32 bits have room for a whole block.

// A row and a panel need a register for their dot product and one for their sum. The rest hold the
// panels' codes and one quad of x.
constexpr TileShape choose_tile(int) { return {3, VECTOR_BITS == 512 ? 4 : 2}; }

// Adds to sums[r][p] the products of COUNT quads: `codes(p, q)`, which are unsigned, by `x(r, q)`.
// RUN is what `longest_run` gives for the codes.
template <int RUN, int COUNT, int ROWS, int PANELS, class Codes, class X>
INLINE void add_dots(Ints (&sums)[ROWS][PANELS], Codes codes, X x) {
  if constexpr (ROWS * PANELS == 1) {
    Ints chains[2] = {sums[0][0]};  // two, since each link has to wait for the one before
    UNROLLED for (int q = 0; q < COUNT; q++)
      chains[q % 2] = add_quads(chains[q % 2], codes(0, q), x(0, q));
    sums[0][0] = chains[0] + chains[1];
    return;
  }
  UNROLLED for (int q = 0; q < COUNT; q++) {
    Bits quads[PANELS];
    UNROLLED for (int p = 0; p < PANELS; p++) quads[p] = codes(p, q);
    UNROLLED for (int r = 0; r < ROWS; r++) {
      UNROLLED for (int p = 0; p < PANELS; p++)
        sums[r][p] = add_quads(sums[r][p], quads[p], x(r, q));
    }
  }
}

#else

INLINE Shorts multiply_pairs(Bits codes, Bits x) {
#if VECTOR_BITS == 512 && defined(__AVX512BW__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#elif VECTOR_BITS == 256
  return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#else
  Shorts even = (Shorts)(codes & 0xff00ff), odd = (Shorts)(codes >> 8 & 0xff00ff);
  return even * ((Shorts)(x << 8) >> 8) + odd * ((Shorts)x >> 8);
#endif
}

INLINE Ints add_pairs(Shorts pairs) {
#if VECTOR_BITS == 512 && defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
#elif VECTOR_BITS == 256
  return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#else
  return ((Ints)((Bits)pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
}

// How many quads of codes of so many bits can be added up in 16 bits.
constexpr int longest_run(int bits) { return std::min(8, (1 << (15 - bits)) / X_LIMIT); }

// With AVX2, broadcasting a quad of x costs as much as multiplying it, so panels share that.
constexpr TileShape choose_tile(int run) { return run > 1 ? TileShape{2, 4} : TileShape{2, 2}; }

template <int RUN, int COUNT, int ROWS, int PANELS, class Codes, class X>
INLINE void add_dots(Ints (&sums)[ROWS][PANELS], Codes codes, X x) {
  UNROLLED for (int run = 0; run < COUNT; run += RUN) {
    Shorts pairs[ROWS][PANELS] = {};
    UNROLLED for (int q = run; q < std::min(run + RUN, COUNT); q++) {
      UNROLLED for (int p = 0; p < PANELS; p++) {
        UNROLLED for (int r = 0; r < ROWS; r++) {
          pairs[r][p] += multiply_pairs(codes(p, q), x(r, q));
#if VECTOR_BITS == 256  // GCC would multiply everything first, and run out of registers.
          if constexpr (PANELS > 1) asm("" : "+x"(pairs[r][p]));
#endif
        }
      }
    }
    UNROLLED for (int p = 0; p < PANELS; p++) {
      UNROLLED for (int r = 0; r < ROWS; r++) {
        sums[r][p] += add_pairs(pairs[r][p]);
#if VECTOR_BITS == 256  // as above
        if constexpr (RUN < COUNT) asm("" : "+x"(sums[r][p]));
#endif
      }
    }
  }
}

#endif
