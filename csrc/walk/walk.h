// Runs the tilings that backends/cpu/walk/tiling.py plans for eltwise, binary and reorder. Strides count bytes.
#pragma once

#include <functional>
#include <vector>

#include "chain/chain.h"

namespace dt {

struct Loop {
  int64_t count;
  std::vector<int64_t> strides;
};

using Loops = std::vector<Loop>;  // Innermost first.

// Where a tiling's first tile lies: `offset` bytes into a tensor of the call, or into one of these.
struct Place {
  static constexpr int kScratch = -1, kZero = -2;
  int tensor;
  int64_t offset;
};

inline constexpr int kMaxPorts = Chain::kMaxOperands + 2, kMaxPlaces = 3 * kMaxPorts + 1, kMaxLoops = 64;

// Takes a pointer for each port of its stage, the one that it writes first. It is given its own loops when it is made.
using Kernel = std::function<void(char* const* ports)>;

struct Stage {
  Kernel kernel;
  std::vector<int> ports;  // Among the places.
  Loops repeats;           // The loops of a tile that are left around the kernel, with a stride for each port.
  bool gathers;            // It only moves an input to scratch, which still holds it if the input has not moved on.
};

// For each step of `loops`, which have a stride for each place, the stages run in turn.
struct Tiling {
  std::vector<Place> places;
  Loops loops;
  std::vector<Stage> stages;
};

// Immutable, so that callers share it. Tiles are independent, so that the threads cannot change a result.
class Walk {
 public:
  Walk(std::vector<Tiling> tilings, int64_t scratch_bytes, int64_t useful_threads);

  int tensor_count() const { return tensor_count_; }
  bool is_parallel() const { return useful_threads_ > 1; }
  void run(char* const* tensors, int threads) const;

 private:
  std::vector<Tiling> tilings_;
  int64_t scratch_bytes_, useful_threads_;
  int tensor_count_ = 0;
};

}  // namespace dt
