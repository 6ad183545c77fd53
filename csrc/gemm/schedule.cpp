#include "gemm/schedule.h"

#include <algorithm>

namespace dt {
namespace {

constexpr int64_t kBlockRows = 256, kRowGrain = 64;

// A block's sums stay in the second-level cache, beside the packed operands.
constexpr int64_t kBlockSums = 64 << 10, kBlockColumns = 4096;

// Reading a weight from memory takes about as long as multiplying it by this many rows.
constexpr int64_t kMemoryRows = 12;

// Multiply-adds that repay waking the threads, or starting a task with nothing fetched ahead.
constexpr int64_t kSharedWork = 1 << 21;

int64_t column_cost(const Block& block) { return std::max(block.rows.count, kMemoryRows) * (block.k.count + 16); }

}  // namespace

void add_blocks(std::vector<Block>& blocks, int64_t group, Span rows, Span k) {
  if (rows.count == 0) return;
  const int64_t size = round_up(ceil_div(rows.count, ceil_div(rows.count, kBlockRows)), kRowGrain);
  for (int64_t first = rows.first; first < rows.stop(); first += size) {
    blocks.push_back({group, {first, std::min(size, rows.stop() - first)}, k, {}});
  }
}

Schedule::Schedule(const std::vector<Block>& blocks, const Operand& weights, int64_t columns, int most_threads,
                   int64_t weight) {
  // Whole strips, or whole tiles. A narrow block would read short runs of weights that lie across K.
  const int64_t grain = weights.along_k ? 2 * kStripLines : 64, narrowest = weights.along_k ? grain : 4 * grain;
  int64_t work = 0;
  for (const Block& block : blocks) work += column_cost(block) * columns;
  threads = work * weight < kSharedWork ? 1 : most_threads;
  const int64_t share = round_up(ceil_div(columns * blocks.size(), threads), grain);

  for (Block block : blocks) {
    const int64_t least = std::min(share, std::max(narrowest, kSharedWork / column_cost(block) / weight));
    const int64_t widest = std::min(kBlockColumns, kBlockSums / block.rows.count) / weight;
    for (int64_t first = 0; first < columns; first += block.columns.count) {
      const int64_t left = columns - first, even = ceil_div(left, ceil_div(left, widest));
      const int64_t fair = threads == 1 ? left : std::max(least, work / column_cost(block) / (2 * threads));
      block.columns = {first, std::min(left, round_up(std::min(even, fair), grain))};
      tasks.push_back(block);
      work -= column_cost(block) * block.columns.count;
    }
  }
}

}  // namespace dt
