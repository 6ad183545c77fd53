#include "chain/chain.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "base/isa.h"

namespace dt {
namespace {

// Lanes in a chunk. Up to three such buffers, and mostly one, share L1 with the operands' lines.
constexpr int64_t kChunk = 2048;
// Short enough that what one step fetches ahead arrives while the others compute.
constexpr int64_t kUncachedChunk = 384;

constexpr int code(Type type) { return static_cast<int>(type); }

View moved(const View& view, int64_t row, int64_t column) {
  const int64_t bytes = (row * view.row_stride + column * view.column_stride) * size_of(view.type);
  return {static_cast<char*>(view.data) + bytes, view.type, view.row_stride, view.column_stride, view.ahead};
}

// Whether each row starts where the one before ended, so that the rows may count as one.
bool runs_on(const View& view, int64_t columns) { return view.row_stride == columns * view.column_stride; }

bool takes_operand(const Step& step) { return step.kind == "binary" || step.kind == "sum" || step.kind == "prelu"; }
bool is_plain_relu(const Step& step) { return step.kind == "eltwise" && step.alg == "relu" && step.alpha == 0; }

Constants constants_of(double alpha, double beta) {
  const float high = static_cast<float>(beta), low = std::isfinite(high) ? static_cast<float>(beta - high) : 0;
  return {static_cast<float>(alpha), high, low, std::floor(beta) == beta, std::fabs(std::fmod(beta, 2)) == 1, false};
}

}  // namespace

Chain::Chain(int isa, const std::vector<Step>& steps, Arithmetic arithmetic)
    : arithmetic_(arithmetic), lanes_(arithmetic == Arithmetic::f32 ? Type::f32 : Type::s32) {
  const auto& conversions = kernels<ConversionKernels>(isa);
  for (int type = 0; type < kTypeCodes; ++type) {
    load_[type] = conversions.load(Type(type), arithmetic);
    store_[type] = conversions.store(Type(type), arithmetic);
  }
  for (size_t i = 0; i < steps.size(); ++i) {
    if (i > 0 && takes_operand(steps[i - 1]) && is_plain_relu(steps[i])) {
      stages_.back().constants.rectify = true;
    } else {
      stages_.push_back(make_stage(isa, steps[i]));
    }
  }
  if (operand_count() > kMaxOperands) throw std::invalid_argument("the chain has too many operands");
}

Chain::Stage Chain::make_stage(int isa, Step step) {
  if (step.kind == "derivative" && step.alg == "pow") {
    step = {"eltwise", "pow", step.alpha * step.beta, step.beta == 0 ? 0 : step.beta - 1};
  }
  const bool selects = step.alg == "select", scalar = step.operands.size() == size_t{selects};
  Stage stage{};
  stage.constants = constants_of(step.alpha, step.kind == "prelu" || (step.kind == "binary" && scalar) ? 1 : step.beta);
  if (arithmetic_ == Arithmetic::f32) {
    std::memcpy(&stage.scalar, &stage.constants.alpha, sizeof stage.scalar);
  } else {
    stage.scalar = static_cast<int32_t>(step.alpha);
  }
  if (takes_operand(step) && !scalar) stage.other = operand_count();
  operands_.insert(operands_.end(), step.operands.begin(), step.operands.end());
  if (selects) stage.condition = operand_count() - 1;

  for (int type = 0; type < kTypeCodes; ++type) {
    if (takes_operand(step)) {
      stage.kernels[type] = kernels<BinaryKernels>(isa).find(step.alg, arithmetic_, Type(type));
    } else if (arithmetic_ == Arithmetic::f32) {
      stage.kernels[type] = kernels<EltwiseKernels>(isa).find(step.kind, step.alg, Type(type));
    }
  }
  const auto loads = [&](const Step::Operand& operand) { return load_.at(code(operand.type)) != nullptr; };
  if (!stage.kernels[code(lanes_)] || !std::all_of(step.operands.begin(), step.operands.end(), loads)) {
    throw std::invalid_argument("no kernel runs the step " + step.kind + " " + step.alg + " on its types");
  }
  return stage;
}

void Chain::run(const View& src, const View& dst, Extent extent, const void* const* operands,
                Position at) const noexcept {
  alignas(View) char storage[kMaxOperands * sizeof(View)];  // Left uninitialized, unlike an array of views.
  View* views = reinterpret_cast<View*>(storage);
  for (int i = 0; i < operand_count(); ++i) {
    const auto& [type, row_stride, column_stride, per_group] = operands_[i];
    const View whole{const_cast<void*>(operands[i]), type, row_stride, column_stride};
    views[i] = moved(whole, per_group ? at.group : at.row, at.column);
    if (per_group) views[i].row_stride = 0;
  }
  run_views(src, dst, extent, views);
}

void Chain::run_views(const View& src, const View& dst, Extent extent, const View* operands) const noexcept {
  if (extent.rows <= 0 || extent.columns <= 0) return;
  const auto merges = [&](const View& view) { return runs_on(view, extent.columns); };
  if (extent.rows > 1 && merges(src) && merges(dst) && std::all_of(operands, operands + operand_count(), merges)) {
    extent = {1, extent.rows * extent.columns};
  }
  if (run_direct(src, dst, extent, operands)) return;
  const int64_t size = src.ahead ? kUncachedChunk : kChunk;
  const int64_t columns = std::min(extent.columns, size), rows = size / columns;
  for (int64_t row = 0; row < extent.rows; row += rows) {
    for (int64_t column = 0; column < extent.columns; column += columns) {
      const Extent chunk{std::min(rows, extent.rows - row), std::min(columns, extent.columns - column)};
      run_chunk(moved(src, row, column), moved(dst, row, column), chunk, operands, {row, column});
    }
  }
}

// Runs the chain if one kernel can do it all, with no chunk in between.
bool Chain::run_direct(const View& src, const View& dst, Extent extent, const View* operands) const noexcept {
  if (empty()) {
    if (!is_lanes(src) && !is_lanes(dst)) return false;
    (is_lanes(src) ? store_[code(dst.type)] : load_[code(src.type)])(src, dst, extent);
    return true;
  }
  const Stage& stage = stages_.front();
  const auto fits = [&](const View& view) { return view.type == src.type && view.column_stride == 1; };
  const StepKernel kernel = stage.kernels[code(src.type)];
  if (stages_.size() > 1 || !kernel || stage.condition >= 0 || !fits(src) || !fits(dst)) return false;
  const View other = stage.other < 0 ? View{const_cast<int32_t*>(&stage.scalar), lanes_, 0, 0} : operands[stage.other];
  if (fits(other) || (other.column_stride == 0 && other.type == lanes_)) {
    if (arithmetic_ == Arithmetic::s32 && other.type != src.type) return false;  // Narrow kernels assume no overflow.
    kernel({src, other, other, dst, extent}, stage.constants);
    return true;
  }
  if (other.column_stride != 0 || other.type != src.type) return false;
  alignas(64) int32_t column[kChunk];
  for (int64_t row = 0; row < extent.rows; row += kChunk) {
    const Extent chunk{std::min(kChunk, extent.rows - row), extent.columns};
    const View lanes = as_other(moved(other, row, 0), chunk, column);
    kernel({moved(src, row, 0), lanes, lanes, moved(dst, row, 0), chunk}, stage.constants);
  }
  return true;
}

void Chain::run_chunk(const View& src, const View& dst, Extent extent, const View* operands,
                      Position at) const noexcept {
  alignas(64) int32_t running[kChunk], other[kChunk], condition[kChunk];
  const View chunk{running, lanes_, extent.columns};
  View value = as_lanes(src, extent, running);
  if (value.row_stride == 0 && value.data == running) {  // One row for all, which the first step would overwrite.
    load_[code(src.type)](src, chunk, extent);
    value = chunk;
  }
  for (const Stage& stage : stages_) {
    const View scalar{const_cast<int32_t*>(&stage.scalar), lanes_, 0, 0};
    Pass pass{value, scalar, scalar, &stage == &stages_.back() && is_lanes(dst) ? dst : chunk, extent};
    if (stage.other >= 0) pass.other = as_other(moved(operands[stage.other], at.row, at.column), extent, other);
    if (stage.condition >= 0) {
      pass.condition = as_lanes(moved(operands[stage.condition], at.row, at.column), extent, condition);
    }
    const auto merges = [&](const View& view) { return runs_on(view, extent.columns); };
    if (extent.rows > 1 && merges(pass.in) && merges(pass.other) && merges(pass.condition) && merges(pass.out)) {
      pass.extent = {1, extent.rows * extent.columns};
    }
    stage.kernels[code(lanes_)](pass, stage.constants);
    value = pass.out;
  }
  if (empty() || !is_lanes(dst)) store_[code(dst.type)](value, dst, extent);
}

// `view` itself if it holds lanes, or else its conversion in `buffer`. A row that repeats is converted once.
View Chain::as_lanes(const View& view, Extent extent, void* buffer) const noexcept {
  if (is_lanes(view)) return view;
  const bool repeats = view.row_stride == 0 && extent.rows > 1;
  const View converted{buffer, lanes_, repeats ? 0 : extent.columns};
  load_[code(view.type)](view, converted, {repeats ? 1 : extent.rows, extent.columns});
  return converted;
}

// The same, except that a column that repeats stays one column.
View Chain::as_other(const View& view, Extent extent, void* buffer) const noexcept {
  if (view.column_stride != 0) return as_lanes(view, extent, buffer);
  if (view.type == lanes_) return view;
  const bool repeats = view.row_stride == 0;
  load_[code(view.type)]({view.data, view.type, 0, view.row_stride}, {buffer, lanes_, 0},
                         {1, repeats ? 1 : extent.rows});
  return {buffer, lanes_, repeats ? 0 : 1, 0};
}

}  // namespace dt
