// A key head's queries are its rows: each token's, for each head of the group. A task takes some panels of rows through
// all the keys that they see, and widens each block of keys and values once for all of them.
#include "attention/prompt.h"

#include <cstring>
#include <limits>
#include <vector>

#include "base/threads.h"
#include "gemm/scratch.h"

namespace dt {
namespace {

// A task's queries and sums stay in the second-level cache.
constexpr int64_t kTaskFloats = 32 << 10;
constexpr int64_t kTasksForEachThread = 4;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);

thread_local Buffer own_floats;

// The keys that a token sees. `mask` is its row of the mask if that hides some within the range, and otherwise null.
struct Sight {
  KeyRange range;
  const char* mask;
};

bool are_eight_zeros(const char* bytes) {
  uint64_t word;
  std::memcpy(&word, bytes, sizeof word);
  return word == 0;
}

Sight sight_in(const char* mask, int64_t end) {
  int64_t begin = 0;
  while (end >= 8 && are_eight_zeros(mask + end - 8)) end -= 8;
  while (end > 0 && !mask[end - 1]) --end;
  while (begin + 8 <= end && are_eight_zeros(mask + begin)) begin += 8;
  while (begin < end && !mask[begin]) ++begin;
  return {{begin, end}, begin < end && std::memchr(mask + begin, 0, end - begin) ? mask : nullptr};
}

std::vector<Sight> find_sights(const AttendPrompt& p, int threads) {
  std::vector<Sight> sights(p.sequences * p.tokens);
  const int64_t count = sights.size();
  parallel_ranges(threads_for(p.mask.data ? count * p.length / 8 : 0, threads), count, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const int64_t token = row % p.tokens, reach = p.causal ? token + 1 + p.length - p.tokens : p.length;
      sights[row] = p.mask.data ? sight_in(p.mask.at(row / p.tokens, token), reach) : Sight{{0, reach}, nullptr};
    }
  });
  return sights;
}

// An odd number of cache lines, so that a column of such rows spreads over the cache's sets.
int64_t padded(int64_t floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

void widen_to_hold(KeyRange& range, KeyRange other) {
  if (other.begin < other.end) range = {std::min(range.begin, other.begin), std::max(range.end, other.end)};
}

// One thread's memory, and the tasks that it runs in it.
class Worker {
 public:
  Worker(const AttendPrompt& p, const PanelKernels& kernels, const PackKernels& packing, const WalkKernels& moves,
         const Sight* sights, int64_t panel_count)
      : p_(p),
        kernels_(kernels),
        packing_(packing),
        copy_halves_(moves.by_width[1].copy),
        sights_(sights),
        width_(kernels.width),
        group_(p.heads / p.key_heads),
        joined_(p.scores_in_pairs(kernels) ? 2 : 1),
        words_(p.channels / joined_),
        value_stride_(padded(p.value_channels)),
        row_stride_(std::max(padded(words_), value_stride_)),
        sinks_(p.heads, -std::numeric_limits<float>::infinity()),
        bounds_(2 * panel_count * width_),
        masks_(panel_count * width_),
        panels_(panel_count) {
    const int64_t panel_lines = words_ + p.value_channels + 2;
    const int64_t key_floats = ceil_div(words_, kSlabWords) * kSlabFloats;
    keys_ = own_floats.hold<float>(key_floats + kBlockKeys * value_stride_ +
                                   width_ * (row_stride_ + kBlockKeys + 1 + panel_count * panel_lines));
    values_ = keys_ + key_floats;
    rows_ = values_ + kBlockKeys * value_stride_;
    scores_ = rows_ + width_ * row_stride_;
    for (int64_t i = 0; i < panel_count; ++i) {
      QueryPanel& panel = panels_[i];
      panel.in_pairs = joined_ > 1, panel.scale = p.scale;
      panel.words = words_, panel.value_channels = p.value_channels;
      panel.queries = scores_ + (kBlockKeys + 1 + i * panel_lines) * width_;
      panel.sums = panel.queries + words_ * width_;
      panel.tops = panel.sums + p.value_channels * width_, panel.totals = panel.tops + width_;
      panel.begins = &bounds_[2 * i * width_], panel.ends = panel.begins + width_;
      panel.masks = &masks_[i * width_];
    }
    if (p.sinks.data) p.sinks.read(p.sinks.at(), sinks_.data(), {1, p.heads});
  }

  ~Worker() { own_floats.trim(); }

  // A result that is not finite may come from a value that its query does not see, so the task then runs again.
  void run(int64_t sequence, int64_t key_head, int64_t first_row) {
    sequence_ = sequence, key_head_ = key_head, first_row_ = first_row;
    used_panels_ = std::min<int64_t>(panels_.size(), ceil_div(p_.tokens * group_ - first_row, width_));
    if (!attend(false)) attend(true);
    for (int64_t i = 0; i < used_panels_; ++i) write_results(i);
  }

 private:
  bool attend(bool guarded) {
    KeyRange seen{p_.length, 0};
    for (int64_t i = 0; i < used_panels_; ++i) {
      read_queries(i);
      widen_to_hold(seen, panels_[i].of_any);
    }
    for (int64_t begin = seen.begin, end; begin < seen.end; begin = end) {
      end = std::min(round_up(begin + 1, kBlockKeys), seen.end);
      read_block({begin, end});
      for (int64_t i = 0; i < used_panels_; ++i) {
        const QueryPanel& panel = panels_[i];
        const int64_t first = std::max(begin, panel.of_any.begin), count = std::min(end, panel.of_any.end) - first;
        if (count <= 0) continue;
        const float *keys = keys_ + (first - begin) * kSlabWords, *values = values_ + (first - begin) * value_stride_;
        kernels_.add_block(panel, {first, count, keys, values, value_stride_}, scores_, guarded);
      }
    }
    bool is_finite = true;
    for (int64_t i = 0; i < used_panels_; ++i) is_finite &= kernels_.finish(panels_[i]);
    return is_finite;
  }

  // Gives rows of queries or keys as words. The extent counts those.
  void read_words(const Strided& tensor, char* first, int64_t row_stride, float* to, int64_t to_stride,
                  Extent extent) const {
    const int64_t step = tensor.strides[3];
    if (joined_ == 1) return tensor.widen({first, tensor.type, row_stride, step}, {to, Type::f32, to_stride}, extent);
    constexpr int64_t kElement = sizeof(BF16);
    copy_halves_(reinterpret_cast<char*>(to), {2 * to_stride * kElement, kElement}, first,
                 {row_stride * kElement, step * kElement}, extent.rows, 2 * extent.columns);
  }

  void read_block(KeyRange range) const {
    const Strided &keys = p_.keys, &values = p_.values;
    const int64_t count = range.end - range.begin;
    for (int64_t word = 0; word < words_; word += kSlabWords) {
      char* first = keys.at(sequence_, key_head_, range.begin) + word * joined_ * keys.strides[3] * size_of(keys.type);
      read_words(keys, first, keys.strides[2], keys_ + word * kBlockKeys, kSlabWords,
                 {count, std::min(kSlabWords, words_ - word)});
    }
    values.widen({values.at(sequence_, key_head_, range.begin), values.type, values.strides[2], values.strides[3]},
                 {values_, Type::f32, value_stride_}, {count, p_.value_channels});
  }

  // body(lane, token, head, count) for each run of a panel's rows that belong to one token. Gives the number of rows.
  template <class Body>
  int64_t for_each_token(int64_t panel, Body body) const {
    const int64_t first = first_row_ + panel * width_, rows = std::min(width_, p_.tokens * group_ - first);
    int64_t token = first / group_, member = first % group_;
    for (int64_t lane = 0, count; lane < rows; lane += count, ++token, member = 0) {
      count = std::min(group_ - member, rows - lane);
      body(lane, token, key_head_ * group_ + member, count);
    }
    return rows;
  }

  void read_queries(int64_t index) {
    QueryPanel& panel = panels_[index];
    panel.of_any = {p_.length, 0}, panel.of_all = {0, p_.length}, panel.has_masks = false;
    const auto give_lane = [&](int64_t lane, Sight sight, float sink) {
      panel.begins[lane] = sight.range.begin, panel.ends[lane] = sight.range.end;
      panel.masks[lane] = sight.mask, panel.tops[lane] = sink;
    };
    const int64_t rows = for_each_token(index, [&](int64_t lane, int64_t token, int64_t head, int64_t count) {
      read_words(p_.q, p_.q.at(sequence_, head, token), p_.q.strides[1], rows_ + lane * row_stride_, row_stride_,
                 {count, words_});
      const Sight sight = sights_[sequence_ * p_.tokens + token];
      for (int64_t i = 0; i < count; ++i) give_lane(lane + i, sight, sinks_[head + i]);
      widen_to_hold(panel.of_any, sight.range);
      panel.of_all = {std::max(panel.of_all.begin, sight.range.begin), std::min(panel.of_all.end, sight.range.end)};
      panel.has_masks |= sight.mask != nullptr;
    });
    std::fill(rows_ + rows * row_stride_, rows_ + width_ * row_stride_, 0.0f);
    for (int64_t lane = rows; lane < width_; ++lane) give_lane(lane, {{0, 0}, nullptr}, 0);
    transpose(rows_, row_stride_, {width_, words_}, panel.queries, width_);
    kernels_.start(panel);
  }

  void write_results(int64_t index) const {
    transpose(panels_[index].sums, width_, {p_.value_channels, width_}, rows_, row_stride_);
    for_each_token(index, [&](int64_t lane, int64_t token, int64_t head, int64_t count) {
      p_.dst.narrow({rows_ + lane * row_stride_, Type::f32, row_stride_},
                    {p_.dst.at(sequence_, token, head), p_.dst.type, p_.dst.strides[2]}, {count, p_.value_channels});
    });
  }

  void transpose(const float* from, int64_t from_stride, Extent extent, float* to, int64_t to_stride) const {
    packing_.transpose({reinterpret_cast<const char*>(from), from_stride * int64_t{sizeof(float)}}, extent.rows,
                       extent.columns, reinterpret_cast<Word*>(to), to_stride);
  }

  const AttendPrompt& p_;
  const PanelKernels& kernels_;
  const PackKernels& packing_;
  const Copy copy_halves_;  // Of words.
  const Sight* const sights_;
  const int64_t width_, group_;
  const int64_t joined_, words_;  // The channels in a word of a query or a key, and its words.
  const int64_t value_stride_, row_stride_;
  std::vector<float> sinks_;
  std::vector<int32_t> bounds_;
  std::vector<const char*> masks_;
  std::vector<QueryPanel> panels_;
  float *keys_, *values_, *scores_;
  float* rows_;  // A panel's queries or results, on their way to or from its lines.
  int64_t sequence_ = 0, key_head_ = 0, first_row_ = 0, used_panels_ = 0;
};

}  // namespace

void AttendPrompt::run(const PanelKernels& kernels, const PackKernels& packing, const WalkKernels& moves,
                       int threads) const {
  if (sequences * tokens * heads * value_channels == 0) return;
  const std::vector<Sight> sights = find_sights(*this, threads);
  const int64_t key_rows = sequences * key_heads, panels = ceil_div(tokens * (heads / key_heads), kernels.width);
  threads = threads_for(key_rows * panels * length * (channels + value_channels), threads);
  const int64_t in_cache = kTaskFloats / (kernels.width * (channels + value_channels));
  const int64_t for_balance = threads > 1 ? key_rows * panels / (kTasksForEachThread * threads) : panels;
  const int64_t task_panels = std::clamp<int64_t>(std::min(in_cache, for_balance), 1, panels);
  const int64_t row_tasks = ceil_div(panels, task_panels);
  std::atomic<int64_t> next{0};
  parallel(threads, [&](int, int) {
    Worker worker(*this, kernels, packing, moves, sights.data(), task_panels);
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < key_rows * row_tasks;) {
      // A head's later tokens see more keys, so they go first, and the call ends on short tasks.
      const int64_t key_row = task / row_tasks, part = row_tasks - 1 - task % row_tasks;
      worker.run(key_row / key_heads, key_row % key_heads, part * task_panels * kernels.width);
    }
  });
}

}  // namespace dt
