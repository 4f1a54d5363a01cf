// The small operations, which treat each token's row on its own.
#pragma once

#include <cmath>

#include "batch.h"
#include "threads.h"

INLINE void rms_norm(const float* x, const float* weight, float eps, int64_t width, float* y) {
  Vec squares = {};
  for (int64_t i = 0; i < width; i += LANES) {
    Vec v = load(x + i, width - i);
    squares += v * v;
  }
  float scale = 1 / std::sqrt(sum_of(squares) / width + eps);
  for (int64_t i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

// residual += scale * x; y = norm(residual). The first norm of a step has no residual yet: it
// passes x as both, and the residual becomes scale * x.
inline void add_norm(int64_t rows, const float* x, double scale, float* residual,
                     const float* weight, double eps, int64_t width, float* y) {
  for_each_row(rows, [&](int64_t row) {
    int64_t start = row * width;
    float factor = scale;
    if (x == residual)
      for (int64_t i = start; i < start + width; i++) residual[i] *= factor;
    else
      for (int64_t i = start; i < start + width; i++) residual[i] += factor * x[i];
    rms_norm(residual + start, weight, eps, width, y + start);
  });
}

inline void act_and_mul(int64_t rows, const float* gate_up, int64_t width, float* y) {
  for_each_row(rows, [&](int64_t row) {
    const float *gates = gate_up + 2 * row * width, *ups = gates + width;
    for (int64_t i = 0; i < width; i += LANES) {
      Vec gate = load(gates + i, width - i);
      Vec silu = gate / (1 + exp(-max(gate, splat(-88))));
      store(y + row * width + i, silu * load(ups + i, width - i), width - i);
    }
  });
}

inline void rope_table(int64_t rows, const Batch* batch, const float* frequencies,
                       double amplitude, int64_t pairs, float* y) {
  for_each_row(rows, [&](int64_t row) {
    int64_t variant = batch->rope_variants ? batch->rope_variants[row] : 0;
    for (int64_t i = 0; i < pairs; i++) {
      float angle = batch->positions[row] * frequencies[variant * pairs + i];
      y[2 * row * pairs + i] = std::cos(angle) * float(amplitude);
      y[(2 * row + 1) * pairs + i] = std::sin(angle) * float(amplitude);
    }
  });
}
