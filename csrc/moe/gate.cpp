#include "moe/gate.h"

#include <cmath>

#include "gemm/pack.h"

namespace dt {
namespace {

// The steps whose condition holds.
Chain chain_of(int isa, std::initializer_list<std::pair<bool, Step>> candidates) {
  std::vector<Step> steps;
  for (const auto& [wanted, step] : candidates) {
    if (wanted) steps.push_back(step);
  }
  return {isa, steps};
}

bool is_limited(const Activation& a) { return std::isfinite(a.limit); }
bool changes_up(const Activation& a) { return is_limited(a) || a.up_offset != 0; }
std::pair<bool, Step> hold_gate(const Activation& a) {
  return {is_limited(a), {"eltwise", "clip", -INFINITY, a.limit}};
}
Step function(const Activation& a) { return {"eltwise", a.alg, a.alpha, a.beta}; }

// Zeroes the value wherever the operand is zero.
std::pair<bool, Step> mask(const Activation& a) { return {is_limited(a), with_operand("select")}; }

// Whether a value is within the limit. At the limit it still has a gradient, and so has NaN.
Chain is_free(int isa, const Activation& a, bool both_ways) {
  return chain_of(isa,
                  {{both_ways, {"eltwise", "abs"}}, {true, {"binary", "gt", a.limit}}, {true, {"binary", "eq", 0}}});
}

}  // namespace

// The factor is what multiplies the gate's slope: the up projection, or under a square twice the function itself.
Gate::Gate(int isa, const Activation& a)
    : activation_(a),
      value_(chain_of(
          isa,
          {hold_gate(a), {true, function(a)}, {a.gated, with_operand("mul")}, {a.squared, {"eltwise", "square"}}})),
      factor_(chain_of(isa, {{is_limited(a), {"eltwise", "clip", -a.limit, a.limit}},
                             {a.up_offset != 0, {"binary", "add", a.up_offset}},
                             {a.squared, function(a)},
                             {a.squared, {"binary", "mul", 2}}})),
      gate_slope_(chain_of(isa, {hold_gate(a),
                                 {true, {"derivative", a.alg, a.alpha, a.beta}},
                                 {true, with_operand("mul")},
                                 {a.gated || a.squared, with_operand("mul")},
                                 mask(a)})),
      up_slope_(chain_of(isa, {hold_gate(a), {true, function(a)}, {true, with_operand("mul")}, mask(a)})),
      gate_is_free_(is_free(isa, a, false)),
      up_is_free_(is_free(isa, a, true)) {}

Halves Gate::split(const View& view, int64_t gates) const {
  const int64_t apart = interleaved() ? 1 : gated() ? gates : 0, step = interleaved() ? 2 : 1;
  char* up = static_cast<char*>(view.data) + apart * size_of(view.type);
  return {{view.data, view.type, view.row_stride, step}, {up, view.type, view.row_stride, step}};
}

void Gate::activate(const Halves& x, const View& to, Extent extent, float* buffer) const {
  const View up = changes_up(activation_) ? View{buffer, Type::f32, extent.columns} : x.up;
  if (changes_up(activation_)) factor_.run(x.up, up, extent);
  value_.run_views(x.gate, to, extent, &up);
}

void Gate::differentiate(const Halves& x, const View& gradient, const Halves& to, Extent extent, float* buffer) const {
  const View factor{buffer, Type::f32, extent.columns};
  const View free{buffer + extent.rows * extent.columns, Type::f32, extent.columns};
  factor_.run(x.up, factor, extent);
  if (is_limited(activation_)) gate_is_free_.run(x.gate, free, extent);
  const View gate_operands[] = {gradient, factor, free}, up_operands[] = {gradient, free};
  gate_slope_.run_views(x.gate, to.gate, extent, gate_operands);
  if (!gated()) return;
  if (is_limited(activation_)) up_is_free_.run(x.up, free, extent);
  up_slope_.run_views(x.gate, to.up, extent, up_operands);
}

}  // namespace dt
