// What the w4a8 kernels of every ISA share: the tables that they read, and how a strip is laid out and packed.
#pragma once

#include "gemm/arch.h"

namespace dt::DT_ISA {

// In a panel, a lane has so many words for each block: its 32 bytes, then its scale and the sum of its bytes as floats.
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

// A line of a strip. Even codes lie apart from odd ones, so that unpacking them takes no shuffle.
struct StripLine {
  static constexpr int kBlocks = 16;

  int8_t codes[2][kBlocks][kScaleBlock / 2];
  float scales[kBlocks], shifts[kBlocks];  // As scaled_block() takes them.
  Word unused[kStripStride - kBlocks * kBlockWords];
};
static_assert(sizeof(StripLine) == kStripStride * sizeof(Word));

// Codes::unpack(from, bytes, even, odd) writes Codes::kSign * (code - Codes::kCenter) for each code.
template <class Codes, class Tables>
void pack_strip(const FormattedLines& weights, int64_t lines, int64_t blocks, Word* to) noexcept {
  using V = Floats<2>;
  for (int64_t i = 0; i < lines; ++i) {
    StripLine& line = reinterpret_cast<StripLine*>(to)[i];
    Codes::unpack(weights.codes[i], blocks * kScaleBlock / 2, line.codes[0][0], line.codes[1][0]);
    for_each_vector<V>(blocks, [&](int64_t j, auto n) DT_LAMBDA {
      const V scales = load<V>(reinterpret_cast<const typename Tables::Scale*>(weights.scales[i]) + j, n);
      const V shifts = load<V>(reinterpret_cast<const typename Tables::Shifter*>(Tables::shifts(weights)[i]) + j, n);
      store(line.scales + j, mul(scales, Codes::kSign), n);
      store(line.shifts + j,
            Tables::kHasOffsets ? fma(scales, Codes::kCenter, shifts)
                                : fma(shifts, -Codes::kSign, Codes::kSign * Codes::kCenter),
            n);
    });
  }
}

template <class Codes, class Tables>
TileSet w4a8_tiles(std::vector<Tile> shapes, decltype(TileSet::pack_panel) pack_panel) {
  TileSet tiles{Type::s8, Type::s8, std::move(shapes), kScaleBlock, kBlockWords, StripLine::kBlocks};
  tiles.weights = Tables::kFormat;
  tiles.pack_strip = pack_strip<Codes, Tables>;
  tiles.pack_panel = pack_panel;
  return tiles;
}

}  // namespace dt::DT_ISA
