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

struct Ahead {
  int64_t from, to;
};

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

template <class T, class V>
DT_INLINE void widen(const T* from, Lane<V>* to, int64_t count, Ahead ahead) {
  if constexpr (kVectorElement<T>) {
    write_row<V>(to, count, ahead.to, [&](int64_t i, auto n) DT_LAMBDA {
      fetch_ahead(from + i, ahead.from);
      store(to + i, load<V>(from + i, n), n);
    });
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i];
  }
}

template <class T, class V>
DT_INLINE void narrow(const Lane<V>* from, T* to, int64_t count, Ahead ahead) {
  if constexpr (kVectorElement<T>) {
    write_row<V>(to, count, ahead.to, [&](int64_t i, auto n) DT_LAMBDA {
      fetch_ahead(from + i, ahead.from);
      store(to + i, saturate_for<T>(load<V>(from + i, n)), n);
    });
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = convert_scalar<T>(from[i]);
  }
}

template <class Bits>
__attribute__((noinline)) void restride(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t n) {
  copy_strided(static_cast<const Bits*>(from), from_stride, static_cast<Bits*>(to), to_stride, n);
}

template <class T, class V>
void load_rows(const View& from, const View& to, Extent extent) noexcept {
  const int64_t stride = from.column_stride, step = stride == 1 ? extent.columns : kStaged;
  T staged[kStaged];
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t i = 0; i < extent.columns; i += step) {
      const int64_t count = std::min(step, extent.columns - i);
      const T* first = row_of<T>(from, row) + i * stride;
      if (stride != 1) restride<BitsOf<T>>(first, stride, staged, 1, count);
      widen<T, V>(stride == 1 ? first : staged, row_of<Lane<V>>(to, row) + i, count,
                  {stride == 1 ? from.ahead : 0, to.ahead});
    }
  }
}

template <class T, class V>
void store_rows(const View& from, const View& to, Extent extent) noexcept {
  const int64_t stride = to.column_stride, step = stride == 1 ? extent.columns : kStaged;
  T staged[kStaged];
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t i = 0; i < extent.columns; i += step) {
      const int64_t count = std::min(step, extent.columns - i);
      T* first = row_of<T>(to, row) + i * stride;
      narrow<T, V>(row_of<Lane<V>>(from, row) + i, stride == 1 ? first : staged, count,
                   {from.ahead, stride == 1 ? to.ahead : 0});
      if (stride != 1) restride<BitsOf<T>>(staged, 1, first, stride, count);
    }
  }
}

template <bool Stores>
Conversion find_conversion(Type type, Arithmetic arithmetic) {
  return with_element(type, [&](auto element) -> Conversion {
    using T = decltype(element);
    // The conversions of small floats need more registers than the widest grouping leaves.
    using V = Floats<std::is_arithmetic_v<T> || kNativeConversion<T> ? 8 : 4>;
    if (arithmetic == Arithmetic::f32) return Stores ? store_rows<T, V> : load_rows<T, V>;
    if constexpr (kVectorElement<T> && (kIsInteger<T> || std::is_same_v<T, Bool>)) {
      return Stores ? store_rows<T, Ints<8>> : load_rows<T, Ints<8>>;
    }
    return nullptr;
  });
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(ConversionKernels, {DT_ISA::find_conversion<false>, DT_ISA::find_conversion<true>})
}
