#include "moe/adapter.h"

namespace dt {
namespace {

thread_local Buffer scratch;

}  // namespace

LowRankTerm AdaptedMultiplier::low_rank_term(const Adapter& adapter, const Wave& wave, const Operand& x, int64_t k,
                                             Type type, Buffer& buffer, int threads) const {
  if (!adapter.rank) return {};
  const Array thin = dense_rows(buffer, type, {wave.rows.count, adapter.rank});
  const View scale{const_cast<float*>(&adapter.scale), Type::f32, 0, 0};
  Schedule(wave.tasks_over(k), adapter.a, adapter.rank, threads).run([&](const Task& task) {
    const View sums = multiply(x, adapter.a.of_group(task.group), task, Precision::f32).first;
    scale_.run_views(sums, view_at(thin, task.rows.first, task.columns.first), {task.rows.count, task.columns.count},
                     &scale);
  });
  return {thin, adapter.b, adapter.rank};
}

Sums AdaptedMultiplier::multiply_adapted(const Operand& x, const Operand& weights, const LowRankTerm& term,
                                         const Task& task, Precision precision, int64_t second_offset) const {
  const auto multiply_weights = [&] {
    return multiply(x, weights.of_group(task.group), task, precision, second_offset);
  };
  if (!term.rank) return multiply_weights();

  // The next product overwrites these sums, so they wait in a buffer.
  const Task over_rank{task.group, task.rows, {0, term.rank}, task.columns};
  const Sums low_rank = multiply({term.thin}, term.b.of_group(task.group), over_rank, Precision::f32, second_offset);
  const Extent extent{task.rows.count, task.columns.count};
  const Array rows = dense_rows(scratch, Type::f32, {extent.rows * (second_offset ? 2 : 1), extent.columns});
  const Sums kept{view_at(rows, 0, 0), view_at(rows, extent.rows, 0)};
  packer().copy().run(low_rank.first, kept.first, extent);
  if (second_offset) packer().copy().run(low_rank.second, kept.second, extent);

  const Sums sums = multiply_weights();
  add_.run_views(sums.first, sums.first, extent, &kept.first);
  if (second_offset) add_.run_views(sums.second, sums.second, extent, &kept.second);
  return sums;
}

void report_thin_rows(Report& report, const std::string& name, const Adapter& adapter, const Operand& x, Span rows,
                      int64_t k) {
  if (adapter.rank) report.add((name + " thin rows").c_str(), x, adapter.a, rows, {k, 1}, Precision::f32);
}

void report_term(Report& report, const std::string& name, const Adapter& adapter, Type thin, Span rows) {
  if (!adapter.rank) return;
  report.add((name + " low-rank term").c_str(), {unbound_rows(thin)}, adapter.b, rows, {adapter.rank, 1},
             Precision::f32);
}

}  // namespace dt
