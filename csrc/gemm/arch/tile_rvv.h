// The loop of RVV's tallest wide tile, scheduled for an in-order core. Compilers put each load just before its use.
// Here the panel's next line arrives a register at a time between the multiply-adds, which hides all of it.
#pragma once

#include "gemm/products.h"

namespace dt::DT_ISA {

template <>
inline constexpr bool kIsScheduledByHand<6, 4> = true;

template <class Scalar, class PanelElement, class Sums>
DT_INLINE void add_steps_by_hand(const Scalar* strip, const PanelElement* panel, int64_t depth, Sums& sums) {
  // An offset reaches one line either way.
  const Scalar *upper = strip + kStripStride, *lower = strip + 4 * kStripStride, *const last = upper + depth - 2;
  const int64_t register_bytes = lanes<Floats<1>>() * sizeof(Word);
  Scalar w0, w1, w2, w3, w4, w5;
  // A step multiplies the panel's line in `now` by a word of each of the strip's lines. Meanwhile it loads the next
  // line into a, b, c and d, and then the words at `next`.
  // clang-format off
#define DT_PIECE(to) "vl1re8.v " to ", (%[panel])\n add %[panel], %[panel], %[register_bytes]\n"
#define DT_WORDS(base, next, first, second, third)                                     \
  DT_LOAD " " first ", " next "-%[apart](" base ")\n" DT_LOAD " " second ", " next "(" base ")\n" \
  DT_LOAD " " third ", " next "+%[apart](" base ")\n"
#define DT_UPPER(next) DT_WORDS("%[upper]", next, "%[w0]", "%[w1]", "%[w2]")
#define DT_LOWER(next) DT_WORDS("%[lower]", next, "%[w3]", "%[w4]", "%[w5]")
#define DT_LINE(i, now) DT_MULTIPLY " %[sum" #i "], %[w" #i "], " now "\n"
#define DT_STEP(now, a, b, c, d, next)                                                                         \
  DT_LINE(0, now) DT_PIECE(a) DT_LINE(1, now) DT_PIECE(b) DT_LINE(2, now) DT_IF_WORDS(DT_PIECE(c))             \
  DT_LINE(3, now) DT_IF_WORDS(DT_PIECE(d)) DT_LINE(4, now) DT_UPPER(next) DT_LINE(5, now) DT_LOWER(next)
#define DT_LOOP(lanes, scalar)                                                                                 \
  asm("vsetvli t0, zero, " lanes ", ta, ma\n"                                                                  \
      DT_PIECE("v4") DT_PIECE("v5") DT_IF_WORDS(DT_PIECE("v6") DT_PIECE("v7")) DT_UPPER("0") DT_LOWER("0")     \
      "1:\n"                                                                                                   \
      DT_STEP("v4", "v0", "v1", "v2", "v3", "4") DT_STEP("v0", "v4", "v5", "v6", "v7", "8")                    \
      "addi %[upper], %[upper], 8\n addi %[lower], %[lower], 8\n bltu %[upper], %[last], 1b\n"                 \
      DT_STEP("v4", "v0", "v1", "v2", "v3", "4")                                                               \
      DT_LINE(0, "v0") DT_LINE(1, "v0") DT_LINE(2, "v0") DT_LINE(3, "v0") DT_LINE(4, "v0") DT_LINE(5, "v0")    \
      : [sum0] "+vr"(sums[0]), [sum1] "+vr"(sums[1]), [sum2] "+vr"(sums[2]), [sum3] "+vr"(sums[3]),            \
        [sum4] "+vr"(sums[4]), [sum5] "+vr"(sums[5]), [upper] "+&r"(upper), [lower] "+&r"(lower),              \
        [panel] "+&r"(panel), [w0] scalar(w0), [w1] scalar(w1), [w2] scalar(w2), [w3] scalar(w3),              \
        [w4] scalar(w4), [w5] scalar(w5)                                                                       \
      : [last] "r"(last), [register_bytes] "r"(register_bytes), [apart] "i"(kStripStride * sizeof(Word))       \
      : "t0", "vl", "vtype", "memory", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7")
  if constexpr (std::is_same_v<Scalar, float>) {
#define DT_LOAD "flw"
#define DT_MULTIPLY "vfmacc.vf"
#define DT_IF_WORDS(pieces) pieces
    DT_LOOP("e32, m4", "=&f");
#undef DT_IF_WORDS
#undef DT_MULTIPLY
#undef DT_LOAD
  } else {  // A panel of 16-bit integers has half as many registers in a line.
#define DT_LOAD "lh"
#define DT_MULTIPLY "vwmacc.vx"
#define DT_IF_WORDS(pieces)
    DT_LOOP("e16, m2", "=&r");
#undef DT_IF_WORDS
#undef DT_MULTIPLY
#undef DT_LOAD
  }
#undef DT_LOOP
#undef DT_STEP
#undef DT_LINE
#undef DT_LOWER
#undef DT_UPPER
#undef DT_WORDS
#undef DT_PIECE
  // clang-format on
}

}  // namespace dt::DT_ISA
