// How the tasks of a product are shared out among threads.
#pragma once

#include <vector>

#include "base/threads.h"
#include "gemm/multiplier.h"

namespace dt {

// Adds tasks for a group's rows, with their columns left open. Their sizes depend on nothing but the count of rows.
void add_tasks(std::vector<Task>& tasks, int64_t group, Span rows, Span k);

// The counts of rows that a task can have, in a group of up to `rows`.
Span task_rows(int64_t rows);

// Tasks that are ready to multiply, and the threads that they are worth.
struct Schedule {
  std::vector<Task> tasks;
  int threads;

  // Divides the columns of each of `whole_tasks`, more finely towards the end, so that threads finish together.
  // Each of those columns stands for `weight` columns of the weights: two under a gate.
  Schedule(const std::vector<Task>& whole_tasks, const Operand& weights, int64_t columns, int threads,
           int64_t weight = 1);

  template <class Body>
  void run(const Body& body) const {
    parallel_for(threads, tasks.size(), [&](int64_t i, int) { body(tasks[i]); });
  }
};

// body(rows) for parts of so many rows of so many elements, on all threads if there is enough to do.
template <class Body>
void share_rows(int threads, int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kSharedElements = 1 << 15;
  parallel_ranges(rows * width < kSharedElements ? 1 : threads, rows,
                  [&](int64_t first, int64_t stop) { body(Span{first, stop - first}); });
}

}  // namespace dt
