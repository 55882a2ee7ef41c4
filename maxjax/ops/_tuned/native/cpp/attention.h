// Attention, for a strip of queries at a time: their scores, a softmax, and then the values.
// The queries of the heads that share a key head are rows of one product.
#pragma once

#include <cmath>
#include <vector>

#include "activations.h"
#include "gathering.h"
#include "tile.h"

constexpr Size kStripRows = 48;
constexpr Size kChunkKeys = 128;  // are copied at a time, and then used while they are in the cache

// Some queries of one sequence, and the key head that they read.
class HeadTask {
 public:
  // Row r is query `r / group` of the head `r % group` among those that share the key head.
  HeadTask(const Attention& call, const Sequence& sequence, Size key_head, Range rows)
      : call_(call),
        sequence_(sequence),
        key_head_(key_head),
        group_(call.heads / call.key_heads),
        key_count_(sequence.keys),
        rows_(rows) {}

  void run() {
    const bool is_last = rows_.end == sequence_.count * group_;
    for (Size row = rows_.end; is_last && row < sequence_.room * group_; ++row) {
      std::fill_n(result(row), call_.value_dim, sequence_.filler);
    }
    if (rows_.size() == 0) return;
    locate();
    reads_all_ = call_.leaks && (call_.window == 0 || !are_all_values_finite());
    const Size strips = divide_up(rows_.size(), kStripRows);
    prepare(strips > 1);
    for (Size i = 0; i < strips; ++i) {
      const Range strip = rows_.part(i, strips);
      attend(strip, false);
      // A sum may have overflowed before its division, or have met a value that it should not see.
      for (Size row = strip.begin; row < strip.end; ++row) {
        if (!are_finite(result(row), call_.value_dim)) attend({row, row + 1}, true);
      }
    }
  }

 private:
  [[nodiscard]] Size head(Size row) const { return key_head_ * group_ + row % group_; }
  [[nodiscard]] Size place(Size row) const {
    return (sequence_.first + row / group_) * call_.heads + head(row);
  }
  [[nodiscard]] float* result(Size row) const {
    return call_.result + place(row) * call_.value_dim;
  }

  [[nodiscard]] Range visible(Size row) const {
    if (call_.window == 0) return {0, key_count_};
    const Size own = sequence_.start + row / group_;
    const Size first = std::max(own + 1 - call_.window, own / call_.chunk * call_.chunk);
    return {std::min(first, key_count_), std::min(own + 1, key_count_)};
  }

  [[nodiscard]] Range keys_of(Range rows) const {
    if (reads_all_) return {0, key_count_};
    return {visible(rows.begin).begin, visible(rows.end - 1).end};
  }

  // Finds the offsets of the keys and values that may be read, and repeats the last for prefetches.
  void locate() {
    static thread_local Scratch<Size> scratch;
    const Range all = call_.leaks ? Range{0, key_count_} : keys_of(rows_);
    first_located_ = all.begin - all.begin % kPanel;
    const Size count = std::max<Size>(all.end - first_located_, 0), room = count + kChunkKeys;
    Size* offsets = scratch.at_least(2 * room);
    key_offsets_ = offsets;
    value_offsets_ = offsets + room;
    for (const Heads* x : {&call_.keys, &call_.values}) {
      const Size size = call_.sequences.page_size;
      for (Size i = 0; i < count;) {
        const Size page = sequence_.pages[(first_located_ + i) / size];
        const Size first = page * x->page_stride + key_head_ * x->head_stride;
        for (Size slot = (first_located_ + i) % size; slot < size && i < count; ++slot) {
          offsets[i++] = first + slot * x->time_stride;
        }
      }
      std::fill(offsets + count, offsets + room, count > 0 ? offsets[count - 1] : 0);
      offsets += room;
    }
  }

  [[nodiscard]] Positions positions(const Heads& x, const Size* offsets, Range keys,
                                    Size dim) const {
    const Size ahead = keys.end < keys_.end ? kChunkKeys : x.dim_stride == 1 ? kPanel : 0;
    const Size size = call_.sequences.page_size;
    const bool are_adjacent = x.time_stride == 1 && keys.begin / size == (keys.end - 1) / size;
    return {
        offsets + keys.begin - first_located_, keys.size(), dim, x.dim_stride, ahead, are_adjacent};
  }

  void copy_keys(Range keys, float* panels) const {
    gather<true>(call_.keys, positions(call_.keys, key_offsets_, keys, call_.dim), panels);
  }

  void copy_values(Range keys, float* panels) const {
    const Heads& x = call_.values;
    gather<false>(x, positions(x, value_offsets_, keys, call_.value_dim), panels);
  }

  [[nodiscard]] bool are_all_values_finite() const {
    static thread_local Scratch<float> scratch;
    float* panels = scratch.at_least(kChunkKeys * value_width());
    for (Size first = 0; first < key_count_; first += kChunkKeys) {
      const Range keys{first, std::min(first + kChunkKeys, key_count_)};
      copy_values(keys, panels);
      if (!are_finite(panels, keys.size() * value_width())) return false;
    }
    return true;
  }

  [[nodiscard]] Size value_width() const { return round_up(call_.value_dim, kPanel); }
  [[nodiscard]] Range chunk_at(Size key) const {
    const Size first = keys_.begin + (key - keys_.begin) / kChunkKeys * kChunkKeys;
    return {first, std::min(first + kChunkKeys, keys_.end)};
  }
  [[nodiscard]] Size slot_of(Range chunk) const { return is_kept_ ? chunk.begin - keys_.begin : 0; }

  // Several strips share one copy of the keys and values. A single one copies them as it goes.
  void prepare(bool is_kept) {
    static thread_local Scratch<float> scratch;
    is_kept_ = is_kept;
    keys_ = keys_of(rows_);
    keys_.begin -= keys_.begin % kPanel;  // so that a key has the same lane in any task
    const Size all = round_up(keys_.size(), kPanel), slots = is_kept ? all : kChunkKeys;
    score_stride_ = all | kPanel;  // no power of 2, whose rows would collide in the cache
    const Size rows = std::min(rows_.size(), kStripRows);
    key_panels_ = scratch.at_least(slots * (call_.dim + value_width()) +
                                   rows * (score_stride_ + value_width()));
    value_panels_ = key_panels_ + slots * call_.dim;
    scores_ = value_panels_ + slots * value_width();
    sums_ = scores_ + rows * score_stride_;
    for (Size key = keys_.begin; is_kept && key < keys_.end; key += kChunkKeys) {
      copy_keys(chunk_at(key), key_panels_ + (key - keys_.begin) * call_.dim);
      copy_values(chunk_at(key), value_panels_ + (key - keys_.begin) * value_width());
    }
  }

  void attend(Range rows, bool divides_first) {
    const Range keys = keys_of(rows);
    const float* starts[kStripRows];
    float totals[kStripRows];
    for (Size r = 0; r < rows.size(); ++r)
      starts[r] = call_.query + place(rows.begin + r) * call_.dim;
    score({starts, rows.size(), 0, 1, 0, call_.dim}, keys);
    for (Size r = 0; r < rows.size(); ++r) {
      float* scores = scores_ + r * score_stride_;
      starts[r] = scores;
      totals[r] = weigh(rows.begin + r, keys, scores);
      if (!divides_first || totals[r] == 0) continue;
      for (Size key = keys.begin; key < keys.end; ++key) scores[key - keys_.begin] /= totals[r];
      totals[r] = 1;
    }
    mix(starts, rows.size(), keys);
    for (Size r = 0; r < rows.size(); ++r) {
      for (Size i = 0; i < call_.value_dim; i += kLanes) {
        const Floats mean =
            totals[r] == 0 ? Floats{} : load(sums_ + r * value_width() + i) / totals[r];
        store_up_to(result(rows.begin + r) + i, call_.value_dim - i, mean);
      }
    }
  }

  void score(const Rows& queries, Range keys) {
    for (Size key = keys.begin - keys.begin % kPanel; key < keys.end; key = chunk_at(key).end) {
      const Range chunk = chunk_at(key);
      float* panels = key_panels_ + slot_of(chunk) * call_.dim;
      if (!is_kept_) copy_keys(chunk, panels);
      const Size count = divide_up(std::min(chunk.end, keys.end) - key, kPanel);
      multiply(queries, {panels + (key - chunk.begin) * call_.dim, count, call_.dim * kPanel},
               {scores_ + key - keys_.begin, score_stride_, true});
    }
  }

  void mix(const float* const* weights, Size count, Range keys) {
    for (Size key = keys.begin; key < keys.end; key = chunk_at(key).end) {
      const Range chunk = chunk_at(key);
      float* panels = value_panels_ + slot_of(chunk) * value_width();
      if (!is_kept_) copy_values(chunk, panels);
      multiply(
          {weights, count, 0, 1, key - keys_.begin, std::min(chunk.end, keys.end) - key},
          {panels + (key - chunk.begin) * kPanel, value_width() / kPanel, chunk.size() * kPanel},
          {sums_, value_width(), key == keys.begin});
    }
  }

  // Turns a row's scores into weights, and returns their total, which is 0 if it sees no key.
  float weigh(Size row, Range keys, float* scores) const {
    const Range seen = visible(row);
    const Heads& mask = call_.bias;
    const auto* bias = static_cast<const float*>(mask.data);
    if (const Size token = sequence_.first + row / group_; bias) {
      bias += token / call_.length * mask.page_stride + head(row) * mask.head_stride +
              token % call_.length * mask.time_stride;
    }
    const Size first = keys.begin - keys.begin % kLanes, base = keys_.begin;
    const float scale = call_.scale;
    Floats most = splat(-kInfinity);
    Ints sees_any{};
    for (Size key = first; key < keys.end; key += kLanes) {
      Floats x = load(scores + key - base) * scale;
      Ints is_seen = ~Ints{};
      if (key < seen.begin || key + kLanes > seen.end) {
        const Ints numbers = lane_numbers() + std::int32_t(key);
        is_seen = (numbers >= std::int32_t(seen.begin)) & (numbers < std::int32_t(seen.end));
      }
      if (bias) {
        const Floats added = load_up_to(bias + key, key_count_ - key);
        x += larger(splat(std::numeric_limits<float>::lowest() / 2), added);
        is_seen &= added != -kInfinity;
      }
      x = is_seen ? x : splat(-kInfinity);
      sees_any |= is_seen;
      most = larger(x, most);
      store(scores + key - base, x);
    }
    if (sum_of(sees_any) == 0) return 0;
    const float sink = call_.sinks ? call_.sinks[head(row)] : -kInfinity;
    const float largest = std::max(largest_of(most), sink);
    Floats totals{};
    for (Size key = first; key < keys.end; key += kLanes) {
      const Floats weights = exp_of_negative(load(scores + key - base) - largest);
      store(scores + key - base, weights);
      totals += weights;
    }
    return sum_of(totals) + (call_.sinks ? std::exp(sink - largest) : 0);
  }

  const Attention& call_;
  const Sequence& sequence_;
  Size key_head_, group_, key_count_, first_located_ = 0;
  const Size *key_offsets_ = nullptr, *value_offsets_ = nullptr;
  Range rows_, keys_{0, 0};
  bool reads_all_ = false, is_kept_ = false;
  Size score_stride_ = 0;
  float *key_panels_ = nullptr, *value_panels_ = nullptr, *scores_ = nullptr, *sums_ = nullptr;
};

inline void attend(const Attention& call, const Threads& threads) {
  const Size group = call.heads / call.key_heads;
  const Sequence *first = call.sequences.data, *end = first + call.sequences.count;
  // Copying a key costs about as much as 8 rows of queries do.
  const auto work_of = [&](const Sequence& own) {
    const Size seen = call.window == 0 ? own.keys : std::min(own.keys, call.window + own.count);
    return own.count == 0 ? 0 : double(seen) * double(own.count * group + 8);
  };
  double work = 1;
  for (const Sequence* own = first; own < end; ++own) work += work_of(*own);
  const double each = double(call.key_heads * (call.dim + call.value_dim)) / kLanes;
  const Size workers = threads_for(threads, work * each);
  std::vector<std::pair<const Sequence*, Range>> parts;
  for (const Sequence* own = first; own < end; ++own) {
    const Range rows{0, own->count * group};
    const double share = double(4 * workers) * work_of(*own) / work / double(call.key_heads);
    const Size most = std::min(divide_up(rows.size(), 2 * kStripRows), Size(std::ceil(share)));
    const Size count = workers == 1 ? 1 : std::max<Size>(most, 1);
    // The last queries see the most keys, so they go first.
    for (Size i = count - 1; i >= 0 && own->room > 0; --i) {
      parts.emplace_back(own, rows.part(i, count));
    }
  }
  in_parallel(threads, workers, Size(parts.size()) * call.key_heads, [&](Size i) {
    const auto& [sequence, rows] = parts[i / call.key_heads];
    HeadTask(call, *sequence, i % call.key_heads, rows).run();
  });
}
