// Products in AMX's eight registers, each of 16 rows of 16 words. One instruction multiplies 16 lines of a strip by 16
// lanes of a panel over 16 words of K, and takes both as pack.h lays them out.
//
// The instructions are spelled in assembly, so that the AVX-512 build serves the CPUs with and without them.
#pragma once

#include "base/isa.h"
#include "gemm/products.h"

namespace dt::DT_ISA::amx {

inline constexpr int kSide = 16, kRegisters = 8, kSequences = 4;

struct alignas(64) Configuration {
  uint8_t palette, first_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

inline constexpr Configuration kWholeRegisters = [] {
  Configuration whole{1, 0, {}, {}, {}};
  for (int i = 0; i < kRegisters; ++i) whole.row_bytes[i] = kSide * sizeof(Word), whole.rows[i] = kSide;
  return whole;
}();

// PyTorch configures the same threads in its own ways, so ours does not outlast a task.
inline void configure() noexcept { asm volatile("ldtilecfg %0" : : "m"(kWholeRegisters)); }
inline void release() noexcept { asm volatile("tilerelease"); }

template <int To>
DT_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(To));
}

// Strides count words.
template <int To>
DT_INLINE void load(const Word* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
}

// The same, for words that should not displace others from the first-level cache.
template <int To>
DT_INLINE void load_once(const Word* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
}

template <int From>
DT_INLINE void store(Word* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(From) : "memory");
}

template <class Element, int Sums, int Strip, int Panel>
DT_INLINE void add_product() {
  if constexpr (std::is_same_v<Element, BF16>) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Strip), "i"(Panel));
  } else {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Strip), "i"(Panel));
  }
}

// A tile of Down by Across registers of sums. Each operand is loaded just before its first use: the registers are not
// renamed, so a load waits for the last product that reads its register.
template <class Element, int Down, int Across>
void multiply(const Word* strip, int64_t strip_stride, const Word* panel, int64_t depth, Word* sums, int64_t stride,
              bool fresh, Lookahead& lookahead) noexcept {
  constexpr int kStrip = 4, kPanel = 6, kWidth = Across * kSide;
  const auto place = [&](int i) DT_LAMBDA { return sums + i / Across * kSide * stride + i % Across * kSide; };
  unroll<Down * Across>([&](auto i) DT_LAMBDA { fresh ? clear<i>() : load_once<i>(place(i), stride); });
  Lookahead ahead = lookahead;
  for (const Word* end = strip + depth; strip < end; strip += kSide, panel += kSide * kWidth) {
    unroll<Down * Across>([&](auto i) DT_LAMBDA {
      constexpr int kRow = i / Across, kColumn = i % Across;
      if constexpr (kColumn == 0) load<kStrip + kRow>(strip + kRow * kSide * strip_stride, strip_stride);
      if constexpr (kRow == 0) load_once<kPanel + kColumn>(panel + kColumn * kSide, kWidth);
      add_product<Element, i, kStrip + kRow, kPanel + kColumn>();
    });
    advance<kSequences>(ahead);
  }
  unroll<Down * Across>([&](auto i) DT_LAMBDA { store<i>(place(i), stride); });
  lookahead = ahead;
}

// With bf16, subnormal inputs and sums count as zero.
template <class ElementType, Type Which>
struct Product {
  using Element = ElementType;

  // Decoding to bf16 takes AVX-512's conversion.
  static bool is_usable() {
    return cpu_has("amx_tile") &&
           (Which == Type::s8 ? cpu_has("amx_int8") : cpu_has("amx_bf16") && cpu_has("avx512_bf16"));
  }

  static TileSet tiles() {
    static constexpr MatrixUnit kUnit{"AMX", 5, kSequences, configure, release};
    std::vector<Tile> shapes{{kSide, kSide, multiply<Element, 1, 1>},
                             {2 * kSide, kSide, multiply<Element, 2, 1>},
                             {kSide, 2 * kSide, multiply<Element, 1, 2>},
                             {2 * kSide, 2 * kSide, multiply<Element, 2, 2>}};
    TileSet set{Which, Which, std::move(shapes), kSide * sizeof(Word) / sizeof(Element), kSide, kMaxDepth / kSide};
    set.takes_any_stride = true;
    set.strip_lines = 2 * kSide;
    set.panel_depth = kMaxDepth;
    set.unit = &kUnit;
    return set;
  }
};

}  // namespace dt::DT_ISA::amx
