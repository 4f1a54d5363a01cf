// What the dense and the quantized matmul take.
#pragma once

#include <cstdint>

// What a stored scale means: itself, a multiple of its super-block's scale, or a power of two.
enum ScaleType : int64_t { HALF, MULTIPLE, EXPONENT };

// A run of a matrix's outputs, as packing.py describes it.
struct Matrix {
  void* data;
  int64_t inputs, outputs;
  int64_t bits, has_offsets;  // if it is quantized
  ScaleType scale_type;
  int64_t phase;   // how many blocks of the first super-block lie before the first input
  int64_t stride;  // in bytes, to the next expert's matrix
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
