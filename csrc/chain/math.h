// Vectorized exp, log and their relatives. Each keeps a NaN. The polynomials are minimax fits, lowest power first.
#pragma once

#include <limits>

#include "simd/simd.h"

namespace dt::DT_ISA {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLog2E = 1.44269504f;
inline constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // The first times an exponent is exact.

#if DT_RVV

// A fused multiply-add takes no scalar addend there, so Horner's rule would fill a register for each coefficient.
// Two coefficients at a step need none.
template <class V, class... Rest>
DT_INLINE V polynomial(V x, float first, float second, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return add(mul(x, second), first);
  } else if constexpr (sizeof...(rest) == 1) {
    return add(fma(x, second, mul(mul(x, x), rest...)), first);
  } else {
    return add(fma(x, second, mul(mul(x, x), polynomial(x, rest...))), first);
  }
}

// a / b, for a finite a and b from 1 to 2^60. Cores divide an element at a time, so an estimate is refined instead.
template <class V>
DT_INLINE V ratio(V a, V b) {
  const size_t n = lanes<V>();
  const V estimate = __riscv_vfrec7(b, n), reciprocal = mul(estimate, __riscv_vfrsub(mul(b, estimate), 2.0f, n));
  const V quotient = mul(a, reciprocal);
  return fma(__riscv_vfnmsac(a, b, quotient, n), reciprocal, quotient);
}

#else

template <class V, class... Rest>
DT_INLINE V polynomial(V x, float first, float second, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return fma(x, second, first);
  } else {
    return fma(polynomial(x, second, rest...), x, first);
  }
}

template <class V>
DT_INLINE V ratio(V a, V b) {
  return div(a, b);
}

#endif

template <class V>
DT_INLINE V clamp(V x, float low, float high) {
  return at_most(at_least(x, low), high);
}

// Adding this to a small number rounds it, and leaves it in the low bits with an exponent's bias and kHeadroom on top.
inline constexpr int kHeadroom = 64;
inline constexpr float kRounder = 0x1.8p23f + 127 + kHeadroom;

// x * 2^n, for `rounded` = n + kRounder and n from -160 to 60, or to 130 if `Large`. Two factors reach the subnormals.
template <bool Large, class V>
DT_INLINE V scale_by_power(V x, V rounded) {
#if DT_AVX512
  return _mm512_scalef_ps(x, sub(rounded, kRounder));
#else
  if constexpr (Large) {
    const auto biased_twice = add(as_ints(rounded), 127 - kHeadroom), half = shift_right(biased_twice, 1);
    return mul(mul(x, as_floats(shift_left(half, 23))), as_floats(shift_left(sub(biased_twice, half), 23)));
  } else {
    return mul(mul(x, as_floats(shift_left(as_ints(rounded), 23))), 0x1p-64f);
  }
#endif
}

// Splits x into n ln 2 + r. Returns r, and sets `rounded` to n + kRounder.
template <class V>
DT_INLINE V reduce_by_ln2(V x, V& rounded) {
  rounded = fma(x, kLog2E, kRounder);
  const V n = sub(rounded, kRounder);
  return fma(n, -kLn2Low, fma(n, -kLn2High, x));
}

// (e^r - 1 - r) / r^2, for |r| up to half of ln 2.
template <class V>
DT_INLINE V exp_curvature(V r) {
  return polynomial(r, 0.49999997f, 0.16666545f, 0.0416674353f, 0.00836644694f, 0.00138708716f);
}

template <class V>
DT_INLINE V exp_reduced(V r) {
  return fma(fma(exp_curvature(r), r, 1.0f), r, 1.0f);
}

template <class V>
DT_INLINE V exp(V x) {
  V rounded;
  const V r = reduce_by_ln2(clamp(x, -105.0f, 89.0f), rounded);
  return scale_by_power<true>(exp_reduced(r), rounded);
}

// e^-|x|, which cannot overflow.
template <class V>
DT_INLINE V decay(V x) {
  V rounded;
  const V r = reduce_by_ln2(at_least(copysign(x, splat<V>(-1.0f)), -105.0f), rounded);
  return scale_by_power<false>(exp_reduced(r), rounded);
}

// e^x - 1, for |x| up to 40.
template <class V>
DT_INLINE V expm1(V x) {
  V rounded;
  const V r = reduce_by_ln2(x, rounded);
  const V power = as_floats(shift_left(sub(as_ints(rounded), kHeadroom), 23));
  return fma(fma(mul(exp_curvature(r), r), r, r), power, sub(power, 1.0f));
}

template <class V>
DT_INLINE V tanh(V x) {
  const V grown = expm1(at_most(abs(add(x, x)), 20.0f));
  return copysign(ratio(grown, add(grown, 2.0f)), x);
}

template <class V>
DT_INLINE V logistic(V x) {
  const V e = decay(x);
  return ratio(select(gt(x, 0.0f), 1.0f, e), add(e, 1.0f));
}

// The slope of the logistic function.
template <class V>
DT_INLINE V bell(V x) {
  const V e = decay(x), sum = add(e, 1.0f);
  return ratio(e, mul(sum, sum));
}

// The normal distribution's mass beyond x, for x from 0 to kNormalTailEnd: erfc(x / sqrt 2) / 2. It is fitted as a
// power of two, which needs no division and stays relatively accurate far out.
inline constexpr float kNormalTailEnd = 14.5f;

template <class V>
DT_INLINE V normal_tail(V x) {
  const V exponent = polynomial(x, -1.0f, -1.15111053f, -0.459151953f, -0.0526834279f, 0.00733777555f, -0.000333653705f,
                                -0.000118668991f, 3.14052595e-05f, -3.74775209e-06f, 2.49306112e-07f, -8.88204088e-09f,
                                1.32070008e-10f);
  const V rounded = add(exponent, kRounder), r = sub(exponent, sub(rounded, kRounder));
  return scale_by_power<false>(
      polynomial(r, 1.0f, 0.693147004f, 0.240222469f, 0.0555071123f, 0.00967129413f, 0.0013269406f), rounded);
}

// Splits a positive, finite x into 2^exponent * (1 + f) with |f| <= 1/3, and returns f.
template <class V>
DT_INLINE V split_exponent(V x, V& exponent) {
  constexpr int kTwoThirds = 0x3f2aaaab;
  const auto subnormal = lt(x, 0x1p-126f);
  const auto bits = sub(as_ints(select(subnormal, mul(x, 0x1p23f), x)), kTwoThirds);
  exponent = to_floats(shift_right_signed(bits, 23));
  exponent = select(subnormal, sub(exponent, 23.0f), exponent);
  return sub(as_floats(add(bit_and(bits, 0x7fffff), kTwoThirds)), 1.0f);
}

template <class V>
DT_INLINE V log(V x) {
  V exponent;
  const V f = split_exponent(x, exponent);
  const V curvature = polynomial(f, -0.499999374f, 0.333332002f, -0.250077486f, 0.200110734f, -0.164170295f,
                                 0.139971346f, -0.153835982f, 0.14020583f);
  const V y = fma(exponent, 0.693147181f, fma(mul(curvature, f), f, f));
#if DT_AVX512
  return _mm512_fixupimm_ps(y, x, _mm512_set1_epi32(0x03530422), 0);  // By x's class: NaN, -inf at 0, +inf at +inf.
#else
  return select(gt(x, 0.0f), select(eq(x, kInfinity), x, y), select(eq(x, 0.0f), -kInfinity, splat<V>(kNan)));
#endif
}

// ln(1 + x), for x from 0 to 1.
template <class V>
DT_INLINE V log1p(V x) {
  const V curvature = polynomial(x, -0.499996483f, 0.3332133f, -0.248572171f, 0.191538483f, -0.137541875f,
                                 0.0792088285f, -0.0300683007f, 0.00536542246f);
  return fma(mul(curvature, x), x, x);
}

// a * b - product, all but exactly, where product is a * b rounded.
template <class V>
DT_INLINE V product_error(V a, V b, V product) {
  if constexpr (kFusedFma) return fma(a, b, neg(product));
  const V a_high = as_floats(bit_and(as_ints(a), -4096)), b_high = as_floats(bit_and(as_ints(b), -4096));
  const V a_low = sub(a, a_high), b_low = sub(b, b_high);
  return fma(a_low, b_low, fma(a_low, b_high, fma(a_high, b_low, fma(a_high, b_high, neg(product)))));
}

// x^(power + power_low), for a positive, finite x. The logarithm is kept as a sum of two floats, as exp magnifies its
// error up to a hundredfold.
template <class V>
DT_INLINE V pow(V x, float power, float power_low) {
  V exponent;
  const V f = split_exponent(x, exponent);
  // ln(1 + f) = 2 atanh(s), with s = f / (2 + f).
  const V divisor = add(f, 2.0f), divisor_low = sub(f, sub(divisor, 2.0f)), reciprocal = div(1.0f, divisor);
  const V s = mul(f, reciprocal), back = mul(s, divisor), square = mul(s, s);
  const V s_low = mul(sub(sub(f, back), fma(s, divisor_low, product_error(s, divisor, back))), reciprocal);
  const V series = mul(mul(square, s), polynomial(square, 0.666666627f, 0.400009334f, 0.285035163f, 0.24151592f));
  const V whole = mul(exponent, kLn2High), head = fma(s, 2.0f, whole);
  const V head_low = fma(s, 2.0f, sub(whole, head));
  const V tail = add(fma(exponent, kLn2Low, series), fma(fma(square, 2.0f, 2.0f), s_low, head_low));
  const V ln = add(head, tail), ln_low = add(sub(head, ln), tail);

  const V y = mul(ln, power);
  const V y_low = fma(ln, power_low, fma(ln_low, power, product_error(ln, splat<V>(power), y)));
  V rounded;
  const V r = reduce_by_ln2(clamp(y, -105.0f, 89.0f), rounded);
  return scale_by_power<true>(exp_reduced(select(lt(abs(y), 105.0f), add(r, y_low), r)), rounded);
}

}  // namespace dt::DT_ISA
