// What the ISAs with vectors of fixed width share: transposes and reductions made of shuffles.
#pragma once

#include "gemm/codes.h"

namespace dt::DT_ISA {

constexpr int tile_group(int) { return 1; }

inline constexpr int kMostUnscaledRows = 4;

// The lanes that pick(i) names, among those of a followed by those of b.
template <class V, class Pick, int... I>
DT_INLINE V shuffle_lanes(V a, V b, Pick pick, std::integer_sequence<int, I...>) {
  return pick_lanes<pick(I)...>(a, b);
}

template <class V, class Pick>
DT_INLINE V shuffle_lanes(V a, V b, Pick pick) {
  return shuffle_lanes(a, b, pick, std::make_integer_sequence<int, kLanes>{});
}

// The lanes of a and b in turn, from their first or their second `Half`.
template <int Half, class V>
DT_INLINE V interleave(V a, V b) {
  return shuffle_lanes(a, b, [](int i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; });
}

template <class V, class Count>
DT_INLINE F32s load_shared(const float* entries, int64_t at, int bits, [[maybe_unused]] Count n) {
  const S32s indices = shift_right(constant_lanes([](int i) { return i; }), bits);
  const float* first = entries + (at >> bits);
  F32s shared;
#if DT_AVX512
  shared = _mm512_permutexvar_ps(__m512i(indices), load<F32s>(first));
#elif DT_AVX2
  shared = _mm256_permutevar8x32_ps(load<F32s>(first), __m256i(indices));
#else
  shared = F32s{first[0], first[indices[1]], first[indices[2]], first[indices[3]]};
#endif
  if constexpr (!kIsAll<Count>) shared = keep_first(shared, n);
  return shared;
}

template <int Distance = kLanes / 2>
DT_INLINE int32_t reduce_max(S32s a) {
  if constexpr (Distance == 0) {
    return a[0];
  } else {
    return reduce_max<Distance / 2>(max(a, shuffle_lanes(a, a, [](int i) { return i ^ Distance; })));
  }
}

template <class Count>
DT_INLINE void store_pairs(float* to, F32s even, F32s odd, Count n) {
  if constexpr (kIsAll<Count>) {
    store(to, interleave<0>(even, odd)), store(to + kLanes, interleave<1>(even, odd));
  } else {
    for (int64_t i = 0; i < n; ++i) to[2 * i] = even[i], to[2 * i + 1] = odd[i];
  }
}

// Interleaving the first half of the vectors with the second, once for each bit of kLanes, transposes them.
DT_INLINE void transpose_vectors(S32s (&v)[kLanes]) {
  S32s next[kLanes];
  unroll<__builtin_ctz(kLanes)>([&](auto) DT_LAMBDA {
    unroll<kLanes>([&](auto i) DT_LAMBDA { next[i] = interleave<i % 2>(v[i / 2], v[i / 2 + kLanes / 2]); });
    unroll<kLanes>([&](auto i) DT_LAMBDA { v[i] = next[i]; });
  });
}

template <class Count>
DT_INLINE void transpose_square(Lines from, int64_t lines, int64_t at, Count n, Word* to, int64_t to_stride) {
  S32s v[kLanes];
  unroll<kLanes>([&](auto i) DT_LAMBDA {
    v[i] = i < lines ? load<S32s>(reinterpret_cast<const Word*>(from[i]) + at, n) : S32s{};
  });
  transpose_vectors(v);
  unroll<kLanes>([&](auto j) DT_LAMBDA {
    if constexpr (!kIsAll<Count>) {
      if (j >= n) return;
    }
    store(to + (at + j) * to_stride, v[j]);
  });
}

inline void transpose(Lines from, int64_t lines, int64_t count, Word* to, int64_t to_stride) noexcept {
  for (int64_t i = 0; i < lines; i += kLanes) {
    for_each_vector<S32s>(count, [&](int64_t at, auto n) DT_LAMBDA {
      transpose_square(from.from(i), lines - i, at, n, to + i, to_stride);
    });
  }
}

}  // namespace dt::DT_ISA
