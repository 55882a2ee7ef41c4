// The inner loop of every product of floats: a few rows times a few panels, summed in registers.
//
// Each result is one chain of multiply-adds, in the order of the inputs. So it has the same bits
// in a tile of any shape, and however the work is divided.
#pragma once

#include "work.h"

constexpr int kTileRows = 6;

// A tile with few rows takes several panels, so that it has enough sums to hide their latency.
constexpr int panels_for(int rows, int registers = kSumRegisters) {
  const int fitting = (rows < 5 ? registers * 2 / 3 : registers) / (rows * kPanelVectors);
  return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}
constexpr int kTilePanels = panels_for(kTileRows);

// The left side. A row is `runs` runs of `length` floats: those of a convolution's taps.
struct Rows {
  const float* const* starts;  // [runs, stride]
  Size count, stride, runs, offset, length;
};

// The right side: `count` panels, which are `stride` words apart.
struct Panels {
  const float* data;  // or words of 16-bit floats
  Size count, stride;
};

// The weights that take the place of some panels in the next call, to be fetched meanwhile.
// They may lie past the end of the array, which a prefetch does not mind.
struct Next {
  std::uintptr_t address = 0;
  Size stride = 0;  // in words
  Size step = 0;    // how many bytes of them a tile asks for with each input
};

struct Sums {
  float* data;
  Size stride;
  bool are_new;  // they start from 0, and not from what is there
};

// Reads some lanes from a panel's line of words. With 16 bits, a line has two inputs.
template <Element kElement>
INLINE Floats weights_in(const float* line, int lane, int input) {
  if constexpr (kElement == Element::kFloat16) {
    return from_float16(load<Halves>(line + (input * kPanel + lane) / 2));
  }
  const auto words = load<Words>(line + lane);
  if constexpr (kElement == Element::kFloat32) return bits_as<Floats>(words);
  return bits_as<Floats>(input == 0 ? words << 16 : words & 0xffff0000);
}

template <int kRows, int kPanels, Element kElement>
__attribute__((noinline)) void tile(const Rows& rows, const Panels& panels, const Sums& out,
                                    const Next& next) {
  constexpr int kVectors = kPanels * kPanelVectors;
  Floats sums[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = out.are_new ? Floats{} : load(out.data + r * out.stride + v * kLanes);
    }
  }
  const float* weights = panels.data;
  const Size stride = panels.stride, length = rows.length, step = next.step;
  const Size next_stride = 4 * next.stride;
  std::uintptr_t ahead = next.address;
  for (Size run = 0; run < rows.runs; ++run) {
    const float* x[kRows];
    UNROLL for (int r = 0; r < kRows; ++r) x[r] = rows.starts[run * rows.stride + r] + rows.offset;
    const auto add = [&](Size k, int input) __attribute__((always_inline)) {
      Floats w[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        w[v] = weights_in<kElement>(weights + v / kPanelVectors * stride,
                                    v % kPanelVectors * kLanes, input);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += w[v] * x[r][k];
      }
    };
    const auto advance = [&]() __attribute__((always_inline)) {
      UNROLL for (int p = 0; p < kPanels; ++p) { prefetch(ahead + p * next_stride); }
      ahead += step;
      weights += kPanel;
    };
    if constexpr (kElement != Element::kFloat32) {
      for (Size k = 0; k + 1 < length; k += 2) {
        add(k, 0);
        add(k + 1, 1);
        advance();
      }
      if (length % 2 != 0) add(length - 1, 0);
    } else {
      _Pragma("GCC unroll 4") for (Size k = 0; k < length; ++k) {
        add(k, 0);
        advance();
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v)
        store(out.data + r * out.stride + v * kLanes, sums[r][v]);
  }
}

// Adds `rows` times `panels` to the sums.
template <Element kElement = Element::kFloat32>
void multiply(const Rows& rows, const Panels& panels, const Sums& sums, Next next = {}) {
  const Size tiles = divide_up(rows.count, kTileRows);
  // The tiles of a panel each fetch a share of the next.
  const Size step = next.address == 0 ? 0 : divide_up(4 * kPanel, tiles);
  if (next.address == 0) next.address = address_of(panels.data);
  const Size share = step * rows.runs * rows.length / (kElement == Element::kFloat32 ? 1 : 2);
  for (Size t = 0; t < tiles; ++t) {
    const Range own = Range{0, rows.count}.part(t, tiles);
    Rows part = rows;
    part.starts += own.begin;
    with_constant<kTileRows>(own.size(), [&](auto height) {
      constexpr int kRows = decltype(height)::value;
      by_widths<panels_for(kRows)>(panels.count, [&](auto width, Size p) {
        tile<kRows, decltype(width)::value, kElement>(
            part, {panels.data + p * panels.stride, width, panels.stride},
            {sums.data + own.begin * sums.stride + p * kPanel, sums.stride, sums.are_new},
            {next.address + 4 * p * next.stride + t * share, next.stride, step});
      });
    });
  }
}
