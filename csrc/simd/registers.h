// Loops that unroll, over vectors that stay in registers.
#pragma once

#include <utility>

#include "simd/simd.h"

namespace dt::DT_ISA {

template <class Body, int... I>
DT_INLINE void unroll([[maybe_unused]] const Body& body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}

// body(i) for each constant i below N. RISC-V would pass a small closure by value as two integers, and clang then keeps
// what that captured in memory.
template <int N, class Body>
DT_INLINE void unroll(const Body& body) {
  unroll(body, std::make_integer_sequence<int, N>{});
}

#if DT_RVV

// RVV's vectors cannot form an array, but pointers to them can, and those vanish once the indices are constants.
template <class V, int N>
struct Registers {
  V* at[N];
  DT_INLINE V& operator[](int i) const { return *at[i]; }
};

// body(zeros), where zeros[i] is a V for each i below N.
template <class V, int N, class Body, class... Made>
DT_INLINE void with_registers(Body body, Made*... made) {
  if constexpr (sizeof...(made) == N) {
    body(Registers<V, N>{{made...}});
  } else {
    V next = splat<V>(0);
    with_registers<V, N>(body, made..., &next);
  }
}

// body(vectors), where vectors[i] is load(i) for each i below N. They may be of any type.
template <int N, class Load, class Body, class... Made>
DT_INLINE void with_loaded(Load load, Body body, Made*... made) {
  if constexpr (sizeof...(made) == N) {
    body(Registers<decltype(load(0)), N>{{made...}});
  } else {
    auto next = load(int{sizeof...(made)});
    with_loaded<N>(load, body, made..., &next);
  }
}

#else

template <int N, class Load, class Body>
DT_INLINE void with_loaded(Load load, Body body) {
  decltype(load(0)) vectors[N];
  unroll<N>([&](int i) DT_LAMBDA { vectors[i] = load(i); });
  body(vectors);
}

template <class V, int N, class Body>
DT_INLINE void with_registers(Body body) {
  V zeros[N];
  unroll<N>([&](auto i) DT_LAMBDA { zeros[i] = V{}; });
  body(zeros);
}

#endif

template <class V, class T, class Count>
DT_INLINE V load_or_zeros(const T* p, Count n) {
  if constexpr (kIsAll<Count>) return load<V>(p);
  if constexpr (!kIsAll<Count>) return keep_first(load<V>(p, n), n);
}

// Words, each made of the j-th elements of as many lines as it holds.
template <class V, class T, class Count>
DT_INLINE V load_joined(const T* const* lines, int64_t j, Count n) {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, BitsOf<T>>;
  V words = load<V>(reinterpret_cast<const Bits*>(lines[0]) + j, n);
  unroll<4 / sizeof(T) - 1>([&](int i) DT_LAMBDA {
    words =
        bit_or(words, shift_left(load<V>(reinterpret_cast<const Bits*>(lines[i + 1]) + j, n), 8 * sizeof(T) * (i + 1)));
  });
  return words;
}

// GCC would rather load a vector again for each use.
template <class V>
DT_INLINE void hold_in_register([[maybe_unused]] V& v) {
#if DT_AVX2 || DT_AVX512
  asm("" : "+v"(v));
#endif
}

// Stores n lanes. Vectors of fixed width go whole, with the zeros that their loads left in the other lanes.
template <class T, class V, class Count>
DT_INLINE void store_padded(T* to, V v, [[maybe_unused]] Count n) {
#if DT_RVV
  store(to, v, n);
#else
  store(to, v);
#endif
}

// Into the second-level cache. RISC-V's base ISA cannot ask.
DT_INLINE void prefetch(const char* address) { __builtin_prefetch(address, 0, 2); }

#if defined(__riscv)
inline constexpr bool kPrefetches = false;
#else
inline constexpr bool kPrefetches = true;
#endif

}  // namespace dt::DT_ISA
