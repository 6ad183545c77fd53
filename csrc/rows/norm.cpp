#include "rows/norm.h"

#include "base/pages.h"
#include "base/threads.h"
#include "rows/kernels.h"
#include "rows/widen.h"

namespace dt {
namespace {

// The weight's gradient is summed in pieces of rows that the shape alone fixes, and then over the pieces in order.
constexpr int64_t kLeastPiece = 32, kMostPieces = 128;

// It lasts until this thread's next call.
const float* widened_weight(int isa, const NormLayout& layout, const void* weight) {
  thread_local std::vector<float> room;
  return Widener(isa, layout.weight, layout.width).read(weight, 1, room);
}

// `parts` has a row for each piece, and at least one.
void add_up(int isa, const NormLayout& layout, std::vector<float>& parts, void* grad_weight) {
  const NormKernels::Add add = kernels<NormKernels>(isa).add(Type::f32, Type::f32);
  float* sum = parts.data();
  for (size_t part = layout.width; part < parts.size(); part += layout.width) add(sum, sum, sum + part, layout.width);
  const Conversion narrow = kernels<ConversionKernels>(isa).store(layout.weight, Arithmetic::f32);
  narrow({sum, Type::f32, 0}, {grad_weight, layout.weight, 0}, {1, layout.width});
}

}  // namespace

void rms_norm(int isa, const NormLayout& layout, const NormTensors& tensors, int threads) {
  const NormKernels& found = kernels<NormKernels>(isa);
  const NormKernels::Add add = found.add(tensors.src.type, tensors.residual.type);
  const NormKernels::Normalize normalize = found.normalize(layout.dst);
  const float* weight = widened_weight(isa, layout, tensors.weight);
  const int64_t row_bytes = layout.width * size_of(layout.dst);
  for (void* result : {tensors.dst, tensors.total}) {
    if (result) prefer_huge_pages(result, layout.rows.total * row_bytes);
  }
  parallel_ranges(threads, layout.rows.total, [&](int64_t begin, int64_t end) {
    RowCursor cursor(layout.rows, begin);
    for (int64_t row = begin; row < end; ++row, cursor.advance()) {
      char* x = cursor.in(tensors.src);
      if (tensors.total) {
        char* total = static_cast<char*>(tensors.total) + row * row_bytes;
        add(total, x, cursor.in(tensors.residual), layout.width);
        x = total;
      }
      normalize(static_cast<char*>(tensors.dst) + row * row_bytes, x, weight, layout.width, layout.eps);
    }
  });
}

void rms_norm_backward(int isa, const NormLayout& layout, const NormBackwardTensors& tensors, int threads) {
  const NormKernels::Differentiate differentiate = kernels<NormKernels>(isa).differentiate(layout.dst);
  const float* weight = widened_weight(isa, layout, tensors.weight);
  const int64_t rows = layout.rows.total, row_bytes = layout.width * size_of(layout.dst);
  const int64_t piece_rows = std::max(kLeastPiece, ceil_div(rows, kMostPieces)), pieces = ceil_div(rows, piece_rows);
  std::vector<float> parts(tensors.grad_weight ? std::max<int64_t>(pieces, 1) * layout.width : 0);
  prefer_huge_pages(tensors.grad_src, rows * row_bytes);
  parallel_for(threads, pieces, [&](int64_t piece, int) {
    const int64_t begin = piece * piece_rows, end = std::min(begin + piece_rows, rows);
    float* part = tensors.grad_weight ? parts.data() + piece * layout.width : nullptr;
    RowCursor cursor(layout.rows, begin);
    for (int64_t row = begin; row < end; ++row, cursor.advance()) {
      char* grad_src = static_cast<char*>(tensors.grad_src) + row * row_bytes;
      const char *grad = cursor.in(tensors.grad), *src = cursor.in(tensors.src);
      differentiate({grad_src, part, grad, src, cursor.in(tensors.grad_total), weight}, layout.width, layout.eps);
    }
  });
  if (tensors.grad_weight) add_up(isa, layout, parts, tensors.grad_weight);
}

}  // namespace dt
