// Operands turned into the words that kernels multiply.
//
// Take an operand as [outer, K]. A strip has a line of words for each outer index. A panel is its transpose, cut into
// pieces as wide as a tile, one after the other. Lines along K make a strip and lines across it a panel just by being
// decoded; the other two cases also transpose.
#pragma once

#include "chain/chain.h"
#include "gemm/operand.h"
#include "walk/kernels.h"

namespace dt {

class Packer {
 public:
  explicit Packer(int isa);

  // The elements of a line that have one entry in every table of the first level. For a whole line it is a large power
  // of two.
  static int64_t shared_block(const Operand& operand);

  // Whether decoding applies the operand's tables as it goes. If not, it can only decode to f32.
  static bool fuses_tables(const Operand& operand);

  // Whether these weights already lie as a whole strip, which tiles would read as fast as a copy. It will meet a panel
  // of so many lanes.
  static bool is_strip(const Operand& weights, Span outer, Span k, const TileSet& tiles, int64_t lanes);

  // A line for each of a few outer indices, padded with zeros to so many words.
  void rows(const Operand& operand, Span outer, Span k, Type element, Word* to, int64_t to_stride, int64_t words) const;

  // Both pad K with zeros, to depth_of(k) words. A strip has room for whole strips of lines.
  void strip(const Operand& operand, Span outer, Span k, const TileSet& tiles, Type element, Word* to) const;
  void panel(const Operand& operand, Span outer, Span k, const TileSet& tiles, Word* to) const;

  // Some lines of weights in `format`, as its kernels read them. Widened tables last until this thread decodes again.
  FormattedLines formatted(const Operand& weights, Format format, Span lines, Span elements) const;

  const PackKernels& kernels() const { return kernels_; }
  const Chain& copy() const { return copy_; }

 private:
  BlockScales block_scales(const Operand& operand, Span lines, Span elements, bool needs_zero_points) const;
  void widen(const Array& table, const int32_t* indices, Span lines, int64_t element, int64_t count, float* to) const;
  void decode(const Operand& operand, Span lines, Span elements, Type element, void* to, int64_t to_stride,
              int64_t padded) const;
  Lines decoded(const Operand& operand, Span lines, Span elements, Type element, int64_t padded_lines,
                int64_t padded_bytes) const;
  void apply(const Chain& step, const Array& table, Span lines, Span elements, View values) const;

  const PackKernels& kernels_;
  Chain copy_, subtract_, multiply_;
  const WalkKernels& moves_;
};

// The words that hold so much of K, in whole steps.
inline int64_t depth_of(int64_t k, const TileSet& tiles) { return ceil_div(k, tiles.step_elements) * tiles.step_words; }

// The width of the next piece of a panel, when so many of its outer indices are left.
inline int64_t piece_width(const TileSet& tiles, int64_t left) {
  for (const Tile& tile : tiles.shapes) {
    if (tile.width >= left) return tile.width;
  }
  return tiles.shapes.back().width;
}

// A step that combines the running value with one operand, whose view comes with each run.
inline Step with_operand(const char* alg) { return {"binary", alg, 0, 1, {{Type::f32, 0, 0, false}}}; }

}  // namespace dt
