// What the w4a8 tiles of every ISA share: the layout of a strip, and how it is packed.
#pragma once

#include "gemm/arch.h"

namespace dt::DT_ISA {

// In a panel, a lane has so many words for each block: its 32 bytes, then its scale and the sum of its bytes as floats.
inline constexpr int kCodeWords = kScaleBlock / sizeof(Word), kScaleWord = kCodeWords, kTotalWord = kCodeWords + 1;
inline constexpr int kBlockWords = kCodeWords + 2;

// A line of a strip. Even codes lie apart from odd ones, so that unpacking them takes no shuffle. With t the sum of a
// block's codes times a row's bytes, the block adds (t + offset * the sum of those bytes) * scale * the row's scale.
struct StripLine {
  static constexpr int kBlocks = 16;

  int8_t codes[2][kBlocks][kScaleBlock / 2];
  float scales[kBlocks], offsets[kBlocks];
  Word unused[kStripStride - kBlocks * kBlockWords];
};
static_assert(sizeof(StripLine) == kStripStride * sizeof(Word));

// Codes::unpack(from, bytes, even, odd) writes Codes::kSign * (code - Codes::kCenter) for each code.
template <class Codes>
void pack_strip(const FormattedLines& weights, int64_t lines, int64_t blocks, Word* to) noexcept {
  using V = Floats<2>;
  for (int64_t i = 0; i < lines; ++i) {
    StripLine& line = reinterpret_cast<StripLine*>(to)[i];
    Codes::unpack(weights.codes[i], blocks * kScaleBlock / 2, line.codes[0][0], line.codes[1][0]);
    for_each_vector<V>(blocks, [&](int64_t j, auto n) DT_LAMBDA {
      const V scales = load<V>(reinterpret_cast<const BF16*>(weights.scales[i]) + j, n);
      const V zeros = load<V>(reinterpret_cast<const uint8_t*>(weights.zero_points[i]) + j, n);
      store(line.scales + j, mul(scales, Codes::kSign), n);
      store(line.offsets + j, fma(zeros, -Codes::kSign, Codes::kSign * Codes::kCenter), n);
    });
  }
}

template <class Codes>
TileSet w4a8_tiles(std::vector<Tile> shapes, decltype(TileSet::pack_panel) pack_panel) {
  TileSet tiles{Type::s8, Type::s8, std::move(shapes), kScaleBlock, kBlockWords, StripLine::kBlocks};
  tiles.pack_strip = pack_strip<Codes>;
  tiles.pack_panel = pack_panel;
  return tiles;
}

}  // namespace dt::DT_ISA
