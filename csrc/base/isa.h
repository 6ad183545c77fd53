// The instruction sets that setup.py built kernels for, and the way from common code to one's kernels.
//
// An area declares a struct of function pointers. Its kernels*.cpp, compiled once for each ISA, keeps all of its code
// in namespace dt::DT_ISA and ends, in namespace dt, with
//
//   DT_EXPORT_KERNELS(GemmKernels, {DT_ISA::pack, DT_ISA::multiply});
//
// Common code then calls kernels<GemmKernels>(isa).pack(...). A kernels file must have no global that needs a
// constructor: that would run on import, on any CPU.
#pragma once

#include <iterator>
#include <string>
#include <utility>
#include <vector>

namespace dt {

struct Isa {
  const char* name;
  const char* needs;  // Features, separated by spaces.
};

// Plainest first. Everywhere else an ISA is its index here.
inline constexpr Isa kIsas[] = {DT_ISAS};
inline constexpr int kIsaCount = std::size(kIsas);

// What this CPU and its operating system support, of the features that some kernel asks about.
const std::vector<std::string>& cpu_features();
bool cpu_has(const std::string& feature);

// What `isa` needs and this CPU lacks, separated by spaces.
std::string missing_features(int isa);

// Throws unless this CPU can run `isa`.
void require_isa(int isa);

template <class Table, int Index>
const Table& exported_kernels();

template <class Table, int... Index>
const Table& kernels(int isa, std::integer_sequence<int, Index...>) {
  constexpr const Table& (*tables[])() = {exported_kernels<Table, Index>...};
  return tables[isa]();
}

template <class Table>
const Table& kernels(int isa) {
  require_isa(isa);
  return kernels<Table>(isa, std::make_integer_sequence<int, kIsaCount>{});
}

}  // namespace dt

// The initializer runs on first use, so it may depend on the vector length or on cpu_has.
#define DT_EXPORT_KERNELS(Table, ...)                    \
  template <>                                            \
  const Table& exported_kernels<Table, DT_ISA_INDEX>() { \
    static const Table table = __VA_ARGS__;              \
    return table;                                        \
  }
