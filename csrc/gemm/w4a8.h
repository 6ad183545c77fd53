// What the w4a8 kernels of every ISA share: the tables that they read, and how a block is scaled.
#pragma once

#include "gemm/arch.h"

namespace dt::DT_ISA {

// Packed, a row of x has so many words for each block: its 32 bytes, then its scale and the sum of its bytes as floats.
inline constexpr int kCodeWords = kScaleBlock / sizeof(Word), kScaleWord = kCodeWords, kTotalWord = kCodeWords + 1;
inline constexpr int kBlockWords = kCodeWords + 2;

// The tables of u4 weights, with an entry for each block. In a general format the driver has widened them.
template <Format Which, class ScaleEntry = float, class ShiftEntry = float>
struct BlockTables {
  using Scale = ScaleEntry;
  using Shifter = ShiftEntry;
  static constexpr Format kFormat = Which;
  static constexpr bool kAreWidened = is_general(Which), kHasSecondLevel = Which == Format::q4_k;
  static constexpr bool kHasOffsets = Which == Format::offset_u4 || Which == Format::q4_k;

  static DT_INLINE const Lines& shifts(const FormattedLines& of) { return kHasOffsets ? of.offsets : of.zero_points; }
};

using W4A8Formats =
    TypeList<BlockTables<Format::int4, BF16, uint8_t>, BlockTables<Format::scaled_u4>, BlockTables<Format::offset_u4>>;

// What a block adds, before the row's scale. `products` is the sum of its codes times the row's bytes, and `total` that
// of those bytes. A shift that stands for a zero point comes before the scale, so that the two cancel exactly.
template <bool HasOffsets, class V, class Entry>
DT_INLINE V scaled_block(V products, V total, Entry scale, Entry shift) {
  return HasOffsets ? fma(scale, products, mul(total, shift)) : mul(fma(shift, total, products), scale);
}

}  // namespace dt::DT_ISA
