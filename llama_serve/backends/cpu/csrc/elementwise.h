// The small operations, which treat each token's row on its own.
#pragma once

#include <cmath>

#include "batch.h"
#include "threads.h"

INLINE void rms_norm(const float* x, const float* weight, float eps, int64_t width, float* y) {
  float scale = 1 / std::sqrt(dot(x, x, width) / width + eps);
  map_vectors(y, width, [=](int64_t i, int64_t n) INLINED {
    return load(x + i, n) * scale * load(weight + i, n);
  });
}

inline void norm_rows(int64_t rows, const float* x, const float* weight, double eps, int64_t width,
                      float* y) {
  for_each_row(rows, [&](int64_t row) {
    rms_norm(x + row * width, weight, eps, width, y + row * width);
  });
}

inline void add(int64_t rows, const float* x, const float* other, double scale, int64_t width,
                float* y) {
  for_each_row(rows, [&](int64_t row) {
    for (int64_t i = row * width; i < (row + 1) * width; i++) y[i] = x[i] + float(scale) * other[i];
  });
}

// residual = gain * (residual + scale * post_norm(x)); y = norm(residual). The gain and the norms
// may be null. The first call of a step has no residual yet, and passes x as both.
inline void add_norm(int64_t rows, float* x, const float* post_weight, double post_eps,
                     double scale, const float* gain, float* residual, const float* weight,
                     double eps, int64_t width, float* y) {
  for_each_row(rows, [&](int64_t row) {
    int64_t start = row * width;
    float inner = scale, outer = gain ? *gain : 1;
    if (post_weight) rms_norm(x + start, post_weight, post_eps, width, x + start);
    map_vectors(residual + start, width, [=](int64_t i, int64_t n) INLINED {
      Vec update = load(x + start + i, n) * inner;
      return (x == residual ? update : load(residual + start + i, n) + update) * outer;
    });
    if (weight) rms_norm(residual + start, weight, eps, width, y + start);
  });
}

struct Activation {  // as in backends/specs.py
  float slope, cubic, limit, up_offset, is_sigmoid;

  INLINE Vec operator()(Vec gate, Vec up) const {
    Vec most = splat(limit);  // Each comparison is false for NaN, which therefore stays.
    gate = gate > most ? most : gate;
    up = up > most ? most : up < -most ? -most : up;
    Vec logit = max(splat(-88), gate * (slope + cubic * gate * gate));
    return (is_sigmoid ? splat(1) : gate) / (1 + exp(-logit)) * (up + up_offset);
  }
};

// If `up` is null, each row of `gate` has its gates and then its ups.
inline void act_and_mul(int64_t rows, const float* gate, const float* up,
                        const Activation* activation, int64_t width, float* y) {
  for_each_row(rows, [&, act = *activation](int64_t row) {
    const float* gates = gate + (up ? 1 : 2) * row * width;
    const float* ups = up ? up + row * width : gates + width;
    map_vectors(y + row * width, width, [=](int64_t i, int64_t n) INLINED {
      return act(load(gates + i, n), load(ups + i, n));
    });
  });
}

inline void silu(int64_t rows, const float* x, int64_t pitch, double scale, int64_t width,
                 float* y) {
  for_each_row(rows, [&](int64_t row) {
    for (int64_t i = 0; i < width; i += LANES) {
      Vec v = load(x + row * pitch + i, width - i) * float(scale);
      store(y + row * width + i, v * sigmoid(v), width - i);
    }
  });
}

inline void sigmoid_gate(int64_t rows, const float* x, const float* weight, int64_t inputs,
                         int64_t width, float* values) {
  for_each_row(rows, [&](int64_t row) {
    float gate = sigmoid(dot(x + row * inputs, weight, inputs));
    for (int64_t i = row * width; i < (row + 1) * width; i++) values[i] *= gate;
  });
}

inline void embed_images(int64_t, const Batch* batch, double scale, int64_t width, float* x) {
  const float* rows = batch->image_rows;
  for (int64_t row = 0; row < batch->num_image_tokens; row++) {
    float* to = x + batch->image_tokens[row] * width;
    for (int64_t i = 0; i < width; i++) to[i] = rows ? rows[row * width + i] * float(scale) : 0;
  }
}

inline void rope_table(int64_t rows, const Batch* batch, const float* frequencies,
                       const int32_t* axes, double amplitude, int64_t pairs, float* y) {
  const int32_t* shifts = axes ? batch->rope_shifts : nullptr;
  for_each_row(rows, [&](int64_t row) {
    int64_t variant = batch->rope_variants ? batch->rope_variants[row] : 0;
    for (int64_t i = 0; i < pairs; i++) {
      int position = batch->positions[row] + (shifts ? shifts[row * NUM_AXES + axes[i]] : 0);
      float angle = position * frequencies[variant * pairs + i];
      y[2 * row * pairs + i] = std::cos(angle) * float(amplitude);
      y[(2 * row + 1) * pairs + i] = std::sin(angle) * float(amplitude);
    }
  });
}
