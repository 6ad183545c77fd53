// The kernels before and after a product: decoding, transposing, quantizing and scaling.
#include <algorithm>

#include "base/isa.h"
#include "gemm/arch.h"

namespace dt::DT_ISA {
namespace {

// Bytes as they are, or with the sign of each flipped.
template <int Width, bool Flips>
void copy(Lines from, int64_t lines, int64_t count, const BlockScales&, char* to, int64_t to_stride) noexcept {
  using V = Ints<8>;
  const int64_t bytes = count * Width, words = bytes / sizeof(Word);
  for (int64_t i = 0; i < lines; ++i, to += to_stride) {
    const char* line = from[i];
    for_each_vector<V>(words, [&](int64_t j, auto n) DT_LAMBDA {
      const V given = load<V>(reinterpret_cast<const Word*>(line) + j, n);
      store(reinterpret_cast<Word*>(to) + j, Flips ? bit_xor(given, Word(0x80808080)) : given, n);
    });
    for (int64_t j = words * sizeof(Word); j < bytes; ++j) to[j] = line[j] ^ (Flips ? 0x80 : 0);
  }
}

template <class T, class Element, class V>
void widen(Lines from, int64_t lines, int64_t count, const BlockScales&, char* to, int64_t to_stride) noexcept {
  for (int64_t i = 0; i < lines; ++i, to += to_stride) {
    const auto* line = reinterpret_cast<const T*>(from[i]);
    for_each_vector<V>(count, [&](int64_t j, auto n)
                                  DT_LAMBDA { store(reinterpret_cast<Element*>(to) + j, load<V>(line + j, n), n); });
  }
}

// Decodes `count` codes from the `at`-th on, and stores value() of each.
template <class Code, class Element, class Value>
DT_INLINE void decode_run(const char* line, int64_t at, int64_t count, Element* to, Value value) {
  if constexpr (kIsNibble<Code>) {
    using V = Ints<2>;
    for_each_vector<V>(count / 2, [&](int64_t j, auto n) DT_LAMBDA {
      const V bytes = load<V>(reinterpret_cast<const uint8_t*>(line) + at / 2 + j, n);
      store_pairs(to + at + 2 * j, value(nibble<Code, 0>(bytes)), value(nibble<Code, 1>(bytes)), n);
    });
  } else {
    using V = Floats<4>;
    for_each_vector<V>(count, [&](int64_t j, auto n) DT_LAMBDA {
      store_values(to + at + j, value(load<V>(reinterpret_cast<const Code*>(line) + at + j, n)), n);
    });
  }
}

// A line of 4-bit codes whose blocks are shorter than a vector of their bytes, and a power of two.
template <class Code, class Element>
DT_INLINE void decode_short_blocks(const char* line, int64_t count, const BlockScales& blocks, int64_t entry,
                                   Element* to) {
  using V = Floats<2>;
  const int bits = __builtin_ctzll(blocks.block / 2);
  for_each_vector<V>(count / 2, [&](int64_t j, auto n) DT_LAMBDA {
    const auto bytes = load<IntsLike<V>>(reinterpret_cast<const uint8_t*>(line) + j, n);
    const V scales = load_shared<V>(blocks.scales + entry, j, bits, n);
    const V zeros = load_shared<V>(blocks.zero_points + entry, j, bits, n);
    store_pairs(to + 2 * j, mul(sub(nibble<Code, 0>(bytes), zeros), scales),
                mul(sub(nibble<Code, 1>(bytes), zeros), scales), n);
  });
}

// Lines whose count, blocks and phase are all multiples of kScaleBlock.
template <class Code, class Element>
void decode_whole_blocks(Lines from, int64_t lines, int64_t count, const BlockScales blocks, char* to,
                         int64_t to_stride) {
  for (int64_t i = 0; i < lines; ++i, to += to_stride) {
    const char* codes = from[i];
    int64_t entry = i * blocks.stride, left = blocks.block - blocks.phase;
    for (int64_t at = 0; at < count; at += kScaleBlock, codes += kScaleBlock / (kIsNibble<Code> ? 2 : 1)) {
      const float scale = blocks.scales[entry], zero = blocks.zero_points[entry];
      const float offset = blocks.offsets ? blocks.offsets[entry] : -0.0f;
      decode_block(reinterpret_cast<const Code*>(codes), reinterpret_cast<Element*>(to) + at,
                   [&](auto code) DT_LAMBDA { return fma(sub(code, zero), scale, offset); });
      if ((left -= kScaleBlock) == 0) left = blocks.block, ++entry;
    }
  }
}

template <class Code, class Element>
void dequantize(Lines from, int64_t lines, int64_t count, const BlockScales& given, char* to,
                int64_t to_stride) noexcept {
  const BlockScales blocks = given;
  if constexpr (std::is_same_v<Element, BF16>) {
    if (blocks.scales && (count | blocks.block | blocks.phase) % kScaleBlock == 0) {
      return decode_whole_blocks<Code, Element>(from, lines, count, blocks, to, to_stride);
    }
  }
  for (int64_t i = 0; i < lines; ++i, to += to_stride) {
    const char* line = from[i];
    auto* values = reinterpret_cast<Element*>(to);
    if (!blocks.scales) {
      decode_run<Code>(line, 0, count, values, [](auto code) DT_LAMBDA { return code; });
      continue;
    }
    if constexpr (kIsNibble<Code>) {
      const bool are_short = blocks.block < 2 * lanes<Floats<2>>() && !(blocks.block & (blocks.block - 1));
      if (are_short && !blocks.phase && !blocks.offsets) {
        decode_short_blocks<Code>(line, count, blocks, i * blocks.stride, values);
        continue;
      }
    }
    for (int64_t at = 0, stop = blocks.block - blocks.phase, entry = i * blocks.stride; at < count; ++entry) {
      const float scale = blocks.scales[entry], zero = blocks.zero_points[entry];
      const float offset = blocks.offsets ? blocks.offsets[entry] : -0.0f;  // Adding that changes nothing.
      decode_run<Code>(line, at, std::min(stop, count) - at, values,
                       [&](auto code) DT_LAMBDA { return fma(sub(code, zero), scale, offset); });
      at = stop, stop += blocks.block;
    }
  }
}

template <class Element>
Decode find_dequantizer(Type from) {
  // clang-format off
  switch (from) {
    case Type::s8: return dequantize<int8_t, Element>;
    case Type::u8: return dequantize<uint8_t, Element>;
    case Type::e4m3: return dequantize<E4M3, Element>;
    case Type::e5m2: return dequantize<E5M2, Element>;
    case Type::u4: return dequantize<U4, Element>;
    case Type::s4: return dequantize<S4, Element>;
    case Type::f4: return dequantize<F4, Element>;
    default: return nullptr;
  }
  // clang-format on
}

template <class Element>
Decode find_integers(Type from) {
  return from == Type::s8 ? widen<int8_t, Element, Ints<8>> : widen<uint8_t, Element, Ints<8>>;
}

Decode find_decode(Type from, Type element) {
  if (element == Type::f32) {
    if (from == Type::f32) return copy<4, false>;
    if (from == Type::bf16) return widen<BF16, float, Floats<8>>;
    return from == Type::f16 ? widen<F16, float, Floats<4>> : find_dequantizer<float>(from);
  }
  if constexpr (!std::is_same_v<DotProducts, TypeList<>>) {
    if (element == Type::bf16) return from == element ? copy<2, false> : find_dequantizer<BF16>(from);
    if (size_of(element) == 1) return from == element ? copy<1, false> : copy<1, true>;
  }
  return element == Type::s16 ? find_integers<int16_t>(from) : find_integers<int32_t>(from);
}

template <class Sum>
void scale_row(Word* row, int64_t count, float scale, const float* scales) noexcept {
  using V = Floats<8>;
  for_each_vector<V>(count, [&](int64_t j, auto n) DT_LAMBDA {
    const V scaled = mul(load<V>(reinterpret_cast<const Sum*>(row) + j, n), scale);
    store(reinterpret_cast<float*>(row) + j, scales ? mul(scaled, load<V>(scales + j, n)) : scaled, n);
  });
}

template <class Entry>
void scale_blocks(const Entry* entries, int64_t lines, int64_t count, const BlockScales& given, float* to) noexcept {
  using V = Floats<2>;
  const BlockScales blocks = given;
  const bool is_regular = !blocks.phase && !(blocks.block & (blocks.block - 1)) && blocks.block <= count;
  const int bits = __builtin_ctzll(blocks.block);
  if (is_regular && count == blocks.stride * blocks.block) count *= lines, lines = 1;
  for (int64_t i = 0; i < lines; ++i, entries += count, to += count) {
    const float* scales = blocks.scales + i * blocks.stride;
    if (is_regular) {
      for_each_vector<V>(count, [&](int64_t j, auto n) DT_LAMBDA {
        store(to + j, mul(load<V>(entries + j, n), load_shared<V>(scales, j, bits, n)), n);
      });
      continue;
    }
    for (int64_t j = 0, stop = blocks.block - blocks.phase; j < count; stop += blocks.block, ++scales) {
      for (const int64_t last = std::min(stop, count); j < last; ++j) to[j] = entries[j] * *scales;
    }
  }
}

void scatter_add(Lines from, int64_t lines, int64_t count, const float* factors, const int32_t* indices, float* to,
                 int64_t to_stride) noexcept {
  using V = Floats<8>;
  constexpr int64_t kLinesAhead = 2;
  for (int64_t i = 0; i < lines; ++i) {
    const auto* terms = reinterpret_cast<const float*>(from[i]);
    const float factor = factors[i];
    float* sums = to + indices[i] * to_stride;
    const float* later = to + indices[std::min(i + kLinesAhead, lines - 1)] * to_stride;
    for_each_vector<V>(count, [&](int64_t j, auto n) DT_LAMBDA {
      fetch_ahead(later + j, 0);
      store(sums + j, add(load<V>(sums + j, n), mul(load<V>(terms + j, n), factor)), n);
    });
  }
}

// Returns the scale.
template <class V, class Code, class Size>
DT_INLINE float quantize_block(const float* values, Size count, Code* codes) {
  constexpr float kLargestCode = std::is_integral_v<Code> ? 127 : 448;
  auto largest = splat<IntsLike<V>>(0);  // Compared as integers, NaN is the largest of all.
  for_each_vector<V>(count, [&](int64_t j, auto n)
                                DT_LAMBDA { largest = max(largest, as_ints(abs(load_or_zeros<V>(values + j, n)))); });
  const float scale = __builtin_bit_cast(float, reduce_max(largest)) / kLargestCode, divisor = scale == 0 ? 1 : scale;
  for_each_vector<V>(count,
                     [&](int64_t j, auto n) DT_LAMBDA { store(codes + j, div(load<V>(values + j, n), divisor), n); });
  return scale;
}

template <class Code>
void quantize(const float* row, int64_t count, int64_t block, void* to, float* scales) noexcept {
  using V = Floats<4>;
  constexpr std::integral_constant<int64_t, kScaleBlock> kUnrolled;
  auto* codes = static_cast<Code*>(to);
  int64_t at = 0;
  for (; block == kUnrolled && at + block <= count; at += block)
    *scales++ = quantize_block<V>(row + at, kUnrolled, codes + at);
  for (; at < count; at += block) *scales++ = quantize_block<V>(row + at, std::min(block, count - at), codes + at);
}

float dot(const float* a, const float* b, int64_t count) noexcept {
  using V = Floats<4>;
  V sum = splat<V>(0);
  for_each_vector<V>(count, [&](int64_t j, auto n)
                                DT_LAMBDA { sum = fma(load_or_zeros<V>(a + j, n), load_or_zeros<V>(b + j, n), sum); });
  return reduce_add(sum);
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(PackKernels, {DT_ISA::find_decode, DT_ISA::transpose, DT_ISA::scale_row<float>,
                                DT_ISA::scale_row<int32_t>, DT_ISA::scale_blocks<float>, DT_ISA::scale_blocks<int8_t>,
                                DT_ISA::scatter_add, DT_ISA::quantize<int8_t>, DT_ISA::quantize<E4M3>, DT_ISA::dot})
}
