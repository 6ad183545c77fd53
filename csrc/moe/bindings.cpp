#include "gemm/arguments.h"
#include "moe/layer.h"

namespace dt {
namespace {

Activation parse_activation(py::handle gate) {
  const auto [alg, alpha, beta, gated, interleaved, limit, up_offset, squared] =
      gate.cast<std::tuple<std::string, double, double, bool, bool, double, double, bool>>();
  return {alg, alpha, beta, gated, interleaved, limit, up_offset, squared};
}

Adapter parse_adapter(py::handle layout) {
  if (layout.is_none()) return {};
  return {parse_operand(layout.attr("a")), parse_operand(layout.attr("b")), layout.attr("rank").cast<int64_t>(),
          layout.attr("scale").cast<float>()};
}

// Gives an adapter the factors of a Lora.
void bind(Adapter& adapter, py::handle lora) {
  adapter.a.values.data = address_of(DT_FIELD(lora, a));
  adapter.b.values.data = address_of(DT_FIELD(lora, b));
}

// It runs as the descriptors Moe and MoeBackward state, and reads the tensors of their calls by name.
class MoePlan {
 public:
  MoePlan(int isa, py::handle layout, py::handle host)
      : kernels_(isa, parse_activation(layout.attr("gate"))), dst_(parse_array(layout.attr("dst"))), host_(host) {
    std::tie(layer_.groups, layer_.tokens, layer_.top_k, layer_.width, layer_.inner) =
        layout.attr("sizes").cast<std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>>();
    layer_.hidden = parse_array(layout.attr("hidden"));
    layer_.gate_up = parse_operand(layout.attr("gate_up"));
    layer_.down = parse_operand(layout.attr("down"));
    layer_.gate_up_lora = parse_adapter(layout.attr("gate_up_lora"));
    layer_.down_lora = parse_adapter(layout.attr("down_lora"));
    layer_.expert_ids = parse_array(layout.attr("expert_ids"));
    layer_.expert_weights = parse_array(layout.attr("expert_weights"));
    layer_.gate_up_bias = parse_array(layout.attr("gate_up_bias"));
    layer_.down_bias = parse_array(layout.attr("down_bias"));
    layer_.pre_activation = parse_array(layout.attr("pre_activation"));
    layer_.gate_up_quantization = parse_quantization(layout.attr("gate_up_quantization"));
    layer_.down_quantization = parse_quantization(layout.attr("down_quantization"));
    for (size_t i = 0; i < py::len(layout.attr("gradients")); ++i) {
      gradients_.*kGradients[i] = parse_array(layout.attr("gradients")[py::int_(i)]);
    }
  }

  void run_forward(py::handle dst_tensor, py::handle call, py::handle saved) const {
    const Layer layer = bound(call, saved);
    Array dst = dst_;
    dst.data = address_of(dst_tensor);
    host_.run([&](int threads) { forward(kernels_, layer, dst, threads); });
  }

  void run_backward(py::handle gradient_tensors, py::handle call) const {
    const Layer layer = bound(DT_FIELD(call, forward), DT_FIELD(call, saved));
    Gradients gradients = gradients_;
    for (size_t i = 0; i < std::size(kGradients); ++i) {
      (gradients.*kGradients[i]).data = address_of(gradient_tensors[py::int_(i)]);
    }
    Array grad_dst = dst_;
    grad_dst.data = address_of(DT_FIELD(call, grad));
    host_.run([&](int threads) { backward(kernels_, layer, grad_dst, gradients, threads); });
  }

  py::list forward_kernels() const {
    return report_of(kernels_.multiplier, [&](Report& report) { report_forward(report, layer_); });
  }

  py::list backward_kernels() const {
    return report_of(kernels_.multiplier,
                     [&](Report& report) { report_backward(report, kernels_, layer_, dst_, gradients_); });
  }

 private:
  // In the order of MoeGradients.
  static constexpr Array Gradients::* kGradients[] = {
      &Gradients::hidden,       &Gradients::gate_up,    &Gradients::down,           &Gradients::expert_weights,
      &Gradients::gate_up_bias, &Gradients::down_bias,  &Gradients::gate_up_lora_a, &Gradients::gate_up_lora_b,
      &Gradients::down_lora_a,  &Gradients::down_lora_b};

  Layer bound(py::handle call, py::handle saved) const {
    Layer layer = layer_;
    layer.hidden.data = address_of(DT_FIELD(call, hidden));
    bind(layer.gate_up, DT_FIELD(call, gate_up));
    bind(layer.down, DT_FIELD(call, down));
    if (layer.gate_up_lora.rank) bind(layer.gate_up_lora, DT_FIELD(call, gate_up_lora));
    if (layer.down_lora.rank) bind(layer.down_lora, DT_FIELD(call, down_lora));
    layer.expert_ids.data = address_of(DT_FIELD(call, expert_ids));
    layer.expert_weights.data = address_of(DT_FIELD(call, expert_weights));
    layer.gate_up_bias.data = address_of(DT_FIELD(call, gate_up_bias));
    layer.down_bias.data = address_of(DT_FIELD(call, down_bias));
    layer.pre_activation.data = saved.is_none() ? nullptr : address_of(DT_FIELD(saved, pre_activation));
    layer.routing = saved.is_none() ? nullptr : static_cast<int32_t*>(address_of(DT_FIELD(saved, routing)));
    return layer;
  }

  LayerKernels kernels_;
  Layer layer_{};
  Array dst_;  // Or its gradient.
  Gradients gradients_;
  Host host_;
};

const Bindings kBindings([](py::module_& module) {
  py::class_<MoePlan>(module, "Moe")
      .def(py::init<int, py::handle, py::handle>())
      .def("forward", &MoePlan::run_forward)
      .def("backward", &MoePlan::run_backward)
      .def("forward_kernels", &MoePlan::forward_kernels)
      .def("backward_kernels", &MoePlan::backward_kernels);
});

}  // namespace
}  // namespace dt
