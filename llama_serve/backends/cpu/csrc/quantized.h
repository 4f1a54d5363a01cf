// Products with quantized matrices.
#pragma once

#include "quant_chunks.h"
#include "quant_panels.h"

// A band is as tall as lets its x stay in L2. Every tile's height divides MAX_BAND_ROWS.
constexpr int BAND_BYTES = 512 << 10, MIN_BAND_ROWS = 72, MAX_BAND_ROWS = 192;
constexpr int CLAIM_BYTES = 64 << 10;  // of weights, counted once for each row

// Neighbouring rows that share one reading of an expert's matrix.
template <class X>
struct Band {
  // So many rows wait on memory rather than on arithmetic.
  static constexpr int FEW_ROWS = std::is_same_v<X, Exact> ? 1 : 4;

  int64_t expert, first_row;
  int height;
  X* x;
  const float* bias;
  float* y;
  int64_t outputs, pitch;  // of y

  int64_t count_tasks() const {
    return ceil_div(outputs, LANES * (height > FEW_ROWS ? X::TILE.panels : read_pattern.streams));
  }
};

// The matmul of one band, in one format.
template <class Block>
class QuantizedProduct {
  using X = InputOf<Block>;
  static constexpr int CHUNK = X::CHUNK, TILE_PANELS = X::TILE.panels, FEW_ROWS = Band<X>::FEW_ROWS;

 public:
  static void run(const Matrix& matrix, const Band<X>& band, int64_t first_task, int64_t end_task) {
    const QuantizedProduct product(matrix, band);
    int64_t stride = band.count_tasks();
    for (int64_t task = first_task; task < end_task; task++) {
      if (band.height > FEW_ROWS)
        product.multiply_many_rows(task);
      else
        product.multiply_few_rows(task, stride);
    }
  }

 private:
  const Panels<Block> panels;
  const Band<X> band;

  QuantizedProduct(const Matrix& matrix, const Band<X>& band)
      : panels(matrix, band.expert), band(band) {}

  INLINE Vec load_bias(int64_t panel) const {
    return band.bias ? load(band.bias + panel * LANES, band.outputs - panel * LANES) : Vec{};
  }

  // Takes the panels `first`, `first + stride` and so on. The next task's panels follow these in
  // memory, so each stream reads on where it left off.
  void multiply_few_rows(int64_t first, int64_t stride) const {
    int streams = ceil_div(ceil_div(band.outputs, LANES) - first, stride);
    // With a constant number of streams, the sums stay in registers. Each takes long to compile.
    if constexpr (FEW_ROWS > 1) {
      if (band.height == 1 && streams == 1) return read_streams<1>(first, stride, Constant<1>{});
      if (band.height == 1 && streams == 4) return read_streams<1>(first, stride, Constant<4>{});
    }
    with_rows<FEW_ROWS>(band.height,
                        [&](auto ROWS) { read_streams<ROWS>(first, stride, streams); });
  }

  // Unpacks each block as it comes.
  template <int ROWS, class Count>
  NOINLINE void read_streams(int64_t first, int64_t stride, Count streams) const {
    const ReadPattern pattern = read_pattern;
    int64_t apart = stride * panels.panel_bytes;
    Vec sums[MAX_STREAMS][ROWS][1];
    Shared shared[MAX_STREAMS];
    repeat(streams, [&](int s) INLINED {
      Vec start = load_bias(first + s * stride);
      EACH_ROW(r) sums[s][r][0] = start;
      panels.read_table(shared[s]);
    });
    for (int64_t k = 0; k < panels.depth;) {
      repeat(streams, [&](int s) INLINED {
        pattern.prefetch_ahead(panels.super_scales(first + s * stride, k), panels.SUPER_BYTES);
        panels.read_super_scales(first + s * stride, k, shared[s]);
      });
      auto* leading = reinterpret_cast<const char*>(panels.block(first, k));
      for (int64_t stop = panels.super_block_end(k); k < stop; k++, leading += sizeof(Block)) {
        const X* x = band.x + place_in_band<X>(k, ROWS);
        repeat(streams, [&](int s) INLINED {
          auto* block = reinterpret_cast<const Block*>(leading + s * apart);
          pattern.prefetch_ahead(block, sizeof(Block));
          // GCC would keep x in registers for all streams, even where there are too few.
          if constexpr (ROWS > 1 && VECTOR_BITS < 512) asm volatile("" : "+r"(x));
          X::multiply(sums[s], x, [&](int) INLINED { return Stored<Block>{*block, shared[s]}; });
        });
      }
    }
    repeat(streams, [&](int s) INLINED {
      int64_t column = (first + s * stride) * LANES;
      EACH_ROW(r) store(band.y + r * band.pitch + column, sums[s][r][0], band.outputs - column);
    });
  }

  // Takes neighbouring panels, so that each row's results lie together.
  NOINLINE void multiply_many_rows(int64_t task) const {
    constexpr int WIDTH = TILE_PANELS * LANES;
    int64_t first = task * TILE_PANELS;
    bool is_whole = (task + 1) * WIDTH <= band.outputs;
    alignas(64) float biases[WIDTH], partial[MAX_BAND_ROWS * WIDTH];
    for (int p = 0; p < TILE_PANELS; p++) store(biases + p * LANES, load_bias(first + p));
    Sums from{biases, 0}, to{partial, WIDTH};
    UnpackedChunk<X> chunk;
    for (int64_t k = 0; k < panels.depth; k += CHUNK, from = to) {
      chunk.count = std::min<int64_t>(CHUNK, panels.depth - k);
      auto ahead = look_ahead(first, k, chunk.count);
      for (int p = 0; p < TILE_PANELS; p++)  // The last panel stands in for any after it.
        unpack(std::min(first + p, (band.outputs - 1) / LANES), k, chunk, p, ahead);
      if (is_whole && k + CHUNK >= panels.depth) to = {band.y + task * WIDTH, band.pitch};
      chunk.multiply(band.x + k * band.height, band.height, from, to, ahead);
    }
    for (int r = 0; r < band.height && !is_whole; r++)
      std::copy_n(to.at(r, 0), band.outputs - task * WIDTH, band.y + r * band.pitch + task * WIDTH);
  }

  // The next chunk, which may be the next task's. The unpacking and the tiles share the job of
  // fetching it, so that memory is never idle.
  INLINE Lookahead<TILE_PANELS> look_ahead(int64_t panel, int64_t k, int count) const {
    k += CHUNK;
    if (k >= panels.depth) panel += TILE_PANELS, k = 0;
    int bytes = CHUNK * sizeof(Block) + panels.SUPER_BYTES;
    int turns = count * (1 + ceil_div(band.height, X::TILE.rows));
    auto* start = reinterpret_cast<const char*>(panels.block(panel, k)) - panels.SUPER_BYTES;
    return {start, panels.panel_bytes, bytes, int(ceil_div(bytes, turns))};
  }

  // Fills one column of the chunk, from a panel's block k on.
  INLINE void unpack(int64_t panel, int64_t k, UnpackedChunk<X>& chunk, int column,
                     Lookahead<TILE_PANELS>& ahead) const {
    Shared shared;
    panels.read_table(shared);
    for (int64_t i = 0, count = chunk.count; i < count;) {
      panels.read_super_scales(panel, k + i, shared);
      const Block* block = panels.block(panel, k + i);
      for (int64_t stop = std::min(count, panels.super_block_end(k + i) - k); i < stop; i++) {
        if (i % TILE_PANELS == column) ahead.advance();
        chunk.blocks[i][column] = X::Unpacked::of(Stored<Block>{*block++, shared});
      }
    }
  }
};

// Prepares x, cuts it into bands, and shares their tasks out. Many formats share each copy of this.
template <class X>
NOINLINE void multiply_bands(const Rows& x, const Matrix& matrix, const float* bias, int64_t pitch,
                             float* y, int zero,
                             void (*run)(const Matrix&, const Band<X>&, int64_t, int64_t)) {
  constexpr int GRAIN = 8;  // rows that one task rounds
  static std::vector<X> buffer;
  static std::vector<Band<X>> bands;
  int64_t depth = matrix.inputs / UNIT, row_blocks = round_up(depth, X::CHUNK);
  int64_t most_rows =
      std::clamp<int64_t>(BAND_BYTES / (row_blocks * sizeof(X)), MIN_BAND_ROWS, MAX_BAND_ROWS);
  X* prepared = reserve(buffer, x.count() * row_blocks);
  bands.clear();
  for (auto [expert, first, count] : x) {
    int64_t height = round_up(ceil_div(count, ceil_div(count, most_rows)), X::TILE.rows);
    for (int64_t top = first; top < first + count; top += height)
      bands.push_back({expert, top, int(std::min(height, first + count - top)),
                       prepared + top * row_blocks, bias, y + top * pitch, matrix.outputs, pitch});
  }
  auto count_parts = [](const Band<X>& band) { return ceil_div(band.height, GRAIN); };
  for_each_task(bands, count_parts, [&](const Band<X>& band, int64_t part) {
    const int32_t* order = matrix.order(band.expert);
    for (int64_t r = part * GRAIN; r < std::min<int64_t>(band.height, (part + 1) * GRAIN); r++) {
      const float* row = x.row(band.first_row + r, order ? matrix.ordered_width : matrix.inputs);
      prepare_row(band.x + r * X::CHUNK, band.height, depth, row, order, zero);
    }
  });
  // A thread claims several neighbouring tasks at once, as long as all threads get enough claims.
  int64_t bytes = matrix.inputs * matrix.outputs * matrix.bits / 8;
  int64_t least = ceil_div(4 * pool->size, bands.size());
  auto count_claims = [=](const Band<X>& band) {
    return std::min(std::max(bytes * band.height / CLAIM_BYTES, least), band.count_tasks());
  };
  for_each_task(bands, count_claims, [&](const Band<X>& band, int64_t claim) {
    int64_t tasks = band.count_tasks(), claims = count_claims(band);
    run(matrix, band, tasks * claim / claims, tasks * (claim + 1) / claims);
  });
}

// As `multiply_dense`.
inline void multiply_quantized(const Rows& x, const Matrix& matrix, const float* bias,
                               int64_t pitch, float* y) {
  with_panels(matrix, [&](auto panels) {
    using Block = typename decltype(panels)::Block;
    multiply_bands(x, matrix, bias, pitch, y, Block::ZERO, QuantizedProduct<Block>::run);
  });
}

// As `linear`.
inline void linear_quantized(int64_t rows, const float* x, const Matrix* matrix, const float* bias,
                             int64_t column, int64_t pitch, float* y) {
  Span all{0, 0, rows};
  multiply_quantized({x, nullptr, &all, 1}, *matrix, bias, pitch, y + column);
}
