#include "gemm/arguments.h"

namespace dt {
namespace {

// Called with tensors, as the descriptor GroupedGemm states.
class Plan {
 public:
  Plan(int isa, py::handle layout, std::shared_ptr<Chain> chain, py::handle host)
      : multiplier_(isa), chain_(chain), host_(host) {
    problem_.src = parse_operand(layout.attr("src"));
    problem_.weights = parse_operand(layout.attr("weights"));
    problem_.offsets = parse_array(layout.attr("offsets"));
    problem_.dst = parse_array(layout.attr("dst"));
    std::tie(problem_.groups, problem_.m, problem_.k, problem_.n) =
        layout.attr("sizes").cast<std::tuple<int64_t, int64_t, int64_t, int64_t>>();
    problem_.cuts_k = layout.attr("cuts_k").cast<bool>();
    problem_.quantizes = layout.attr("quantizes").cast<bool>();
    problem_.exact = layout.attr("exact").cast<bool>();
  }

  void run(py::handle dst, py::handle src, py::handle weights, py::handle offsets, py::handle bias,
           py::handle src_scales, py::handle weight_scales, py::handle src_zero_points, py::handle weight_zero_points,
           py::handle chain_operands) const {
    GroupedGemm problem = problem_;
    bind(problem.src, src, src_scales, src_zero_points);
    bind(problem.weights, weights, weight_scales, weight_zero_points);
    problem.offsets.data = address_of(offsets);
    problem.dst.data = address_of(dst);

    const void* operands[Chain::kMaxOperands];
    int count = 0;
    if (!bias.is_none()) operands[count++] = address_of(bias);
    for (int i = 0; count < chain_->operand_count(); ++i) operands[count++] = address_of(chain_operands[py::int_(i)]);
    host_.run([&](int threads) { problem.run(multiplier_, *chain_, operands, threads); });
  }

 private:
  GroupedGemm problem_;
  Multiplier multiplier_;
  std::shared_ptr<Chain> chain_;
  Host host_;
};

const Bindings kBindings([](py::module_& module) {
  py::class_<Plan>(module, "GroupedGemm")
      .def(py::init<int, py::handle, std::shared_ptr<Chain>, py::handle>())
      .def("run", &Plan::run);
});

}  // namespace
}  // namespace dt
