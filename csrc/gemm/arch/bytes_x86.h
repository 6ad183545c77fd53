// GGUF's types of a byte a weight, by activations in 8-bit blocks, on AVX2 and AVX-512. A lane is a piece: 16
// neighbours in a column, which share their entries in every table. Its products are added up as integers.
#pragma once

#include "gemm/arch/w4a8_x86.h"

namespace dt::DT_ISA {

// The reader of a stream: see readers.h. Products of bytes would saturate, so both operands are taken in 16 bits.
template <Format Which, class Scale>
struct BytePieces {
  static constexpr FormatDefinition kDefinition = gguf_format(Which);
  static constexpr int kElements = 16, kVectors = kElements / sizeof(Word);
  using Product = F32Product;
  using Unit = std::array<int8_t, kElements>;
  static constexpr Format kFormat = Which;

  // For each vector of codes, x has the halves that meet its even bytes and those for its odd ones. These follow.
  static constexpr int kScalePart = 2 * kVectors, kTotalPart = kScalePart + 1, kParts = kTotalPart + 1;

  static void prepare(const int8_t* codes, const float* scales, int64_t blocks, Word* to) noexcept {
    S32s words[kVectors], totals[kVectors];
    load_vectors(reinterpret_cast<const Word*>(codes), blocks * kScaleBlock / kElements, words);
    unroll<kVectors>([&](int i) DT_LAMBDA {
      const S32s even = S32s(Halves(raised_even(words[i])) >> 8), odd = S32s(Halves(words[i]) >> 8);
      store(to + 2 * i * kLanes, even), store(to + (2 * i + 1) * kLanes, odd);
      totals[i] = IntegerProduct::add_product(multiply_halves(even, splat<S32s>(0x00010001)), 0x00010001, odd);
    });
    const F32s by_piece = for_pieces<kScaleBlock>(load<F32s>(scales, blocks));
    store(to + kScalePart * kLanes, as_ints(by_piece));
    store(to + kTotalPart * kLanes, as_ints(to_floats(add_pieces(totals))));
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Unit* units, int64_t at, Count n, X x, Sum sum) {
    S32s words[kVectors], raised[Rows][kVectors];
    load_vectors(reinterpret_cast<const Word*>(units), n, words);
    // A byte at the top of its half stands for 256 times itself, which saves extending its sign.
    unroll<kVectors>([&](int i) DT_LAMBDA {
      const S32s even = raised_even(words[i]), odd = words[i] & Word(0xff00ff00);
      unroll<Rows>([&](int row) DT_LAMBDA {
        raised[row][i] =
            multiply_halves(even, as_ints(x(row, 2 * i))) + multiply_halves(odd, as_ints(x(row, 2 * i + 1)));
      });
    });
    const F32s scales = entries(s.weights.scales, s.weights.second_scales, column, at, n);
    [[maybe_unused]] F32s offsets{};
    if constexpr (kHasOffsets) offsets = entries(s.weights.offsets, s.weights.offset_scales, column, at, n);
    unroll<Rows>([&](int row) DT_LAMBDA {
      F32s piece = to_floats(add_pieces(raised[row]) >> 8) * scales;
      if constexpr (kHasOffsets) piece = fma(offsets, x(row, kTotalPart), piece);
      sum(row) = fma(piece, x(row, kScalePart), sum(row));
    });
    asm("" ::: "memory");  // Or GCC would keep x for the next column, in more registers than there are.
  }

 private:
  typedef int16_t Halves __attribute__((vector_size(sizeof(S32s))));
  typedef uint16_t UnsignedHalves __attribute__((vector_size(sizeof(S32s))));
  static constexpr bool kHasOffsets = kDefinition.float_offsets.has_value();
  static_assert(kSuperBlock % (kLanes * kElements) == 0, "a vector of pieces has one entry of the second level");

  static DT_INLINE S32s raised_even(S32s bytes) { return S32s(UnsignedHalves(bytes) << 8); }

  static DT_INLINE S32s multiply_halves(S32s a, S32s b) {
    S32s pairs;
    asm("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(a), "vm"(b));
    return pairs;
  }

  // The sum of each 16 bytes, in lane order.
  static DT_INLINE S32s add_pieces(const S32s (&v)[kVectors]) {
    const auto add_neighbours = [](S32s a, S32s b) DT_LAMBDA { return alternate<0>(a, b) + alternate<1>(a, b); };
    return add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3]));
  }

  // From an entry for each block, to one for each piece in lane order.
  template <int Block>
  static DT_INLINE F32s for_pieces(F32s a) {
    return shuffle_lanes(a, a, [](int i) { return in_lane(i) * kElements / Block; });
  }

  template <class Count>
  static DT_INLINE F32s entries(const Lines& table, const Lines& second_level, int64_t column, int64_t at,
                                [[maybe_unused]] Count n) {
    constexpr int kPieces = kDefinition.block / kElements;
    int64_t count = kLanes / kPieces;
    if constexpr (!kIsAll<Count>) count = n / kPieces;
    const Scale* first = entries_of<Scale>(table, column, uint64_t(at) / kPieces);
    const F32s values = for_pieces<kDefinition.block>(load<F32s>(first, count));
    if constexpr (!kDefinition.second_level) return values;
    const auto* half = entries_of<uint16_t>(second_level, column, uint64_t(at) * kElements / kSuperBlock);
    return values * _cvtsh_ss(*half);
  }
};

// Decoding is a small part of the work, so more rows take turns in twos.
template <Format Which, class Scale>
void add_byte_stream(W4A8Kernels& to) {
  using Reader = BytePieces<Which, Scale>;
  to.streams.insert(to.streams.end(), {block_stream<Reader, 1>(1), block_stream<Reader, 2>(8)});
}

inline void add_byte_streams(W4A8Kernels& to) {
  add_byte_stream<Format::q8_0, F16>(to);
  add_byte_stream<Format::q5_k, int8_t>(to);
  add_byte_stream<Format::q6_k, int8_t>(to);
}

}  // namespace dt::DT_ISA
