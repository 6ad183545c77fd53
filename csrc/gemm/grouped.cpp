#include "gemm/grouped.h"

#include "base/pages.h"

namespace dt {
namespace {

thread_local struct {
  Buffer row, quantized;
} scratch;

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

// Whether the product is better taken as that of the transposes, which gives the transpose of dst.
bool lies_by_columns(const Array& dst) { return dst.line_stride == 1 && dst.step != 1; }

}  // namespace

Operand quantized_layout(const Operand& rows, Quantization how, int64_t k) {
  if (!how.codes) return rows;
  const Array codes{kUnbound, *how.codes, 0, round_up(k, kCacheLine), 1};
  if (!how.block) return {codes, {kUnbound, Type::f32, 0, 1, 0}};
  return {codes, {kUnbound, Type::f32, 0, ceil_div(k, how.block), 1, 1, how.block}};
}

Operand quantize_rows(const Multiplier& multiplier, const Operand& rows, Quantization how, Extent extent,
                      Buffer& buffer, int threads) {
  if (!how.codes) return rows;
  const int64_t k = extent.columns, block = how.block ? how.block : k;
  const PackKernels& kernels = multiplier.packer().kernels();
  const Quantize quantize = how.codes == Type::s8 ? kernels.quantize_s8 : kernels.quantize_e4m3;
  Operand quantized = quantized_layout(rows, how, k);
  const int64_t codes_stride = quantized.values.line_stride, scales_stride = quantized.scales.line_stride;
  auto* codes = buffer.hold<int8_t>(extent.rows * (codes_stride + scales_stride * sizeof(float)));
  auto* scales = reinterpret_cast<float*>(codes + extent.rows * codes_stride);
  if (k == 0) std::fill_n(scales, extent.rows * scales_stride, 0);
  share_rows(threads, extent.rows, k, [&](Span part) {
    float* values = scratch.row.hold<float>(k);
    for (int64_t row = part.first; row < part.stop(); ++row) {
      multiplier.packer().copy().run(view_at(rows.values, row, 0), {values, Type::f32, 0}, {1, k});
      quantize(values, k, block, codes + row * codes_stride, scales + row * scales_stride);
    }
  });
  quantized.values.data = codes;
  quantized.scales.data = scales;
  return quantized;
}

void multiply_spans(const Multiplier& multiplier, const Operand& x, const Operand& weights, Extent extent,
                    const std::vector<Span>& spans, const Array& dst, int64_t first_group, int threads) {
  if (lies_by_columns(dst)) {
    const Array transposed{dst.data, dst.type, dst.group_stride, dst.step, 1};
    return multiply_spans(multiplier, weights, x, {extent.columns, extent.rows}, spans, transposed, first_group,
                          threads);
  }
  std::vector<Task> tasks;
  for (size_t i = 0; i < spans.size(); ++i) add_tasks(tasks, first_group + i, {0, extent.rows}, spans[i]);
  Schedule(tasks, weights, extent.columns, threads).run([&](const Task& task) {
    const View sums = multiplier.multiply(x, weights, task, Precision::f32).first;
    const View to = view_at(dst.of_group(task.group), task.rows.first, task.columns.first);
    multiplier.packer().copy().run(sums, to, {task.rows.count, task.columns.count});
  });
}

void report_spans(Report& report, const char* product, const Operand& x, const Operand& weights, Extent extent,
                  int64_t most_k, const Array& dst) {
  const bool swaps = lies_by_columns(dst);
  std::vector<Task> tasks;
  add_tasks(tasks, 0, {0, swaps ? extent.columns : extent.rows}, {});
  if (tasks.size() > 2) tasks.erase(tasks.begin() + 1, tasks.end() - 1);  // Only the last has a size of its own.
  for (const Task& task : tasks) {
    report.add(product, swaps ? weights : x, swaps ? x : weights, {task.rows.count, 1}, {1, most_k}, Precision::f32);
  }
}

void GroupedGemm::report(Report& report) const {
  if (n == 0) return;
  if (ragged_k) return report_spans(report, "product", src, weights, {m, n}, k, dst);
  report.add("product", quantized_layout(src, quantization, k), weights, task_rows(m), {k, 1}, precision());
}

void GroupedGemm::run(const Multiplier& multiplier, const Chain& chain, const void* const* operands,
                      int threads) const {
  const std::vector<Span> spans =
      offsets.data ? read_offsets(offsets, groups, ragged_k ? k : m) : std::vector<Span>{{0, m}};
  if (m == 0 || n == 0) return;
  if (ragged_k ? dst.group_stride == m * n : dst.line_stride == n && dst.step == 1) {
    prefer_huge_pages(const_cast<void*>(dst.data), dst.bytes((ragged_k ? groups : 1) * m * n));
  }
  if (ragged_k) return multiply_spans(multiplier, src, weights, {m, n}, spans, dst, 0, threads);

  const int64_t live = spans.back().stop();
  const Operand x = quantize_rows(multiplier, src, quantization, {live, k}, scratch.quantized, threads);
  std::vector<Task> tasks;
  for (int64_t group = 0; group < groups; ++group) add_tasks(tasks, group, spans[group], {0, k});
  Schedule(tasks, weights, n, threads).run([&](const Task& task) {
    const View sums = multiplier.multiply(x, weights.of_group(task.group), task, precision()).first;
    const Position at{task.rows.first, task.columns.first, task.group};
    chain.run(sums, view_at(dst, at.row, at.column), {task.rows.count, task.columns.count}, operands, at);
  });
  scratch.quantized.trim();
  share_rows(threads, m - live, n,
             [&](Span rows) { clear(multiplier.packer().copy(), dst, {live + rows.first, rows.count}, n); });
}

}  // namespace dt
