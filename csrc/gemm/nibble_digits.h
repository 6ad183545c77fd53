// x86's reader of 4-bit columns for sums that will be rounded to bf16. It multiplies bytes, 32 or 64 at a time.
//
// Each block of x becomes multiples of one power of two, which moves no element by more than 2^-14 of the largest. A
// multiple has two signed digits in base 256. Their products with a block's codes add up exactly, in one lane.
#pragma once

#include <algorithm>

#include "gemm/nibble_readers.h"

#if DT_AVX2 || DT_AVX512

namespace dt::DT_ISA {

typedef int16_t S16s __attribute__((vector_size(sizeof(S32s))));

template <class Code>
struct Digits : NibbleReader<Code> {
  using Base = NibbleReader<Code>;
  using Unit = std::array<Word, 4>;
  static constexpr int kElements = kNibbleBlock;

  // For the even and the odd codes of each of a block's words, low digits and high ones. Then these two.
  static constexpr int kPower = 16, kTotal = 17, kParts = 18;

  template <class>
  static bool prepare(float* run) noexcept {
    const S32s largest = largest_of<F32s>(run, kElements);
    if (!is_moderate(largest)) return false;
    // The two digits reach 32639, and so the largest mantissas count as the next exponent's.
    const F32s power = as_floats(max((largest + 0x10000) & 0x7f800000, 32 << 23)) * 0x1p-14f, inverse = 1 / power;
    S32s total{};
    for (int word = 0; word < 4; ++word) {
      S32s digits[4]{};
      unroll<8>([&](int i) DT_LAMBDA {
        const S32s multiple = nearest_ints(load<F32s>(run + (8 * word + i) * kLanes) * inverse);
        digits[i % 2 * 2] |= shift_left(multiple & 255, i / 2 * 8);
        digits[i % 2 * 2 + 1] |= shift_left((multiple + 128) >> 8 & 255, i / 2 * 8);
        total += multiple;
      });
      unroll<4>([&](int i) DT_LAMBDA { store(run + (4 * word + i) * kLanes, as_floats(deal<4>(digits[i]))); });
    }
    store(run + kPower * kLanes, Base::kZeroPoints ? power : power / 2);
    store(run + kTotal * kLanes, as_floats(Base::kZeroPoints ? total : total * kF4Zero));
    return true;
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Unit* units, int64_t at, Count n, X x, Sum sum) {
    S32s codes[8], zeros = splat<S32s>(1);
    load_codes(units, n, codes);
    if constexpr (Base::kZeroPoints) zeros = load<S32s>(entries<uint8_t>(s.zero_points, column, at), n);
    const F32s scales = load<F32s>(entries<typename Base::Scale>(s.scales, column, at), n);
    unroll<Rows>([&](int row) DT_LAMBDA {
      constexpr int kTerms = Base::kZeroPoints ? 8 : 4;  // As many as 16 bits can hold.
      S32s exact{};
      unroll<8 / kTerms>([&](int group) DT_LAMBDA {
        S16s low{}, high{};
        unroll<kTerms>([&](int term) DT_LAMBDA {
          const int i = group * kTerms + term;
          low += byte_products(codes[i], x(row, 2 * i)), high += byte_products(codes[i], x(row, 2 * i + 1));
          hold_in_register(low), hold_in_register(high);
        });
        exact += pair_sums(low, 1) + pair_sums(high, 256);
      });
      exact = deal<kLanes / 4>(exact) - zeros * as_ints(x(row, kTotal));
      sum(row) = fma(to_floats(exact) * x(row, kPower), scales, sum(row));
    });
    asm("" ::: "memory");  // Or GCC would keep x for the next column, in more registers than there are.
  }

 private:
  // An f4 code becomes twice its value, plus this.
  static constexpr int kF4Zero = 12;

  // The lanes that pick(i) names. Floats have more instructions for it.
  template <class Pick, int... I>
  static DT_INLINE S32s shuffle(S32s a, S32s b, Pick pick, std::integer_sequence<int, I...>) {
    return as_ints(__builtin_shufflevector(as_floats(a), as_floats(b), pick(I)...));
  }

  // Transposes the lanes, as a matrix of so many rows.
  template <int Height>
  static DT_INLINE S32s deal(S32s a) {
    const auto pick = [](int i) { return i % Height * (kLanes / Height) + i / Height; };
    return shuffle(a, a, pick, std::make_integer_sequence<int, kLanes>{});
  }

  // In each 16 bytes, the even or the odd words of a, and then of b.
  template <int Parity>
  static DT_INLINE S32s alternate(S32s a, S32s b) {
    const auto pick = [](int i) { return i / 4 * 4 + i % 2 * 2 + Parity + i / 2 % 2 * kLanes; };
    return shuffle(a, b, pick, std::make_integer_sequence<int, kLanes>{});
  }

  // A byte for each code, and a lane for each block, in the order that deal<4> gives.
  template <class Count>
  static DT_INLINE void load_codes(const Unit* units, Count n, S32s (&codes)[8]) {
    static constexpr auto kF4Bytes = [] {
      std::array<uint8_t, sizeof(S32s)> bytes{};
      for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = 2 * kValues<F4>[i % 16] + kF4Zero;
      return bytes;
    }();
    S32s words[4], next[4];
    unroll<4>([&](int i) DT_LAMBDA {
      const Word* first = units->data() + i * kLanes;
      if constexpr (kIsAll<Count>) words[i] = load<S32s>(first);
      if constexpr (!kIsAll<Count>) words[i] = load<S32s>(first, std::clamp<int64_t>(4 * n - i * kLanes, 0, kLanes));
    });
    unroll<4>([&](auto i) DT_LAMBDA { next[i] = alternate<i / 2>(words[i % 2 * 2], words[i % 2 * 2 + 1]); });
    unroll<4>([&](auto i) DT_LAMBDA { words[i] = alternate<i / 2>(next[i % 2 * 2], next[i % 2 * 2 + 1]); });
    unroll<8>([&](int i) DT_LAMBDA {
      codes[i] = shift_right(words[i / 2], i % 2 * 4) & 0x0f0f0f0f;
      if constexpr (!Base::kZeroPoints)
        codes[i] = look_up_bytes(read_bytes<S32s>(reinterpret_cast<const Word*>(&kF4Bytes), All{}), codes[i]);
    });
  }

  // The sums of neighbouring products, of unsigned bytes and signed ones.
  static DT_INLINE S16s byte_products(S32s codes, F32s digits) {
    S16s sums;
    asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(codes), "vm"(digits));
    return sums;
  }

  static DT_INLINE S32s pair_sums(S16s a, int16_t factor) {
    S32s sums;
    asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(factor + S16s{}));
    return sums;
  }
};

}  // namespace dt::DT_ISA

#endif
