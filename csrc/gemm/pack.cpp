#include "gemm/pack.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/isa.h"
#include "gemm/scratch.h"

namespace dt {
namespace {

constexpr int64_t kWholeLine = int64_t{1} << 33;

// Lines that are decoded together, on their way to a transpose or a zip. They stay in the first-level cache.
constexpr int64_t kStagedLines = 16;

thread_local struct {
  Buffer restrided, decoded, zipped, entries, second_level;
} scratch;

// Elements of a line that share an entry.
int64_t block_of(const Array& table) { return table.data && table.step ? table.block : kWholeLine; }

// Of the first-level data cache. Where the C library cannot tell, what most x86 cores have.
int64_t first_cache_ways() {
#if defined(_SC_LEVEL1_DCACHE_ASSOC)
  static const int64_t ways = sysconf(_SC_LEVEL1_DCACHE_ASSOC);
  if (ways > 0) return ways;
#endif
  return 8;
}

// Whether its lines are dense runs of `element`, which stand for themselves.
bool is_plain(const Operand& operand, Type element) {
  return operand.values.type == element && operand.values.step == 1 && !operand.has_tables();
}

View view_of(const Array& table, int64_t line, int64_t element) {
  const char* entry = table.at(line / table.line_block, element / table.block);
  return {const_cast<char*>(entry), table.type, table.line_stride, table.step};
}

// Whether `count` entries of each line follow those of the line before.
bool is_one_run(const Array& table, int64_t count) {
  return table.step == 1 && table.line_stride == count && table.line_block == 1;
}

// Whether all these lines have the same entries, in every table.
bool share_entries(const Operand& operand, Span lines) {
  for (const Array* table : {&operand.scales, &operand.zero_points, &operand.second_scales, &operand.float_offsets,
                             &operand.offset_scales}) {
    if (table->data && lines.first / table->line_block != (lines.stop() - 1) / table->line_block) return false;
  }
  return !operand.indices;
}

// visit(part) for each part of `span` that lies within one block.
template <class Visit>
void for_each_block(Span span, int64_t block, Visit visit) {
  for (int64_t first = span.first, stop; first < span.stop(); first = stop) {
    stop = std::min(span.stop(), (first / block + 1) * block);
    visit(Span{first, stop - first});
  }
}

}  // namespace

Packer::Packer(int isa)
    : kernels_(dt::kernels<PackKernels>(isa)),
      copy_(isa, {}),
      subtract_(isa, {with_operand("sub")}),
      multiply_(isa, {with_operand("mul")}),
      moves_(dt::kernels<WalkKernels>(isa)) {}

int64_t Packer::shared_block(const Operand& operand) {
  return std::min({block_of(operand.scales), block_of(operand.zero_points), block_of(operand.float_offsets)});
}

bool Packer::fuses_tables(const Operand& operand) {
  const int64_t block = shared_block(operand);
  const auto fits = [&](const Array& table) { return block_of(table) == block || block_of(table) == kWholeLine; };
  return size_of(operand.values.type) <= 1 && block % 8 == 0 && fits(operand.scales) && fits(operand.zero_points) &&
         fits(operand.float_offsets);
}

bool Packer::is_strip(const Operand& weights, Span outer, Span k, const TileSet& tiles, int64_t lanes) {
  const bool fills_tiles = outer.count % (tiles.unit ? tiles.shapes.front().height : tiles.strip_lines) == 0;
  if (!tiles.takes_any_stride || !fills_tiles || weights.indices) return false;
  if (!is_plain(weights, tiles.weight_element) || k.count % tiles.step_elements) return false;
  const Lines lines = weights.lines(outer.first, k.first);
  if ((reinterpret_cast<uintptr_t>(lines.data) | lines.stride) % sizeof(Word)) return false;
  // A matrix unit takes whole cache lines, so it needs them to stay only if it comes back often.
  if (tiles.unit && lanes <= 2 * tiles.shapes.back().width) return true;
  // Addresses that are 4 KiB apart share a set of the first-level cache. A tile's lines must not crowd each other out.
  constexpr int64_t kWayBytes = 4096;
  const int64_t together = tiles.unit ? tiles.strip_lines : tiles.strip_lines / 2;
  return together * std::gcd(lines.stride, kWayBytes) <= first_cache_ways() * kWayBytes;
}

// Writes `count` of a table's entries for each line, from the one that serves `element` on.
void Packer::widen(const Array& table, const int32_t* indices, Span lines, int64_t element, int64_t count,
                   float* to) const {
  if (indices) {
    for (int64_t i = 0; i < lines.count; ++i) {
      copy_.run(view_of(table, indices[lines.first + i], element), {to + i * count, Type::f32, 0}, {1, count});
    }
  } else if (table.line_block > 1) {
    for_each_block(lines, table.line_block, [&](Span part) {
      View from = view_of(table, part.first, element);
      from.row_stride = 0;
      copy_.run(from, {to + (part.first - lines.first) * count, Type::f32, count}, {part.count, count});
    });
  } else {
    const Extent extent = is_one_run(table, count) ? Extent{1, lines.count * count} : Extent{lines.count, count};
    copy_.run(view_of(table, lines.first, element), {to, Type::f32, count}, extent);
  }
}

// The tables of an operand that fuses them. Scales that it lacks are ones, and zero points zeros if they are needed.
BlockScales Packer::block_scales(const Operand& operand, Span lines, Span elements, bool needs_zero_points) const {
  const int64_t block = shared_block(operand), phase = elements.first % block;
  const int64_t blocks = ceil_div(phase + elements.count, block), size = lines.count * blocks;
  float* entries = scratch.entries.hold<float>(3 * size + kEntriesPadding);
  // A block of the second level is a whole number of the first's.
  const auto multiplied = [&](const Array& table, const Array& second, float* to) {
    const bool reads_bytes = second.data && table.type == Type::s8 && is_one_run(table, blocks) && !operand.indices;
    if (!reads_bytes) widen(table, operand.indices, lines, elements.first, blocks, to);
    if (!second.data) return to;
    const int64_t ratio = second.step ? second.block / block : kWholeLine, start = elements.first / block % ratio;
    const int64_t count = ceil_div(start + blocks, ratio);
    float* factors = scratch.second_level.hold<float>(lines.count * count + kEntriesPadding);
    widen(second, operand.indices, lines, elements.first, count, factors);
    const BlockScales second_level{factors, nullptr, nullptr, count, ratio, start};
    if (reads_bytes) {
      const auto* bytes = static_cast<const int8_t*>(view_of(table, lines.first, elements.first).data);
      kernels_.scale_byte_blocks(bytes, lines.count, blocks, second_level, to);
    } else {
      kernels_.scale_float_blocks(to, lines.count, blocks, second_level, to);
    }
    return to;
  };
  const auto filled = [&](float* to, float value) { return std::fill_n(to, size, value) - size; };
  BlockScales tables{nullptr, nullptr, nullptr, blocks, block, phase};
  tables.scales = operand.scales.data ? multiplied(operand.scales, operand.second_scales, entries) : filled(entries, 1);
  if (operand.zero_points.data) {
    tables.zero_points = multiplied(operand.zero_points, {}, entries + size);
  } else if (needs_zero_points) {
    tables.zero_points = filled(entries + size, 0);
  }
  if (operand.float_offsets.data) {
    tables.offsets = multiplied(operand.float_offsets, operand.offset_scales, entries + 2 * size);
  }
  return tables;
}

FormattedLines Packer::formatted(const Operand& weights, Format format, Span lines, Span elements) const {
  const GeneralFormat* general = general_format(format);
  if (!general) return weights.formatted(lines.first, elements.first);
  const bool are_alike = share_entries(weights, lines);
  BlockScales tables =
      block_scales(weights, {lines.first, are_alike ? 1 : lines.count}, elements, general->shift == Shift::zero_points);
  if (are_alike) tables.stride = 0;
  const auto lines_of = [&](const float* entries) {
    return entries ? Lines{reinterpret_cast<const char*>(entries), tables.stride * size_of(Type::f32)} : Lines{};
  };
  return {weights.lines(lines.first, elements.first), lines_of(tables.scales), lines_of(tables.zero_points),
          lines_of(tables.offsets)};
}

// Writes some lines' elements as `element`, and then zeros until each has `padded` bytes.
void Packer::decode(const Operand& operand, Span lines, Span elements, Type element, void* to, int64_t to_stride,
                    int64_t padded) const {
  const Array& values = operand.values;
  Lines from = operand.lines(lines.first, elements.first);
  if (values.step != 1) {
    const int64_t width = size_of(values.type), stride = elements.count * width;
    char* dense = scratch.restrided.hold<char>(lines.count * stride);
    for (int64_t i = 0; i < lines.count; ++i) {
      moves_.by_width[width / 2].copy(dense + i * stride, {0, width}, from[i], {0, values.step * width}, 1,
                                      elements.count);
    }
    from = {dense, stride};
  }
  const bool fused = operand.has_tables() && fuses_tables(operand);
  const BlockScales blocks = fused ? block_scales(operand, lines, elements, true) : BlockScales{};
  kernels_.find_decode(values.type, element)(from, lines.count, elements.count, blocks, static_cast<char*>(to),
                                             to_stride);
  if (!fused) {
    const View floats{to, Type::f32, to_stride / size_of(Type::f32)};
    apply(subtract_, operand.zero_points, lines, elements, floats);
    apply(multiply_, operand.scales, lines, elements, floats);
  }
  const int64_t bytes = elements.count * size_of(element);
  for (int64_t i = 0; bytes < padded && i < lines.count; ++i) {
    std::memset(static_cast<char*>(to) + i * to_stride + bytes, 0, padded - bytes);
  }
}

// Applies a table of any blocks to decoded values. It takes rectangles in which, along each side, the entry changes at
// every step or not at all.
void Packer::apply(const Chain& step, const Array& table, Span lines, Span elements, View values) const {
  if (!table.data) return;
  for_each_block(lines, table.line_block > 1 ? table.line_block : kWholeLine, [&](Span rows) {
    for_each_block(elements, table.block > 1 ? table.block : kWholeLine, [&](Span columns) {
      View entries = view_of(table, rows.first, columns.first), part = values;
      if (table.line_block > 1) entries.row_stride = 0;
      if (table.block > 1) entries.column_stride = 0;
      part.data = static_cast<float*>(values.data) + (rows.first - lines.first) * values.row_stride +
                  (columns.first - elements.first);
      step.run_views(part, part, {rows.count, columns.count}, &entries);
    });
  });
}

// The lines themselves if they need no change, or else their decoded and padded copy.
Lines Packer::decoded(const Operand& operand, Span lines, Span elements, Type element, int64_t padded_lines,
                      int64_t padded_bytes) const {
  if (is_plain(operand, element) && lines.count == padded_lines && elements.count * size_of(element) == padded_bytes) {
    return operand.lines(lines.first, elements.first);
  }
  const int64_t stride = round_up(padded_bytes, kCacheLine) | kCacheLine;
  char* staged = scratch.decoded.hold<char>(padded_lines * stride);
  if (lines.count) decode(operand, lines, elements, element, staged, stride, padded_bytes);
  std::memset(staged + lines.count * stride, 0, (padded_lines - lines.count) * stride);
  return {staged, stride};
}

void Packer::rows(const Operand& operand, Span outer, Span k, Type element, Word* to, int64_t to_stride,
                  int64_t words) const {
  if (operand.along_k) return decode(operand, outer, k, element, to, to_stride * sizeof(Word), words * sizeof(Word));
  const int64_t width = size_of(element);
  const Lines from = decoded(operand, k, outer, element, k.count, outer.count * width);
  std::fill_n(to, outer.count * to_stride, 0);
  for (int64_t p = 0; p < k.count; ++p) {
    moves_.by_width[width / 2].copy(reinterpret_cast<char*>(to) + p * width, {0, to_stride * size_of(Type::s32)},
                                    from[p], {0, width}, 1, outer.count);
  }
}

void Packer::strip(const Operand& operand, Span outer, Span k, const TileSet& tiles, Type element, Word* to) const {
  constexpr int64_t kWord = sizeof(Word);
  const int64_t depth = depth_of(k.count, tiles), joined = kWord / size_of(element);
  // What a tile reads past the last line is never used, but stale subnormals would slow it down.
  const int64_t read = tiles.pack_strip ? tiles.most_steps * tiles.step_words : depth;
  for (int64_t line = outer.count; line % (tiles.strip_lines / 2); ++line)
    std::fill_n(to + line * kStripStride, read, 0);
  if (tiles.pack_strip)
    return tiles.pack_strip(formatted(operand, tiles.strip_format(), outer, k), outer.count, k.count / kScaleBlock, to);
  if (operand.along_k) return decode(operand, outer, k, element, to, kStripStride * kWord, depth * kWord);

  const int64_t stride = round_up(outer.count, kStagedLines) | kStagedLines;
  Word* zipped = scratch.zipped.hold<Word>(kStagedLines * stride);
  for (int64_t p = 0; p < depth; p += kStagedLines) {
    const int64_t words = std::min(kStagedLines, depth - p);
    const Span lines{k.first + p * joined, std::min(words * joined, k.count - p * joined)};
    Lines from = decoded(operand, lines, outer, element, words * joined, outer.count * size_of(element));
    if (joined > 1) {
      tiles.zip(from, words, outer.count, zipped, stride);
      from = {reinterpret_cast<char*>(zipped), stride * kWord};
    }
    kernels_.transpose(from, words, outer.count, to + p, kStripStride);
  }
}

void Packer::panel(const Operand& operand, Span outer, Span k, const TileSet& tiles, Word* to) const {
  const Type element = tiles.element;
  const int64_t depth = depth_of(k.count, tiles), joined = sizeof(Word) / size_of(element);
  const auto for_each_piece = [&](auto visit) {
    for (int64_t at = 0, width; at < outer.count; at += width) {
      width = piece_width(tiles, outer.count - at);
      visit(at, std::min(width, outer.count - at), width);
    }
  };
  if (tiles.pack_panel) {
    const FormattedLines from = formatted(operand, tiles.panel_format(), outer, k);
    for_each_piece([&](int64_t at, int64_t count, int64_t width) {
      tiles.pack_panel(from.from(at), count, k.count / kScaleBlock, width, to + at * depth);
    });
  } else if (operand.along_k) {
    for_each_piece([&](int64_t at, int64_t count, int64_t width) {
      for (int64_t i = 0; i < count; i += kStagedLines) {
        const Span lines{outer.first + at + i, std::min(kStagedLines, count - i)};
        const Lines from = decoded(operand, lines, k, element, lines.count, depth * sizeof(Word));
        kernels_.transpose(from, lines.count, depth, to + at * depth + i, width);
      }
    });
  } else {
    for (int64_t p = 0; p < depth; p += kStagedLines / joined) {
      const int64_t words = std::min(kStagedLines / joined, depth - p);
      const Span lines{k.first + p * joined, std::clamp<int64_t>(k.count - p * joined, 0, words * joined)};
      const Lines from = decoded(operand, lines, outer, element, words * joined, outer.count * size_of(element));
      for_each_piece([&](int64_t at, int64_t count, int64_t width) {
        const Lines piece{from.data + at * size_of(element), from.stride, from.indices};
        tiles.zip(piece, words, count, to + at * depth + p * width, width);
      });
    }
  }
  if (tiles.narrow_panel) {
    for_each_piece([&](int64_t at, int64_t, int64_t width) { tiles.narrow_panel(to + at * depth, depth * width); });
  }
}

}  // namespace dt
