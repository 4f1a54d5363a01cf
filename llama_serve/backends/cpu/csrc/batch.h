// The arrays of a Step (parallel/step.py), as backend.py hands them over.
#pragma once

#include <algorithm>
#include <cstdint>

struct Batch {
  int64_t num_sequences;
  const int32_t *token_ids, *positions, *token_starts, *block_tables, *table_starts;
  const int32_t* rope_variants;  // null if every token takes the first

  const int32_t* block_table_of_row(int64_t row) const {
    auto after = std::upper_bound(token_starts, token_starts + num_sequences, row);
    return block_tables + table_starts[after - token_starts - 1];
  }
};
