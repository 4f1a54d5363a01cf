// Matrices, packed as [outputs / PANEL][inputs][PANEL] so that a product reads them in order.
// Inputs are padded with zeros to whole strips, and outputs to whole panels.
#pragma once

#include "batch.h"
#include "threads.h"
#include "tile.h"

INLINE int64_t packed_index(int64_t output, int64_t input, int64_t inputs) {
  return (output / PANEL * round_up(inputs, STRIP) + input) * PANEL + place_in_panel(output % PANEL);
}

// Writes `rows` rows of a plain matrix into a packed one, from its output `first` on.
inline void pack(int64_t rows, const Element* plain, int64_t inputs, int64_t first, Element* packed) {
  pool->run(ceil_div(rows, PANEL), [&](int64_t part) {
    constexpr int64_t SPAN = 128;  // inputs at a time, so that the scattered writes stay in L1
    for (int64_t start = 0; start < inputs; start += SPAN)
      for (int64_t row = part * PANEL; row < std::min(rows, (part + 1) * PANEL); row++) {
        Element* to = packed + packed_index(first + row, 0, inputs);
        for (int64_t i = start; i < std::min(inputs, start + SPAN); i++)
          to[i * PANEL] = plain[row * inputs + i];
      }
  });
}

// Reads rows back out of a packed matrix, so that a tied embedding needs no second copy.
inline void embed(int64_t rows, const Batch* batch, const Element* table, int64_t first_id,
                  int64_t num_ids, int64_t width, float* y) {
  for_each_row(rows, [&](int64_t row) {
    int64_t id = batch->token_ids[row] - first_id;
    for (int64_t i = 0; i < width; i++)
      y[row * width + i] = id >= 0 && id < num_ids ? widen(table[packed_index(id, i, width)]) : 0;
  });
}

// One tile of x times a stretch of one panel.
struct Product {
  const float* x;
  const Element* weights;
  int64_t depth;
  const float* initial;  // what the sums start from: the bias, an earlier stretch's y, or null
  int64_t initial_stride;
  float* y;
  int64_t y_stride, columns;
  const char* ahead;  // weights that will be needed soon: `ahead_step` bytes per input
  int64_t ahead_step;
};

template <int ROWS>
__attribute__((noinline)) void multiply(const Product& p) {
  Tile<ROWS> tile;
  if (p.initial) EACH_ROW(r) {
    tile.low[r] = load(p.initial + r * p.initial_stride, p.columns);
    tile.high[r] = load(p.initial + r * p.initial_stride + LANES, p.columns - LANES);
  }
  const char* ahead = p.ahead;
  for (int64_t k = 0; k < p.depth; k += STRIP)
    tile.add_strip(p.x + k * ROWS, STRIP, [&](int i) {
      for (size_t line = 0; line < PANEL * sizeof(Element); line += 64)
        __builtin_prefetch(ahead + line, 0, 2);
      ahead += p.ahead_step;
      return load_panel_row(p.weights + (k + i) * PANEL);
    });
  EACH_ROW(r) {
    store(p.y + r * p.y_stride, tile.low[r], p.columns);
    store(p.y + r * p.y_stride + LANES, tile.high[r], p.columns - LANES);
  }
}

// y = x * weights^T + bias
inline void linear(int64_t rows, const float* x, const Element* weights, const float* bias,
                   int64_t inputs, int64_t outputs, float* y) {
  constexpr int64_t BLOCK_ROWS = 144;        // rows that share one reading of the weights
  constexpr int64_t BLOCK_FLOATS = 96 << 10;  // how much of x stays in L2 meanwhile
  constexpr int64_t ROW_BYTES = PANEL * sizeof(Element), PREFETCH_BYTES = 4096;

  int64_t depth = round_up(inputs, STRIP), panels = ceil_div(outputs, PANEL);
  Tiling tiles(rows);
  static std::vector<Vec> buffer;
  auto* packed = reinterpret_cast<float*>(reserve(buffer, rows * depth / LANES));
  pool->run(tiles.count, [&](int64_t t) {
    int64_t first = tiles.start(t), height = tiles.height(t);
    for (int r = 0; r < height; r++)
      pack_row(packed + first * depth, height, r, x + (first + r) * inputs, inputs);
  });

  int64_t blocks = ceil_div(rows, BLOCK_ROWS);
  int64_t stretches = ceil_div(ceil_div(rows, blocks) * depth, BLOCK_FLOATS);
  int64_t stretch = round_up(ceil_div(depth, stretches), STRIP);
  for (int64_t k = 0; k < depth; k += stretch)
    pool->run(blocks * panels, [&](int64_t task) {
      int64_t block = task / panels, column = task % panels * PANEL;
      int64_t first = tiles.count * block / blocks, count = tiles.count * (block + 1) / blocks - first;
      Product p;
      p.weights = weights + column * depth + k * PANEL;
      p.depth = std::min(stretch, depth - k);
      p.y_stride = outputs;
      p.columns = outputs - column;
      p.ahead_step = ceil_div(ROW_BYTES, count);
      for (int64_t t = 0; t < count; t++) {
        int64_t row = tiles.start(first + t), height = tiles.height(first + t);
        p.x = packed + row * depth + k * height;
        p.y = y + row * outputs + column;
        p.initial = k > 0 ? p.y : bias ? bias + column : nullptr;
        p.initial_stride = k > 0 ? outputs : 0;
        // A lone tile waits on memory, and fetches just ahead of itself. Several share the job of
        // fetching the next panel, so that memory and arithmetic are busy at the same time.
        p.ahead = reinterpret_cast<const char*>(p.weights) +
                  (count == 1 ? PREFETCH_BYTES : (depth + p.depth * t / count) * ROW_BYTES);
        with_rows(height, [&](auto ROWS) { multiply<ROWS>(p); });
      }
    });
}
