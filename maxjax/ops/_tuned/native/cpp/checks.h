// Checks the buffers and attributes that XLA hands over, before a kernel relies on them.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <vector>

#include "calls.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Numbers = ffi::Span<const std::int64_t>;

// No axis or window is longer, so a product of two cannot overflow.
constexpr Size kLongest = INT32_MAX;

inline void require(bool is_met, const char* what) {
  if (!is_met) throw std::invalid_argument(what);
}

inline Size dim(const Buffer& x, Size axis) {
  require(axis < Size(x.dimensions().size()), "an array has too few axes");
  require(x.dimensions()[axis] <= kLongest, "an axis is too long");
  return x.dimensions()[axis];
}

inline bool has_shape(const Buffer& x, std::initializer_list<Size> shape) {
  return std::equal(shape.begin(), shape.end(), x.dimensions().begin(), x.dimensions().end());
}

inline void* data_of(const Buffer& x, ffi::DataType dtype, std::initializer_list<Size> shape) {
  require(x.element_type() == dtype, "an array has the wrong dtype");
  require(has_shape(x, shape), "an array has the wrong shape");
  return x.untyped_data();
}

inline float* floats_of(const Buffer& x, std::initializer_list<Size> shape) {
  return static_cast<float*>(data_of(x, ffi::F32, shape));
}

template <class Enum>
Enum member_of(Size number, Enum last) {
  require(number >= 0 && number <= Size(last), "an attribute is out of range");
  return Enum(number);
}

// `sizes` says how many of `batch` items hold data, and how many of the `length` rows of each.
// These are data, and not sizes that XLA vouches for.
inline TrueRows true_rows(const Buffer& sizes, Size batch, Size length) {
  const auto* given = static_cast<const std::int32_t*>(data_of(sizes, ffi::S32, {2}));
  const Size used = std::clamp<Size>(given[1], 0, length);
  return {std::clamp<Size>(given[0], 0, batch) * used, used, length};
}

// `geometry` is the size, stride, dilation and padding before, of each axis in turn. `sizes` is the
// true batch, the true height and width of `x`, and those of the result.
inline Images images_of(const Buffer& x, const Buffer& sizes, const Buffer& result,
                        Numbers geometry) {
  const auto* given = static_cast<const std::int32_t*>(data_of(sizes, ffi::S32, {5}));
  const auto true_size = [&](Size i, Size room) { return std::clamp<Size>(given[i], 0, room); };
  require(geometry.size() == 8, "a window has 4 numbers for each of 2 axes");
  const auto window = [&](Size axis) {
    const std::int64_t* own = geometry.begin() + 4 * (axis - 1);
    require(own[0] > 0 && own[1] > 0 && own[2] > 0 && own[3] >= 0, "a window is empty");
    require(*std::max_element(own, own + 4) <= kLongest, "a window is too large");
    const Size room = dim(x, axis), count = true_size(2 + axis, dim(result, axis));
    return Window{room, true_size(axis, room), count, own[0], own[1], own[2], own[3]};
  };
  const float* data = floats_of(x, {dim(result, 0), dim(x, 1), dim(x, 2), dim(x, 3)});
  return {data, true_size(0, dim(x, 0)), dim(x, 3), window(1), window(2)};
}

inline TrueRows true_pixels(const Images& x, const Buffer& result) {
  const Size height = x.down.count, width = x.across.count;
  return {x.batch * height * width, width, dim(result, 2), height, dim(result, 1)};
}

// Each step that adds or multiplies takes the next operand: one row, or one for each of the result.
inline std::vector<Step> steps_of(Numbers actions, const ffi::RemainingArgs& operands, Size rows,
                                  Size outputs) {
  std::vector<Step> steps;
  std::size_t used = 0;
  for (const Size number : actions) {
    Step step{member_of(number, Action::kGeluTanh), nullptr, 0};
    if (step.action == Action::kAdd || step.action == Action::kMultiply) {
      require(used < operands.size(), "a step lacks its operand");
      const auto operand = operands.get<Buffer>(used++);
      require(operand.has_value(), "a step's operand is no array");
      step.stride = has_shape(*operand, {1, outputs}) ? 0 : outputs;
      step.operand = floats_of(*operand, {step.stride == 0 ? 1 : rows, outputs});
    }
    steps.push_back(step);
  }
  require(used == operands.size(), "an operand belongs to no step");
  return steps;
}

inline Size panels_in(Size outputs) { return (outputs + kPanel - 1) / kPanel; }

// Some packed matrices of one shape. `bytes` is the size of each.
struct Matrices {
  const char* data;
  Size bytes;
  Element element;
};

// Only the axes of the last matrix are checked, so a stack of `count` may have further ones.
inline Matrices matrices_of(const Buffer& x, Size count, std::initializer_list<Size> shape,
                            Element element) {
  const auto sizes = x.dimensions();
  require(sizes.size() >= 3 && std::equal(shape.begin(), shape.end(), sizes.end() - 3),
          "the weights have the wrong shape");
  const Size each = shape.begin()[0] * shape.begin()[1] * shape.begin()[2];
  require(Size(x.element_count()) == count * each, "the weights have the wrong count");
  return {static_cast<const char*>(x.untyped_data()), each * Size(ffi::ByteWidth(x.element_type())),
          element};
}

inline Matrices float_panels(const Buffer& x, Size count, Size outputs, Size depth) {
  const Size panels = panels_in(outputs), pairs = (depth + 1) / 2;
  if (x.element_type() == ffi::U32) {
    return matrices_of(x, count, {panels, pairs, kPanel}, Element::kBFloat16);
  }
  if (x.element_type() == ffi::U16) {
    return matrices_of(x, count, {panels, 2 * pairs, kPanel}, Element::kFloat16);
  }
  require(x.element_type() == ffi::F32, "the weights have the wrong dtype");
  return matrices_of(x, count, {panels, depth, kPanel}, Element::kFloat32);
}

inline Matrices block_panels(const Buffer& x, Size count, Size outputs, Size depth,
                             Encoding encoding) {
  const auto [inputs, bytes] = kBlockSizes[int(encoding)];
  require(depth > 0 && depth % inputs == 0, "a row is not whole blocks");
  require(x.element_type() == ffi::U32, "the weights have the wrong dtype");
  return matrices_of(x, count, {panels_in(outputs), depth / inputs, bytes * kPanel / 4}, {});
}

// A pool has `count` pages of `size` positions, and each page has `parts` of those.
struct Pages {
  Size count, parts, size;
};

inline Size number_in(const Buffer& x) {
  return *static_cast<const std::int32_t*>(data_of(x, ffi::S32, {}));
}

// If a call asks for a part that does not exist, it finds no page.
inline Pages pages_of(Size all, Size parts, Size size, std::initializer_list<Size> wanted) {
  require(parts > 0 && all % parts == 0 && size > 0, "a pool is not whole pages");
  const bool exist = std::min(wanted) >= 0 && std::max(wanted) < parts;
  return {exist ? all / parts : 0, parts, size};
}

// `spans` has each sequence's first row, count of rows, first position and count of keys. These and
// the table are data, and not sizes that XLA vouches for. A sequence that lacks a page gives NaN.
inline std::vector<Sequence> sequences_of(const Buffer& spans, const Buffer& table, Size rows,
                                          const Pages& pages, Size most_keys = kLongest) {
  const Size count = dim(spans, 0), width = dim(table, 1);
  const auto* given = static_cast<const std::int32_t*>(data_of(spans, ffi::S32, {count, 4}));
  const auto* entries = static_cast<const std::int32_t*>(data_of(table, ffi::S32, {count, width}));
  const Size capacity = std::min({width * pages.size, most_keys, kLongest - kPanel});
  require(count > 0, "there is no sequence");
  std::vector<Sequence> sequences;
  for (Size i = 0, first = 0; i < count; ++i, given += 4, entries += width) {
    const Size next = i + 1 < count ? std::clamp<Size>(given[4], first, rows) : rows;
    const Size tokens = std::clamp<Size>(given[1], 0, next - first);
    const Size keys = tokens == 0 ? 0 : std::clamp<Size>(given[3], 0, capacity);
    const bool has_pages = std::all_of(entries, entries + (keys + pages.size - 1) / pages.size,
                                       [&](Size page) { return page >= 0 && page < pages.count; });
    sequences.push_back({first, has_pages ? tokens : 0, next - first,
                         std::clamp<Size>(given[2], 0, capacity), keys, entries,
                         has_pages ? 0 : std::numeric_limits<float>::quiet_NaN()});
    first = next;
  }
  return sequences;
}

// Returns which part of each page a call works on.
inline Size part_of(const Buffer& part, const Pages& pages) {
  return std::clamp<Size>(number_in(part), 0, pages.parts - 1);
}

// The pages, the time, the heads and the dim of an operand of attention.
struct View {
  Size sizes[4], strides[4];
};

// `numbers` is a shape of rank 4 that the array can take, and then which of its axes those four
// are. If XLA reshaped a buffer that the program stores into, it would copy all of it.
inline View view_of(const Buffer& x, Numbers numbers) {
  require(numbers.size() == 8, "a view has 4 sizes and 4 axes");
  Size strides[4], count = 1;
  for (Size axis = 3; axis >= 0; --axis) {
    strides[axis] = numbers[axis] == 1 ? 0 : count;
    require(numbers[axis] >= 0 && numbers[axis] <= kLongest, "an axis is out of range");
    require(!__builtin_mul_overflow(count, numbers[axis], &count), "a view is too large");
  }
  require(count == Size(x.element_count()), "a view has another size than its array");
  View view{};
  for (Size i = 0; i < 4; ++i) {
    const Size axis = numbers[4 + i];
    const bool is_once = std::count(numbers.begin() + 4, numbers.end(), axis) == 1;
    require(axis >= 0 && axis < 4 && is_once, "a view's axes are no permutation");
    view.sizes[i] = numbers[axis];
    view.strides[i] = strides[axis];
  }
  return view;
}

// An axis of size 1, but for the last, is repeated if it `may_repeat`.
inline Heads heads_of(const Buffer& x, const View& view, std::initializer_list<Size> shape,
                      bool may_repeat = false) {
  for (Size i = 0; i < 4; ++i) {
    const Size size = view.sizes[i];
    require(size == shape.begin()[i] || (may_repeat && size == 1 && i < 3), "an axis differs");
  }
  const Size* strides = view.strides;
  const ffi::DataType dtype = x.element_type();
  const bool is_bfloat16 = dtype == ffi::BF16 || dtype == ffi::U16;  // a buffer keeps it as bits
  require(is_bfloat16 || dtype == ffi::F32 || dtype == ffi::F16, "an operand is no float");
  const Element element = is_bfloat16         ? Element::kBFloat16
                          : dtype == ffi::F32 ? Element::kFloat32
                                              : Element::kFloat16;
  return {x.untyped_data(), element, strides[0], strides[1], strides[2], strides[3]};
}

// Returns one part of each page.
inline Heads part_of(Heads x, const Buffer& part, const Pages& pages) {
  const Size bytes = x.element == Element::kFloat32 ? 4 : 2;
  x.data = static_cast<const char*>(x.data) + part_of(part, pages) * x.page_stride * bytes;
  x.page_stride *= pages.parts;
  return x;
}
