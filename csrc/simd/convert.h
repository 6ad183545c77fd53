// load and store, with every conversion that a layer has no instruction for.
// A 4-bit element has a byte to itself, whose upper half is zero for load and junk after store.
// Floats round once, to nearest even. Integers saturate and take NaN to 0. e4m3 saturates at 448.
#pragma once

#include <limits>

namespace dt::DT_ISA {

// A float narrower than bf16. Codes above kLargest are NaN, except that IEEE types have infinity first.
template <int Bits, int Mantissa, bool Ieee>
struct SmallFloat {
  static constexpr int kSign = 1 << (Bits - 1), kShift = 23 - Mantissa, kBias = (kSign >> (Mantissa + 1)) - 1;
  static constexpr int kLargest = Ieee ? kSign - (1 << Mantissa) - 1 : kSign - 2;
  static constexpr int kRebias = (127 - kBias) << 23;
  static constexpr float kSmallestNormal = 1.0f / (1 << (kBias - 1));

  // No step has a subnormal f32 operand, which is slow on some CPUs and zero in some modes.
  template <class I>
  static DT_INLINE auto decode(I code) {
    const I magnitude = bit_and(code, kSign - 1);
    const I normal = add(shift_left(magnitude, kShift), kRebias);
    const I subnormal = as_ints(mul(to_floats(magnitude), kSmallestNormal / (1 << Mantissa)));
    I bits = select(lt(magnitude, 1 << Mantissa), subnormal, normal);
    bits = select(gt(magnitude, kLargest), bit_or(normal, 0x7f800000), bits);
    return as_floats(bit_or(bits, shift_left(bit_and(code, kSign), 32 - Bits)));
  }

  template <class V>
  static DT_INLINE auto encode(V x) {
    constexpr float kAligner = kSmallestNormal * (1 << kShift);  // Its last place is the smallest subnormal.
    const V magnitude = abs(x);
    const auto bits = as_ints(magnitude);
    const auto odd = bit_and(shift_right(bits, kShift), 1);
    const auto normal = shift_right(add(add(bits, odd), (1 << (kShift - 1)) - 1 - kRebias), kShift);
    const auto subnormal = bit_and(as_ints(add(magnitude, kAligner)), kSign - 1);
    auto code = select(lt(magnitude, kSmallestNormal), subnormal, min(normal, kLargest + Ieee));
    code = select(ne(x, x), kSign - 1, code);
    return bit_or(code, bit_and(shift_right(as_ints(x), 32 - Bits), kSign));
  }
};

// decode takes an element's bits, zero-extended, to f32. encode goes back, and may leave junk above them.
template <class T>
struct Codec;

// clang-format off
template <> struct Codec<F16> : SmallFloat<16, 10, true> {};
template <> struct Codec<E5M2> : SmallFloat<8, 2, true> {};
template <> struct Codec<E4M3> : SmallFloat<8, 3, false> {};
// clang-format on

template <>
struct Codec<BF16> {
  template <class I>
  static DT_INLINE auto decode(I code) {
    return as_floats(shift_left(code, 16));
  }

  template <class V>
  static DT_INLINE auto encode(V x) {
    const auto odd = bit_and(shift_right(as_ints(x), 16), 1);
    return select(ne(x, x), 0x7fc0, shift_right(add(add(as_ints(x), 0x7fff), odd), 16));
  }
};

template <>
struct Codec<E8M0> {
  template <class I>
  static DT_INLINE auto decode(I code) {
    return as_floats(select(eq(code, 255), 0x7fc00000, max(shift_left(code, 23), 0x00400000)));
  }

  template <class V>
  static DT_INLINE auto encode(V x) {
    return shift_right(as_ints(x), 23);
  }
};

template <>
struct Codec<Bool> {
  template <class I>
  static DT_INLINE auto decode(I code) {
    return to_floats(min(code, 1));
  }

  template <class V>
  static DT_INLINE auto encode(V x) {
    return select(ne(x, 0.0f), 1, splat<IntsLike<V>>(0));
  }
};

template <>
struct Codec<F4> {
  static constexpr int kRebias = 126 << 23;

  template <class I>
  static DT_INLINE auto decode(I code) {
    const I magnitude = bit_and(code, 7);
    const I bits = select(lt(magnitude, 2), mul(magnitude, kRebias), add(shift_left(magnitude, 22), kRebias));
    return as_floats(bit_or(bits, shift_left(bit_and(code, 8), 28)));
  }

  // There is no NaN: it becomes 6, as in oneDNN.
  template <class V>
  static DT_INLINE auto encode(V given) {
    const V x = select(ne(given, given), 6.0f, given), magnitude = min(abs(x), 6.0f);
    const auto bits = as_ints(magnitude);
    const auto normal = shift_right(add(add(bits, bit_and(shift_right(bits, 22), 1)), (1 << 21) - 1 - kRebias), 22);
    const auto code = select(lt(magnitude, 1.0f), nearest_ints(add(magnitude, magnitude)), normal);
    return bit_or(code, bit_and(shift_right(as_ints(x), 28), 8));
  }
};

// The range of an integer element.
template <class T>
struct Limits {
  static constexpr int32_t kMin = std::numeric_limits<T>::min(), kMax = std::numeric_limits<T>::max();
};

// clang-format off
template <> struct Limits<S4> { static constexpr int32_t kMin = -8, kMax = 7; };
template <> struct Limits<U4> { static constexpr int32_t kMin = 0, kMax = 15; };
// clang-format on

template <class T>
inline constexpr bool kIsInteger = std::is_integral_v<T> || std::is_same_v<T, S4> || std::is_same_v<T, U4>;

// x as the nearest value of the integer type T.
template <class T, class V>
DT_INLINE auto saturate(V x) {
  if constexpr (sizeof(T) == 4) {
    const auto inside = nearest_ints(min(max(x, -0x1p31f), 0x1.fffffep30f));
    return select(ne(x, x), 0, select(ge(x, 0x1p31f), Limits<T>::kMax, inside));
  } else {
    const V number = Limits<T>::kMin < 0 ? select(ne(x, x), 0.0f, x) : x;
    return nearest_ints(min(max(number, Limits<T>::kMin), Limits<T>::kMax));
  }
}

template <class V, class T, class Count = All>
DT_INLINE V load(const T* p, Count n = {}) {
  const auto* bits = reinterpret_cast<const BitsOf<T>*>(p);
#if DT_WIDENS_BYTES
  if constexpr (kIsFloats<V> && (std::is_same_v<T, int8_t> || std::is_same_v<T, E4M3>)) return load_widened<V>(p, n);
#endif
  if constexpr (kIsFloats<V> ? kNativeConversion<T> : std::is_integral_v<T>) {
    return load_native<V>(p, n);
  } else if constexpr (kIsFloats<V> && kIsInteger<T>) {
    return to_floats(load<IntsLike<V>>(p, n));
  } else if constexpr (kIsFloats<V>) {
    return Codec<T>::decode(load_native<IntsLike<V>>(bits, n));
  } else if constexpr (std::is_same_v<T, S4>) {
    return sub(bit_xor(load_native<V>(bits, n), 8), 8);
  } else {
    return load_native<V>(bits, n);
  }
}

template <class T, class V, class Count = All>
DT_INLINE void store(T* p, V v, Count n = {}) {
  auto* bits = reinterpret_cast<BitsOf<T>*>(p);
  if constexpr (kIsFloats<V> ? kNativeConversion<T> : std::is_integral_v<T>) {
    store_native(p, v, n);
  } else if constexpr (kIsFloats<V> && kIsInteger<T>) {
    store(p, saturate<T>(v), n);
  } else if constexpr (kIsFloats<V>) {
    store_native(bits, Codec<T>::encode(v), n);
  } else {
    store_native(bits, v, n);
  }
}

// Whether load and store take T. The other elements are wider than a lane, or unsigned and as wide.
template <class T>
inline constexpr bool kVectorElement = sizeof(T) <= 4 && !std::is_same_v<T, uint32_t>;

}  // namespace dt::DT_ISA
