// Bytes with scales, by activations in 8-bit blocks, on RVV. Multiplying the bytes widens them, which saves a step, and
// each product is then scaled and added as a float.
#pragma once

#include "gemm/w4a8.h"

namespace dt::DT_ISA {

// A vector lies within one block of x. It lies within one of the weights too, or else each of its halves does.
template <Format Which, bool InHalves>
struct ByteStream {
  using V = Floats<4>;
  static constexpr int kColumns = 4;
  static constexpr bool kHasOffsets = general_format(Which)->shift == Shift::offsets;

  // A block of x, with the sum of its values.
  struct Block {
    int8_t codes[kScaleBlock];
    float scale, total;
  };
  static_assert(sizeof(Block) == kBlockWords * sizeof(Word));

  static void prepare(const int8_t* codes, const float* scales, int64_t, Word* to) noexcept {
    Block& block = *reinterpret_cast<Block*>(to);
    const auto bytes = __riscv_vle8_v_i8m2(codes, kScaleBlock);  // Two registers hold a block at any VLEN.
    __riscv_vse8(block.codes, bytes, kScaleBlock);
    block.scale = *scales;
    if constexpr (kHasOffsets) {
      block.total = *scales * __riscv_vmv_x(__riscv_vwredsum(bytes, __riscv_vmv_s_x_i16m1(0, 1), kScaleBlock));
    }
  }

  static DT_INLINE auto load_bytes(const int8_t* from) { return __riscv_vle8_v_i8m1(from, lanes<V>()); }

  // Past the last column it takes that one again, and drops the result.
  static DT_INLINE void dot_columns(const Stream& s, int64_t row, int64_t first) {
    const int64_t width = lanes<V>();
    const auto* x = reinterpret_cast<const Block*>(s.x + row * s.x_stride);
    const auto column = [&](int c) DT_LAMBDA { return std::min(first + c, s.columns - 1); };
    float shifts[kColumns] = {};
    with_registers<V, kColumns>([&](auto&& sums) DT_LAMBDA {
      for (uint64_t at = 0; at < uint64_t(s.depth); at += width) {
        const Block& block = x[at / kScaleBlock];
        const auto bytes = load_bytes(block.codes + at % kScaleBlock);
        const auto codes = [&](int c) DT_LAMBDA {
          return load_bytes(reinterpret_cast<const int8_t*>(s.weights.codes.data + column(c) * s.weights.codes.stride) +
                            at);
        };
        with_loaded<kColumns>(
            [&](int c) DT_LAMBDA { return __riscv_vwmul(codes(c), bytes, width); },
            [&](auto&& products) DT_LAMBDA {
              unroll<kColumns>([&](int c) DT_LAMBDA {
                const float* scales = line_of(s.weights.scales, column(c)) + (at >> s.block_bits);
                const V floats = __riscv_vfwcvt_f(products[c], width);
                if constexpr (InHalves) {
                  sums[c] = __riscv_vcreate_v_f32m2_f32m4(
                      fma(__riscv_vget_f32m2(floats, 0), scales[0] * block.scale, __riscv_vget_f32m2(sums[c], 0)),
                      fma(__riscv_vget_f32m2(floats, 1), scales[1] * block.scale, __riscv_vget_f32m2(sums[c], 1)));
                } else {
                  sums[c] = fma(floats, scales[0] * block.scale, sums[c]);
                }
              });
            });
      }
      for (int64_t i = 0; kHasOffsets && i < s.depth / kScaleBlock; ++i) {
        unroll<kColumns>([&](int c) DT_LAMBDA {
          shifts[c] = __builtin_fmaf(line_of(s.weights.offsets, column(c))[i * kScaleBlock >> s.block_bits], x[i].total,
                                     shifts[c]);
        });
      }
      float* to = reinterpret_cast<float*>(s.sums) + row * s.sums_stride + first;
      unroll<kColumns>([&](int c) DT_LAMBDA {
        if (first + c < s.columns) to[c] += reduce_add(sums[c]) + shifts[c];
      });
    });
  }

  static void run(const Stream& given) noexcept {
    const Stream s = given;
    for (int64_t first = 0; first < s.columns; first += kColumns) {
      for (int64_t row = 0; row < s.rows; ++row) dot_columns(s, row, first);
    }
  }
};

// It takes one row. With more, converting each weight once for them all costs less.
template <Format Which, bool InHalves>
void add_byte_stream(W4A8Kernels& to) {
  using Reader = ByteStream<Which, InHalves>;
  const int64_t width = lanes<typename Reader::V>();
  if (width > kScaleBlock) return;
  StreamKernel kernel{Which, Type::s8, true, 1, Reader::run, kScaleBlock, kBlockWords};
  kernel.prepare_blocks = Reader::prepare;
  kernel.least_block = Reader::kHasOffsets ? kScaleBlock : InHalves ? width / 2 : width;
  to.streams.push_back(kernel);
}

inline void add_byte_streams(W4A8Kernels& to) {
  add_byte_stream<Format::scaled_s8, false>(to);
  add_byte_stream<Format::scaled_s8, true>(to);
  add_byte_stream<Format::offset_s8, false>(to);
}

}  // namespace dt::DT_ISA
