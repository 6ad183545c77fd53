// The two ways in which x86 adds up a block's products. Each instruction multiplies, in every 32-bit lane, four
// unsigned bytes by four signed ones.
#pragma once

#include "gemm/arch.h"

namespace dt::DT_ISA {

// In the two halves of a lane, which wrap. Each half takes 16 products, and must end within 16 * 15 * 128 of zero.
struct HalfLaneSums {
  static DT_INLINE S32s start(S32s unsigned_bytes, S32s signed_bytes) {
    S32s sums;
    asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(unsigned_bytes), "vm"(signed_bytes));
    return sums;
  }

  static DT_INLINE S32s add(S32s sums, S32s unsigned_bytes, S32s signed_bytes) {
    S32s products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(unsigned_bytes), "vm"(signed_bytes));
    return sums;
  }

  static DT_INLINE F32s finish(S32s sums) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "vm"(splat<S32s>(0x00010001)));
    return to_floats(sums);
  }
};

#if DT_AVX512
// With VNNI, in whole lanes.
struct WholeLaneSums {
  static DT_INLINE S32s start(S32s unsigned_bytes, S32s signed_bytes) {
    return add(S32s{}, unsigned_bytes, signed_bytes);
  }
  static DT_INLINE S32s add(S32s sums, S32s unsigned_bytes, S32s signed_bytes) {
    return ByteQuads::add_product(sums, unsigned_bytes, signed_bytes);
  }
  static DT_INLINE F32s finish(S32s sums) { return to_floats(sums); }
};
#endif

}  // namespace dt::DT_ISA
