// Convolutions and matrix products of floats. A tile is given a pointer for each pixel and tap,
// so no window is copied.
#pragma once

#include "blocks.h"
#include "tile.h"

// How many inputs of a panel the rows of a block go through before the next panel.
constexpr Size kChunk = kTilePanels > 1 ? 256 : 512;
// How many words ahead of itself a lone tile asks for its weights.
constexpr Size kStreamAhead = 256;

// The windows of some pixels, as runs of consecutive floats.
class Patches {
 public:
  // With few channels a tap is too short a run, so a whole row of taps makes one.
  explicit Patches(const Images& x)
      : x_(x), taps_(x.channels < 32 && x.across.dilation == 1 ? x.across.size : 1) {}

  [[nodiscard]] Size length() const { return taps_ * x_.channels; }
  [[nodiscard]] Size runs() const { return x_.down.size * x_.across.size / taps_; }

  // Returns `[runs, pixels]` pointers, which last until this thread calls it again.
  [[nodiscard]] const float* const* of(Range pixels) const {
    static thread_local Scratch<const float*> pointers;
    static thread_local Scratch<float> borders;
    const float** starts = pointers.at_least(runs() * pixels.size());
    const Window &down = x_.down, &across = x_.across;
    // First comes a run of zeros, and then the runs that reach past the left or right edge.
    float* spare = borders.at_least(length() * (taps_ > 1 ? 1 + runs() * pixels.size() : 1));
    const float* zeros = nullptr;
    Size column = pixels.begin % across.count, row = pixels.begin / across.count % down.count;
    Size image = pixels.begin / across.count / down.count;
    for (Size pixel = 0; pixel < pixels.size(); ++pixel) {
      const float** start = starts + pixel;
      for (Size i = 0; i < down.size; ++i) {
        const Size y = row * down.stride - down.before + i * down.dilation;
        for (Size j = 0; j < across.size; j += taps_, start += pixels.size()) {
          const Size left = column * across.stride - across.before + j * across.dilation;
          const Range inside{std::max<Size>(left, 0), std::min(left + taps_, across.length)};
          const bool is_outside = y < 0 || y >= down.length || inside.size() <= 0;
          const Size at = ((image * down.room + y) * across.room + inside.begin) * x_.channels;
          if (!is_outside && inside.size() == taps_) {
            *start = x_.data + at;
          } else if (is_outside && zeros) {
            *start = zeros;
          } else {
            *start = spare;
            std::fill_n(spare, length(), 0.F);
            if (is_outside) {
              zeros = spare;
            } else {
              std::copy_n(x_.data + at, inside.size() * x_.channels,
                          spare + (inside.begin - left) * x_.channels);
            }
            spare += length();
          }
        }
      }
      if (++column < across.count) continue;
      column = 0;
      if (++row < down.count) continue;
      row = 0;
      ++image;
    }
    return starts;
  }

 private:
  const Images& x_;
  Size taps_;
};

// Returns some inputs of 16-bit panels as floats, for many rows to share the conversion.
template <Element kElement>
Panels widened(const Panels& pairs, Range inputs) {
  static thread_local Scratch<float> scratch;
  float* floats = scratch.at_least(pairs.count * inputs.size() * kPanel);
  float* out = floats;
  for (Size p = 0; p < pairs.count; ++p) {
    for (Size k = inputs.begin; k < inputs.end; ++k, out += kPanel) {
      const float* row = pairs.data + p * pairs.stride + k / 2 * kPanel;
      prefetch(address_of(row, kStreamAhead));
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        store(out + lane, weights_in<kElement>(row, lane, int(k % 2)));
      }
    }
  }
  return {floats, pairs.count, inputs.size() * kPanel};
}

template <Element kElement>
void sum_windows(const Convolution& call, const Block& block) {
  const Patches patches(call.x);
  const Size runs = patches.runs(), length = patches.length(), depth = runs * length;
  constexpr bool kIsPaired = kElement != Element::kFloat32;
  const Size stride = (kIsPaired ? divide_up(depth, 2) : depth) * kPanel;
  // A chunk is either some whole runs, or a piece of one.
  const Size pieces = divide_up(length, kChunk);
  const Size chunks = pieces > 1 ? runs * pieces : divide_up(runs, kChunk / length);

  const Size count = block.rows.size();
  const Rows rows{patches.of(block.rows), count, count, runs, 0, length};
  const Panels panels{static_cast<const float*>(call.weights) + block.panels.begin * stride,
                      block.panels.size(), stride};
  if (count <= kTileRows && (!kIsPaired || runs == 1)) {
    const Sums sums{block.sums, block.stride, true};
    return multiply<kElement>(rows, panels, sums, {address_of(panels.data, kStreamAhead), stride});
  }
  for (Size chunk = 0; chunk < chunks; ++chunk) {
    const Range own =
        pieces > 1 ? Range{chunk / pieces, chunk / pieces + 1} : Range{0, runs}.part(chunk, chunks);
    const Range piece = Range{0, length}.part(chunk % pieces, pieces);
    const Rows part{
        rows.starts + own.begin * count, count, count, own.size(), piece.begin, piece.size()};
    const Range inputs{own.begin * length + piece.begin, (own.end - 1) * length + piece.end};
    for (Size p = 0; p < panels.count; p += kTilePanels) {
      Panels some{panels.data + p * stride, std::min<Size>(kTilePanels, panels.count - p), stride};
      const Sums sums{block.sums + p * kPanel, block.stride, chunk == 0};
      if constexpr (kIsPaired) {
        multiply(part, widened<kElement>(some, inputs), sums);
        continue;
      }
      const bool turns = p + kTilePanels >= panels.count && chunk + 1 < chunks;
      const Size next = turns ? inputs.size() * kPanel - p * stride : kTilePanels * stride;
      some.data += inputs.begin * kPanel;
      multiply(part, some, sums, {address_of(some.data, next), stride});
    }
  }
}

inline void convolve(const Convolution& call, const Threads& threads) {
  const Size depth = call.x.down.size * call.x.across.size * call.x.channels;
  with_element(call.element, [&](auto element) {
    constexpr Element kElement = decltype(element)::value;
    constexpr Size kRows = kElement == Element::kFloat32 ? kFloatBlockRows : kConvertingBlockRows;
    by_blocks<kRows>(call.result, depth, threads,
                     [&](const Block& block) { sum_windows<kElement>(call, block); });
  });
}
