// Runs products on the portable kernels with no Python, for a machine whose PyTorch would take too long to emulate.
// Data are small integers, so every sum is exact. tools/compilers.sh builds and runs it.
#include <cstdio>
#include <random>
#include <vector>

#include "gemm/grouped.h"

namespace {

using namespace dt;

constexpr int kPortable = 0, kThreads = 2;
constexpr int64_t kK = 160, kN = 37;

template <class T>
std::vector<T> random_integers(int64_t count, int low, int high) {
  static std::mt19937 generator;
  std::vector<T> values(count);
  for (T& value : values) value = std::uniform_int_distribution(low, high)(generator);
  return values;
}

// Multiplies by `weights`, whose element (k, n) stands for value(k, n), in streams and in tiles.
template <class Value>
bool is_right(const char* name, const Operand& weights, Value value) {
  int64_t wrong = 0;
  for (const int32_t rows : {1, 3, 29}) {
    const auto src = random_integers<float>(rows * kK, -3, 3);
    std::vector<float> dst(rows * kN);
    GroupedGemm product{};
    product.src = {{src.data(), Type::f32, 0, kK, 1}};
    product.weights = weights;
    product.offsets = {&rows, Type::s32, 0, 0, 1};
    product.dst = {dst.data(), Type::f32, 0, kN, 1};
    product.groups = 1, product.m = rows, product.k = kK, product.n = kN;
    product.run(Multiplier(kPortable), Chain(kPortable, {}), nullptr, kThreads);
    for (int64_t i = 0; i < rows * kN; ++i) {
      float sum = 0;
      for (int64_t k = 0; k < kK; ++k) sum += src[i / kN * kK + k] * value(k, i % kN);
      wrong += dst[i] != sum;
    }
  }
  std::printf("%s: %ld wrong sums\n", name, wrong);
  return wrong == 0;
}

}  // namespace

int main() {
  const auto floats = random_integers<float>(kK * kN, -3, 3);
  const Operand by_columns{{floats.data(), Type::f32, 0, kK, 1}};
  const Operand by_rows = Operand{{floats.data(), Type::f32, 0, kN, 1}}.transposed();
  bool right = is_right("f32 [N, K]", by_columns, [&](int64_t k, int64_t n) { return floats[n * kK + k]; });
  right &= is_right("f32 [K, N]", by_rows, [&](int64_t k, int64_t n) { return floats[k * kN + n]; });

  // A plain char is unsigned here, and signed on x86.
  const auto bytes = random_integers<int8_t>(kK * kN, -128, 127);
  right &=
      is_right("s8", {{bytes.data(), Type::s8, 0, kK, 1}}, [&](int64_t k, int64_t n) { return bytes[n * kK + k]; });

  constexpr int64_t kBlocks = kK / kScaleBlock;
  constexpr uint16_t kTwoInBf16 = 0x4000;
  const std::vector<uint16_t> scales(kBlocks * kN, kTwoInBf16);
  const auto zero_points = random_integers<uint8_t>(kBlocks * kN, 0, 15);
  const Operand int4{{bytes.data(), Type::u4, 0, kK, 1},
                     {scales.data(), Type::bf16, 0, kBlocks, 1, 1, kScaleBlock},
                     {zero_points.data(), Type::u8, 0, kBlocks, 1, 1, kScaleBlock}};
  right &= is_right("int4", int4, [&](int64_t k, int64_t n) {
    const int code = bytes[(n * kK + k) / 2] >> k % 2 * 4 & 15;
    return 2 * (code - zero_points[n * kBlocks + k / kScaleBlock]);
  });
  return !right;
}
