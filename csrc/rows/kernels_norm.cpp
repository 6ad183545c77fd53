// RMS normalization of a row, and its gradients. The second pass over a row finds it in the first-level cache.
#include <cmath>

#include "base/isa.h"
#include "rows/kernels.h"
#include "simd/simd.h"

namespace dt::DT_ISA {
namespace {

using V = Floats<4>;

// The sum of term(i, n) over a row's vectors. Two sums run side by side, so that neither waits for its last addition.
template <class Term>
DT_INLINE float sum_over(int64_t width, Term term) {
  const int64_t step = lanes<V>();
  V even = splat<V>(0.0f), odd = even;
  int64_t i = 0;
  for (; i <= width - 2 * step; i += 2 * step) {
    even = add(even, term(i, All{}));
    odd = add(odd, term(i + step, All{}));
  }
  if (i <= width - step) even = add(even, term(i, All{})), i += step;
  if (i < width) odd = add(odd, keep_first(term(i, width - i), width - i));
  return reduce_add(add(even, odd));
}

template <class T>
DT_INLINE float inverse_rms(const T* x, int64_t width, float eps) {
  const float squares = sum_over(width, [&](int64_t i, auto n) DT_LAMBDA {
    const V v = load<V>(x + i, n);
    return mul(v, v);
  });
  return 1 / std::sqrt(squares / width + eps);
}

template <class A, class B>
void add_rows(void* total, const void* src, const void* residual, int64_t width) {
  auto* sum = static_cast<std::conditional_t<std::is_same_v<A, B>, A, float>*>(total);
  const A* a = static_cast<const A*>(src);
  const B* b = static_cast<const B*>(residual);
  for_each_vector<V>(
      width, [&](int64_t i, auto n) DT_LAMBDA { store(sum + i, add(load<V>(a + i, n), load<V>(b + i, n)), n); });
}

template <class T>
void normalize_row(void* dst, const void* src, const float* weight, int64_t width, float eps) {
  const T* x = static_cast<const T*>(src);
  const float inverse = inverse_rms(x, width, eps);
  for_each_vector<V>(width, [&](int64_t i, auto n) DT_LAMBDA {
    store(static_cast<T*>(dst) + i, mul(mul(load<V>(x + i, n), inverse), load<V>(weight + i, n)), n);
  });
}

template <class T>
void differentiate_row(const NormGradientRow& given, int64_t width, float eps) {
  const NormGradientRow row = given;  // A copy, which no store can be thought to change.
  const T *x = static_cast<const T*>(row.src), *grad = static_cast<const T*>(row.grad);
  const float inverse = inverse_rms(x, width, eps);
  const float along = sum_over(width, [&](int64_t i, auto n) DT_LAMBDA {
    const V of_weight = mul(load<V>(grad + i, n), mul(load<V>(x + i, n), inverse));
    if (row.grad_weight) store(row.grad_weight + i, add(load<V>(row.grad_weight + i, n), of_weight), n);
    return mul(of_weight, load<V>(row.weight + i, n));
  });
  const float slope = -along / width * inverse;
  for_each_vector<V>(width, [&](int64_t i, auto n) DT_LAMBDA {
    V result = mul(fma(load<V>(x + i, n), slope, mul(load<V>(grad + i, n), load<V>(row.weight + i, n))), inverse);
    if (row.grad_total) result = add(result, load<V>(static_cast<const T*>(row.grad_total) + i, n));
    store(static_cast<T*>(row.grad_src) + i, result, n);
  });
}

template <class Visit>
auto with_float(Type type, Visit visit) {
  return type == Type::bf16 ? visit(BF16{}) : type == Type::f16 ? visit(F16{}) : visit(float{});
}

NormKernels::Add find_add(Type src, Type residual) {
  return with_float(src, [&](auto a) {
    using A = decltype(a);
    return with_float(residual, [](auto b) -> NormKernels::Add { return add_rows<A, decltype(b)>; });
  });
}

NormKernels::Normalize find_normalize(Type type) {
  return with_float(type, [](auto element) -> NormKernels::Normalize { return normalize_row<decltype(element)>; });
}

NormKernels::Differentiate find_differentiate(Type type) {
  return with_float(type, [](auto x) -> NormKernels::Differentiate { return differentiate_row<decltype(x)>; });
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(NormKernels, {DT_ISA::find_add, DT_ISA::find_normalize, DT_ISA::find_differentiate})
}
