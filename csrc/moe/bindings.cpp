#include "gemm/arguments.h"
#include "moe/layer.h"

namespace dt {
namespace {

Activation parse_activation(py::handle gate) {
  const auto [alg, alpha, beta, gated, interleaved, limit, up_offset, squared] =
      gate.cast<std::tuple<std::string, double, double, bool, bool, double, double, bool>>();
  return {alg, alpha, beta, gated, interleaved, limit, up_offset, squared};
}

void bind(Operand& weights, const py::tuple& stored) { bind(weights, stored[0], stored[1], stored[2]); }

// Called with tensors, as the descriptors Moe and MoeBackward state.
class MoePlan {
 public:
  MoePlan(int isa, py::handle layout, py::handle host)
      : kernels_(isa, parse_activation(layout.attr("gate"))), dst_(parse_array(layout.attr("dst"))), host_(host) {
    std::tie(layer_.groups, layer_.tokens, layer_.top_k, layer_.width, layer_.inner) =
        layout.attr("sizes").cast<std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>>();
    layer_.hidden = parse_array(layout.attr("hidden"));
    layer_.gate_up = parse_operand(layout.attr("gate_up"));
    layer_.down = parse_operand(layout.attr("down"));
    layer_.expert_ids = parse_array(layout.attr("expert_ids"));
    layer_.expert_weights = parse_array(layout.attr("expert_weights"));
    layer_.gate_up_bias = parse_array(layout.attr("gate_up_bias"));
    layer_.down_bias = parse_array(layout.attr("down_bias"));
    layer_.pre_activation = parse_array(layout.attr("pre_activation"));
    layer_.quantizes = layout.attr("quantizes").cast<bool>();
    for (size_t i = 0; i < py::len(layout.attr("gradients")); ++i) {
      gradients_.*kGradients[i] = parse_array(layout.attr("gradients")[py::int_(i)]);
    }
  }

  void run_forward(py::handle dst_tensor, py::handle saved, py::handle hidden, const py::tuple& gate_up,
                   const py::tuple& down, py::handle expert_ids, py::handle expert_weights, py::handle gate_up_bias,
                   py::handle down_bias) const {
    Layer layer = bound(saved, hidden, gate_up, down, expert_weights, down_bias);
    layer.expert_ids.data = address_of(expert_ids);
    layer.gate_up_bias.data = address_of(gate_up_bias);
    Array dst = dst_;
    dst.data = address_of(dst_tensor);
    host_.run([&](int threads) { forward(kernels_, layer, dst, threads); });
  }

  void run_backward(py::handle gradient_tensors, py::handle grad_dst_tensor, py::handle saved, py::handle hidden,
                    const py::tuple& gate_up, const py::tuple& down, py::handle expert_weights,
                    py::handle down_bias) const {
    const Layer layer = bound(saved, hidden, gate_up, down, expert_weights, down_bias);
    Gradients gradients = gradients_;
    for (size_t i = 0; i < std::size(kGradients); ++i) {
      (gradients.*kGradients[i]).data = address_of(gradient_tensors[py::int_(i)]);
    }
    Array grad_dst = dst_;
    grad_dst.data = address_of(grad_dst_tensor);
    host_.run([&](int threads) { backward(kernels_, layer, grad_dst, gradients, threads); });
  }

 private:
  static constexpr Array Gradients::*kGradients[] = {&Gradients::hidden,       &Gradients::gate_up,
                                                     &Gradients::down,         &Gradients::expert_weights,
                                                     &Gradients::gate_up_bias, &Gradients::down_bias};

  Layer bound(py::handle saved, py::handle hidden, const py::tuple& gate_up, const py::tuple& down,
              py::handle expert_weights, py::handle down_bias) const {
    Layer layer = layer_;
    layer.hidden.data = address_of(hidden);
    bind(layer.gate_up, gate_up);
    bind(layer.down, down);
    layer.expert_weights.data = address_of(expert_weights);
    layer.down_bias.data = address_of(down_bias);
    if (!saved.is_none()) {
      layer.pre_activation.data = address_of(saved[py::int_(0)]);
      layer.routing = static_cast<int32_t*>(address_of(saved[py::int_(1)]));
    }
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
      .def("backward", &MoePlan::run_backward);
});

}  // namespace
}  // namespace dt
