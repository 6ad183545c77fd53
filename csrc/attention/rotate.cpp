#include "attention/rotate.h"

#include <vector>

#include "base/threads.h"

namespace dt {

void Rotate::run(const AttentionKernels& kernels, int threads) const {
  const int64_t rows = sequences * tokens, width = rotation.table_width();
  if (q.count + k.count == 0) return;
  parallel_ranges(threads_for(rows * (q.count + k.count) * channels, threads), rows, [&](int64_t begin, int64_t end) {
    std::vector<float> scratch(std::max(q.count, k.count) * channels + 2 * width);
    float *cosines = scratch.data(), *sines = cosines + width, *x = sines + width;
    for (int64_t row = begin; row < end; ++row) {
      const int64_t sequence = row / tokens, token = row % tokens;
      cos.read(cos.at(sequence, token), cosines, {1, width});
      sin.read(sin.at(sequence, token), sines, {1, width});
      for (const Heads* heads : {&q, &k}) {
        if (heads->count == 0) continue;
        heads->src.read(heads->src.at(sequence, 0, token), x, {heads->count, channels});
        kernels.rotate(x, heads->count, channels, cosines, sines, rotation);
        heads->dst.write(heads->dst.at(sequence, 0, token), x, {heads->count, channels});
      }
    }
  });
}

}  // namespace dt
