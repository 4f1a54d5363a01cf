// One block of a quantized matrix (llama_serve/quant/format.py), in any format.
#pragma once

#include <type_traits>

#include "dot.h"
#include "matrix.h"

constexpr int UNIT = 32, QUADS = UNIT / 4, SUPER_BLOCK_SHIFT = 3;  // 256 inputs are 2 ** 3 blocks.

// What some blocks of LANES outputs have in common.
struct Shared {
  Vec scale, offset;  // the super-block's
  Bits table;
};

// The E4M3 number in the top byte of each lane, divided by 256.
INLINE Vec widen_e4m3(Bits top) {
  // This is right for a normal number. A subnormal one, which would stall the processor if it were
  // left subnormal, comes out as half its value plus 2 ** -15.
  Vec normal = (Vec)((top >> 4 & 0x07f00000) | 112u << 23);
  Vec subnormal = normal * 2 - 0x1p-14f;
  return (Vec)((Bits)(subnormal < normal ? subnormal : normal) | (top & 0x80000000));
}

// UNIT inputs of LANES outputs. A lane of a vector holds four neighbouring codes of one output.
// Dot products take levels unsigned: plus ZERO, in LEVEL_BITS bits.
template <int BITS_, int GROUP_SIZE_, bool OFFSETS_, Scaling SCALING_, Coding CODING_ = UNIFORM,
          int LEVEL_BITS_ = BITS_>
struct Block {
  static constexpr int BITS = BITS_, GROUP_SIZE = GROUP_SIZE_, LEVEL_BITS = LEVEL_BITS_;
  static constexpr Scaling SCALING = SCALING_;
  static constexpr Coding CODING = CODING_;
  static constexpr bool OFFSETS = OFFSETS_, SUPER_BLOCKS = SCALING >= MULTIPLE;
  static constexpr int GROUPS = UNIT / GROUP_SIZE, ZERO = OFFSETS ? 0 : 1 << (LEVEL_BITS - 1);
  static constexpr int FACTORS = SCALING == WIDE ? 0 : GROUPS << (OFFSETS && SCALING != NIBBLES);
  // Codes lie in two parts, each of which divides a byte evenly.
  static constexpr int LOW = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH = BITS - LOW;
  using Factor = std::conditional_t<SCALING == HALF, float16,
                                    std::conditional_t<SCALING == MULTIPLE, int8_t, uint8_t>>;

  uint8_t planes[BITS][4 * LANES];  // the low parts, quad after quad, and then the high ones
  Factor factors[FACTORS][LANES];   // the groups' scales, and then their offsets

  void put(int lane, const uint8_t* codes) {
    for (int q = 0; q < QUADS; q++) {
      uint32_t quad = read<uint32_t>(codes + 4 * q);
      put_part<LOW>(q * LOW, lane, quad);
      if constexpr (HIGH) put_part<HIGH>(QUADS * LOW + q * HIGH, lane, quad >> LOW);
    }
  }

  // The unsigned levels of four inputs.
  INLINE Bits quad(int q, const Shared& shared) const {
    Bits codes = part<LOW, 0>(q * LOW);
    if constexpr (HIGH) codes |= part<HIGH, LOW>(QUADS * LOW + q * HIGH);
    return CODING == TABLE ? look_up(shared.table, codes) : codes;
  }

  INLINE Vec scale(int group, const Shared& shared) const {
    if constexpr (SCALING == WIDE) {
      return shared.scale;
    } else if constexpr (SCALING == HALF) {
      return load(factors[group]);
    } else {
      Ints stored = load_bytes(factors[group]);
      if (SCALING == FLOAT8) return widen_e4m3((Bits)stored << 24) * (shared.scale * 256);
      if (SCALING != EXPONENT)
        return __builtin_convertvector(SCALING == NIBBLES ? stored & 15 : stored, Vec) *
               shared.scale;
      // 2 ** (stored - 128), which is subnormal for 0 and 1
      Ints normal = (stored - 1) * (1 << 23), subnormal = (stored + 1) << 21;
      return (Vec)(normal > subnormal ? normal : subnormal);
    }
  }

  INLINE Vec offset(int group, const Shared& shared) const {
    if constexpr (!OFFSETS) return Vec{};
    else if constexpr (SCALING == WIDE) return shared.offset;
    else if constexpr (SCALING == HALF) return load(factors[GROUPS + group]);
    else if constexpr (SCALING == NIBBLES)
      return __builtin_convertvector(load_bytes(factors[group]) >> 4, Vec) * shared.offset;
    else return __builtin_convertvector(load_bytes(factors[GROUPS + group]), Vec) * shared.offset;
  }

  INLINE Vec weight(int input, const Shared& shared) const {
    Bits levels = quad(input / 4, shared);
    Vec factor = scale(input / GROUP_SIZE, shared);
    if (CODING == E4M3) return widen_e4m3(levels << (24 - input % 4 * 8)) * (factor * 256);
    Vec level = __builtin_convertvector((Ints)(levels >> input % 4 * 8 & 255) - ZERO, Vec);
    return level * factor + offset(input / GROUP_SIZE, shared);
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
