// Matrices, packed as [outputs / PANEL][inputs][PANEL] so that a product reads them in order.
// Inputs are padded with zeros to whole strips, and outputs to whole panels.
#pragma once

#include "batch.h"
#include "matrix.h"
#include "threads.h"
#include "tile.h"

using Weight = std::conditional_t<COUPLED, Couple, Element>;
constexpr int PER_WEIGHT = sizeof(Weight) / sizeof(Element), INPUT_UNIT = PER_WEIGHT * STRIP;

INLINE int64_t packed_index(int64_t output, int64_t input, int64_t inputs) {
  int64_t panel = output / PANEL * round_up(inputs, INPUT_UNIT) * PANEL, column = output % PANEL;
  if (COUPLED) return panel + (input / 2 * PANEL + column) * 2 + input % 2;
  return panel + input * PANEL + place_in_panel(column);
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

struct Product {
  const float* x;  // tile after tile, as pack_inputs lays them out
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

template <int LOCALITY>  // 3: into L1; 2: into L2
INLINE void prefetch_panel_row(const void* at) {
  for (int64_t line = 0; line < ROW_BYTES; line += 64)
    __builtin_prefetch(static_cast<const char*>(at) + line, 0, LOCALITY);
}

constexpr int MAX_STREAMS = IS_LATE_ZEN ? 1 : 9, PREFETCH_BYTES = IS_LATE_ZEN ? 8192 : 512;

// Few rows wait on memory. Most cores get more out of it from several streams than from one, so
// this takes turns among the panels from `first` to `last`.
template <int ROWS>
NOINLINE void multiply_panels(const Product& p, int64_t first, int64_t last) {
  // Inputs per turn: enough to pay for loading and storing the sums.
  constexpr int TURN = ROWS <= 2 ? 2 : ROWS <= 4 ? 4 : 8;
  Tile<ROWS> tiles[MAX_STREAMS];
  for (int64_t i = first; i < last; i++) tiles[i - first] = p.begin<ROWS>(0, i, false);
  for (int64_t k = 0; k < p.depth; k += TURN)
    for (int64_t i = first; i < last; i++) {
      Tile<ROWS> tile = tiles[i - first];
      const Weight* weights = p.panel(i) + k * PANEL;
      tile.add_strip(p.x + k / STRIP * STRIP * ROWS + k % STRIP, TURN, [&](int input) {
        prefetch_panel_row<3>(weights + input * PANEL + PREFETCH_BYTES / sizeof(Weight));
        return load_panel_row(weights + input * PANEL);
      });
      tiles[i - first] = tile;
    }
  for (int64_t i = first; i < last; i++) p.end(0, i, tiles[i - first]);
}

inline void multiply_few_rows(const Product& p, int rows) {
  int64_t panels = ceil_div(p.outputs, PANEL);
  int64_t groups = std::min(panels, round_up(ceil_div(panels, MAX_STREAMS), pool->size));
  pool->run(groups, [&](int64_t group) {
    with_rows(rows, [&](auto ROWS) {
      multiply_panels<ROWS>(p, panels * group / groups, panels * (group + 1) / groups);
    });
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
      prefetch_panel_row<2>(ahead += step);
      return load_panel_row(weights + input * PANEL);
    });
  }
  p.end(row, panel, tile);
}

inline void multiply_many_rows(const Product& p, const Tiling& tiles) {
  constexpr int64_t BLOCK_ROWS = 144;         // rows that share one reading of the weights
  constexpr int64_t BLOCK_FLOATS = 96 << 10;  // how much of x stays in L2 meanwhile
  int64_t panels = ceil_div(p.outputs, PANEL), blocks = ceil_div(tiles.rows, BLOCK_ROWS);
  int64_t passes = ceil_div(ceil_div(tiles.rows, blocks) * p.depth, BLOCK_FLOATS);
  int64_t span = round_up(ceil_div(p.depth, passes), STRIP);
  for (int64_t start = 0; start < p.depth; start += span)
    pool->run(blocks * panels, [&](int64_t task) {
      int64_t block = task / panels, panel = task % panels, stop = std::min(start + span, p.depth);
      int64_t first = tiles.count * block / blocks, last = tiles.count * (block + 1) / blocks;
      // The tiles share the job of fetching the next panel, so that none has to wait for memory.
      auto* next = reinterpret_cast<const char*>(p.panel(panel + 1) + start * PANEL);
      int64_t step = ceil_div(ROW_BYTES, last - first);
      for (int64_t t = first; t < last; t++, next += step * (stop - start))
        with_rows(tiles.height(t), [&](auto ROWS) {
          multiply_tile<ROWS>(p, tiles.start(t), panel, start, stop, next, step);
        });
    });
}

// x * matrix^T + bias, into the columns from `column` on of a y that is `pitch` wide.
inline void linear(int64_t rows, const float* x, const Matrix* matrix, const float* bias,
                   int64_t column, int64_t pitch, float* y) {
  static std::vector<Vec> buffer;
  int64_t inputs = matrix->inputs, depth = round_up(inputs, INPUT_UNIT) / PER_WEIGHT;
  auto* packed = reinterpret_cast<float*>(reserve(buffer, rows * depth / LANES));
  Tiling tiles(rows);
  pool->run(tiles.count, [&](int64_t t) {
    int64_t first = tiles.start(t), height = tiles.height(t);
    for (int r = 0; r < height; r++)
      pack_inputs(packed + first * depth, height, r, x + (first + r) * inputs, inputs);
  });
  auto* weights = static_cast<const Weight*>(matrix->data);
  Product product{packed, weights, bias, y + column, depth, matrix->outputs, pitch};
  if (tiles.count == 1)
    multiply_few_rows(product, rows);
  else
    multiply_many_rows(product, tiles);
}
