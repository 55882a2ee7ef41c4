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

// Some keys or values of one head. Offsets and strides count elements.
struct Positions {
  const Size* offsets;  // of each, and of those that follow, which are fetched meanwhile
  Size count, dim, dim_stride;
  Size ahead;         // how many positions on those are, or 0 to fetch further dims
  bool are_adjacent;  // whether each offset is 1 more than the last
};

// Writes a `[depth, width]` matrix as `[panels, depth, kPanel]`, with zeros past its width.
// The positions are its width if they lie across, as those of keys do, and otherwise its depth.
template <bool kLieAcross, Element kElement>
void gather(Reader<kElement> from, const Positions& x, float* panels) {
  const Size all_depth = kLieAcross ? x.dim : x.count, all_width = kLieAcross ? x.count : x.dim;
  const auto at = [&](Size k, Size n, Size ahead = 0) {
    return x.offsets[(kLieAcross ? n : k) + ahead] + (kLieAcross ? k : n) * x.dim_stride;
  };
  const auto to = [&](Size k, Size n) {
    return panels + (n / kPanel * all_depth + k) * kPanel + n % kPanel;
  };
  const Size further = x.ahead == 0 ? kPanel * x.dim_stride : 0;
  Size depth = 0;  // the corner that whole vectors cover
  const Size width = all_width / kLanes * kLanes;
  if (kLieAcross ? x.are_adjacent : x.dim_stride == 1) {
    for (; depth < all_depth; ++depth) {
      for (Size n = 0; n < width; n += kLanes) {
        if (n % kPanel == 0) from.fetch(at(depth, n, x.ahead) + further);
        store(to(depth, n), from.vector(at(depth, n)));
      }
    }
  } else if (kLieAcross ? x.dim_stride == 1 : x.are_adjacent) {
    depth = all_depth / kLanes * kLanes;
    for (Size n = 0; n < width; n += kLanes) {
      for (Size k = 0; k < depth; k += kLanes) {
        Floats square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) {
          if (k % kPanel == 0) from.fetch(at(k, n + i, x.ahead) + further);
          square[i] = from.vector(at(k, n + i));
        }
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(to(k + i, n), square[i]);
      }
    }
  }
  const Size whole = round_up(all_width, kPanel);
  for (Size k = width == whole ? depth : 0; k < all_depth; ++k) {
    for (Size n = k < depth ? width : 0; n < whole; ++n) {
      *to(k, n) = n < all_width ? from.one(at(k, n)) : 0;
    }
  }
}

template <bool kLieAcross>
void gather(const Heads& heads, const Positions& x, float* panels) {
  const auto* data = static_cast<const char*>(heads.data);
  with_element(heads.element, [&](auto element) {
    gather<kLieAcross>(Reader<decltype(element)::value>{data}, x, panels);
  });
}
