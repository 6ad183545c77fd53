#include "gemm/grouped.h"

#include "base/pages.h"

namespace dt {
namespace {

thread_local struct { Buffer row, quantized; } scratch;

std::vector<Span> read_offsets(const Array& offsets, int64_t groups, int64_t limit) {
  std::vector<Span> spans(groups);
  for (int64_t group = 0, first = 0; group < groups; ++group) {
    const int64_t stop = index_at(offsets, 0, group);
    if (stop < first || stop > limit) throw BadIndex{group, stop};
    spans[group] = {first, stop - first};
    first = stop;
  }
  return spans;
}

}  // namespace

Operand quantize_rows(const Multiplier& multiplier, const Array& rows, Extent extent, Buffer& room, int threads) {
  const int64_t stride = round_up(extent.columns, kCacheLine);
  auto* codes = room.hold<int8_t>(extent.rows * (stride + sizeof(float)));
  auto* scales = reinterpret_cast<float*>(codes + extent.rows * stride);
  share_rows(threads, extent.rows, extent.columns, [&](Span share) {
    float* values = scratch.row.hold<float>(extent.columns);
    for (int64_t row = share.first; row < share.stop(); ++row) {
      multiplier.packer().copy().run(view_at(rows, row, 0), {values, Type::f32, 0}, {1, extent.columns});
      scales[row] = multiplier.packer().kernels().quantize(values, extent.columns, codes + row * stride);
    }
  });
  return {{codes, Type::s8, 0, stride, 1}, {scales, Type::f32, 0, 1, 0}, {}};
}

void multiply_spans(const Multiplier& multiplier, const Operand& x, const Operand& weights, Extent extent,
                    const std::vector<Span>& spans, const Array& dst, int64_t first_group, int threads) {
  if (dst.line_stride == 1 && dst.step != 1) {  // The transpose of a product is the product of the transposes.
    const Array transposed{dst.data, dst.type, dst.group_stride, dst.step, 1};
    return multiply_spans(multiplier, weights, x, {extent.columns, extent.rows}, spans, transposed, first_group,
                          threads);
  }
  std::vector<Block> blocks;
  for (size_t i = 0; i < spans.size(); ++i) add_blocks(blocks, first_group + i, {0, extent.rows}, spans[i]);
  Schedule(blocks, weights, extent.columns, threads).run([&](const Block& block) {
    const View sums = multiplier.multiply(x, weights, block, Precision::f32).first;
    const View to = view_at(dst.of_group(block.group), block.rows.first, block.columns.first);
    multiplier.packer().copy().run(sums, to, {block.rows.count, block.columns.count});
  });
}

void GroupedGemm::run(const Multiplier& multiplier, const Chain& chain, const void* const* operands,
                      int threads) const {
  const std::vector<Span> spans = read_offsets(offsets, groups, cuts_k ? k : m);
  if (m == 0 || n == 0) return;
  if (cuts_k ? dst.group_stride == m * n : dst.line_stride == n && dst.step == 1) {
    prefer_huge_pages(const_cast<void*>(dst.data), dst.bytes((cuts_k ? groups : 1) * m * n));
  }
  if (cuts_k) return multiply_spans(multiplier, src, weights, {m, n}, spans, dst, 0, threads);

  const int64_t live = spans.back().stop();
  const Operand x = quantizes ? quantize_rows(multiplier, src.values, {live, k}, scratch.quantized, threads) : src;
  const Precision precision = exact ? Precision::exact : precision_for(dst.type);
  std::vector<Block> blocks;
  for (int64_t group = 0; group < groups; ++group) add_blocks(blocks, group, spans[group], {0, k});
  Schedule(blocks, weights, n, threads).run([&](const Block& block) {
    const View sums = multiplier.multiply(x, weights.of_group(block.group), block, precision).first;
    const Position at{block.rows.first, block.columns.first, block.group};
    chain.run(sums, view_at(dst, at.row, at.column), {block.rows.count, block.columns.count}, operands, at);
  });
  scratch.quantized.trim();
  share_rows(threads, m - live, n, [&](Span rows) {
    clear(multiplier.packer().copy(), dst, {live + rows.first, rows.count}, n);
  });
}

}  // namespace dt
