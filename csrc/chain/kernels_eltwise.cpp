// The table of eltwise algorithms, and the loop that runs one.
#include <algorithm>

#include "base/isa.h"
#include "chain/eltwise.h"
#include "chain/rows.h"

namespace dt::DT_ISA {
namespace {

template <class T, class V, V (*Formula)(V, const Constants&)>
void map(const Pass& given, const Constants& constants) noexcept {
  const Pass pass = given;  // Copies, which no store can alias.
  const Constants c = constants;
  for (int64_t row = 0; row < pass.extent.rows; ++row) {
    const Row<T> in = row_of<T>(pass.in, row);
    const auto formula = [&](int64_t i, auto n) DT_LAMBDA { return Formula(load<V>(in.first + i, n), c); };
    write_row<V>(row_of<T>(pass.out, row), pass.extent.columns, formula, in);
  }
}

template <class V>
DT_INLINE V clip_ints(V x, const Constants& c) {
  return min(max(x, static_cast<int32_t>(c.alpha)), static_cast<int32_t>(c.beta));
}

// Rounding keeps the order, so integers may be clipped to rounded bounds, with no floats between.
template <class T>
void clip_bytes(const Pass& pass, const Constants& given) noexcept {
  Constants c = given;
  for (float* bound : {&c.alpha, &c.beta})
    *bound = __builtin_rintf(std::clamp<float>(*bound, Limits<T>::kMin, Limits<T>::kMax));
  map<T, Ints<8>, clip_ints>(pass, c);
}

template <class T>
void relu_bytes(const Pass& pass, const Constants& c) noexcept {
  if (c.alpha != 0) return map<T, Floats<4>, Relu::forward>(pass, c);
  clip_bytes<T>(pass, {0, kInfinity, 0, false, false, false});
}

// clang-format off
template <class Alg, class V> auto derivative(int) -> decltype(&Alg::template derivative<V>, StepKernel{}) {
  return map<float, V, Alg::template derivative<V>>;
}
template <class Alg, class V> auto from_dst(int) -> decltype(&Alg::template from_dst<V>, StepKernel{}) {
  return map<float, V, Alg::template from_dst<V>>;
}
template <class, class> StepKernel derivative(...) { return nullptr; }
template <class, class> StepKernel from_dst(...) { return nullptr; }
// clang-format on

// L is the widest register grouping at which the formula still fits RVV's registers.
template <class Alg, int L, class... Direct>
StepKernel find_in(std::string_view kind, Type element) {
  if (kind == "eltwise") {
    return kernel_among<float, Direct...>(element, [](auto given) -> StepKernel {
      using T = decltype(given);
      using V = Floats<(sizeof(T) == 4 || L < 4) ? L : 4>;
      if constexpr (sizeof(T) == 1 && std::is_same_v<Alg, Clip>) {
        return clip_bytes<T>;
      } else if constexpr (sizeof(T) == 1 && std::is_same_v<Alg, Relu>) {
        return relu_bytes<T>;
      } else {
        return map<T, V, Alg::template forward<V>>;
      }
    });
  }
  if (element != Type::f32) return nullptr;
  using V = Floats<L == 8 ? 4 : 2>;
  return kind == "derivative" ? derivative<Alg, V>(0) : from_dst<Alg, V>(0);
}

template <class Alg, int L, class... Direct>
constexpr auto kFloats = find_in<Alg, L, BF16, F16, Direct...>;

constexpr std::pair<std::string_view, StepKernel (*)(std::string_view, Type)> kAlgorithms[] = {
    {"abs", kFloats<Abs, 8>},
    {"clip", kFloats<Clip, 8, int8_t, uint8_t>},
    {"clip_v2", kFloats<ClipV2, 8>},
    {"elu", kFloats<Elu, 4>},
    {"exp", kFloats<Exp, 4>},
    {"gelu_erf", kFloats<GeluErf, 4>},
    {"gelu_tanh", kFloats<GeluTanh, 4>},
    {"hardsigmoid", kFloats<HardSigmoid, 8>},
    {"hardswish", kFloats<HardSwish, 4>},
    {"linear", kFloats<Linear, 8, int8_t, uint8_t>},
    {"log", kFloats<Log, 4>},
    {"logistic", kFloats<Logistic, 4>},
    {"mish", kFloats<Mish, 4>},
    {"pow", find_in<Pow, 2>},
    {"relu", kFloats<Relu, 8, int8_t, uint8_t>},
    {"round", kFloats<Round, 4>},
    {"soft_relu", kFloats<SoftRelu, 4>},
    {"sqrt", kFloats<Sqrt, 8>},
    {"square", kFloats<Square, 8>},
    {"swish", kFloats<Swish, 4>},
    {"tanh", kFloats<Tanh, 4>},
};

StepKernel find_eltwise(std::string_view kind, std::string_view alg, Type element) {
  for (const auto& [name, find] : kAlgorithms) {
    if (name == alg) return find(kind, element);
  }
  return nullptr;
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(EltwiseKernels, {DT_ISA::find_eltwise})
}
