// w4a8 on AVX2 and AVX-512. In a stream, a 32-bit lane takes one of a column's blocks at a time: eight instructions
// each multiply four of its unsigned codes by four signed bytes.
#pragma once

#include "gemm/arch/w4a8_tile_x86.h"
#include "gemm/dot.h"
#include "gemm/w4a8.h"

namespace dt::DT_ISA {

// Gives each of up to kLanes blocks of x a lane of kBlockWords vectors, `stride` words apart, but for the scales.
// Vector 2i has the bytes that meet the even codes of a block's i-th word, and vector 2i + 1 those for the odd codes.
DT_INLINE void pack_lanes(Lines blocks, int64_t count, Word* to, int64_t stride) {
  transpose(blocks, count, kCodeWords, to, stride);
  const S32s ones = splat<S32s>(0x01010101);
  const S32s evens_first = constant_lanes([](int i) { return 0x03010200 + i % 4 * 0x04040404; });
  S32s totals{};
  for (int i = 0; i < kCodeWords; i += 2) {
    const S32s a = look_up_bytes(load<S32s>(to + i * stride), evens_first);
    const S32s b = look_up_bytes(load<S32s>(to + (i + 1) * stride), evens_first);
    store(to + i * stride, (a & 0xffff) | shift_left(b, 16));
    store(to + (i + 1) * stride, shift_right(a, 16) | (b & ~0xffff));
    totals = HalfLaneSums::add(HalfLaneSums::add(totals, ones, a), ones, b);
  }
  store(to + kTotalWord * stride, as_ints(HalfLaneSums::finish(totals)));
}

// In each 16 bytes, the even or the odd words of a, and then those of b. Floats have an instruction for it.
template <int Parity>
DT_INLINE S32s alternate(S32s a, S32s b) {
  const auto pick = [](int i) { return i / 4 * 4 + i % 2 * 2 + Parity + i / 2 % 2 * kLanes; };
  return as_ints(shuffle_lanes(as_floats(a), as_floats(b), pick));
}

// Four vectors that hold n pieces of 16 bytes, at any address, and zeros after them.
template <class Count>
DT_INLINE void load_vectors(const Word* from, [[maybe_unused]] Count n, S32s (&words)[4]) {
  unroll<4>([&](int i) DT_LAMBDA {
    const Word* first = from + i * kLanes;
    if constexpr (kIsAll<Count>) words[i] = load<S32s>(first);
    if constexpr (!kIsAll<Count>) words[i] = load<S32s>(first, std::clamp<int64_t>(4 * n - i * kLanes, 0, kLanes));
    hold_in_register(words[i]);
  });
}

// Lane order: the piece that two rounds of alternate() bring from those vectors to the i-th lane.
constexpr int in_lane(int i) { return i % 4 * (kLanes / 4) + i / 4; }

// words[i] gets the i-th word of each of n pieces, in lane order.
template <class Count>
DT_INLINE void load_words(const Word* from, Count n, S32s (&words)[4]) {
  S32s next[4];
  load_vectors(from, n, words);
  unroll<4>([&](auto i) DT_LAMBDA { next[i] = alternate<i / 2>(words[i % 2 * 2], words[i % 2 * 2 + 1]); });
  unroll<4>([&](auto i) DT_LAMBDA { words[i] = alternate<i / 2>(next[i % 2 * 2], next[i % 2 * 2 + 1]); });
}

// The reader of a stream: see readers.h. It transposes the codes in registers, once for all its rows.
template <class Sums, class Tables>
struct NibblesAsBytes {
  using Product = F32Product;
  using Unit = std::array<Word, kCodeWords / 2>;
  static constexpr Format kFormat = Tables::kFormat;
  static constexpr int kElements = kScaleBlock, kParts = kBlockWords;

  static void prepare(const int8_t* codes, const float* scales, int64_t blocks, Word* to) noexcept {
    pack_lanes({reinterpret_cast<const char*>(codes), kScaleBlock}, blocks, to, kLanes);
    store(to + kScaleWord * kLanes, as_ints(load<F32s>(scales, blocks)));
    for (int i = 0; i < kParts; ++i) store(to + i * kLanes, in_lane_order(load<S32s>(to + i * kLanes)));
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Unit* units, int64_t at, Count n, X x, Sum sum) {
    S32s words[4], sums[Rows];
    load_words(reinterpret_cast<const Word*>(units), n, words);  // They may lie at any address.
    unroll<kCodeWords>([&](int i) DT_LAMBDA {
      const S32s codes = codes_as_bytes(words[i / 2], i % 2);
      unroll<Rows>([&](int row) DT_LAMBDA {
        const S32s bytes = as_ints(x(row, i));
        sums[row] = i ? Sums::add(sums[row], codes, bytes) : Sums::start(codes, bytes);
      });
    });
    const auto* shift_entries = entries_of<typename Tables::Shifter>(Tables::shifts(s.weights), column, at);
    const auto* scale_entries = entries_of<typename Tables::Scale>(s.weights.scales, column, at);
    F32s shifts = load<F32s>(shift_entries, n), scales = load<F32s>(scale_entries, n);
    if constexpr (Tables::kHasSecondLevel) {
      shifts *= second_level(s.weights.offset_scales, column, at, n);
      scales *= second_level(s.weights.second_scales, column, at, n);
    }
    shifts = in_lane_order(shifts), scales = in_lane_order(scales);
    unroll<Rows>([&](int row) DT_LAMBDA {
      const F32s block = scaled_block<Tables::kHasOffsets>(Sums::finish(sums[row]), x(row, kTotalWord), scales,
                                                           Tables::kHasOffsets ? shifts : -shifts);
      sum(row) = fma(block, x(row, kScaleWord), sum(row));
    });
    asm("" ::: "memory");  // Or GCC would keep x for the next column, in more registers than there are.
  }

 private:
  // For each of n blocks from the at-th on, the entry of its super-block, which has eight.
  template <class Count>
  static DT_INLINE F32s second_level(const Lines& table, int64_t column, int64_t at, [[maybe_unused]] Count n) {
    const auto* halves = entries_of<int16_t>(table, column, at * kScaleBlock / kSuperBlock);
    const __m128i first = _mm_set1_epi16(halves[0]);
#if DT_AVX512
    return _mm512_cvtph_ps(_mm256_set_m128i(_mm_set1_epi16(halves[kIsAll<Count>]), first));
#else
    return _mm256_cvtph_ps(first);
#endif
  }

  // Takes a value for each block to the lanes in which load_words() leaves those blocks.
  template <class V>
  static DT_INLINE V in_lane_order(V a) {
    return shuffle_lanes(a, a, [](int i) { return in_lane(i); });
  }
};

template <class Reader, int Rows>
StreamKernel block_stream(int64_t most_rows) {
  // Each column also reads its tables, and takes several cache lines a step. AMD's cores do that faster for two.
  const auto run = cpu_has("amd") ? dots<Reader, Rows, 2> : dots<Reader, Rows>;
  StreamKernel kernel{Reader::kFormat, Type::s8, true, most_rows, run, kLanes * Reader::kElements};
  kernel.prepared_words = kLanes * Reader::kParts;
  kernel.prepare_blocks = Reader::prepare;
  return kernel;
}

template <class Sums, class Tables>
void add_streams(W4A8Kernels& to) {
  using Reader = NibblesAsBytes<Sums, Tables>;
  // A tile takes over once the rows fill most of a vector.
  to.streams.insert(to.streams.end(),
                    {block_stream<Reader, 1>(1), block_stream<Reader, 2>(2), block_stream<Reader, 4>(kLanes / 2)});
}

// Widening the tables would add half to a stream's time. So of the general formats, only GGUF's own types have one.
template <class Sums, class Tables>
void add_kernels_with(W4A8Kernels& to) {
  if constexpr (Tables::kFormat == Format::int4) add_streams<Sums, Tables>(to);
  if constexpr (Tables::kFormat == Format::scaled_u4) add_streams<Sums, BlockTables<Format::q4_0, F16, uint8_t>>(to);
  if constexpr (Tables::kFormat == Format::offset_u4) add_streams<Sums, BlockTables<Format::q4_k, int8_t, int8_t>>(to);
  to.tiles.push_back(block_tiles<Sums, Tables>());
}

template <class Tables>
void add_kernels(W4A8Kernels& to) {
#if DT_AVX512
  if (ByteQuads::pays()) return add_kernels_with<WholeLaneSums, Tables>(to);
#endif
  add_kernels_with<HalfLaneSums, Tables>(to);
}

}  // namespace dt::DT_ISA
