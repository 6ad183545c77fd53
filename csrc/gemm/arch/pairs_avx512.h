// AVX-512's product of pairs of bf16, and the readers that look codes up as such pairs. Each takes x rounded to bf16,
// and scales the sums. A code less its zero point is exact up to 256. readers.h says what a reader is.
#pragma once

#include "base/isa.h"
#include "gemm/arch/x86.h"

namespace dt::DT_ISA {

// Subnormal inputs count as zero.
struct BF16Pairs : ProductOf<float> {
  using Element = BF16;
  static constexpr Type kElement = Type::bf16, kWeightElement = kElement;

  // The cores that have AMX run this instruction more slowly than two multiply-adds.
  static bool pays() { return cpu_has("avx512_bf16") && !cpu_has("amx_bf16"); }

  static DT_INLINE F32s add_product(F32s sums, F32s weights, F32s x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }

  static DT_INLINE F32s add_product(F32s sums, float weights, F32s x) {
    return add_product(sums, _mm512_set1_ps(weights), x);
  }
};

// Only the CPUs that multiply bf16 ask for it, and they can also convert to it.
DT_INLINE __m512i to_bf16(F32s first, F32s second) {
  __m512i both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

// Each lane of both vectors, rounded to bf16, as a pair.
DT_INLINE F32s pairs_of(F32s low, F32s high) {
  const S32s order = constant_lanes([](int i) { return i | (i + kLanes) << 16; });
  return F32s(_mm512_permutexvar_epi16(__m512i(order), to_bf16(low, high)));
}

// The numbers from -16 to 15, each at the index that its five low bits give.
inline constexpr auto kSmallNumbers = [] {
  std::array<float, 32> numbers{};
  for (int i = 0; i < 32; ++i) numbers[i] = i < 16 ? i : i - 32;
  return numbers;
}();

// The bits of a float that bf16 holds exactly.
constexpr uint16_t bf16_bits(float value) { return __builtin_bit_cast(uint32_t, value) >> 16; }

// The tables that go with n words of 4-bit codes, from a column's at-th word on: here in Format::int4 or Format::mxfp4.
template <class Code>
struct TablesInPlace {
  using Entries = NibbleTables<Code>;
  static constexpr Format kFormat = Entries::kFormat;

  template <class Count>
  static DT_INLINE F32s scales(const Stream& s, int64_t column, int64_t at, Count n) {
    return load_fourfold<F32s>(Entries::scales(s, column, block_of_word(at)), n);
  }

  // If every code less its zero point is among kSmallNumbers, it calls small() with each zero point in all the bytes of
  // its lanes. If not, it calls any() with them as floats.
  template <class Count, class Small, class Any>
  static DT_INLINE void visit_zero_points(const Stream& s, int64_t column, int64_t at, Count n, Small small, Any any) {
    const uint8_t* entries = Entries::zero_points(s, column, block_of_word(at));
    are_nibbles(entries, n) ? small(in_every_byte(entries, n)) : any(load_fourfold<F32s>(entries, n));
  }
};

// The same in one of kGeneralFormats.
template <Format Which>
struct WidenedTables {
  static constexpr Format kFormat = Which;

  template <class Count>
  static DT_INLINE F32s scales(const Stream& s, int64_t column, int64_t at, Count n) {
    return entries(s, s.weights.scales, column, at, n);
  }

  template <class Count, class Small, class Any>
  static DT_INLINE void visit_zero_points(const Stream& s, int64_t column, int64_t at, Count n, Small small, Any any) {
    const F32s floats = entries(s, s.weights.zero_points, column, at, n);
    const __m512i integers = _mm512_cvttps_epi32(floats);
    if (DT_RARELY(_mm512_cmpgt_epu32_mask(integers, _mm512_set1_epi32(16)))) return any(floats);
    small(look_up_bytes(S32s(integers), constant_lanes([](int i) { return i % 4 * 0x04040404; })));
  }

 private:
  template <class Count>
  static DT_INLINE F32s entries(const Stream& s, const Lines& table, int64_t column, int64_t at, Count n) {
    return load_shared<F32s>(line_of(table, column), at, s.block_bits - kWordBits, n);
  }
};

// A lane loads a word of eight codes, whose i-th pair is its codes i and i + 4.
template <class Code, class Tables>
struct NibblesAsBF16 {
  using Product = BF16Pairs;
  using Unit = Word;
  static constexpr Format kFormat = Tables::kFormat;
  static constexpr int kElements = 8, kParts = 4;

  template <class V>
  static void prepare(const float* x, Word* to) noexcept {
    float parts[kElements][kLanes];
    const Lines words{reinterpret_cast<const char*>(x), kElements * sizeof(float)};
    transpose(words, kLanes, kElements, reinterpret_cast<Word*>(parts), kLanes);
    unroll<kParts>([&](int i) DT_LAMBDA {
      store(to + i * kLanes, as_ints(pairs_of(load<F32s>(parts[i]), load<F32s>(parts[i + 4]))));
    });
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    S32s words = load<S32s>(units, n);
    hold_in_register(words);
    F32s pairs[kParts];
    if constexpr (kHasZeroPoints) {
      const auto small = [&](S32s zero_bytes) DT_LAMBDA {
        unroll<kParts>([&](int i) DT_LAMBDA {
          pairs[i] = look_up(shift_right(centered_bytes(words, i % 2, zero_bytes), i / 2 * 8));
        });
      };
      const auto any = [&](F32s zero_points) DT_LAMBDA {
        unroll<kParts>([&](auto i) DT_LAMBDA {
          pairs[i] =
              pairs_of(integer_nibble<U4, i>(words) - zero_points, integer_nibble<U4, i + 4>(words) - zero_points);
        });
      };
      Tables::visit_zero_points(s, column, at, n, small, any);
    } else {
      unroll<kParts>([&](int i) DT_LAMBDA { pairs[i] = look_up(shift_right(words, 4 * i)); });
    }
    const F32s scales = Tables::scales(s, column, at, n);
    unroll<Rows>([&](int row) DT_LAMBDA {
      F32s unscaled{};
      unroll<kParts>([&](int i) DT_LAMBDA { unscaled = BF16Pairs::add_product(unscaled, pairs[i], x(row, i)); });
      sum(row) = fma(unscaled, scales, sum(row));
    });
  }

 private:
  static constexpr bool kHasZeroPoints = std::is_same_v<Code, U4>;

  // For each 16 bits, the bf16 that the lowest five stand for.
  static DT_INLINE F32s look_up(S32s indices) {
    static constexpr auto kTable = [] {
      std::array<uint16_t, 32> bits{};
      for (int i = 0; i < 32; ++i) bits[i] = bf16_bits(kHasZeroPoints ? kSmallNumbers[i] : kValues<Code>[i % 16]);
      return bits;
    }();
    return F32s(_mm512_permutexvar_epi16(__m512i(indices), _mm512_loadu_si512(&kTable)));
  }
};

// Looks up each of a bf16's two bytes by a code's seven bits of magnitude, which serves subnormals and NaN too.
struct E4M3AsBF16 {
  struct Product : BF16Pairs {
    static bool pays() { return BF16Pairs::pays() && cpu_has("avx512_vbmi"); }
  };
  using Unit = Word;
  static constexpr Format kFormat = Format::scaled_e4m3;
  static constexpr int kElements = 4, kParts = 2, kBlocks = 1;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    // Unpacking takes eight bytes of every 16, so this order leaves the pairs in that of x.
    const __m512i codes =
        _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), __m512i(load<S32s>(units, n)));
    const __m512i low = look_up<0>(codes), high = look_up<1>(codes) | (codes & _mm512_set1_epi8(-128));
    const F32s first = F32s(_mm512_unpacklo_epi8(low, high)), second = F32s(_mm512_unpackhi_epi8(low, high));
    const float scale = line_of(s.weights.scales, column)[at * kElements >> s.block_bits];
    unroll<Rows>([&](int row) DT_LAMBDA {
      const F32s unscaled = Product::add_product(Product::add_product(F32s{}, first, x(row, 0)), second, x(row, 1));
      sum(row) = fma(unscaled, scale, sum(row));
    });
  }

 private:
  static constexpr uint16_t magnitude_bits(int code) {
    constexpr int kNan = 0x7f, kLeastNormal = 8, kBiases = 127 - 7;
    return code == kNan ? 0x7fc0 : code < kLeastNormal ? bf16_bits(code * 0x1p-9f) : (code << 4) + (kBiases << 7);
  }

  template <int Byte>
  static DT_INLINE __m512i look_up(__m512i codes) {
    static constexpr auto kTable = [] {
      std::array<uint8_t, 128> bytes{};
      for (int code = 0; code < 128; ++code) bytes[code] = magnitude_bits(code) >> 8 * Byte;
      return bytes;
    }();
    asm("vpermi2b %2, %1, %0"
        : "+v"(codes)
        : "v"(_mm512_loadu_si512(&kTable[0])), "v"(_mm512_loadu_si512(&kTable[64])));
    return codes;
  }
};

}  // namespace dt::DT_ISA
