// Any type and strides to dense 32-bit lanes, and back.
#include <algorithm>
#include <cmath>

#include "base/isa.h"
#include "chain/rows.h"

namespace dt::DT_ISA {
namespace {

// Strided elements pass through a dense buffer of this many.
constexpr int64_t kStaged = 512;

template <class V>
using Lane = std::conditional_t<kIsFloats<V>, float, int32_t>;

// The nearest T, for the elements that no vector holds.
template <class T>
T convert_scalar(double x) {
  using Range = std::numeric_limits<T>;
  if constexpr (std::is_integral_v<T>) {
    if (x >= static_cast<double>(Range::max())) return Range::max();
    return x != x ? 0 : static_cast<T>(std::nearbyint(std::max<double>(x, Range::min())));
  }
  return static_cast<T>(x);
}

template <class V, class From, class To>
DT_INLINE void convert_row(Row<From> from, Row<To> to, int64_t count) {
  if constexpr (kVectorElement<From> && kVectorElement<To>) {
    const auto formula = [&](int64_t i, auto n) DT_LAMBDA { return saturate_for<To>(load<V>(from.first + i, n)); };
    write_row<V>(to, count, formula, from);
  } else if constexpr (kVectorElement<To>) {
    for (int64_t i = 0; i < count; ++i) to.first[i] = from.first[i];
  } else {
    for (int64_t i = 0; i < count; ++i) to.first[i] = convert_scalar<To>(from.first[i]);
  }
}

template <class Bits>
__attribute__((noinline)) void restride(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t n) {
  copy_strided(static_cast<const Bits*>(from), from_stride, static_cast<Bits*>(to), to_stride, n);
}

template <class T, class V, bool Stores>
void convert_rows(const View& from, const View& to, Extent extent) noexcept {
  const View &elements = Stores ? to : from, &lanes = Stores ? from : to;
  const int64_t stride = elements.column_stride, step = stride == 1 ? extent.columns : kStaged;
  T staged[kStaged];
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t i = 0; i < extent.columns; i += step) {
      const int64_t count = std::min(step, extent.columns - i);
      T* first = row_of<T>(elements, row).first + i * stride;
      const Row<T> dense = stride == 1 ? Row<T>{first, elements.ahead} : Row<T>{staged, 0};
      const Row<Lane<V>> wide{row_of<Lane<V>>(lanes, row).first + i, lanes.ahead};
      if constexpr (Stores) {
        convert_row<V>(wide, dense, count);
        if (stride != 1) restride<BitsOf<T>>(staged, 1, first, stride, count);
      } else {
        if (stride != 1) restride<BitsOf<T>>(first, stride, staged, 1, count);
        convert_row<V>(dense, wide, count);
      }
    }
  }
}

template <bool Stores>
Conversion find_conversion(Type type, Arithmetic arithmetic) {
  return with_element(type, [&](auto element) -> Conversion {
    using T = decltype(element);
    // The conversions of small floats need more registers than the widest grouping leaves.
    using V = Floats<std::is_arithmetic_v<T> || kNativeConversion<T> ? 8 : 4>;
    if (arithmetic == Arithmetic::f32) return convert_rows<T, V, Stores>;
    if constexpr (kVectorElement<T> && (kIsInteger<T> || std::is_same_v<T, Bool>)) {
      return convert_rows<T, Ints<8>, Stores>;
    }
    return nullptr;
  });
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(ConversionKernels, {DT_ISA::find_conversion<false>, DT_ISA::find_conversion<true>})
}
