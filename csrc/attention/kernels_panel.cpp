#include <algorithm>
#include <cstring>

#include "attention/panel.h"
#include "base/isa.h"
#include "chain/math.h"
#include "gemm/arch.h"

namespace dt::DT_ISA {
namespace {

// A tile is kHeight lines of kVectors vectors. With its operands it fills RVV's registers, and AVX2's.
using V = Floats<4>;
using I = Ints<4>;
constexpr int kHeight = 6;
#if DT_RVV
constexpr int kVectors = 1, kUnrolled = 2;  // A longer turn loads more lines at once than there are registers.
#else
constexpr int kVectors = 2, kUnrolled = 4;
#endif

#if DT_AVX512
using Pairs = BF16Pairs;
#else
struct Pairs : F32Product {
  static bool pays() { return false; }
};
#endif
constexpr bool kHasPairs = Pairs::kElement == Type::bf16;

constexpr float kLowest = std::numeric_limits<float>::lowest();
// A weight below 2^kFaintest counts as zero. It could not show in a sum, and subnormal ones are slow on x86.
constexpr float kFaintest = -100;
// Stands for the weight of a hidden key, where that has to be told from one that is too faint.
constexpr float kHiddenWeight = -1;

DT_INLINE int64_t width() { return kVectors * lanes<V>(); }

// body(i) for each vector of a line, with i its first lane.
template <class Body>
DT_INLINE void across_line(Body body) {
  unroll<kVectors>([&](int v) DT_LAMBDA { body(v * lanes<V>()); });
}

// 2^x, for x up to 0. It is exact at 0, so a block that leaves a query's top alone leaves its sums alone too.
DT_INLINE V weight_of(V x) {
  constexpr float kBiasedRounder = 0x1.8p23f + 127;
  const V rounded = add(x, kBiasedRounder), rest = sub(x, sub(rounded, kBiasedRounder));
  const V near_one = polynomial(rest, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f);
  return select(lt(x, kFaintest), 0.0f, mul(near_one, as_floats(shift_left(as_ints(rounded), 23))));
}

// Adds scalars[i * apart + p * step] * lines[p] to line i of `sums`, for each p below `depth` in order.
template <class Product, int Height, bool Guarded, class Sums>
DT_INLINE void multiply(Sums&& sums, const float* scalars, int64_t apart, int64_t step, const float* lines,
                        int64_t depth) {
#pragma GCC unroll kUnrolled
  for (; depth > 0; --depth, scalars += step, lines += width()) {
    with_loaded<kVectors>([&](int v) DT_LAMBDA { return load<V>(lines + v * lanes<V>()); },
                          [&](auto&& line) DT_LAMBDA {
                            unroll<Height * kVectors>([&](int i) DT_LAMBDA {
                              const V more =
                                  Product::add_product(sums[i], scalars[i / kVectors * apart], line[i % kVectors]);
                              sums[i] = Guarded ? select(lt(line[i % kVectors], 0.0f), sums[i], more) : more;
                            });
                          });
  }
}

// tile(height, first) for tiles that cover `count` lines, each as high as can be.
template <int Height, class Tile>
DT_INLINE void for_each_tile(int64_t count, Tile tile, int64_t first = 0) {
  for (; first + Height <= count; first += Height) tile(std::integral_constant<int, Height>{}, first);
  if constexpr (Height > 1) for_each_tile<Height == kHeight ? 4 : Height / 2>(count, tile, first);
}

// Queries in pairs cannot take the scale without rounding, so their scores do.
template <class Product>
void score(const QueryPanel& panel, const KeyBlock& block, float* scores) {
  for_each_tile<kHeight>(block.count, [&](auto height, int64_t key) DT_LAMBDA {
    constexpr int kLines = decltype(height)::value;
    with_registers<V, kLines * kVectors>([&](auto&& sums) DT_LAMBDA {
      const float* keys = block.keys + key * kSlabWords;
      for (int64_t word = 0; word < panel.words; word += kSlabWords, keys += kSlabFloats) {
        multiply<Product, kLines, false>(sums, keys, kSlabWords, 1, panel.queries + word * width(),
                                         std::min(kSlabWords, panel.words - word));
      }
      if constexpr (Product::kElement == Type::bf16) {
        unroll<kLines * kVectors>([&](int i) DT_LAMBDA { sums[i] = mul(sums[i], panel.scale * kLog2E); });
      }
      unroll<kLines * kVectors>([&](int i) DT_LAMBDA { store(scores + key * width() + i * lanes<V>(), sums[i]); });
    });
  });
}

// Puts `marker` in the entries of `lines` whose query does not see their key.
void hide(const QueryPanel& panel, const KeyBlock& block, float* lines, float marker) {
  const int64_t first = block.first, end = first + block.count;
  const auto hide_outside_ranges = [&](int64_t from, int64_t to) DT_LAMBDA {
    across_line([&](int64_t i) DT_LAMBDA {
      const I begins = load<I>(panel.begins + i), ends = load<I>(panel.ends + i);
      for (int64_t key = from; key < to; ++key) {
        float* at = lines + (key - first) * width() + i;
        store(at, select(either(gt(begins, key), le(ends, key)), marker, load<V>(at)));
      }
    });
  };
  hide_outside_ranges(first, std::min(end, panel.of_all.begin));
  hide_outside_ranges(std::max({first, panel.of_all.begin, panel.of_all.end}), end);
  if (!panel.has_masks) return;
  for (int64_t lane = 0; lane < width(); ++lane) {
    if (!panel.masks[lane] || !std::memchr(panel.masks[lane] + first, 0, block.count)) continue;
    const char* seen = panel.masks[lane] + first;
    float *at = lines + lane, unused;
    for (int64_t key = 0; key < block.count; ++key, at += width()) {
      float* const places[] = {at, &unused};  // A branch on the mask could not be predicted.
      *places[seen[key] != 0] = marker;
    }
  }
}

// Turns scores into weights, under the new tops. `fades` gets the factors that bring earlier sums under them too.
void weigh(const QueryPanel& panel, float* scores, int64_t count, float* fades) {
  across_line([&](int64_t i) DT_LAMBDA {
    float *const first = scores + i, *const end = first + count * width();
    V top = load<V>(panel.tops + i);
    for (const float* at = first; at != end; at += width()) top = max(load<V>(at), top);
    const V fade = weight_of(sub(load<V>(panel.tops + i), top));
    store(fades + i, fade);
    store(panel.tops + i, top);
    V total = splat<V>(0);
    for (float* at = first; at != end; at += width()) {
      const V weight = weight_of(sub(load<V>(at), top));
      store(at, weight);
      total = add(total, weight);
    }
    store(panel.totals + i, fma(load<V>(panel.totals + i), load<V>(fades + i), total));
  });
}

template <bool Guarded>
void mix(const QueryPanel& panel, const KeyBlock& block, const float* weights, const float* fades) {
  for_each_tile<Guarded ? 2 : kHeight>(panel.value_channels, [&](auto height, int64_t channel) DT_LAMBDA {
    constexpr int kLines = decltype(height)::value;
    float* lines = panel.sums + channel * width();
    with_registers<V, kLines * kVectors>([&](auto&& sums) DT_LAMBDA {
      multiply<F32Product, kLines, Guarded>(sums, block.values + channel, 1, block.value_stride, weights, block.count);
      unroll<kLines * kVectors>([&](int i) DT_LAMBDA {
        float* at = lines + i * lanes<V>();
        store(at, fma(load<V>(at), load<V>(fades + i % kVectors * lanes<V>()), sums[i]));
      });
    });
  });
}

void start(const QueryPanel& panel) noexcept {
  const float factor = panel.scale * kLog2E;
  for (int64_t i = 0; !panel.in_pairs && i < panel.words * width(); i += lanes<V>()) {
    store(panel.queries + i, mul(load<V>(panel.queries + i), factor));
  }
  for (int64_t i = 0; i < panel.value_channels * width(); i += lanes<V>()) store(panel.sums + i, splat<V>(0));
  across_line([&](int64_t i) DT_LAMBDA {
    const V sink = mul(load<V>(panel.tops + i), kLog2E), top = max(sink, kLowest);
    store(panel.tops + i, top);
    store(panel.totals + i, weight_of(sub(sink, top)));
  });
}

void add_block(const QueryPanel& panel, const KeyBlock& block, float* scores, bool guarded) noexcept {
  float* fades = scores + kBlockKeys * width();
  if (kHasPairs && panel.in_pairs) {
    score<Pairs>(panel, block, scores);
  } else {
    score<F32Product>(panel, block, scores);
  }
  hide(panel, block, scores, -kInfinity);
  weigh(panel, scores, block.count, fades);
  if (!guarded) return mix<false>(panel, block, scores, fades);
  hide(panel, block, scores, kHiddenWeight);
  mix<true>(panel, block, scores, fades);
}

bool finish(const QueryPanel& panel) noexcept {
  V zeros_if_finite = splat<V>(0);
  across_line([&](int64_t i) DT_LAMBDA {
    const V total = load<V>(panel.totals + i), inverse = select(eq(total, 0.0f), 0.0f, div(1.0f, total));
    for (int64_t channel = 0; channel < panel.value_channels; ++channel) {
      float* at = panel.sums + channel * width() + i;
      const V result = add(mul(load<V>(at), inverse), 0.0f);  // Hidden values may have left their sign on a zero.
      store(at, result);
      zeros_if_finite = fma(result, 0.0f, zeros_if_finite);
    }
  });
  return reduce_add(zeros_if_finite) == 0;
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(PanelKernels,
                  {DT_ISA::width(), DT_ISA::Pairs::pays(), DT_ISA::start, DT_ISA::add_block, DT_ISA::finish})
}
