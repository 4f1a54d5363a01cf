// Matrices, packed as [outputs / PANEL][inputs][PANEL] so that a product reads them in order.
// Inputs are padded with zeros to whole strips, and outputs to whole panels.
#pragma once

#include "batch.h"
#include "matrix.h"
#include "read_pattern.h"
#include "threads.h"
#include "tile.h"

using Weight = std::conditional_t<COUPLED, Couple, Element>;
constexpr int PER_WEIGHT = sizeof(Weight) / sizeof(Element), INPUT_UNIT = PER_WEIGHT * STRIP;

INLINE int64_t packed_index(int64_t output, int64_t input, int64_t inputs) {
  int64_t panel = output / PANEL * round_up(inputs, INPUT_UNIT) * PANEL, column = output % PANEL;
  if (COUPLED) return panel + (input / 2 * PANEL + column) * 2 + input % 2;
  return panel + input * PANEL + place_in_panel(column);
}

// Makes the system provide zeroed memory now, a huge page to a task. Threads that packed a small
// matrix would otherwise fault on the same page at once, and each would clear a page for it.
inline void touch_pages(int64_t size, char* data) {
  constexpr int64_t HUGE_PAGE = 2 << 20;
  pool->run(ceil_div(size, HUGE_PAGE), [&](int64_t page) { data[page * HUGE_PAGE] = 0; });
}

// Writes `rows` rows of a plain matrix into a packed one, from its output `first` on.
inline void pack(int64_t rows, const Element* plain, int64_t first, const Matrix* matrix) {
  auto* packed = static_cast<Element*>(matrix->data);
  int64_t inputs = matrix->inputs;
  pool->run(ceil_div(rows, PANEL), [&](int64_t part) {
    constexpr int64_t SPAN = 128;  // inputs at a time, so that the scattered writes stay in L1
    for (int64_t start = 0; start < inputs; start += SPAN)
      for (int64_t row = part * PANEL; row < std::min(rows, (part + 1) * PANEL); row++)
        for (int64_t i = start; i < std::min(inputs, start + SPAN); i++)
          packed[packed_index(first + row, i, inputs)] = plain[row * inputs + i];
  });
}

// Reads rows back out of a packed matrix, so that a tied embedding needs no second copy.
inline void embed(int64_t rows, const Batch* batch, const Matrix* matrix, int64_t first_id,
                  float* y) {
  auto* table = static_cast<const Element*>(matrix->data);
  int64_t num_ids = matrix->outputs, width = matrix->inputs;
  for_each_row(rows, [&](int64_t row) {
    int64_t id = batch->token_ids[row] - first_id;
    for (int64_t i = 0; i < width; i++)
      y[row * width + i] = id >= 0 && id < num_ids ? widen(table[packed_index(id, i, width)]) : 0;
  });
}

constexpr int64_t ROW_BYTES = PANEL * sizeof(Weight);  // of a panel

// The matmul of one span of rows.
struct Product {
  int64_t first_row;
  Tiling tiles;
  float* x;  // tile after tile, as pack_inputs lays them out
  const Weight* weights;
  const float* bias;
  float* y;
  int64_t depth, outputs;  // depth: the inputs, padded
  int64_t pitch;           // of y

  const Weight* panel(int64_t index) const { return weights + index * depth * PANEL; }

  // A tile's sums start from the bias, or from what the earlier inputs have left in y.
  template <int ROWS>
  INLINE Tile<ROWS> begin(int64_t row, int64_t panel, bool resume) const {
    Tile<ROWS> tile;
    int64_t column = panel * PANEL;
    if (resume || bias)
      EACH_ROW(r) {
        const float* from = (resume ? y + (row + r) * pitch : bias) + column;
        tile.low[r] = load(from, outputs - column);
        tile.high[r] = load(from + LANES, outputs - column - LANES);
      }
    return tile;
  }

  template <int ROWS>
  INLINE void end(int64_t row, int64_t panel, const Tile<ROWS>& tile) const {
    int64_t column = panel * PANEL;
    EACH_ROW(r) {
      store(y + (row + r) * pitch + column, tile.low[r], outputs - column);
      store(y + (row + r) * pitch + column + LANES, tile.high[r], outputs - column - LANES);
    }
  }
};

// Few rows wait on memory. Most cores get more out of it from several streams than from one, so
// this takes turns among the panels from `first` to `last`.
template <int ROWS>
NOINLINE void multiply_panels(const Product& p, int64_t first, int64_t last) {
  // Inputs per turn: enough to pay for loading and storing the sums.
  constexpr int TURN = ROWS <= 4 ? 4 : 8;
  const ReadPattern pattern = read_pattern;
  Tile<ROWS> tiles[MAX_STREAMS];
  for (int64_t i = first; i < last; i++) tiles[i - first] = p.begin<ROWS>(0, i, false);
  for (int64_t k = 0; k < p.depth; k += TURN)
    for (int64_t i = first; i < last; i++) {
      Tile<ROWS> tile = tiles[i - first];
      const Weight* weights = p.panel(i) + k * PANEL;
      pattern.prefetch_ahead(weights, TURN * ROW_BYTES);
      tile.add_strip(p.x + k / STRIP * STRIP * ROWS + k % STRIP, TURN,
                     [&](int input) { return load_panel_row(weights + input * PANEL); });
      tiles[i - first] = tile;
    }
  for (int64_t i = first; i < last; i++) p.end(0, i, tiles[i - first]);
}

// How many tasks share the panels of a Product of one tile, among `num_products` in the same loop.
inline int64_t count_panel_groups(const Product& p, int64_t num_products) {
  constexpr int64_t LEAST_BYTES = 64 << 10;  // Smaller tasks are not worth claiming one by one.
  int64_t panels = ceil_div(p.outputs, PANEL), threads = ceil_div(pool->size, num_products);
  int64_t size = round_up(ceil_div(LEAST_BYTES, p.depth * ROW_BYTES), read_pattern.streams);
  return std::min(panels, round_up(ceil_div(panels, size), threads));
}

inline void multiply_few_rows(const Product& p, int64_t group, int64_t groups) {
  int64_t panels = ceil_div(p.outputs, PANEL), last = panels * (group + 1) / groups;
  with_rows(p.tiles.rows, [&](auto ROWS) {
    for (int64_t first = panels * group / groups; first < last; first += read_pattern.streams)
      multiply_panels<ROWS>(p, first, std::min(first + read_pattern.streams, last));
  });
}

// Many rows wait on arithmetic. This takes one tile through inputs `start` to `stop` of one panel,
// and meanwhile fetches `step` bytes per input from `ahead`.
template <int ROWS>
NOINLINE void multiply_tile(const Product& p, int64_t row, int64_t panel, int64_t start,
                            int64_t stop, const char* ahead, int64_t step) {
  Tile<ROWS> tile = p.begin<ROWS>(row, panel, start > 0);
  for (int64_t k = start; k < stop; k += STRIP) {
    const Weight* weights = p.panel(panel) + k * PANEL;
    tile.add_strip(p.x + row * p.depth + k * ROWS, STRIP, [&](int input) {
      prefetch<L2>(ahead += step, ROW_BYTES);
      return load_panel_row(weights + input * PANEL);
    });
  }
  p.end(row, panel, tile);
}

constexpr int64_t BLOCK_ROWS = 144;         // rows that share one reading of the weights
constexpr int64_t BLOCK_FLOATS = 96 << 10;  // how much of x stays in L2 meanwhile

// One task of a Product of several tiles: a block of its rows, times a panel's inputs in this pass.
inline void multiply_many_rows(const Product& p, int64_t task, int64_t start, int64_t stop) {
  const Tiling& tiles = p.tiles;
  int64_t panels = ceil_div(p.outputs, PANEL), blocks = ceil_div(tiles.rows, BLOCK_ROWS);
  int64_t block = task / panels, panel = task % panels;
  int64_t first = tiles.count * block / blocks, last = tiles.count * (block + 1) / blocks;
  // The tiles share the job of fetching the next panel, so that none has to wait for memory.
  auto* next = reinterpret_cast<const char*>(p.panel(panel + 1) + start * PANEL);
  int64_t step = ceil_div(ROW_BYTES, last - first);
  for (int64_t t = first; t < last; t++, next += step * (stop - start))
    with_rows(tiles.height(t), [&](auto ROWS) {
      multiply_tile<ROWS>(p, tiles.start(t), panel, start, stop, next, step);
    });
}

// x * matrix^T + bias, into a y that is `pitch` wide.
inline void multiply_dense(const Rows& x, const Matrix& matrix, const float* bias, int64_t pitch,
                           float* y) {
  static std::vector<Vec> buffer;
  static std::vector<Product> products;
  int64_t inputs = matrix.inputs, depth = round_up(inputs, INPUT_UNIT) / PER_WEIGHT, tallest = 0;
  auto* packed = reinterpret_cast<float*>(reserve(buffer, x.count() * depth / LANES));
  products.clear();
  for (auto [expert, first, count] : x) {
    auto* weights = static_cast<const Weight*>(matrix.data);
    weights += expert * matrix.stride / sizeof(Weight);
    products.push_back({first, Tiling(count), packed + first * depth, weights, bias,
                        y + first * pitch, depth, matrix.outputs, pitch});
    tallest = std::max(tallest, ceil_div(count, ceil_div(count, BLOCK_ROWS)));
  }
  auto count_tiles = [](const Product& p) { return p.tiles.count; };
  for_each_task(products, count_tiles, [&](const Product& p, int64_t t) {
    int64_t top = p.tiles.start(t), height = p.tiles.height(t);
    for (int r = 0; r < height; r++)
      pack_inputs(p.x + top * depth, height, r, x.row(p.first_row + top + r, inputs), inputs);
  });

  // Many rows take the inputs in passes. A Product of one tile does all its work in the first.
  int64_t span = round_up(ceil_div(depth, ceil_div(tallest * depth, BLOCK_FLOATS)), STRIP);
  int64_t groups = count_panel_groups(products[0], x.num_spans);
  for (int64_t start = 0; start < depth; start += span) {
    auto count_tasks = [&](const Product& p) {
      if (p.tiles.count == 1) return start ? 0 : groups;
      return ceil_div(p.tiles.rows, BLOCK_ROWS) * ceil_div(p.outputs, PANEL);
    };
    for_each_task(products, count_tasks, [&](const Product& p, int64_t task) {
      if (p.tiles.count == 1) return multiply_few_rows(p, task, groups);
      multiply_many_rows(p, task, start, std::min(start + span, depth));
    });
  }
}

// The same, for all rows of x in order, into the columns from `column` on.
inline void linear(int64_t rows, const float* x, const Matrix* matrix, const float* bias,
                   int64_t column, int64_t pitch, float* y) {
  Span all{0, 0, rows};
  multiply_dense({x, nullptr, &all, 1}, *matrix, bias, pitch, y + column);
}
