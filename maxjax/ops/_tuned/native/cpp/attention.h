// Attention, for a strip of queries at a time: their scores, a softmax, and then the values.
// The queries of the heads that share a key head are rows of one product.
#pragma once

#include <vector>

#include "activations.h"
#include "gathering.h"
#include "tile.h"

constexpr Size kStripRows = 48;
constexpr Size kChunkKeys = 128;  // are copied at a time, and then used while they are in the cache

// Some queries of one row of the batch, and the key head that they read.
class HeadTask {
 public:
  // Row r is query `r / group` of the head `r % group` among those that share the key head.
  HeadTask(const Attention& call, Size sample, Size key_head, Range rows)
      : call_(call),
        sample_(sample),
        key_head_(key_head),
        group_(call.heads / call.key_heads),
        start_(call.spans[3 * sample]),
        key_count_(call.spans[3 * sample + 2]),
        rows_(rows) {}

  void run() {
    const Size last = std::clamp(call_.spans[3 * sample_ + 1] * group_, rows_.begin, rows_.end);
    for (Size row = last; row < rows_.end; ++row) std::fill_n(result(row), call_.value_dim, 0.F);
    rows_.end = last;
    if (rows_.size() == 0) return;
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
    return (sample_ * call_.length + row / group_) * call_.heads + head(row);
  }
  [[nodiscard]] float* result(Size row) const {
    return call_.result + place(row) * call_.value_dim;
  }

  [[nodiscard]] Range visible(Size row) const {
    if (call_.window == 0) return {0, key_count_};
    const Size after = start_ + row / group_ + 1;
    return {std::clamp<Size>(after - call_.window, 0, key_count_), std::min(after, key_count_)};
  }

  [[nodiscard]] Range keys_of(Range rows) const {
    if (reads_all_) return {0, key_count_};
    return {visible(rows.begin).begin, visible(rows.end - 1).end};
  }

  [[nodiscard]] Size first_of(const Heads& x, Size key) const {
    return sample_ * x.batch_stride + key_head_ * x.head_stride + key * x.time_stride;
  }

  void copy_keys(Range keys, float* panels) const {
    const Heads& x = call_.keys;
    const Size next = keys.end < keys_.end ? kChunkKeys * x.time_stride : 0;
    gather(x, {first_of(x, keys.begin), call_.dim, keys.size(), x.dim_stride, x.time_stride, next},
           panels);
  }

  void copy_values(Range keys, float* panels) const {
    const Heads& x = call_.values;
    const Size next = keys.end < keys_.end ? kChunkKeys * x.time_stride : 0;
    gather(
        x,
        {first_of(x, keys.begin), keys.size(), call_.value_dim, x.time_stride, x.dim_stride, next},
        panels);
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
    if (bias) {
      bias += sample_ * mask.batch_stride + head(row) * mask.head_stride +
              row / group_ * mask.time_stride;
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
    const float largest = largest_of(most);
    Floats totals{};
    for (Size key = first; key < keys.end; key += kLanes) {
      const Floats weights = exp_of_negative(load(scores + key - base) - largest);
      store(scores + key - base, weights);
      totals += weights;
    }
    return sum_of(totals);
  }

  const Attention& call_;
  Size sample_, key_head_, group_, start_, key_count_;
  Range rows_, keys_{0, 0};
  bool reads_all_ = false, is_kept_ = false;
  Size score_stride_ = 0;
  float *key_panels_ = nullptr, *value_panels_ = nullptr, *scores_ = nullptr, *sums_ = nullptr;
};

inline void attend(const Attention& call, const Threads& threads) {
  const Size rows = call.length * (call.heads / call.key_heads),
             heads = call.batch * call.key_heads;
  double keys = 0;
  for (const std::int32_t* span = call.spans; span < call.spans + 3 * call.batch; span += 3) {
    keys += double(call.window == 0 ? span[2] : std::min<Size>(Size{span[0]} + span[1], span[2]));
  }
  // Copying a key costs about as much as 8 rows of queries do.
  const double each = double(call.key_heads * (rows + 8) * (call.dim + call.value_dim)) / kLanes;
  const Size workers = threads_for(threads, keys * each);
  const Size parts =
      workers == 1 ? 1 : std::min(divide_up(rows, 2 * kStripRows), divide_up(4 * workers, heads));
  in_parallel(threads, workers, heads * parts, [&](Size i) {
    // The last queries see the most keys, so they go first.
    const Range own = Range{0, rows}.part(parts - 1 - i / heads, parts);
    HeadTask(call, i % heads / call.key_heads, i % call.key_heads, own).run();
  });
}
