#include "base/bindings.h"

#include <memory>

#include "chain/chain.h"

namespace dt {
namespace {

// Each step is (kind, alg, alpha, beta, operands), and each operand (type, row stride, column stride, per group).
std::shared_ptr<Chain> make_chain(int isa, const py::list& encoded, bool exact) {
  std::vector<Step> steps;
  for (const py::handle item : encoded) {
    const auto [kind, alg, alpha, beta, operands] =
        item.cast<std::tuple<std::string, std::string, double, double, py::list>>();
    steps.push_back({kind, alg, alpha, beta});
    for (const py::handle operand : operands) {
      const auto [type, row_stride, column_stride, per_group] = operand.cast<std::tuple<int, int64_t, int64_t, bool>>();
      steps.back().operands.push_back({Type(type), row_stride, column_stride, per_group});
    }
  }
  return std::make_shared<Chain>(isa, steps, exact ? Arithmetic::s32 : Arithmetic::f32);
}

const Bindings kBindings([](py::module_& module) {
  py::class_<Chain, std::shared_ptr<Chain>>(module, "Chain").def(py::init(&make_chain));
});

}  // namespace
}  // namespace dt
