// Paged attention. Both of its matmuls use the register tile of the linear layers (tile.h).
#pragma once

#include <cmath>

#include "batch.h"
#include "elementwise.h"
#include "threads.h"
#include "tile.h"

constexpr int CHUNK = 256;  // keys whose scores are held at once
constexpr int MAX_HEAD_DIM = 256;
static_assert(BLOCK_SIZE == STRIP, "a block of values must meet one strip of probabilities");

// One layer's cache is [kv_heads][blocks][keys, values]. A block's keys are [width][tokens], so
// that a vector spans tokens. Its values are [tokens][width], each row in whole panels.
struct Cache {
  Element* data;
  int64_t group, num_blocks, num_heads, num_kv_heads, head_dim, width;

  Element* keys(int64_t head, int64_t block) const {
    return data + (head * num_blocks + block) * 2 * BLOCK_SIZE * width;
  }
  Element* values(int64_t head, int64_t block) const {
    return keys(head, block) + BLOCK_SIZE * width;
  }
  int64_t qkv_width() const { return (num_heads + 2 * num_kv_heads) * head_dim; }
};

// Normalises and rotates queries and keys in place, then writes keys and values to the KV cache.
// Only a head's first `rotary_dim` dimensions turn. `beta` and `interval` are base.py's
// QueryScaling, or zero.
inline void rotate_and_cache(int64_t rows, const Batch* batch, const Cache* cache,
                             const float* rope_table, int64_t rotary_dim, const float* query_norm,
                             double query_eps, const float* key_norm, double key_eps, double beta,
                             int64_t interval, float* qkv) {
  int64_t dim = cache->head_dim, half = rotary_dim / 2;
  for_each_row(rows, [&](int64_t row) {
    float* heads = qkv + row * cache->qkv_width();
    const float *cos = rope_table + row * rotary_dim, *sin = cos + half;
    for (int64_t h = 0; h < cache->num_heads + cache->num_kv_heads; h++) {
      float* x = heads + h * dim;
      bool is_query = h < cache->num_heads;
      if (auto* norm = is_query ? query_norm : key_norm)
        rms_norm(x, norm, is_query ? query_eps : key_eps, dim, x);
      for (int64_t i = 0; i < half; i += LANES) {
        int64_t n = half - i;
        Vec left = load(x + i, n), right = load(x + half + i, n);
        store(x + i, left * load(cos + i, n) - right * load(sin + i, n), n);
        store(x + half + i, right * load(cos + i, n) + left * load(sin + i, n), n);
      }
    }
    int position = batch->positions[row], slot = position % BLOCK_SIZE;
    if (interval) {
      float factor = 1 + beta * std::log1p(double(position / interval));
      for (int64_t i = 0; i < cache->num_heads * dim; i++) heads[i] *= factor;
    }
    int block = batch->block_table(cache->group, batch->sequence_of(row))[position / BLOCK_SIZE];
    for (int64_t h = 0; h < cache->num_kv_heads; h++) {
      const float *k = heads + (cache->num_heads + h) * dim, *v = k + cache->num_kv_heads * dim;
      Element *keys = cache->keys(h, block) + slot,
              *values = cache->values(h, block) + slot * cache->width;
      for (int i = 0; i < dim; i++) {
        narrow(keys + i * BLOCK_SIZE, k[i]);
        narrow(values + i / PANEL * PANEL + place_in_panel(i % PANEL), v[i]);
      }
    }
  });
}

// A tile of queries that read the same KV head of the same sequence.
struct Queries {
  const int32_t* block_table;
  int kv_head, height;
  int token[TILE_ROWS], head[TILE_ROWS];
  int first_key[TILE_ROWS], last_key[TILE_ROWS];  // what each row sees; both ascend
  int64_t first_piece;                            // Pieces number every tile's chunks in turn.

  int first_chunk() const { return first_key[0] / CHUNK; }
  int num_chunks() const { return last_key[height - 1] / CHUNK + 1 - first_chunk(); }
};

// Attention over some of the keys, not yet divided by `sum`. Scores are relative to `peak`.
struct Partial {
  float peak[TILE_ROWS], sum[TILE_ROWS];
  alignas(64) float out[TILE_ROWS * MAX_HEAD_DIM];  // [rows][width]

  void merge(const Partial& other, int rows, int64_t width) {
    for (int r = 0; r < rows; r++) {
      float top = std::max(peak[r], other.peak[r]);
      float ours = std::exp(peak[r] - top), theirs = std::exp(other.peak[r] - top);
      peak[r] = top;
      sum[r] = sum[r] * ours + other.sum[r] * theirs;
      for (int64_t i = r * width; i < (r + 1) * width; i += LANES)
        store(out + i, load(out + i) * ours + load(other.out + i) * theirs);
    }
  }
};

template <int ROWS>
void attend_chunk(const Cache& cache, const Queries& q, const float* packed, int chunk,
                  float scale, Partial& result) {
  int begin = std::max(chunk * CHUNK, q.first_key[0] / (2 * BLOCK_SIZE) * (2 * BLOCK_SIZE));
  int end = std::min((chunk + 1) * CHUNK, q.last_key[ROWS - 1] + 1);
  int padded_end = round_up(end, PANEL);
  alignas(64) float scores[CHUNK * ROWS];
  auto scores_at = [&](int r, int key) {
    return scores + (unsigned(key - begin) / STRIP * ROWS + r) * STRIP + unsigned(key) % STRIP;
  };
  auto block_of = [&](int key) {
    return q.block_table[unsigned(std::min(key, end - 1)) / BLOCK_SIZE];
  };
  auto keys_at = [&](int key) {
    return cache.keys(q.kv_head, block_of(key)) + unsigned(key) % BLOCK_SIZE;
  };

  for (int key = begin; key < end; key += PANEL) {
    const Element *low = keys_at(key), *high = keys_at(key + LANES);
    // KV blocks are scattered, so the hardware prefetcher cannot predict the next one.
    const Element *next_low = keys_at(key + PANEL), *next_high = keys_at(key + PANEL + LANES);
    Tile<ROWS> tile;
    for (int d = 0; d < cache.head_dim; d += STRIP)
      tile.add_strip(packed + d * ROWS, std::min<int>(STRIP, cache.head_dim - d), [&](int i) {
        int at = (d + i) * BLOCK_SIZE;
        if constexpr (ROWS < TILE_ROWS)
          for (auto* soon : {next_low, next_high, low + BLOCK_SIZE * cache.width,
                             high + BLOCK_SIZE * cache.width})
            __builtin_prefetch(soon + at, 0, 2);
        return Pair{load(low + at), load(high + at)};
      });
    EACH_ROW(r) {
      store(scores_at(r, key), tile.low[r]);
      store(scores_at(r, key + LANES), tile.high[r]);
    }
  }

  for (int r = 0; r < ROWS; r++) {
    Vec peaks = splat(-1e30f), sums = {};  // finite, since a row may see none of these keys
    for (int key = begin; key < padded_end; key += LANES) {
      Ints keys = lane_indices() + key;
      Vec score = load(scores_at(r, key));
      if (key < q.first_key[r]) score = keys >= q.first_key[r] ? score : splat(-INFINITY);
      if (key + LANES > q.last_key[r]) score = keys <= q.last_key[r] ? score : splat(-INFINITY);
      store(scores_at(r, key), score *= scale);
      peaks = max(peaks, score);
    }
    float peak = result.peak[r] = max_of(peaks);
    for (int key = begin; key < padded_end; key += LANES) {
      Vec weight = exp(load(scores_at(r, key)) - peak);
      store(scores_at(r, key), weight);
      sums += weight;
    }
    result.sum[r] = sum_of(sums);
  }

  for (int64_t d = 0; d < cache.width; d += PANEL) {
    Tile<ROWS> tile;
    // A block behind the window may have been reused, and even a weight of 0 keeps a NaN.
    int first = std::max(begin, q.first_key[0] / BLOCK_SIZE * BLOCK_SIZE);
    for (int key = first; key < end; key += BLOCK_SIZE) {
      const Element* values = cache.values(q.kv_head, block_of(key)) + d;
      tile.add_strip(scores_at(0, key), std::min(BLOCK_SIZE, end - key),
                     [&](int i) { return load_panel_row(values + i * cache.width); });
    }
    EACH_ROW(r) {
      store(result.out + r * cache.width + d, tile.low[r]);
      store(result.out + r * cache.width + d + LANES, tile.high[r]);
    }
  }
}

inline void list_queries(const Batch& batch, const Cache& cache, int64_t window,
                         std::vector<Queries>& list) {
  int group = cache.num_heads / cache.num_kv_heads;
  int64_t pieces = 0;
  list.clear();
  for (int kv_head = 0; kv_head < cache.num_kv_heads; kv_head++)
    for (int64_t s = 0; s < batch.num_sequences; s++) {
      Tiling tiles((batch.token_starts[s + 1] - batch.token_starts[s]) * group);
      for (int64_t t = 0; t < tiles.count; t++) {
        Queries& q = list.emplace_back();
        q.block_table = batch.block_table(cache.group, s);
        q.kv_head = kv_head;
        q.height = tiles.height(t);
        for (int r = 0, row = tiles.start(t); r < q.height; r++, row++) {
          q.token[r] = batch.token_starts[s] + row / group;
          q.head[r] = kv_head * group + row % group;
          q.last_key[r] = batch.positions[q.token[r]];
          q.first_key[r] = window ? std::max<int64_t>(0, q.last_key[r] + 1 - window) : 0;
        }
        q.first_piece = pieces;
        pieces += q.num_chunks();
      }
    }
}

inline void attend(int64_t, const Batch* batch, const Cache* cache, const float* qkv,
                   int64_t window, double softmax_scale, float* y) {
  static std::vector<Queries> tiles;
  static std::vector<Partial> pieces;
  list_queries(*batch, *cache, window, tiles);
  int64_t dim = cache->head_dim;

  auto compute = [&](const Queries& q, int index, Partial& result) {
    alignas(64) float packed[TILE_ROWS * MAX_HEAD_DIM];
    for (int r = 0; r < q.height; r++)
      pack_row(packed, q.height, r, qkv + q.token[r] * cache->qkv_width() + q.head[r] * dim, dim);
    with_rows(q.height, [&](auto ROWS) {
      attend_chunk<ROWS>(*cache, q, packed, q.first_chunk() + index, softmax_scale, result);
    });
  };

  // A few sequences have too few tiles to keep every thread busy: share out their chunks instead.
  bool by_chunk = pool->size > 1 && int64_t(tiles.size()) < 4 * pool->size;
  if (by_chunk) {
    int64_t count = tiles.back().first_piece + tiles.back().num_chunks();
    reserve(pieces, count);
    pool->run(count, [&](int64_t piece) {
      auto has_begun = [&](auto& q) { return q.first_piece <= piece; };
      auto q = std::partition_point(tiles.begin(), tiles.end(), has_begun) - 1;
      compute(*q, piece - q->first_piece, pieces[piece]);
    });
  }
  pool->run(tiles.size(), [&](int64_t t) {
    const Queries& q = tiles[t];
    Partial scratch[2];
    auto piece = [&](int index) -> Partial& {
      if (by_chunk) return pieces[q.first_piece + index];
      compute(q, index, scratch[index > 0]);
      return scratch[index > 0];
    };
    Partial& total = piece(0);
    for (int index = 1; index < q.num_chunks(); index++)
      total.merge(piece(index), q.height, cache->width);
    for (int r = 0; r < q.height; r++) {
      float* out = y + (q.token[r] * cache->num_heads + q.head[r]) * dim;
      float scale = 1 / total.sum[r];
      for (int64_t i = 0; i < dim; i++) out[i] = total.out[r * cache->width + i] * scale;
    }
  });
}
