// Quantized matrices (llama_serve/quant/format.py), as [outputs / LANES][inputs / UNIT] blocks.
#pragma once

#include <stdexcept>

#include "batch.h"
#include "matrix.h"
#include "threads.h"

constexpr int UNIT = 32, QUADS = UNIT / 4;

// UNIT inputs of LANES outputs. A lane of a vector holds four neighbouring codes of one output.
template <int CODE_BITS, int GROUP_SIZE, bool HAS_OFFSETS>
struct Block {
  static constexpr int BITS = CODE_BITS, GROUPS = UNIT / GROUP_SIZE;
  static constexpr bool OFFSETS = HAS_OFFSETS;
  static constexpr int FACTORS = GROUPS + OFFSETS;
  static constexpr int ZERO = OFFSETS ? 0 : 1 << (BITS - 1);  // the code that stands for no weight
  // Codes of fewer than 8 bits lie in two parts, each of which divides a byte evenly.
  static constexpr int LOW = BITS == 8 ? 8 : 4, HIGH = BITS - LOW;

  uint8_t planes[BITS][4 * LANES];  // the low parts, quad after quad, and then the high ones
  float16 factors[FACTORS][LANES];  // each group's scale, and then the offset

  void put(int lane, const uint8_t* codes) {
    for (int q = 0; q < QUADS; q++) {
      uint32_t quad = read<uint32_t>(codes + 4 * q);
      put_part<LOW>(q * LOW, lane, quad);
      if constexpr (HIGH) put_part<HIGH>(QUADS * LOW + q * HIGH, lane, quad >> LOW);
    }
  }

  INLINE Bits quad(int q) const {
    if constexpr (!HIGH) return part<LOW, 0>(q * LOW);
    return part<LOW, 0>(q * LOW) | part<HIGH, LOW>(QUADS * LOW + q * HIGH);
  }

  INLINE void dequantize(Vec (&weights)[UNIT]) const {
    Vec offset = OFFSETS ? load(factors[FACTORS - 1]) : Vec{};
    UNROLLED for (int i = 0; i < UNIT; i++) {
      Ints code = (Ints)(quad(i / 4) >> i % 4 * 8 & 255) - ZERO;
      weights[i] = __builtin_convertvector(code, Vec) * load(factors[i / GROUP_SIZE]) + offset;
    }
  }

 private:
  static constexpr uint32_t mask(int width) { return ((1 << width) - 1) * 0x01010101u; }

  template <int WIDTH>
  void put_part(int bit, int lane, uint32_t quad) {
    uint8_t* to = planes[bit / 8] + 4 * lane;
    uint32_t merged = read<uint32_t>(to) | (quad & mask(WIDTH)) << bit % 8;
    std::memcpy(to, &merged, sizeof merged);
  }

  template <int WIDTH, int PLACE>  // WIDTH bits of each byte, moved to start at bit PLACE
  INLINE Bits part(int bit) const {
    Bits plane = read<Bits>(planes[bit / 8]);
    int shift = bit % 8 - PLACE;
    return (shift < 0 ? plane << -shift : plane >> shift) & mask(WIDTH) << PLACE;
  }
};

// Calls `body` with the matrix's blocks, as their own type.
template <class Body>
void with_blocks(const Matrix& m, Body body) {
  if (m.bits == 8) return body(static_cast<Block<8, 32, false>*>(m.data));
  if (m.bits == 6) return body(static_cast<Block<6, 16, false>*>(m.data));
  if (m.bits == 5 && m.has_offsets) return body(static_cast<Block<5, 32, true>*>(m.data));
  if (m.bits == 5) return body(static_cast<Block<5, 32, false>*>(m.data));
  if (m.bits != 4) throw std::invalid_argument("no kernel reads codes of this width");
  if (m.has_offsets) return body(static_cast<Block<4, 32, true>*>(m.data));
  body(static_cast<Block<4, 32, false>*>(m.data));
}

// Writes `rows` rows into a zeroed matrix, from its output `first` on.
inline void pack_quantized(int64_t rows, const uint8_t* codes, const float16* factors,
                           int64_t first, const Matrix* matrix) {
  int64_t depth = matrix->inputs / UNIT;
  with_blocks(*matrix, [&](auto* blocks) {
    for_each_row(rows, [&](int64_t row) {
      int64_t lane = (first + row) % LANES;
      for (int64_t k = 0, index = row * depth; k < depth; k++, index++) {
        auto& block = blocks[(first + row) / LANES * depth + k];
        block.put(lane, codes + index * UNIT);
        for (int i = 0; i < block.FACTORS; i++)
          block.factors[i][lane] = factors[index * block.FACTORS + i];
      }
    });
  });
}

inline void embed_quantized(int64_t rows, const Batch* batch, const Matrix* table, int64_t first_id,
                            float* y) {
  int64_t depth = table->inputs / UNIT;
  with_blocks(*table, [&](auto* blocks) {
    for_each_row(rows, [&](int64_t row) {
      int64_t id = batch->token_ids[row] - first_id;
      for (int64_t k = 0; k < depth; k++) {
        Vec weights[UNIT] = {};
        if (id >= 0 && id < table->outputs) blocks[id / LANES * depth + k].dequantize(weights);
        for (int i = 0; i < UNIT; i++)
          y[(row * depth + k) * UNIT + i] = weights[i][id & (LANES - 1)];
      }
    });
  });
}
