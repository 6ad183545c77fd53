// The micro-kernel for many rows, for each product and in each shape that fills the registers.
#include "base/isa.h"
#include "gemm/arch.h"

namespace dt::DT_ISA {
namespace {

// The words of K in one turn of the loop.
constexpr int kDepthStep = 4;

// A row of the tile is Count vectors, each a group of L registers.
template <class Product, int Height, int Count, int L>
void multiply(const Word* strip_words, [[maybe_unused]] int64_t strip_stride, const Word* panel_words, int64_t depth,
              Word* sum_words, int64_t stride, bool fresh, Lookahead& lookahead) noexcept {
  using Scalar = typename Product::Scalar;
  using V = typename Product::template Vector<L>;
  const auto* strip = reinterpret_cast<const Scalar*>(strip_words);
  const auto* panel = reinterpret_cast<const typename Product::PanelElement*>(panel_words);
  const auto place = [&](int i) DT_LAMBDA {
    return reinterpret_cast<Scalar*>(sum_words) + i / Count * stride + i % Count * lanes<V>();
  };
  Lookahead ahead = lookahead;
  with_registers<V, Height * Count>([&](auto&& sums) DT_LAMBDA {
    if constexpr (kIsScheduledByHand<Height, L>) {
      add_steps_by_hand(strip, panel, depth, sums);
    } else {
      const Scalar* end = strip + depth;
      const int64_t apart = kAnyStripStride ? strip_stride : kStripStride;
      do {
        advance(ahead);
        unroll<kDepthStep>([&](int p) DT_LAMBDA {
          with_loaded<Count>([&](int j) DT_LAMBDA { return Product::template load_panel<V>(panel + j * lanes<V>()); },
                             [&](auto&& line) DT_LAMBDA {
                               unroll<Height * Count>([&](int i) DT_LAMBDA {
                                 sums[i] = Product::add_product(sums[i], strip[i / Count * apart + p], line[i % Count]);
                               });
                             });
          panel += Count * lanes<V>();
        });
      } while ((strip += kDepthStep) < end);
    }
    if (!fresh) unroll<Height * Count>([&](int i) DT_LAMBDA { sums[i] = add(sums[i], load<V>(place(i))); });
    unroll<Height * Count>([&](int i) DT_LAMBDA { store(place(i), sums[i]); });
  });
  if constexpr (kPrefetches) lookahead = ahead;
}

template <class Product, int Width, int... Heights>
void add_tiles(std::vector<Tile>& tiles, TileShapes<Width, Heights...>) {
  constexpr int kGroup = tile_group(Width);
  (tiles.push_back({Heights, Width * lanes<Floats<1>>(), multiply<Product, Heights, Width / kGroup, kGroup>}), ...);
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

template <class Product, class... Shapes>
TileSet tile_set(TypeList<Shapes...>) {
  using Element = typename Product::Element;
  constexpr int64_t kStepElements = kDepthStep * sizeof(Word) / sizeof(Element);
  TileSet tiles{Product::kElement, Product::kWeightElement, {}, kStepElements, kDepthStep, kMaxDepth / kDepthStep};
  (add_tiles<Product>(tiles.shapes, Shapes{}), ...);
  tiles.takes_any_stride = kAnyStripStride;
  tiles.zip = zip<Element>;
  tiles.narrow_panel = Product::narrow_panel;
  tiles.compensate = Product::compensate;
  return tiles;
}

template <class... Dots, class... Matrices>
TileKernels tile_kernels(TypeList<Dots...>, TypeList<Matrices...>) {
  TileKernels all{tile_set<F32Product>(Tiles{}), tile_set<IntegerProduct>(Tiles{}), {}, {}};
  [[maybe_unused]] const auto add_if_it_pays = [&](auto dot) {
    if (dot.pays()) all.dot_products.push_back(tile_set<decltype(dot)>(Tiles{}));
  };
  [[maybe_unused]] const auto add_if_usable = [&](auto matrix) {
    if (!matrix.is_usable()) return;
    all.matrix_products.push_back(matrix.tiles());
    all.matrix_products.back().zip = zip<typename decltype(matrix)::Element>;
  };
  (add_if_it_pays(Dots{}), ...);
  (add_if_usable(Matrices{}), ...);
  return all;
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(TileKernels, DT_ISA::tile_kernels(DT_ISA::DotProducts{}, DT_ISA::MatrixProducts{}))
}
