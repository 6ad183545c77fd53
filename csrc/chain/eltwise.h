// The eltwise algorithms. Each is a struct of forward(x), derivative(x) and, if it has one, from_dst(y), and has a row
// in kernels_eltwise.cpp. Branches on alpha and beta are the same for a whole call, so they cost next to nothing.
#pragma once

#include "chain/kernels.h"
#include "chain/math.h"

namespace dt::DT_ISA {

#define DT_FORMULA(name) \
  template <class V>     \
  static DT_INLINE V name([[maybe_unused]] V x, [[maybe_unused]] const Constants& c)

// a * x, whose limit at infinity is 0 if a is.
template <class V>
DT_INLINE V scaled(V x, float a) {
  return a == 0 ? select(eq(x, x), 0.0f, x) : mul(x, a);
}

// x * gate, for a gate that closes faster than x can grow.
template <class V>
DT_INLINE V gated(V x, V gate) {
  return select(eq(gate, 0.0f), gate, mul(x, gate));
}

template <class V, class Mask>
DT_INLINE V indicator(Mask mask, float value = 1.0f) {
  return select(mask, value, splat<V>(0.0f));
}

struct Abs {
  DT_FORMULA(forward) { return abs(x); }
  DT_FORMULA(derivative) { return select(lt(x, 0.0f), -1.0f, indicator<V>(gt(x, 0.0f))); }
};

struct Clip {
  DT_FORMULA(forward) { return clamp(x, c.alpha, c.beta); }
  DT_FORMULA(derivative) { return indicator<V>(both(gt(x, c.alpha), le(x, c.beta))); }
};

struct ClipV2 : Clip {
  DT_FORMULA(derivative) { return indicator<V>(both(gt(x, c.alpha), lt(x, c.beta))); }
  DT_FORMULA(from_dst) { return derivative(x, c); }
};

struct Elu {
  DT_FORMULA(forward) { return select(le(x, 0.0f), mul(expm1(max(x, -20.0f)), c.alpha), x); }
  DT_FORMULA(derivative) { return select(gt(x, 0.0f), 1.0f, mul(decay(x), c.alpha)); }
  DT_FORMULA(from_dst) { return select(gt(x, 0.0f), 1.0f, add(x, c.alpha)); }
};

struct Exp {
  DT_FORMULA(forward) { return exp(x); }
  DT_FORMULA(derivative) { return exp(x); }
  DT_FORMULA(from_dst) { return x; }
};

struct GeluErf {
  DT_FORMULA(forward) {
    const V size = min(abs(x), kNormalTailEnd);
    return fma(neg(size), normal_tail(size), at_least(x, 0.0f));
  }
  DT_FORMULA(derivative) {
    const V size = at_most(abs(x), kNormalTailEnd);
    const V below = fma(mul(size, -0.39894228f), decay(mul(mul(size, 0.5f), size)), normal_tail(size));
    return select(gt(x, 0.0f), add(neg(below), 1.0f), below);
  }
};

// The gate (1 + tanh u) / 2 is logistic(2u), which does not cancel.
struct GeluTanh {
  static constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
  DT_FORMULA(twice_u) { return mul(x, fma(mul(x, x), kCubic, kLinear)); }
  DT_FORMULA(forward) { return gated(x, logistic(twice_u(x, c))); }
  DT_FORMULA(derivative) {
    const V v = twice_u(x, c);
    return add(logistic(v), gated(mul(x, fma(mul(x, x), 3 * kCubic, kLinear)), bell(v)));
  }
};

struct Linear {
  DT_FORMULA(forward) { return c.alpha == 0 ? add(scaled(x, 0), c.beta) : fma(x, c.alpha, c.beta); }
  DT_FORMULA(derivative) { return splat<V>(c.alpha); }
};

struct HardSigmoid {
  // Not fused: x / 6 + 1 / 2 must be exactly 0 at -3.
  DT_FORMULA(forward) { return clamp(add(scaled(x, c.alpha), c.beta), 0.0f, 1.0f); }
  DT_FORMULA(derivative) {
    const V ramp = forward(x, c);
    return indicator<V>(both(gt(ramp, 0.0f), lt(ramp, 1.0f)), c.alpha);
  }
};

struct HardSwish {
  DT_FORMULA(forward) { return gated(x, HardSigmoid::forward(x, c)); }
  DT_FORMULA(derivative) { return add(HardSigmoid::forward(x, c), gated(x, HardSigmoid::derivative(x, c))); }
};

struct Log {
  DT_FORMULA(forward) { return log(x); }
  DT_FORMULA(derivative) { return div(1.0f, x); }
};

struct Logistic {
  DT_FORMULA(forward) { return logistic(x); }
  DT_FORMULA(derivative) { return bell(x); }
  DT_FORMULA(from_dst) { return mul(x, add(neg(x), 1.0f)); }
};

// tanh(softplus x) is n / (n + 2), with n = e^x (e^x + 2).
struct Mish {
  DT_FORMULA(forward) {
    const V e = exp(min(x, 20.0f)), n = fma(e, e, add(e, e));
    return gated(x, ratio(n, add(n, 2.0f)));
  }
  DT_FORMULA(derivative) {
    const V near = clamp(x, -105.0f, 20.0f), e = exp(near), n = fma(e, e, add(e, e)), d = div(1.0f, add(n, 2.0f));
    return mul(fma(mul(near, 4.0f), mul(fma(e, e, e), d), n), d);
  }
};

// The derivative is another power: Chain rewrites it so.
struct Pow {
  DT_FORMULA(forward) {
    if (c.beta == 2) return scaled(mul(x, x), c.alpha);
    if (c.beta == 1) return scaled(x, c.alpha);
    if (c.beta == 0) return add(scaled(x, 0), c.alpha);
    if (c.beta == 3) return scaled(mul(mul(x, x), x), c.alpha);
    if (c.beta == -1) return scaled(div(1.0f, x), c.alpha);
    if (c.beta == 0.5f) return scaled(sqrt(x), c.alpha);
    if (c.beta == -0.5f) return scaled(div(1.0f, sqrt(x)), c.alpha);
    const V size = abs(x);
    V y = pow(size, c.beta, c.beta_low);
    y = select(eq(size, 0.0f), c.beta > 0 ? 0.0f : kInfinity, y);
    y = select(eq(size, kInfinity), c.beta > 0 ? kInfinity : 0.0f, y);
    y = c.beta_is_odd ? copysign(y, x) : y;
    return scaled(select(c.beta_is_whole ? eq(x, x) : ge(x, 0.0f), y, splat<V>(kNan)), c.alpha);
  }
};

struct Relu {
  DT_FORMULA(forward) { return c.alpha == 0 ? at_least(x, 0.0f) : select(gt(x, 0.0f), x, mul(x, c.alpha)); }
  DT_FORMULA(derivative) { return select(gt(x, 0.0f), 1.0f, splat<V>(c.alpha)); }
  DT_FORMULA(from_dst) { return derivative(x, c); }
};

struct Round {
  DT_FORMULA(forward) { return round(x); }
  DT_FORMULA(derivative) { return splat<V>(0.0f); }
};

struct SoftRelu {
  DT_FORMULA(forward) {
    const V v = mul(x, c.alpha);
    return fma(log1p(decay(v)), 1 / c.alpha, select(le(v, 0.0f), 0.0f, x));
  }
  DT_FORMULA(derivative) { return logistic(mul(x, c.alpha)); }
};

struct Sqrt {
  DT_FORMULA(forward) { return sqrt(x); }
  DT_FORMULA(derivative) { return div(0.5f, sqrt(x)); }
  DT_FORMULA(from_dst) { return div(0.5f, x); }
};

struct Square {
  DT_FORMULA(forward) { return mul(x, x); }
  DT_FORMULA(derivative) { return add(x, x); }
};

struct Swish {
  DT_FORMULA(forward) { return gated(x, logistic(scaled(x, c.alpha))); }
  DT_FORMULA(derivative) {
    const V v = scaled(x, c.alpha);
    return add(logistic(v), gated(v, bell(v)));
  }
};

struct Tanh {
  DT_FORMULA(forward) { return tanh(x); }
  DT_FORMULA(derivative) { return mul(bell(add(x, x)), 4.0f); }
  DT_FORMULA(from_dst) { return fma(neg(x), x, 1.0f); }
};

#undef DT_FORMULA

}  // namespace dt::DT_ISA
