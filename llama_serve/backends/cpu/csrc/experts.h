// A mixture of experts: choosing each token's experts, and running them.
// A row of `routes` has top_k expert ids, as floats, and then their weights.
#pragma once

#include <cmath>
#include <numeric>

#include "elementwise.h"
#include "linear.h"
#include "quantized.h"

struct Routing {  // as in backends/specs.py
  int64_t num_experts, top_k, num_groups, top_groups, is_sigmoid, renormalizes;
};

// The first of the greatest values, which is then ruled out.
INLINE int64_t take_best(float* values, int64_t count) {
  int64_t best = std::max_element(values, values + count) - values;
  values[best] = -INFINITY;
  return best;
}

// Rules out the experts of all but the best groups. A group scores the sum of its best two.
inline void keep_best_groups(const Routing& routing, float* ranks) {
  thread_local std::vector<float> buffer;
  float* sums = reserve(buffer, routing.num_groups);
  int64_t size = routing.num_experts / routing.num_groups;
  for (int64_t g = 0; g < routing.num_groups; g++) {
    float best[2];
    std::partial_sort_copy(ranks + g * size, ranks + (g + 1) * size, best, best + 2,
                           std::greater<>());
    sums[g] = best[0] + best[1];
  }
  for (int64_t i = 0; i < routing.top_groups; i++) take_best(sums, routing.num_groups);
  for (int64_t g = 0; g < routing.num_groups; g++)
    if (sums[g] != -INFINITY) std::fill_n(ranks + g * size, size, -INFINITY);
}

// Turns one row's logits into `scores`, in place, and writes its row of routes.
inline void choose_experts(const Routing& routing, const float* bias, const float* expert_scales,
                           float scale, float* scores, float* route) {
  thread_local std::vector<float> buffer;
  int64_t count = routing.num_experts, top_k = routing.top_k;
  float* ranks = reserve(buffer, count);
  float peak = *std::max_element(scores, scores + count);
  Vec totals = {};
  for (int64_t i = 0; i < count; i += LANES) {
    Vec logits = load(scores + i, count - i, -INFINITY);
    Vec v = routing.is_sigmoid ? 1 / (1 + exp(-max(logits, splat(-88)))) : exp(logits - peak);
    store(scores + i, v, count - i);
    totals += v;
  }
  float unit = routing.is_sigmoid ? 1 : 1 / sum_of(totals), total = 1e-20f;
  for (int64_t i = 0; i < count; i++) {
    float rank = (scores[i] *= unit) + (bias ? bias[i] : 0);
    ranks[i] = std::isfinite(rank) ? rank : 0;  // A row of NaN must still choose real experts.
  }
  if (routing.top_groups < routing.num_groups) keep_best_groups(routing, ranks);
  for (int64_t j = 0; j < top_k; j++) {
    int64_t id = take_best(ranks, count);
    route[j] = id;
    total += route[top_k + j] = scores[id];
  }
  if (routing.renormalizes) scale /= total;
  for (int64_t j = 0; j < top_k; j++)
    route[top_k + j] *= scale * (expert_scales ? expert_scales[int64_t(route[j])] : 1);
}

inline void route(int64_t rows, const float* x, int64_t width, const float* weight,
                  const float* logit_bias, const float* bias, const float* expert_scales,
                  const Routing* routing, double scale, float* routes) {
  constexpr int EXPERTS = 8, ROWS = 16;  // in a task; the experts' sums run side by side
  static std::vector<float> buffer;
  int64_t count = routing->num_experts, parts = ceil_div(count, EXPERTS);
  float* logits = reserve(buffer, rows * count);
  pool->run(ceil_div(rows, ROWS) * parts, [&](int64_t task) {
    int64_t first = task % parts * EXPERTS, top = task / parts * ROWS;
    const float* weights[EXPERTS];
    for (int e = 0; e < EXPERTS; e++)
      weights[e] = weight + std::min(first + e, count - 1) * width;
    for (int64_t row = top; row < std::min(rows, top + ROWS); row++) {
      Vec sums[EXPERTS] = {};
      for (int64_t i = 0; i < width; i += LANES) {
        Vec inputs = load(x + row * width + i, width - i);
        UNROLLED for (int e = 0; e < EXPERTS; e++)
          sums[e] += inputs * load(weights[e] + i, width - i);
      }
      for (int e = 0; e < std::min<int64_t>(EXPERTS, count - first); e++)
        logits[row * count + first + e] = sum_of(sums[e]) + (logit_bias ? logit_bias[first + e] : 0);
    }
  });
  for_each_row(rows, [&](int64_t row) {
    choose_experts(*routing, bias, expert_scales, scale, logits + row * count,
                   routes + row * 2 * routing->top_k);
  });
}

// One projection of every expert, as runs of outputs in one format each (packing.py's Stack).
struct Stack {
  int64_t num_experts, outputs, num_runs;
  const Matrix* runs[2];  // the first expert's

  // `biases` is [experts][outputs], or null.
  void multiply(const Rows& x, const float* biases, float* y) const {
    for (int64_t i = 0, column = 0; i < num_runs; column += runs[i++]->outputs)
      (runs[i]->bits ? multiply_quantized : multiply_dense)(x, *runs[i], nullptr, outputs,
                                                            y + column);
    if (!biases) return;
    for_each_row(x.count(), [&](int64_t row) {
      auto is_past = [&](const Span& span) { return span.first + span.count <= row; };
      int64_t expert = std::partition_point(x.begin(), x.end(), is_past)->expert;
      for (int64_t i = 0; i < outputs; i++) y[row * outputs + i] += biases[expert * outputs + i];
    });
  }
};

// Each head is an expert that every row goes through, with its own part of the row.
inline void linear_by_head(int64_t rows, const float* x, const Stack* stack, float* y) {
  static std::vector<float> buffer;
  static std::vector<int32_t> index_buffer;
  static std::vector<Span> spans;
  int64_t heads = stack->num_experts, width = stack->outputs;
  float* results = reserve(buffer, heads * rows * width);
  int32_t* indices = reserve(index_buffer, heads * rows);
  spans.clear();
  for (int64_t head = 0; head < heads; head++) {
    spans.push_back({head, head * rows, rows});
    for (int64_t row = 0; row < rows; row++) indices[head * rows + row] = row * heads + head;
  }
  stack->multiply({x, indices, spans.data(), heads}, nullptr, results);
  for_each_row(heads * rows, [&](int64_t i) {
    std::copy_n(results + i * width, width, y + indices[i] * width);
  });
}

// LoRA's term for one projection of every expert.
struct LowRank {
  const Stack *first, *second;

  void add_to(const Rows& x, float* y) const {
    static std::vector<float> buffers[2];
    int64_t count = x.count(), width = second->outputs;
    float* inner = reserve(buffers[0], count * first->outputs);
    float* term = reserve(buffers[1], count * width);
    first->multiply(x, nullptr, inner);
    second->multiply({inner, nullptr, x.begin(), x.end() - x.begin()}, nullptr, term);
    for_each_row(count, [&](int64_t row) {
      for (int64_t i = row * width; i < (row + 1) * width; i++) y[i] += term[i];
    });
  }
};

struct Mlps {  // as ExpertMlps in backends/specs.py
  const Stack &gate_up, &down;
  const float *gate_up_bias, *down_bias;
  const LowRank *gate_up_term, *down_term;  // or null
  const Activation* activation;
};

// A token and one of its experts.
struct Assignment {
  int32_t row;
  float weight;
};

// Runs some experts on their tokens, and adds the weighted results to y.
inline void run_experts(const std::vector<Span>& spans, const Assignment* assignments,
                        const float* x, const Mlps& mlps, float* y) {
  static std::vector<float> buffers[3];
  static std::vector<int32_t> index_buffer;
  int64_t count = spans.back().first + spans.back().count, width = mlps.down.outputs;
  int64_t units = mlps.gate_up.outputs / 2;
  float* gates = reserve(buffers[0], count * 2 * units);
  float* active = reserve(buffers[1], count * units);
  float* results = reserve(buffers[2], count * width);
  int32_t* indices = reserve(index_buffer, count);
  for (int64_t i = 0; i < count; i++) indices[i] = assignments[i].row;
  int64_t num_spans = spans.size();
  Rows inputs{x, indices, spans.data(), num_spans};
  Rows activations{active, nullptr, spans.data(), num_spans};
  mlps.gate_up.multiply(inputs, mlps.gate_up_bias, gates);
  if (mlps.gate_up_term) mlps.gate_up_term->add_to(inputs, gates);
  act_and_mul(count, gates, nullptr, mlps.activation, units, active);
  mlps.down.multiply(activations, mlps.down_bias, results);
  if (mlps.down_term) mlps.down_term->add_to(activations, results);
  // Threads divide the columns, since several of these experts may add to one row.
  int64_t parts = std::min<int64_t>(pool->size, ceil_div(count, 16));
  int64_t share = round_up(ceil_div(width, parts), LANES);
  pool->run(parts, [&](int64_t part) {
    for (int64_t i = 0; i < count; i++) {
      float weight = assignments[i].weight;
      float* sum = y + assignments[i].row * width + part * share;
      const float* result = results + i * width + part * share;
      map_vectors(sum, std::min(share, width - part * share), [=](int64_t c, int64_t n) INLINED {
        return load(sum + c, n) + weight * load(result + c, n);
      });
    }
  });
}

// y = base + the weighted sum of each row's experts. `base` may be null.
// Tokens are sorted by expert, so that each chosen expert is read once. A row's results are added
// in the order of the experts' ids, whichever other rows share the step.
inline void experts(int64_t rows, const float* x, const float* routes, int64_t top_k,
                    const Stack* gate_up, const float* gate_up_bias, const Stack* down,
                    const float* down_bias, const LowRank* gate_up_term, const LowRank* down_term,
                    const Activation* activation, const float* base, float* y) {
  // Experts run in waves of about this many rows a thread, which keeps the results in cache.
  constexpr int64_t WAVE_ROWS = 64;
  static std::vector<Assignment> buffer;
  static std::vector<int64_t> ends;
  static std::vector<Span> spans;
  int64_t num_experts = gate_up->num_experts, width = down->outputs;
  Mlps mlps{*gate_up, *down, gate_up_bias, down_bias, gate_up_term, down_term, activation};
  auto expert_of = [&](int64_t row, int64_t j) { return int64_t(routes[row * 2 * top_k + j]); };

  ends.assign(num_experts + 1, 0);
  for (int64_t row = 0; row < rows; row++)
    for (int64_t j = 0; j < top_k; j++) ends[expert_of(row, j) + 1]++;
  std::partial_sum(ends.begin(), ends.end(), ends.begin());  // so far, where each expert starts
  Assignment* sorted = reserve(buffer, rows * top_k);
  for (int64_t row = 0; row < rows; row++)
    for (int64_t j = 0; j < top_k; j++)
      sorted[ends[expert_of(row, j)]++] = {int32_t(row), routes[(row * 2 + 1) * top_k + j]};

  for_each_row(rows, [&](int64_t row) {
    for (int64_t i = row * width; i < (row + 1) * width; i++) y[i] = base ? base[i] : 0;
  });
  for (int64_t expert = 0, first = 0, next = 0; first < rows * top_k; first = next) {
    spans.clear();
    for (; expert < num_experts && next - first < WAVE_ROWS * pool->size; next = ends[expert++])
      if (ends[expert] > next) spans.push_back({expert, next - first, ends[expert] - next});
    run_experts(spans, sorted + first, x, mlps, y);
  }
}
