// Token masks, and sampling without a sort that chooses the same tokens as ReferenceBackend.sample.
#pragma once

#include <cmath>

#include "threads.h"

struct Draw {  // DRAW in backends/base.py
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  uint32_t key;
};

constexpr int32_t NO_TOKEN = -1;

// See Backend.mask_logits.
inline void mask_logits(int64_t count, const int32_t* rows, const uint32_t* masks, int64_t size,
                        float* logits) {
  Bits lane_bits = {};
  for (int lane = 0; lane < LANES; lane++) lane_bits[lane] = 1u << lane;
  pool->run(count, [&](int64_t index) {
    float* row = logits + rows[index] * size;
    const uint32_t* mask = masks + index * ceil_div(size, 32);
    map_vectors(row, size, [=](int64_t i, int64_t left) {
      return (lane_bits & mask[i / 32] >> i % 32) != 0 ? load(row + i, left) : splat(-INFINITY);
    });
  });
}

// The number, or else the sum, of the weights that reach `floor`.
template <bool COUNT>
float total_from(const float* weights, int64_t size, float floor) {
  Vec totals[4] = {};  // several, so that no addition waits for the one before
  for (int64_t i = 0; i < size; i += 4 * LANES)
    for (int j = 0; j < 4; j++) {
      Vec v = load(weights + i + j * LANES, size - i - j * LANES, -1);
      totals[j] += v >= floor ? (COUNT ? splat(1) : v) : Vec{};
    }
  return sum_of(totals[0] + totals[1] + totals[2] + totals[3]);
}

// The highest floor that leaves a total of `wanted`, by bisection: floats order as their bits do.
template <bool COUNT>
float highest_floor(const float* weights, int64_t size, float wanted) {
  uint32_t low = 0, high = 0x3f800001;  // just above 1
  while (high - low > 1) {
    uint32_t middle = (low + high) / 2;
    float total = total_from<COUNT>(weights, size, read<float>(&middle));
    (total >= wanted ? low : high) = middle;
    if (COUNT && total == wanted) break;
  }
  return read<float>(&low);
}

INLINE float uniform_noise(uint32_t key, uint32_t token) {
  uint32_t bits = token * 0x9e3779b9 ^ key;
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return std::min((float(bits ^ bits >> 16) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
}

// Neighbouring tokens, which are passed over together if all are unlikely.
constexpr int SHEAF = 64;

// A logit below which no token can be chosen, given each sheaf's greatest.
inline float cutoff(const float* peaks, int64_t count, float peak, const Draw& draw) {
  float hopeless = peak - 27 * draw.temperature;  // The noise spans a factor of e^26.
  if (draw.top_k <= 0 || draw.top_k > count) return hopeless;
  thread_local std::vector<float> ranked;
  ranked.assign(peaks, peaks + count);
  std::nth_element(ranked.begin(), ranked.end() - draw.top_k, ranked.end());
  // If k sheaves reach a logit, so do k tokens. Those a little lower may round to the same weight.
  return std::max(hopeless, ranked[count - draw.top_k] - 1e-5f * draw.temperature);
}

inline int32_t sample_row(float* row, int64_t size, const Draw& draw) {
  thread_local std::vector<float> peak_buffer;
  thread_local std::vector<int32_t> token_buffer;
  int64_t sheaves = ceil_div(size, SHEAF);
  float *peaks = reserve(peak_buffer, sheaves), peak = -INFINITY;
  Ints nans = {};
  for (int64_t s = 0; s < sheaves; s++) {
    Vec best = splat(-INFINITY);
    for (int64_t i = s * SHEAF; i < (s + 1) * SHEAF; i += LANES) {
      Vec v = load(row + i, size - i, -INFINITY);
      best = max(best, v);
      nans |= v != v;
    }
    peak = std::max(peak, peaks[s] = max_of(best));
  }
  if (!std::isfinite(peak + sum_of((Vec)nans))) return NO_TOKEN;
  if (draw.temperature == 0) {
    int64_t start = (std::find(peaks, peaks + sheaves, peak) - peaks) * SHEAF;
    return std::find(row + start, row + size, peak) - row;
  }

  // Move the tokens that stand a chance to the front, so that the later stages have little to read.
  float least = cutoff(peaks, sheaves, peak, draw);
  int32_t* tokens = reserve(token_buffer, size);
  int64_t kept = 0;
  for (int64_t s = 0; s < sheaves; s++)
    for (int64_t i = s * SHEAF; peaks[s] >= least && i < std::min(size, (s + 1) * SHEAF); i++) {
      tokens[kept] = i;
      row[kept] = row[i];
      kept += row[i] >= least;
    }
  for (int64_t i = 0; i < kept; i += LANES)  // From here on: weights, of which the greatest is 1.
    store(row + i, exp((load(row + i, kept - i, peak) - peak) / draw.temperature), kept - i);

  float floor = draw.top_k > 0 ? highest_floor<true>(row, kept, draw.top_k) : 0;
  if (draw.top_p < 1)
    floor = highest_floor<false>(row, kept, draw.top_p * total_from<false>(row, kept, floor));
  floor = std::max(floor, draw.min_p);

  int32_t winner = NO_TOKEN;
  float best = 0;
  for (int64_t i = 0; i < kept; i++) {
    float uniform = uniform_noise(draw.key, tokens[i]);
    // The exponential noise is never below the uniform one, so few tokens need the logarithm.
    if (row[i] <= best * uniform || row[i] < floor) continue;
    if (float score = row[i] / -std::log1p(-uniform); score > best)
      best = score, winner = tokens[i];
  }
  return winner;
}

inline void sample(int64_t rows, float* logits, int64_t size, const Draw* draws, int32_t* tokens) {
  pool->run(rows,
            [&](int64_t row) { tokens[row] = sample_row(logits + row * size, size, draws[row]); });
}
