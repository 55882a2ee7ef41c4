// Winograd's form of a 3×3 convolution: a square of 2×2 results takes 16 products, and not 36.
//
// The 4×4 pixels under a square and the filter's taps are each combined into 16 terms. Each term is
// a matrix product over the channels, and the 16 products combine into the results. The filter's
// terms are made as they are needed, so its weights stay as they are packed.
#pragma once

#include "convolution.h"

constexpr Size kTerms = 16;
constexpr Size kMostSquares = 64;     // at a time
constexpr Size kChunkChannels = 128;  // of a panel, whose terms are in the cache at a time

INLINE void combine_pixels(Floats& a, Floats& b, Floats& c, Floats& d) {
  const Floats second = b;
  a -= c;
  d = second - d;
  b += c;
  c -= second;
}

// Returns one of the four terms of three taps.
INLINE Floats combine_taps(int term, Floats a, Floats b, Floats c) {
  return term == 0 ? a : term == 3 ? c : (term == 1 ? a + c + b : a + c - b) * 0.5F;
}

INLINE Floats combine_products(int result, Floats a, Floats b, Floats c, Floats d) {
  return result == 0 ? a + b + c : b - c - d;
}

// Some squares of the result, numbered along its rows, times the panels of a block.
class Squares {
 public:
  Squares(const Convolution& call, const Block& block, Range squares)
      : x_(call.x),
        block_(block),
        squares_(squares),
        weight_stride_(9 * x_.channels * kPanel),
        weights_(static_cast<const float*>(call.weights) + block.panels.begin * weight_stride_),
        width_(round_up(x_.channels, kPanel) | kPanel),
        pixel_stride_(squares.size() * width_ | kPanel),
        product_stride_(squares.size() * kWidth | kPanel) {
    static thread_local Scratch<float> scratch;
    pixels_ =
        scratch.at_least(kTerms * (pixel_stride_ + product_stride_) + 4 * kFilterStride + width_);
    products_ = pixels_ + kTerms * pixel_stride_;
    filter_ = products_ + kTerms * product_stride_;
    zeros_ = filter_ + 4 * kFilterStride;
    std::fill_n(zeros_, width_, 0.F);
  }

  void fill() {
    for (Size i = 0; i < squares_.size(); ++i) combine_square(i);
    for (Size p = 0; p < block_.panels.size(); p += kTilePanels) {
      const Range panels{p, std::min(p + kTilePanels, block_.panels.size())};
      const Size chunks = divide_up(x_.channels, kChunkChannels);
      for (Size i = 0; i < chunks; ++i)
        multiply_terms(panels, Range{0, x_.channels}.part(i, chunks));
      for (Size i = 0; i < squares_.size(); ++i) store_square(i, panels);
    }
  }

 private:
  static constexpr Size kWidth = kTilePanels * kPanel;
  static constexpr Size kFilterStride = kChunkChannels * kWidth + kPanel;

  struct Corner {
    Size image, top, left;
  };

  [[nodiscard]] Corner corner_of(Size i) const {
    const Size across = divide_up(x_.across.count, 2), down = divide_up(x_.down.count, 2);
    const Size square = squares_.begin + i, line = square / across;
    return {line / down, line % down * 2, square % across * 2};
  }

  void combine_square(Size i) {
    const auto [image, top, left] = corner_of(i);
    const Size channels = x_.channels, stride = pixel_stride_;
    const float* pixels[kTerms];
    for (Size n = 0; n < kTerms; ++n) {
      const Size y = top - x_.down.before + n / 4, column = left - x_.across.before + n % 4;
      const bool is_inside =
          y >= 0 && y < x_.down.length && column >= 0 && column < x_.across.length;
      const Size pixel = (image * x_.down.room + y) * x_.across.room + column;
      pixels[n] = is_inside ? x_.data + pixel * channels : zeros_;
    }
    float* out = pixels_ + i * width_;
    const auto combine = [&](Size c, Size count) __attribute__((always_inline)) {
      Floats d[kTerms];
      UNROLL for (int n = 0; n < kTerms; ++n) d[n] = load_up_to(pixels[n] + c, count);
      UNROLL for (int n = 0; n < 4; ++n) combine_pixels(d[n], d[4 + n], d[8 + n], d[12 + n]);
      UNROLL for (int n = 0; n < kTerms; n += 4) combine_pixels(d[n], d[n + 1], d[n + 2], d[n + 3]);
      UNROLL for (int n = 0; n < kTerms; ++n) store(out + n * stride + c, d[n]);
    };
    Size c = 0;
    for (; c + kLanes <= channels; c += kLanes) combine(c, kLanes);
    if (c < channels) combine(c, channels - c);
  }

  // Makes one row of the filter's 4×4 terms.
  template <int kRow>
  void combine_filter(const float* weights, Size panels, Size length) {
    const Size tap = x_.channels * kPanel;
    for (Size p = 0; p < panels; ++p, weights += weight_stride_) {
      float* out = filter_ + p * length;
      for (Size i = 0; i < length; i += kLanes) {
        Floats row[3];
        UNROLL for (int n = 0; n < 3; ++n) {
          const float* top = weights + n * tap + i;
          row[n] = combine_taps(kRow, load(top), load(top + 3 * tap), load(top + 6 * tap));
        }
        UNROLL for (int n = 0; n < 4; ++n) {
          store(out + n * kFilterStride + i, combine_taps(n, row[0], row[1], row[2]));
        }
      }
    }
  }

  void multiply_terms(Range panels, Range channels) {
    const float* weights = weights_ + panels.begin * weight_stride_ + channels.begin * kPanel;
    const Size length = channels.size() * kPanel, count = squares_.size();
    const Size next = channels.end < x_.channels
                          ? length
                          : kTilePanels * weight_stride_ - channels.begin * kPanel;
    const float* starts[kMostSquares];
    for (Size i = 0; i < count; ++i) starts[i] = pixels_ + i * width_ + channels.begin;
    for (Size term = 0; term < kTerms; ++term) {
      if (term % 4 == 0) {
        with_constant<4>(term / 4 + 1, [&](auto row) {
          combine_filter<decltype(row)::value - 1>(weights, panels.size(), length);
        });
      }
      // Every other product fetches a tap of the weights that come next.
      const Size tap = (term + 1) / 2 * x_.channels * kPanel;
      multiply({starts, count, 0, 1, term * pixel_stride_, channels.size()},
               {filter_ + term % 4 * kFilterStride, panels.size(), length},
               {products_ + term * product_stride_, kWidth, channels.begin == 0},
               {address_of(weights, next + tap), weight_stride_});
    }
  }

  void store_square(Size i, Range panels) {
    const auto [image, top, left] = corner_of(i);
    const Size first = (image * x_.down.count + top) * x_.across.count + left - block_.rows.begin;
    const bool has_right = left + 1 < x_.across.count, has_bottom = top + 1 < x_.down.count;
    const Size stride = product_stride_, right = block_.stride, below = x_.across.count * right;
    const float* products = products_ + i * kWidth;
    float* out = block_.sums + first * block_.stride + panels.begin * kPanel;
    for (Size n = 0; n < panels.size() * kPanel; n += kLanes) {
      Floats rows[4][2];
      UNROLL for (int r = 0; r < 4; ++r) {
        const float* m = products + 4 * r * stride + n;
        UNROLL for (int c = 0; c < 2; ++c) {
          rows[r][c] = combine_products(c, load(m), load(m + stride), load(m + 2 * stride),
                                        load(m + 3 * stride));
        }
      }
      UNROLL for (int r = 0; r < 2; ++r) {
        UNROLL for (int c = 0; c < 2; ++c) {
          if ((r == 1 && !has_bottom) || (c == 1 && !has_right)) continue;
          store(out + r * below + c * right + n,
                combine_products(r, rows[0][c], rows[1][c], rows[2][c], rows[3][c]));
        }
      }
    }
  }

  const Images& x_;
  const Block& block_;
  Range squares_;
  Size weight_stride_;
  const float* weights_;
  Size width_, pixel_stride_, product_stride_;  // odd counts of cache lines, so that none collide
  float *pixels_, *products_, *filter_, *zeros_;
};

inline void convolve_by_squares(const Convolution& call, const Threads& threads) {
  const Images& x = call.x;
  const Size across = divide_up(x.across.count, 2), down = divide_up(x.down.count, 2);
  // A block is some lines of squares, which are whole rows of the result.
  const Range lines{0, x.batch * down}, panels{0, divide_up(call.result.outputs, kPanel)};
  const Size work = kTerms * x.channels * kPanelVectors;
  const Size workers =
      threads_for(threads, double(lines.size() * across * panels.size()) * double(work));
  const Size tall = divide_up(lines.size(), std::max<Size>(1, kMostSquares / across));
  const Size fours = divide_up(panels.size(), 4), fewest = divide_up(panels.size(), kBlockPanels);
  const bool is_even = tall * fewest % workers == 0 || tall >= 4 * workers;
  const Size wide = std::min(fours, is_even ? fewest : round_up(fewest, workers));
  const auto first_row = [&](Size line) {
    return (line / down * x.down.count + line % down * 2) * x.across.count;
  };
  in_parallel(threads, workers, tall * wide, [&](Size i) {
    const Range own = lines.part(i / wide, tall), squares{own.begin * across, own.end * across};
    const Block block =
        new_block({first_row(own.begin), first_row(own.end)}, panels.end, i % wide, wide);
    const Size parts = divide_up(squares.size(), kMostSquares);
    for (Size part = 0; part < parts; ++part)
      Squares(call, block, squares.part(part, parts)).fill();
    // The terms cancel, so they turn an infinity into NaN, and may overflow too soon.
    for (Size row = block.rows.begin; row < block.rows.end; ++row) {
      float* sums = block.sums + (row - block.rows.begin) * block.stride;
      const Size count =
          std::min(block.panels.end * kPanel, call.result.outputs) - block.panels.begin * kPanel;
      if (!are_finite(sums, count))
        sum_windows<Element::kFloat32>(call, {{row, row + 1}, block.panels, sums, block.stride});
    }
    finish(block, call.result);
  });
}
