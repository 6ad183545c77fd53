// Three passes: the new token goes into the cache, each part of the softmax is found alone, and the parts are joined.
#include "attention/attend.h"

#include <limits>

#include "base/threads.h"
#include "gemm/scratch.h"

namespace dt {
namespace {

thread_local Buffer shared_scratch, own_scratch;

class Step {
 public:
  Step(const Attend& p, const AttentionKernels& kernels, int64_t position)
      : p_(p),
        kernels_(kernels),
        position_(position),
        first_slot_(std::max<int64_t>(position + 1 - p.window, 0)),
        part_count_(ceil_div(position + 1 - first_slot_, kPartSlots)),
        q_width_(p.heads * p.channels),
        head_stride_(part_count_ * (kSums + p.channels)),
        queries_(shared_scratch.hold<float>(p.sequences * (q_width_ + p.heads * head_stride_))),
        parts_(queries_ + p.sequences * q_width_) {}

  ~Step() { shared_scratch.trim(); }

  void run(int threads) const {
    const int64_t elements = p_.sequences * q_width_;
    parallel_for(threads_for(8 * elements, threads), p_.sequences, [&](int64_t sequence, int) { append(sequence); });
    parallel_for(threads_for(elements * (position_ + 1 - first_slot_), threads),
                 p_.sequences * p_.key_heads * part_count_, [&](int64_t task, int) { find_part(task); });
    parallel_ranges(threads_for(elements * part_count_, threads), p_.sequences * p_.heads,
                    [&](int64_t begin, int64_t end) { join(begin, end); });
  }

 private:
  // Leaves the new key and value in the cache, and the queries in queries_.
  void append(int64_t sequence) const {
    const int64_t k_width = p_.key_heads * p_.channels, width = q_width_ + 2 * k_width;
    const int64_t table_width = p_.rotation.table_width();
    float* q = own_scratch.hold<float>(width + q_width_ + 2 * table_width);
    float *k = q + q_width_, *v = k + k_width, *weight = v + k_width, *cos = weight + q_width_,
          *sin = cos + table_width;
    const auto normalize = [&](const Attend::Norm& norm, float* x, int64_t count) {
      if (norm.width == 0) return;
      norm.weight.read(norm.weight.at(), weight, {1, norm.width});
      kernels_.normalize(x, count / norm.width, norm.width, weight, p_.eps);
    };
    p_.qkv.read(p_.qkv.at(sequence), q, {1, width});
    p_.cos.read(p_.cos.at(sequence), cos, {1, table_width});
    p_.sin.read(p_.sin.at(sequence), sin, {1, table_width});
    normalize(p_.q_norm, q, q_width_);
    normalize(p_.k_norm, k, k_width);
    if (p_.clip) kernels_.clip(q, width, *p_.clip);
    kernels_.rotate(q, p_.heads + p_.key_heads, p_.channels, cos, sin, p_.rotation);
    p_.keys.write(p_.keys.at(sequence, 0, position_), k, {p_.key_heads, p_.channels});
    p_.values.write(p_.values.at(sequence, 0, position_), v, {p_.key_heads, p_.channels});
    // The queries are rounded by passing through dst, which has their type and size.
    p_.dst.write(p_.dst.at(sequence), q, {1, q_width_});
    p_.dst.read(p_.dst.at(sequence), queries_ + sequence * q_width_, {1, q_width_});
  }

  void find_part(int64_t task) const {
    const int64_t part = task % part_count_, key_row = task / part_count_, group = p_.heads / p_.key_heads;
    const int64_t sequence = key_row / p_.key_heads, key_head = key_row % p_.key_heads;
    const int64_t begin = first_slot_ + part * kPartSlots, end = std::min(begin + kPartSlots, position_ + 1);
    const char* mask = p_.mask.data ? p_.mask.at(sequence) : nullptr;
    int32_t slots[kPartSlots];
    int64_t count = 0;
    for (int64_t slot = begin; slot < end; ++slot) {
      if (!mask || mask[slot]) slots[count++] = slot;
    }
    float* parts = parts_ + key_row * group * head_stride_ + part * (kSums + p_.channels);
    kernels_.find_part(p_.keys.type)({queries_ + key_row * group * p_.channels, group, p_.channels, p_.scale,
                                      p_.keys.at(sequence, key_head), p_.values.at(sequence, key_head),
                                      p_.keys.strides[2], p_.values.strides[2], slots, count, parts, head_stride_});
  }

  // Rows are the heads of all sequences. Each result takes its query's place until it is rounded.
  void join(int64_t begin, int64_t end) const {
    float* sinks = own_scratch.hold<float>(p_.heads);
    std::fill_n(sinks, p_.heads, -std::numeric_limits<float>::infinity());
    if (p_.sinks.data) p_.sinks.read(p_.sinks.at(), sinks, {1, p_.heads});
    for (int64_t row = begin; row < end; ++row) {
      kernels_.join(queries_ + row * p_.channels, parts_ + row * head_stride_, part_count_, p_.channels,
                    sinks[row % p_.heads]);
    }
    const int64_t first = begin * p_.channels;
    p_.dst.write(p_.dst.at(0, first), queries_ + first, {1, (end - begin) * p_.channels});
  }

  const Attend& p_;
  const AttentionKernels& kernels_;
  const int64_t position_, first_slot_, part_count_, q_width_, head_stride_;
  float *const queries_, *const parts_;
};

}  // namespace

void Attend::run(const AttentionKernels& kernels, int64_t position, int threads) const {
  Step(*this, kernels, position).run(threads);
}

}  // namespace dt
