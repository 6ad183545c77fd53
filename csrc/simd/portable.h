// 128-bit vectors in plain C++: SSE2 on x86, NEON on Arm, and scalars where there is no vector unit.
#pragma once

#define DT_PORTABLE 1

namespace dt::DT_ISA {
inline constexpr int kLanes = 4;
inline constexpr bool kSteersCaches = false;
}  // namespace dt::DT_ISA

#include "simd/fixed.h"

namespace dt::DT_ISA {

#if defined(__FMA__) || defined(__aarch64__) || defined(__riscv)
inline constexpr bool kFusedFma = true;
#else
inline constexpr bool kFusedFma = false;
#endif

template <class T>
inline constexpr bool kNativeConversion = std::is_same_v<T, float>;

template <class A, class B, class C>
DT_INLINE F32s fma(A a, B b, C c) {
  const F32s x = splat<F32s>(a), y = splat<F32s>(b), z = splat<F32s>(c);
  if constexpr (!kFusedFma) return x * y + z;
  const auto lane = [&](int i) { return __builtin_fmaf(x[i], y[i], z[i]); };
  return F32s{lane(0), lane(1), lane(2), lane(3)};
}

// clang-format off
template <class B> DT_INLINE F32s min(F32s a, B b) { return select(lt(a, b), a, b); }
template <class B> DT_INLINE F32s max(F32s a, B b) { return select(gt(a, b), a, b); }
DT_INLINE F32s at_most(F32s a, float b) { return min(splat<F32s>(b), a); }
DT_INLINE F32s at_least(F32s a, float b) { return max(splat<F32s>(b), a); }
// clang-format on

DT_INLINE F32s sqrt(F32s a) {
  return F32s{__builtin_sqrtf(a[0]), __builtin_sqrtf(a[1]), __builtin_sqrtf(a[2]), __builtin_sqrtf(a[3])};
}

// From 2^23 on, floats are whole numbers, so adding that rounds.
DT_INLINE F32s round(F32s a) { return select(lt(abs(a), 0x1p23f), copysign((abs(a) + 0x1p23f) - 0x1p23f, a), a); }
DT_INLINE S32s nearest_ints(F32s a) { return __builtin_convertvector(round(a), S32s); }
DT_INLINE float reduce_add(F32s a) { return (a[0] + a[2]) + (a[1] + a[3]); }

template <class V, class T, class Count>
DT_INLINE V load_native(const T* p, Count n) {
  return __builtin_convertvector(read_bytes<typename Lanes<T>::Vector>(p, n), V);
}

template <class T, class V, class Count>
DT_INLINE void store_native(T* p, V v, Count n) {
  write_bytes(p, __builtin_convertvector(v, typename Lanes<T>::Vector), n);
}

}  // namespace dt::DT_ISA
