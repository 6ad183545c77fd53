// The steps that take an operand, on f32 and on exact, saturating s32.
#include <algorithm>

#include "base/isa.h"
#include "chain/rows.h"

namespace dt::DT_ISA {
namespace {

// The limit of s32 that has the sign of `sign`.
template <class V>
DT_INLINE V limit_like(V sign) {
  return bit_xor(shift_right_signed(sign, 31), INT32_MAX);
}

template <class V, class Mask>
DT_INLINE V one_where(Mask mask) {
  return select(mask, 1, splat<V>(0));
}

// `Narrow` says that the integers have 8 bits, so that nothing overflows.
#define DT_OPERATION(Name)                                  \
  struct Name {                                             \
    template <bool Narrow, class V>                         \
    static DT_INLINE V apply(V a, V b, const Constants& c); \
  };                                                        \
  template <bool Narrow, class V>                           \
  V Name::apply([[maybe_unused]] V a, V b, [[maybe_unused]] const Constants& c)

DT_OPERATION(Add) {
  const V sum = add(a, b);
  if constexpr (!kIsFloats<V> && !Narrow) {
    return select(lt(bit_and(bit_xor(a, sum), bit_xor(b, sum)), 0), limit_like(a), sum);
  }
  return sum;
}

DT_OPERATION(Sub) {
  const V difference = sub(a, b);
  if constexpr (!kIsFloats<V> && !Narrow) {
    return select(lt(bit_and(bit_xor(a, b), bit_xor(a, difference)), 0), limit_like(a), difference);
  }
  return difference;
}

DT_OPERATION(Mul) {
  const V product = mul(a, b);
  if constexpr (!kIsFloats<V> && !Narrow) {  // A product that wrapped is 2^32 or more from its estimate.
    const auto lost = abs(fma(to_floats(a), neg(to_floats(b)), to_floats(product)));
    return select(gt(lost, 0x1p31f), limit_like(bit_xor(a, b)), product);
  }
  return product;
}

DT_OPERATION(Min) { return select(either(lt(a, b), ne(a, a)), a, b); }
DT_OPERATION(Max) { return select(either(gt(a, b), ne(a, a)), a, b); }
DT_OPERATION(Ge) { return one_where<V>(ge(a, b)); }
DT_OPERATION(Gt) { return one_where<V>(gt(a, b)); }
DT_OPERATION(Le) { return one_where<V>(le(a, b)); }
DT_OPERATION(Lt) { return one_where<V>(lt(a, b)); }
DT_OPERATION(Eq) { return one_where<V>(eq(a, b)); }
DT_OPERATION(Ne) { return one_where<V>(ne(a, b)); }
DT_OPERATION(Select) { return b; }  // The loop, which has the condition, puts a back.
DT_OPERATION(Div) { return div(a, b); }
DT_OPERATION(Sum) { return add(a, mul(sub(b, c.beta), c.alpha)); }
DT_OPERATION(Prelu) { return select(gt(a, 0.0f), a, mul(a, b)); }
#undef DT_OPERATION

template <class Op, class T, class V>
void combine(const Pass& given, const Constants& constants) noexcept {
  using Lane = std::conditional_t<kIsFloats<V>, float, int32_t>;
  const Pass pass = given;  // Copies, which no store can alias.
  const Constants c = constants;
  const bool scales = kIsFloats<V> && !std::is_same_v<Op, Sum> && c.beta != 1;
  for (int64_t row = 0; row < pass.extent.rows; ++row) {
    const Row<T> in = row_of<T>(pass.in, row), out = row_of<T>(pass.out, row);
    const auto with = [&](V b, int64_t i, auto n) DT_LAMBDA {
      const V a = load<V>(in.first + i, n);
      V r = Op::template apply<sizeof(T) == 1>(a, b, c);
      if constexpr (std::is_same_v<Op, Select>) {
        r = select(ne(load<V>(row_of<Lane>(pass.condition, row).first + i, n), 0), a, r);
      }
      if constexpr (kIsFloats<V>) {
        if (DT_RARELY(c.rectify)) r = at_least(r, 0.0f);
      }
      return saturate_for<T>(r);
    };
    if (pass.other.column_stride == 0) {
      const Lane value = *row_of<Lane>(pass.other, row).first, b = scales ? Lane(value * c.beta) : value;
      const auto formula = [&](int64_t i, auto n) DT_LAMBDA { return with(splat<V>(b), i, n); };
      write_row<V>(out, pass.extent.columns, formula, in);
    } else {
      const Row<T> other = row_of<T>(pass.other, row);
      const auto formula = [&](int64_t i, auto n) DT_LAMBDA {
        const V b = load<V>(other.first + i, n);
        return with(DT_RARELY(scales) ? mul(b, c.beta) : b, i, n);
      };
      write_row<V>(out, pass.extent.columns, formula, in, other);
    }
  }
}

template <class Op, class... Direct>
StepKernel on_floats(Type element) {
  return kernel_among<float, Direct...>(element, [](auto given) -> StepKernel {
    return combine<Op, decltype(given), Floats<sizeof given == 4 ? 8 : 4>>;
  });
}

template <class Op, class... Direct>
StepKernel on_ints(Type element) {
  return kernel_among<int32_t, Direct...>(
      element, [](auto given) -> StepKernel { return combine<Op, decltype(given), Ints<4>>; });
}

struct Operation {
  std::string_view name;
  StepKernel (*f32)(Type), (*s32)(Type);
};

constexpr Operation kOperations[] = {
    {"add", on_floats<Add, BF16, F16>, on_ints<Add, int8_t, uint8_t>},
    {"sub", on_floats<Sub, BF16, F16>, on_ints<Sub, int8_t, uint8_t>},
    {"mul", on_floats<Mul, BF16, F16>, on_ints<Mul, int8_t, uint8_t>},
    {"div", on_floats<Div, BF16, F16>, nullptr},
    {"min", on_floats<Min>, on_ints<Min>},
    {"max", on_floats<Max>, on_ints<Max>},
    {"ge", on_floats<Ge>, on_ints<Ge>},
    {"gt", on_floats<Gt>, on_ints<Gt>},
    {"le", on_floats<Le>, on_ints<Le>},
    {"lt", on_floats<Lt>, on_ints<Lt>},
    {"eq", on_floats<Eq>, on_ints<Eq>},
    {"ne", on_floats<Ne>, on_ints<Ne>},
    {"select", on_floats<Select>, on_ints<Select>},
    {"sum", on_floats<Sum>, nullptr},
    {"prelu", on_floats<Prelu>, nullptr},
};

StepKernel find_binary(std::string_view alg, Arithmetic arithmetic, Type element) {
  for (const Operation& row : kOperations) {
    const auto find = arithmetic == Arithmetic::f32 ? row.f32 : row.s32;
    if (row.name == alg && find) return find(element);
  }
  return nullptr;
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(BinaryKernels, {DT_ISA::find_binary})
}
