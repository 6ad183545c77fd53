// A layer of experts, forward and backward, as the descriptors Moe and MoeBackward state them.
#pragma once

#include "moe/adapter.h"
#include "moe/gate.h"

namespace dt {

// Lines of arrays are their rows. An array with no data is absent.
struct Layer {
  int64_t groups, tokens, top_k, width, inner;
  Array hidden, expert_ids, expert_weights, gate_up_bias, down_bias;
  Operand gate_up, down;
  Adapter gate_up_lora, down_lora;
  Quantization gate_up_quantization, down_quantization;  // Of the rows that enter each product.

  // What the forward pass saves, in training.
  Array pre_activation;
  int32_t* routing;
};

struct Gradients {
  Array hidden, gate_up, down, expert_weights, gate_up_bias, down_bias;
  Array gate_up_lora_a, gate_up_lora_b, down_lora_a, down_lora_b;
};

// All that does not change from call to call.
struct LayerKernels {
  AdaptedMultiplier multiplier;
  Gate gate;
  Chain add, multiply;

  LayerKernels(int isa, const Activation& activation)
      : multiplier(isa), gate(isa, activation), add(isa, {with_operand("add")}), multiply(isa, {with_operand("mul")}) {}

  const Chain& copy() const { return multiplier.packer().copy(); }
};

void forward(const LayerKernels& kernels, const Layer& layer, const Array& dst, int threads);
void backward(const LayerKernels& kernels, const Layer& layer, const Array& grad_dst, const Gradients& gradients,
              int threads);

// The kernels of the products in those two.
void report_forward(Report& report, const Layer& layer);
void report_backward(Report& report, const LayerKernels& kernels, const Layer& layer, const Array& grad_dst,
                     const Gradients& gradients);

// The rows of a wave: their f32 outputs take about this much for each thread.
inline int64_t wave_rows(const Layer& layer, int threads) {
  constexpr int64_t kFloats = 1 << 20;
  return std::max<int64_t>(1, threads * kFloats / std::max({layer.width, layer.inner, int64_t{1}}));
}

// For each token, the f32 sum of its rows. They are added in their own order, however threads and waves cut them.
class Totals {
 public:
  Totals(const LayerKernels& kernels, const Layer& layer, int threads);
  ~Totals();

  void add(const Routing& routing, Span rows, const Array& outputs) const;

  // On this thread, for dense f32 `outputs` that have some of the columns, and lack their routing weights.
  void add_weighted(const Routing& routing, Span rows, Span columns, const View& outputs) const;

  void write(const Array& dst) const;

 private:
  const LayerKernels& kernels_;
  const Extent extent_;
  const int threads_;
  const Array sums_;
};

}  // namespace dt
