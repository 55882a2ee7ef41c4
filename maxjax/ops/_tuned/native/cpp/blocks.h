// Divides a product's result into blocks, and finishes each while its sums are still in the cache.
#pragma once

#include "activations.h"
#include "work.h"

// Fewer rows stay in the cache better, but more share the work of converting narrow weights.
constexpr Size kFloatBlockRows = 72, kConvertingBlockRows = 144, kBlockPanels = 16;

struct Block {
  Range rows, panels;
  float* sums;  // [rows, stride]
  Size stride;
};

// Returns a block of one of `count` parts of some panels. It lasts until this thread makes another.
inline Block new_block(Range rows, Size panels, Size part, Size count) {
  static thread_local Scratch<float> scratch;
  const Range fours = Range{0, divide_up(panels, 4)}.part(part, count);
  const Size stride = (4 * fours.size() + 1) * kPanel;  // no power of 2, whose rows would collide
  return {rows,
          {4 * fours.begin, std::min(4 * fours.end, panels)},
          scratch.at_least(rows.size() * stride),
          stride};
}

// How many results of a row go through the steps together. A block's rows have room for that.
constexpr int kStepVectors = 4;

// `place` is that of the first of `count` results, within a row.
INLINE void apply(const Step& step, Size row, Size place, Size count, Floats (&x)[kStepVectors]) {
  const auto each = [&](auto function) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < kStepVectors; ++v) x[v] = function(x[v], v * kLanes);
  };
  const auto operand = [&](int i) __attribute__((always_inline)) {
    return i < count ? load_up_to(step.operand + row * step.stride + place + i, count - i)
                     : Floats{};
  };
  switch (step.action) {
    case Action::kAdd:
      return each([&](Floats y, int i) { return y + operand(i); });
    case Action::kMultiply:
      return each([&](Floats y, int i) { return y * operand(i); });
    case Action::kRelu:
      return each([](Floats y, int) { return relu(y); });
    case Action::kSilu:
      return each([](Floats y, int) { return silu(y); });
    case Action::kGelu:
      return each([](Floats y, int) { return gelu(y); });
    case Action::kGeluTanh:
      return each([](Floats y, int) { return gelu_tanh(y); });
  }
}

__attribute__((flatten, noinline)) inline void finish(const Block& block, const Result& result) {
  constexpr Size kWidth = Size{kStepVectors} * kLanes, kRowsAhead = 4;
  const Range places{block.panels.begin * kPanel,
                     std::min(block.panels.end * kPanel, result.outputs)};
  const Step *steps = result.steps, *end = steps + result.step_count;
  for (Size r = 0; r < block.rows.size(); ++r) {
    const Size row = result.rows.place(block.rows.begin + r);
    const float* sums = block.sums + r * block.stride;
    float* out = result.data + row * result.outputs;
    const Size ahead = kRowsAhead * result.outputs;
    const auto some = [&](Size place, Size count) {
      Floats x[kStepVectors];
      UNROLL for (int v = 0; v < kStepVectors; ++v) x[v] =
          load(sums + place - places.begin + v * kLanes);
      for (const Step* step = steps; step < end; ++step) {
        UNROLL for (Size line = 0; line < kWidth; line += kPanel) {
          if (step->stride != 0)
            prefetch(address_of(step->operand, row * step->stride + ahead + place + line));
        }
        apply(*step, row, place, count, x);
      }
      UNROLL for (Size i = 0; i < kWidth; i += kLanes) {
        if (i % kPanel == 0) prefetch_to_write(address_of(out, ahead + place + i));
        if (i < count) store_up_to(out + place + i, count - i, x[i / kLanes]);
      }
    };
    Size place = places.begin;
    for (; place + kWidth <= places.end; place += kWidth) some(place, kWidth);
    if (place < places.end) some(place, places.end - place);
  }
}

// Calls `fill(block)` for the sums of every block, and then applies the steps and stores them.
template <Size kBlockRows, class Fill>
void by_blocks(const Result& result, Size depth, const Threads& threads, const Fill& fill) {
  const Size panels = divide_up(result.outputs, kPanel);
  // A few rows take as long as 4 would, since they wait for the weights.
  const double work = double(std::max<Size>(result.rows.count, 4)) * double(panels) * double(depth);
  const Size workers = threads_for(threads, work * kPanelVectors);
  // Blocks are whole tiles wide, and many enough for the threads to end at about the same time.
  const Size fours = divide_up(panels, 4),
             wanted = workers == 1 ? 1 : (result.rows.count <= 4 ? 16 : 4) * workers;
  const Size down = divide_up(result.rows.count, kBlockRows);
  const Size fewest = std::max(divide_up(panels, kBlockPanels), divide_up(wanted, down));
  const Size across = std::min(fours, down < wanted ? round_up(fewest, workers) : fewest);
  in_parallel(threads, workers, down * across, [&](Size i) {
    const Block block =
        new_block(Range{0, result.rows.count}.part(i / across, down), panels, i % across, across);
    fill(block);
    finish(block, result);
  });
}
