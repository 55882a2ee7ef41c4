// Divides a product's result into blocks, and finishes each while its sums are still in the cache.
#pragma once

#include "activations.h"
#include "work.h"

constexpr Size kBlockRows = 144, kBlockPanels = 16;

struct Block {
  Range rows, panels;
  float* sums;  // [rows, stride]
  Size stride;
};

template <class Function>
INLINE void update(float* sums, Size count, Function function) {
  for (Size i = 0; i < count; i += kLanes) store(sums + i, function(load(sums + i), i));
}

inline void apply(Action action, const float* operand, float* sums, Size count) {
  const auto other = [&](Size i) { return load_up_to(operand + i, count - i); };
  switch (action) {
    case Action::kAdd:
      return update(sums, count, [&](Floats x, Size i) { return x + other(i); });
    case Action::kMultiply:
      return update(sums, count, [&](Floats x, Size i) { return x * other(i); });
    case Action::kRelu:
      return update(sums, count, [](Floats x, Size) { return relu(x); });
    case Action::kSilu:
      return update(sums, count, [](Floats x, Size) { return silu(x); });
    case Action::kGelu:
      return update(sums, count, [](Floats x, Size) { return gelu(x); });
    case Action::kGeluTanh:
      return update(sums, count, [](Floats x, Size) { return gelu_tanh(x); });
  }
}

inline void finish(const Block& block, const Result& result) {
  const Size first = block.panels.begin * kPanel;
  const Size count = std::min(block.panels.end * kPanel, result.outputs) - first;
  for (Size row = block.rows.begin; row < block.rows.end; ++row) {
    float* sums = block.sums + (row - block.rows.begin) * block.stride;
    for (const Step* step = result.steps; step < result.steps + result.step_count; ++step) {
      const float* operand = step->operand ? step->operand + row * step->stride + first : nullptr;
      apply(step->action, operand, sums, count);
    }
    float* out = result.data + row * result.outputs + first;
    for (Size i = 0; i < count; i += kLanes) store_up_to(out + i, count - i, load(sums + i));
  }
}

// Calls `fill(block)` for the sums of every block, and then applies the steps and stores them.
template <class Fill>
void by_blocks(const Result& result, Size depth, const Threads& threads, const Fill& fill) {
  const Size panels = divide_up(result.outputs, kPanel);
  // A few rows take as long as 4 would, since they wait for the weights.
  const double work = double(std::max<Size>(result.rows, 4)) * double(panels) * double(depth);
  const Size workers = threads_for(threads, work * kPanelVectors);
  // Blocks are whole tiles wide, and many enough for the threads to end at about the same time.
  const Size fours = divide_up(panels, 4), wanted = workers == 1 ? 1 : 4 * workers;
  const Size down = divide_up(result.rows, kBlockRows);
  const Size fewest = std::max(divide_up(panels, kBlockPanels), divide_up(wanted, down));
  const Size across = std::min(fours, down < wanted ? round_up(fewest, workers) : fewest);
  in_parallel(threads, workers, down * across, [&](Size i) {
    static thread_local Scratch<float> scratch;
    const Range rows = Range{0, result.rows}.part(i / across, down);
    const Range own = Range{0, fours}.part(i % across, across);
    const Size stride = (4 * own.size() + 1) * kPanel;  // no power of 2, whose rows would collide
    const Block block{rows, {4 * own.begin, std::min(4 * own.end, panels)},
                      scratch.at_least(rows.size() * stride), stride};
    fill(block);
    finish(block, result);
  });
}
