#include "base/threads.h"

#include <pthread.h>

#include <exception>

// Called by name because clang's -fopenmp would bring a second runtime, and its -fopenmp=libgomp emits serial code.
extern "C" {
void GOMP_parallel(void (*member)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
}

namespace dt {
namespace {

// A child inherits libgomp's record of its pool but not the threads, and would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

struct Region {
  void (*body)(const void*, int, int);
  const void* context;
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
};

void run_member(void* data) {
  auto& region = *static_cast<Region*>(data);
  try {
    region.body(region.context, omp_get_thread_num(), omp_get_num_threads());
  } catch (...) {
    if (!region.failed.exchange(true)) region.failure = std::current_exception();
  }
}

}  // namespace

void run_team(int threads, void (*body)(const void*, int, int), const void* context) {
  if (forked) return body(context, 0, 1);
  Region region{body, context};
  GOMP_parallel(run_member, &region, threads, 0);
  if (region.failure) std::rethrow_exception(region.failure);
}

}  // namespace dt
