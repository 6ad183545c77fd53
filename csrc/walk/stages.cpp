#include "walk/stages.h"

#include <stdexcept>

#include "base/isa.h"
#include "walk/kernels.h"

namespace dt {
namespace {

const MoveKernels& moves(int isa, int width) { return kernels<WalkKernels>(isa).by_width[__builtin_ctz(width)]; }

// A port's offset at each step of `loops`.
std::vector<int64_t> offsets_of(const Loops& loops, int port) {
  std::vector<int64_t> offsets{0};
  for (const Loop& loop : loops) {
    const size_t inner = offsets.size();
    offsets.resize(inner * loop.count);
    for (size_t i = inner; i < offsets.size(); ++i) offsets[i] = offsets[i - inner] + loop.strides[port];
  }
  return offsets;
}

// Rows, and the owner of their offsets.
struct Axis {
  Axis(const Loops& loops, int port, const Ahead& ahead)
      : offsets(std::make_shared<std::vector<int64_t>>(offsets_of(loops, port))),
        rows{static_cast<int64_t>(offsets->size()), loops.front().strides[port], offsets->data(), loops.size() == 1,
             ahead[port]} {}

  std::shared_ptr<std::vector<int64_t>> offsets;
  Rows rows;
};

Kernel bound(Copy copy, const Loop& columns, const Loop& rows, const Ahead& ahead) {
  const Strides to{rows.strides[0], columns.strides[0], ahead[0]}, from{rows.strides[1], columns.strides[1], ahead[1]};
  return [=, extent = Extent{rows.count, columns.count}](char* const* ports) {
    copy(ports[0], to, ports[1], from, extent.rows, extent.columns);
  };
}

}  // namespace

Kernel compute_kernel(std::shared_ptr<const Chain> chain, const std::vector<Type>& types, const Loop& columns,
                      const Loop& rows, const Ahead& ahead) {
  std::vector<View> shapes;
  for (size_t i = 0; i < types.size(); ++i) {
    const int64_t width = size_of(types[i]);
    shapes.push_back({nullptr, types[i], rows.strides[i] / width, columns.strides[i] / width, ahead[i]});
  }
  return [chain, shapes, extent = Extent{rows.count, columns.count}](char* const* ports) {
    alignas(View) char storage[kMaxPorts * sizeof(View)];  // Left uninitialized, unlike an array of views.
    View* views = reinterpret_cast<View*>(storage);
    for (size_t i = 0; i < shapes.size(); ++i) {
      views[i] = shapes[i];
      views[i].data = ports[i];
      if (i > 0 && ports[i] == ports[0]) views[0].ahead = 0;  // Reading it brings its lines into the cache anyway.
    }
    chain->run_views(views[1], views[0], extent, views + 2);
  };
}

Kernel copy_kernel(int isa, int width, const Loop& columns, const Loop& rows, const Ahead& ahead) {
  return bound(moves(isa, width).copy, columns, rows, ahead);
}

Kernel nibble_kernel(int isa, bool packs, const Loop& columns, const Loop& rows) {
  return bound(packs ? kernels<WalkKernels>(isa).pack : kernels<WalkKernels>(isa).unpack, columns, rows, {0, 0});
}

Kernel transpose_kernel(int isa, int width, const Loops& columns, const Loops& rows, const Ahead& ahead) {
  const Axis to(rows, 0, ahead), from(columns, 1, ahead);
  const Transpose transpose = moves(isa, width).find_transpose(to.rows, from.rows);
  return [=](char* const* ports) { transpose(ports[0], to.rows, ports[1], from.rows); };
}

Kernel sum_kernel(int isa, int32_t factor, const Loops& columns, const Loop& rows) {
  const auto entries = offsets_of(columns, 0);
  if (entries.size() > kMaxSumColumns) throw std::invalid_argument("a sum has too many columns");
  return [=, sum_columns = kernels<WalkKernels>(isa).sum_columns](char* const* ports) {
    int32_t sums[kMaxSumColumns];
    sum_columns(sums, reinterpret_cast<const int8_t*>(ports[1]), rows.strides[1], rows.count, entries.size());
    for (size_t i = 0; i < entries.size();) {
      const int64_t entry = entries[i];
      uint32_t total = 0;
      for (; i < entries.size() && entries[i] == entry; ++i) total += sums[i];
      __atomic_fetch_add(reinterpret_cast<uint32_t*>(ports[0] + entry), total * factor, __ATOMIC_RELAXED);
    }
  };
}

}  // namespace dt
