// AVX-512 F, BW, DQ and VL. Its bf16 conversion flushes subnormals, so convert.h's is used instead.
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
}

#include "simd/fixed.h"

namespace dt::DT_ISA {

inline constexpr bool kFusedFma = true;

template <class T>
inline constexpr bool kNativeConversion = std::is_same_v<T, float> || std::is_same_v<T, F16>;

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

DT_INLINE __mmask16 first_lanes(All) { return 0xffff; }
DT_INLINE __mmask16 first_lanes(int64_t n) { return _bzhi_u32(0xffff, n); }

template <class V, class T, class Count>
DT_INLINE V load_native(const T* p, Count n) {
  if constexpr (sizeof(T) == 4) {
    return V(kIsAll<Count> ? _mm512_loadu_ps(p) : _mm512_maskz_loadu_ps(first_lanes(n), p));
  } else if constexpr (sizeof(T) == 2) {
    const __m256i raw = kIsAll<Count> ? read_bytes<__m256i>(p, All{}) : _mm256_maskz_loadu_epi16(first_lanes(n), p);
    if constexpr (std::is_same_v<T, F16>) return _mm512_cvtph_ps(raw);
    return V(std::is_signed_v<T> ? _mm512_cvtepi16_epi32(raw) : _mm512_cvtepu16_epi32(raw));
  } else {
    const __m128i raw = kIsAll<Count> ? read_bytes<__m128i>(p, All{}) : _mm_maskz_loadu_epi8(first_lanes(n), p);
    return V(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(raw) : _mm512_cvtepu8_epi32(raw));
  }
}

template <class T, class V, class Count>
DT_INLINE void store_native(T* p, V v, Count n) {
  if constexpr (sizeof(T) == 4) {
    kIsAll<Count> ? _mm512_storeu_ps(p, F32s(v)) : _mm512_mask_storeu_ps(p, first_lanes(n), F32s(v));
  } else if constexpr (sizeof(T) == 2) {
    const __m256i raw = std::is_same_v<T, F16> ? _mm512_cvtps_ph(F32s(v), _MM_FROUND_TO_NEAREST_INT)
                                               : _mm512_cvtepi32_epi16(__m512i(v));
    kIsAll<Count> ? write_bytes(p, raw, All{}) : _mm256_mask_storeu_epi16(p, first_lanes(n), raw);
  } else {
    const __m128i raw = _mm512_cvtepi32_epi8(__m512i(v));
    kIsAll<Count> ? write_bytes(p, raw, All{}) : _mm_mask_storeu_epi8(p, first_lanes(n), raw);
  }
}

}  // namespace dt::DT_ISA
