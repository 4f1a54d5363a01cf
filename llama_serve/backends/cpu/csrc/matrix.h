// What the dense and the quantized matmul take.
#pragma once

#include <cstdint>

// What a stored scale means, as in quant/format.py.
enum Scaling : int64_t { HALF, EXPONENT, MULTIPLE, NIBBLES, FLOAT8, WIDE };
// How a code stands for a level: by itself, through a table, or as a floating-point number.
enum Coding : int64_t { UNIFORM, TABLE, E4M3 };

// A run of a matrix's outputs, as packing.py describes it.
struct Matrix {
  void* data;
  int64_t inputs, outputs;

  // These are zeros unless it is quantized.
  int64_t bits, group_size, has_offsets;
  Scaling scaling;
  Coding coding;
  int64_t level_bits;   // what the table's levels need, with their sign
  const int8_t* table;  // 16 levels
  int64_t phase;        // how many blocks of the first super-block lie before the first input
  // Under act-order, the width of x, of which `inputs` int32 at the matrix's end choose the inputs.
  int64_t ordered_width;

  int64_t stride;  // in bytes, to the next expert's matrix

  // The input that each column of an expert's matrix takes, or null if they are in order.
  const int32_t* order(int64_t expert) const {
    if (!ordered_width) return nullptr;
    char* end = static_cast<char*>(data) + (expert + 1) * stride;
    return reinterpret_cast<const int32_t*>(end) - inputs;
  }
};

// Neighbouring rows that are multiplied by one expert's matrix. A plain matrix is expert 0.
struct Span {
  int64_t expert, first, count;
};

// The rows to multiply, in spans that follow each other.
struct Rows {
  const float* values;
  const int32_t* indices;  // each row's place in `values`; null if they are in order
  const Span* spans;
  int64_t num_spans;

  const Span* begin() const { return spans; }
  const Span* end() const { return spans + num_spans; }
  int64_t count() const { return end()[-1].first + end()[-1].count; }
  const float* row(int64_t index, int64_t width) const {
    return values + (indices ? indices[index] : index) * width;
  }
};
