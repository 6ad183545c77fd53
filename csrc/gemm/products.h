// The ways to multiply words and add up the products. `weights` is a vector of them, or one for all lanes.
//
// AVX-512's dot products are spelled in assembly, so that one build serves the CPUs with and without them.
#pragma once

#include "base/isa.h"
#include "simd/simd.h"

namespace dt::DT_ISA {

struct Singles {
  using Element = float;
  using Scalar = float;
  template <int L>
  using Vector = Floats<L>;
  static constexpr Type kElement = Type::f32, kWeightElement = kElement;

  template <class V, class W>
  static DT_INLINE V add_product(V sum, W weights, V x) {
    return fma(weights, x, sum);
  }
};

struct IntegerSums {
  using Scalar = int32_t;
  template <int L>
  using Vector = Ints<L>;
};

#if DT_AVX2 || DT_AVX512

// Bytes widened to 16 bits, as the products of bytes themselves would saturate.
struct Integers : IntegerSums {
  using Element = int16_t;
  static constexpr Type kElement = Type::s16, kWeightElement = kElement;

  template <class W>
  static DT_INLINE S32s add_product(S32s sum, W weights, S32s x) {
    S32s products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(splat<S32s>(weights)), "v"(x));
    return sum;
  }
};

#else

struct Integers : IntegerSums {
  using Element = int32_t;
  static constexpr Type kElement = Type::s32, kWeightElement = kElement;

  template <class V, class W>
  static DT_INLINE V add_product(V sum, W weights, V x) {
#if DT_RVV
    return __riscv_vmacc(sum, weights, x, lanes<V>());
#else
    return add(sum, mul(x, weights));
#endif
  }
};

#endif

#if DT_AVX512

// Subnormal inputs count as zero.
struct BF16Pairs : Singles {
  using Element = BF16;
  static constexpr Type kElement = Type::bf16, kWeightElement = kElement;

  // The cores that have AMX run this instruction more slowly than two multiply-adds.
  static bool pays() { return cpu_has("avx512_bf16") && !cpu_has("amx_bf16"); }

  static DT_INLINE F32s add_product(F32s sum, F32s weights, F32s x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
  }

  static DT_INLINE F32s add_product(F32s sum, float weights, F32s x) {
    return add_product(sum, _mm512_set1_ps(weights), x);
  }
};

struct ByteQuads : IntegerSums {
  using Element = int8_t;
  static constexpr Type kElement = Type::s8, kWeightElement = Type::u8;

  static bool pays() { return cpu_has("avx512_vnni"); }

  template <class W>
  static DT_INLINE S32s add_product(S32s sum, W weights, S32s x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(splat<S32s>(weights)), "v"(x));
    return sum;
  }
};

#endif

}  // namespace dt::DT_ISA
