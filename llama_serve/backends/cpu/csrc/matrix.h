// A run of a matrix's outputs, as packing.py describes it.
#pragma once

#include <cstdint>

struct Matrix {
  void* data;
  int64_t inputs, outputs;
  int64_t bits, has_offsets;  // if it is quantized
};
