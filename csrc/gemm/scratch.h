// Memory that outlives a call, as fresh pages cost more than a small product does.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "base/pages.h"
#include "gemm/kernels.h"

namespace dt {

class Buffer {
 public:
  // Room for `count` elements, aligned to a cache line. What it held before may be lost.
  template <class T>
  T* hold(int64_t count) {
    const int64_t bytes = round_up(count * sizeof(T) + 1, kCacheLine);
    if (bytes > capacity_) {
      release();
      data_.reset(std::aligned_alloc(kCacheLine, bytes));
      if (!data_) throw std::bad_alloc();
      capacity_ = bytes;
      prefer_huge_pages(data_.get(), bytes);
    }
    return static_cast<T*>(data_.get());
  }

  // For the end of a call, on a buffer that grows with the batch.
  void trim() {
    if (capacity_ > kKeptBytes) release();
  }

 private:
  static constexpr int64_t kKeptBytes = 16 << 20;

  struct Free {
    void operator()(void* data) const { std::free(data); }
  };

  void release() { data_.reset(), capacity_ = 0; }

  std::unique_ptr<void, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace dt
