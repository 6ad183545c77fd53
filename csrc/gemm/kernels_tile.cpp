// The micro-kernel for many rows, in each format and in each shape that fills the registers.
#include "gemm/kernels.h"
#include "gemm/products.h"
#include "gemm/registers.h"

namespace dt::DT_ISA {
namespace {

[[maybe_unused]] DT_INLINE void advance(Lookahead& ahead) {
  for (int64_t i = 0; i < ahead.rate && ahead.lines > 0; ++i) {
    prefetch(ahead.line + ahead.offset);
    if ((ahead.offset += kCacheLine) >= ahead.bytes) ahead.offset = 0, ahead.line += ahead.stride, --ahead.lines;
  }
}

// A row of the tile is Count vectors, each a group of L registers.
template <class Product, int Height, int Count, int L>
void multiply(const Word* strip_words, int64_t strip_stride, const Word* panel_words, int64_t depth, Word* sum_words,
              int64_t stride, bool fresh, Lookahead& lookahead) noexcept {
  using Scalar = typename Product::Scalar;
  using V = typename Product::template Vector<L>;
  const auto *strip = reinterpret_cast<const Scalar*>(strip_words), *end = strip + depth;
  const int64_t apart = kAnyStripStride ? strip_stride : kStripStride;
  const auto* panel = reinterpret_cast<const Scalar*>(panel_words);
  const auto place = [&](int i) DT_LAMBDA {
    return reinterpret_cast<Scalar*>(sum_words) + i / Count * stride + i % Count * lanes<V>();
  };
  Lookahead ahead = lookahead;
  with_registers<V, Height * Count>([&](auto&& sums) DT_LAMBDA {
    do {
      if constexpr (kPrefetches) advance(ahead);
      unroll<kDepthStep>([&](int p) DT_LAMBDA {
        with_registers<V, Count>([&](auto&& line) DT_LAMBDA {
          unroll<Count>([&](int j) DT_LAMBDA { line[j] = load<V>(panel + j * lanes<V>()); });
          unroll<Height * Count>([&](int i) DT_LAMBDA {
            sums[i] = Product::add_product(sums[i], strip[i / Count * apart + p], line[i % Count]);
          });
        });
        panel += Count * lanes<V>();
      });
    } while ((strip += kDepthStep) < end);
    if (!fresh) unroll<Height * Count>([&](int i) DT_LAMBDA { sums[i] = add(sums[i], load<V>(place(i))); });
    unroll<Height * Count>([&](int i) DT_LAMBDA { store(place(i), sums[i]); });
  });
  if constexpr (kPrefetches) lookahead = ahead;
}

template <class Product, int Registers, int... Heights>
void add_tiles(std::vector<Tile>& tiles) {
#if DT_RVV
  constexpr int kCount = 1, kGroup = Registers;
#else
  constexpr int kCount = Registers, kGroup = 1;
#endif
  (tiles.push_back({Heights, Registers * lanes<Floats<1>>(), multiply<Product, Heights, kCount, kGroup>}), ...);
}

template <class Product>
std::vector<Tile> tiles() {
  std::vector<Tile> all;
#if DT_AVX512
  add_tiles<Product, 1, 12>(all), add_tiles<Product, 2, 12>(all), add_tiles<Product, 3, 8>(all);
  add_tiles<Product, 4, 2, 4, 6>(all);
#elif DT_RVV
  add_tiles<Product, 1, 12>(all), add_tiles<Product, 2, 12>(all), add_tiles<Product, 4, 2, 4, 6>(all);
#elif defined(__riscv)
  add_tiles<Product, 1, 2, 4>(all);  // Each lane takes a scalar register.
#else
  add_tiles<Product, 1, 12>(all), add_tiles<Product, 2, 2, 4, 6>(all);
#endif
  return all;
}

template <class Element>
void zip(Lines from, int64_t depth, int64_t count, Word* to, int64_t to_stride) noexcept {
  using V = Ints<4>;
  constexpr int kJoined = sizeof(Word) / sizeof(Element);
  for (int64_t p = 0; p < depth; ++p, to += to_stride) {
    const Element* lines[kJoined];
    unroll<kJoined>([&](int i) DT_LAMBDA { lines[i] = reinterpret_cast<const Element*>(from[p * kJoined + i]); });
    for_each_vector<V>(count,
                       [&](int64_t j, auto n) DT_LAMBDA { store_padded(to + j, load_joined<V>(lines, j, n), n); });
  }
}

template <class Product>
const Format* format() {
  static const Format kFormat{Product::kElement, Product::kWeightElement, tiles<Product>(),
                              zip<typename Product::Element>};
  return &kFormat;
}

const Format* find(Type element) {
#if DT_AVX512
  static const bool has_pairs = BF16Pairs::pays(), has_quads = ByteQuads::pays();
  if (element == Type::bf16 && has_pairs) return format<BF16Pairs>();
  if (element == Type::s8 && has_quads) return format<ByteQuads>();
#endif
  return element == Type::f32 ? format<Singles>() : element == Type::s32 ? format<Integers>() : nullptr;
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(TileKernels, {DT_ISA::find})
}
