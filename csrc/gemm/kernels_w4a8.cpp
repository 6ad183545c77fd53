// The kernels that multiply 4-bit weights by 8-bit activations as integers. A block's sum is exact, zero point and all:
//
//   sum of (code - zero_point) * q  =  sum of code * q  -  zero_point * sum of q
//
// It is then multiplied by the two blocks' scales, and added to a float.
#include "base/isa.h"
#include "gemm/arch/w4a8.h"

namespace dt::DT_ISA {

template <class... Tables>
W4A8Kernels w4a8_kernels(TypeList<Tables...>) {
  W4A8Kernels all;
  (add_kernels<Tables>(all), ...);
  add_byte_streams(all);
  return all;
}

}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(W4A8Kernels, DT_ISA::w4a8_kernels(DT_ISA::W4A8Formats{}))
}
