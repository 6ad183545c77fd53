// w4a8's tiles on AVX2 and AVX-512. A lane is a column of the weights, and four bytes of x are broadcast at a time. So
// rows need no padding to whole vectors, and only 4-bit codes are transposed.
//
// The multipliers set the pace, so a zero point costs them nothing. Codes lose it as they are packed, which makes them
// the signed bytes. x becomes the unsigned ones by adding 128, and each block's sum starts from minus what that adds.
#pragma once

#include "gemm/arch/block_sums_x86.h"
#include "gemm/w4a8.h"

namespace dt::DT_ISA {

inline constexpr int kPackedBlocks = 16;
inline constexpr Word kOffsetOfX = static_cast<Word>(0x80808080);

// Two vectors wide, a panel stays in the first-level cache.
using WideBlockTiles = std::conditional_t<kLanes == 16, TileShapes<2, 2, 4, 6>, TileShapes<2, 2, 4>>;

// A line of a strip.
struct RowOfBlocks {
  // A block's word 2i has the bytes that meet the even codes of the weights' i-th word, and word 2i + 1 the others.
  Word bytes[kPackedBlocks][kCodeWords];
  float scales[kPackedBlocks], totals[kPackedBlocks];
  Word unused[kStripStride - kPackedBlocks * kBlockWords];
};
static_assert(sizeof(RowOfBlocks) == kStripStride * sizeof(Word));

// A piece of a panel, in lines of `width` words. Each block has its codes, its scale and its sum's start. Then comes a
// line of shifts for each block, as scaled_block() takes them, and a word that says whether a tile must apply those.
template <class W>
struct ColumnsOfBlocks {
  static constexpr int kStartWord = kScaleWord + 1, kStepWords = kBlockWords + 2;

  W* words;
  int64_t blocks, width;

  DT_INLINE W* block(int64_t i) const { return words + i * kBlockWords * width; }
  DT_INLINE W* shifts(int64_t i) const { return block(blocks) + i * width; }
  DT_INLINE W& has_shifts() const { return *shifts(blocks); }
};

// In the i-th lane, the sum of the i-th block's bytes, for up to kLanes blocks.
DT_INLINE F32s block_totals(const Word* bytes, int64_t blocks) {
  F32s sums[kCodeWords];
  unroll<kCodeWords>([&](int i) DT_LAMBDA {
    const int64_t n = std::min<int64_t>(blocks * kCodeWords - i * kLanes, kLanes);
    const S32s words = n == kLanes ? load<S32s>(bytes + i * kLanes)
                       : n > 0     ? load<S32s>(bytes + i * kLanes, n)
                                   : S32s{};
    sums[i] = HalfLaneSums::finish(HalfLaneSums::start(splat<S32s>(0x01010101), words));
  });
  unroll<3>([&](auto round) DT_LAMBDA {
    unroll<(kCodeWords / 2 >> round)>([&](int i) DT_LAMBDA {
      sums[i] = shuffle_lanes(sums[2 * i], sums[2 * i + 1], [](int j) { return 2 * j; }) +
                shuffle_lanes(sums[2 * i], sums[2 * i + 1], [](int j) { return 2 * j + 1; });
    });
  });
  return sums[0];
}

inline void pack_rows(const FormattedLines& x, int64_t lines, int64_t blocks, Word* to) noexcept {
  constexpr int64_t kRowsAhead = 4;  // The hardware cannot foresee gathered rows.
  const S32s evens_first = constant_lanes([](int i) { return 0x06040200 + (i % 2 + i / 2 % 2 * 8) * 0x01010101; });
  for (int64_t i = 0; i < lines; ++i) {
    if (const int64_t later = i + kRowsAhead; later < lines) {
      for (int64_t j = 0; j < blocks * kScaleBlock; j += kCacheLine) __builtin_prefetch(x.codes[later] + j);
      __builtin_prefetch(x.scales[later]);
    }
    RowOfBlocks& row = reinterpret_cast<RowOfBlocks*>(to)[i];
    const auto* bytes = reinterpret_cast<const Word*>(x.codes[i]);
    for_each_vector<S32s>(blocks * kCodeWords, [&](int64_t j, auto n) DT_LAMBDA {
      store(reinterpret_cast<Word*>(row.bytes) + j, look_up_bytes(load<S32s>(bytes + j, n), evens_first) ^ kOffsetOfX);
    });
    for_each_vector<F32s>(blocks, [&](int64_t j, auto n) DT_LAMBDA {
      store(row.scales + j, load<F32s>(reinterpret_cast<const float*>(x.scales[i]) + j, n));
      store(row.totals + j, block_totals(bytes + j * kCodeWords, kIsAll<decltype(n)> ? kLanes : blocks - j));
    });
  }
}

// to[j] gets the j-th element of each of up to kLanes lines, which are not gathered. Further lanes repeat the last.
template <class V, class Element>
DT_INLINE void read_across(const Lines& from, int64_t lines, int64_t count, V* to) {
  for_each_vector<V>(count, [&](int64_t j, auto n) DT_LAMBDA {
    S32s square[kLanes];
    const char* line = from.data + j * sizeof(Element);
    unroll<kLanes>([&](int i) DT_LAMBDA {
      square[i] = S32s(load<V>(reinterpret_cast<const Element*>(line), n));
      line += i + 1 < lines ? from.stride : 0;
    });
    transpose_vectors(square);
    unroll<kLanes>([&](int i) DT_LAMBDA { to[j + i] = V(square[i]); });
  });
}

// Codes lose only zero points that are themselves 4-bit numbers, or half a lane could overflow. Others become shifts.
template <class Sums, class Tables>
void pack_columns(const FormattedLines& weights, int64_t lines, int64_t blocks, int64_t width, Word* to) noexcept {
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(S32s))));
  constexpr int kStoredWords = kCodeWords / 2;
  const S32s lowest_byte = constant_lanes([](int i) { return i % 4 * 0x04040404; });
  const ColumnsOfBlocks<Word> panel{to, blocks, width};
  S32s shifted{};
  for (int64_t lane = 0; lane < lines; lane += kLanes) {
    S32s stored[kPackedBlocks * kStoredWords];
    F32s scales[kPackedBlocks], shifts[kPackedBlocks];
    read_across<S32s, Word>(weights.codes.from(lane), lines - lane, blocks * kStoredWords, stored);
    read_across<F32s, typename Tables::Scale>(weights.scales.from(lane), lines - lane, blocks, scales);
    read_across<F32s, typename Tables::Shifter>(Tables::shifts(weights).from(lane), lines - lane, blocks, shifts);
    for (int64_t block = 0; block < blocks; ++block) {
      Bytes centers{};
      S32s shift = as_ints(shifts[block]);
      if constexpr (!Tables::kHasOffsets) {
        const S32s nibbles = nearest_ints(shifts[block]) & 15, fits = eq(to_floats(nibbles), shifts[block]);
        centers = Bytes(look_up_bytes(nibbles & fits, lowest_byte));
        shift = as_ints(-shifts[block]) & ~fits;
        shifted |= ~fits;
      }
      Word* const words = panel.block(block) + lane;
      Bytes totals{};  // Eight codes cannot overflow them.
      unroll<kCodeWords>([&](int i) DT_LAMBDA {
        const Bytes codes = Bytes(codes_as_bytes(stored[block * kStoredWords + i / 2], i % 2)) - centers;
        store(words + i * width, S32s(codes));
        totals += codes;
      });
      store(words + kScaleWord * width, as_ints(scales[block]));
      store(words + panel.kStartWord * width, Sums::start(splat<S32s>(kOffsetOfX), S32s(-totals)));
      store(panel.shifts(block) + lane, shift);
    }
  }
  panel.has_shifts() = Tables::kHasOffsets || reduce_max(shifted & 1);
}

// AVX-512 has registers for a block's integer sums and for the floats. AVX2 leaves the floats on the stack.
template <class Sums, bool HasOffsets, bool HasShifts, int Height, int Count>
DT_INLINE void add_blocks(const RowOfBlocks* rows, ColumnsOfBlocks<const Word> panel, float* to, int64_t stride,
                          bool fresh, Lookahead& lookahead) {
  constexpr int kWidth = Count * kLanes;
  const auto place = [&](int i) DT_LAMBDA { return to + i / Count * stride + i % Count * kLanes; };
  F32s sums[Height * Count];
  unroll<Height * Count>([&](int i) DT_LAMBDA { sums[i] = fresh ? F32s{} : load<F32s>(place(i)); });
  Lookahead ahead = lookahead;
  for (int64_t block = 0; block < panel.blocks; ++block) {
    advance(ahead);
    const auto line = [&](int word, int j)
                          DT_LAMBDA { return load<S32s>(panel.block(block) + word * kWidth + j * kLanes); };
    S32s exact[Height * Count];
    unroll<Height * Count>([&](int i) DT_LAMBDA { exact[i] = line(panel.kStartWord, i % Count); });
    unroll<kCodeWords>([&](int word) DT_LAMBDA {
      S32s codes[Count];
      unroll<Count>([&](int j) DT_LAMBDA { codes[j] = line(word, j), hold_in_register(codes[j]); });
      unroll<Height * Count>([&](int i) DT_LAMBDA {
        exact[i] = Sums::add(exact[i], splat<S32s>(rows[i / Count].bytes[block][word]), codes[i % Count]);
      });
    });
    unroll<Height * Count>([&](int i) DT_LAMBDA {
      const RowOfBlocks& row = rows[i / Count];
      const F32s products = Sums::finish(exact[i]), scales = as_floats(line(kScaleWord, i % Count));
      F32s scaled = products * scales;
      if constexpr (HasShifts) {
        const F32s shifts = as_floats(load<S32s>(panel.shifts(block) + i % Count * kLanes));
        scaled = scaled_block<HasOffsets>(products, splat<F32s>(row.totals[block]), scales, shifts);
      }
      sums[i] = fma(scaled, row.scales[block], sums[i]);
    });
  }
  unroll<Height * Count>([&](int i) DT_LAMBDA { store(place(i), sums[i]); });
  lookahead = ahead;
}

// Shifts of zero change no bit, so a column's sums do not depend on which others share its piece of the panel.
template <class Sums, bool HasOffsets, int Height, int Count>
void multiply_blocks(const Word* strip, int64_t, const Word* words, int64_t depth, Word* sum_words, int64_t stride,
                     bool fresh, Lookahead& ahead) noexcept {
  const ColumnsOfBlocks<const Word> panel{words, depth / ColumnsOfBlocks<Word>::kStepWords, Count * kLanes};
  const auto* rows = reinterpret_cast<const RowOfBlocks*>(strip);
  auto* sums = reinterpret_cast<float*>(sum_words);
  if (HasOffsets || DT_RARELY(panel.has_shifts())) {
    add_blocks<Sums, HasOffsets, true, Height, Count>(rows, panel, sums, stride, fresh, ahead);
  } else {
    add_blocks<Sums, HasOffsets, false, Height, Count>(rows, panel, sums, stride, fresh, ahead);
  }
}

template <class Sums, bool HasOffsets, int Count, int... Heights>
void add_tiles(std::vector<Tile>& tiles, TileShapes<Count, Heights...>) {
  (tiles.push_back({Heights, Count * kLanes, multiply_blocks<Sums, HasOffsets, Heights, Count>}), ...);
}

template <class Sums, class Tables>
TileSet block_tiles() {
  TileSet tiles{Type::s8, Type::s8, {}, kScaleBlock, ColumnsOfBlocks<Word>::kStepWords, kPackedBlocks};
  add_tiles<Sums, Tables::kHasOffsets>(tiles.shapes, TileShapes<1, 12>{});
  add_tiles<Sums, Tables::kHasOffsets>(tiles.shapes, WideBlockTiles{});
  tiles.panel_depth = tiles.most_steps * tiles.step_words;
  tiles.panel_width = tiles.shapes.back().width;
  tiles.weights = Tables::kFormat;
  tiles.weights_are_panel = true;
  tiles.pack_strip = pack_rows;
  tiles.pack_panel = pack_columns<Sums, Tables>;
  return tiles;
}

}  // namespace dt::DT_ISA
