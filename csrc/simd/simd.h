// The vector layer of the ISA being compiled, in namespace dt::DT_ISA. Only kernels*.cpp may include it.
//
// Floats<L> and Ints<L> are f32 and s32 vectors of lanes<V>() elements. L (1, 2, 4 or 8) is RVV's register grouping,
// and means nothing elsewhere. RVV's vectors have no size and no operators: keep them in plain variables, never in
// arrays or members, and use these functions. An operand in brackets may be a scalar.
//
//   splat<V>(x)
//   load<V>(p, n), store(p, v, n)   n is All{} (the default) or a count from 1 to lanes<V>(). They touch nothing past
//                                   n elements and need no alignment. The other lanes of a load are unspecified.
//                                   Floats convert from and to any kVectorElement (see convert.h); Ints widen
//                                   from and truncate to integers of up to 32 bits.
//   copy_strided(from, stride, to, stride, count)   of any number of elements
//   keep_first(v, n)                zeros in the lanes from n on
//   add, sub, mul(a, [b])           Floats, or Ints (which wrap)
//   div([a], [b]), sqrt, abs, neg, copysign(a, b), round (ties to even), reduce_add
//   fma([a], [b], [c])              a * b + c, fused if kFusedFma. One of a and b is a vector
//   min, max(a, [b])                b if a is NaN; unspecified if b is
//   at_most, at_least(a, b)         min and max with a scalar, which keep a NaN in a
//   lt, le, gt, ge, eq, ne(a, [b])  a mask, for select(mask, [a], [b]), both(m, m) and either(m, m)
//   bit_and, bit_or, bit_xor(a, [b]), shift_left, shift_right (zeros), shift_right_signed(a, count)
//   as_ints, as_floats              the same bits
//   to_floats, nearest_ints         the same values; the latter for those that fit
//   kSteersCaches                   whether prefetches and streamed stores pay
#pragma once

#include <type_traits>

#include "base/types.h"

namespace dt::DT_ISA {

struct All {
  bool streamed = false;  // A store bypasses the caches. Only `whole_lines` may say so.
};

template <class Count>
inline constexpr bool kIsAll = std::is_same_v<Count, All>;

// The first of A and B that is a vector.
template <class A, class B>
using VectorOf = std::conditional_t<std::is_arithmetic_v<A>, B, A>;

}  // namespace dt::DT_ISA

#include DT_VECTOR_LAYER
// Written over the layer.
#include "simd/convert.h"

namespace dt::DT_ISA {

// body(i, n) for each vector of `count` elements, with i its first and n as load and store take it.
template <class V, class Body>
DT_INLINE void for_each_vector(int64_t count, Body body, int64_t first = 0) {
  const int64_t step = lanes<V>();
  int64_t i = first;
  for (; i <= count - step; i += step) body(i, All{});
  if (i < count) body(i, count - i);
}

// `ahead` is 0 for data that the caches may hold, and otherwise the bytes from here to what is needed next.
DT_INLINE void fetch_ahead(const void* p, int64_t ahead) {
  if (kSteersCaches) __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(p) + ahead), 0, 2);
}

// How to store runs from p on, whose lengths and distances in bytes are or-ed in `sizes`. Streaming a line saves
// reading it first, but only if all of it is written.
DT_INLINE All whole_lines(const void* p, int64_t sizes, int64_t ahead) {
  return {kSteersCaches && ahead && (reinterpret_cast<uintptr_t>(p) | sizes) % kCacheLine == 0};
}

}  // namespace dt::DT_ISA

// For the lambdas of an inner loop, where a call would pass vectors through memory.
#define DT_LAMBDA __attribute__((always_inline))
