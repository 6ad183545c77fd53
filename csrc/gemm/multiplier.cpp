// The cache blocking around each of the chooser's methods.
#include "gemm/multiplier.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

#include "gemm/scratch.h"
#include "gemm/tables_ahead.h"

namespace dt {
namespace {

constexpr int64_t kWord = sizeof(Word), kLineWords = kCacheLine / kWord;

// A stream takes this much of K at a time, and copies this many columns at a time if it cannot read them in place.
constexpr int64_t kStreamDepth = 8192, kCopiedColumns = 16;

// The entries of a table that are widened at a time, for a stream in one of kGeneralFormats. They stay in the
// second-level cache, and serve enough columns for the codes to be read in long sequences.
constexpr int64_t kWidenedEntries = 32 << 10;

// The words of x's panels that stay in the second-level cache.
constexpr int64_t kPanelWords = 64 << 10;

thread_local struct {
  Buffer x, decoded, weights, transposed, sums, scales, permuted, places;
} scratch;

// An odd number of cache lines, so that rows fall in different sets.
int64_t padded_stride(int64_t words) { return round_up(words, kLineWords) | kLineWords; }

Lines lines_of(const void* first, int64_t words_apart = kStripStride) {
  return {static_cast<const char*>(first), words_apart * kWord};
}

template <class Visit>
void for_each_part(Span span, int64_t size, Visit visit) {
  for (int64_t at = span.first; at < span.stop(); at += size) visit(Span{at, std::min(size, span.stop() - at)});
}

// The weights that are packed at one time, and where their first column lies in a row of the job's sums.
struct Piece {
  Span k, columns;
  int64_t offset;
};

// visit(tile, lane) for each piece of a panel of so many lanes, with the tallest tile of its width.
template <class Visit>
void for_each_width(const TileSet& tiles, int64_t lanes, Visit visit) {
  for (int64_t lane = 0, width; lane < lanes; lane += width) {
    width = piece_width(tiles, lanes - lane);
    const Tile* tile = &tiles.shapes.back();
    while (tile->width != width) --tile;
    visit(tile, lane);
  }
}

// visit(tile, line, lane) for the tiles that cover so many lines of a strip and lanes of a panel.
template <class Visit>
void for_each_tile(const TileSet& tiles, int64_t lines, int64_t lanes, Visit visit) {
  for_each_width(tiles, lanes, [&](const Tile* tile, int64_t lane) {
    for (int64_t line = 0; line < lines; line += tile->height) {
      while (tile != tiles.shapes.data() && tile[-1].width == tile->width && tile[-1].height >= lines - line) --tile;
      visit(*tile, line, lane);
    }
  });
}

int64_t count_tiles(const TileSet& tiles, int64_t lines, int64_t lanes) {
  int64_t count = 0;
  for_each_width(tiles, lanes, [&](const Tile* tile, int64_t) { count += ceil_div(lines, tile->height); });
  return count;
}

// Holds a matrix unit, if there is one, for as long as it lives.
class UnitInUse {
 public:
  explicit UnitInUse(const MatrixUnit* unit) : unit_(unit) {
    if (unit_) unit_->acquire();
  }
  UnitInUse(const UnitInUse&) = delete;
  ~UnitInUse() {
    if (unit_) unit_->release();
  }

 private:
  const MatrixUnit* unit_;
};

// A task on its way through the kernel that was chosen for it. It has one range of columns or two.
struct Job {
  const Packer& packer;
  const TileSet& tiles;
  const Operand &x, &weights;
  Span rows, k, columns;
  int64_t ranges, second_offset;
  Word* sums;
  int64_t stride, range_stride;  // Between the rows of the sums, and between the ranges in a row.

  Span columns_of(int64_t range) const { return {columns.first + range * second_offset, columns.count}; }

  void stream(const StreamKernel& kernel) const;
  void stage_rows(const StreamKernel& kernel, Span some_k, Stream& stream) const;
  void strip_tiles() const;
  void panel_tiles() const;
  void compensate() const;
  void scale(const Array& row_scales, const Array& column_scales) const;

  // visit(piece, next), for pieces of the weights of up to so much of K and so many columns. The last has an empty
  // next.
  template <class Visit>
  void for_each_piece(int64_t most_k, int64_t width, Visit visit) const {
    std::optional<Piece> waiting;
    const int64_t grain = std::max(kScaleBlock, tiles.step_elements);
    for_each_part(k, round_up(ceil_div(k.count, ceil_div(k.count, most_k)), grain), [&](Span some_k) {
      for (int64_t range = 0; range < ranges; ++range) {
        for_each_part(columns_of(range), width, [&](Span some_columns) {
          const Piece next{some_k, some_columns, range * range_stride + some_columns.first - columns_of(range).first};
          if (waiting) visit(*waiting, next);
          waiting = next;
        });
      }
    });
    visit(*waiting, Piece{});
  }

  // Spreads the prefetches of the next piece over the tiles in which a strip of `lines` meets a panel of `lanes`.
  Lookahead lookahead(int64_t lines, int64_t lanes, Span now, const Piece& next) const {
    const Span runs = weights.along_k ? next.columns : next.k, run = weights.along_k ? next.k : next.columns;
    if (weights.indices || weights.values.step != 1 || runs.count == 0) return {};
    const int64_t steps = count_tiles(tiles, lines, lanes) * ceil_div(now.count, tiles.step_elements);
    const Lines from = weights.lines(runs.first, run.first);
    const int64_t bytes = weights.values.bytes(run.count) + reinterpret_cast<uintptr_t>(from.data) % kCacheLine;
    const int64_t each = ceil_div(runs.count, tiles.unit ? tiles.unit->sequences : 1);
    const int64_t rate = ceil_div(each * ceil_div(bytes, kCacheLine), steps);
    return {from.data, each, from.stride, bytes, 0, rate, each * from.stride};
  }

  void add_product(Lines strip, int64_t lines, const Word* panel, int64_t lanes, Span now, Word* to, int64_t to_stride,
                   Lookahead& ahead, TablesAhead* tables = nullptr) const {
    const int64_t depth = depth_of(now.count, tiles);
    for_each_tile(tiles, lines, lanes, [&](const Tile& tile, int64_t line, int64_t lane) {
      if (tables) tables->ask_for_a_share();
      tile.run(reinterpret_cast<const Word*>(strip[line]), strip.stride / kWord, panel + lane * depth, depth,
               to + line * to_stride + lane, to_stride, now.first == k.first, ahead);
    });
  }
};

// Runs a stream on aligned copies of its columns, a few at a time.
void run_on_copies(const StreamKernel& kernel, const Stream& whole, int64_t column_bytes) {
  const int64_t stride = round_up(column_bytes, kernel.alignment);
  char* copies = scratch.weights.hold<char>(kCopiedColumns * stride);
  for_each_part({0, whole.columns}, kCopiedColumns, [&](Span columns) {
    Stream part = whole;
    part.weights = whole.weights.from(columns.first);
    for (int64_t i = 0; i < columns.count; ++i) std::memcpy(copies + i * stride, part.weights.codes[i], column_bytes);
    part.weights.codes = {copies, stride};
    part.columns = columns.count;
    part.sums += columns.first;
    kernel.run(part);
  });
}

void Job::stream(const StreamKernel& kernel) const {
  std::fill_n(sums, rows.count * stride, 0);
  const bool widens = is_general(kernel.weights);
  for_each_part(k, kStreamDepth, [&](Span some_k) {
    Stream s{nullptr, 0, rows.count, {}, 0, some_k.count, nullptr, stride};
    // Blocks are powers of two, as kStreamDepth is. So `some_k` either starts a block, or lies within one.
    s.block_bits = __builtin_ctzll(std::min(Packer::shared_block(weights), kStreamDepth));
    const int64_t width = widens ? kWidenedEntries / ceil_div(some_k.count, 1 << s.block_bits) : columns.count;
    stage_rows(kernel, some_k, s);
    for (int64_t range = 0; range < ranges; ++range) {
      for_each_part(columns_of(range), width, [&](Span part) {
        s.weights = weights.along_k ? packer.formatted(weights, kernel.weights, part, some_k)
                                    : packer.formatted(weights, kernel.weights, some_k, part);
        s.columns = part.count;
        s.sums = sums + range * range_stride + part.first - columns_of(range).first;
        if ((reinterpret_cast<uintptr_t>(s.weights.codes.data) | s.weights.codes.stride) & (kernel.alignment - 1)) {
          run_on_copies(kernel, s, weights.values.bytes(some_k.count));
        } else {
          kernel.run(s);
        }
      });
    }
  });
}

// Gives the stream a copy of its rows of x, in the form that the kernel takes.
void Job::stage_rows(const StreamKernel& kernel, Span some_k, Stream& s) const {
  const int64_t run = kernel.run_elements, runs = ceil_div(some_k.count, run);
  const int64_t run_words = kernel.prepared_words ? kernel.prepared_words : run * size_of(kernel.element) / kWord;
  s.x_stride = padded_stride(runs * run_words);
  Word* staged = scratch.x.hold<Word>(rows.count * s.x_stride);
  s.x = staged;
  if (!kernel.prepared_words) return packer.rows(x, rows, some_k, kernel.element, staged, s.x_stride, runs * run_words);

  const auto for_each_run = [&](auto prepare) {
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t i = 0; i < runs; ++i) prepare(row, i * run, staged + row * s.x_stride + i * run_words);
    }
  };
  if (kernel.prepare_blocks) {
    const FormattedLines from = x.formatted(rows.first, some_k.first);
    for_each_run([&](int64_t row, int64_t at, Word* to) {
      kernel.prepare_blocks(reinterpret_cast<const int8_t*>(from.codes[row]) + at,
                            reinterpret_cast<const float*>(from.scales[row]) + at / kScaleBlock,
                            std::min(run, some_k.count - at) / kScaleBlock, to);
    });
  } else {
    const int64_t floats_stride = padded_stride(runs * run);
    float* floats = scratch.decoded.hold<float>(rows.count * floats_stride);
    packer.rows(x, rows, some_k, Type::f32, reinterpret_cast<Word*>(floats), floats_stride, runs * run);
    for_each_run(
        [&](int64_t row, int64_t at, Word* to) { kernel.prepare_floats(floats + row * floats_stride + at, to); });
  }
}

void Job::strip_tiles() const {
  const int64_t lanes = round_up(rows.count, tiles.shapes.back().width), transposed_stride = padded_stride(lanes);
  const int64_t panel_k = tiles.most_steps * tiles.step_elements, panel_depth = depth_of(panel_k, tiles);
  // As many panels of x as the cache holds, so that the weights are read in long runs.
  const int64_t room = tiles.unit ? 2 * kPanelWords : kPanelWords;  // Cores with a matrix unit have larger caches.
  const int64_t panels = std::clamp<int64_t>(room / panel_depth / round_up(rows.count, kLineWords), 1, 8);
  Word* all_panels = scratch.x.hold<Word>(panels * lanes * panel_depth);
  Word* strip = scratch.weights.hold<Word>(tiles.strip_lines * kStripStride);
  Word* all_transposed = scratch.transposed.hold<Word>((stride + 2 * tiles.strip_lines) * transposed_stride);
  // A piece's strips make whole vectors for the transpose.
  for_each_piece(panels * panel_k, std::lcm(tiles.strip_lines, kLineWords), [&](const Piece& piece, const Piece& next) {
    Word* transposed = all_transposed + (piece.k.count == k.count ? 0 : piece.offset * transposed_stride);
    Lookahead ahead = lookahead(piece.columns.count, rows.count, piece.k, next);
    for_each_part(piece.columns, tiles.strip_lines, [&](Span some_columns) {
      Word* to = transposed + (some_columns.first - piece.columns.first) * transposed_stride;
      for_each_part(piece.k, panel_k, [&](Span some_k) {
        Word* panel = all_panels + (some_k.first - piece.k.first) / panel_k * lanes * panel_depth;
        if (piece.offset == 0 && to == transposed) packer.panel(x, rows, some_k, tiles, panel);
        const bool in_place = Packer::is_strip(weights, some_columns, some_k, tiles, rows.count);
        if (!in_place) packer.strip(weights, some_columns, some_k, tiles, tiles.weight_element, strip);
        add_product(in_place ? weights.lines(some_columns.first, some_k.first) : lines_of(strip), some_columns.count,
                    panel, rows.count, some_k, to, transposed_stride, ahead);
      });
    });
    if (piece.k.stop() < k.stop()) return;
    const Lines from = lines_of(transposed, transposed_stride);
    packer.kernels().transpose(from, piece.columns.count, rows.count, sums + piece.offset, stride);
  });
}

void Job::panel_tiles() const {
  Word* strip = scratch.x.hold<Word>(round_up(rows.count, tiles.strip_lines) * kStripStride);
  Word* panel = scratch.weights.hold<Word>(round_up(tiles.panel_width, tiles.shapes.back().width) * tiles.panel_depth);
  const int64_t panel_k = tiles.panel_depth / tiles.step_words * tiles.step_elements;
  for_each_piece(panel_k, tiles.panel_width, [&](const Piece& piece, const Piece& next) {
    if (piece.offset == 0) packer.strip(x, rows, piece.k, tiles, tiles.element, strip);
    packer.panel(weights, piece.columns, piece.k, tiles, panel);
    Lookahead ahead = lookahead(rows.count, piece.columns.count, piece.k, next);
    std::optional<TablesAhead> tables;
    if (tiles.scales_blocks() && next.k.first == k.first) {
      tables.emplace(weights, next.columns, count_tiles(tiles, rows.count, piece.columns.count));
    }
    add_product(lines_of(strip), rows.count, panel, piece.columns.count, piece.k, sums + piece.offset, stride, ahead,
                tables ? &*tables : nullptr);
  });
}

void Job::compensate() const {
  const Lines lines = x.lines(rows.first, k.first);
  for (int64_t i = 0; i < rows.count; ++i) {
    tiles.compensate(sums + i * stride, stride, reinterpret_cast<const int8_t*>(lines[i]), k.count);
  }
}

// Applies what scales there are, and leaves f32.
void Job::scale(const Array& row_scales, const Array& column_scales) const {
  if (!row_scales.data && !column_scales.data && !tiles.has_integer_sums()) return;
  const auto kernel = tiles.has_integer_sums() ? packer.kernels().scale_integers : packer.kernels().scale_floats;
  const auto widen = [&](const Array& scales, Span span, float* to) {
    const View from{const_cast<char*>(scales.at(0, span.first)), scales.type, 0, scales.step};
    packer.copy().run(from, {to, Type::f32, 0}, {1, span.count});
  };
  float* factors = column_scales.data ? scratch.scales.hold<float>(columns.count) : nullptr;
  for (int64_t range = 0; range < ranges; ++range) {
    if (factors) widen(column_scales, columns_of(range), factors);
    for (int64_t i = 0, row = rows.first; i < rows.count; ++i, ++row) {
      float factor = 1;
      if (row_scales.data) widen(row_scales, {x.indices ? x.indices[row] : row, 1}, &factor);
      kernel(sums + i * stride + range * range_stride, columns.count, factor, factors);
    }
  }
}

// Removes the weights' permutation, and gives its entries side by side and within range.
const int32_t* take_places(Operand& weights, int64_t step, int64_t count) {
  const auto* given = static_cast<const int32_t*>(std::exchange(weights.permutation, {}).data);
  int32_t* places = scratch.places.hold<int32_t>(count);
  for (int64_t i = 0; i < count; ++i) places[i] = std::clamp<int64_t>(given[i * step], 0, count - 1);
  return places;
}

// So many rows are permuted side by side. With under half as many, it is faster to take each alone.
constexpr int64_t kPermutedRows = kLineWords;

// Adds element i of each row to its places[i]-th, from zero, which also serves a table that repeats a place. Several
// rows are transposed, so that they move together as vectors. Returns the result, which may have replaced `rows`.
float* permute_rows(const PackKernels& kernels, const int32_t* places, int64_t k, float* rows, int64_t count,
                    int64_t stride) {
  float* moved = scratch.transposed.hold<float>((2 * kPermutedRows + 1) * k);
  if (count == 1) {
    std::fill_n(moved, k, 0);
    for (int64_t i = 0; i < k; ++i) moved[places[i]] += rows[i];
    return moved;
  }
  float *given = moved + kPermutedRows * k, *ones = given + kPermutedRows * k;
  std::fill_n(moved, kPermutedRows * k, 0);
  std::fill_n(ones, k, 1);
  kernels.transpose(lines_of(rows, stride), count, k, reinterpret_cast<Word*>(given), kPermutedRows);
  kernels.scatter_add(lines_of(given, kPermutedRows), k, count, ones, places, moved, kPermutedRows);
  kernels.transpose(lines_of(moved, kPermutedRows), k, count, reinterpret_cast<Word*>(rows), stride);
  return rows;
}

}  // namespace

// The task's rows of x are put in the order in which the weights are stored.
Sums Multiplier::permute_x(const Operand& x, Operand weights, Task task, Precision precision,
                           int64_t second_offset) const {
  const int64_t step = weights.permuted_k_stride(), k = task.k.count, stride = padded_stride(k), rows = task.rows.count;
  float* floats = scratch.permuted.hold<float>((kPermutedRows + rows) * stride);
  const Type type = permuted_type(x, precision);
  const Array moved{floats + kPermutedRows * stride, type, 0, stride * kWord / size_of(type), 1};
  const int32_t* places = take_places(weights, step, k);
  for (int64_t row = 0, count; row < rows && k > 0; row += count) {
    count = rows - row < kPermutedRows / 2 ? 1 : std::min(rows - row, kPermutedRows);
    packer_.rows(x, {task.rows.first + row, count}, task.k, Type::f32, reinterpret_cast<Word*>(floats), stride, k);
    float* permuted = permute_rows(packer_.kernels(), places, k, floats, count, stride);
    packer_.copy().run({permuted, Type::f32, stride}, {const_cast<char*>(moved.at(row, 0)), type, moved.line_stride},
                       {count, k});
  }
  task.rows.first = 0;
  return multiply({moved}, weights, task, precision, second_offset);
}

// The sums come out in the order in which the weights are stored, and each row is then put in the logical one.
Sums Multiplier::permute_sums(const Operand& x, Operand weights, const Task& task, Precision precision) const {
  const int64_t step = weights.permuted_columns_stride(), n = task.columns.count;
  const int32_t* places = take_places(weights, step, n);
  const Sums sums = multiply(x, weights, task, precision);
  float* stored = scratch.permuted.hold<float>(n);
  for (int64_t row = 0; row < task.rows.count; ++row) {
    float* to = static_cast<float*>(sums.first.data) + row * sums.first.row_stride;
    std::copy_n(to, n, stored);
    for (int64_t j = 0; j < n; ++j) to[j] = stored[places[j]];
  }
  return sums;
}

Sums Multiplier::multiply(Operand x, Operand weights, const Task& task, Precision precision,
                          int64_t second_offset) const {
  if (weights.permuted_k_stride()) return permute_x(x, weights, task, precision, second_offset);
  if (weights.permuted_columns_stride()) return permute_sums(x, weights, task, precision);
  const Array row_scales = x.take_scales_of_sums(), column_scales = weights.take_scales_of_sums();
  const Choice choice = chooser_.choose(x, weights, task.rows.count, task.k.count, precision);
  const TileSet& tiles = *choice.tiles;

  // The last tile of a range may write past its columns, and that of a task past its rows.
  const int64_t ranges = second_offset ? 2 : 1, grain = std::max(tiles.shapes.back().width, kLineWords);
  const int64_t range_stride = round_up(task.columns.count + tiles.strip_lines / 2, grain);
  const int64_t stride = padded_stride(ranges * range_stride);
  Word* sums = scratch.sums.hold<Word>(round_up(task.rows.count, tiles.strip_lines) * stride);
  const Job job{packer_, tiles,         x,    weights, task.rows,   task.k, task.columns,
                ranges,  second_offset, sums, stride,  range_stride};

  if (task.k.count == 0) {
    std::fill_n(sums, task.rows.count * stride, 0);
  } else {
    record(choice, task.rows.count);
    const UnitInUse in_use(tiles.unit);
    if (choice.stream) job.stream(*choice.stream);
    if (choice.method == Method::strip_tiles) job.strip_tiles();
    if (choice.method == Method::panel_tiles) job.panel_tiles();
    if (tiles.compensate) job.compensate();
  }
  if (precision != Precision::exact) job.scale(row_scales, column_scales);
  const Type type = precision == Precision::exact ? Type::s32 : Type::f32;
  return {{sums, type, stride}, {sums + range_stride, type, stride}};
}

}  // namespace dt
