// The kernels that go through their operand a row at a time: norms and pools.
#pragma once

#include <cmath>

#include "work.h"

// Returns the mean of `term(x)` over a row.
template <class Term>
INLINE float mean_of(const float* x, Size width, Term term) {
  Floats sums[2] = {};
  Size i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    sums[0] += term(load(x + i));
    sums[1] += term(load(x + i + kLanes));
  }
  for (; i < width; i += kLanes) {
    sums[0] +=
        lane_numbers() < std::int32_t(width - i) ? term(load_up_to(x + i, width - i)) : Floats{};
  }
  return sum_of(sums[0] + sums[1]) / float(width);
}

inline void normalize_row(const Norm& call, const float* x, float* out) {
  const Size width = call.width;
  float mean = 0, error = 0;  // the second makes the centre of a row of equal values exact
  if (call.shift) {
    mean = mean_of(x, width, [](Floats v) { return v; });
    // The sum of equal values may overflow, but their centre is known.
    if (!std::isfinite(mean) && std::count(x, x + width, x[0]) == width) mean = x[0];
    error = mean_of(x, width, [&](Floats v) { return v - mean; });
  }
  const auto centred = [&](Floats v) { return v - mean - error; };
  const float variance = mean_of(x, width, [&](Floats v) { return centred(v) * centred(v); });
  const float factor = 1 / std::sqrt(variance + call.epsilon);
  for (Size i = 0; i < width; i += kLanes) {
    if (i % kPanel == 0) prefetch_to_write(address_of(out, 2 * width + i));
    Floats y =
        centred(load_up_to(x + i, width - i)) * factor * load_up_to(call.scale + i, width - i);
    if (call.shift) y += load_up_to(call.shift + i, width - i);
    store_up_to(out + i, width - i, y);
  }
}

inline void normalize(const Norm& call, const Threads& threads) {
  in_ranges(threads, call.rows.count, 8 * call.width / kLanes, [&](Range rows) {
    for (Size r = rows.begin; r < rows.end; ++r) {
      const Size first = call.rows.place(r) * call.width;
      normalize_row(call, call.x + first, call.result + first);
    }
  });
}

// Calls `visit(position)` for each tap of a window that is within its axis.
template <class Visit>
INLINE void each_tap(const Window& window, Size place, const Visit& visit) {
  for (Size i = 0; i < window.size; ++i) {
    const Size position = place * window.stride - window.before + i * window.dilation;
    if (position >= 0 && position < window.length) visit(position);
  }
}

inline void max_pool(const Images& x, const Result& result, const Threads& threads) {
  const Size channels = x.channels, line = x.across.count * channels;
  const Size work = line * x.down.size * x.across.size / kLanes * 4;
  in_ranges(threads, x.batch * x.down.count, work, [&](Range lines) {
    for (Size l = lines.begin; l < lines.end; ++l) {
      float* first = result.data + result.rows.place(l * x.across.count) * channels;
      std::fill_n(first, line, -kInfinity);
      each_tap(x.down, l % x.down.count, [&](Size y) {
        const float* row = x.data + (l / x.down.count * x.down.room + y) * x.across.room * channels;
        for (Size column = 0; column < x.across.count; ++column) {
          float* out = first + column * channels;
          each_tap(x.across, column, [&](Size position) {
            for (Size c = 0; c < channels; c += kLanes) {
              const Floats tap = load_up_to(row + position * channels + c, channels - c);
              const Floats best = larger(tap, load_up_to(out + c, channels - c));
              store_up_to(out + c, channels - c, tap == tap ? best : tap);  // NaN wins
            }
          });
        }
      });
    }
  });
}
