// Page faults in a new tensor cost several times the pass that fills it. Linux makes them 512 times rarer if asked.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace dt {

// For memory that is about to be written whole. It changes no contents, and leaves memory that is in use as it is.
inline void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr int64_t kOwnMapping = 32 << 20;  // malloc reuses smaller blocks, whose pages are there already.
  if (bytes < kOwnMapping) return;
  const uintptr_t page = sysconf(_SC_PAGESIZE), start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start / page + 1) * page, end = (start + bytes) / page * page;
  unsigned char resident = 1;
  mincore(reinterpret_cast<void*>(end - page), page, &resident);
  if (!(resident & 1)) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

}  // namespace dt
