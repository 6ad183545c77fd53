#include "attention/kernels.h"

#include <algorithm>
#include <cmath>

#include "base/isa.h"
#include "chain/math.h"
#include "simd/registers.h"

namespace dt::DT_ISA {
namespace {

// Eight sums and their operands fit in RVV's registers at this grouping, and in AVX2's.
using V = Floats<2>;
using Wide = Floats<4>;

constexpr int kMostHeads = 4;
constexpr float kLowest = std::numeric_limits<float>::lowest();
// A weight below e^kFaintest counts as zero. It could not show in a sum, and subnormal ones are slow on x86.
constexpr float kFaintest = -80;

// How many slots, or vectors of channels, go with that many heads in a block of sums.
constexpr int across(int heads) { return heads == kMostHeads ? 2 : 4; }

void rotate(float* x, int64_t heads, int64_t channels, const float* cos, const float* sin, Rotation rotation) noexcept {
  const int64_t pairs = rotation.pairs, second = rotation.second;
  const bool transposed = rotation.transposed;
  const float *sin_of_i = sin + (transposed ? second : 0), *sin_of_j = sin + (transposed ? 0 : second);
  const float sign = transposed ? -1 : 1;
  for_each_vector<Wide>(pairs, [&](int64_t i, auto n) DT_LAMBDA {
    const Wide cos_i = load<Wide>(cos + i, n), cos_j = load<Wide>(cos + second + i, n);
    const Wide sin_i = mul(load<Wide>(sin_of_i + i, n), -sign), sin_j = mul(load<Wide>(sin_of_j + i, n), sign);
    for (int64_t head = 0; head < heads; ++head) {
      float *at_i = x + head * channels + i, *at_j = at_i + pairs;
      const Wide x_i = load<Wide>(at_i, n), x_j = load<Wide>(at_j, n);
      store(at_i, fma(x_i, cos_i, mul(x_j, sin_i)), n);
      store(at_j, fma(x_j, cos_j, mul(x_i, sin_j)), n);
    }
  });
}

void normalize(float* x, int64_t rows, int64_t width, const float* weight, float eps) noexcept {
  for (; rows > 0; --rows, x += width) {
    Wide squares = splat<Wide>(0);
    for_each_vector<Wide>(width, [&](int64_t i, auto n) DT_LAMBDA {
      const Wide v = load_or_zeros<Wide>(x + i, n);
      squares = fma(v, v, squares);
    });
    const float inverse = 1 / std::sqrt(reduce_add(squares) / width + eps);
    for_each_vector<Wide>(width, [&](int64_t i, auto n) DT_LAMBDA {
      store(x + i, mul(mul(load<Wide>(x + i, n), inverse), load<Wide>(weight + i, n)), n);
    });
  }
}

void clip(float* x, int64_t count, float limit) noexcept {
  for_each_vector<Wide>(
      count, [&](int64_t i, auto n) DT_LAMBDA { store(x + i, clamp(load<Wide>(x + i, n), -limit, limit), n); });
}

// Turns a head's scores into weights, and notes their top and their sum in its part.
void weigh(float* scores, int64_t count, float top, float* part) {
  V sum = splat<V>(0);
  for_each_vector<V>(count, [&](int64_t i, auto n) DT_LAMBDA {
    const V below = sub(load<V>(scores + i, n), top);
    V weights = select(lt(below, kFaintest), 0.0f, decay(at_least(below, kFaintest)));
    if constexpr (!kIsAll<decltype(n)>) weights = keep_first(weights, n);
    store(scores + i, weights, n);
    sum = add(sum, weights);
  });
  part[kTop] = top;
  part[kWeight] = reduce_add(sum);
}

// The scores of Heads queries from `first` on. Each raises its head's entry of `tops`.
template <class T, int Heads>
DT_INLINE void score(const PartTask& task, int64_t first, float (*scores)[kPartSlots], float* tops) {
  constexpr int kSlots = across(Heads);
  static_assert(kPartSlots % kSlots == 0);
  const int64_t channels = task.channels;
  const float *queries = task.queries + first * channels, scale = task.scale;
  for (int64_t at = 0; at < task.count; at += kSlots) {
    const T* keys[kSlots];
    unroll<kSlots>([&](int s) DT_LAMBDA {
      const int64_t slot = task.slots[std::min(at + s, task.count - 1)];  // The last one fills up the block.
      keys[s] = static_cast<const T*>(task.keys) + slot * task.key_stride;
      if (kSteersCaches && first == 0) {  // Values are read by columns, which the hardware does not foresee.
        const T* value = static_cast<const T*>(task.values) + slot * task.value_stride;
        for (int64_t i = 0; i < channels; i += kCacheLine / sizeof(T)) fetch_ahead(value + i, 0);
      }
    });
    with_registers<V, Heads * kSlots>([&](auto sums) DT_LAMBDA {
      for_each_vector<V>(channels, [&](int64_t i, auto n) DT_LAMBDA {
        unroll<kSlots>([&](int s) DT_LAMBDA {
          const V key = load_or_zeros<V>(keys[s] + i, n);
          unroll<Heads>([&](int h) DT_LAMBDA {
            sums[h * kSlots + s] = fma(load_or_zeros<V>(queries + h * channels + i, n), key, sums[h * kSlots + s]);
          });
        });
      });
      unroll<Heads * kSlots>([&](int i) DT_LAMBDA {
        const float found = reduce_add(sums[i]) * scale;
        scores[i / kSlots][at + i % kSlots] = found;
        tops[i / kSlots] = std::max(tops[i / kSlots], found);
      });
    });
  }
}

// The weighted sums of Vectors vectors of channels, from `channel` on.
template <class T, int Heads, int Vectors, class Count>
DT_INLINE void mix(const PartTask& task, const float (*weights)[kPartSlots], int64_t channel, Count n, float* parts) {
  const T* values = static_cast<const T*>(task.values) + channel;
  const int64_t step = lanes<V>();
  with_registers<V, Heads * Vectors>([&](auto sums) DT_LAMBDA {
    for (int64_t at = 0; at < task.count; ++at) {
      const T* row = values + task.slots[at] * task.value_stride;
      unroll<Vectors>([&](int v) DT_LAMBDA {
        const V value = load<V>(row + v * step, n);
        unroll<Heads>([&](int h)
                          DT_LAMBDA { sums[h * Vectors + v] = fma(value, weights[h][at], sums[h * Vectors + v]); });
      });
    }
    unroll<Heads * Vectors>([&](int i) DT_LAMBDA {
      store(parts + i / Vectors * task.part_stride + kSums + channel + i % Vectors * step, sums[i], n);
    });
  });
}

template <class T, int Heads>
void part_of_heads(const PartTask& task, int64_t first) {
  float scores[Heads][kPartSlots], tops[Heads], *parts = task.parts + first * task.part_stride;
  unroll<Heads>([&](int h) DT_LAMBDA { tops[h] = kLowest; });
  score<T, Heads>(task, first, scores, tops);
  unroll<Heads>([&](int h) DT_LAMBDA { weigh(scores[h], task.count, tops[h], parts + h * task.part_stride); });
  const int64_t block = across(Heads) * lanes<V>();
  int64_t channel = 0;
  for (; channel + block <= task.channels; channel += block)
    mix<T, Heads, across(Heads)>(task, scores, channel, All{}, parts);
  for_each_vector<V>(
      task.channels, [&](int64_t i, auto n) DT_LAMBDA { mix<T, Heads, 1>(task, scores, i, n, parts); }, channel);
}

template <class T>
void part(const PartTask& task) noexcept {
  int64_t head = 0;
  for (; head + kMostHeads <= task.heads; head += kMostHeads) part_of_heads<T, kMostHeads>(task, head);
  for (; head + 2 <= task.heads; head += 2) part_of_heads<T, 2>(task, head);
  if (head < task.heads) part_of_heads<T, 1>(task, head);
}

PartKernel find_part(Type cache) {
  return cache == Type::f32 ? part<float> : cache == Type::bf16 ? part<BF16> : part<F16>;
}

void join(float* result, float* parts, int64_t count, int64_t channels, float sink) noexcept {
  const int64_t stride = kSums + channels;
  float top = std::max(kLowest, sink);
  for (int64_t p = 0; p < count; ++p) top = std::max(top, parts[p * stride + kTop]);
  const auto faded = [&](float score) {
    return score == top ? 1 : score - top < kFaintest ? 0 : std::exp(score - top);
  };
  float weight = faded(sink);
  for (float* part = parts; part < parts + count * stride; part += stride) {
    part[kTop] = faded(part[kTop]);
    weight += part[kTop] * part[kWeight];
  }
  const float inverse = weight == 0 ? 0 : 1 / weight;
  for_each_vector<Wide>(channels, [&](int64_t i, auto n) DT_LAMBDA {
    Wide sum = splat<Wide>(0);
    for (const float* part = parts; part < parts + count * stride; part += stride) {
      sum = fma(load<Wide>(part + kSums + i, n), part[kTop], sum);
    }
    store(result + i, mul(sum, inverse), n);
  });
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(AttentionKernels, {DT_ISA::rotate, DT_ISA::normalize, DT_ISA::clip, DT_ISA::find_part, DT_ISA::join})
}
