// The products' part of RVV. gemm/arch.h says what each name is for.
#pragma once

#include "gemm/arch/tile_rvv.h"
#include "gemm/codes.h"

#if defined(__riscv_zvfh)
#include "gemm/arch/e4m3_rvv.h"
#endif

namespace dt::DT_ISA {

using Tiles = TypeList<TileShapes<1, 12>, TileShapes<2, 12>, TileShapes<4, 2, 4, 6>>;
constexpr int tile_group(int registers) { return registers; }
inline constexpr bool kAnyStripStride = false;
inline constexpr int kStreamSums = 4, kMostUnscaledRows = 1;
using StreamRows = std::integer_sequence<int, 1, 2, 4>;
using ByteRuns = TypeList<ByteRun<1, 4>, ByteRun<1, 2>>;
using DotProducts = TypeList<>;
using MatrixProducts = TypeList<>;
#if defined(__riscv_zvfh)
using OneRowReaders = TypeList<E4M3Runs>;
#else
using OneRowReaders = TypeList<>;
#endif
using AxpyProducts = TypeList<>;

// Bytes are packed as s32, and the panel is then narrowed to s16 for widening multiply-adds. That halves its loads.
struct IntegerProduct : ProductOf<int32_t> {
  using Element = int32_t;
  using PanelElement = int16_t;
  static constexpr Type kElement = Type::s32, kWeightElement = kElement;

  static void narrow_panel(Word* panel, int64_t words) noexcept {
    for_each_vector<Ints<8>>(words, [&](int64_t j, auto n) DT_LAMBDA {
      store(reinterpret_cast<int16_t*>(panel) + j, load<Ints<8>>(panel + j, n), n);
    });
  }

  template <class V>
  static DT_INLINE auto load_panel(const int16_t* p) {
    if constexpr (std::is_same_v<V, Ints<1>>) return __riscv_vle16_v_i16mf2(p, lanes<V>());
    if constexpr (std::is_same_v<V, Ints<2>>) return __riscv_vle16_v_i16m1(p, lanes<V>());
    if constexpr (std::is_same_v<V, Ints<4>>) return __riscv_vle16_v_i16m2(p, lanes<V>());
  }

  template <class V, class Halves>
  static DT_INLINE V add_product(V sums, int32_t weight, Halves x) {
    return __riscv_vwmacc(sums, static_cast<int16_t>(weight), x, lanes<V>());
  }
};

template <class V>
DT_INLINE int32_t reduce_max(V a) {
  return __riscv_vmv_x(__riscv_vredmax(a, splat<Ints<1>>(INT32_MIN), lanes<V>()));
}

template <class Count>
DT_INLINE void store_pairs(float* to, Floats<2> even, Floats<2> odd, Count n) {
  __riscv_vsseg2e32(to, __riscv_vcreate_v_f32m2x2(even, odd), length<Floats<2>>(n));
}

// Boards run segments of more than four fields an element at a time.
inline void transpose(Lines from, int64_t lines, int64_t count, Word* to, int64_t to_stride) noexcept {
  using V = Ints<2>;
  int64_t i = 0;
  for (; i + 4 <= lines; i += 4) {
    const Word* four[4];
    unroll<4>([&](auto r) DT_LAMBDA { four[r] = reinterpret_cast<const Word*>(from[i + r]); });
    for_each_vector<V>(count, [&](int64_t j, auto n) DT_LAMBDA {
      const auto segments = __riscv_vcreate_v_i32m2x4(load<V>(four[0] + j, n), load<V>(four[1] + j, n),
                                                      load<V>(four[2] + j, n), load<V>(four[3] + j, n));
      __riscv_vssseg4e32(to + j * to_stride + i, to_stride * sizeof(Word), segments, length<V>(n));
    });
  }
  for (; i < lines; ++i) {
    copy_strided(reinterpret_cast<const uint32_t*>(from[i]), 1, reinterpret_cast<uint32_t*>(to + i), to_stride, count);
  }
}

template <class Code, int I, class Words>
DT_INLINE auto nibble(Words words) {
  if constexpr (std::is_same_v<Code, F4>) {
    // At the foot of f32's range the subnormal codes are subnormal too. RISC-V has no mode that flushes those.
    const Words spread = shift_right_signed(I == 7 ? words : shift_left(words, 28 - 4 * I), 6);
    return mul(as_floats(bit_and(spread, int32_t(0x81c00000))), 0x1p126f);
  } else {
    return integer_nibble<Code, I>(words);
  }
}

// A gather takes time by the square of its registers, so it comes before the widening.
template <class V, class T, class Count>
DT_INLINE V load_fourfold(const T* entries, Count n) {
  const auto* bits = reinterpret_cast<const BitsOf<T>*>(entries);
  const size_t count = length<V>(n);
  const auto indices = __riscv_vsrl(__riscv_vid_v_u16m2(lanes<V>()), 2, lanes<V>());
  IntsLike<V> widened;
  if constexpr (sizeof(T) == 1) {
    const auto repeated = __riscv_vrgatherei16(__riscv_vle8_v_u8m1(bits, count / 4), indices, count);
    widened = GroupOf<V>::as_ints(__riscv_vzext_vf4(repeated, count));
  } else {
    const auto repeated = __riscv_vrgather(__riscv_vle16_v_u16m2(bits, count / 4), indices, count);
    widened = GroupOf<V>::as_ints(__riscv_vzext_vf2(repeated, count));
  }
  if constexpr (!kIsAll<Count>) widened = keep_first(widened, n);
  if constexpr (std::is_integral_v<T>) return to_floats(widened);
  if constexpr (!std::is_integral_v<T>) return Codec<T>::decode(widened);
}

// For the same reason it gathers a register at a time.
template <class V, class Count>
DT_INLINE V load_shared(const float* entries, int64_t at, int bits, [[maybe_unused]] Count n) {
  const int64_t width = lanes<Floats<1>>();
  const auto indices = __riscv_vsrl(__riscv_vid_v_u32m1(width), bits, width);
  const auto part = [&](int64_t first) DT_LAMBDA {
    if constexpr (!kIsAll<Count>) first = first < n ? first : 0;
    const int64_t count = kIsAll<Count> ? width : std::min<int64_t>(width, length<V>(n) - first);
    return __riscv_vrgather(load<Floats<1>>(entries + ((at + first) >> bits), ((count - 1) >> bits) + 1), indices,
                            width);
  };
  V shared;
  if constexpr (std::is_same_v<V, Floats<2>>) {
    shared = __riscv_vcreate_v_f32m1_f32m2(part(0), part(width));
  } else {
    shared = __riscv_vcreate_v_f32m1_f32m4(part(0), part(width), part(2 * width), part(3 * width));
  }
  if constexpr (!kIsAll<Count>) shared = keep_first(shared, n);
  return shared;
}

template <class Code, int I>
inline constexpr float kWeightFactor = std::is_same_v<Code, U4> ? kPlaceValue<I> : 1;

template <class V, class Code, class Count, class Visit>
DT_INLINE void for_each_weight(const Word* at, [[maybe_unused]] const uint8_t* zero_points, Count n, Visit visit) {
  // Loaded as bytes, since some boards fault on a wider element that is not aligned.
  const auto bytes = __riscv_vle8_v_i8m4(reinterpret_cast<const int8_t*>(at), sizeof(Word) * length<V>(n));
  const IntsLike<V> words = __riscv_vreinterpret_i32m4(bytes);
  if constexpr (std::is_same_v<Code, U4>) {
    const V zeros = load_fourfold<V>(zero_points, n);
    unroll<8>([&](auto i) DT_LAMBDA { visit(i, centered_in_place<i>(words, zeros)); });
  } else {
    unroll<8>([&](auto i) DT_LAMBDA { visit(i, nibble<Code, i>(words)); });
  }
}

// The reader of scaled bytes whose blocks fill half a vector, as Q6_K's do at VLEN 256. Narrower vectors would leave an
// in-order core waiting between the steps.
struct BytesInHalves {
  using Product = F32Product;
  using Unit = int8_t;
  static constexpr Format kFormat = Format::scaled_s8;
  static constexpr int kElements = 1, kParts = 1, kBlocks = 2;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Unit* units, int64_t at, Count n, X x, Sum sum) {
    const float* scales = line_of(s.weights.scales, column);
    const int64_t last = at + length<V>(n) - 1;
    const V codes = load_or_zeros<V>(units, n);
    const V weights = __riscv_vcreate_v_f32m2_f32m4(mul(__riscv_vget_f32m2(codes, 0), scales[at >> s.block_bits]),
                                                    mul(__riscv_vget_f32m2(codes, 1), scales[last >> s.block_bits]));
    unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, 0), sum(row)); });
  }
};

using DotReaders = TypeList<BytesInHalves>;

}  // namespace dt::DT_ISA
