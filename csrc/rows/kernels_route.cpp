// One token's experts. A merit that was NaN is held as infinity, and NaN then marks what can no longer be chosen.
#include <cfloat>
#include <utility>

#include "base/isa.h"
#include "chain/math.h"
#include "rows/kernels.h"
#include "simd/simd.h"

namespace dt::DT_ISA {
namespace {

using V = Floats<2>;

#if DT_RVV
DT_INLINE float largest_lane(V v) {
  return __riscv_vfmv_f(__riscv_vfredmax(v, splat<Floats<1>>(-kInfinity), lanes<V>()));
}
#else
template <int Distance, int... I>
DT_INLINE float largest_lane(V v, std::integer_sequence<int, I...> each) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return largest_lane<Distance / 2>(max(v, pick_lanes<(I ^ Distance)...>(v, v)), each);
  }
}

DT_INLINE float largest_lane(V v) { return largest_lane<kLanes / 2>(v, std::make_integer_sequence<int, kLanes>{}); }
#endif

DT_INLINE V padded(V v, All, float) { return v; }
DT_INLINE V padded(V v, int64_t n, float fill) { return select(eq(keep_first(splat<V>(1.0f), n), 0.0f), fill, v); }

// The largest of value(i, n) over `count` elements, NaNs aside.
template <class Value>
DT_INLINE float largest(int64_t count, Value value) {
  V best = splat<V>(-kInfinity);
  for_each_vector<V>(count, [&](int64_t i, auto n) DT_LAMBDA { best = max(padded(value(i, n), n, -kInfinity), best); });
  return largest_lane(best);
}

float largest_of(const float* values, int64_t count) {
  return largest(count, [&](int64_t i, auto n) DT_LAMBDA { return load<V>(values + i, n); });
}

// The first of the best merits. At least one is not NaN.
int64_t find_best(const float* merits, const float* indices, int64_t count) {
  const float best = largest_of(merits, count);
  return -largest(count, [&](int64_t i, auto n) DT_LAMBDA {
    return select(ne(load<V>(merits + i, n), best), -kInfinity, neg(load<V>(indices + i, n)));
  });
}

void softmax(float* x, int64_t count) {
  const float top = largest_of(x, count);
  V sums = splat<V>(0.0f);
  for_each_vector<V>(count, [&](int64_t i, auto n) DT_LAMBDA {
    const V power = decay(sub(load<V>(x + i, n), top));
    store(x + i, power, n);
    sums = add(sums, padded(power, n, 0.0f));
  });
  const float inverse = 1 / reduce_add(sums);
  for_each_vector<V>(count, [&](int64_t i, auto n) DT_LAMBDA { store(x + i, mul(load<V>(x + i, n), inverse), n); });
}

void sigmoid(float* x, int64_t count) {
  for_each_vector<V>(
      count, [&](int64_t i, auto n) DT_LAMBDA { store(x + i, div(1.0f, add(exp(neg(load<V>(x + i, n))), 1.0f)), n); });
}

float sum_of_two_best(float* merits, const float* indices, int64_t count) {
  if (count == 1) return merits[0];
  float& leader = merits[find_best(merits, indices, count)];
  const float best = std::exchange(leader, kNan), sum = best + largest_of(merits, count);
  leader = best;
  return sum == sum ? sum : kInfinity;
}

void rule_out_groups(const RoutingRule& rule, const RoutingRow& row) {
  const int64_t size = rule.experts / rule.groups;
  float* sums = row.merits + rule.experts;
  for (int64_t g = 0; g < rule.groups; ++g) sums[g] = sum_of_two_best(row.merits + g * size, row.indices, size);
  for (int64_t rank = 0; rank < rule.top_groups; ++rank) sums[find_best(sums, row.indices, rule.groups)] = kNan;
  for (int64_t g = 0; g < rule.groups; ++g) {
    if (sums[g] != sums[g]) continue;
    float* merits = row.merits + g * size;
    for_each_vector<V>(size, [&](int64_t i, auto n) DT_LAMBDA { store(merits + i, splat<V>(kNan), n); });
  }
}

void choose(const RoutingRule& rule, const RoutingRow& row) {
  (rule.softmax ? softmax : sigmoid)(row.scores, rule.experts);
  for_each_vector<V>(rule.experts, [&](int64_t i, auto n) DT_LAMBDA {
    store(row.merits + i, min(add(load<V>(row.scores + i, n), load<V>(row.bias + i, n)), kInfinity), n);
  });
  if (rule.top_groups < rule.groups) rule_out_groups(rule, row);
  float total = 0;
  for (int64_t rank = 0; rank < rule.top_k; ++rank) {
    const int64_t id = row.ids[rank] = find_best(row.merits, row.indices, rule.experts);
    row.merits[id] = kNan;
    total += row.weights[rank] = row.scores[id];
  }
  const float divisor = !rule.normalize ? 1 : total < FLT_MIN ? FLT_MIN : total;
  for_each_vector<V>(rule.top_k, [&](int64_t i, auto n) DT_LAMBDA {
    store(row.weights + i, mul(div(load<V>(row.weights + i, n), divisor), rule.scale), n);
  });
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(RouteKernels, {DT_ISA::choose})
}
