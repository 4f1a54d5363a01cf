// Quantized matrices (llama_serve/quant/format.py), as [outputs / LANES][inputs / UNIT] blocks.
// In a K-quant, the scales of each super-block precede those of its blocks that the matrix has.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "batch.h"
#include "dot.h"
#include "matrix.h"
#include "threads.h"

constexpr int UNIT = 32, QUADS = UNIT / 4, SUPER_BLOCK = 256 / UNIT;  // the last, in blocks

// The levels that codes stand for. Dot products take them unsigned: plus ZERO, in BITS bits.
template <int CODE_BITS, bool HAS_OFFSETS>
struct Uniform {
  static constexpr int BITS = CODE_BITS, ZERO = HAS_OFFSETS ? 0 : 1 << (BITS - 1);
  static INLINE Bits of(Bits codes) { return codes; }
};

struct E2M1 {
  static constexpr int BITS = 5, ZERO = 12;
  static constexpr uint8_t TABLE[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  static INLINE Bits of(Bits codes) { return look_up(TABLE, codes); }
};

// A super-block's scale and offset for LANES outputs: as stored, and widened.
using StoredSuperScales = float16[2][LANES];
struct SuperScales {
  Vec scale, offset;
};

// UNIT inputs of LANES outputs. A lane of a vector holds four neighbouring codes of one output.
template <int BITS, int GROUP_SIZE, bool HAS_OFFSETS, ScaleType SCALE_TYPE,
          class LevelType = Uniform<BITS, HAS_OFFSETS>>
struct Block {
  using Levels = LevelType;
  using Factor = std::conditional_t<SCALE_TYPE == HALF, float16,
                                    std::conditional_t<SCALE_TYPE == MULTIPLE, int8_t, uint8_t>>;
  static constexpr bool OFFSETS = HAS_OFFSETS, SUPER_BLOCKS = SCALE_TYPE == MULTIPLE;
  static constexpr int GROUPS = UNIT / GROUP_SIZE, FACTORS = GROUPS + OFFSETS;
  // Codes of fewer than 8 bits lie in two parts, each of which divides a byte evenly.
  static constexpr int LOW = BITS == 8 ? 8 : 4, HIGH = BITS - LOW;

  uint8_t planes[BITS][4 * LANES];  // the low parts, quad after quad, and then the high ones
  Factor factors[FACTORS][LANES];   // each group's scale, and then the offset

  void put(int lane, const uint8_t* codes) {
    for (int q = 0; q < QUADS; q++) {
      uint32_t quad = read<uint32_t>(codes + 4 * q);
      put_part<LOW>(q * LOW, lane, quad);
      if constexpr (HIGH) put_part<HIGH>(QUADS * LOW + q * HIGH, lane, quad >> LOW);
    }
  }

  // The unsigned levels of four inputs.
  INLINE Bits quad(int q) const {
    if constexpr (!HIGH) return Levels::of(part<LOW, 0>(q * LOW));
    return part<LOW, 0>(q * LOW) | part<HIGH, LOW>(QUADS * LOW + q * HIGH);
  }

  INLINE Vec factor(int i, const SuperScales& super) const {
    if constexpr (SCALE_TYPE == HALF) {
      return load(factors[i]);
    } else if constexpr (SCALE_TYPE == MULTIPLE) {
      Vec multiple = __builtin_convertvector(load_bytes(factors[i]), Vec);
      return multiple * (i < GROUPS ? super.scale : super.offset);
    } else {  // 2 ** (stored - 128), which is subnormal for 0 and 1
      Ints stored = load_bytes(factors[i]);
      Ints normal = (stored - 1) * (1 << 23), subnormal = (stored + 1) << 21;
      return (Vec)(normal > subnormal ? normal : subnormal);
    }
  }

  INLINE void dequantize(const SuperScales& super, Vec (&weights)[UNIT]) const {
    Vec offset = OFFSETS ? factor(FACTORS - 1, super) : Vec{};
    UNROLLED for (int i = 0; i < UNIT; i++) {
      Ints level = (Ints)(quad(i / 4) >> i % 4 * 8 & 255) - Levels::ZERO;
      weights[i] = __builtin_convertvector(level, Vec) * factor(i / GROUP_SIZE, super) + offset;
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

// Finds the blocks of one expert's matrix. A panel is all the blocks of LANES outputs.
template <class BlockType>
struct Panels {
  using Block = BlockType;
  static constexpr int64_t SUPER_BYTES = Block::SUPER_BLOCKS ? sizeof(StoredSuperScales) : 0;

  char* data;
  int64_t depth, phase;  // in blocks
  int64_t panel_bytes;

  explicit Panels(const Matrix& m, int64_t expert = 0)
      : data(static_cast<char*>(m.data) + expert * m.stride),
        depth(m.inputs / UNIT),
        phase(m.phase),
        panel_bytes(depth * sizeof(Block) + ceil_div(phase + depth, SUPER_BLOCK) * SUPER_BYTES) {}

  // The number of block k's super-block, and the block after that super-block's last.
  INLINE int64_t super_block(int64_t k) const { return uint64_t(phase + k) / SUPER_BLOCK; }
  INLINE int64_t super_block_end(int64_t k) const {
    if (!Block::SUPER_BLOCKS) return depth;
    return std::min(depth, (super_block(k) + 1) * SUPER_BLOCK - phase);
  }

  INLINE Block* block(int64_t panel, int64_t k) const {
    char* start = data + panel * panel_bytes + (super_block(k) + 1) * SUPER_BYTES;
    return reinterpret_cast<Block*>(start) + k;
  }

  INLINE StoredSuperScales& stored_super_scales(int64_t panel, int64_t k) const {
    int64_t first = std::max<int64_t>(super_block(k) * SUPER_BLOCK - phase, 0);
    return reinterpret_cast<StoredSuperScales*>(block(panel, first))[-1];
  }

  INLINE SuperScales super_scales(int64_t panel, int64_t k) const {
    if (!Block::SUPER_BLOCKS) return {Vec{}, Vec{}};
    auto& stored = stored_super_scales(panel, k);
    return {load(stored[0]), load(stored[1])};
  }
};

// Calls `body` with the matrix's Panels, of its own type of block.
template <class Body>
void with_panels(const Matrix& m, Body body) {
  auto is = [&](int bits, bool has_offsets, ScaleType type) {
    return m.bits == bits && m.has_offsets == has_offsets && m.scale_type == type;
  };
  if (is(8, false, HALF)) return body(Panels<Block<8, 32, false, HALF>>(m));
  if (is(6, false, MULTIPLE)) return body(Panels<Block<6, 16, false, MULTIPLE>>(m));
  if (is(5, true, MULTIPLE)) return body(Panels<Block<5, 32, true, MULTIPLE>>(m));
  if (is(5, true, HALF)) return body(Panels<Block<5, 32, true, HALF>>(m));
  if (is(5, false, HALF)) return body(Panels<Block<5, 32, false, HALF>>(m));
  if (is(4, true, MULTIPLE)) return body(Panels<Block<4, 32, true, MULTIPLE>>(m));
  if (is(4, false, HALF)) return body(Panels<Block<4, 32, false, HALF>>(m));
  if (is(4, false, EXPONENT)) return body(Panels<Block<4, 32, false, EXPONENT, E2M1>>(m));
  throw std::invalid_argument("no kernel reads this quantized format");
}

// Writes `rows` rows into a zeroed matrix, from its output `first` on.
// `factors` is [rows][blocks][FACTORS], and `super_scales` is [rows][super-blocks][2] or null.
inline void pack_quantized(int64_t rows, const uint8_t* codes, const void* factors,
                           const float16* super_scales, int64_t first, const Matrix* matrix) {
  with_panels(*matrix, [&](auto panels) {
    using Block = typename decltype(panels)::Block;
    auto* stored = static_cast<const typename Block::Factor*>(factors);
    int64_t depth = panels.depth, num_super_blocks = panels.super_block(depth - 1) + 1;
    for_each_row(rows, [&](int64_t row) {
      int64_t panel = (first + row) / LANES, lane = (first + row) % LANES;
      for (int64_t k = 0, index = row * depth; k < depth; k++, index++) {
        Block& block = *panels.block(panel, k);
        block.put(lane, codes + index * UNIT);
        for (int i = 0; i < Block::FACTORS; i++)
          block.factors[i][lane] = stored[index * Block::FACTORS + i];
      }
      if constexpr (Block::SUPER_BLOCKS) {
        const float16* pair = super_scales + row * num_super_blocks * 2;
        for (int64_t k = 0; k < depth; k = panels.super_block_end(k))
          for (auto& lanes : panels.stored_super_scales(panel, k)) lanes[lane] = *pair++;
      }
    });
  });
}

inline void embed_quantized(int64_t rows, const Batch* batch, const Matrix* table, int64_t first_id,
                            float* y) {
  with_panels(*table, [&](auto panels) {
    for_each_row(rows, [&](int64_t row) {
      int64_t id = batch->token_ids[row] - first_id, panel = id / LANES;
      for (int64_t k = 0; k < panels.depth; k++) {
        Vec weights[UNIT] = {};
        if (id >= 0 && id < table->outputs)
          panels.block(panel, k)->dequantize(panels.super_scales(panel, k), weights);
        for (int i = 0; i < UNIT; i++)
          y[(row * panels.depth + k) * UNIT + i] = weights[i][id & (LANES - 1)];
      }
    });
  });
}
