// The inner loop of every product: a few rows of x times a panel of columns, held in registers.
// Each sum runs in the same order whatever the tile's height, so a token's result does not depend
// on which others share its step.
#pragma once

#include <type_traits>

#include "vec.h"

constexpr int PANEL = 2 * LANES;  // columns
constexpr int STRIP = 16;         // A tile's x is laid out [inputs / STRIP][rows][STRIP].

struct Pair {
  Vec low, high;
};  // one input's weights across a panel

// bf16 panels alternate between the two halves, so that one shift and one mask unpack them.
constexpr bool INTERLEAVED = std::is_same_v<Element, bfloat16>;

constexpr int place_in_panel(int column) {
  return INTERLEAVED ? column % LANES * 2 + column / LANES : column;
}

INLINE Pair load_panel_row(const Element* from) {
  if constexpr (!INTERLEAVED) return {load(from), load(from + LANES)};
  Bits bits = read<Bits>(from);
  return {(Vec)(bits << 16), (Vec)(bits & 0xffff0000)};
}

#define EACH_ROW(r) UNROLLED for (int r = 0; r < ROWS; r++)

template <int ROWS>
struct Tile {
  Vec low[ROWS], high[ROWS];

  INLINE Tile() {
    EACH_ROW(r) low[r] = high[r] = Vec{};
  }

  // Adds x[row][i] * weights(i) for the first `count` inputs of one strip.
  template <class Weights>
  INLINE void add_strip(const float* x, int count, Weights weights) {
#pragma GCC unroll 2
    for (int i = 0; i < count; i++) {
      auto w = weights(i);
      EACH_ROW(r) {
        low[r] = multiply_add(low[r], x + r * STRIP + i, w.low);
        high[r] = multiply_add(high[r], x + r * STRIP + i, w.high);
      }
    }
  }
};

// Copies row `r` of a tile into the layout above, padding its last strip with zeros.
INLINE void pack_row(float* tile, int rows, int r, const float* row, int64_t width) {
  for (int64_t i = 0; i < round_up(width, STRIP); i += LANES)
    store(tile + (i / STRIP * rows + r) * STRIP + i % STRIP, load(row + i, width - i));
}

// Where bf16 has dot products, a matrix and its x hold their inputs in couples. A couple is as wide
// as a float, and the loops count it as one input.
struct Couple {
  bfloat16 inputs[2];
};
struct CouplePair {
  Bits low, high;
};
INLINE CouplePair load_panel_row(const Couple* from) {
  return {read<Bits>(from), read<Bits>(from + LANES)};
}

#ifdef HAS_BF16_DOT
constexpr bool COUPLED = std::is_same_v<Element, bfloat16>;
INLINE void pack_couples(float* tile, int rows, int r, const float* row, int64_t width) {
  for (int64_t i = 0; i < width; i += 2 * STRIP)
    store(tile + (i / (2 * STRIP) * rows + r) * STRIP,
          couple_up(load(row + i, width - i), load(row + i + STRIP, width - i - STRIP)));
}
constexpr auto pack_inputs = COUPLED ? pack_couples : pack_row;
#else
constexpr bool COUPLED = false;
constexpr auto pack_inputs = pack_row;
#endif

template <int N>
using Constant = std::integral_constant<int, N>;

// A loop that is unrolled if its count is a constant, and otherwise not at all.
template <int COUNT, class Body>
INLINE void repeat(Constant<COUNT>, Body body) {
  UNROLLED for (int i = 0; i < COUNT; i++) body(i);
}
template <class Body>
INLINE void repeat(int count, Body body) {
#pragma GCC unroll 1
  for (int i = 0; i < count; i++) body(i);
}

// Calls `body` with `rows` as a compile-time constant.
template <int ROWS = TILE_ROWS, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == ROWS)
    body(Constant<ROWS>{});
  else if constexpr (ROWS > 1)
    with_rows<ROWS - 1>(rows, body);
}

// Divides rows into tiles of nearly equal height: 16 rows run faster as 8 + 8 than as 12 + 4.
struct Tiling {
  int64_t rows, count;
  explicit Tiling(int64_t rows) : rows(rows), count(ceil_div(rows, TILE_ROWS)) {}
  int64_t start(int64_t tile) const { return rows * tile / count; }
  int height(int64_t tile) const { return start(tile + 1) - start(tile); }
};
