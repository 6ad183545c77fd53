#include "gemm/arguments.h"

namespace dt {
namespace {

// It runs as the descriptor GroupedGemm states, and reads the tensors of a GroupedGemmCall by name.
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
    problem_.ragged_k = layout.attr("ragged_k").cast<bool>();
    problem_.src.is_cut = problem_.weights.is_cut = problem_.ragged_k;
    problem_.quantization = parse_quantization(layout.attr("quantization"));
    problem_.exact = layout.attr("exact").cast<bool>();
  }

  void run(py::handle dst, py::handle call) const {
    GroupedGemm problem = problem_;
    bind(problem.src, DT_FIELD(call, src));
    bind(problem.weights, DT_FIELD(call, weights));
    problem.offsets.data = address_of(DT_FIELD(call, offsets));
    problem.dst.data = address_of(dst);

    const void* operands[Chain::kMaxOperands];
    int count = 0;
    if (const py::object bias = DT_FIELD(call, bias); !bias.is_none()) operands[count++] = address_of(bias);
    if (count < chain_->operand_count()) {
      const py::object tensors = DT_FIELD(DT_FIELD(call, chain), post_operands);
      for (int i = 0; count < chain_->operand_count(); ++i) operands[count++] = address_of(tensors[py::int_(i)]);
    }
    host_.run([&](int threads) { problem.run(multiplier_, *chain_, operands, threads); });
  }

  py::list kernels() const {
    return report_of(multiplier_, [&](Report& report) { problem_.report(report); });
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
      .def("run", &Plan::run)
      .def("kernels", &Plan::kernels);
  module.def("start_recording", start_recording);
  module.def("stop_recording", stop_recording);
});

}  // namespace
}  // namespace dt
