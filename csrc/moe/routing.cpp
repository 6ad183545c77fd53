#include "moe/routing.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace dt {

std::vector<Task> Wave::tasks_over(int64_t k) const {
  std::vector<Task> all = tasks;
  for (Task& task : all) task.k = {0, k};
  return all;
}

void Routing::sort(const Array& ids, Extent slots, int64_t groups, int32_t* table) {
  const int64_t count = slots.rows * slots.columns;
  std::vector<int32_t> experts(count), next(groups + 2);
  for (int64_t token = 0, slot = 0; token < slots.rows && count; ++token) {
    for (int64_t choice = 0; choice < slots.columns; ++choice, ++slot) {
      const int64_t id = index_at(ids, token, choice);
      if (id < -1 || id > groups) throw BadIndex{slot, id};
      experts[slot] = id < 0 ? groups : id;
      ++next[experts[slot] + 1];
    }
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int64_t slot = 0; slot < count; ++slot) {
    const int32_t row = next[experts[slot]]++;
    table[row] = slot, table[count + slot] = row;
  }
  std::copy_n(next.begin(), groups, table + 2 * count);
}

void Routing::check(const int32_t* table, int64_t slots, int64_t groups) {
  const int32_t* ends = table + 2 * slots;
  const bool in_range = std::all_of(table, table + slots, [&](int32_t slot) { return 0 <= slot && slot < slots; });
  if (!in_range || ends[0] < 0 || ends[groups - 1] > slots || !std::is_sorted(ends, ends + groups)) {
    throw std::invalid_argument("moe: routing is out of range; expected the one that the forward pass saved");
  }
}

Routing::Routing(const int32_t* table, const Array& routing_weights, Extent slots, int64_t groups, const Chain& copy)
    : table_(table), ends_(table + 2 * slots.rows * slots.columns), groups_(groups) {
  std::vector<float> by_slot(slots.rows * slots.columns);
  copy.run(view_at(routing_weights, 0, 0), {by_slot.data(), Type::f32, slots.columns}, slots);
  tokens_.resize(ends_[groups - 1]), weights_.resize(tokens_.size());
  for (int64_t row = 0; row < live_rows(); ++row) {
    tokens_[row] = table[row] / slots.columns;
    weights_[row] = by_slot[table[row]];
  }
}

std::vector<Wave> Routing::waves(int64_t rows, bool whole_experts) const {
  const int64_t count = std::max<int64_t>(1, ceil_div(live_rows(), rows)), size = ceil_div(live_rows(), count);
  std::vector<Wave> all(1);
  const auto open_if_full = [&](int64_t expert) {
    const Span last = all.back().rows;
    if (last.count >= size && last.stop() < live_rows()) all.push_back({{last.stop(), 0}, {}, expert, {}});
  };
  std::vector<Task> tasks;
  for (int64_t expert = 0, first = 0; expert < groups_; first = ends_[expert++]) {
    open_if_full(expert);
    if (whole_experts) all.back().experts.push_back({all.back().rows.count, ends_[expert] - first});
    tasks.clear();
    add_tasks(tasks, expert, {first, ends_[expert] - first}, {});
    for (Task task : tasks) {
      if (!whole_experts) open_if_full(expert);
      Wave& wave = all.back();
      task.rows.first = wave.rows.count;
      wave.rows.count += task.rows.count;
      wave.tasks.push_back(task);
    }
  }
  return all;
}

}  // namespace dt
