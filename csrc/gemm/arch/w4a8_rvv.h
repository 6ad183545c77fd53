// w4a8 on RVV. Both kernels add up (8 - code) * q, whose sum over a block fits in 16 bits for any signed bytes q.
#pragma once

#include <algorithm>

#include "gemm/w4a8.h"

namespace dt::DT_ISA {

// The stream gives each block of a column a 64-bit lane, which takes its two halves in turn. A lane is four 16-bit
// fields, and a field w holds four codes. They need no masks, because modulo 2^16
//
//   c0 * q0 + c1 * q1 + c2 * q2 + c3 * q3  =  w * q0 + (w >> 4) * (q1 - 16 q0) + (w >> 8) * (q2 - 16 q1) + ...
//
// Multiplying the lane by kAddFields then leaves the sum of its fields in the top one. No carry spoils that sum, since
// each of the other fields starts from a bias that keeps it between 0 and 8 * 15 * 128.
template <class Tables>
struct BlockStream {
  static constexpr int kColumns = 4, kFactors = 8;
  static constexpr uint64_t kAddFields = 0x0001000100010001;

  // Where a prepared run has each part, counted in vectors of 32-bit lanes: first the factors, in two each.
  static constexpr int kBias = 2 * kFactors, kTotal = kBias + 2, kScale = kTotal + 1, kParts = kScale + 1;

  static DT_INLINE int64_t run_blocks() { return lanes<Floats<1>>(); }

  static DT_INLINE vuint64m2_t as_lanes(vint16m2_t fields) {
    return __riscv_vreinterpret_u64m2(__riscv_vreinterpret_u16m2(fields));
  }

  // The sum of each lane's fields, as a signed number of 16 bits.
  static DT_INLINE Ints<1> add_fields(vint16m2_t fields, size_t n) {
    return __riscv_vnsra(__riscv_vreinterpret_i64m2(__riscv_vmul(as_lanes(fields), kAddFields, n)), 48, n);
  }

  static void prepare(const int8_t* codes, const float* scales, int64_t blocks, Word* to) noexcept {
    const size_t n = blocks, fields = 4 * n;
    const auto part = [&](int i) DT_LAMBDA { return to + i * run_blocks(); };
    const auto field = __riscv_vid_v_u16m2(fields);  // Its first byte is 32 * (field / 4) + 4 * (field % 4).
    const auto offsets = __riscv_vmacc(__riscv_vsll(field, 2, fields), 4, __riscv_vand(field, 0xfffc, fields), fields);
    vint16m2_t totals = __riscv_vmv_v_x_i16m2(0, fields), positives = totals, previous = totals;
    for (int i = 0; i < kFactors; ++i) {
      const auto q = __riscv_vsext_vf2(__riscv_vluxei16(codes + i / 4 * 16 + i % 4, offsets, fields), fields);
      const auto negated = __riscv_vneg(q, fields);
      __riscv_vse16(reinterpret_cast<int16_t*>(part(2 * i)),
                    i % 4 ? __riscv_vmacc(negated, 16, previous, fields) : negated, fields);
      totals = __riscv_vadd(totals, q, fields);
      positives = __riscv_vadd(positives, __riscv_vmax(q, 0, fields), fields);
      previous = q;
    }
    constexpr int kLift = 8 * 128;  // It keeps a field's total from being negative.
    const Ints<1> total = __riscv_vsub(add_fields(__riscv_vadd(totals, kLift, fields), n), 4 * kLift, n);
    // The top field takes all the biases back, and adds 8 times the total.
    const vint16m2_t bias = __riscv_vmul(positives, 15, fields);
    const Ints<1> rest = __riscv_vsub(__riscv_vsll(total, 3, n), add_fields(bias, n), n);
    const auto top = __riscv_vsll(__riscv_vreinterpret_u64m2(__riscv_vsext_vf2(rest, n)), 48, n);
    __riscv_vse64(reinterpret_cast<uint64_t*>(part(kBias)), __riscv_vadd(as_lanes(bias), top, n), n);
    __riscv_vse32(part(kTotal), total, n);
    __riscv_vse32(reinterpret_cast<float*>(part(kScale)), __riscv_vfneg(__riscv_vle32_v_f32m1(scales, n), n), n);
  }

  // Adds the products of n blocks from the at-th on, for four columns that are `apart` from `first` on.
  //
  // It is assembly because an in-order core needs each step taken for all four columns before the next. That fills the
  // registers, and compilers then reorder the steps and spill. The high half of a product stands in for a shift, which
  // the X60 runs at half the rate.
  template <class Sums>
  static DT_INLINE void add(const FormattedLines& weights, int64_t first, int64_t apart, int64_t at, int64_t n,
                            const Word* x, Sums& sums) {
    const auto address = [&](const Lines& lines, int64_t block_bytes)
                             DT_LAMBDA { return lines.data + first * lines.stride + at * block_bytes; };
    const int64_t part_bytes = run_blocks() * sizeof(Word);
    const Lines& shifts = Tables::shifts(weights);
    // clang-format off
    // One instruction for each column. It may name the column's registers: \w for codes, \s for what is made of them,
    // and \f for fields. \p holds an address, which DT_ADDRESSES has set.
#define DT_EACH(instruction)                                                   \
  ".macro dt_column w, s, f, p, sum\n" instruction "\n.endm\n"                 \
  "dt_column v8, v16, v24, t0, %[sum0]\n dt_column v10, v18, v26, t1, %[sum1]\n" \
  "dt_column v12, v20, v28, t2, %[sum2]\n dt_column v14, v22, v30, t3, %[sum3]\n .purgem dt_column\n"
#define DT_ADDRESSES(first, offset, step) \
  "addi t0, " first ", " offset "\n add t1, t0, " step "\n add t2, t1, " step "\n add t3, t2, " step "\n"
#define DT_SHIFTED(factors, multiplier)                    \
  "vle16.v v4, (" factors ")\n"                            \
  DT_EACH("vmulhu.vx \\s, \\w, " multiplier)               \
  DT_EACH("vmacc.vv \\f, \\s, v4")
#define DT_HALF(offset, factors, start)                    \
  DT_ADDRESSES("%[codes]", offset, "%[codes_apart]")       \
  "vsetvli zero, %[n], e64, m2, ta, ma\n"                  \
  DT_EACH("vlse64.v \\w, (\\p), %[block_bytes]")           \
  DT_ADDRESSES(factors, "0", "%[factor_bytes]")            \
  "vsetvli zero, %[fields], e16, m2, ta, ma\n"             \
  "vle16.v v6, (t0)\n"                                     \
  start                                                    \
  DT_SHIFTED("t1", "%[by4]") DT_SHIFTED("t2", "%[by8]") DT_SHIFTED("t3", "%[by12]")
    // It leaves the sum of (8 - code) * q in \w, the sum of q in v4, and the address of the shifts in \p. `scaling` makes
    // \w the negative of what the block adds, before the row's scale.
#define DT_ADD_BLOCKS(scaling)                                                                                         \
    asm(DT_HALF("0", "%[x]", DT_EACH("vle16.v \\f, (%[bias])\n vmacc.vv \\f, \\w, v6"))                                \
        "add t4, t3, %[factor_bytes]\n"                                                                                \
        DT_HALF("8", "t4", DT_EACH("vmacc.vv \\f, \\w, v6"))                                                           \
        DT_ADDRESSES("%[shifts]", "0", "%[shifts_apart]")                                                              \
        "vsetvli zero, %[n], e64, m2, ta, ma\n"                                                                        \
        DT_EACH("vmul.vx \\f, \\f, %[add_fields]")                                                                     \
        "vsetvli zero, zero, e32, m1, tu, ma\n"                                                                        \
        "vle32.v v4, (%[totals])\n"                                                                                    \
        "vle32.v v6, (%[x_scales])\n"                                                                                  \
        DT_EACH("vnsra.wx \\w, \\f, %[top]")                                                                           \
        scaling                                                                                                        \
        DT_EACH("vfmacc.vv \\sum, \\w, v6")                                                                            \
        : [sum0] "+vr"(sums[0]), [sum1] "+vr"(sums[1]), [sum2] "+vr"(sums[2]), [sum3] "+vr"(sums[3])                   \
        : [n] "r"(n), [fields] "r"(4 * n), [block_bytes] "r"(kScaleBlock / 2),                                         \
          [codes] "r"(address(weights.codes, kScaleBlock / 2)), [codes_apart] "r"(apart * weights.codes.stride),       \
          [scales] "r"(address(weights.scales, sizeof(typename Tables::Scale))),                                       \
          [scales_apart] "r"(apart * weights.scales.stride),                                                           \
          [shifts] "r"(address(shifts, sizeof(typename Tables::Shifter))), [shifts_apart] "r"(apart * shifts.stride),  \
          [x] "r"(x), [factor_bytes] "r"(2 * part_bytes), [bias] "r"(x + kBias * run_blocks()),                        \
          [totals] "r"(x + kTotal * run_blocks()), [x_scales] "r"(x + kScale * run_blocks()),                          \
          [by4] "r"(int64_t{1} << 12), [by8] "r"(int64_t{1} << 8), [by12] "r"(int64_t{1} << 4),                        \
          [add_fields] "r"(kAddFields), [top] "r"(int64_t{48})                                                         \
        : "t0", "t1", "t2", "t3", "t4", "vl", "vtype", "memory", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11",     \
          "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26",     \
          "v27", "v28", "v29", "v30", "v31")
    // From widened tables: the shifts in \s and the scales in \f. As floats, -code * q in \w and the sum of q in v5.
#define DT_WIDENED                                         \
  DT_EACH("vle32.v \\s, (\\p)")                            \
  DT_ADDRESSES("%[scales]", "0", "%[scales_apart]")        \
  "vfcvt.f.x.v v5, v4\n vsll.vi v4, v4, 3\n"               \
  DT_EACH("vle32.v \\f, (\\p)\n vsub.vv \\w, \\w, v4")     \
  DT_EACH("vfcvt.f.x.v \\w, \\w")
    if constexpr (Tables::kHasOffsets) {
      DT_ADD_BLOCKS(DT_WIDENED DT_EACH("vfmul.vv \\w, \\w, \\f") DT_EACH("vfnmsac.vv \\w, \\s, v5"));
    } else if constexpr (Tables::kAreWidened) {
      DT_ADD_BLOCKS(DT_WIDENED DT_EACH("vfmacc.vv \\w, \\s, v5") DT_EACH("vfmul.vv \\w, \\w, \\f"));
    } else {
      DT_ADD_BLOCKS(DT_EACH("vle8.v \\s, (\\p)")
                    DT_ADDRESSES("%[scales]", "0", "%[scales_apart]")
                    DT_EACH("vzext.vf4 \\f, \\s\n vle16.v \\s, (\\p)")
                    DT_EACH("vadd.vi \\f, \\f, -8")
                    DT_EACH("vmacc.vv \\w, \\f, v4")
                    DT_EACH("vzext.vf2 \\f, \\s")
                    DT_EACH("vfcvt.f.x.v \\w, \\w\n vsll.vi \\f, \\f, 16")
                    DT_EACH("vfmul.vv \\w, \\w, \\f"));
    }
#undef DT_WIDENED
#undef DT_ADD_BLOCKS
#undef DT_HALF
#undef DT_SHIFTED
#undef DT_ADDRESSES
#undef DT_EACH
    // clang-format on
  }

  static DT_INLINE void dot_columns(const Stream& s, int64_t first, int64_t apart) {
    const int64_t blocks = s.depth / kScaleBlock, step = run_blocks();
    for (int64_t row = 0; row < s.rows; ++row) {
      with_registers<Floats<1>, kColumns>([&](auto&& sums) DT_LAMBDA {
        for (int64_t at = 0; at < blocks; at += step) {
          add(s.weights, first, apart, at, std::min(step, blocks - at), s.x + row * s.x_stride + at * kParts, sums);
        }
        float* to = reinterpret_cast<float*>(s.sums) + row * s.sums_stride + first;
        unroll<kColumns>([&](int c) DT_LAMBDA {
          if (c == 0 || apart) to[c * apart] += reduce_add(sums[c]);
        });
      });
    }
  }

  // Each column that is left over is taken four times, and kept once.
  static void run(const Stream& given) noexcept {
    const Stream s = given;
    const int64_t apart = s.columns / kColumns;
    for (int64_t first = 0; first < apart; ++first) dot_columns(s, first, apart);
    for (int64_t first = kColumns * apart; first < s.columns; ++first) dot_columns(s, first, 0);
  }
};

// A line of a strip. Even codes lie apart from odd ones, so that unpacking them takes no shuffle.
struct StripLine {
  static constexpr int kBlocks = 16;

  int8_t codes[2][kBlocks][kScaleBlock / 2];
  float scales[kBlocks], shifts[kBlocks];  // As scaled_block() takes them.
  Word unused[kStripStride - kBlocks * kBlockWords];
};
static_assert(sizeof(StripLine) == kStripStride * sizeof(Word));

// A strip holds kSign * (code - kCenter) for each code.
struct StripCodes {
  static constexpr float kSign = -1, kCenter = 8;

  static DT_INLINE void unpack(const char* from, int64_t bytes, int8_t* even, int8_t* odd) {
    for (int64_t j = 0, n; j < bytes; j += n) {
      n = __riscv_vsetvl_e8m4(bytes - j);
      const auto pairs = __riscv_vle8_v_u8m4(reinterpret_cast<const uint8_t*>(from) + j, n);
      __riscv_vse8(reinterpret_cast<uint8_t*>(even) + j, __riscv_vrsub(__riscv_vand(pairs, 15, n), 8, n), n);
      __riscv_vse8(reinterpret_cast<uint8_t*>(odd) + j, __riscv_vrsub(__riscv_vsrl(pairs, 4, n), 8, n), n);
    }
  }
};

template <class Tables>
void pack_strip(const FormattedLines& weights, int64_t lines, int64_t blocks, Word* to) noexcept {
  using V = Floats<2>;
  using Codes = StripCodes;
  for (int64_t i = 0; i < lines; ++i) {
    StripLine& line = reinterpret_cast<StripLine*>(to)[i];
    Codes::unpack(weights.codes[i], blocks * kScaleBlock / 2, line.codes[0][0], line.codes[1][0]);
    for_each_vector<V>(blocks, [&](int64_t j, auto n) DT_LAMBDA {
      const V scales = load<V>(reinterpret_cast<const typename Tables::Scale*>(weights.scales[i]) + j, n);
      const V shifts = load<V>(reinterpret_cast<const typename Tables::Shifter*>(Tables::shifts(weights)[i]) + j, n);
      store(line.scales + j, mul(scales, Codes::kSign), n);
      store(line.shifts + j,
            Tables::kHasOffsets ? fma(scales, Codes::kCenter, shifts)
                                : fma(shifts, -Codes::kSign, Codes::kSign * Codes::kCenter),
            n);
    });
  }
}

// A block of a panel has a line of `width` bytes for each element along K, and then the scales and the totals.
inline void pack_panel(const FormattedLines& x, int64_t lines, int64_t blocks, int64_t width, Word* to) noexcept {
  using V = Ints<4>;  // No tile is wider.
  for (int64_t block = 0; block < blocks; ++block, to += kBlockWords * width) {
    for (int64_t i = 0; i < lines; ++i) {
      const auto* codes = reinterpret_cast<const uint8_t*>(x.codes[i]) + block * kScaleBlock;
      const auto bytes = __riscv_vle8_v_u8m2(codes, kScaleBlock);  // Two registers hold a block at any VLEN.
      __riscv_vsse8(reinterpret_cast<uint8_t*>(to) + i, width, bytes, kScaleBlock);
      to[kScaleWord * width + i] = reinterpret_cast<const Word*>(x.scales[i])[block];
    }
    V totals = splat<V>(0);
    for (int k = 0; k < kScaleBlock; ++k)
      totals = add(totals, load<V>(reinterpret_cast<int8_t*>(to) + k * width, lines));
    store(reinterpret_cast<float*>(to) + kTotalWord * width, to_floats(totals), lines);
  }
}

// Adds one block to the sums of six lines, the first of which has its even codes at `codes`. As in tile_rvv.h, each
// step loads for the next. What the last one loads is still within the strip and the block's part of the panel.
template <class Sums>
DT_INLINE void add_block_by_hand(const int8_t* codes, const int8_t* bytes, Sums& sums) {
  const int8_t *upper = codes + sizeof(StripLine), *lower = codes + 4 * sizeof(StripLine);
  const int8_t* const stop = upper + kScaleBlock / 2;
  int64_t c0, c1, c2, c3, c4, c5, width;
  // clang-format off
#define DT_EACH_LINE(work, now, next)                                                                 \
  work(0, now, next "-%[apart](%[upper])") work(1, now, next "(%[upper])") work(2, now, next "+%[apart](%[upper])") \
  work(3, now, next "-%[apart](%[lower])") work(4, now, next "(%[lower])") work(5, now, next "+%[apart](%[lower])")
#define DT_LOAD(i, now, address) "lb %[c" #i "], " address "\n"
#define DT_ADD_AND_LOAD(i, now, address) "vwmacc.vx %[sum" #i "], %[c" #i "], " now "\n" DT_LOAD(i, now, address)
#define DT_BYTES(to) "vle8.v " to ", (%[bytes])\n add %[bytes], %[bytes], %[width]\n"
  asm("vsetvli %[width], zero, e8, m1, ta, ma\n"
      DT_BYTES("v0") DT_EACH_LINE(DT_LOAD, "", "0")
      "1:\n"
      DT_BYTES("v1") DT_EACH_LINE(DT_ADD_AND_LOAD, "v0", "%[odd]")
      DT_BYTES("v0") DT_EACH_LINE(DT_ADD_AND_LOAD, "v1", "1")
      "addi %[upper], %[upper], 1\n addi %[lower], %[lower], 1\n bltu %[upper], %[stop], 1b\n"
      : [sum0] "+vr"(sums[0]), [sum1] "+vr"(sums[1]), [sum2] "+vr"(sums[2]), [sum3] "+vr"(sums[3]),
        [sum4] "+vr"(sums[4]), [sum5] "+vr"(sums[5]), [upper] "+&r"(upper), [lower] "+&r"(lower),
        [bytes] "+&r"(bytes), [width] "=&r"(width), [c0] "=&r"(c0), [c1] "=&r"(c1), [c2] "=&r"(c2), [c3] "=&r"(c3),
        [c4] "=&r"(c4), [c5] "=&r"(c5)
      : [stop] "r"(stop), [apart] "i"(sizeof(StripLine)), [odd] "i"(sizeof(StripLine::codes[0]))
      : "vl", "vtype", "memory", "v0", "v1");
#undef DT_BYTES
#undef DT_ADD_AND_LOAD
#undef DT_LOAD
#undef DT_EACH_LINE
  // clang-format on
}

// The registers hold one block's 16-bit sums, and so the floats stay in the first-level cache.
template <bool HasOffsets, int Height, int L>
void multiply_blocks(const Word* strip, int64_t, const Word* panel, int64_t depth, Word* sums, int64_t stride,
                     bool fresh, Lookahead&) noexcept {
  using V = Floats<L>;
  const int64_t width = lanes<V>();
  const auto* lines = reinterpret_cast<const StripLine*>(strip);
  const auto place = [&](int line) DT_LAMBDA { return reinterpret_cast<float*>(sums) + line * stride; };
  if (fresh) unroll<Height>([&](int line) DT_LAMBDA { store(place(line), splat<V>(0)); });
  for (int64_t block = 0; block < depth / kBlockWords; ++block, panel += kBlockWords * width) {
    const auto* bytes = reinterpret_cast<const int8_t*>(panel);
    [[maybe_unused]] const auto next_bytes = [&]() DT_LAMBDA {
      const int8_t* first = std::exchange(bytes, bytes + width);
      if constexpr (L == 2) return __riscv_vle8_v_i8mf2(first, width);
      if constexpr (L == 4) return __riscv_vle8_v_i8m1(first, width);
    };
    const auto zeros = [&](int) DT_LAMBDA {
      if constexpr (L == 2) return __riscv_vmv_v_x_i16m1(0, width);
      if constexpr (L == 4) return __riscv_vmv_v_x_i16m2(0, width);
    };
    with_loaded<Height>(zeros, [&](auto&& exact) DT_LAMBDA {
      if constexpr (kIsScheduledByHand<Height, L>) {
        add_block_by_hand(lines->codes[0][block], bytes, exact);
      } else {
        // A turn takes no more codes than there are scalar registers for, since compilers load them all first.
        constexpr int kPairs = kStripLines / 2 / Height;
#pragma GCC unroll 1
        for (int64_t pair = 0; pair < kScaleBlock / 2; pair += kPairs) {
          unroll<2 * kPairs>([&](int k) DT_LAMBDA {
            const auto x = next_bytes();
            unroll<Height>([&](int line) DT_LAMBDA {
              exact[line] = __riscv_vwmacc(exact[line], lines[line].codes[k % 2][block][pair + k / 2], x, width);
            });
          });
        }
      }
      const V scales = load<V>(reinterpret_cast<const float*>(panel) + kScaleWord * width);
      const V totals = load<V>(reinterpret_cast<const float*>(panel) + kTotalWord * width);
      unroll<Height>([&](int line) DT_LAMBDA {
        const V scaled = scaled_block<HasOffsets>(__riscv_vfwcvt_f(exact[line], width), totals,
                                                  lines[line].scales[block], lines[line].shifts[block]);
        store(place(line), fma(scaled, scales, load<V>(place(line))));
      });
    });
  }
}

template <class Tables>
void add_kernels(W4A8Kernels& to) {
  using Reader = BlockStream<Tables>;
  const int64_t width = lanes<Floats<1>>();
  // Each row costs a stream as much as the first, and the narrower tile costs as much as six.
  StreamKernel stream{Tables::kFormat, Type::s8, true, 6, Reader::run, width * kScaleBlock, width * Reader::kParts};
  stream.prepare_blocks = Reader::prepare;
  stream.alignment = sizeof(uint64_t);
  to.streams.push_back(stream);
  TileSet tiles{Type::s8, Type::s8, {}, kScaleBlock, kBlockWords, StripLine::kBlocks};
  tiles.shapes = {{12, 2 * width, multiply_blocks<Tables::kHasOffsets, 12, 2>},
                  {6, 4 * width, multiply_blocks<Tables::kHasOffsets, 6, 4>}};
  tiles.weights = Tables::kFormat;
  tiles.pack_strip = pack_strip<Tables>;
  tiles.pack_panel = pack_panel;
  to.tiles.push_back(tiles);
}

}  // namespace dt::DT_ISA
