// What each ISA gives the matrix products. Threads, cache blocking and post-ops belong to the one driver.
//
// A product multiplies the rows of x by the columns of the weights, in one of two ways. A stream kernel takes a few
// rows, and reads each weight once, where it lies. A tile kernel takes packed copies of both operands: a strip, whose
// words it broadcasts, and a panel, which it loads as vectors. pack.h describes those.
//
// Kernels work on 32-bit words. A word holds one, two or four neighbours along K, by the width of its elements.
#pragma once

#include <vector>

#include "gemm/formats.h"

namespace dt {

using Word = int32_t;

// The most words of K that one call of a tile kernel takes.
inline constexpr int64_t kMaxDepth = 256;

// Words between the lines of a strip. It is no power of two, so that they fall in different cache sets.
inline constexpr int64_t kStripStride = kMaxDepth + 16;

// The lines of a strip, for tiles in vector registers.
inline constexpr int64_t kStripLines = 24;

// Rows or columns of a matrix, each of which is dense in memory.
struct Lines {
  const char* data;
  int64_t stride;                    // In bytes.
  const int32_t* indices = nullptr;  // If given, the lines are gathered: line i is the matrix's indices[i]-th.

  DT_INLINE const char* operator[](int64_t i) const { return data + (indices ? indices[i] : i) * stride; }
  DT_INLINE Lines from(int64_t i) const {
    return indices ? Lines{data, stride, indices + i} : Lines{(*this)[i], stride};
  }
};

// Lines along K of an operand, each with its line of every table that its format has.
struct FormattedLines {
  Lines codes, scales, zero_points, offsets = {}, second_scales = {}, offset_scales = {};

  DT_INLINE FormattedLines from(int64_t i) const {
    return {codes.from(i),   scales.from(i),        zero_points.from(i),
            offsets.from(i), second_scales.from(i), offset_scales.from(i)};
  }
};

// Any tables, widened to f32. Element j of line i stands for (code - zero_points[e]) * scales[e] + offsets[e], with
// e = i * stride + (phase + j) / block. With no scales, it stands for itself. There may be no offsets.
struct BlockScales {
  const float *scales = nullptr, *zero_points = nullptr, *offsets = nullptr;
  int64_t stride = 0, block = 0, phase = 0;
};

// The weights that will be packed next, as `lines` lines of `bytes` each. A tile kernel prefetches `rate` of their
// cache lines at each of its steps along K, and leaves its place here for the next tile.
struct Lookahead {
  const char* line = nullptr;
  int64_t lines = 0, stride = 0, bytes = 0, offset = 0, rate = 0;
  int64_t apart = 0;  // For a MatrixUnit, the bytes from one of its sequences of lines to the next.
};

// sums[i * stride + j] += line i of the strip . lane j of the panel, in order of K, for all i < height and j < width.
// `depth` counts words, and is a whole number of steps. With `fresh`, sums start from zero.
struct Tile {
  int64_t height, width;
  void (*run)(const Word* strip, int64_t strip_stride, const Word* panel, int64_t depth, Word* sums, int64_t stride,
              bool fresh, Lookahead&) noexcept;
};

// Hardware that multiplies whole matrices, in registers of its own.
struct MatrixUnit {
  const char* name;
  int64_t least_rows;  // With fewer, a stream is faster.
  int64_t sequences;   // Memory sets its pace, and is read fastest as so many sequences of lines at once.

  // A thread's calls of its tiles lie between these two.
  void (*acquire)() noexcept;
  void (*release)() noexcept;
};

// The tiles that multiply one type of elements. Integer elements give s32 sums, unless they are scaled by blocks.
struct TileSet {
  Type element;
  Type weight_element;       // If it is u8, the weights are s8 plus 128, which compensate() takes out of the sums.
  std::vector<Tile> shapes;  // By width, then by height.

  // A step along K covers so many elements with so many words, and a call takes at most `most_steps`.
  int64_t step_elements, step_words, most_steps;

  // Whether a strip's lines may be any number of words apart. If not, they are kStripStride apart.
  bool takes_any_stride = false;

  // The lines of a strip. Every tile's height divides this, and no tile passes the last line by half of it.
  int64_t strip_lines = kStripLines;

  // The words of K and the columns in a panel of weights, which stays in a cache.
  int64_t panel_depth = kMaxDepth / 2, panel_width = 256;

  const MatrixUnit* unit = nullptr;  // Null for tiles in vector registers.

  // Joins neighbouring lines of elements into `depth` lines of `count` words, each padded to a whole vector.
  void (*zip)(Lines from, int64_t depth, int64_t count, Word* to, int64_t to_stride) noexcept = nullptr;

  // If given, it narrows a panel's words in place, to the form that the tiles load.
  void (*narrow_panel)(Word* panel, int64_t words) noexcept = nullptr;

  // Takes 128 times the sum of x from each of a row's sums.
  void (*compensate)(Word* sums, int64_t count, const int8_t* x, int64_t depth) noexcept = nullptr;

  // Tiles that scale their sums by blocks pack for themselves: weights of one format, and x in Format::s8_blocks.
  // A step is a block.
  Format weights = Format::other;
  bool weights_are_panel = false;
  void (*pack_strip)(const FormattedLines&, int64_t lines, int64_t blocks, Word* to) noexcept = nullptr;
  void (*pack_panel)(const FormattedLines&, int64_t lines, int64_t blocks, int64_t width, Word* to) noexcept = nullptr;

  Format strip_format() const { return weights_are_panel ? Format::s8_blocks : weights; }
  Format panel_format() const { return weights_are_panel ? weights : Format::s8_blocks; }
  bool scales_blocks() const { return pack_strip; }
  bool has_integer_sums() const { return element != Type::f32 && element != Type::bf16 && !scales_blocks(); }
};

// A few rows against weights as they lie: sums[i * sums_stride + j] += x[i] . column j.
struct Stream {
  const Word* x;  // Each row is padded with zeros to whole runs, and is prepared if the kernel asks for that.
  int64_t x_stride, rows;
  FormattedLines weights;  // Columns for a dot kernel. An axpy kernel, which adds up scaled rows, takes rows.
  int64_t columns, depth;
  Word* sums;
  int64_t sums_stride;
  int block_bits = 0;  // In one of kGeneralFormats the tables are f32, with an entry for 2^block_bits elements.
};

// A row of the table from the weights' format to the kernel that reads it.
struct StreamKernel {
  Format weights;
  Type element;  // What the weights are multiplied as.
  bool along_k;  // Whether it takes dot products with columns that lie along K. If not, it is an axpy.
  int64_t most_rows;
  void (*run)(const Stream&) noexcept;

  // A run is so many elements of a row of x. A kernel may take each run as `prepared_words` words in an
  // order of its own, which one of the two functions writes: from f32, or from so many blocks in Format::s8_blocks.
  int64_t run_elements, prepared_words = 0;
  void (*prepare_floats)(const float* x, Word* to) noexcept = nullptr;
  void (*prepare_blocks)(const int8_t* codes, const float* scales, int64_t blocks, Word* to) noexcept = nullptr;

  // Bytes that must divide the address of every column. The driver copies columns that lie otherwise.
  int64_t alignment = 1;

  int64_t least_block = 1;  // The fewest elements that must share their entries in the tables.
  int64_t depth_grain = 1;  // It must divide K.
};

// Writes `count` elements of each of `lines` lines, `to_stride` bytes apart. 4-bit counts, phases and blocks are even.
using Decode = void (*)(Lines from, int64_t lines, int64_t count, const BlockScales&, char* to,
                        int64_t to_stride) noexcept;

// For each `block` elements of a row: codes = row / scale, for the scale that takes their largest magnitude to the
// largest code.
using Quantize = void (*)(const float* row, int64_t count, int64_t block, void* codes, float* scales) noexcept;

// A vector's load may start at the last of a table's widened entries. No ISA's reads beyond so many more.
inline constexpr int64_t kEntriesPadding = 16;

struct TileKernels {
  TileSet floats;                        // f32, into which anything can be decoded.
  TileSet integers;                      // Any bytes, widened, with exact sums.
  std::vector<TileSet> dot_products;     // Pairs of bf16 or fours of s8, where this CPU has instructions that pay.
  std::vector<TileSet> matrix_products;  // The same, where it has a MatrixUnit.
};

// In a table of streams, the first kernel that can take a task is the best for it.
struct StreamKernels {
  std::vector<StreamKernel> table;
};

// u4 weights or GGUF's bytes by an x in Format::s8_blocks, as integers that are scaled once a block. An ISA may have
// none.
struct W4A8Kernels {
  std::vector<StreamKernel> streams;
  std::vector<TileSet> tiles;  // For each format of the weights.
};

struct PackKernels {
  Decode (*find_decode)(Type from, Type element);

  // Word j of line i goes to to[j * to_stride + i]. Each of those rows may be padded to a whole vector.
  void (*transpose)(Lines from, int64_t lines, int64_t count, Word* to, int64_t to_stride) noexcept;

  // row[j] = row[j] * scale * scales[j], as f32 whatever they were. Null stands for ones.
  void (*scale_floats)(Word* row, int64_t count, float scale, const float* scales) noexcept;
  void (*scale_integers)(Word* row, int64_t count, float scale, const float* scales) noexcept;

  // Multiplies dense lines of `count` entries by the scales of their blocks, which need kEntriesPadding.
  void (*scale_float_blocks)(const float* entries, int64_t lines, int64_t count, const BlockScales&,
                             float* to) noexcept;
  void (*scale_byte_blocks)(const int8_t* entries, int64_t lines, int64_t count, const BlockScales&,
                            float* to) noexcept;

  // to[indices[i]] += factors[i] * from[i], in order, for lines of `count` floats. Each product is rounded.
  void (*scatter_add)(Lines from, int64_t lines, int64_t count, const float* factors, const int32_t* indices, float* to,
                      int64_t to_stride) noexcept;

  Quantize quantize_s8, quantize_e4m3;

  float (*dot)(const float* a, const float* b, int64_t count) noexcept;
};

}  // namespace dt
