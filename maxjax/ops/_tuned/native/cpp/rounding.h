// Rounds the inputs of a quantized product to 16 bits, each group of 32 by its own scale.
//
// An outlier would coarsen its whole group, and no integer holds an infinity or a NaN. Such inputs
// are left out, and their terms are added as floats.
#pragma once

#include <cmath>
#include <vector>

#include "encodings.h"
#include "work.h"

struct RoundedGroup {
  std::int32_t pairs[kPairs];  // as encodings.h orders them
  std::int32_t totals[2];      // of the integers in each half
  float scale, sum;            // the second is of all the inputs
};

struct RoundedRow {
  float unit = 1;  // a power of 2 that the scales are relative to, so that none underflows
  std::vector<Size> left_out;
};

constexpr int kGroupVectors = kGroup / kLanes;

// The bits of positive floats are in the order of their values, with infinity and NaN last.
INLINE Ints size_bits(Floats x) { return bits_as<Ints>(x) & 0x7fffffff; }

INLINE float largest_in_group(const float* x) {
  Ints most{};
  UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    const Ints bits = size_bits(load(x + v * kLanes));
    most = bits > most ? bits : most;
  }
  return bits_as<float>(largest_of(most));
}

template <int... kLane>
INLINE Halves in_pair_order(Halves x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2)...);
}

INLINE void round_group(const float* x, float largest, float unit, RoundedGroup& group) {
  constexpr float kSteps = 32767, kRounder = 0x1.8p23F;
  const float divisor = largest > 0 ? largest : 1;
  Ints totals[2] = {};
  UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    const Floats shifted = load(x + v * kLanes) / divisor * kSteps + kRounder;
    const Ints whole = bits_as<Ints>(shifted) - bits_as<std::int32_t>(kRounder);
    totals[2 * v / kGroupVectors] += whole;
    store(group.pairs + v * kLanes / 2,
          in_pair_order(__builtin_convertvector(whole, Halves), EachLane{}));
  }
  group.totals[0] = sum_of(totals[0]);
  group.totals[1] = sum_of(totals[1]);
  group.scale = largest / unit / kSteps;
  group.sum = group.scale * float(group.totals[0] + group.totals[1]);
}

inline void round_row(const float* x, Size count, RoundedGroup* groups, RoundedRow& row) {
  static thread_local Scratch<float> scratch;
  float* usual = scratch.at_least(count);
  Size usual_count = 0;
  for (Size g = 0; g < count; ++g) {
    const float largest = groups[g].scale = largest_in_group(x + g * kGroup);
    if (largest > 0 && largest < kInfinity) usual[usual_count++] = largest;
  }
  float* quartile = usual + (usual_count > 0 ? (usual_count - 1) * 3 / 4 : 0);
  std::nth_element(usual, quartile, usual + usual_count);
  const float typical = usual_count > 0 ? *quartile : 1;
  // Below this, a group's rounding error is about 3e-5 of what the rest of the row sums to.
  const float factor = std::max(2.F, std::sqrt(float(usual_count * kGroup)) / 4);
  const float limit = std::min(typical * factor, std::numeric_limits<float>::max());
  row.unit = std::ldexp(1.F, std::ilogb(typical));
  row.left_out.clear();
  bool has_nan = false;  // one is enough, and a row of padding may hold nothing else
  for (Size g = 0; g < count; ++g) {
    if (groups[g].scale <= limit) {
      round_group(x + g * kGroup, groups[g].scale, row.unit, groups[g]);
      continue;
    }
    float kept[kGroup];
    for (Size i = 0; i < kGroup; ++i) {
      const float value = x[g * kGroup + i];
      const bool is_kept = std::abs(value) <= limit;
      kept[i] = is_kept ? value : 0;
      if (!is_kept && !has_nan) row.left_out.push_back(g * kGroup + i);
      has_nan = has_nan || std::isnan(value);
    }
    round_group(kept, largest_in_group(kept), row.unit, groups[g]);
  }
}
