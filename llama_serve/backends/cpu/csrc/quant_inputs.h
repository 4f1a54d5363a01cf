// The x of a product with a quantized matrix, in blocks of UNIT inputs: rounded to bytes, or exact.
//
// Both kinds add one block's products to a tile of sums in registers. The tile's rows of x lie
// CHUNK blocks apart. `weights(p)` is panel p's block, either as stored or Unpacked. Each sum runs
// in the same order whatever the tile, so a token's result does not depend on its step's others.
#pragma once

#include <type_traits>

#include "quant_blocks.h"
#include "threads.h"
#include "tile.h"

#define EACH_PANEL(p) UNROLLED for (int p = 0; p < PANELS; p++)

// A block as it is stored, which is unpacked as it is read.
template <class Block>
struct Stored {
  const Block& block;
  const Shared& shared;

  INLINE Bits quad(int q) const { return block.quad(q, shared); }
  INLINE Vec scale(int group) const { return block.scale(group, shared); }
  INLINE Vec offset(int group) const { return block.offset(group, shared); }
  INLINE Vec weight(int input) const { return block.weight(input, shared); }
};

// UNIT inputs of one row, rounded to bytes.
template <int GROUPS, bool OFFSETS, int RUN>  // RUN is that of `add_dots`.
struct Rounded {
  static constexpr int SPAN = UNIT / GROUPS, CHUNK = 8;
  static constexpr TileShape TILE = choose_tile(RUN);

  int8_t codes[UNIT];
  float scale;
  // For each group, what the sum of x adds to a product: per unit of offset, or for the zero code.
  std::conditional_t<OFFSETS, float, int32_t> terms[GROUPS];

  struct Unpacked {
    Bits quads[QUADS];
    Vec factors[GROUPS << OFFSETS];

    template <class Block>
    static INLINE Unpacked of(Stored<Block> stored) {
      Unpacked all;
      UNROLLED for (int q = 0; q < QUADS; q++) all.quads[q] = stored.quad(q);
      UNROLLED for (int g = 0; g < GROUPS; g++) {
        all.factors[g] = stored.scale(g);
        if constexpr (OFFSETS) all.factors[GROUPS + g] = stored.offset(g);
      }
      return all;
    }
    INLINE Bits quad(int q) const { return quads[q]; }
    INLINE Vec scale(int group) const { return factors[group]; }
    INLINE Vec offset(int group) const { return factors[GROUPS + group]; }
  };

  INLINE void set(const Vec* x, int zero) {
    Vec peaks = splat(1e-30f);
    UNROLLED for (int i = 0; i < UNIT / LANES; i++)
      peaks = max(peaks, max(abs(x[i]), abs(x[i] + swap_lanes(x[i], 1))));
    float step = max_of(peaks) * (1.f / (X_LIMIT - 1));  // Rounding may add 1 to a pair.
    float inverse = 1 / step;
    UNROLLED for (int g = 0; g < GROUPS; g++) {
      Vec sums = {};
      UNROLLED for (int i = g * SPAN; i < (g + 1) * SPAN; i += LANES) {
        Vec shifted = x[i / LANES] * inverse + ROUNDER;
        store_low_bytes(codes + i, (Bits)shifted);
        sums += shifted - ROUNDER;
      }
      float sum = sum_of(sums);
      if (sum != sum) step = sum, sum = 0;  // NaN must reach the logits, where it is noticed.
      terms[g] = OFFSETS ? sum * step : sum * -zero;
    }
    scale = step;
  }

  template <int ROWS, int PANELS, class Weights>
  static INLINE void multiply(Vec (&sums)[ROWS][PANELS], const Rounded* x, Weights weights) {
    UNROLLED for (int g = 0; g < GROUPS; g++) {
      Ints dots[ROWS][PANELS] = {};
      if constexpr (!OFFSETS) EACH_ROW(r) EACH_PANEL(p) dots[r][p] += x[r * CHUNK].terms[g];
      add_dots<RUN, SPAN / 4>(
          dots, [&](int p, int q) INLINED { return weights(p).quad(g * SPAN / 4 + q); },
          [&](int r, int q) INLINED { return splat_quad(x[r * CHUNK].codes + g * SPAN + 4 * q); });
      EACH_PANEL(p) EACH_ROW(r) {
        const Rounded& row = x[r * CHUNK];
        if constexpr (OFFSETS) sums[r][p] += weights(p).offset(g) * row.terms[g];
        Vec scale = weights(p).scale(g) * row.scale;
        sums[r][p] += __builtin_convertvector(dots[r][p], Vec) * scale;
      }
    }
  }
};

// For float32, which promises to round nothing, and for FP8, whose levels fit in no byte.
struct Exact {
  static constexpr int CHUNK = 4;
  static constexpr TileShape TILE = {TILE_ROWS / 3, 2};

  float values[UNIT];

  struct Unpacked {
    Vec weights[UNIT];

    template <class Block>
    static INLINE Unpacked of(Stored<Block> stored) {
      Unpacked all;
      UNROLLED for (int i = 0; i < UNIT; i++) all.weights[i] = stored.weight(i);
      return all;
    }
    INLINE Vec weight(int input) const { return weights[input]; }
  };

  INLINE void set(const Vec* x, int) { std::memcpy(values, x, sizeof values); }

  template <int ROWS, int PANELS, class Weights>
  static INLINE void multiply(Vec (&sums)[ROWS][PANELS], const Exact* x, Weights weights) {
    Vec chains[2][ROWS][PANELS] = {};  // two, since each link has to wait for the one before
    UNROLLED for (int i = 0; i < UNIT; i++) {
      EACH_PANEL(p) EACH_ROW(r)
        chains[i % 2][r][p] += weights(p).weight(i) * x[r * CHUNK].values[i];
    }
    EACH_PANEL(p) EACH_ROW(r) sums[r][p] += chains[0][r][p] + chains[1][r][p];
  }
};

template <class Block>
using InputOf =
    std::conditional_t<std::is_same_v<Element, float> || Block::CODING == E4M3, Exact,
                       Rounded<Block::GROUPS, Block::OFFSETS, longest_run(Block::LEVEL_BITS)>>;

// A band of rows is laid out [chunks][height][CHUNK]. This is where its first row has block k.
template <class X>
INLINE uint64_t place_in_band(uint64_t k, int height) {
  return k / X::CHUNK * X::CHUNK * height + k % X::CHUNK;
}

// Prepares one row of a band. Many formats share each copy of this.
template <class X>
NOINLINE void prepare_row(X* blocks, int height, int64_t depth, const float* row,
                          const int32_t* order, int zero) {
  constexpr int TOGETHER = 4, VECTORS = UNIT / LANES;  // See "Loads after stores" in vec.h.
  static_assert(X::CHUNK % TOGETHER == 0);
  thread_local std::vector<float> buffer;
  if (order) {
    float* chosen = reserve(buffer, depth * UNIT);
    for (int64_t i = 0; i < depth * UNIT; i++) chosen[i] = row[order[i]];
    row = chosen;
  }
  for (int64_t k = 0; k < depth; k += TOGETHER) {
    Vec x[TOGETHER][VECTORS];
    UNROLLED for (int b = 0; b < TOGETHER; b++) {
      const float* from = row + std::min(k + b, depth - 1) * UNIT;
      UNROLLED for (int i = 0; i < VECTORS; i++) x[b][i] = load(from + i * LANES);
    }
    X* to = blocks + place_in_band<X>(k, height);
    UNROLLED for (int b = 0; b < TOGETHER; b++) to[b].set(x[b], zero);
  }
}
