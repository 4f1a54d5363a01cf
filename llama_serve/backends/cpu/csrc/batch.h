// The arrays of a Step (parallel/step.py), as backend.py hands them over.
#pragma once

#include <algorithm>
#include <cstdint>

constexpr int NUM_AXES = 3;

struct Batch {  // An empty array is null.
  int64_t num_sequences, group_stride, num_image_tokens;
  const int32_t *token_ids, *positions, *token_starts, *block_tables, *table_starts;
  const int32_t *rope_variants, *rope_shifts, *lookaheads, *image_tokens;
  const float* image_rows;
  const int32_t* state_plan;  // as parallel/state_plan.py lays it out

  const int32_t* block_table(int64_t cache_group, int64_t sequence) const {
    return block_tables + cache_group * group_stride + table_starts[sequence];
  }
  int64_t sequence_of(int64_t row) const {
    return std::upper_bound(token_starts, token_starts + num_sequences, row) - token_starts - 1;
  }
};
