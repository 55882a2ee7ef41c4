// Products with quantized weights, by integer dots.
//
// A group's dot is exact, and the groups are added in order. So a row gets the same bits whether
// its tile reads the blocks themselves, or the copy that many rows share.
#pragma once

#include "blocks.h"
#include "rounding.h"
#include "tile.h"

// A dot takes one more register than a multiply-add, for its products.
constexpr int kDotRows = kSumRegisters == 12 ? 5 : 6;
constexpr int kDotPanels = panels_for(kDotRows);
// How many groups of a panel the rows of a block go through before the next panel.
constexpr Size kChunkGroups = kDotPanels > 1 ? 8 : 16;

struct Records {
  const char* data;
  Size count, stride;  // of panels, in bytes

  template <class Format>
  [[nodiscard]] INLINE typename Format::View view(Size vector, Size block, unsigned group) const {
    return {data + vector / kPanelVectors * stride + block * Format::kRecordBytes,
            int(vector % kPanelVectors * kLanes), group};
  }
};

// Adds one group's terms to the sums, which stay in memory since the dots fill the registers.
template <class Format, int kRows, int kVectors>
INLINE void add_group(const RoundedGroup* x, Size x_stride, const Records& records, Size block,
                      int group, float* sums, Size sums_stride) {
  constexpr int kSpan = kPairs / Format::kParts;
  const auto view = [&](int v) { return records.view<Format>(v, block, group); };
  UNROLL for (int part = 0; part < Format::kParts; ++part) {
    Ints dots[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      const std::int32_t* totals = x[r * x_stride].totals;
      const std::int32_t total = Format::kParts == 1 ? totals[0] + totals[1] : totals[part];
      UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v] = Ints{} - Format::kZero * total;
    }
    UNROLL_PAIRS for (int j = part * kSpan; j < (part + 1) * kSpan; ++j) {
      Ints codes[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = bits_as<Ints>(Format::codes(view(v), j));
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints pair = Ints{} + x[r * x_stride].pairs[j];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          dots[r][v] = add_pair_products(dots[r][v], codes[v], pair);
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scale = Format::scale(view(v), part);
      UNROLL for (int r = 0; r < kRows; ++r) {
        float* at = sums + r * sums_stride + v * kLanes;
        // NOLINTNEXTLINE(misc-const-correctness): only some formats add to it
        Floats sum = load(at) + to_floats(dots[r][v]) * (scale * x[r * x_stride].scale);
        if constexpr (Format::kHasMinimum) sum += Format::minimum(view(v)) * x[r * x_stride].sum;
        store(at, sum);
      }
    }
  }
}

// Asks for the share of a later record that goes with one of its groups.
template <class Format>
INLINE void fetch_ahead(const char* record, int group, Size distance) {
  constexpr Size kShare = Format::kRecordBytes / Format::kGroups;
  const std::uintptr_t first = address_of(record, group * kShare + distance);
  UNROLL for (Size line = 0; line < kShare; line += 64) { prefetch(first + line); }
}

// A few rows through the blocks of a few panels, while memory brings the next ones.
template <class Format, int kRows, int kPanels>
__attribute__((noinline)) void direct_tile(const RoundedGroup* x, Size groups, Records records,
                                           float* out, Size out_stride) {
  constexpr Size kWidth = kPanels * kPanel;
  float sums[kRows * kWidth] = {};
  for (Size block = 0; block < groups / Format::kGroups; ++block, x += Format::kGroups) {
    // Unrolled, a block of 8 groups would outgrow the cache of decoded instructions.
    _Pragma("GCC unroll 1") for (int g = 0; g < Format::kGroups; ++g) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        fetch_ahead<Format>(records.data + p * records.stride + block * Format::kRecordBytes, g,
                            std::max<Size>(2048, Format::kRecordBytes));
      }
      add_group<Format, kRows, kPanels * kPanelVectors>(x + g, groups, records, block, g, sums,
                                                        kWidth);
    }
  }
  for (int r = 0; r < kRows; ++r) std::copy_n(sums + r * kWidth, kWidth, out + r * out_stride);
}

template <class Format, int kRows, int kPanels>
__attribute__((noinline)) void shared_tile(const RoundedGroup* x, Size x_stride, Size groups,
                                           Records records, float* sums, Size sums_stride) {
  for (Size g = 0; g < groups; ++g) {
    add_group<Format, kRows, kPanels * kPanelVectors>(x + g, x_stride, records, g, 0, sums,
                                                      sums_stride);
  }
}

template <class Format>
using ExpandedOf = Expanded<Format::kParts, Format::kHasMinimum>;

template <class Format>
Records expanded(const Records& records, Range groups) {
  static thread_local Scratch<char> scratch;
  using Shared = ExpandedOf<Format>;
  const Size stride = groups.size() * Shared::kRecordBytes;
  char* copy = scratch.at_least(records.count * stride);
  for (Size v = 0; v < records.count * kPanelVectors; v += kPanelVectors) {
    char* record = copy + v / kPanelVectors * stride;
    for (Size g = groups.begin; g < groups.end; ++g, record += Shared::kRecordBytes) {
      auto view = records.view<Format>(v, g / Format::kGroups, g % Format::kGroups);
      fetch_ahead<Format>(view.data, view.group, kDotPanels * records.stride);
      for (; view.lane < kPanel; view.lane += kLanes) Shared::template write<Format>(view, record);
    }
  }
  return {copy, records.count, stride};
}

template <class Shared>
void multiply_shared(const RoundedGroup* x, Size x_stride, Size rows, Size groups,
                     const Records& records, float* sums, Size sums_stride) {
  const Size tiles = divide_up(rows, kDotRows);
  for (Size t = 0; t < tiles; ++t) {
    const Range own = Range{0, rows}.part(t, tiles);
    with_constant<kDotRows>(own.size(), [&](auto height) {
      by_widths<kDotPanels>(records.count, [&](auto width, Size p) {
        shared_tile<Shared, decltype(height)::value, decltype(width)::value>(
            x + own.begin * x_stride, x_stride, groups,
            {records.data + p * records.stride, width, records.stride},
            sums + own.begin * sums_stride + p * kPanel, sums_stride);
      });
    });
  }
}

template <class Format>
void sum_rounded(const RoundedGroup* x, Size groups, const Records& records, const Block& block) {
  const Size rows = block.rows.size();
  const auto from = [&](Size p, Size most) {
    return Records{records.data + p * records.stride, std::min(most, records.count - p),
                   records.stride};
  };
  if (const Size tiles = divide_up(rows, kDotRows); tiles <= Format::kDirectTiles) {
    return by_widths<kPanelVectors == 1 ? 2 : 1>(records.count, [&](auto width, Size p) {
      for (Size t = 0; t < tiles; ++t) {
        const Range own = Range{0, rows}.part(t, tiles);
        with_constant<kDotRows>(own.size(), [&](auto height) {
          direct_tile<Format, decltype(height)::value, decltype(width)::value>(
              x + own.begin * groups, groups, from(p, width),
              block.sums + own.begin * block.stride + p * kPanel, block.stride);
        });
      }
    });
  }
  std::fill_n(block.sums, rows * block.stride, 0.F);
  for (Size first = 0; first < groups; first += kChunkGroups) {
    const Range chunk{first, std::min(first + kChunkGroups, groups)};
    for (Size p = 0; p < records.count; p += kDotPanels) {
      multiply_shared<ExpandedOf<Format>>(x + first, groups, rows, chunk.size(),
                                          expanded<Format>(from(p, kDotPanels), chunk),
                                          block.sums + p * kPanel, block.stride);
    }
  }
}

// Returns the weights of one input, for a vector of outputs.
template <class Format>
Floats weights_of(const Records& records, Size vector, Size input) {
  const Size group = input / kGroup;
  const int i = int(input % kGroup);
  const auto view = records.view<Format>(vector, group / Format::kGroups, group % Format::kGroups);
  const Words pair = Format::codes(view, i / 4 * 2 + i % 2);
  const Ints codes = bits_as<Ints>(pair << (i / 2 % 2 != 0 ? 0 : 16)) >> 16;
  const Floats weights =
      to_floats(codes - Format::kZero) * Format::scale(view, i * Format::kParts / kGroup);
  if constexpr (Format::kHasMinimum) return weights + Format::minimum(view);
  return weights;
}

inline void multiply_quantized(const QuantizedProduct& call, const Threads& threads) {
  static thread_local Scratch<RoundedGroup> scratch;
  const Size rows = call.result.rows.count, groups = call.depth / kGroup;
  RoundedGroup* rounded = scratch.at_least(rows * groups);
  std::vector<RoundedRow> notes(rows);
  const auto inputs = [&](Size row) { return call.x + call.result.rows.place(row) * call.depth; };
  in_ranges(threads, rows, 2 * call.depth, [&](Range range) {
    for (Size r = range.begin; r < range.end; ++r) {
      round_row(inputs(r), groups, rounded + r * groups, notes[r]);
    }
  });
  with_format(call.encoding, [&](auto format) {
    using Format = decltype(format);
    const Size stride = groups / Format::kGroups * Format::kRecordBytes;
    by_blocks<kConvertingBlockRows>(call.result, call.depth / 2, threads, [&](const Block& block) {
      const Records records{static_cast<const char*>(call.weights) + block.panels.begin * stride,
                            block.panels.size(), stride};
      sum_rounded<Format>(rounded + block.rows.begin * groups, groups, records, block);
      for (Size r = block.rows.begin; r < block.rows.end; ++r) {
        float* sums = block.sums + (r - block.rows.begin) * block.stride;
        for (Size i = 0; i < records.count * kPanel; i += kLanes) {
          Floats sum = load(sums + i) * notes[r].unit;
          for (const Size input : notes[r].left_out) {
            sum += weights_of<Format>(records, i / kLanes, input) * inputs(r)[input];
          }
          store(sums + i, sum);
        }
      }
    });
  });
}
