// The inner loop of a quantized product of many rows. They share the unpacking: a chunk of blocks
// is unpacked into L1, and tiles of rows pass it. Many formats share each copy of this.
#pragma once

#include "quant_inputs.h"
#include "read_pattern.h"

// Fetches a later chunk of some neighbouring panels into L2, a few lines at a time.
template <int PANELS>
struct Lookahead {
  const void* first_panel;
  int64_t panel_bytes;
  int end, step, at = 0;  // in bytes

  INLINE void advance() {
    for (int stop = std::min(at + step, end); at < stop; at += 64)
      EACH_PANEL(p)
        __builtin_prefetch(static_cast<const char*>(first_panel) + p * panel_bytes + at, 0, 2);
  }
};

// The sums of some rows over some neighbouring panels.
struct Sums {
  float* first;
  int64_t pitch;  // If it is 0, all rows have the same.

  INLINE float* at(int64_t row, int panel) const { return first + row * pitch + panel * LANES; }
};

template <class X>
struct UnpackedChunk {
  static constexpr int PANELS = X::TILE.panels;

  typename X::Unpacked blocks[X::CHUNK][PANELS];
  int count;  // of each panel's blocks

  // to = from + the products of the rows of x with these blocks.
  NOINLINE void multiply(const X* x, int rows, Sums from, Sums to, Lookahead<PANELS> ahead) const {
    constexpr int MOST = X::TILE.rows;
    for (int top = 0, height; top < rows; top += height) {
      int left = rows - top;
      height = left > 2 * MOST ? MOST : left > MOST ? left / 2 : left;  // One row alone is slow.
      with_rows<MOST>(height, [&](auto fixed) INLINED {
        constexpr int ROWS = fixed;
        const X* inputs = x + top * X::CHUNK;
        Vec tile[ROWS][PANELS];
        EACH_ROW(r) EACH_PANEL(p) tile[r][p] = load(from.at(top + r, p));
        for (int k = 0; k < count; k++) {
          ahead.advance();
          prefetch<L1>(inputs + (X::CHUNK + k) * ROWS, ROWS * sizeof(X));  // the next tile's
          X::multiply(tile, inputs + k, [&](int p) INLINED -> auto& { return blocks[k][p]; });
        }
        EACH_ROW(r) EACH_PANEL(p) store(to.at(top + r, p), tile[r][p]);
      });
    }
  }
};
