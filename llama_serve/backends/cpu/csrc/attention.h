// Paged attention. Both of its matmuls use the register tile of the linear layers (tile.h).
#pragma once

#include <cmath>

#include "indexer.h"
#include "kv_cache.h"

constexpr int CHUNK = 256;  // keys whose scores are held at once
constexpr int MAX_HEAD_DIM = 512, MAX_KEY_DIM = MAX_HEAD_DIM + MAX_HEAD_DIM / 8;
static_assert(BLOCK_SIZE == STRIP, "a block of values must meet one strip of probabilities");

struct Scoring {
  float scale, softcap;  // as in AttentionSpec; no cap is 0

  INLINE Vec operator()(Vec product) const {
    if (!softcap) return product * scale;
    Vec fade = exp(abs(product) * (-2 * scale / softcap));
    Vec size = softcap * (1 - fade) / (1 + fade);
    return product < 0 ? -size : size;
  }
};

// A panel of a block of latent keys, turned into values: [tokens][PANEL].
template <class Stored>
NOINLINE void turn_to_values(const Stored* keys, float* values) {
  for (int token = 0; token < BLOCK_SIZE; token += LANES)
    for (int d = 0; d < PANEL; d += LANES) {
      Vec square[LANES];
      const Stored* from = keys + d * BLOCK_SIZE + token;
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = load_entries(from + i * BLOCK_SIZE);
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(values + (token + i) * PANEL + d, square[i]);
    }
}

// A tile of queries that read the same KV head of the same sequence.
struct Queries {
  const int32_t* block_table;
  const int32_t* masks;  // in sparse attention, as in a Selection, whose blocks are then the table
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
  alignas(64) float out[TILE_ROWS * MAX_HEAD_DIM];  // [rows][value_width]

  void merge(const Partial& other, int rows, int64_t width) {
    for (int r = 0; r < rows; r++) {
      float top = std::max(peak[r], other.peak[r]);
      float ours = std::exp(peak[r] - top), theirs = std::exp(other.peak[r] - top);
      peak[r] = top;
      sum[r] = sum[r] * ours + other.sum[r] * theirs;
      map_vectors(out + r * width, width, [&](int64_t i, int64_t) INLINED {
        return load(out + r * width + i) * ours + load(other.out + r * width + i) * theirs;
      });
    }
  }
};

// The keys of one chunk that any row of a tile sees, and the rows' scores for them.
struct Chunk {
  const int32_t* block_table;
  float* scores;  // in the layout of a tile's x
  int rows, begin, end;

  INLINE float* scores_at(int r, int key) const {
    return scores + (unsigned(key - begin) / STRIP * rows + r) * STRIP + unsigned(key) % STRIP;
  }
  INLINE int block_of(int key) const {
    return block_table[unsigned(std::min(key, end - 1)) / BLOCK_SIZE];
  }
};

// In an int8 cache, the products with a latent's codes lie this far after the other scores.
constexpr int TO_LATENT_SCORES = CHUNK * TILE_ROWS;

// Turns products with the codes of keys into products with the keys.
NOINLINE inline void apply_key_scales(const Cache& cache, int kv_head, Chunk chunk) {
  for (int key = chunk.begin; key < chunk.end; key += LANES) {
    const float* scales = cache.key_scales(kv_head, chunk.block_of(key)) + key % BLOCK_SIZE;
    Vec own = load(scales), of_latent = load(scales + BLOCK_SIZE);
    for (int r = 0; r < chunk.rows; r++) {
      float* at = chunk.scores_at(r, key);
      Vec score = load(at) * own;
      store(at, cache.latent_rank ? score + load(at + TO_LATENT_SCORES) * of_latent : score);
    }
  }
}

// Turns the weights of values into weights of their codes.
NOINLINE inline void apply_value_scales(const Cache& cache, int kv_head, Chunk chunk) {
  for (int key = chunk.begin; key < chunk.end; key += LANES) {
    Vec scales = load(cache.value_scales(kv_head, chunk.block_of(key)) + key % BLOCK_SIZE);
    for (int r = 0; r < chunk.rows; r++) {
      Vec weights = load(chunk.scores_at(r, key));
      weights = weights < 1e-15f ? Vec{} : weights;  // A subnormal product would be slow to use.
      store(chunk.scores_at(r, key), weights * scales);
    }
  }
}

// Replaces the products by the softmax's numerators, which are 0 for keys that a row does not see.
NOINLINE inline void weigh_keys(const Queries& q, Chunk chunk, Scoring scoring, Partial& result) {
  int count = round_up(chunk.end, PANEL) - chunk.begin;
  for (int r = 0; r < chunk.rows; r++) {
    auto place = [=](int i) INLINED { return chunk.scores_at(r, chunk.begin + i); };
    int first_key = q.first_key[r], last_key = q.last_key[r];
    auto score_at = [&](int i) INLINED {
      int key = chunk.begin + i;
      Ints keys = lane_indices() + key;
      Vec score = scoring(load(place(i)));
      if (key < first_key) score = keys >= first_key ? score : splat(-INFINITY);
      if (key + LANES > last_key) score = keys <= last_key ? score : splat(-INFINITY);
      if (q.masks && key < chunk.end) {
        Ints is_chosen = (q.masks[key / BLOCK_SIZE] >> keys % BLOCK_SIZE & 1) != 0;
        score = is_chosen ? score : splat(-INFINITY);
      }
      return score;
    };
    Vec peaks = splat(-1e30f), sums = {};  // finite, since a row may see none of these keys
    auto find_peak = [&](int i, int) INLINED {
      Vec score = score_at(i);
      peaks = max(peaks, score);
      return score;
    };
    map_vectors(count, find_peak, place);
    float peak = result.peak[r] = max_of(peaks);
    auto weigh = [&](int i, int) INLINED {
      Vec weight = exp(load(place(i)) - peak);
      sums += weight;
      return weight;
    };
    map_vectors(count, weigh, place);
    result.sum[r] = sum_of(sums);
  }
}

template <int ROWS, class Stored>
NOINLINE void attend_chunk(const Cache& cache, const Queries& q, const float* packed, int index,
                           Scoring scoring, Partial& result) {
  constexpr bool IS_INT8 = std::is_same_v<Stored, int8_t>;
  int begin = std::max(index * CHUNK, q.first_key[0] / (2 * BLOCK_SIZE) * (2 * BLOCK_SIZE));
  int end = std::min((index + 1) * CHUNK, q.last_key[ROWS - 1] + 1);
  alignas(64) float scores[IS_INT8 * TO_LATENT_SCORES + CHUNK * ROWS];
  const Chunk chunk{q.block_table, scores, ROWS, begin, end};
  auto keys_at = [&](int key) {
    return cache.keys<Stored>(q.kv_head, chunk.block_of(key)) + unsigned(key) % BLOCK_SIZE;
  };

  int64_t to_values = cache.latent_rank ? 0 : BLOCK_SIZE * cache.width;
  for (int key = begin; key < end; key += PANEL) {
    const Stored *low = keys_at(key), *high = keys_at(key + LANES);
    // KV blocks are scattered, so the hardware prefetcher cannot predict the next one.
    const Stored *next_low = keys_at(key + PANEL), *next_high = keys_at(key + PANEL + LANES);
    if constexpr (IS_INT8)
      for (int block : {chunk.block_of(key), chunk.block_of(key + LANES)}) {
        __builtin_prefetch(cache.key_scales(q.kv_head, block));
        __builtin_prefetch(cache.value_scales(q.kv_head, block));
      }
    // One round for each run of dimensions that has a scale of its own.
    int d = 0;
    do {
      bool is_latent = IS_INT8 && d < cache.latent_rank;
      int stop = is_latent ? cache.latent_rank : cache.head_dim;
      Tile<ROWS> tile;
      for (int count; d < stop; d += count) {
        int skipped = IS_INT8 ? d % STRIP : 0;
        count = std::min(STRIP - skipped, stop - d);
        tile.add_strip(packed + (d - skipped) * ROWS + skipped, count, [&](int i) {
          int at = (d + i) * BLOCK_SIZE;
          if constexpr (ROWS < TILE_ROWS)
            for (auto* soon : {next_low, next_high, low + to_values, high + to_values})
              __builtin_prefetch(soon + at, 0, 2);
          return Pair{load_entries(low + at), load_entries(high + at)};
        });
      }
      EACH_ROW(r) {
        store(chunk.scores_at(r, key) + is_latent * TO_LATENT_SCORES, tile.low[r]);
        store(chunk.scores_at(r, key + LANES) + is_latent * TO_LATENT_SCORES, tile.high[r]);
      }
    } while (IS_INT8 && d < cache.head_dim);
  }

  if constexpr (IS_INT8) apply_key_scales(cache, q.kv_head, chunk);
  weigh_keys(q, chunk, scoring, result);
  if constexpr (IS_INT8) apply_value_scales(cache, q.kv_head, chunk);

  int64_t width = cache.value_width();
  for (int64_t d = 0; d < width; d += PANEL) {
    Tile<ROWS> tile;
    // A block behind the window may have been reused, and even a weight of 0 keeps a NaN.
    int first = std::max(begin, q.first_key[0] / BLOCK_SIZE * BLOCK_SIZE);
    for (int key = first; key < end; key += BLOCK_SIZE) {
      int count = std::min(BLOCK_SIZE, end - key);
      if (cache.latent_rank) {
        alignas(64) float values[BLOCK_SIZE * PANEL];
        turn_to_values(keys_at(key) + d * BLOCK_SIZE, values);
        tile.add_strip(chunk.scores_at(0, key), count, [&](int i) {
          return Pair{load(values + i * PANEL), load(values + i * PANEL + LANES)};
        });
      } else {
        const Stored* values = cache.values<Stored>(q.kv_head, chunk.block_of(key)) + d;
        tile.add_strip(chunk.scores_at(0, key), count,
                       [&](int i) { return load_values(values + i * width); });
      }
    }
    EACH_ROW(r) {
      store(result.out + r * width + d, tile.low[r]);
      store(result.out + r * width + d + LANES, tile.high[r]);
    }
  }
}

inline void list_queries(const Batch& batch, const Cache& cache, int64_t window,
                         const int32_t* lookaheads, Selections selections,
                         std::vector<Queries>& list) {
  int group = cache.num_heads / cache.num_kv_heads;
  int64_t pieces = 0;
  list.clear();
  // Adds tiles for some tokens, or for one token that sees only the `chosen` keys.
  auto add = [&](int kv_head, int64_t sequence, int start, int stop, const Selection* chosen) {
    Tiling tiles((stop - start) * group);
    for (int64_t t = 0; t < tiles.count; t++) {
      Queries& q = list.emplace_back();
      q.block_table = chosen ? chosen->blocks : batch.block_table(cache.group, sequence);
      q.masks = chosen ? chosen->masks : nullptr;
      q.kv_head = kv_head;
      q.height = tiles.height(t);
      for (int r = 0, row = tiles.start(t); r < q.height; r++, row++) {
        q.token[r] = start + row / group;
        q.head[r] = kv_head * group + row % group;
        q.last_key[r] = chosen ? chosen->last_key() : batch.positions[q.token[r]];
        q.first_key[r] = window ? std::max<int64_t>(0, q.last_key[r] + 1 - window) : 0;
        if (lookaheads) q.last_key[r] += lookaheads[q.token[r]];
      }
      q.first_piece = pieces;
      pieces += q.num_chunks();
    }
  };
  for (int kv_head = 0; kv_head < cache.num_kv_heads; kv_head++)
    for (int64_t s = 0; s < batch.num_sequences; s++) {
      int start = batch.token_starts[s], stop = batch.token_starts[s + 1], dense_stop = stop;
      while (selections.words && dense_stop > start && selections[dense_stop - 1].count)
        dense_stop--;
      add(kv_head, s, start, dense_stop, nullptr);
      for (int token = dense_stop; token < stop; token++) {
        Selection chosen = selections[token];
        add(kv_head, s, token, token + 1, &chosen);
      }
    }
}

inline void attend(int64_t, const Batch* batch, const Cache* cache, const float* queries,
                   int64_t pitch, int64_t window, int64_t looks_ahead, double scale, double softcap,
                   const float* sinks, int32_t* selections, int64_t selection_words, float* y) {
  static std::vector<Queries> tiles;
  static std::vector<Partial> pieces;
  const int32_t* lookaheads = looks_ahead ? batch->lookaheads : nullptr;
  list_queries(*batch, *cache, window, lookaheads, {selections, selection_words}, tiles);
  int64_t dim = cache->head_dim, value_dim = cache->value_dim(), width = cache->value_width();
  Scoring scoring{float(scale), float(softcap)};

  auto compute = [&](const Queries& q, int index, Partial& result) {
    alignas(64) float packed[TILE_ROWS * MAX_KEY_DIM];
    for (int r = 0; r < q.height; r++)
      pack_row(packed, q.height, r, queries + q.token[r] * pitch + q.head[r] * dim, dim);
    with_rows(q.height, [&](auto ROWS) {
      auto kernel = cache->all_scales ? attend_chunk<ROWS, int8_t> : attend_chunk<ROWS, Element>;
      kernel(*cache, q, packed, q.first_chunk() + index, scoring, result);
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
      total.merge(piece(index), q.height, width);
    for (int r = 0; r < q.height; r++) {
      float* out = y + (q.token[r] * cache->num_heads + q.head[r]) * value_dim;
      float sunk = sinks ? std::exp(sinks[q.head[r]] - total.peak[r]) : 0;
      float share = 1 / (total.sum[r] + sunk);
      for (int64_t i = 0; i < value_dim; i++) out[i] = total.out[r * width + i] * share;
      if (cache->latent_rank) cache->change_basis(out, value_dim);
    }
  });
}
