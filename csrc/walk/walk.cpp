#include "walk/walk.h"

#include <memory>
#include <stdexcept>
#include <utility>

#include "base/threads.h"

namespace dt {
namespace {

struct alignas(kCacheLine) CacheLine {
  char bytes[kCacheLine];
};

constexpr CacheLine kZeros{};

int64_t steps_of(const Loops& loops) {
  int64_t steps = 1;
  for (const Loop& loop : loops) steps *= loop.count;
  return steps;
}

// body() for the steps of `loops` from `begin` to `end`, with `pointers` moved there from step 0.
template <class Body>
DT_INLINE void for_each_step(const Loops& loops, int64_t begin, int64_t end, char** pointers, Body body) {
  int64_t counters[kMaxLoops];
  const auto advance = [&](size_t level, int64_t steps) {
    counters[level] += steps;
    char** pointer = pointers;
    for (const int64_t stride : loops[level].strides) *pointer++ += steps * stride;
  };
  int64_t rest = begin;
  for (size_t level = 0; level < loops.size(); ++level) {
    counters[level] = 0;
    if (rest == 0) continue;
    advance(level, rest % loops[level].count);
    rest /= loops[level].count;
  }
  for (body(); ++begin < end; body()) {
    size_t level = 0;
    for (; counters[level] + 1 == loops[level].count; ++level) advance(level, -counters[level]);
    advance(level, 1);
  }
}

void run_tiles(const Tiling& tiling, int64_t begin, int64_t end, char* const* tensors, char* scratch) {
  char *places[kMaxPlaces], *ports[kMaxPorts];
  const char* gathered[kMaxPlaces];  // By the place in scratch: where its contents came from.
  for (size_t i = 0; i < tiling.places.size(); ++i) {
    const auto [tensor, offset] = tiling.places[i];
    places[i] = (tensor >= 0 ? tensors[tensor] : tensor == Place::kScratch ? scratch : const_cast<char*>(kZeros.bytes));
    places[i] += offset;
    gathered[i] = nullptr;
  }
  for_each_step(tiling.loops, begin, end, places, [&] {
    for (const Stage& stage : tiling.stages) {
      for (size_t i = 0; i < stage.ports.size(); ++i) ports[i] = places[stage.ports[i]];
      if (stage.gathers && std::exchange(gathered[stage.ports[0]], ports[1]) == ports[1]) continue;
      for_each_step(stage.repeats, 0, steps_of(stage.repeats), ports, [&] { stage.kernel(ports); });
    }
  });
}

}  // namespace

Walk::Walk(std::vector<Tiling> tilings, int64_t scratch_bytes, int64_t useful_threads)
    : tilings_(std::move(tilings)), scratch_bytes_(scratch_bytes), useful_threads_(useful_threads) {
  for (const Tiling& tiling : tilings_) {
    bool fits = tiling.places.size() <= kMaxPlaces && tiling.loops.size() <= kMaxLoops;
    for (const Stage& stage : tiling.stages) {
      fits &= stage.ports.size() <= kMaxPorts && stage.repeats.size() <= kMaxLoops;
    }
    if (!fits) throw std::invalid_argument("the walk has too many operands or loops");
    for (const Place& place : tiling.places) tensor_count_ = std::max(tensor_count_, place.tensor + 1);
  }
}

void Walk::run(char* const* tensors, int threads) const {
  // The whole team is called even if few of it work, as OpenMP ends the threads that a smaller team leaves out.
  parallel(threads, [&](int thread, int team) {
    const int64_t workers = std::min<int64_t>(team, useful_threads_);
    if (thread >= workers) return;
    const std::unique_ptr<CacheLine[]> scratch(scratch_bytes_ ? new CacheLine[ceil_div(scratch_bytes_, kCacheLine)]
                                                              : nullptr);
    int64_t member = thread;
    for (const Tiling& tiling : tilings_) {
      const int64_t tiles = steps_of(tiling.loops), each = tiles / workers, spare = tiles % workers;
      const int64_t begin = member * each + std::min(member, spare), end = begin + each + (member < spare);
      if (begin < end) run_tiles(tiling, begin, end, tensors, reinterpret_cast<char*>(scratch.get()));
      member = (member + workers - spare) % workers;  // The next spare tiles go to those who had none.
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Streamed stores are in no order with the others.
  });
}

}  // namespace dt
