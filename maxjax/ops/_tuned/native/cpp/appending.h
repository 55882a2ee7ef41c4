// Stores new keys or values into a cache, whose last axis is the position.
#pragma once

#include "work.h"

template <class Bits>
void append_as(const Append& call, const Threads& threads) {
  constexpr Size kLinesAhead = 16;
  // Each line of the buffer is in a page of its own, and finding that takes longer than a token.
  in_ranges(threads, call.batch * call.width, 100 + 4 * call.length, [&](Range lines) {
    for (Size line = lines.begin; line < lines.end; ++line) {
      const Size sample = line / call.width, start = call.spans[2 * sample];
      const Size count =
          std::min({Size{call.spans[2 * sample + 1]}, call.length, call.capacity - start});
      if (start < 0 || count <= 0) continue;
      const Bits* from = static_cast<const Bits*>(call.tokens) + sample * call.length * call.width +
                         line % call.width;
      Bits* to = static_cast<Bits*>(call.buffer) + line * call.capacity + start;
      prefetch(address_of(to, kLinesAhead * call.capacity));
      for (Size i = 0; i < count; ++i) to[i] = from[i * call.width];
    }
  });
}

inline void append(const Append& call, const Threads& threads) {
  (call.element_bytes == 4 ? append_as<std::uint32_t> : append_as<std::uint16_t>)(call, threads);
}
