// What the kernels of a chain share.
#pragma once

#include "chain/kernels.h"
#include "simd/simd.h"

namespace dt::DT_ISA {

// A row's first element, and its view's `ahead`.
template <class T>
struct Row {
  T* first;
  int64_t ahead;
};

template <class T>
DT_INLINE Row<T> row_of(const View& view, int64_t row) {
  return {static_cast<T*>(view.data) + row * view.row_stride, view.ahead};
}

// out[i] = formula(i, n) for each vector of a row. `inputs` are the rows that it reads.
template <class V, class T, class Formula, class... Inputs>
DT_INLINE void write_row(Row<T> out, int64_t count, Formula formula, Inputs... inputs) {
  int64_t i = 0;
  if constexpr (kSteersCaches) {
    if ((out.ahead || ... || inputs.ahead)) {
      const bool streamed = whole_lines(out.first, count * sizeof(T), out.ahead).streamed;
      for (; i <= count - lanes<V>(); i += lanes<V>()) {
        (fetch_ahead(inputs.first + i, inputs.ahead), ...);
        const V v = formula(i, All{});
        DT_RARELY(!streamed) ? store(out.first + i, v) : store(out.first + i, v, All{true});
      }
    }
  }
  for_each_vector<V>(
      count, [&](int64_t j, auto n) DT_LAMBDA { store(out.first + j, formula(j, n), n); }, i);
}

// Lanes held within T's limits, where storing them would wrap.
template <class T, class V>
DT_INLINE V saturate_for(V v) {
  if constexpr (kIsFloats<V> || sizeof(T) == 4) {
    return v;
  } else if constexpr (std::is_same_v<T, Bool>) {
    return select(ne(v, 0), 1, v);
  } else {
    return min(max(v, Limits<T>::kMin), Limits<T>::kMax);
  }
}

// Whether steps have kernels on narrow elements. They save two passes, and cost build time.
#if DT_PORTABLE
inline constexpr bool kDirectKernels = false;
#else
inline constexpr bool kDirectKernels = true;
#endif

// make(T{}) for the one of Elements that is `element`, or null.
template <class... Elements, class Make>
StepKernel kernel_among(Type element, Make make) {
  return with_element(element, [&](auto given) -> StepKernel {
    using T = decltype(given);
    if constexpr ((std::is_same_v<T, Elements> || ...) && (kDirectKernels || sizeof(T) == 4)) return make(given);
    return nullptr;
  });
}

}  // namespace dt::DT_ISA
