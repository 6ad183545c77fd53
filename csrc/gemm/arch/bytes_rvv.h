// Bytes with scales, by activations in 8-bit blocks, on RVV. Converting to floats is the slow step, so two products are
// first added up in 16 bits. They are those of bytes eight apart, which strided loads bring into the same lane.
#pragma once

#include <algorithm>

#include "gemm/w4a8.h"

namespace dt::DT_ISA {

// Block weights share a scale, and a register holds Lanes floats.
template <Format Which, int Block, int Lanes>
struct ByteStream {
  using V = Floats<2>;
  static constexpr int kColumns = 4, kRun = 1024, kEntries = kRun / Block;
  static constexpr int kHalf = sizeof(int64_t), kPair = 2 * kHalf;        // The bytes whose halves meet.
  static constexpr int kOfRegister = 2 * Lanes, kStep = 4 * kOfRegister;  // Weights, once their products are paired.
  static constexpr bool kHasOffsets = general_format(Which)->shift == Shift::offsets;

  // A run of x. The sum of two products can be 2^15, so it is negated to fit, and so are the scales.
  struct Run {
    int8_t halves[2][kRun / 2];
    float scales[kEntries], totals[kEntries];  // Zeros past the end of K. A total is the sum of a block's values.
  };

  static void prepare(const int8_t* codes, const float* scales, int64_t blocks, Word* to) noexcept {
    Run& run = *reinterpret_cast<Run*>(to) = {};
    for (int64_t at = 0; at < blocks * kScaleBlock; at += kPair) {
      unroll<2>([&](int i) DT_LAMBDA { __builtin_memcpy(run.halves[i] + at / 2, codes + at + i * kHalf, kHalf); });
      run.scales[at / Block] = -scales[at / kScaleBlock];
    }
    for (int64_t i = 0; kHasOffsets && i < blocks; ++i) {
      const auto bytes = __riscv_vle8_v_i8m2(codes + i * kScaleBlock, kScaleBlock);  // Two registers hold a block.
      run.totals[i] = scales[i] * __riscv_vmv_x(__riscv_vwredsum(bytes, __riscv_vmv_s_x_i16m1(0, 1), kScaleBlock));
    }
  }

  // A table's entries for n blocks from the at-th on, and then zeros.
  template <class Count>
  static DT_INLINE V entries(const Stream& s, const Lines& table, int64_t column, int64_t at, Count n) {
    const int shared_bits = s.block_bits - __builtin_ctz(Block);
    const float* line = line_of(table, column);
    return shared_bits ? load_shared<V>(line, at, shared_bits, n) : load_or_zeros<V>(line + at, n);
  }

  // Adds the products of so many pairs from the at-th weight of a run on. `factors` has both scales of each block.
  // It is assembly because an in-order core needs each step taken for all four columns before the next.
  template <class Sums>
  static DT_INLINE void add_step(const char* const* codes, const Run& x, const float (*factors)[kEntries], int64_t at,
                                 int64_t pairs, Sums& sums) {
    // clang-format off
    // One instruction for each column, whose index is \c and whose address is in \p. Its halves are in \a and \b, their
    // products in \m, and those as floats in the four registers from \a on.
#define DT_EACH(instruction)                                                                                     \
  ".macro dt_column c, p, a, b, third, last, m, sum\n" instruction "\n.endm\n"                                        \
  "dt_column 0, %[p0], v16, v17, v18, v19, v8, %[sum0]\n dt_column 1, %[p1], v20, v21, v22, v23, v10, %[sum1]\n" \
  "dt_column 2, %[p2], v24, v25, v26, v27, v12, %[sum2]\n dt_column 3, %[p3], v28, v29, v30, v31, v14, %[sum3]\n" \
  ".purgem dt_column\n"
#define DT_FACTORS(part) \
  ".if " part " * %[of_register] %% %[block] == 0\n" \
  DT_EACH("flw ft\\c, (\\c * %[entries] + " part " * %[of_register] / %[block]) * 4(%[factors])") ".endif\n"
    asm("vsetvli zero, %[pairs], e64, m1, ta, ma\n"
        DT_EACH("addi t0, \\p, 8\n vlse64.v \\a, (\\p), %[pair]\n vlse64.v \\b, (t0), %[pair]")
        "vsetvli t0, zero, e8, m1, ta, ma\n vle8.v v6, (%[low])\n vle8.v v7, (%[high])\n"
        DT_EACH("vwmul.vv \\m, \\a, v6") DT_EACH("vwmacc.vv \\m, \\b, v7")
        "vsetvli zero, zero, e16, m2, ta, ma\n"
        DT_EACH("vmul.vx \\m, \\m, %[minus_one]") DT_FACTORS("0") DT_EACH("vfwcvt.f.x.v \\a, \\m")
        "vsetvli t0, zero, e32, m1, ta, ma\n"
        DT_EACH("vfmacc.vf \\sum, ft\\c, \\a")
        DT_FACTORS("1") DT_EACH("vfmacc.vf \\sum, ft\\c, \\b")
        DT_FACTORS("2") DT_EACH("vfmacc.vf \\sum, ft\\c, \\third")
        DT_FACTORS("3") DT_EACH("vfmacc.vf \\sum, ft\\c, \\last")
        : [sum0] "+vr"(sums[0]), [sum1] "+vr"(sums[1]), [sum2] "+vr"(sums[2]), [sum3] "+vr"(sums[3])
        : [p0] "r"(codes[0] + at), [p1] "r"(codes[1] + at), [p2] "r"(codes[2] + at), [p3] "r"(codes[3] + at),
          [pairs] "r"(pairs), [pair] "r"(int64_t{kPair}), [low] "r"(x.halves[0] + at / 2),
          [high] "r"(x.halves[1] + at / 2), [minus_one] "r"(int64_t{-1}),
          [factors] "r"(*factors + uint64_t(at) / Block), [entries] "i"(kEntries),
          [of_register] "i"(kOfRegister), [block] "i"(Block)
        : "t0", "ft0", "ft1", "ft2", "ft3", "vl", "vtype", "memory", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13",
          "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28",
          "v29", "v30", "v31");
#undef DT_FACTORS
#undef DT_EACH
    // clang-format on
  }

  // Past the last column it takes that one again, and drops the result.
  static DT_INLINE void dot_columns(const Stream& s, int64_t row, int64_t first) {
    const auto column = [&](int c) DT_LAMBDA { return std::min(first + c, s.columns - 1); };
    with_registers<Floats<1>, kColumns>([&](auto&& sums) DT_LAMBDA {
      for (int64_t start = 0; start < s.depth; start += kRun) {
        const Run& x = reinterpret_cast<const Run*>(s.x + row * s.x_stride)[start / kRun];
        const int64_t depth = std::min<int64_t>(kRun, s.depth - start);
        float factors[kColumns][kEntries];
        for_each_vector<V>(depth / Block, [&](int64_t at, auto n) DT_LAMBDA {
          const V scales = load<V>(x.scales + at), totals = load<V>(x.totals + at);
          unroll<kColumns>([&](int c) DT_LAMBDA {
            store(factors[c] + at, mul(entries(s, s.weights.scales, column(c), start / Block + at, n), scales));
            if constexpr (kHasOffsets) {
              const V shifts = mul(entries(s, s.weights.offsets, column(c), start / Block + at, n), totals);
              sums[c] = add(sums[c], add(__riscv_vget_f32m1(shifts, 0), __riscv_vget_f32m1(shifts, 1)));
            }
          });
        });
        const char* codes[kColumns];
        unroll<kColumns>([&](int c) DT_LAMBDA { codes[c] = s.weights.codes[column(c)] + start; });
        int64_t at = 0;
        for (; at + kStep <= depth; at += kStep) add_step(codes, x, factors, at, kStep / kPair, sums);
        if (at < depth) add_step(codes, x, factors, at, (depth - at) / kPair, sums);
      }
      float* to = reinterpret_cast<float*>(s.sums) + row * s.sums_stride + first;
      unroll<kColumns>([&](int c) DT_LAMBDA {
        if (first + c < s.columns) to[c] += reduce_add(sums[c]);
      });
    });
  }

  static void run(const Stream& given) noexcept {
    const Stream s = given;
    for (int64_t first = 0; first < s.columns; first += kColumns) {
      for (int64_t row = 0; row < s.rows; ++row) dot_columns(s, row, first);
    }
  }

  // It takes one row. With more, converting each weight once for them all costs less.
  static StreamKernel kernel() {
    StreamKernel kernel{Which, Type::s8, true, 1, run, kRun, sizeof(Run) / sizeof(Word)};
    kernel.prepare_blocks = prepare, kernel.alignment = kHalf, kernel.least_block = Block;
    return kernel;
  }
};

template <int Lanes>
void add_byte_streams_for(W4A8Kernels& to) {
  if (lanes<Floats<1>>() != Lanes) return;
  to.streams.push_back(ByteStream<Format::scaled_s8, kScaleBlock, Lanes>::kernel());
  to.streams.push_back(ByteStream<Format::scaled_s8, kScaleBlock / 2, Lanes>::kernel());
  to.streams.push_back(ByteStream<Format::offset_s8, kScaleBlock, Lanes>::kernel());
}

// Past VLEN 256, a register would span blocks.
inline void add_byte_streams(W4A8Kernels& to) {
  add_byte_streams_for<4>(to);
  add_byte_streams_for<8>(to);
}

}  // namespace dt::DT_ISA
