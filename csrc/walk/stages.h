// The kernels of a Walk's stages, each bound to its loops. `columns` are the loops along which the first port is dense.
// `ahead` has a View's for each port.
#pragma once

#include <memory>

#include "walk/walk.h"

namespace dt {

using Ahead = std::vector<int64_t>;

// ports[0] = chain(ports[1], ...), over one loop of columns and one of rows.
Kernel compute_kernel(std::shared_ptr<const Chain> chain, const std::vector<Type>& types, const Loop& columns,
                      const Loop& rows, const Ahead& ahead);

// The same for a copy of elements of `width` bytes.
Kernel copy_kernel(int isa, int width, const Loop& columns, const Loop& rows, const Ahead& ahead);

// The same from or to 4-bit codes in pairs, of which `columns` takes one at each step.
Kernel nibble_kernel(int isa, bool packs, const Loop& columns, const Loop& rows);

// A copy whose source is dense along `rows`. One of the two axes may have several loops.
Kernel transpose_kernel(int isa, int width, const Loops& columns, const Loops& rows, const Ahead& ahead);

// Adds `factor` times each s8 of ports[1], which is dense along `columns`, to its s32 in ports[0]. Threads may share an
// entry: integers sum alike in any order.
inline constexpr int64_t kMaxSumColumns = 512;
Kernel sum_kernel(int isa, int32_t factor, const Loops& columns, const Loop& rows);

}  // namespace dt
