// Quantized matrices, as [outputs / LANES][inputs / UNIT] blocks: finding, packing and reading them.
// If there are super-blocks, the scales of each precede those of its blocks that the matrix has.
#pragma once

#include <stdexcept>
#include <string>

#include "batch.h"
#include "quant_blocks.h"
#include "threads.h"

// A super-block's words for LANES outputs, as `join_super_scales` makes them. Pairs of fp16 are
// kept as all the scales and then all the offsets.
struct SuperScales {
  uint8_t bytes[4 * LANES];
};

// Finds the blocks of one expert's matrix. A panel is all the blocks of LANES outputs.
template <class BlockType>
struct Panels {
  using Block = BlockType;
  static constexpr int64_t SUPER_BYTES = Block::SUPER_BLOCKS ? sizeof(SuperScales) : 0;
  static constexpr bool HAS_PAIRS = Block::OFFSETS && Block::SCALING != WIDE;

  const Matrix* matrix;
  char* data;
  int64_t depth, phase;  // in blocks
  int64_t wide_shift;    // A wide group has 2 ** this many blocks.
  int64_t panel_bytes;

  explicit Panels(const Matrix& m, int64_t expert = 0)
      : matrix(&m),
        data(static_cast<char*>(m.data) + expert * m.stride),
        depth(m.inputs / UNIT),
        phase(m.phase),
        wide_shift(m.group_size / (2 * UNIT)),
        panel_bytes(depth * sizeof(Block) + (super_block(depth - 1) + 1) * SUPER_BYTES) {}

  // The number of block k's super-block, and the first block of super-block `number`.
  INLINE int64_t super_block(int64_t k) const { return (phase + k) >> shift(); }
  INLINE int64_t first_block(int64_t number) const { return (number << shift()) - phase; }
  INLINE int64_t super_block_end(int64_t k) const {
    return Block::SUPER_BLOCKS ? std::min(depth, first_block(super_block(k) + 1)) : depth;
  }

  INLINE Block* block(int64_t panel, int64_t k) const {
    char* start = data + panel * panel_bytes + (super_block(k) + 1) * SUPER_BYTES;
    return reinterpret_cast<Block*>(start) + k;
  }

  INLINE SuperScales* super_scales(int64_t panel, int64_t k) const {
    int64_t first = std::max<int64_t>(first_block(super_block(k)), 0);
    return reinterpret_cast<SuperScales*>(block(panel, first)) - 1;
  }

  void put_super_scale(int64_t panel, int64_t k, int lane, const uint16_t* halves) const {
    for (int i = 0; i < 2; i++) {
      int place = HAS_PAIRS ? i * LANES + lane : 2 * lane + i;
      std::memcpy(super_scales(panel, k)->bytes + 2 * place, halves + i, 2);
    }
  }

  INLINE void read_table(Shared& shared) const {
    if (Block::CODING == TABLE) shared.table = spread_table(matrix->table, Block::ZERO);
  }

  INLINE void read_super_scales(int64_t panel, int64_t k, Shared& shared) const {
    if constexpr (!Block::SUPER_BLOCKS) return;
    const uint8_t* stored = super_scales(panel, k)->bytes;
    if constexpr (HAS_PAIRS) {
      shared.scale = load(reinterpret_cast<const float16*>(stored));
      shared.offset = load(reinterpret_cast<const float16*>(stored) + LANES);
    } else if constexpr (Block::OFFSETS) {  // Without zero points, the middle code is zero.
      uint32_t mask = matrix->has_offsets ? 255 : 0, middle = mask ? 0 : 1 << (Block::BITS - 1);
      Bits words = read<Bits>(stored);
      shared.scale = (Vec)(words & ~mask);
      shared.offset = -shared.scale * __builtin_convertvector((Ints)((words & mask) | middle), Vec);
    } else {
      shared.scale = read<Vec>(stored);
    }
  }

 private:
  INLINE int64_t shift() const { return Block::SCALING == WIDE ? wide_shift : SUPER_BLOCK_SHIFT; }
};

template <class Block>
bool reads(const Matrix& m) {
  bool is_wide = Block::SCALING == WIDE;  // One kernel serves with zero points and without.
  bool has_groups = is_wide ? m.group_size == 32 || m.group_size == 64 || m.group_size == 128
                            : m.group_size == Block::GROUP_SIZE;
  return m.bits == Block::BITS && has_groups && m.scaling == Block::SCALING &&
         (m.has_offsets == Block::OFFSETS || (is_wide && Block::OFFSETS)) &&
         m.coding == Block::CODING && m.level_bits <= Block::LEVEL_BITS;
}

template <class... Blocks, class Body>
void with_one_of(const Matrix& m, Body body) {
  if (!((reads<Blocks>(m) && (body(Panels<Blocks>(m)), true)) || ...))
    throw std::invalid_argument("no kernel reads this format of " + std::to_string(m.bits) +
                                " bits in groups of " + std::to_string(m.group_size));
}

// Calls `body` with the matrix's Panels, of its own type of block.
template <class Body>
void with_panels(const Matrix& m, Body body) {
  with_one_of<Block<8, 32, false, HALF>,                     // Q8_0
              Block<6, 16, false, MULTIPLE>,                 // Q6_K
              Block<5, 32, true, MULTIPLE>,                  // Q5_K
              Block<5, 32, true, HALF>,                      // Q5_1
              Block<5, 32, false, HALF>,                     // Q5_0
              Block<4, 32, true, MULTIPLE>,                  // Q4_K
              Block<4, 32, true, HALF>,                      // Q4_1
              Block<4, 32, false, HALF>,                     // Q4_0
              Block<3, 16, false, MULTIPLE>,                 // Q3_K
              Block<2, 16, true, NIBBLES>,                   // Q2_K
              Block<4, 32, false, HALF, TABLE, 8>,           // IQ4_NL
              Block<4, 32, false, MULTIPLE, TABLE, 8>,       // IQ4_XS, IQ3_S, IQ3_XXS
              Block<3, 16, false, MULTIPLE, TABLE, 7>,       // IQ2, IQ1
              Block<4, 32, false, EXPONENT, TABLE, 5>,       // MXFP4
              Block<4, 16, false, FLOAT8, TABLE, 5>,         // NVFP4
              Block<8, 32, false, WIDE, E4M3>,               // FP8
              Block<8, 32, true, WIDE>,                      // GPTQ, AWQ and their kin
              Block<4, 32, true, WIDE>>(m, body);
}

// Writes `rows` rows into a zeroed matrix, from its output `first` on. `factors` is
// [rows][blocks][FACTORS], and `super_scales` is [rows][super-blocks][2] or null.
inline void pack_quantized(int64_t rows, const uint8_t* codes, const void* factors,
                           const uint16_t* super_scales, int64_t first, const Matrix* matrix) {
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
        const uint16_t* halves = super_scales + row * num_super_blocks * 2;
        for (int64_t k = 0; k < depth; k = panels.super_block_end(k), halves += 2)
          panels.put_super_scale(panel, k, lane, halves);
      }
    });
  });
}

inline void embed_quantized(int64_t rows, const Batch* batch, const Matrix* table, int64_t first_id,
                            float* y) {
  with_panels(*table, [&](auto panels) {
    for_each_row(rows, [&](int64_t row) {
      int64_t id = batch->token_ids[row] - first_id, panel = id / LANES;
      int64_t width = table->ordered_width ? table->ordered_width : table->inputs;
      float* values = y + row * width;
      std::fill_n(values, width, 0);
      if (id < 0 || id >= table->outputs) return;
      const int32_t* order = table->order(0);
      Shared shared = {};
      panels.read_table(shared);
      for (int64_t k = 0; k < panels.depth; k++) {
        panels.read_super_scales(panel, k, shared);
        const auto* block = panels.block(panel, k);
#pragma GCC unroll 1  // Unrolled for every format, this would take seconds to compile.
        for (int64_t i = 0, column = k * UNIT; i < UNIT; i++, column++)
          values[order ? order[column] : column] += block->weight(i, shared)[id % LANES];
      }
    });
  });
}
