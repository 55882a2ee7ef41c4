// Stores new keys or values into the pages of a cache.
#pragma once

#include "work.h"

// Copies some elements of each of a sequence's new tokens.
template <class Bits>
void append_part(const Append& call, const Sequence& own, Range lines) {
  constexpr Size kLinesAhead = 16;
  const Size page_size = call.sequences.page_size;
  for (Size done = 0, count = 0; done < own.count; done += count) {
    const Size page = own.pages[(own.start + done) / page_size];
    const Size slot = (own.start + done) % page_size;
    const Bits* from = static_cast<const Bits*>(call.tokens) + (own.first + done) * call.width;
    Bits* to = static_cast<Bits*>(call.pages) + page * call.page_stride + slot * call.time_stride;
    count = std::min(own.count - done, page_size - slot);
    for (Size i = 0; call.line_stride == 1 && i < count; ++i) {
      std::copy_n(from + i * call.width + lines.begin, lines.size(),
                  to + i * call.time_stride + lines.begin);
    }
    for (Size line = lines.begin; call.line_stride != 1 && line < lines.end; ++line) {
      prefetch(address_of(to, (line + kLinesAhead) * call.line_stride));
      for (Size i = 0; i < count; ++i) {
        to[line * call.line_stride + i * call.time_stride] = from[i * call.width + line];
      }
    }
  }
}

template <class Bits>
void append_as(const Append& call, const Threads& threads) {
  const Sequence *first = call.sequences.data, *end = first + call.sequences.count;
  // Lines that are far apart lie in different pages of memory, each slower to find than a token.
  Size work = 0;
  for (const Sequence* own = first; own < end; ++own) {
    work += call.line_stride == 1 ? own->count : 4 * own->count + (own->count > 0 ? 100 : 0);
  }
  in_ranges(threads, call.width, work, [&](Range lines) {
    for (const Sequence* own = first; own < end; ++own) append_part<Bits>(call, *own, lines);
  });
}

inline void append(const Append& call, const Threads& threads) {
  (call.element_bytes == 4 ? append_as<std::uint32_t> : append_as<std::uint16_t>)(call, threads);
}
