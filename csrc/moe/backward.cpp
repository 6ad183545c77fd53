// A wave of whole experts at a time. The activation is recomputed, and a gradient that nobody needs costs nothing.
#include <optional>

#include "base/pages.h"
#include "moe/layer.h"

namespace dt {
namespace {

// Elements that pass through the gate's chains at once, and stay in the first-level cache.
constexpr int64_t kGateElements = 2048;

thread_local struct {
  Buffer d_active, d_pre_activation, weighed, d_inputs;  // The caller's, for all threads.
  Buffer gate, bias;
} scratch;

struct Backward {
  const LayerKernels& kernels;
  const Layer& layer;
  const Routing& routing;
  const Wave& wave;
  const Array& grad_dst;
  int threads;

  int64_t columns() const { return layer.inner * (kernels.gate.gated() ? 2 : 1); }
  Operand by_row(const Array& by_token) const { return Operand{by_token}.picking(routing.tokens(wave.rows.first)); }

  // to = x * the transpose of each row's expert.
  void multiply_back(const Operand& x, const Operand& weights, int64_t k, int64_t n, const Array& to) const {
    const Operand transposed = weights.transposed();
    Schedule(wave.blocks_over(k), transposed, n, threads).run([&](const Block& block) {
      const Operand expert = transposed.of_group(block.group);
      const View sums = kernels.multiplier.multiply(x, expert, block, precision_for(layer.hidden.type)).first;
      kernels.copy().run(sums, view_at(to, block.rows.first, block.columns.first),
                         {block.rows.count, block.columns.count});
    });
  }

  // For each expert, the sum over its rows of the outer product of a's and b's.
  void add_outer_products(const Operand& a, const Operand& b, Extent extent, const Array& to) const {
    if (!to.data) return;
    multiply_spans(kernels.multiplier, a.transposed(), b.transposed(), extent, wave.experts, to, wave.first_expert,
                   threads);
  }

  // For each expert, the sum of its rows, each times a factor.
  void add_rows(const float* factors, int64_t step, const Operand& rows, int64_t count, const Array& to) const {
    const Operand column = Operand{{factors, Type::f32, 0, 0, step}}.transposed();
    add_outer_products(column, rows, {1, count}, {to.data, to.type, to.line_stride, 0, to.step});
  }

  // From the gradient of the activation, which is not yet weighed, to that of the pre-activation. On the way come the
  // weighed activation, and the routing weights' gradients by slot.
  void cross_gate(const Array& d_active, const Array& d_pre_activation, const Array& weighed, float* d_shares) const {
    const int64_t inner = layer.inner, step = ceil_div(kGateElements, inner + 1);
    share_rows(threads, wave.rows.count, inner, [&](Span share) {
      float *values = scratch.gate.hold<float>(3 * step * inner), *room = values + step * inner;
      for (int64_t first = share.first; first < share.stop(); first += step) {
        const Extent extent{std::min(step, share.stop() - first), inner};
        const int64_t row = wave.rows.first + first;
        const Halves x = kernels.gate.split(view_at(layer.pre_activation, row, 0), inner);
        const View active{values, Type::f32, inner}, shares{const_cast<float*>(routing.shares(row)), Type::f32, 1, 0};
        if (weighed.data || d_shares) kernels.gate.activate(x, active, extent, room);
        if (weighed.data) kernels.multiply.run_views(active, view_at(weighed, first, 0), extent, &shares);
        for (int64_t i = 0; d_shares && i < extent.rows; ++i) {
          const auto* gradient = reinterpret_cast<const float*>(d_active.at(first + i, 0));
          d_shares[routing.slot(row + i)] =
              kernels.multiplier.packer().kernels().dot(gradient, values + i * inner, inner);
        }
        if (!d_pre_activation.data) continue;
        kernels.multiply.run_views(view_at(d_active, first, 0), active, extent, &shares);
        kernels.gate.differentiate(x, active, kernels.gate.split(view_at(d_pre_activation, first, 0), inner), extent,
                                   room);
      }
    });
  }

  // A routing weight also multiplies its expert's last bias.
  void add_bias_to(float* d_shares) const {
    parallel_for(threads, wave.blocks.size(), [&](int64_t task, int) {
      const Block& block = wave.blocks[task];
      float *bias = scratch.bias.hold<float>(2 * layer.width), *gradient = bias + layer.width;
      kernels.copy().run(view_at(layer.down_bias, block.group, 0), {bias, Type::f32, 0}, {1, layer.width});
      for (int64_t i = 0, row = wave.rows.first + block.rows.first; i < block.rows.count; ++i, ++row) {
        kernels.copy().run(view_at(grad_dst, *routing.tokens(row), 0), {gradient, Type::f32, 0}, {1, layer.width});
        d_shares[routing.slot(row)] += kernels.multiplier.packer().kernels().dot(gradient, bias, layer.width);
      }
    });
  }

  void run(const Gradients& to, const Totals* totals, float* d_shares) const {
    // Gradients can be far smaller than f16 holds.
    const Type narrow = layer.hidden.type == Type::bf16 ? Type::bf16 : Type::f32;
    const auto rows_if = [&](bool needed, Buffer& room, Type type, int64_t width) {
      return needed ? dense_rows(room, type, {wave.rows.count, width}) : Array{};
    };
    const bool crosses = totals || to.gate_up.data || to.gate_up_bias.data;
    const Array d_active = rows_if(crosses || d_shares, scratch.d_active, Type::f32, layer.inner);
    const Array d_pre_activation = rows_if(crosses, scratch.d_pre_activation, narrow, columns());
    const Array weighed = rows_if(to.down.data, scratch.weighed, narrow, layer.inner);

    if (d_active.data) multiply_back(by_row(grad_dst), layer.down, layer.width, layer.inner, d_active);
    cross_gate(d_active, d_pre_activation, weighed, d_shares);
    if (d_shares && layer.down_bias.data) add_bias_to(d_shares);
    if (totals) {
      const Array d_inputs = rows_if(true, scratch.d_inputs, Type::f32, layer.width);
      multiply_back({d_pre_activation}, layer.gate_up, columns(), layer.width, d_inputs);
      totals->add(routing, wave.rows, d_inputs);
    }
    const float one = 1;
    add_outer_products(by_row(layer.hidden), {d_pre_activation}, {layer.width, columns()}, to.gate_up);
    add_outer_products({weighed}, by_row(grad_dst), {layer.inner, layer.width}, to.down);
    add_rows(&one, 0, {d_pre_activation}, columns(), to.gate_up_bias);
    add_rows(routing.shares(wave.rows.first), 1, by_row(grad_dst), layer.width, to.down_bias);
  }
};

}  // namespace

void backward(const LayerKernels& kernels, const Layer& layer, const Array& grad_dst, const Gradients& to,
              int threads) {
  const Extent slots{layer.tokens, layer.top_k};
  Routing::check(layer.routing, slots.rows * slots.columns, layer.groups);
  const Routing routing(layer.routing, layer.expert_weights, slots, layer.groups, kernels.copy());
  for (const Array& weights : {to.gate_up, to.down}) {
    prefer_huge_pages(const_cast<void*>(weights.data), weights.bytes(layer.groups * weights.group_stride));
  }
  std::vector<float> d_shares(to.expert_weights.data ? slots.rows * slots.columns : 0);
  std::optional<Totals> totals;
  if (to.hidden.data) totals.emplace(kernels, layer, threads);

  for (const Wave& wave : routing.waves(wave_rows(layer, threads), true)) {
    const Backward pass{kernels, layer, routing, wave, grad_dst, threads};
    pass.run(to, totals ? &*totals : nullptr, d_shares.empty() ? nullptr : d_shares.data());
  }
  if (totals) totals->write(to.hidden);
  if (!d_shares.empty()) {
    kernels.copy().run({d_shares.data(), Type::f32, slots.columns}, view_at(to.expert_weights, 0, 0), slots);
  }
  for (Buffer* room : {&scratch.d_active, &scratch.d_pre_activation, &scratch.weighed, &scratch.d_inputs}) room->trim();
}

}  // namespace dt
