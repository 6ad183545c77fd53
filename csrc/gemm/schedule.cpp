#include "gemm/schedule.h"

#include <algorithm>

namespace dt {
namespace {

constexpr int64_t kTaskRows = 256, kRowGrain = 64, kColumnGrain = 48;

// A task's sums stay in the second-level cache, beside the packed operands.
constexpr int64_t kTaskSums = 64 << 10, kTaskColumns = 4096;

// Reading a weight from memory takes about as long as multiplying it by this many rows.
constexpr int64_t kMemoryRows = 12;

// Multiply-adds that repay waking the threads, or starting a task with nothing fetched ahead.
constexpr int64_t kSharedWork = 1 << 21;

int64_t column_cost(const Task& task) { return std::max(task.rows.count, kMemoryRows) * (task.k.count + 16); }

}  // namespace

void add_tasks(std::vector<Task>& tasks, int64_t group, Span rows, Span k) {
  if (rows.count == 0) return;
  const int64_t size = round_up(ceil_div(rows.count, ceil_div(rows.count, kTaskRows)), kRowGrain);
  for (int64_t first = rows.first; first < rows.stop(); first += size) {
    tasks.push_back({group, {first, std::min(size, rows.stop() - first)}, k, {}});
  }
}

Span task_rows(int64_t rows) { return {1, std::min(rows, kTaskRows)}; }

Schedule::Schedule(const std::vector<Task>& whole_tasks, const Operand& weights, int64_t columns, int most_threads,
                   int64_t weight) {
  // Whole strips, or whole tiles. A narrow task would read short runs of weights that lie across K. Single rows are
  // streamed, and a finer grain then lets many threads share one small matrix evenly.
  const auto is_one_row = [](const Task& task) { return task.rows.count == 1; };
  const bool streamed = std::all_of(whole_tasks.begin(), whole_tasks.end(), is_one_row);
  int64_t grain = !weights.along_k ? 64 : streamed ? 16 : kColumnGrain;
  if (weights.permuted_columns_stride()) grain = round_up(columns + 1, grain);  // See Multiplier.
  const int64_t narrowest = weights.along_k ? grain : 4 * grain;
  int64_t work = 0;
  for (const Task& task : whole_tasks) work += column_cost(task) * columns;
  threads = work * weight < kSharedWork ? 1 : most_threads;
  const int64_t share = round_up(ceil_div(columns * whole_tasks.size(), threads), grain);

  for (Task task : whole_tasks) {
    const int64_t least = std::min(share, std::max(narrowest, kSharedWork / column_cost(task) / weight));
    const int64_t widest = std::min(kTaskColumns, kTaskSums / task.rows.count) / weight;
    for (int64_t first = 0; first < columns; first += task.columns.count) {
      const int64_t left = columns - first, even = ceil_div(left, ceil_div(left, widest));
      const int64_t fair = threads == 1 ? left : std::max(least, work / column_cost(task) / (2 * threads));
      task.columns = {first, std::min(left, round_up(std::min(even, fair), grain))};
      tasks.push_back(task);
      work -= column_cost(task) * task.columns.count;
    }
  }
}

}  // namespace dt
