// Each function here takes a descriptor of problems/ and its Rows, and gives what runs the plan.
#include "base/bindings.h"

#include "gemm/arguments.h"
#include "rows/norm.h"
#include "rows/route.h"

namespace dt {
namespace {

using Tensor = py::handle;

template <class T = int64_t>
T field(py::handle record, const char* name) {
  return record.attr(name).cast<T>();
}

// Of a Spec, or f32 for None.
Type element_of(py::handle spec) { return spec.is_none() ? Type::f32 : Type(field<int>(spec.attr("type"), "code")); }

RowIndices parse_indices(py::handle rows) {
  return {field(rows, "total"), field(rows, "middle"), field(rows, "inner")};
}

RowOperand parse_rows(py::handle rows, int position, py::handle spec) {
  RowOperand operand{nullptr, element_of(spec)};
  const py::tuple strides = rows.attr("strides").cast<py::tuple>()[position];
  for (int level = 0; level < 3; ++level) {
    operand.byte_strides[level] = strides[level].cast<int64_t>() * size_of(operand.type);
  }
  return operand;
}

NormLayout parse_norm(py::handle p, py::handle rows) {
  return {parse_indices(rows), field(p, "width"), field<float>(p, "eps"), element_of(p.attr("dst")),
          element_of(p.attr("weight"))};
}

// body(threads). Without `count_threads` the call is brief: it takes one thread, and keeps the GIL.
template <class Body>
void run_on_team(const py::object& count_threads, const Body& body) {
  if (count_threads.is_none()) return body(1);
  const int threads = count_threads().cast<int>();
  const py::gil_scoped_release released;
  body(threads);
}

py::cpp_function plan_norm(int isa, py::handle p, py::handle rows, py::object count_threads) {
  const NormLayout layout = parse_norm(p, rows);
  const RowOperand src_rows = parse_rows(rows, 0, p.attr("src")),
                   residual_rows = parse_rows(rows, 1, p.attr("residual"));
  return py::cpp_function([=](Tensor dst, Tensor total, Tensor src, Tensor weight, Tensor residual) {
    const NormTensors tensors{address_of(dst), address_of(total), src_rows.at(address_of(src)),
                              residual_rows.at(address_of(residual)), address_of(weight)};
    run_on_team(count_threads, [&](int threads) { rms_norm(isa, layout, tensors, threads); });
  });
}

py::cpp_function plan_norm_backward(int isa, py::handle p, py::handle rows, py::object count_threads) {
  const py::object forward = p.attr("forward");
  const NormLayout layout = parse_norm(forward, rows);
  const RowOperand grad_rows = parse_rows(rows, 0, p.attr("grad")), src_rows = parse_rows(rows, 1, forward.attr("src"));
  const RowOperand total_rows = parse_rows(rows, 2, p.attr("grad_total"));
  return py::cpp_function(
      [=](Tensor grad_src, Tensor grad_weight, Tensor grad, Tensor src, Tensor weight, Tensor total) {
        const NormBackwardTensors tensors{
            address_of(grad_src),         address_of(grad_weight),          grad_rows.at(address_of(grad)),
            src_rows.at(address_of(src)), total_rows.at(address_of(total)), address_of(weight)};
        run_on_team(count_threads, [&](int threads) { rms_norm_backward(isa, layout, tensors, threads); });
      });
}

py::cpp_function plan_route(int isa, py::handle p, py::handle rows, py::object count_threads) {
  const py::object given = p.attr("rule");
  const RoutingRule rule{field(p, "experts"),
                         field(given, "top_k"),
                         field(given, "groups"),
                         field(given, "top_groups"),
                         field<std::string>(given, "scoring") == "softmax",
                         field<bool>(given, "normalize"),
                         field<float>(given, "scale")};
  const Router router(isa, rule, parse_indices(rows), parse_rows(rows, 0, p.attr("logits")),
                      element_of(p.attr("bias")));
  return py::cpp_function([=](Tensor ids, Tensor weights, Tensor logits, Tensor bias) {
    auto* ids_at = static_cast<int64_t*>(address_of(ids));
    auto* weights_at = static_cast<float*>(address_of(weights));
    void *logits_at = address_of(logits), *bias_at = address_of(bias);
    run_on_team(count_threads, [&](int threads) { router.run(ids_at, weights_at, logits_at, bias_at, threads); });
  });
}

const Bindings kBindings([](py::module_& module) {
  module.def("plan_rms_norm", &plan_norm);
  module.def("plan_rms_norm_backward", &plan_norm_backward);
  module.def("plan_route", &plan_route);
});

}  // namespace
}  // namespace dt
