// AVX-512 F, BW, DQ and VL. The instruction for bf16 flushes subnormals, so it is not used.
#pragma once

// GCC 12 mistakes the undefined vectors in its own headers for uninitialized ones.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#define DT_AVX512 1

namespace dt::DT_ISA {

inline constexpr int kLanes = 16;
inline constexpr bool kSteersCaches = true;

template <class R>
DT_INLINE void stream(void* p, R raw) {
  if constexpr (sizeof raw == 64) _mm512_stream_si512(static_cast<__m512i*>(p), __m512i(raw));
  if constexpr (sizeof raw == 32) _mm256_stream_si256(static_cast<__m256i*>(p), __m256i(raw));
  if constexpr (sizeof raw == 16) _mm_stream_si128(static_cast<__m128i*>(p), __m128i(raw));
}

}  // namespace dt::DT_ISA

#include "simd/fixed.h"

namespace dt::DT_ISA {

inline constexpr bool kFusedFma = true;

template <class T>
inline constexpr bool kNativeConversion = std::is_same_v<T, float> || std::is_same_v<T, F16> || std::is_same_v<T, BF16>;

template <class A, class B, class C>
DT_INLINE F32s fma(A a, B b, C c) {
  return _mm512_fmadd_ps(splat<F32s>(a), splat<F32s>(b), splat<F32s>(c));
}

// clang-format off
template <class B> DT_INLINE F32s min(F32s a, B b) { return _mm512_min_ps(a, splat<F32s>(b)); }
template <class B> DT_INLINE F32s max(F32s a, B b) { return _mm512_max_ps(a, splat<F32s>(b)); }
DT_INLINE F32s at_most(F32s a, float b) { return min(splat<F32s>(b), a); }
DT_INLINE F32s at_least(F32s a, float b) { return max(splat<F32s>(b), a); }
// clang-format on

DT_INLINE F32s sqrt(F32s a) { return _mm512_sqrt_ps(a); }
DT_INLINE F32s round(F32s a) { return _mm512_roundscale_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
DT_INLINE S32s nearest_ints(F32s a) { return S32s(_mm512_cvtps_epi32(a)); }
DT_INLINE float reduce_add(F32s a) { return _mm512_reduce_add_ps(a); }

// Each byte of `picks` takes one of the 16 bytes of `table` that it lies among, or zero if its top bit is set.
DT_INLINE S32s look_up_bytes(S32s table, S32s picks) {
  return S32s(_mm512_shuffle_epi8(__m512i(table), __m512i(picks)));
}

DT_INLINE __mmask16 first_lanes(All) { return 0xffff; }
DT_INLINE __mmask16 first_lanes(int64_t n) { return _bzhi_u32(0xffff, n); }

template <class V, class T, class Count>
DT_INLINE V load_native(const T* p, Count n) {
  if constexpr (sizeof(T) == 4) {
    return V(kIsAll<Count> ? _mm512_loadu_ps(p) : _mm512_maskz_loadu_ps(first_lanes(n), p));
  } else if constexpr (sizeof(T) == 2) {
    const __m256i raw = kIsAll<Count> ? read_bytes<__m256i>(p, All{}) : _mm256_maskz_loadu_epi16(first_lanes(n), p);
    if constexpr (std::is_same_v<T, F16>) return _mm512_cvtph_ps(raw);
    if constexpr (std::is_same_v<T, BF16>) return V(_mm512_slli_epi32(_mm512_cvtepu16_epi32(raw), 16));
    return V(std::is_signed_v<T> ? _mm512_cvtepi16_epi32(raw) : _mm512_cvtepu16_epi32(raw));
  } else {
    const __m128i raw = kIsAll<Count> ? read_bytes<__m128i>(p, All{}) : _mm_maskz_loadu_epi8(first_lanes(n), p);
    return V(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(raw) : _mm512_cvtepu8_epi32(raw));
  }
}

DT_INLINE __m256i to_bf16(F32s x) {
  const __m512i rounded = _mm512_mask_add_epi32(_mm512_set1_epi32(0x7fc00000), _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q),
                                                __m512i(x), _mm512_set1_epi32(0x7fff));
  const __mmask16 odd = _mm512_test_epi32_mask(__m512i(x), _mm512_set1_epi32(0x10000));
  const __m512i even = _mm512_mask_add_epi32(rounded, odd, rounded, _mm512_set1_epi32(1));
  const S32s upper_halves = S32s{0, 1, 2, 3, 4, 5, 6, 7} * 0x40004 + 0x30001;
  return _mm512_castsi512_si256(_mm512_permutexvar_epi16(__m512i(upper_halves), even));
}

template <class T, class V>
DT_INLINE auto narrowed(V v) {
  if constexpr (sizeof(T) == 4) {
    return __m512i(v);
  } else if constexpr (std::is_same_v<T, F16>) {
    return _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  } else if constexpr (std::is_same_v<T, BF16>) {
    return to_bf16(v);
  } else if constexpr (sizeof(T) == 2) {
    return _mm512_cvtepi32_epi16(__m512i(v));
  } else {
    return _mm512_cvtepi32_epi8(__m512i(v));
  }
}

template <class T, class V, class Count>
DT_INLINE void store_native(T* p, V v, Count n) {
  if constexpr (kIsAll<Count>) {
    write_bytes(p, narrowed<T>(v), n);
  } else if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_epi32(p, first_lanes(n), narrowed<T>(v));
  } else if constexpr (sizeof(T) == 2) {
    _mm256_mask_storeu_epi16(p, first_lanes(n), narrowed<T>(v));
  } else {
    _mm_mask_storeu_epi8(p, first_lanes(n), narrowed<T>(v));
  }
}

}  // namespace dt::DT_ISA
