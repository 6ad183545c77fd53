// Parallel regions on PyTorch's own OpenMP threads. Python passes torch.get_num_threads() with each call.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace dt {

void run_team(int threads, void (*body)(const void* context, int thread, int team), const void* context);

// body(thread, team) on each thread of a team of at most `threads`. The team may be smaller: it is one thread inside
// another region, and in a forked child. The first exception that a member throws is rethrown here, once all are done.
template <class Body>
void parallel(int threads, const Body& body) {
  if (threads <= 1) return body(0, 1);
  const auto call = [](const void* context, int thread, int team) {
    (*static_cast<const Body*>(context))(thread, team);
  };
  run_team(threads, call, &body);
}

// body(task, thread) for each task below `count`, handed out in order to whichever thread is free.
template <class Body>
void parallel_for(int threads, int64_t count, const Body& body) {
  std::atomic<int64_t> next{0};
  parallel(count > 1 ? threads : 1, [&](int thread, int) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < count;) body(task, thread);
  });
}

// body(sequence, step) for each step of each sequence. One sequence's steps run in order and never at once. A thread
// takes the free sequence that is furthest behind, so with more sequences than threads all end at about the same time.
template <class Body>
void parallel_sequences(int threads, int64_t sequences, int64_t steps, const Body& body) {
  std::vector<int64_t> next(sequences);  // While a thread has a sequence, it looks finished to the others.
  std::mutex mutex;
  parallel(threads, [&](int, int) {
    std::unique_lock lock(mutex);
    for (;;) {
      const auto furthest_behind = std::min_element(next.begin(), next.end());
      const int64_t step = std::exchange(*furthest_behind, steps);
      if (step == steps) return;
      lock.unlock();
      body(furthest_behind - next.begin(), step);
      lock.lock();
      *furthest_behind = step + 1;
    }
  });
}

// body(begin, end) for each thread's even share of `count` tasks, if it has any.
template <class Body>
void parallel_ranges(int threads, int64_t count, const Body& body) {
  parallel(count > 1 ? threads : 1, [&](int thread, int team) {
    const auto start = [&](int64_t member) { return member * (count / team) + std::min(member, count % team); };
    if (start(thread) < start(thread + 1)) body(start(thread), start(thread + 1));
  });
}

}  // namespace dt
