// How a kernel shares its work among threads, and the memory that each thread works in.
#pragma once

#include <memory>
#include <new>

#include "vectors.h"

constexpr Size divide_up(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return divide_up(a, b) * b; }

struct Range {
  Size begin, end;
  [[nodiscard]] Size size() const { return end - begin; }
  // Returns one of `count` parts, whose sizes differ by 1 at most.
  [[nodiscard]] Range part(Size number, Size count) const {
    return {begin + size() * number / count, begin + size() * (number + 1) / count};
  }
};

// Below this many vector instructions for each thread, waking one costs more than it saves.
constexpr double kLeastWork = 2e4;

inline Size threads_for(const Threads& threads, double instructions) {
  return Size(std::clamp(instructions / kLeastWork, 1.0, double(threads.available)));
}

template <class Task>
void in_parallel(Threads threads, Size workers, Size count, const Task& task) {
  threads.available = workers;
  threads.run(
      threads, count, [](const void* data, Size i) { (*static_cast<const Task*>(data))(i); },
      &task);
}

// Calls `task` with each of some ranges that make up `count` items of equal cost.
template <class Task>
void in_ranges(const Threads& threads, Size count, Size instructions_each, const Task& task) {
  const Size workers = threads_for(threads, double(count) * double(instructions_each));
  const Size parts = std::min(count, workers == 1 ? 1 : 4 * workers);
  in_parallel(threads, workers, parts, [&](Size i) { task(Range{0, count}.part(i, parts)); });
}

// Memory that a thread keeps from call to call, since fresh pages cost more than a small kernel.
template <class T>
class Scratch {
 public:
  T* at_least(Size count) {
    if (count > size_) {
      size_ = 0;  // in case there is not that much
      memory_.reset();
      memory_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
      size_ = count;
    }
    return memory_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<T, Free> memory_;
  Size size_ = 0;
};

// Calls `function(std::integral_constant<int, count>)`, for a count from 1 to kMost.
template <int kMost, class Function>
INLINE void with_constant(Size count, const Function& function) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, function);
  }
  function(std::integral_constant<int, kMost>{});
}

// Calls `function(std::integral_constant<Element, element>)`.
template <class Function>
INLINE void with_element(Element element, const Function& function) {
  switch (element) {
    case Element::kFloat32:
      return function(std::integral_constant<Element, Element::kFloat32>{});
    case Element::kBFloat16:
      return function(std::integral_constant<Element, Element::kBFloat16>{});
    case Element::kFloat16:
      return function(std::integral_constant<Element, Element::kFloat16>{});
  }
}

// Covers `count` panels by calls of `function(constant width, first)`, widest first.
template <int kWidest, class Function>
INLINE void by_widths(Size count, const Function& function, Size first = 0) {
  for (; first + kWidest <= count; first += kWidest) {
    function(std::integral_constant<int, kWidest>{}, first);
  }
  if constexpr (kWidest > 1) by_widths<kWidest / 2>(count, function, first);
}
