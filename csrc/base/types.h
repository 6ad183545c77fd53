// Data types, with the codes of dnnl_torch/core/types.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#define DT_INLINE inline __attribute__((always_inline))
#define DT_RARELY(condition) __builtin_expect(!!(condition), 0)

namespace dt {

// clang-format off
enum class Type : int {
  f16 = 1, bf16, f32, s32, s8, u8, f64, boolean, e5m2, e4m3, s4, u4, e8m0, f4,
  s16 = 32, u16, u32, s64, u64,
};

// Elements that C++ has no type for. They only select a conversion.
struct F16 { uint16_t bits; };
struct BF16 { uint16_t bits; };
struct E5M2 { uint8_t bits; };
struct E4M3 { uint8_t bits; };
struct E8M0 { uint8_t bits; };
struct Bool { uint8_t bits; };
// A 4-bit code, unpacked into the low half of a byte.
struct S4 { uint8_t bits; };
struct U4 { uint8_t bits; };
struct F4 { uint8_t bits; };
// clang-format on

// visit(T{}) for the C++ element T of `type`, or a zero result if no type has that code.
template <class Visit>
constexpr auto with_element(Type type, Visit visit) -> decltype(visit(float{})) {
  // clang-format off
  switch (type) {
    case Type::f16: return visit(F16{});
    case Type::bf16: return visit(BF16{});
    case Type::f32: return visit(float{});
    case Type::f64: return visit(double{});
    case Type::e5m2: return visit(E5M2{});
    case Type::e4m3: return visit(E4M3{});
    case Type::e8m0: return visit(E8M0{});
    case Type::boolean: return visit(Bool{});
    case Type::s4: return visit(S4{});
    case Type::u4: return visit(U4{});
    case Type::f4: return visit(F4{});
    case Type::s8: return visit(int8_t{});
    case Type::u8: return visit(uint8_t{});
    case Type::s16: return visit(int16_t{});
    case Type::u16: return visit(uint16_t{});
    case Type::s32: return visit(int32_t{});
    case Type::u32: return visit(uint32_t{});
    case Type::s64: return visit(int64_t{});
    case Type::u64: return visit(uint64_t{});
    default: return decltype(visit(float{}))();
  }
  // clang-format on
}

// The unsigned integer that holds a T's bits.
template <class T>
using BitsOf = std::conditional_t<
    sizeof(T) == 1, uint8_t,
    std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;

// Bytes in an element, once a 4-bit one is unpacked.
constexpr int64_t size_of(Type type) {
  return with_element(type, [](auto element) { return int64_t{sizeof element}; });
}

inline constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace dt
