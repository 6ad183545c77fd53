// What the layers of fixed width share, on the compiler's own vectors. They first define kLanes and kSteersCaches,
// and with that a non-temporal stream(p, raw).
#pragma once

#include <cstring>
#include <utility>

namespace dt::DT_ISA {

template <class T>
struct Lanes {
  typedef T Vector __attribute__((vector_size(kLanes * sizeof(T))));
};

using F32s = Lanes<float>::Vector;
using S32s = Lanes<int32_t>::Vector;
using U32s = Lanes<uint32_t>::Vector;

template <int>
using Floats = F32s;
template <int>
using Ints = S32s;
template <class>
using IntsLike = S32s;

template <class V>
inline constexpr bool kIsFloats = std::is_same_v<V, F32s>;

template <class V>
constexpr int64_t lanes() {
  return kLanes;
}

template <class V, class X>
DT_INLINE V splat(X x) {
  if constexpr (!std::is_arithmetic_v<X>) {
    return x;
  } else {
    return static_cast<std::conditional_t<kIsFloats<V>, float, int32_t>>(x) - V{};  // Adding would lose a -0.
  }
}

DT_INLINE S32s as_ints(F32s a) { return S32s(a); }
DT_INLINE F32s as_floats(S32s a) { return F32s(a); }
DT_INLINE F32s to_floats(S32s a) { return __builtin_convertvector(a, F32s); }

// Unsigned lanes wrap where signed ones would be undefined.
template <class V>
using Wrapping = std::conditional_t<kIsFloats<V>, F32s, U32s>;

// clang-format off
template <class V, class B> DT_INLINE V add(V a, B b) { return V(Wrapping<V>(a) + Wrapping<V>(splat<V>(b))); }
template <class V, class B> DT_INLINE V sub(V a, B b) { return V(Wrapping<V>(a) - Wrapping<V>(splat<V>(b))); }
template <class V, class B> DT_INLINE V mul(V a, B b) { return V(Wrapping<V>(a) * Wrapping<V>(splat<V>(b))); }
template <class A, class B> DT_INLINE F32s div(A a, B b) { return splat<F32s>(a) / splat<F32s>(b); }
template <class B> DT_INLINE S32s bit_and(S32s a, B b) { return a & splat<S32s>(b); }
template <class B> DT_INLINE S32s bit_or(S32s a, B b) { return a | splat<S32s>(b); }
template <class B> DT_INLINE S32s bit_xor(S32s a, B b) { return a ^ splat<S32s>(b); }

template <class V, class B> DT_INLINE auto lt(V a, B b) { return a < splat<V>(b); }
template <class V, class B> DT_INLINE auto le(V a, B b) { return a <= splat<V>(b); }
template <class V, class B> DT_INLINE auto gt(V a, B b) { return a > splat<V>(b); }
template <class V, class B> DT_INLINE auto ge(V a, B b) { return a >= splat<V>(b); }
template <class V, class B> DT_INLINE auto eq(V a, B b) { return a == splat<V>(b); }
template <class V, class B> DT_INLINE auto ne(V a, B b) { return a != splat<V>(b); }
template <class M> DT_INLINE M both(M a, M b) { return a & b; }
template <class M> DT_INLINE M either(M a, M b) { return a | b; }
// clang-format on

template <class M, class A, class B>
DT_INLINE auto select(M mask, A a, B b) {
  using V = VectorOf<A, B>;
  return mask ? splat<V>(a) : splat<V>(b);
}

template <class B>
DT_INLINE S32s min(S32s a, B b) {
  const S32s bound = splat<S32s>(b);
  return a < bound ? a : bound;
}

template <class B>
DT_INLINE S32s max(S32s a, B b) {
  const S32s bound = splat<S32s>(b);
  return a > bound ? a : bound;
}

DT_INLINE S32s shift_left(S32s a, int count) { return S32s(U32s(a) << count); }
DT_INLINE S32s shift_right(S32s a, int count) { return S32s(U32s(a) >> count); }
DT_INLINE S32s shift_right_signed(S32s a, int count) { return a >> count; }

DT_INLINE F32s neg(F32s a) { return -a; }
DT_INLINE F32s abs(F32s a) { return F32s(S32s(a) & INT32_MAX); }
DT_INLINE F32s copysign(F32s a, F32s b) { return F32s((S32s(a) & INT32_MAX) | (S32s(b) & INT32_MIN)); }

// value(i) in lane i, worked out by the compiler.
template <class Value, int... I>
DT_INLINE S32s constant_lanes(Value value, std::integer_sequence<int, I...>) {
  return S32s{static_cast<int32_t>(value(I))...};
}

template <class Value>
DT_INLINE S32s constant_lanes(Value value) {
  return constant_lanes(value, std::make_integer_sequence<int, kLanes>{});
}

// The elements that Picks name, among those of a followed by those of b. GCC has clang's builtin only from 12 on.
template <int... Picks, class V>
DT_INLINE V pick_lanes(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Picks...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Picks...});
#endif
}

template <class V>
DT_INLINE V keep_first(V v, int64_t n) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  S32s indices;
  std::memcpy(&indices, kIndices, sizeof indices);
  return select(lt(indices, n), v, 0);
}

template <class T>
DT_INLINE void copy_strided(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t count) {
  int64_t i = 0;
  if (from_stride == 0 && to_stride == 1) {
    const auto same = *from + typename Lanes<T>::Vector{};
    for (; i + kLanes <= count; i += kLanes) std::memcpy(to + i, &same, sizeof same);
  }
#pragma GCC unroll 4
  for (; i < count; ++i) to[i * to_stride] = from[i * from_stride];
}

// The first n elements at p as an R of kLanes of them, for the layers that have no masked moves.
template <class R, class T, class Count>
DT_INLINE R read_bytes(const T* p, Count n) {
  R raw{};
  if constexpr (kIsAll<Count>) {
    std::memcpy(&raw, p, kLanes * sizeof(T));
  } else {
    std::memcpy(&raw, p, n * sizeof(T));
  }
  return raw;
}

template <class R, class T, class Count>
DT_INLINE void write_bytes(T* p, R raw, Count n) {
  if constexpr (kIsAll<Count>) {
    if constexpr (kSteersCaches) {
      if (DT_RARELY(n.streamed)) return stream(p, raw);
    }
    std::memcpy(static_cast<void*>(p), &raw, sizeof raw);
  } else {
    std::memcpy(static_cast<void*>(p), &raw, n * sizeof(T));
  }
}

}  // namespace dt::DT_ISA
