// The kernels for few rows, and the table from the weights' format to the kernel that reads it.
#include <algorithm>

#include "base/isa.h"
#include "gemm/dot.h"
#include "gemm/readers.h"

namespace dt::DT_ISA {
namespace {

// Adds the products of Depth words of K, which are `apart` from the k-th on. The next call's words are `step` further.
template <class Product, class T, int Depth>
DT_INLINE void add_lines(const Stream& s, int64_t k, int64_t apart, int64_t step) {
  using V = Floats<kStreamGroup>;
  constexpr int kJoined = sizeof(Word) / sizeof(typename Product::Element), kLines = Depth * kJoined;
  const T* lines[kLines];
  unroll<kLines>([&](int p) DT_LAMBDA {
    lines[p] = reinterpret_cast<const T*>(s.weights.codes[(k + p / kJoined * apart) * kJoined + p % kJoined]);
  });
  const int64_t ahead = round_up(ceil_div(kAheadBytes, s.columns * sizeof(T)), step * kJoined) * s.weights.codes.stride;
  for_each_vector<V>(s.columns, [&](int64_t j, auto n) DT_LAMBDA {
    unroll<kLines>([&](int p) DT_LAMBDA {
      prefetch_lines(reinterpret_cast<const char*>(lines[p]), j * sizeof(T), lanes<V>() * sizeof(T), ahead);
    });
    with_registers<V, Depth>([&](auto&& weights) DT_LAMBDA {
      unroll<Depth>([&](int p) DT_LAMBDA {
        if constexpr (kJoined == 1) weights[p] = load<V>(lines[p] + j, n);
        if constexpr (kJoined > 1) weights[p] = as_floats(load_joined<IntsLike<V>>(lines + p * kJoined, j, n));
      });
      const auto* x = reinterpret_cast<const float*>(s.x) + k;
      auto* sums = reinterpret_cast<float*>(s.sums) + j;
      for (int64_t row = 0; row < s.rows; ++row, x += s.x_stride, sums += s.sums_stride) {
        V sum = load<V>(sums, n);
        unroll<Depth>([&](int p) DT_LAMBDA { sum = Product::add_product(sum, x[p * apart], weights[p]); });
        store(sums, sum, n);
      }
    });
  });
}

template <class Product, class T>
void axpy(const Stream& given) noexcept {
  constexpr int kDepth = std::min(kStreamSums, 8);
  const Stream s = given;
  const int64_t words = s.depth * sizeof(typename Product::Element) / sizeof(Word);
  int64_t k = 0;
  if (s.rows <= 2) {  // Memory sets the pace. With more rows, it is the loads and stores of the sums.
    constexpr int kFew = kSequences * sizeof(typename Product::Element) / sizeof(Word);
    for (; k < words / kFew; ++k) add_lines<Product, T, kFew>(s, k, words / kFew, 1);
    k *= kFew;
  }
  for (; k + kDepth <= words; k += kDepth) add_lines<Product, T, kDepth>(s, k, 1, kDepth);
  for (; k < words; ++k) add_lines<Product, T, 1>(s, k, 1, 1);
}

using Table = std::vector<StreamKernel>;

// The tallest kernel of a reader takes up to this many rows, in several passes.
constexpr int kMostRows = 8;

template <class Reader, int Rows, int... Taller>
void add_dots(Table& table, std::integer_sequence<int, Rows, Taller...>) {
  using V = StreamVector<Reader>;
  constexpr bool kIsGeneral = is_general(Reader::kFormat);
  // Decoding takes registers too.
  constexpr int kTallest = kReadsNibbles<Reader> || kIsGeneral ? std::min(kStreamSums / 2, 4) : kStreamSums;
  constexpr bool kIsLast = sizeof...(Taller) == 0 || Rows >= kTallest;
  constexpr int kRows = kIsLast ? std::max(Rows, kMostRows) : Rows;
  StreamKernel kernel{Reader::kFormat, Reader::Product::kElement, true,
                      kRows,           dots<Reader, Rows>,        Reader::kElements * lanes<V>()};
  if constexpr (kReadsNibbles<Reader>) {
    kernel.prepared_words = Reader::kParts * lanes<V>();
    kernel.prepare_floats = Reader::template prepare<V>;
    if (kIsGeneral) kernel.alignment = sizeof(Word);  // Some RISC-V boards load only words that are aligned.
  } else if constexpr (kIsGeneral) {
    kernel.least_block = kernel.run_elements / Reader::kBlocks;
  }
  const auto is_slower = [&](const StreamKernel& other) { return other.least_block < kernel.least_block; };
  table.insert(std::find_if(table.begin(), table.end(), is_slower), kernel);
  if constexpr (!kIsLast) add_dots<Reader>(table, std::integer_sequence<int, Taller...>{});
}

template <class... Readers>
Table one_row_dots(TypeList<Readers...>) {
  [[maybe_unused]] const auto kernel_of = [](auto reader) {
    using Reader = decltype(reader);
    const int64_t run = Reader::kElements * lanes<StreamVector<Reader>>();
    StreamKernel kernel{Reader::kFormat, Type::f32, true, 1, dots<Reader, 1>, run, 0, Reader::prepare};
    if (kernel.prepare_floats) kernel.prepared_words = run;
    kernel.least_block = run, kernel.depth_grain = Reader::kElements;
    return kernel;
  };
  return {kernel_of(Readers{})...};
}

template <class Code, Format Which, class... Runs>
void add_byte_dots(Table& table, TypeList<Runs...>) {
  (add_dots<ByteBlocks<Code, Which, Runs>>(table, StreamRows{}), ...);
  add_dots<ByteBlocks<Code, Which, AnyByteRun>>(table, StreamRows{});
}

template <class Product, class T>
void add_axpy(Table& table, Format format) {
  constexpr int64_t kWordElements = sizeof(Word) / sizeof(typename Product::Element);
  table.push_back({format, Product::kElement, false, kStreamSums, axpy<Product, T>, kWordElements});
}

template <class... Plain, class... Readers, class... Products>
Table table_of(TypeList<Plain...>, TypeList<Readers...>, TypeList<Products...>) {
  Table table = one_row_dots(OneRowReaders{});
  (add_dots<Plain>(table, StreamRows{}), ...);
  (add_axpy<F32Product, typename Plain::Unit>(table, Plain::kFormat), ...);
  ((Readers::Product::pays() ? add_dots<Readers>(table, StreamRows{}) : void()), ...);
  add_dots<NibblesAsF32<U4>>(table, StreamRows{});
  add_dots<NibblesAsF32<F4>>(table, StreamRows{});
  add_dots<NibbleBlocks<U4, Format::scaled_u4>>(table, StreamRows{});
  add_dots<NibbleBlocks<U4, Format::offset_u4>>(table, StreamRows{});
  add_dots<NibbleBlocks<F4, Format::scaled_f4>>(table, StreamRows{});
  add_byte_dots<int8_t, Format::scaled_s8>(table, ByteRuns{});
  add_byte_dots<int8_t, Format::centered_s8>(table, ByteRuns{});
  add_byte_dots<int8_t, Format::offset_s8>(table, ByteRuns{});
  add_byte_dots<E4M3, Format::scaled_e4m3>(table, ByteRuns{});
  (add_axpy<Products, typename Products::Element>(table, plain_format(Products::kElement)), ...);
  return table;
}

using PlainReaders =
    TypeList<Widened<float, Type::f32>, Widened<BF16, Type::bf16>, Widened<F16, Type::f16>, Widened<int8_t, Type::s8>>;

Table streams() { return table_of(PlainReaders{}, DotReaders{}, AxpyProducts{}); }

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(StreamKernels, {DT_ISA::streams()})
}
