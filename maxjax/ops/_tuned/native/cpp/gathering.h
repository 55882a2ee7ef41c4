// Copies keys and values of any float type and layout into the panels that a tile reads.
#pragma once

#include "work.h"

template <Element kElement>
struct Reader {
  static constexpr Size kBytes = kElement == Element::kFloat32 ? 4 : 2;
  const char* data;

  static INLINE Floats widen(Halves x) {
    return kElement == Element::kBFloat16 ? from_bfloat16(x) : from_float16(x);
  }
  [[nodiscard]] INLINE Floats vector(Size at) const {
    if constexpr (kBytes == 4) return load(data + 4 * at);
    return widen(load<Halves>(data + 2 * at));
  }
  [[nodiscard]] INLINE float one(Size at) const {
    if constexpr (kBytes == 4) return load<float>(data + 4 * at);
    return widen(Halves{load<std::uint16_t>(data + 2 * at)})[0];
  }
  INLINE void fetch(Size at) const { prefetch(address_of(data, kBytes * at)); }
};

// A `[depth, width]` matrix within an array. Strides and offsets count elements.
struct Matrix {
  Size first, depth, width, depth_stride, width_stride;
  Size next;  // how far on the matrix is that will be read after this one, or 0
};

// Writes a matrix as `[panels, depth, kPanel]`, with zeros past its width.
template <Element kElement>
void gather(Reader<kElement> from, const Matrix& m, float* panels) {
  const auto at = [&](Size k, Size n) { return m.first + k * m.depth_stride + n * m.width_stride; };
  const auto to = [&](Size k, Size n) {
    return panels + (n / kPanel * m.depth + k) * kPanel + n % kPanel;
  };
  constexpr Size kLinesAhead = 16;
  Size depth = 0;  // the corner that whole vectors cover
  const Size width = m.width / kLanes * kLanes;
  if (m.width_stride == 1) {
    const Size ahead = m.next != 0 ? m.next : kLinesAhead * m.depth_stride;
    for (; depth < m.depth; ++depth) {
      for (Size n = 0; n < width; n += kLanes) {
        if (n % kPanel == 0) from.fetch(at(depth, n) + ahead);
        store(to(depth, n), from.vector(at(depth, n)));
      }
    }
  } else if (m.depth_stride == 1) {
    const Size ahead = m.next != 0 ? m.next : kLinesAhead * m.width_stride;
    depth = m.depth / kLanes * kLanes;
    for (Size n = 0; n < width; n += kLanes) {
      for (Size k = 0; k < depth; k += kLanes) {
        Floats square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) {
          if (k % kPanel == 0) from.fetch(at(k, n + i) + ahead);
          square[i] = from.vector(at(k, n + i));
        }
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(to(k + i, n), square[i]);
      }
    }
  }
  const Size whole = round_up(m.width, kPanel);
  for (Size k = width == whole ? depth : 0; k < m.depth; ++k) {
    for (Size n = k < depth ? width : 0; n < whole; ++n) {
      *to(k, n) = n < m.width ? from.one(at(k, n)) : 0;
    }
  }
}

inline void gather(const Heads& heads, const Matrix& matrix, float* panels) {
  const auto* data = static_cast<const char*>(heads.data);
  switch (heads.element) {
    case Element::kFloat32:
      return gather(Reader<Element::kFloat32>{data}, matrix, panels);
    case Element::kBFloat16:
      return gather(Reader<Element::kBFloat16>{data}, matrix, panels);
    case Element::kFloat16:
      return gather(Reader<Element::kFloat16>{data}, matrix, panels);
  }
}
