// GGUF's types of a byte a weight, by activations in 8-bit blocks, on AVX2 and AVX-512. A lane is a piece: 16
// neighbours in a column, which share their entries in every table. Its products are added up as integers.
#pragma once

#include "gemm/arch/w4a8_x86.h"

namespace dt::DT_ISA {

inline constexpr int kPieceBytes = 16, kPieceVectors = kPieceBytes / sizeof(Word);
using PieceVectors = S32s[kPieceVectors];

// A way to add up the products of each piece, in lane order. prepare() turns x's codes into kParts vectors, and gives
// their total for each piece. Here both operands are taken in 16 bits, as products of bytes would saturate.
struct HalfPieceSums {
  static constexpr int kParts = 2 * kPieceVectors;  // The halves that meet a vector's even bytes, and its odd ones.

  template <class Count>
  static DT_INLINE S32s prepare(const Word* codes, Count n, Word* to) {
    PieceVectors words, totals;
    load_vectors(codes, n, words);
    unroll<kPieceVectors>([&](int i) DT_LAMBDA {
      const S32s even = S32s(Halves(raised_even(words[i])) >> 8), odd = S32s(Halves(words[i]) >> 8);
      store(to + 2 * i * kLanes, even), store(to + (2 * i + 1) * kLanes, odd);
      totals[i] = IntegerProduct::add_product(multiply_halves(even, splat<S32s>(0x00010001)), 0x00010001, odd);
    });
    return add_pieces(totals);
  }

  template <int Rows, class Count, class X>
  static DT_INLINE void multiply(const Word* codes, Count n, X x, S32s (&sums)[Rows]) {
    PieceVectors words, raised[Rows];
    load_vectors(codes, n, words);
    // A byte at the top of its half stands for 256 times itself, which saves extending its sign.
    unroll<kPieceVectors>([&](int i) DT_LAMBDA {
      const S32s even = raised_even(words[i]), odd = words[i] & Word(0xff00ff00);
      unroll<Rows>([&](int row) DT_LAMBDA {
        raised[row][i] =
            multiply_halves(even, as_ints(x(row, 2 * i))) + multiply_halves(odd, as_ints(x(row, 2 * i + 1)));
      });
    });
    unroll<Rows>([&](int row) DT_LAMBDA { sums[row] = add_pieces(raised[row]) >> 8; });
  }

 private:
  typedef int16_t Halves __attribute__((vector_size(sizeof(S32s))));
  typedef uint16_t UnsignedHalves __attribute__((vector_size(sizeof(S32s))));

  static DT_INLINE S32s raised_even(S32s bytes) { return S32s(UnsignedHalves(bytes) << 8); }

  static DT_INLINE S32s multiply_halves(S32s a, S32s b) {
    S32s pairs;
    asm("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(a), "vm"(b));
    return pairs;
  }

  // The sum of each 16 bytes, in lane order.
  static DT_INLINE S32s add_pieces(const PieceVectors& v) {
    const auto add_neighbours = [](S32s a, S32s b) DT_LAMBDA { return alternate<0>(a, b) + alternate<1>(a, b); };
    return add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3]));
  }
};

#if DT_AVX512
// With VNNI, as bytes. The weights are offset by 128, which x's last part takes out again.
struct BytePieceSums {
  static constexpr int kParts = kPieceVectors + 1;

  template <class Count>
  static DT_INLINE S32s prepare(const Word* codes, Count n, Word* to) {
    PieceVectors words;
    load_words(codes, n, words);
    S32s totals{};
    unroll<kPieceVectors>([&](int i) DT_LAMBDA {
      store(to + i * kLanes, words[i]);
      totals = ByteQuads::add_product(totals, 0x01010101, words[i]);
    });
    store(to + kPieceVectors * kLanes, totals * -128);
    return totals;
  }

  template <int Rows, class Count, class X>
  static DT_INLINE void multiply(const Word* codes, Count n, X x, S32s (&sums)[Rows]) {
    PieceVectors words;
    load_words(codes, n, words);
    unroll<Rows>([&](int row) DT_LAMBDA {
      sums[row] = as_ints(x(row, kPieceVectors));
      unroll<kPieceVectors>([&](int i) DT_LAMBDA {
        sums[row] = ByteQuads::add_product(sums[row], words[i] ^ Word(0x80808080), as_ints(x(row, i)));
      });
    });
  }
};
#endif

// The reader of a stream: see readers.h.
template <class Sums, Format Which, class Scale>
struct BytePieces {
  static constexpr FormatDefinition kDefinition = gguf_format(Which);
  static constexpr int kElements = kPieceBytes;
  using Product = F32Product;
  using Unit = std::array<int8_t, kElements>;
  static constexpr Format kFormat = Which;
  static constexpr int kScalePart = Sums::kParts, kTotalPart = kScalePart + 1, kParts = kTotalPart + 1;

  static void prepare(const int8_t* codes, const float* scales, int64_t blocks, Word* to) noexcept {
    const S32s totals = Sums::prepare(reinterpret_cast<const Word*>(codes), blocks * kScaleBlock / kElements, to);
    store(to + kScalePart * kLanes, as_ints(for_pieces<kScaleBlock>(load<F32s>(scales, blocks))));
    store(to + kTotalPart * kLanes, as_ints(to_floats(totals)));
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Unit* units, int64_t at, Count n, X x, Sum sum) {
    S32s sums[Rows];
    Sums::multiply(reinterpret_cast<const Word*>(units), n, x, sums);
    const F32s scales = entries(s.weights.scales, s.weights.second_scales, column, at, n);
    [[maybe_unused]] F32s offsets{};
    if constexpr (kHasOffsets) offsets = entries(s.weights.offsets, s.weights.offset_scales, column, at, n);
    unroll<Rows>([&](int row) DT_LAMBDA {
      F32s piece = to_floats(sums[row]) * scales;
      if constexpr (kHasOffsets) piece = fma(offsets, x(row, kTotalPart), piece);
      sum(row) = fma(piece, x(row, kScalePart), sum(row));
    });
    asm("" ::: "memory");  // Or GCC would keep x for the next column, in more registers than there are.
  }

 private:
  static constexpr bool kHasOffsets = kDefinition.float_offsets.has_value();
  static_assert(kSuperBlock % (kLanes * kElements) == 0, "a vector of pieces has one entry of the second level");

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
template <class Reader>
void add_byte_stream(W4A8Kernels& to) {
  to.streams.insert(to.streams.end(), {block_stream<Reader, 1>(1), block_stream<Reader, 2>(8)});
}

template <class Sums>
void add_byte_streams_with(W4A8Kernels& to) {
  add_byte_stream<BytePieces<Sums, Format::q8_0, F16>>(to);
  add_byte_stream<BytePieces<Sums, Format::q5_k, int8_t>>(to);
  add_byte_stream<BytePieces<Sums, Format::q6_k, int8_t>>(to);
}

inline void add_byte_streams(W4A8Kernels& to) {
#if DT_AVX512
  if (ByteQuads::pays()) return add_byte_streams_with<BytePieceSums>(to);
#endif
  add_byte_streams_with<HalfPieceSums>(to);
}

}  // namespace dt::DT_ISA
