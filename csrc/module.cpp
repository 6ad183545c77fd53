// The extension module. Python has validated whatever it hands over.
#include <pybind11/stl.h>

#include <atomic>

#include "base/bindings.h"
#include "base/isa.h"
#include "base/threads.h"

namespace dt {
namespace {

std::vector<Bindings::Add>& registered() {
  static std::vector<Bindings::Add> list;
  return list;
}

int team_size(int threads) {
  std::atomic<int> members{0};
  parallel(threads, [&](int, int) { ++members; });
  return members;
}

}  // namespace

Bindings::Bindings(Add add) { registered().push_back(add); }

}  // namespace dt

PYBIND11_MODULE(_C, module) {
  std::vector<std::pair<std::string, std::string>> isas;
  for (int isa = 0; isa < dt::kIsaCount; ++isa) isas.emplace_back(dt::kIsas[isa].name, dt::missing_features(isa));
  module.attr("ISAS") = isas;
  module.attr("FEATURES") = dt::cpu_features();
  module.def("team_size", &dt::team_size, "How many threads run when this many are asked for.");
  for (auto add : dt::registered()) add(module);
}
