#include "gemm/choose.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "base/isa.h"
#include "gemm/pack.h"

namespace dt {
namespace {

// Beyond this K, s32 sums of bytes could wrap where f32 ones only round.
constexpr int64_t kMostIntegerDepth = 1 << 15;

bool is_byte(Type type) { return type == Type::s8 || type == Type::u8; }

// The row that describes the operand, if its elements are dense and K cuts no block.
template <size_t Count>
Format format_among(const FormatDefinition (&rows)[Count], const Operand& operand, int64_t k) {
  const auto is = [&](const Array& table, std::optional<Type> type, int64_t block) {
    if (!table.data) return !type;
    const bool by_block = (table.step ? table.step == 1 && table.block == block : k == block) && table.line_block == 1;
    return table.type == type && by_block && operand.along_k && k % block == 0;
  };
  for (const FormatDefinition& row : rows) {
    if (operand.values.type == row.codes && operand.values.step == 1 && is(operand.scales, row.scales, row.block) &&
        is(operand.zero_points, row.zero_points, row.block) &&
        is(operand.float_offsets, row.float_offsets, row.block) &&
        is(operand.second_scales, row.second_level, kSuperBlock) &&
        is(operand.offset_scales, row.float_offsets ? row.second_level : std::nullopt, kSuperBlock))
      return row.format;
  }
  return Format::other;
}

// The row of kGeneralFormats that describes the weights, if K fills whole words of their codes.
Format general_format_of(const Operand& weights, int64_t k) {
  const Array& codes = weights.values;
  const int64_t block = Packer::shared_block(weights);
  const bool lie_well = weights.along_k && codes.step == 1 && !weights.indices && !weights.is_cut;
  if (!lie_well || !Packer::fuses_tables(weights) || block & (block - 1)) return Format::other;
  for (const GeneralFormat& row : kGeneralFormats) {
    const bool has_shift = (row.shift == Shift::offsets) == bool(weights.float_offsets.data) &&
                           (row.shift == Shift::zero_points || !weights.zero_points.data);
    if (codes.type == row.codes && has_shift && k % (is_nibble(codes.type) ? 8 : 4) == 0) return row.format;
  }
  return Format::other;
}

// Only activations are read as s8_blocks.
Format weights_format(const Operand& weights, int64_t k) {
  const Format format = format_among(kFormats, weights, k);
  return format == Format::other || format == Format::s8_blocks ? general_format_of(weights, k) : format;
}

const StreamKernel* find_stream(const std::vector<StreamKernel>& table, const Operand& weights, Format format,
                                Type element, int64_t rows, int64_t k) {
  const int64_t block = Packer::shared_block(weights);
  for (const StreamKernel& row : table) {
    const bool reads = row.weights == format && row.element == element && row.along_k == weights.along_k;
    if (reads && rows <= row.most_rows && block >= row.least_block && k % row.depth_grain == 0) return &row;
  }
  return nullptr;
}

const TileSet* find_tiles(const std::vector<TileSet>& sets, Type element) {
  for (const TileSet& tiles : sets) {
    if (tiles.element == element) return &tiles;
  }
  return nullptr;
}

bool are_plain_bytes(const Operand& x, const Operand& weights) {
  return is_byte(x.values.type) && is_byte(weights.values.type) && !x.has_tables() && !weights.has_tables();
}

bool are_signed(const Operand& x, const Operand& weights) {
  return x.values.type == Type::s8 && weights.values.type == Type::s8;
}

bool sums_could_wrap(int64_t k, Precision precision) { return k > kMostIntegerDepth && precision != Precision::exact; }

bool is_plain_bf16(const Operand& operand) { return operand.values.type == Type::bf16 && !operand.has_tables(); }

// bf16 holds any code of a byte or less, and any such code times a power of two.
bool weights_fit_bf16(const Operand& weights, Precision precision) {
  const bool is_narrow = size_of(weights.values.type) <= 1 && Packer::fuses_tables(weights);
  const bool decodes_exactly =
      !weights.has_tables() || (weights.scales.type == Type::e8m0 && !weights.zero_points.data &&
                                !weights.second_scales.data && !weights.float_offsets.data);
  return is_narrow ? decodes_exactly || precision == Precision::bf16 : is_plain_bf16(weights);
}

// Sums of bf16 cannot be scaled by blocks on the way. Bytes times their scales lose less in bf16 than they did as
// bytes.
bool factors_fit_bf16(const Operand& x, const Operand& weights, int64_t k, Precision precision) {
  const bool is_quantized = format_among(kFormats, x, k) == Format::s8_blocks ||
                            (x.values.type == Type::e4m3 && !x.zero_points.data && Packer::fuses_tables(x));
  return (is_plain_bf16(x) || (is_quantized && precision == Precision::bf16)) && weights_fit_bf16(weights, precision);
}

// With a short K, transposing the weights costs less than transposing the sums. A matrix unit gains more from
// a strip, which it reads in place. Only a strip can offset the weights.
Method tiling(const TileSet& tiles, const Operand& weights, int64_t rows, int64_t k) {
  if (tiles.scales_blocks()) return tiles.weights_are_panel ? Method::panel_tiles : Method::strip_tiles;
  const bool is_short = depth_of(k, tiles) * (tiles.unit ? 2 : 1) < rows && !tiles.compensate;
  return weights.along_k && !is_short ? Method::strip_tiles : Method::panel_tiles;
}

const char* name_of(Format format) {
  for (const FormatDefinition& row : kFormats) {
    if (row.format == format) return row.name;
  }
  for (const FormatDefinition& row : kGgufFormats) {
    if (row.format == format) return row.name;
  }
  const GeneralFormat* general = general_format(format);
  return general ? general->name : "other";
}

struct {
  std::atomic<bool> on{false};
  std::mutex mutex;
  std::vector<std::pair<KernelName, int64_t>> tasks;
} recording;

}  // namespace

KernelName Choice::name() const {
  constexpr const char* kMethods[] = {"dot_stream", "axpy_stream", "strip_tiles", "panel_tiles"};
  const Type element = stream ? stream->element : tiles->element;
  const char* element_name = element == Type::s16   ? "s16"
                             : element == Type::s32 ? "s32"
                                                    : name_of(plain_format(element));
  const std::string unit = tiles->unit ? std::string(" on ") + tiles->unit->name : "";
  return {kMethods[static_cast<int>(method)], std::string(name_of(weights)) + " as " + element_name + unit};
}

Type permuted_type(const Operand& x, Precision precision) {
  return is_plain_bf16(x) && precision == Precision::bf16 ? Type::bf16 : Type::f32;
}

Chooser::Chooser(int isa)
    : tiles_(kernels<TileKernels>(isa)), streams_(kernels<StreamKernels>(isa)), w4a8_(kernels<W4A8Kernels>(isa)) {}

Choice Chooser::choose(const Operand& x, const Operand& weights, int64_t rows, int64_t k, Precision precision) const {
  const Choice vectors = choose_vectors(x, weights, rows, k, precision);
  const TileSet* tiles = matrix_tiles(x, weights, k, precision);
  // A stream of integers beats decoding both operands, for as many rows as it takes.
  if (!tiles || (vectors.stream && (rows < tiles->unit->least_rows || vectors.tiles->scales_blocks()))) return vectors;
  return {tiling(*tiles, weights, rows, k), weights_format(weights, k), tiles};
}

const TileSet* Chooser::matrix_tiles(const Operand& x, const Operand& weights, int64_t k, Precision precision) const {
  if (tiles_.matrix_products.empty()) return nullptr;
  if (are_plain_bytes(x, weights)) {
    const bool fit = are_signed(x, weights) && !sums_could_wrap(k, precision);
    return fit ? find_tiles(tiles_.matrix_products, Type::s8) : nullptr;
  }
  return factors_fit_bf16(x, weights, k, precision) ? find_tiles(tiles_.matrix_products, Type::bf16) : nullptr;
}

Choice Chooser::choose_vectors(const Operand& x, const Operand& weights, int64_t rows, int64_t k,
                               Precision precision) const {
  const Format format = weights_format(weights, k);
  const Method streaming = weights.along_k ? Method::dot_stream : Method::axpy_stream;

  if (format_among(kFormats, x, k) == Format::s8_blocks && format != Format::other) {
    const Format gguf = format_among(kGgufFormats, weights, k);
    const StreamKernel* own = find_stream(w4a8_.streams, weights, gguf, Type::s8, rows, k);
    for (const TileSet& tiles : w4a8_.tiles) {
      if (tiles.weights != format || Packer::shared_block(weights) != kScaleBlock) continue;
      const StreamKernel* stream = own ? own : find_stream(w4a8_.streams, weights, format, Type::s8, rows, k);
      return {stream ? streaming : tiling(tiles, weights, rows, k), own ? gguf : format, &tiles, stream};
    }
    if (own) return {streaming, gguf, &tiles_.floats, own};
    const bool are_bytes = weights.values.type == Type::s8;
    const StreamKernel* widened = are_bytes ? find_stream(w4a8_.streams, weights, format, Type::s8, rows, k) : nullptr;
    if (widened) return {streaming, format, &tiles_.floats, widened};
  }

  // A stream multiplies what the tiles would, if K fills whole words of that. Failing that, f32 serves most callers.
  const TileSet& tiles = choose_tiles(x, weights, k, precision);
  const bool whole_words = k * size_of(tiles.element) % sizeof(Word) == 0;
  for (const TileSet* each :
       {whole_words ? &tiles : nullptr, precision == Precision::exact ? nullptr : &tiles_.floats}) {
    const StreamKernel* stream = each ? find_stream(streams_.table, weights, format, each->element, rows, k) : nullptr;
    if (stream) return {streaming, format, each, stream};
  }
  return {tiling(tiles, weights, rows, k), format, &tiles};
}

const TileSet& Chooser::choose_tiles(const Operand& x, const Operand& weights, int64_t k, Precision precision) const {
  if (are_plain_bytes(x, weights)) {
    if (sums_could_wrap(k, precision)) return tiles_.floats;
    const TileSet* quads = find_tiles(tiles_.dot_products, Type::s8);
    const bool lie_well = x.values.step == 1 && x.along_k && weights.along_k;
    return quads && are_signed(x, weights) && lie_well ? *quads : tiles_.integers;
  }
  const TileSet* pairs = find_tiles(tiles_.dot_products, Type::bf16);
  return pairs && factors_fit_bf16(x, weights, k, precision) ? *pairs : tiles_.floats;
}

void Report::add(const char* product, Operand x, Operand weights, Span rows, Span k, Precision precision) {
  if (weights.permuted_k_stride()) x = {{kUnbound, permuted_type(x, precision), 0, 0, 1}};
  x.take_scales_of_sums(), weights.take_scales_of_sums();
  // The choice depends on K's remainder in a word and on thresholds, so a few values at each end meet every case.
  constexpr int64_t kEnd = sizeof(Word);
  for (int64_t depth = std::max<int64_t>(k.first, 1); depth < k.stop(); ++depth) {
    if (depth == k.first + kEnd) depth = std::max(depth, k.stop() - kEnd);
    for (int64_t first = rows.first, last; first < rows.stop(); first = last + 1) {
      const Choice choice = chooser_.choose(x, weights, first, depth, precision);
      for (last = first; last + 1 < rows.stop(); ++last) {
        const Choice next = chooser_.choose(x, weights, last + 1, depth, precision);
        if (next.method != choice.method || next.tiles != choice.tiles) break;
      }
      const KernelUse use{product, choice.name(), first, last};
      const auto known = std::find_if(uses_.begin(), uses_.end(), [&](const KernelUse& other) {
        return other.product == use.product && other.kernel == use.kernel;
      });
      if (known == uses_.end()) {
        uses_.push_back(use);
      } else {
        known->fewest_rows = std::min(known->fewest_rows, first), known->most_rows = std::max(known->most_rows, last);
      }
    }
  }
}

void start_recording() { recording.on = true; }

void record(const Choice& choice, int64_t rows) {
  if (!DT_RARELY(recording.on.load(std::memory_order_relaxed))) return;
  const std::lock_guard lock(recording.mutex);
  recording.tasks.emplace_back(choice.name(), rows);
}

std::vector<std::pair<KernelName, int64_t>> stop_recording() {
  recording.on = false;
  const std::lock_guard lock(recording.mutex);
  return std::exchange(recording.tasks, {});
}

}  // namespace dt
