// The one place that decides which kernel multiplies, and the ways to ask it what it would choose and what it chose.
#pragma once

#include <string>
#include <vector>

#include "gemm/operand.h"

namespace dt {

// What the caller needs of the sums.
enum class Precision {
  exact,  // s32, from bytes with no tables.
  f32,
  bf16,  // f32 too, but they will be rounded to bf16, and so decoded weights may be.
};

// The loops that multiply. The last two are chosen so as to transpose as little as can be.
enum class Method {
  dot_stream,   // Few rows, and weights along K: dot products with each column, as it lies.
  axpy_stream,  // Few rows, and weights across K: a sum of their rows, each scaled by an element of x.
  strip_tiles,  // Weights along K are the strip and x the panel. The sums come out transposed.
  panel_tiles,  // Weights across K, or a short K: they are the panel and x the strip.
};

// A kernel as `explain` prints it: its method and its reader, such as "dot_stream" and "int4 as f32".
using KernelName = std::pair<std::string, std::string>;

struct Choice {
  Method method;
  Format weights;
  const TileSet* tiles;  // For a stream, those whose sums are of the same type.
  const StreamKernel* stream = nullptr;

  KernelName name() const;
};

// Of the copy of x that is multiplied by weights with a permutation of K.
Type permuted_type(const Operand& x, Precision precision);

class Chooser {
 public:
  explicit Chooser(int isa);

  // For so many rows and so much of K. It looks at types and strides, and never at data. Scales that apply to the sums
  // have been taken from both operands.
  Choice choose(const Operand& x, const Operand& weights, int64_t rows, int64_t k, Precision precision) const;

 private:
  Choice choose_vectors(const Operand& x, const Operand& weights, int64_t rows, int64_t k, Precision precision) const;
  const TileSet& choose_tiles(const Operand& x, const Operand& weights, int64_t k, Precision precision) const;
  const TileSet* matrix_tiles(const Operand& x, const Operand& weights, int64_t k, Precision precision) const;

  const TileKernels& tiles_;
  const StreamKernels& streams_;
  const W4A8Kernels& w4a8_;
};

// A kernel that one of a plan's products uses for a task of so many rows.
struct KernelUse {
  std::string product;
  KernelName kernel;
  int64_t fewest_rows, most_rows;
};

// Collects what a plan's products will use, by asking the chooser about each size of task that they can meet.
class Report {
 public:
  explicit Report(const Chooser& chooser) : chooser_(chooser) {}

  // A product whose tasks may have any count of rows in `rows`, and any K in `k`.
  void add(const char* product, Operand x, Operand weights, Span rows, Span k, Precision precision);

  const std::vector<KernelUse>& uses() const { return uses_; }

 private:
  const Chooser& chooser_;
  std::vector<KernelUse> uses_;
};

// For tests: between start and stop, the kernel and the rows of every task on any thread are kept.
void start_recording();
void record(const Choice& choice, int64_t rows);
std::vector<std::pair<KernelName, int64_t>> stop_recording();

}  // namespace dt
