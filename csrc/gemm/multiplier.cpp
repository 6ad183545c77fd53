// There are three ways through a block. The last two are chosen so as to transpose as little as can be.
//
//   few rows           stream the weights past them, unpacked
//   weights along K    broadcast a strip of them, decoded if need be, against a panel of x. Sums come out transposed
//   weights across K   decode a panel of them, and broadcast a strip of x against it. So too if K is short
#include "gemm/multiplier.h"

#include <algorithm>
#include <optional>

#include "base/isa.h"
#include "gemm/scratch.h"

namespace dt {
namespace {

constexpr int64_t kWord = sizeof(Word), kLineWords = kCacheLine / kWord;

// A stream takes this much of K at a time.
constexpr int64_t kStreamDepth = 8192;

// What stays in the second-level cache: words of x's panels, or the sides of a panel of weights.
constexpr int64_t kPanelWords = 64 << 10, kPanelDepth = 128, kPanelWidth = 256;

thread_local struct { Buffer x, prepared, weights, transposed, sums, scales; } scratch;

bool is_byte(Type type) { return type == Type::s8 || type == Type::u8; }

// An odd number of cache lines, so that rows fall in different sets.
int64_t padded_stride(int64_t words) { return round_up(words, kLineWords) | kLineWords; }

Lines lines_of(const Word* strip) { return {reinterpret_cast<const char*>(strip), kStripStride * kWord}; }

// Takes away scales that are the same all along K, to be applied to the sums. They come back as one line.
Array defer_scales(Operand& operand) {
  const Array table = operand.scales;
  const bool by_line = table.step == 0 && table.line_block == 1,
             by_element = table.line_stride == 0 && table.block == 1;
  if (!table.data || !(operand.along_k ? by_line : by_element)) return {};
  operand.scales = {};
  return {table.data, table.type, 0, 0, operand.along_k ? table.line_stride : table.step};
}

// Whether 4-bit weights have the tables of the int4 scheme, or of mxfp4.
bool has_scheme_tables(const Operand& weights) {
  const auto is = [](const Array& table, Type type) {
    return table.data && table.type == type && table.step == 1 && table.block == kNibbleBlock && table.line_block == 1;
  };
  if (weights.values.type == Type::f4) return is(weights.scales, Type::e8m0);
  return is(weights.scales, Type::bf16) && is(weights.zero_points, Type::u8);
}

template <class Visit>
void for_each_part(Span span, int64_t size, Visit visit) {
  for (int64_t at = span.first; at < span.stop(); at += size) visit(Span{at, std::min(size, span.stop() - at)});
}

// Some of the weights, and where their first column lies among a job's sums.
struct Piece {
  Span k, columns;
  int64_t offset;
};

// visit(tile, line, lane) for the tiles that cover so many lines of a strip and lanes of a panel.
template <class Visit>
void for_each_tile(const Format& format, int64_t lines, int64_t lanes, Visit visit) {
  for (int64_t lane = 0, width; lane < lanes; lane += width) {
    width = piece_width(format, lanes - lane);
    const Tile* tile = &format.tiles.back();
    while (tile->width != width) --tile;
    for (int64_t line = 0; line < lines; line += tile->height) {
      while (tile != format.tiles.data() && tile[-1].width == width && tile[-1].height >= lines - line) --tile;
      visit(*tile, line, lane);
    }
  }
}

}  // namespace

struct Multiplier::Job {
  Operand x, weights;
  Span rows, k, columns;
  int64_t parts, twin;
  const Format* format;
  Word* sums;
  int64_t stride, part_stride;

  Span columns_of(int64_t part) const { return {columns.first + part * twin, columns.count}; }
  bool has_integers() const { return format->element != Type::f32 && format->element != Type::bf16; }

  // visit(piece, next), for pieces of the weights of up to so many words and columns. After the last, next is empty.
  template <class Visit>
  void for_each_piece(int64_t depth, int64_t width, Visit visit) const {
    const int64_t limit = depth * kWord / size_of(format->element);
    std::optional<Piece> waiting;
    for_each_part(k, round_up(ceil_div(k.count, ceil_div(k.count, limit)), kNibbleBlock), [&](Span some_k) {
      for (int64_t part = 0; part < parts; ++part) {
        for_each_part(columns_of(part), width, [&](Span some_columns) {
          const Piece next{some_k, some_columns, part * part_stride + some_columns.first - columns_of(part).first};
          if (waiting) visit(*waiting, next);
          waiting = next;
        });
      }
    });
    visit(*waiting, Piece{});
  }

  // To fetch the next piece while a strip of so many lines meets a panel of so many lanes.
  Lookahead lookahead(int64_t lines, int64_t lanes, Span now, const Piece& next) const {
    const Span runs = weights.along_k ? next.columns : next.k, run = weights.along_k ? next.k : next.columns;
    if (weights.picks || weights.values.step != 1 || runs.count == 0) return {};
    int64_t tiles = 0;
    for_each_tile(*format, lines, lanes, [&](const Tile&, int64_t, int64_t) { ++tiles; });
    const Lines from = weights.lines(runs.first, run.first);
    const int64_t bytes = weights.values.bytes(run.count) + reinterpret_cast<uintptr_t>(from.data) % kCacheLine;
    const int64_t rate =
        ceil_div(runs.count * ceil_div(bytes, kCacheLine), tiles * depth_of(now, *format) / kDepthStep);
    return {from.data, runs.count, from.stride, bytes, 0, rate};
  }

  void add_product(Lines strip, int64_t lines, const Word* panel, int64_t lanes, Span now, Word* to, int64_t to_stride,
                   Lookahead& ahead) const {
    const int64_t depth = depth_of(now, *format);
    for_each_tile(*format, lines, lanes, [&](const Tile& tile, int64_t line, int64_t lane) {
      tile.run(reinterpret_cast<const Word*>(strip[line]), strip.stride / kWord, panel + lane * depth, depth,
               to + line * to_stride + lane, to_stride, now.first == k.first, ahead);
    });
  }
};

Multiplier::Multiplier(int isa)
    : tiles_(kernels<TileKernels>(isa)), streams_(kernels<StreamKernels>(isa)), packer_(isa) {}

Sums Multiplier::multiply(Operand x, Operand weights, const Block& block, Precision precision, int64_t twin) const {
  const Array row_scales = defer_scales(x), column_scales = defer_scales(weights);
  Job job{x, weights, block.rows, block.k, block.columns, twin ? 2 : 1, twin, nullptr, nullptr, 0, 0};
  job.format = &choose_format(job, precision);
  job.part_stride =
      round_up(block.columns.count + kStripLines / 2, std::max(job.format->tiles.back().width, kLineWords));
  job.stride = padded_stride(job.parts * job.part_stride);
  job.sums = scratch.sums.hold<Word>(round_up(block.rows.count, kStripLines) * job.stride);

  if (block.k.count == 0) {
    std::fill_n(job.sums, block.rows.count * job.stride, 0);
  } else if (!stream(job, precision)) {
    const bool is_short = depth_of(job.k, *job.format) < job.rows.count && job.format->weight_element != Type::u8;
    weights.along_k && !is_short ? tile_with_weights_in_strips(job) : tile_with_weights_in_panels(job);
  }
  for (int64_t i = 0; job.format->weight_element == Type::u8 && i < block.rows.count; ++i) {
    const auto* line = reinterpret_cast<const int8_t*>(x.lines(block.rows.first + i, block.k.first)[0]);
    packer_.kernels().compensate(job.sums + i * job.stride, job.stride, line, block.k.count);
  }
  if (precision != Precision::exact) scale(job, row_scales, column_scales);
  const Type type = precision == Precision::exact ? Type::s32 : Type::f32;
  return {{job.sums, type, job.stride}, {job.sums + job.part_stride, type, job.stride}};
}

const Format& Multiplier::choose_format(const Job& job, Precision precision) const {
  const Operand &x = job.x, &weights = job.weights;
  const Format* format = nullptr;
  if (is_byte(x.values.type) && is_byte(weights.values.type) && !x.has_tables() && !weights.has_tables()) {
    const bool quads = x.values.type == Type::s8 && weights.values.type == Type::s8 && x.values.step == 1;
    if (quads && x.along_k && weights.along_k) format = tiles_.find(Type::s8);
    // Beyond this K, s32 sums of bytes could wrap where f32 ones only round.
    if (job.k.count > (1 << 15) && precision != Precision::exact) return *tiles_.find(Type::f32);
    return format ? *format : *tiles_.find(Type::s32);
  }
  const bool narrow = size_of(weights.values.type) <= 1 && Packer::fuses_tables(weights);
  const bool holds = !weights.has_tables() || (weights.scales.type == Type::e8m0 && !weights.zero_points.data);
  const bool in_bf16 =
      narrow ? holds || precision == Precision::bf16 : weights.values.type == Type::bf16 && !weights.has_tables();
  if (x.values.type == Type::bf16 && !x.has_tables() && in_bf16) format = tiles_.find(Type::bf16);
  return format ? *format : *tiles_.find(Type::f32);
}

// Streams the block if it has few rows and there is a kernel for it, which may take f32 in place of the job's format.
bool Multiplier::stream(Job& job, Precision precision) const {
  const Operand& weights = job.weights;
  const Type type = weights.values.type;
  if (weights.values.step != 1) return false;
  if (is_nibble(type) ? !has_scheme_tables(weights) || job.k.count % kNibbleBlock : weights.has_tables()) return false;
  const auto find = [&](Type element) {
    return streams_.find(type, element, weights.along_k, job.rows.count);
  };
  const bool whole_words = job.k.count * size_of(job.format->element) % kWord == 0;
  StreamKernel kernel = whole_words ? find(job.format->element) : StreamKernel{};
  const Format* format = is_nibble(type) || !kernel.run ? tiles_.find(Type::f32) : job.format;
  if (!kernel.run && precision != Precision::exact) kernel = find(Type::f32);
  if (!kernel.run) return false;
  stream(job, format->element, kernel);
  job.format = format;
  return true;
}

void Multiplier::stream(const Job& job, Type element, const StreamKernel& kernel) const {
  const Operand& weights = job.weights;
  const int64_t rows = job.rows.count;
  std::fill_n(job.sums, rows * job.stride, 0);
  for (int64_t at = job.k.first; at < job.k.stop(); at += kStreamDepth) {
    const Span k{at, std::min(kStreamDepth, job.k.stop() - at)};
    const int64_t words = round_up(k.count, kernel.elements * streams_.lanes) * size_of(element) / kWord;
    Word* x = scratch.x.hold<Word>(rows * padded_stride(words));
    Stream s{x, padded_stride(words), rows, {}, job.columns.count, k.count, {}, {}, nullptr, job.stride};
    packer_.rows(job.x, job.rows, k, element, x, s.x_stride, words);
    if (kernel.prepare) prepare(kernel, s);
    for (int64_t part = 0; part < job.parts; ++part) {
      const int64_t first = job.columns_of(part).first;
      const auto entries = [&](const Array& table) {
        return table.data ? Operand{table}.lines(first, k.first / kNibbleBlock) : Lines{};
      };
      s.weights = weights.along_k ? weights.lines(first, k.first) : weights.lines(k.first, first);
      s.scales = entries(weights.scales), s.zero_points = entries(weights.zero_points);
      s.sums = job.sums + part * job.part_stride;
      kernel.run(s);
    }
  }
}

// Gives the stream a copy of its x, as a kernel for 4-bit weights wants it.
void Multiplier::prepare(const StreamKernel& kernel, Stream& s) const {
  const int64_t lanes = streams_.lanes, elements = kernel.elements, runs = ceil_div(s.depth, elements * lanes);
  const int64_t stride = padded_stride((runs * kernel.parts + elements) * lanes);
  Word* prepared = scratch.prepared.hold<Word>(s.rows * stride);
  for (int64_t row = 0; row < s.rows; ++row) {
    for (int64_t run = 0; run < runs; ++run) {
      const Lines from{reinterpret_cast<const char*>(s.x + row * s.x_stride + run * elements * lanes),
                       elements * kWord};
      Word* to = prepared + row * stride + run * kernel.parts * lanes;
      packer_.kernels().transpose(from, lanes, elements, to, lanes);
      kernel.prepare(reinterpret_cast<float*>(to));
    }
  }
  s.x = prepared, s.x_stride = stride;
}

void Multiplier::tile_with_weights_in_strips(const Job& job) const {
  const Format& format = *job.format;
  const int64_t lanes = round_up(job.rows.count, format.tiles.back().width), stride = padded_stride(lanes);
  // As many panels of x as the cache holds, so that the weights are read in long runs.
  const int64_t panels = std::clamp<int64_t>(kPanelWords / kMaxDepth / round_up(job.rows.count, kLineWords), 1, 8);
  const int64_t panel_k = kMaxDepth * kWord / size_of(format.element);
  Word* x = scratch.x.hold<Word>(panels * lanes * kMaxDepth);
  Word* strip = scratch.weights.hold<Word>(kStripLines * kStripStride);
  Word* all_transposed = scratch.transposed.hold<Word>((job.stride + 2 * kStripLines) * stride);
  // Two strips make whole vectors for the transpose.
  job.for_each_piece(panels * kMaxDepth, 2 * kStripLines, [&](const Piece& piece, const Piece& next) {
    Word* transposed = all_transposed + (piece.k.count == job.k.count ? 0 : piece.offset * stride);
    Lookahead ahead = job.lookahead(piece.columns.count, job.rows.count, piece.k, next);
    for_each_part(piece.columns, kStripLines, [&](Span columns) {
      Word* sums = transposed + (columns.first - piece.columns.first) * stride;
      for_each_part(piece.k, panel_k, [&](Span k) {
        Word* panel = x + (k.first - piece.k.first) / panel_k * lanes * kMaxDepth;
        if (piece.offset == 0 && sums == transposed) packer_.panel(job.x, job.rows, k, format, panel);
        const bool in_place = Packer::is_strip(job.weights, columns, k, format);
        if (!in_place) packer_.strip(job.weights, columns, k, format, format.weight_element, strip);
        job.add_product(in_place ? job.weights.lines(columns.first, k.first) : lines_of(strip), columns.count, panel,
                        job.rows.count, k, sums, stride, ahead);
      });
    });
    if (piece.k.stop() < job.k.stop()) return;
    const Lines from{reinterpret_cast<char*>(transposed), stride * kWord};
    packer_.kernels().transpose(from, piece.columns.count, job.rows.count, job.sums + piece.offset, job.stride);
  });
}

void Multiplier::tile_with_weights_in_panels(const Job& job) const {
  const Format& format = *job.format;
  Word* strip = scratch.x.hold<Word>(round_up(job.rows.count, kStripLines) * kStripStride);
  Word* panel = scratch.weights.hold<Word>(round_up(kPanelWidth, format.tiles.back().width) * kPanelDepth);
  job.for_each_piece(kPanelDepth, kPanelWidth, [&](const Piece& piece, const Piece& next) {
    const auto& [k, columns, offset] = piece;
    if (offset == 0) packer_.strip(job.x, job.rows, k, format, format.element, strip);
    packer_.panel(job.weights, columns, k, format, panel);
    Lookahead ahead = job.lookahead(job.rows.count, columns.count, k, next);
    job.add_product(lines_of(strip), job.rows.count, panel, columns.count, k, job.sums + offset, job.stride, ahead);
  });
}

// Applies what scales there are, and leaves f32.
void Multiplier::scale(const Job& job, const Array& row_scales, const Array& column_scales) const {
  if (!row_scales.data && !column_scales.data && !job.has_integers()) return;
  const auto kernel = job.has_integers() ? packer_.kernels().scale_integers : packer_.kernels().scale_floats;
  const auto widen = [&](const Array& scales, Span span, float* to) {
    const View from{const_cast<char*>(scales.at(0, span.first)), scales.type, 0, scales.step};
    packer_.copy().run(from, {to, Type::f32, 0}, {1, span.count});
  };
  float* factors = column_scales.data ? scratch.scales.hold<float>(job.columns.count) : nullptr;
  for (int64_t part = 0; part < job.parts; ++part) {
    if (factors) widen(column_scales, job.columns_of(part), factors);
    for (int64_t i = 0, row = job.rows.first; i < job.rows.count; ++i, ++row) {
      float factor = 1;
      if (row_scales.data) widen(row_scales, {job.x.picks ? job.x.picks[row] : row, 1}, &factor);
      kernel(job.sums + i * job.stride + part * job.part_stride, job.columns.count, factor, factors);
    }
  }
}

}  // namespace dt
