// One row against fp8 weights whose scales serve four vectors or more, on RVV with Zvfh.
#pragma once

#include <array>

#include "gemm/codes.h"

namespace dt::DT_ISA {

// A reader: see readers.h. It scales and looks for NaN once in a run. x stays in its own order.
struct E4M3Runs {
  static constexpr int kElements = 4, kParts = kElements, kBlocks = 1;
  using Product = F32Product;
  using Unit = std::array<E4M3, kElements>;
  static constexpr Format kFormat = Format::scaled_e4m3;
  static constexpr auto prepare = nullptr;

  // It is assembly because compilers load all of x first, and then spill. So it finds its one row for itself.
  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Unit* units, int64_t at, Count n, X, Sum sum) {
    static_assert(Rows == 1);
    const auto* first = reinterpret_cast<const int8_t*>(units);
    const size_t bytes = kElements * lanes<V>();
    vint8m4_t codes = kIsAll<Count> ? __riscv_vle8_v_i8m4(first, bytes)
                                    : __riscv_vle8_tu(__riscv_vmv_v_x_i8m4(0, bytes), first, kElements * length<V>(n));
    const Word* x = s.x + at * kParts;
    int64_t first_nan;
    // clang-format off
#define DT_PART(halves, instruction)                                                                  \
  "vsetvli t0, zero, e16, m2, ta, ma\n vle32.v v28, (%[x])\n vfwmul.vf v24, " halves ", %[unit]\n" \
  "vsetvli zero, zero, e32, m4, ta, ma\n add %[x], %[x], %[bytes]\n" instruction " %[codes], v24, v28\n"
    // Doubled, a code loses its sign, and NaN is the largest. Times 128, it has its sign and its other bits in their
    // places in an f16, and a second sign between them. That f16 is a 256th of its value.
    asm("vsetvli t0, zero, e8, m4, ta, ma\n vmul.vx v24, %[codes], %[two]\n vwmulsu.vx v16, %[codes], %[shift]\n"
        "vsetvli t0, zero, e8, m2, ta, ma\n vmaxu.vv v24, v24, v26\n"
        "vsetvli t0, zero, e16, m8, ta, ma\n vand.vx v16, v16, %[mask]\n"
        "vsetvli t0, zero, e8, m2, ta, ma\n vmseq.vi v28, v24, -2\n vfirst.m %[first_nan], v28\n"
        DT_PART("v16", "vfmul.vv") DT_PART("v18", "vfmacc.vv") DT_PART("v20", "vfmacc.vv") DT_PART("v22", "vfmacc.vv")
        : [codes] "+vr"(codes), [x] "+&r"(x), [first_nan] "=&r"(first_nan)
        : [two] "r"(int64_t{2}), [shift] "r"(int64_t{128}), [mask] "r"(int64_t{0xbf80}), [unit] "f"(kUnit),
          [bytes] "r"(bytes)
        : "t0", "vl", "vtype", "memory", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26",
          "v27", "v28", "v29", "v30", "v31");
#undef DT_PART
    // clang-format on
    const V unscaled = as_floats(__riscv_vreinterpret_i32m4(codes));
    const float scale = line_of(s.weights.scales, column)[at * kElements >> s.block_bits];
    sum(0) = fma(unscaled, first_nan < 0 ? scale : __builtin_nanf(""), sum(0));
  }

 private:
  static constexpr _Float16 kUnit = 256;
};

}  // namespace dt::DT_ISA
