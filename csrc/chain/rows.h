// What the kernels of a chain share.
#pragma once

#include "chain/kernels.h"
#include "simd/simd.h"

namespace dt::DT_ISA {

template <class T>
DT_INLINE T* row_of(const View& view, int64_t row) {
  return static_cast<T*>(view.data) + row * view.row_stride;
}

// for_each_vector over a row that is written at `out`.
template <class V, class T, class Body>
DT_INLINE void write_row(T* out, int64_t count, int64_t ahead, Body body) {
  for_each_vector<V>(count, body, whole_lines(out, count * sizeof(T), ahead));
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
