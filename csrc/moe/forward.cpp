// A wave at a time: gather, multiply and gate; multiply and apply the routing weights; add to the tokens' totals.
#include "moe/layer.h"

namespace dt {
namespace {

thread_local struct {
  Buffer routing, hidden_codes, active, active_codes, thin, outputs;  // The caller's, for all threads.
  Buffer gate;
} scratch;

struct Forward {
  const LayerKernels& kernels;
  const Layer& layer;
  const Routing& routing;
  int threads;

  void add_bias(const Array& bias, int64_t expert, int64_t column, const View& sums, Extent extent) const {
    if (!bias.data) return;
    View row = view_at(bias, expert, column);
    row.row_stride = 0;
    kernels.add.run_views(sums, sums, extent, &row);
  }

  // It reads the rows as they are, whether or not the weights take them quantized.
  LowRankTerm term_of(const Adapter& adapter, const Wave& wave, const Operand& x, int64_t k) const {
    return kernels.multiplier.low_rank_term(adapter, wave, x, k, layer.hidden.type, scratch.thin, threads);
  }

  // The schedule counts gates, and each needs two columns of the weights. Those are either interleaved, which makes a
  // task twice as wide, or in two halves, which gives it a second range of columns.
  void activate(const Wave& wave, const Operand& hidden, const Array& active) const {
    const Gate& gate = kernels.gate;
    const int64_t spread = gate.interleaved() ? 2 : 1, up_offset = gate.gated() && spread == 1 ? layer.inner : 0;
    const int32_t* tokens = routing.tokens(wave.rows.first);
    const Operand x = hidden.gathered(tokens);
    const LowRankTerm term = term_of(layer.gate_up_lora, wave, Operand{layer.hidden}.gathered(tokens), layer.width);
    Schedule(wave.tasks_over(layer.width), layer.gate_up, layer.inner, threads, gate.gated() ? 2 : 1)
        .run([&](Task task) {
          const Span rows = task.rows, gates = task.columns;
          task.columns = {gates.first * spread, gates.count * spread};
          const Sums sums =
              kernels.multiplier.multiply_adapted(x, layer.gate_up, term, task, precision_for(active.type), up_offset);
          const auto finish = [&](const View& part, int64_t column) {
            const Extent extent{rows.count, task.columns.count};
            add_bias(layer.gate_up_bias, task.group, column, part, extent);
            if (!layer.pre_activation.data) return;
            kernels.copy().run(part, view_at(layer.pre_activation, wave.rows.first + rows.first, column), extent);
          };
          finish(sums.first, task.columns.first);
          if (up_offset) finish(sums.second, task.columns.first + up_offset);
          gate.activate(up_offset ? Halves{sums.first, sums.second} : gate.split(sums.first, 0),
                        view_at(active, rows.first, gates.first), {rows.count, gates.count},
                        scratch.gate.hold<float>(rows.count * gates.count));
        });
  }

  // Both ways to the totals give the same bits.
  void project(const Wave& wave, const Array& active, const Totals& totals) const {
    const Operand x = quantize_rows(kernels.multiplier, {active}, layer.down_quantization,
                                    {wave.rows.count, layer.inner}, scratch.active_codes, threads);
    const LowRankTerm term = term_of(layer.down_lora, wave, {active}, layer.inner);
    const auto outputs_of = [&](const Task& task) {
      const View sums =
          kernels.multiplier.multiply_adapted(x, layer.down, term, task, precision_for(layer.hidden.type)).first;
      add_bias(layer.down_bias, task.group, task.columns.first, sums, {task.rows.count, task.columns.count});
      return sums;
    };
    if (const int64_t bands = bands_for(wave)) {
      add_by_bands(wave, bands, outputs_of, totals);
    } else {
      add_afterwards(wave, outputs_of, totals);
    }
  }

  // A band is a range of columns, whose tasks run in order. So each can add to the totals while its outputs are in the
  // cache. Threads need one band to spare, or a slow one would hold up the rest. Gives 0 where bands do not pay.
  int64_t bands_for(const Wave& wave) const {
    constexpr int64_t kNarrowest = 256, kCachedFloats = 64 << 10;
    const int64_t bands = threads == 1 ? 1 : threads + 1;
    return layer.width >= bands * kNarrowest && wave.rows.count * layer.width > threads * kCachedFloats ? bands : 0;
  }

  template <class Outputs>
  void add_by_bands(const Wave& wave, int64_t bands, const Outputs& outputs_of, const Totals& totals) const {
    constexpr int64_t kGrain = 64;
    const auto start = [&](int64_t band) {
      return std::min(round_up(band * layer.width / bands, kGrain), layer.width);
    };
    const std::vector<Task> tasks = wave.tasks_over(layer.inner);
    parallel_sequences(threads, bands, tasks.size(), [&](int64_t band, int64_t step) {
      Schedule({tasks[step]}, layer.down, start(band + 1) - start(band), 1).run([&](Task task) {
        task.columns.first += start(band);
        const Span rows{wave.rows.first + task.rows.first, task.rows.count};
        totals.add_weighted(routing, rows, task.columns, outputs_of(task));
      });
    });
  }

  template <class Outputs>
  void add_afterwards(const Wave& wave, const Outputs& outputs_of, const Totals& totals) const {
    const Array outputs = dense_rows(scratch.outputs, Type::f32, {wave.rows.count, layer.width});
    Schedule(wave.tasks_over(layer.inner), layer.down, layer.width, threads).run([&](const Task& task) {
      const View routing_weights{const_cast<float*>(routing.weights(wave.rows.first + task.rows.first)), Type::f32, 1,
                                 0};
      kernels.multiply.run_views(outputs_of(task), view_at(outputs, task.rows.first, task.columns.first),
                                 {task.rows.count, task.columns.count}, &routing_weights);
    });
    totals.add(routing, wave.rows, outputs);
  }
};

}  // namespace

void report_forward(Report& report, const Layer& layer) {
  const Span rows = task_rows(layer.tokens * layer.top_k);
  const Precision precision = precision_for(layer.hidden.type);
  const Operand hidden = quantized_layout({layer.hidden}, layer.gate_up_quantization, layer.width);
  const Operand active = quantized_layout({unbound_rows(layer.hidden.type)}, layer.down_quantization, layer.inner);
  report_thin_rows(report, "gate_up", layer.gate_up_lora, {layer.hidden}, rows, layer.width);
  report_term(report, "gate_up", layer.gate_up_lora, layer.hidden.type, rows);
  report.add("gate_up", hidden, layer.gate_up, rows, {layer.width, 1}, precision);
  report_thin_rows(report, "down", layer.down_lora, {unbound_rows(layer.hidden.type)}, rows, layer.inner);
  report_term(report, "down", layer.down_lora, layer.hidden.type, rows);
  report.add("down", active, layer.down, rows, {layer.inner, 1}, precision);
}

void forward(const LayerKernels& kernels, const Layer& layer, const Array& dst, int threads) {
  const int64_t slots = layer.tokens * layer.top_k;
  int32_t* table = layer.routing ? layer.routing : scratch.routing.hold<int32_t>(2 * slots + layer.groups);
  Routing::sort(layer.expert_ids, {layer.tokens, layer.top_k}, layer.groups, table);
  const Routing routing(table, layer.expert_weights, {layer.tokens, layer.top_k}, layer.groups, kernels.copy());
  if (const Array& saved = layer.pre_activation; saved.data) {
    const Span idle{routing.live_rows(), slots - routing.live_rows()};
    clear(kernels.copy(), saved, idle, layer.inner * (kernels.gate.gated() ? 2 : 1));
  }

  const Forward pass{kernels, layer, routing, threads};
  const Operand hidden = quantize_rows(kernels.multiplier, {layer.hidden}, layer.gate_up_quantization,
                                       {layer.tokens, layer.width}, scratch.hidden_codes, threads);
  const Totals totals(kernels, layer, threads);
  for (const Wave& wave : routing.waves(wave_rows(layer, threads), false)) {
    const Array active = dense_rows(scratch.active, layer.hidden.type, {wave.rows.count, layer.inner});
    pass.activate(wave, hidden, active);
    pass.project(wave, active, totals);
  }
  totals.write(dst);
  scratch.routing.trim(), scratch.hidden_codes.trim(), scratch.thin.trim();
}

}  // namespace dt
