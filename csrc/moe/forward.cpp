// A wave at a time: gather, multiply and gate; multiply and weigh; add to the tokens' totals.
#include "moe/layer.h"

namespace dt {
namespace {

thread_local struct {
  Buffer routing, hidden_codes, active, active_codes, outputs;  // The caller's, for all threads.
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

  // Schedules count gates. Halves are a block and its twin, and interleaved columns are one block twice as wide.
  void activate(const Wave& wave, const Operand& hidden, const Array& active) const {
    const Gate& gate = kernels.gate;
    const int64_t spread = gate.interleaved() ? 2 : 1, twin = gate.gated() && spread == 1 ? layer.inner : 0;
    const Operand x = hidden.picking(routing.tokens(wave.rows.first));
    Schedule(wave.blocks_over(layer.width), layer.gate_up, layer.inner, threads, gate.gated() ? 2 : 1)
        .run([&](Block block) {
          const Span rows = block.rows, gates = block.columns;
          block.columns = {gates.first * spread, gates.count * spread};
          const Sums sums = kernels.multiplier.multiply(x, layer.gate_up.of_group(block.group), block,
                                                        precision_for(active.type), twin);
          const auto finish = [&](const View& part, int64_t column) {
            const Extent extent{rows.count, block.columns.count};
            add_bias(layer.gate_up_bias, block.group, column, part, extent);
            if (!layer.pre_activation.data) return;
            kernels.copy().run(part, view_at(layer.pre_activation, wave.rows.first + rows.first, column), extent);
          };
          finish(sums.first, block.columns.first);
          if (twin) finish(sums.second, block.columns.first + twin);
          gate.activate(twin ? Halves{sums.first, sums.second} : gate.split(sums.first, 0),
                        view_at(active, rows.first, gates.first), {rows.count, gates.count},
                        scratch.gate.hold<float>(rows.count * gates.count));
        });
  }

  void project(const Wave& wave, const Operand& active, const Array& outputs) const {
    Schedule(wave.blocks_over(layer.inner), layer.down, layer.width, threads).run([&](const Block& block) {
      const Extent extent{block.rows.count, block.columns.count};
      const Operand weights = layer.down.of_group(block.group);
      const View sums = kernels.multiplier.multiply(active, weights, block, precision_for(layer.hidden.type)).first;
      add_bias(layer.down_bias, block.group, block.columns.first, sums, extent);
      const View shares{const_cast<float*>(routing.shares(wave.rows.first + block.rows.first)), Type::f32, 1, 0};
      kernels.multiply.run_views(sums, view_at(outputs, block.rows.first, block.columns.first), extent, &shares);
    });
  }

  Operand as_source(const Array& rows, Extent extent, Buffer& codes) const {
    return layer.quantizes ? quantize_rows(kernels.multiplier, rows, extent, codes, threads) : Operand{rows};
  }
};

}  // namespace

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
  const Operand hidden = pass.as_source(layer.hidden, {layer.tokens, layer.width}, scratch.hidden_codes);
  const Totals totals(kernels, layer, threads);
  for (const Wave& wave : routing.waves(wave_rows(layer, threads), false)) {
    const Extent inner{wave.rows.count, layer.inner};
    const Array active = dense_rows(scratch.active, layer.hidden.type, inner);
    const Array outputs = dense_rows(scratch.outputs, Type::f32, {wave.rows.count, layer.width});
    pass.activate(wave, hidden, active);
    pass.project(wave, pass.as_source(active, inner, scratch.active_codes), outputs);
    totals.add(routing, wave.rows, outputs);
  }
  totals.write(dst);
  scratch.routing.trim(), scratch.hidden_codes.trim();
}

}  // namespace dt
