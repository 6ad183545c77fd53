// Plans read the descriptors of dnnl_torch/problems, and what they return reads the call's record.
#include <cstring>

#include "attention/attend.h"
#include "attention/prompt.h"
#include "attention/rotate.h"
#include "base/isa.h"
#include "gemm/arguments.h"

namespace dt {
namespace {

// Reads a descriptor's fields, for one ISA.
struct Fields {
  int isa;
  py::object record;

  Fields operator[](const char* name) const { return {isa, record.attr(name)}; }
  int64_t integer() const { return record.cast<int64_t>(); }
  int64_t size(int dim) const { return record.attr("shape").cast<py::tuple>()[dim].cast<int64_t>(); }

  // Of a Spec, or None.
  Strided strided() const {
    if (record.is_none()) return {};
    const Type type = Type((*this)["type"]["code"].integer());
    const auto strides = record.attr("strides").cast<std::vector<int64_t>>();
    const auto& conversions = kernels<ConversionKernels>(isa);
    Strided tensor{
        nullptr, type, {}, conversions.load(type, Arithmetic::f32), conversions.store(type, Arithmetic::f32)};
    std::copy(strides.begin(), strides.end(), tensor.strides.begin());
    tensor.strides.back() = strides.back();
    return tensor;
  }

  Rotation rotation() const { return {(*this)["pairs"].integer(), (*this)["second"].integer()}; }
  Attend::Norm norm() const { return {strided(), record.is_none() ? 0 : size(0)}; }
};

py::cpp_function plan_rotate(int isa, py::object descriptor, py::handle given_host) {
  const Fields p{isa, descriptor};
  Rotate planned;
  planned.q = {p["q"].strided(), p["q_dst"].strided(), p["q"].size(1)};
  planned.k = {p["k"].strided(), p["k_dst"].strided(), p["k"].size(1)};
  planned.cos = p["rotation"]["cos"].strided();
  planned.sin = p["rotation"]["sin"].strided();
  planned.sequences = p["q"].size(0), planned.tokens = p["q"].size(2), planned.channels = p["q"].size(3);
  planned.rotation = p["rotation"].rotation();
  planned.rotation.transposed = p["transposed"].record.cast<bool>();

  const AttentionKernels* table = &kernels<AttentionKernels>(isa);
  return py::cpp_function([=, host = Host(given_host)](py::handle q_dst, py::handle k_dst, py::handle call) {
    Rotate bound = planned;
    bound.q.dst.data = address_of(q_dst);
    bound.k.dst.data = address_of(k_dst);
    bound.q.src.data = address_of(DT_FIELD(call, q));
    bound.k.src.data = address_of(DT_FIELD(call, k));
    bound.cos.data = address_of(DT_FIELD(call, cos));
    bound.sin.data = address_of(DT_FIELD(call, sin));
    host.run([&](int threads) { bound.run(*table, threads); });
  });
}

Attend parse_attend(const Fields& p) {
  Attend planned;
  planned.dst = p["dst"].strided();
  planned.qkv = p["qkv"].strided();
  planned.keys = p["keys"].strided();
  planned.values = p["values"].strided();
  planned.cos = p["rotation"]["cos"].strided();
  planned.sin = p["rotation"]["sin"].strided();
  planned.sinks = p["sinks"].strided();
  planned.mask = p["mask"].strided();
  planned.q_norm = p["q_norm"].norm();
  planned.k_norm = p["k_norm"].norm();
  std::tie(planned.sequences, planned.heads, planned.key_heads, planned.capacity, planned.channels) =
      p["sizes"].record.cast<std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>>();
  planned.window = p["window"].integer();
  planned.rotation = p["rotation"].rotation();
  planned.scale = p["scale"].record.cast<float>();
  planned.eps = p["eps"].record.cast<float>();
  planned.clip = p["clip"].record.cast<std::optional<float>>();
  return planned;
}

py::cpp_function plan_attend(int isa, py::object descriptor, py::handle given_host) {
  const Attend planned = parse_attend({isa, descriptor});
  const AttentionKernels* table = &kernels<AttentionKernels>(isa);
  return py::cpp_function([=, host = Host(given_host)](py::handle dst, py::handle call) {
    Attend bound = planned;
    bound.dst.data = address_of(dst);
    bound.qkv.data = address_of(DT_FIELD(call, qkv));
    bound.keys.data = address_of(DT_FIELD(call, keys));
    bound.values.data = address_of(DT_FIELD(call, values));
    bound.cos.data = address_of(DT_FIELD(call, cos));
    bound.sin.data = address_of(DT_FIELD(call, sin));
    bound.sinks.data = address_of(DT_FIELD(call, sinks));
    bound.mask.data = address_of(DT_FIELD(call, mask));
    bound.q_norm.weight.data = address_of(DT_FIELD(call, q_norm));
    bound.k_norm.weight.data = address_of(DT_FIELD(call, k_norm));
    int64_t position;
    std::memcpy(&position, address_of(DT_FIELD(call, position)), sizeof position);
    host.run([&](int threads) {
      if (position < 0 || position >= bound.capacity) throw BadIndex{0, position};
      bound.run(*table, position, threads);
    });
  });
}

// Gives what runs it, and whether that multiplies queries by keys as bf16.
py::tuple plan_attend_prompt(int isa, py::object descriptor, py::handle given_host) {
  const Fields p{isa, descriptor}, sizes = p["sizes"];
  AttendPrompt planned;
  planned.dst = p["dst"].strided();
  planned.q = p["q"].strided();
  planned.keys = p["keys"].strided();
  planned.values = p["values"].strided();
  planned.mask = p["mask"].strided();
  planned.sinks = p["sinks"].strided();
  planned.sequences = sizes["sequences"].integer();
  planned.heads = sizes["heads"].integer(), planned.key_heads = sizes["key_heads"].integer();
  planned.tokens = sizes["tokens"].integer(), planned.length = sizes["length"].integer();
  planned.channels = sizes["channels"].integer(), planned.value_channels = sizes["value_channels"].integer();
  planned.scale = p["scale"].record.cast<float>();
  planned.causal = p["causal"].record.cast<bool>();

  const PanelKernels* table = &kernels<PanelKernels>(isa);
  const PackKernels* packing = &kernels<PackKernels>(isa);
  const WalkKernels* moves = &kernels<WalkKernels>(isa);
  py::cpp_function run([=, host = Host(given_host)](py::handle dst, py::handle call) {
    AttendPrompt bound = planned;
    bound.dst.data = address_of(dst);
    bound.q.data = address_of(DT_FIELD(call, q));
    bound.keys.data = address_of(DT_FIELD(call, keys));
    bound.values.data = address_of(DT_FIELD(call, values));
    bound.mask.data = address_of(DT_FIELD(call, mask));
    bound.sinks.data = address_of(DT_FIELD(call, sinks));
    host.run([&](int threads) { bound.run(*table, *packing, *moves, threads); });
  });
  return py::make_tuple(run, planned.scores_in_pairs(*table));
}

const Bindings kBindings([](py::module_& module) {
  module.def("plan_rotate", &plan_rotate);
  module.def("plan_attend", &plan_attend);
  module.def("plan_attend_prompt", &plan_attend_prompt);
});

}  // namespace
}  // namespace dt
