// AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#define DT_AVX2 1

namespace dt::DT_ISA {

inline constexpr int kLanes = 8;
inline constexpr bool kSteersCaches = true;

template <class R>
DT_INLINE void stream(void* p, R raw) {
  if constexpr (sizeof raw == 32) _mm256_stream_si256(static_cast<__m256i*>(p), __m256i(raw));
  if constexpr (sizeof raw == 16) _mm_stream_si128(static_cast<__m128i*>(p), __m128i(raw));
  if constexpr (sizeof raw == 8) _mm_stream_si64(static_cast<long long*>(p), raw);
}

}  // namespace dt::DT_ISA

#include "simd/fixed.h"

namespace dt::DT_ISA {

inline constexpr bool kFusedFma = true;

template <class T>
inline constexpr bool kNativeConversion = std::is_same_v<T, float> || std::is_same_v<T, F16>;

template <class A, class B, class C>
DT_INLINE F32s fma(A a, B b, C c) {
  return _mm256_fmadd_ps(splat<F32s>(a), splat<F32s>(b), splat<F32s>(c));
}

// clang-format off
template <class B> DT_INLINE F32s min(F32s a, B b) { return _mm256_min_ps(a, splat<F32s>(b)); }
template <class B> DT_INLINE F32s max(F32s a, B b) { return _mm256_max_ps(a, splat<F32s>(b)); }
DT_INLINE F32s at_most(F32s a, float b) { return min(splat<F32s>(b), a); }
DT_INLINE F32s at_least(F32s a, float b) { return max(splat<F32s>(b), a); }
// clang-format on

DT_INLINE F32s sqrt(F32s a) { return _mm256_sqrt_ps(a); }
DT_INLINE F32s round(F32s a) { return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
DT_INLINE S32s nearest_ints(F32s a) { return S32s(_mm256_cvtps_epi32(a)); }

DT_INLINE float reduce_add(F32s a) {
  __m128 sum = _mm256_castps256_ps128(a) + _mm256_extractf128_ps(a, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}

// Each byte of `picks` takes one of the 16 bytes of `table` that it lies among, or zero if its top bit is set.
DT_INLINE S32s look_up_bytes(S32s table, S32s picks) {
  return S32s(_mm256_shuffle_epi8(__m256i(table), __m256i(picks)));
}

DT_INLINE __m256i first_lanes(int64_t n) { return __m256i(lt(S32s{0, 1, 2, 3, 4, 5, 6, 7}, n)); }

template <class V, class T, class Count>
DT_INLINE V load_native(const T* p, Count n) {
  if constexpr (sizeof(T) == 4 && kIsAll<Count>) {
    return read_bytes<V>(p, n);
  } else if constexpr (sizeof(T) == 4) {
    return V(_mm256_maskload_ps(reinterpret_cast<const float*>(p), first_lanes(n)));
  } else if constexpr (std::is_same_v<T, F16>) {
    return _mm256_cvtph_ps(read_bytes<__m128i>(p, n));
  } else if constexpr (sizeof(T) == 2) {
    const auto raw = read_bytes<__m128i>(p, n);
    return V(std::is_signed_v<T> ? _mm256_cvtepi16_epi32(raw) : _mm256_cvtepu16_epi32(raw));
  } else {
    const __m128i raw = _mm_cvtsi64_si128(read_bytes<int64_t>(p, n));
    return V(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(raw) : _mm256_cvtepu8_epi32(raw));
  }
}

template <class T, class V, class Count>
DT_INLINE void store_native(T* p, V v, Count n) {
  if constexpr (sizeof(T) == 4 && kIsAll<Count>) {
    write_bytes(p, v, n);
  } else if constexpr (sizeof(T) == 4) {
    _mm256_maskstore_ps(reinterpret_cast<float*>(p), first_lanes(n), F32s(v));
  } else if constexpr (std::is_same_v<T, F16>) {
    write_bytes(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT), n);
  } else if constexpr (sizeof(T) == 2) {
    const __m256i halves = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi64x(0x0d0c090805040100));
    write_bytes(p, _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 0b1000)), n);
  } else {
    const __m256i bytes = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400));
    const __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
    write_bytes(p, _mm_cvtsi128_si64(joined), n);
  }
}

}  // namespace dt::DT_ISA
