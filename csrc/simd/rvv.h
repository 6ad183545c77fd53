// RVV 1.0 at any VLEN. Only loads and stores take a count: arithmetic runs on every lane, whatever it holds.
#pragma once

#include <riscv_vector.h>

#define DT_RVV 1

namespace dt::DT_ISA {

inline constexpr bool kFusedFma = true, kSteersCaches = false;

// What the overloaded intrinsics cannot deduce from their arguments. H and Q are half and a quarter of L.
template <int L>
struct Group;

// clang-format off
#if defined(__riscv_zvfh)
// Bytes reach f32 by way of f16, whose lanes are half as wide. The X60 widens twice as fast in a product as in a
// conversion. In f16's bits an e4m3 code stands for a 256th of its value. Only the code for NaN overflows when that is
// multiplied by 36000, and zero times infinity then gives the NaN.
#define DT_RVV_F16(Q, H, L)                                                                          \
  static Floats load(const F16* p, size_t n) {                                                       \
    return __riscv_vfwcvt_f(__riscv_vle16_v_f16##H(reinterpret_cast<const _Float16*>(p), n), n);     \
  }                                                                                                  \
  static Floats widen(const int8_t* p, size_t n) {                                                   \
    return __riscv_vfwmul(__riscv_vfwcvt_f(__riscv_vle8_v_i8##Q(p, n), n), _Float16(1), n);          \
  }                                                                                                  \
  static Floats widen(const E4M3* p, size_t n) {                                                     \
    const auto moved = __riscv_vwmulsu(__riscv_vle8_v_i8##Q(reinterpret_cast<const int8_t*>(p), n), 128, n); \
    const auto halves = __riscv_vreinterpret_f16##H(__riscv_vand(moved, int16_t(0xbf80), n));        \
    const auto checked = __riscv_vfmacc(halves, _Float16(0), __riscv_vfmul(halves, _Float16(36000), n), n); \
    return __riscv_vfwmul(checked, _Float16(256), n);                                                \
  }                                                                                                  \
  static void store(F16* p, Floats v, size_t n) {                                                    \
    __riscv_vse16(reinterpret_cast<_Float16*>(p), __riscv_vfncvt_f_f_w_f16##H(v, n), n);             \
  }
#else
#define DT_RVV_F16(Q, H, L)
#endif

#if defined(__riscv_zvfbfmin)
#define DT_RVV_BF16(H, L)                                                                            \
  static Floats load(const BF16* p, size_t n) {                                                      \
    return __riscv_vfwcvtbf16_f_f_v_f32m##L(__riscv_vle16_v_bf16##H(reinterpret_cast<const __bf16*>(p), n), n); \
  }                                                                                                  \
  static void store(BF16* p, Floats v, size_t n) {                                                   \
    __riscv_vse16(reinterpret_cast<__bf16*>(p), __riscv_vfncvtbf16_f_f_w_bf16##H(v, n), n);          \
  }
#else
#define DT_RVV_BF16(H, L)
#endif

#define DT_RVV_GROUP(L, H, Q)                                                                                    \
  template <>                                                                                                    \
  struct Group<L> {                                                                                              \
    using Floats = vfloat32m##L##_t;                                                                             \
    using Ints = vint32m##L##_t;                                                                                 \
    static size_t lanes() { return __riscv_vsetvlmax_e32m##L(); }                                                \
    static Floats splat(float x) { return __riscv_vfmv_v_f_f32m##L(x, lanes()); }                                \
    static Ints splat(int32_t x) { return __riscv_vmv_v_x_i32m##L(x, lanes()); }                                 \
    static Floats as_floats(Ints v) { return __riscv_vreinterpret_f32m##L(v); }                                  \
    template <class V> static Ints as_ints(V v) { return __riscv_vreinterpret_i32m##L(v); }                      \
    static auto as_unsigned(Ints v) { return __riscv_vreinterpret_u32m##L(v); }                                  \
    static Floats load(const float* p, size_t n) { return __riscv_vle32_v_f32m##L(p, n); }                       \
    static Ints load(const int32_t* p, size_t n) { return __riscv_vle32_v_i32m##L(p, n); }                       \
    static Ints load(const int16_t* p, size_t n) { return __riscv_vsext_vf2(__riscv_vle16_v_i16##H(p, n), n); }  \
    static Ints load(const int8_t* p, size_t n) { return __riscv_vsext_vf4(__riscv_vle8_v_i8##Q(p, n), n); }     \
    static Ints load(const uint16_t* p, size_t n) { return as_ints(__riscv_vzext_vf2(__riscv_vle16_v_u16##H(p, n), n)); } \
    static Ints load(const uint8_t* p, size_t n) { return as_ints(__riscv_vzext_vf4(__riscv_vle8_v_u8##Q(p, n), n)); }    \
    static void store(float* p, Floats v, size_t n) { __riscv_vse32(p, v, n); }                                  \
    static void store(int32_t* p, Ints v, size_t n) { __riscv_vse32(p, v, n); }                                  \
    static void store(int16_t* p, Ints v, size_t n) { __riscv_vse16(p, __riscv_vncvt_x(v, n), n); }              \
    static void store(int8_t* p, Ints v, size_t n) { __riscv_vse8(p, __riscv_vncvt_x(__riscv_vncvt_x(v, n), n), n); }     \
    static void store(uint16_t* p, Ints v, size_t n) { store(reinterpret_cast<int16_t*>(p), v, n); }             \
    static void store(uint8_t* p, Ints v, size_t n) { store(reinterpret_cast<int8_t*>(p), v, n); }               \
    DT_RVV_F16(Q, H, L)                                                                                          \
    DT_RVV_BF16(H, L)                                                                                            \
  };                                                                                                             \
  Group<L> group_of(vfloat32m##L##_t*);                                                                          \
  Group<L> group_of(vint32m##L##_t*);

DT_RVV_GROUP(1, mf2, mf4)
DT_RVV_GROUP(2, m1, mf2)
DT_RVV_GROUP(4, m2, m1)
DT_RVV_GROUP(8, m4, m2)
#undef DT_RVV_GROUP
#undef DT_RVV_BF16
#undef DT_RVV_F16
// clang-format on

template <class T>
inline constexpr bool kNativeConversion = std::is_same_v<T, float>;
#if defined(__riscv_zvfh)
template <>
inline constexpr bool kNativeConversion<F16> = true;
#endif
#if defined(__riscv_zvfbfmin)
template <>
inline constexpr bool kNativeConversion<BF16> = true;
#endif

template <class V>
using GroupOf = decltype(group_of(static_cast<V*>(nullptr)));
template <int L>
using Floats = typename Group<L>::Floats;
template <int L>
using Ints = typename Group<L>::Ints;
template <class V>
using IntsLike = typename GroupOf<V>::Ints;

template <class V>
inline constexpr bool kIsFloats = !std::is_same_v<V, IntsLike<V>>;

template <class V>
DT_INLINE int64_t lanes() {
  return GroupOf<V>::lanes();
}

// x as the second operand of an instruction on V: a vector, or a scalar of its lanes' type.
template <class V, class X>
DT_INLINE auto operand(X x) {
  return static_cast<std::conditional_t<std::is_arithmetic_v<X>, std::conditional_t<kIsFloats<V>, float, int32_t>, V>>(
      x);
}

template <class V, class X>
DT_INLINE V splat(X x) {
  if constexpr (std::is_arithmetic_v<X>) {
    return GroupOf<V>::splat(operand<V>(x));
  } else {
    return x;
  }
}

// clang-format off
#define DT_RVV_BINARY(name, on_floats, on_ints)                                             \
  template <class V, class B>                                                               \
  DT_INLINE auto name(V a, B b) {                                                           \
    if constexpr (kIsFloats<V>) return __riscv_##on_floats(a, operand<V>(b), lanes<V>());   \
    else return __riscv_##on_ints(a, operand<V>(b), lanes<V>());                            \
  }

DT_RVV_BINARY(add, vfadd, vadd)
DT_RVV_BINARY(sub, vfsub, vsub)
DT_RVV_BINARY(mul, vfmul, vmul)
DT_RVV_BINARY(min, vfmin, vmin)
DT_RVV_BINARY(max, vfmax, vmax)
DT_RVV_BINARY(lt, vmflt, vmslt)
DT_RVV_BINARY(le, vmfle, vmsle)
DT_RVV_BINARY(gt, vmfgt, vmsgt)
DT_RVV_BINARY(ge, vmfge, vmsge)
DT_RVV_BINARY(eq, vmfeq, vmseq)
DT_RVV_BINARY(ne, vmfne, vmsne)
#undef DT_RVV_BINARY

template <class V, class B> DT_INLINE V bit_and(V a, B b) { return __riscv_vand(a, operand<V>(b), lanes<V>()); }
template <class V, class B> DT_INLINE V bit_or(V a, B b) { return __riscv_vor(a, operand<V>(b), lanes<V>()); }
template <class V, class B> DT_INLINE V bit_xor(V a, B b) { return __riscv_vxor(a, operand<V>(b), lanes<V>()); }
template <class V> DT_INLINE V shift_left(V a, size_t count) { return __riscv_vsll(a, count, lanes<V>()); }
template <class V> DT_INLINE V shift_right_signed(V a, size_t count) { return __riscv_vsra(a, count, lanes<V>()); }
template <class V> DT_INLINE V sqrt(V a) { return __riscv_vfsqrt(a, lanes<V>()); }
template <class V> DT_INLINE V abs(V a) { return __riscv_vfabs(a, lanes<V>()); }
template <class V> DT_INLINE V neg(V a) { return __riscv_vfneg(a, lanes<V>()); }
template <class V> DT_INLINE V copysign(V a, V b) { return __riscv_vfsgnj(a, b, lanes<V>()); }
template <class V> DT_INLINE auto as_ints(V a) { return GroupOf<V>::as_ints(a); }
template <class V> DT_INLINE auto as_floats(V a) { return GroupOf<V>::as_floats(a); }
template <class V> DT_INLINE auto to_floats(V a) { return __riscv_vfcvt_f(a, lanes<V>()); }
template <class V> DT_INLINE auto nearest_ints(V a) { return __riscv_vfcvt_x(a, lanes<V>()); }

DT_INLINE size_t mask_lanes(vbool32_t) { return Group<1>::lanes(); }
DT_INLINE size_t mask_lanes(vbool16_t) { return Group<2>::lanes(); }
DT_INLINE size_t mask_lanes(vbool8_t) { return Group<4>::lanes(); }
DT_INLINE size_t mask_lanes(vbool4_t) { return Group<8>::lanes(); }
template <class M> DT_INLINE M both(M a, M b) { return __riscv_vmand(a, b, mask_lanes(a)); }
template <class M> DT_INLINE M either(M a, M b) { return __riscv_vmor(a, b, mask_lanes(a)); }
// clang-format on

template <class V>
DT_INLINE V shift_right(V a, size_t count) {
  return GroupOf<V>::as_ints(__riscv_vsrl(GroupOf<V>::as_unsigned(a), count, lanes<V>()));
}

template <class A, class B>
DT_INLINE auto div(A a, B b) {
  if constexpr (std::is_arithmetic_v<A>) {
    return __riscv_vfrdiv(b, operand<B>(a), lanes<B>());
  } else {
    return __riscv_vfdiv(a, operand<A>(b), lanes<A>());
  }
}

template <class A, class B, class C>
DT_INLINE auto fma(A a, B b, C c) {
  using V = VectorOf<A, B>;
  if constexpr (std::is_arithmetic_v<B>) {
    return __riscv_vfmacc(splat<V>(c), operand<V>(b), a, lanes<V>());
  } else {
    return __riscv_vfmacc(splat<V>(c), operand<V>(a), b, lanes<V>());
  }
}

template <class M, class A, class B>
DT_INLINE auto select(M mask, A a, B b) {
  using V = VectorOf<A, B>;
  if constexpr (std::is_arithmetic_v<A> && kIsFloats<V>) {
    return __riscv_vfmerge(b, operand<V>(a), mask, lanes<V>());
  } else {
    return __riscv_vmerge(splat<V>(b), operand<V>(a), mask, lanes<V>());
  }
}

// clang-format off
template <class V> DT_INLINE V at_most(V a, float b) { return select(gt(a, b), b, a); }
template <class V> DT_INLINE V at_least(V a, float b) { return select(lt(a, b), b, a); }
// clang-format on

template <class V>
DT_INLINE V round(V a) {
  return select(lt(abs(a), 0x1p23f), copysign(to_floats(nearest_ints(a)), a), a);
}

template <class V>
DT_INLINE float reduce_add(V a) {
  return __riscv_vfmv_f(__riscv_vfredusum(a, Group<1>::splat(0.0f), lanes<V>()));
}

template <class V>
DT_INLINE V keep_first(V v, int64_t n) {
  return __riscv_vmv_v_tu(splat<V>(0), v, n);
}

// clang-format off
template <class V> DT_INLINE size_t length(All) { return lanes<V>(); }
template <class V> DT_INLINE size_t length(int64_t n) { return n; }
// clang-format on

template <class V, class T, class Count>
DT_INLINE V load_native(const T* p, Count n) {
  return GroupOf<V>::load(p, length<V>(n));
}

#if defined(__riscv_zvfh)
#define DT_WIDENS_BYTES 1

template <class V, class T, class Count>
DT_INLINE V load_widened(const T* p, Count n) {
  return GroupOf<V>::widen(p, length<V>(n));
}
#endif

template <class T, class V, class Count>
DT_INLINE void store_native(T* p, V v, Count n) {
  GroupOf<V>::store(p, v, length<V>(n));
}

// clang-format off
#define DT_RVV_COPY_STRIDED(Bits)                                                                                    \
  DT_INLINE void copy_strided(const uint##Bits##_t* from, int64_t from_stride, uint##Bits##_t* to, int64_t to_stride, \
                              int64_t count) {                                                                       \
    for (int64_t n; count > 0; count -= n, from += n * from_stride, to += n * to_stride) {                           \
      n = __riscv_vsetvl_e##Bits##m8(count);                                                                         \
      const auto v = from_stride == 1 ? __riscv_vle##Bits##_v_u##Bits##m8(from, n)                                   \
                                      : __riscv_vlse##Bits##_v_u##Bits##m8(from, from_stride * (Bits / 8), n);       \
      to_stride == 1 ? __riscv_vse##Bits(to, v, n) : __riscv_vsse##Bits(to, to_stride * (Bits / 8), v, n);           \
    }                                                                                                                \
  }

DT_RVV_COPY_STRIDED(8)
DT_RVV_COPY_STRIDED(16)
DT_RVV_COPY_STRIDED(32)
DT_RVV_COPY_STRIDED(64)
#undef DT_RVV_COPY_STRIDED
// clang-format on

}  // namespace dt::DT_ISA
