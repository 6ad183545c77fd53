// What each ISA gives the matrix products. Threads, blocking and chains belong to the one driver.
//
// Kernels work on 32-bit words. A word holds one, two or four neighbours along K, as its Format says.
#pragma once

#include <vector>

#include "base/types.h"

namespace dt {

using Word = int32_t;

// A tile kernel takes this many words of K at a time, up to a limit.
inline constexpr int64_t kDepthStep = 4, kMaxDepth = 256;

// Words between the lines of a strip. It is no power of two, so that they fall in different cache sets.
inline constexpr int64_t kStripStride = kMaxDepth + 16;

// Whether tiles take any other stride too. That costs nothing where an address can be the sum of two registers.
#if defined(__x86_64__)
inline constexpr bool kAnyStripStride = true;
#else
inline constexpr bool kAnyStripStride = false;
#endif

// Every tile's height divides this, and is at most half of it.
inline constexpr int64_t kStripLines = 24;

// Runs of elements that are dense in memory.
struct Lines {
  const char* data;
  int64_t stride;                  // In bytes.
  const int32_t* picks = nullptr;  // If given, line i is the picks[i]-th.

  DT_INLINE const char* operator[](int64_t i) const { return data + (picks ? picks[i] : i) * stride; }
  DT_INLINE Lines from(int64_t i) const { return picks ? Lines{data, stride, picks + i} : Lines{(*this)[i], stride}; }
};

// Element j of line i stands for (code - zero_points[e]) * scales[e], with e = i * stride + (phase + j) / block.
// With no scales, it stands for itself.
struct BlockScales {
  const float *scales = nullptr, *zero_points = nullptr;
  int64_t stride = 0, block = 0, phase = 0;
};

// Memory that is wanted soon. A tile kernel asks for `rate` of its cache lines at each step, and moves on.
struct Lookahead {
  const char* line = nullptr;
  int64_t lines = 0, stride = 0, bytes = 0, offset = 0, rate = 0;
};

// sums[i * stride + j] += strip[i * strip_stride + p] . panel[p * width + j], in order of p, for all i < height,
// j < width and p < depth. With `fresh`, sums start from zero. Unless kAnyStripStride, the stride is kStripStride.
struct Tile {
  int64_t height, width;
  void (*run)(const Word* strip, int64_t strip_stride, const Word* panel, int64_t depth, Word* sums, int64_t stride,
              bool fresh, Lookahead&) noexcept;
};

// What the caller needs of the sums.
enum class Precision {
  exact,  // s32, from bytes with no tables.
  f32,
  bf16,  // f32 too, but they will be rounded, and so what they multiply may be.
};

inline constexpr int64_t kNibbleBlock = 32;

// A few rows against weights that are read once, as they lie: sums[i * sums_stride + j] += x[i] . column j.
struct Stream {
  const Word* x;  // Each row is padded with zeros to a multiple of the kernel's elements * lanes.
  int64_t x_stride, rows;
  Lines weights;  // Columns for a dots kernel, and rows for an axpy one.
  int64_t columns, depth;
  Lines scales, zero_points;  // For each kNibbleBlock of a 4-bit column: bf16 and u8 for u4, or e8m0 for f4.
  Word* sums;
  int64_t sums_stride;
};

struct StreamKernel {
  void (*run)(const Stream&) noexcept = nullptr;

  // For 4-bit weights, each run of elements * lanes of x is transposed to `elements` vectors. This turns them, in
  // place, into `parts` vectors.
  void (*prepare)(float* run) noexcept = nullptr;
  int64_t elements = 8, parts = 0;
};

// Writes `count` elements of each of `lines` lines, `to_stride` bytes apart. 4-bit counts, phases and blocks are even.
using Decode = void (*)(Lines from, int64_t lines, int64_t count, const BlockScales&, char* to,
                        int64_t to_stride) noexcept;

// One way to multiply. Integer elements give s32 sums, and the others f32.
struct Format {
  Type element;
  Type weight_element;      // If it is u8, the weights are s8 plus 128, and the driver takes that out of the sums.
  std::vector<Tile> tiles;  // By width, then by height.

  // Joins neighbouring lines of elements into `depth` lines of `count` words, each padded to a whole vector.
  void (*zip)(Lines from, int64_t depth, int64_t count, Word* to, int64_t to_stride) noexcept;
};

// Each look-up gives null if this CPU has no such kernel, or none that is worth its while.
struct TileKernels {
  const Format* (*find)(Type element);  // f32, bf16, s8, or s32 for any bytes.
};

struct StreamKernels {
  // `along_k` asks for dot products with whole columns. Otherwise it adds up scaled rows: an axpy.
  StreamKernel (*find)(Type weights, Type element, bool along_k, int64_t rows);
  int64_t lanes;
};

struct PackKernels {
  Decode (*find_decode)(Type from, Type element);

  // Word j of line i goes to to[j * to_stride + i]. Each of those rows may be padded to a whole vector.
  void (*transpose)(Lines from, int64_t lines, int64_t count, Word* to, int64_t to_stride) noexcept;

  // row[j] = row[j] * scale * scales[j], as f32 whatever they were. Null stands for ones.
  void (*scale_floats)(Word* row, int64_t count, float scale, const float* scales) noexcept;
  void (*scale_integers)(Word* row, int64_t count, float scale, const float* scales) noexcept;

  // Takes 128 times the sum of x from each of row's integers.
  void (*compensate)(Word* row, int64_t count, const int8_t* x, int64_t depth) noexcept;

  // codes = row / scale, for the scale that takes the largest magnitude to 127. Returns that scale.
  float (*quantize)(const float* row, int64_t count, int8_t* codes) noexcept;

  float (*dot)(const float* a, const float* b, int64_t count) noexcept;
};

}  // namespace dt
