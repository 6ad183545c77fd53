// What the products' kernels need of the ISA being compiled, beyond its vector layer. Each file of gemm/arch gives:
//
//   Tiles, tile_group(registers)    the shapes of its tiles, and how many of a tile's registers make one vector
//   kAnyStripStride                 whether an address can be the sum of two registers, so that any stride is free
//   IntegerProduct, DotProducts     products, as products.h describes them
//   MatrixProducts                  those of a MatrixUnit. Each has an Element, is_usable(), and tiles() with no zip
//   kStreamSums, StreamRows         how many vectors can hold a stream's sums, and the counts of rows with a kernel
//   ByteRuns                        the steps of the readers of scaled bytes, the longest first: see codes.h
//   DotReaders, AxpyProducts        further streams, which come before the common ones: see readers.h
//   OneRowReaders                   the same for one row only, with a prepare() and runs that lie within a block
//   transpose(...), reduce_max(v)   the former as in PackKernels
//   store_pairs(to, even, odd, n)   n pairs, each of a lane of both vectors
//   decode_block(codes, to, value)  only with a product of bf16: value() of each of kScaleBlock codes, as bf16
//   nibble<Code, I>(words)          the value of each lane's I-th code
//   load_fourfold<V>(entries, n)    each entry as a float in four lanes running. Lanes from n on are finite
//   load_shared<V>(entries, at, bits, n)
//     entries[(at + i) >> bits] in each lane i below n, and zeros in the rest. `at` is a multiple of the lanes. It may
//     read kEntriesPadding floats too far.
//
//   for_each_weight<V, Code>(words, zero_points, n, visit)
//     Reads n words of eight codes, one to a lane, at any address. For each i below 8 it calls visit(i, weights) with
//     kWeightFactor<Code, i> times the value of each lane's i-th code less its zero point. That is exact, so a weight
//     of zero gives a product of zero however large the activation. u4 has a zero point for every four lanes.
//   kMostUnscaledRows
//     Up to so many rows, each has a register to add up a word's eight products before they are scaled.
#pragma once

#include "simd/simd.h"

#if DT_AVX512
#include "gemm/arch/avx512.h"
#elif DT_AVX2
#include "gemm/arch/avx2.h"
#elif DT_RVV
#include "gemm/arch/rvv.h"
#else
#include "gemm/arch/portable.h"
#endif
