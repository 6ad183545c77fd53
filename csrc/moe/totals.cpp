#include "moe/layer.h"

namespace dt {
namespace {

thread_local Buffer scratch;

}  // namespace

Totals::Totals(const LayerKernels& kernels, const Layer& layer, int threads)
    : kernels_(kernels),
      extent_{layer.tokens, layer.width},
      threads_(threads),
      sums_(dense_rows(scratch, Type::f32, extent_)) {
  share_rows(threads, extent_.rows, extent_.columns,
             [&](Span tokens) { clear(kernels.copy(), sums_, tokens, extent_.columns); });
}

Totals::~Totals() { scratch.trim(); }

void Totals::add(const Routing& routing, Span rows, const Array& outputs) const {
  const int64_t work = ceil_div(rows.count * extent_.columns, std::max<int64_t>(extent_.rows, 1));
  share_rows(threads_, extent_.rows, work, [&](Span tokens) {
    for (int64_t row = 0; row < rows.count; ++row) {
      const int64_t token = *routing.tokens(rows.first + row);
      if (token < tokens.first || token >= tokens.stop()) continue;
      const View sum = view_at(sums_, token, 0), output = view_at(outputs, row, 0);
      kernels_.add.run_views(sum, sum, {1, extent_.columns}, &output);
    }
  });
}

void Totals::add_weighted(const Routing& routing, Span rows, Span columns, const View& outputs) const {
  const Lines from{static_cast<const char*>(outputs.data), outputs.row_stride * size_of(Type::f32)};
  auto* to = static_cast<float*>(view_at(sums_, 0, columns.first).data);
  kernels_.multiplier.packer().kernels().scatter_add(from, rows.count, columns.count, routing.weights(rows.first),
                                                     routing.tokens(rows.first), to, sums_.line_stride);
}

void Totals::write(const Array& dst) const {
  share_rows(threads_, extent_.rows, extent_.columns, [&](Span tokens) {
    kernels_.copy().run(view_at(sums_, tokens.first, 0), view_at(dst, tokens.first, 0),
                        {tokens.count, extent_.columns});
  });
}

}  // namespace dt
