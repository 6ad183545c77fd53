// A wave of whole experts at a time. The activation is recomputed, and a gradient that nobody needs costs nothing.
#include <optional>

#include "base/pages.h"
#include "moe/layer.h"

namespace dt {
namespace {

// Elements that pass through the gate's chains at once, and stay in the first-level cache.
constexpr int64_t kGateElements = 2048;

thread_local struct {
  Buffer d_active, d_pre_activation, weighted, d_inputs, thin;  // The caller's, for all threads.
  Buffer gate, bias;
} scratch;

// The type of the rows that pass between products. Gradients can be far smaller than f16 holds.
Type intermediate_type(const Layer& layer) { return layer.hidden.type == Type::bf16 ? Type::bf16 : Type::f32; }

// A bias's gradient is a product too: that of one row of factors, `step` apart, written as a matrix of one row.
Operand factor_row(const void* factors, int64_t step) { return Operand{{factors, Type::f32, 0, 0, step}}.transposed(); }
Array as_matrices(const Array& bias) { return {bias.data, bias.type, bias.line_stride, 0, bias.step}; }

// Whether any of these gradients needs that of the pre-activation.
bool passes_gate(const Gradients& to) {
  return to.hidden.data || to.gate_up.data || to.gate_up_bias.data || to.gate_up_lora_a.data || to.gate_up_lora_b.data;
}

struct Backward {
  const LayerKernels& kernels;
  const Layer& layer;
  const Routing& routing;
  const Wave& wave;
  const Array& grad_dst;
  int threads;

  int64_t columns() const { return layer.inner * (kernels.gate.gated() ? 2 : 1); }
  Operand by_row(const Array& by_token) const { return Operand{by_token}.gathered(routing.tokens(wave.rows.first)); }

  // It lasts until the next one is made.
  LowRankTerm term_of(const Adapter& adapter, const Operand& x, int64_t k, Type type) const {
    return kernels.multiplier.low_rank_term(adapter, wave, x, k, type, scratch.thin, threads);
  }

  // to = x * the transpose of each row's expert, plus the term.
  void multiply_back(const Operand& x, const Operand& weights, const LowRankTerm& term, int64_t k, int64_t n,
                     const Array& to) const {
    const Operand transposed = weights.transposed();
    Schedule(wave.tasks_over(k), transposed, n, threads).run([&](const Task& task) {
      const View sums =
          kernels.multiplier.multiply_adapted(x, transposed, term, task, precision_for(layer.hidden.type)).first;
      kernels.copy().run(sums, view_at(to, task.rows.first, task.columns.first), {task.rows.count, task.columns.count});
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
    add_outer_products(factor_row(factors, step), rows, {1, count}, as_matrices(to));
  }

  // The gradient of an adapter's B, from its product's rows x and the gradient of that product.
  void differentiate_b(const Adapter& adapter, const Operand& x, const Operand& gradient, Extent weights,
                       const Array& to) const {
    if (!to.data) return;
    const LowRankTerm term = term_of(adapter, x, weights.rows, x.values.type);
    add_outer_products({term.thin}, gradient, {adapter.rank, weights.columns}, to);
  }

  // Takes the activation's gradient, before the routing weights, to the pre-activation's. It also writes the activation
  // times the routing weights, and their gradients by slot. Each output is skipped if it has no data.
  void differentiate_gate(const Array& d_active, const Array& d_pre_activation, const Array& weighted,
                          float* d_routing_weights) const {
    const int64_t inner = layer.inner, step = ceil_div(kGateElements, inner + 1);
    share_rows(threads, wave.rows.count, inner, [&](Span share) {
      float *values = scratch.gate.hold<float>(3 * step * inner), *buffer = values + step * inner;
      for (int64_t first = share.first; first < share.stop(); first += step) {
        const Extent extent{std::min(step, share.stop() - first), inner};
        const int64_t row = wave.rows.first + first;
        const Halves x = kernels.gate.split(view_at(layer.pre_activation, row, 0), inner);
        const View active{values, Type::f32, inner},
            routing_weights{const_cast<float*>(routing.weights(row)), Type::f32, 1, 0};
        if (weighted.data || d_routing_weights) kernels.gate.activate(x, active, extent, buffer);
        if (weighted.data) kernels.multiply.run_views(active, view_at(weighted, first, 0), extent, &routing_weights);
        for (int64_t i = 0; d_routing_weights && i < extent.rows; ++i) {
          const auto* gradient = reinterpret_cast<const float*>(d_active.at(first + i, 0));
          d_routing_weights[routing.slot(row + i)] =
              kernels.multiplier.packer().kernels().dot(gradient, values + i * inner, inner);
        }
        if (!d_pre_activation.data) continue;
        kernels.multiply.run_views(view_at(d_active, first, 0), active, extent, &routing_weights);
        kernels.gate.differentiate(x, active, kernels.gate.split(view_at(d_pre_activation, first, 0), inner), extent,
                                   buffer);
      }
    });
  }

  // A routing weight also multiplies its expert's last bias.
  void add_bias_to(float* d_routing_weights) const {
    parallel_for(threads, wave.tasks.size(), [&](int64_t index, int) {
      const Task& task = wave.tasks[index];
      float *bias = scratch.bias.hold<float>(2 * layer.width), *gradient = bias + layer.width;
      kernels.copy().run(view_at(layer.down_bias, task.group, 0), {bias, Type::f32, 0}, {1, layer.width});
      for (int64_t i = 0, row = wave.rows.first + task.rows.first; i < task.rows.count; ++i, ++row) {
        kernels.copy().run(view_at(grad_dst, *routing.tokens(row), 0), {gradient, Type::f32, 0}, {1, layer.width});
        d_routing_weights[routing.slot(row)] += kernels.multiplier.packer().kernels().dot(gradient, bias, layer.width);
      }
    });
  }

  void run(const Gradients& to, const Totals* totals, float* d_routing_weights) const {
    const Type narrow = intermediate_type(layer);
    const auto rows_if = [&](bool needed, Buffer& buffer, Type type, int64_t width) {
      return needed ? dense_rows(buffer, type, {wave.rows.count, width}) : Array{};
    };
    const Array d_active = rows_if(passes_gate(to) || d_routing_weights, scratch.d_active, Type::f32, layer.inner);
    const Array d_pre_activation = rows_if(passes_gate(to), scratch.d_pre_activation, narrow, columns());
    const bool trains_down = to.down.data || to.down_lora_a.data || to.down_lora_b.data;
    const Array weighted = rows_if(trains_down, scratch.weighted, narrow, layer.inner);
    // The thin rows of a transposed adapter serve both the gradient of the product's input and that of A.
    const auto term_if = [&](bool needed, const Adapter& adapter, const Operand& gradient, int64_t k) {
      return needed ? term_of(adapter.transposed(), gradient, k, narrow) : LowRankTerm{};
    };
    const Operand hidden = by_row(layer.hidden), d_outputs = by_row(grad_dst);

    const LowRankTerm down = term_if(d_active.data || to.down_lora_a.data, layer.down_lora, d_outputs, layer.width);
    if (d_active.data) multiply_back(d_outputs, layer.down, down, layer.width, layer.inner, d_active);
    differentiate_gate(d_active, d_pre_activation, weighted, d_routing_weights);
    if (d_routing_weights && layer.down_bias.data) add_bias_to(d_routing_weights);
    add_outer_products({weighted}, {down.thin}, {layer.inner, down.rank}, to.down_lora_a);
    differentiate_b(layer.down_lora, {weighted}, d_outputs, {layer.inner, layer.width}, to.down_lora_b);

    const LowRankTerm gate_up =
        term_if(totals || to.gate_up_lora_a.data, layer.gate_up_lora, {d_pre_activation}, columns());
    if (totals) {
      const Array d_inputs = rows_if(true, scratch.d_inputs, Type::f32, layer.width);
      multiply_back({d_pre_activation}, layer.gate_up, gate_up, columns(), layer.width, d_inputs);
      totals->add(routing, wave.rows, d_inputs);
    }
    add_outer_products(hidden, {gate_up.thin}, {layer.width, gate_up.rank}, to.gate_up_lora_a);
    differentiate_b(layer.gate_up_lora, hidden, {d_pre_activation}, {layer.width, columns()}, to.gate_up_lora_b);

    const float one = 1;
    add_outer_products(hidden, {d_pre_activation}, {layer.width, columns()}, to.gate_up);
    add_outer_products({weighted}, d_outputs, {layer.inner, layer.width}, to.down);
    add_rows(&one, 0, {d_pre_activation}, columns(), to.gate_up_bias);
    add_rows(routing.weights(wave.rows.first), 1, d_outputs, layer.width, to.down_bias);
  }
};

}  // namespace

void report_backward(Report& report, const LayerKernels& kernels, const Layer& layer, const Array& grad_dst,
                     const Gradients& to) {
  const int64_t slots = layer.tokens * layer.top_k, columns = layer.inner * (kernels.gate.gated() ? 2 : 1);
  const Operand between{unbound_rows(intermediate_type(layer))}, gradient{grad_dst};
  const Span rows = task_rows(slots);
  const auto add_back = [&](const char* name, const Operand& x, const Operand& weights, const Adapter& adapter,
                            int64_t k) {
    report_thin_rows(report, name, adapter.transposed(), x, rows, k);
    report_term(report, name, adapter.transposed(), between.values.type, rows);
    report.add(name, x, weights.transposed(), rows, {k, 1}, precision_for(layer.hidden.type));
  };
  const auto add_outer = [&](const char* name, const Operand& a, const Operand& b, Extent extent, const Array& dst) {
    if (dst.data) report_spans(report, name, a.transposed(), b.transposed(), extent, slots, dst);
  };
  const auto add_a = [&](const char* name, const Adapter& adapter, const Operand& x, const Operand& d_y, Extent weights,
                         const Array& dst) {
    if (dst.data) report_thin_rows(report, name, adapter.transposed(), d_y, rows, weights.columns);
    add_outer(name, x, between, {weights.rows, adapter.rank}, dst);
  };
  const auto add_b = [&](const char* name, const Adapter& adapter, const Operand& x, const Operand& d_y, Extent weights,
                         const Array& dst) {
    if (dst.data) report_thin_rows(report, name, adapter, x, rows, weights.rows);
    add_outer(name, {unbound_rows(x.values.type)}, d_y, {adapter.rank, weights.columns}, dst);
  };
  const Extent gate_up{layer.width, columns}, down{layer.inner, layer.width};
  if (passes_gate(to) || to.expert_weights.data) {
    add_back("activation", gradient, layer.down, layer.down_lora, layer.width);
  }
  add_a("down_lora_a", layer.down_lora, between, gradient, down, to.down_lora_a);
  add_b("down_lora_b", layer.down_lora, between, gradient, down, to.down_lora_b);
  if (to.hidden.data) add_back("hidden", between, layer.gate_up, layer.gate_up_lora, columns);
  add_a("gate_up_lora_a", layer.gate_up_lora, {layer.hidden}, between, gate_up, to.gate_up_lora_a);
  add_b("gate_up_lora_b", layer.gate_up_lora, {layer.hidden}, between, gate_up, to.gate_up_lora_b);
  add_outer("gate_up", {layer.hidden}, between, gate_up, to.gate_up);
  add_outer("down", between, gradient, down, to.down);
  add_outer("gate_up_bias", factor_row(kUnbound, 0), between, {1, columns}, as_matrices(to.gate_up_bias));
  add_outer("down_bias", factor_row(kUnbound, 1), gradient, {1, layer.width}, as_matrices(to.down_bias));
}

void backward(const LayerKernels& kernels, const Layer& layer, const Array& grad_dst, const Gradients& to,
              int threads) {
  const Extent slots{layer.tokens, layer.top_k};
  Routing::check(layer.routing, slots.rows * slots.columns, layer.groups);
  const Routing routing(layer.routing, layer.expert_weights, slots, layer.groups, kernels.copy());
  for (const Array& weights : {to.gate_up, to.down}) {
    prefer_huge_pages(const_cast<void*>(weights.data), weights.bytes(layer.groups * weights.group_stride));
  }
  std::vector<float> d_routing_weights(to.expert_weights.data ? slots.rows * slots.columns : 0);
  std::optional<Totals> totals;
  if (to.hidden.data) totals.emplace(kernels, layer, threads);

  for (const Wave& wave : routing.waves(wave_rows(layer, threads), true)) {
    const Backward pass{kernels, layer, routing, wave, grad_dst, threads};
    pass.run(to, totals ? &*totals : nullptr, d_routing_weights.empty() ? nullptr : d_routing_weights.data());
  }
  if (totals) totals->write(to.hidden);
  if (!d_routing_weights.empty()) {
    kernels.copy().run({d_routing_weights.data(), Type::f32, slots.columns}, view_at(to.expert_weights, 0, 0), slots);
  }
  for (Buffer* buffer :
       {&scratch.d_active, &scratch.d_pre_activation, &scratch.weighted, &scratch.d_inputs, &scratch.thin})
    buffer->trim();
}

}  // namespace dt
