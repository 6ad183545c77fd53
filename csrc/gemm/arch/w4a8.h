// The w4a8 kernels of the ISA being compiled: add_kernels<Tables>(to) for each of W4A8Formats, and
// add_byte_streams(to) for GGUF's formats of bytes.
#pragma once

#include "gemm/w4a8.h"

#if DT_AVX2 || DT_AVX512
#include "gemm/arch/bytes_x86.h"
#include "gemm/arch/w4a8_x86.h"
#elif DT_RVV
#include "gemm/arch/bytes_rvv.h"
#include "gemm/arch/w4a8_rvv.h"
#else
namespace dt::DT_ISA {
template <class Tables>
void add_kernels(W4A8Kernels&) {}  // Both operands are decoded to f32.
inline void add_byte_streams(W4A8Kernels&) {}
}  // namespace dt::DT_ISA
#endif
