// Loops that unroll, over vectors that stay in registers.
#pragma once

#include <utility>

#include "simd/simd.h"

namespace dt::DT_ISA {

template <class Body, int... I>
DT_INLINE void unroll([[maybe_unused]] Body body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}

// body(i) for each constant i below N.
template <int N, class Body>
DT_INLINE void unroll(Body body) {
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

#else

template <class V, int N, class Body>
DT_INLINE void with_registers(Body body) {
  V zeros[N];
  unroll<N>([&](auto i) DT_LAMBDA { zeros[i] = V{}; });
  body(zeros);
}

#endif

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
