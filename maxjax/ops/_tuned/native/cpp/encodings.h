// Reads GGML's blocks, for a vector of outputs at once.
//
// A record holds one block of each of a panel's outputs: first each float16 factor of them all,
// and then each word of their other bytes. So a lane of a vector sees its own block's bytes.
//
// Each format gives the 32 codes of a group as 16 pairs. Pair j holds the elements e and e + 2,
// where e is j / 2 * 4 + j % 2, since those are 16 bits apart in a word of bytes.
#pragma once

#include "vectors.h"

constexpr int kPairs = kGroup / 2;
constexpr int first_of_pair(int j) { return j / 2 * 4 + j % 2; }

// A vector's lanes of a record, and which of the block's groups is read.
template <int kHalves>
struct Record {
  const char* data;
  int lane;
  unsigned group;
  [[nodiscard]] INLINE Floats half(int i) const {
    return from_float16(load<Halves>(data + 2 * (i * kPanel + lane)));
  }
  [[nodiscard]] INLINE Words word(Size i) const {
    return load<Words>(data + 2 * kHalves * kPanel + 4 * (i * kPanel + lane));
  }
  // Returns some bits of each of the 4 bytes that pair j is among.
  [[nodiscard]] INLINE Words bytes(Size first, int j, unsigned shift, unsigned mask) const {
    return word(first + j / 2) >> (Words{} + shift) & mask * 0x1010101U;
  }
  [[nodiscard]] INLINE Words nibbles(int first, int j) const {
    using Unsigned = std::uint16_t __attribute__((vector_size(sizeof(Words))));
    const auto pairs = bits_as<Unsigned>(word(first + j % 8 / 2));
    const int shift = j / 8 * 4 + j % 2 * 8;
    return bits_as<Words>(shift == 12 ? pairs >> 12 : pairs >> shift & 15);
  }
};

// Returns pair j, from the 4 unsigned bytes that it shares with another.
INLINE Words pair_of(Words bytes, int j) {
  return j % 2 != 0 ? bits_as<Words>(bits_as<Pairs>(bytes) >> 8) : bytes & 0xff00ff;
}

// A weight is `scale * (code - kZero) + minimum`. A group has `kParts` scales.
template <Encoding kEncoding, int kHalfCount, int kZeroCode, int kPartCount = 1>
struct Format {
  static constexpr int kGroups = kBlockSizes[int(kEncoding)].inputs / kGroup;
  static constexpr Size kRecordBytes = kBlockSizes[int(kEncoding)].bytes * kPanel;
  static constexpr int kZero = kZeroCode, kParts = kPartCount;
  static constexpr bool kHasMinimum = kHalfCount == 2;
  // So many tiles read the blocks for themselves at less cost than that of one expanded copy.
  static constexpr int kDirectTiles = 3;
  using View = Record<kHalfCount>;
  static INLINE Floats scale(const View& x, int /*part*/) { return x.half(0); }
  static INLINE Floats minimum(const View& x) { return x.half(1); }
};

template <Encoding kEncoding, int kHalves, int kZero>
struct FourBits : Format<kEncoding, kHalves, kZero> {
  static INLINE Words codes(const Record<kHalves>& x, int j) { return x.nibbles(0, j); }
};

// The first word has the fifth bit of each code.
template <Encoding kEncoding, int kHalves, int kZero>
struct FiveBits : Format<kEncoding, kHalves, kZero> {
  static constexpr int kDirectTiles = 1;
  static INLINE Words codes(const Record<kHalves>& x, int j) {
    const Words bits = x.word(0) >> (j / 8 * 16), paired = (bits & 0xffff) | bits >> 2 << 16;
    return x.nibbles(1, j) | (paired >> first_of_pair(j % 8) & 0x10001) << 4;
  }
};

struct EightBits : Format<Encoding::kQ8_0, 1, 0> {
  static INLINE Words codes(const View& x, int j) {
    return bits_as<Words>(bits_as<Pairs>(x.word(j / 2) << (j % 2 != 0 ? 0 : 8)) >> 8);
  }
};

// Three words hold a 6-bit scale and a 6-bit minimum for each of 8 groups.
template <Encoding kEncoding, bool kHasFifthBit>
struct SixBitFactors : Format<kEncoding, 2, 0> {
  static constexpr int kDirectTiles = kHasFifthBit ? 1 : 2;
  static INLINE Floats factor(const Record<2>& x, int which) {
    const unsigned shift = x.group % 4 * 8;
    const Words own = x.word(which) >> shift;
    const Words late = (x.word(2) >> (shift + 4 * which) & 15) | (own >> 2 & 48);
    return x.half(which) * to_floats(bits_as<Ints>(x.group < 4 ? own & 63 : late));
  }
  static INLINE Floats scale(const Record<2>& x, int /*part*/) { return factor(x, 0); }
  static INLINE Floats minimum(const Record<2>& x) { return -factor(x, 1); }
  static INLINE Words codes(const Record<2>& x, int j) {
    const Words low = x.bytes((kHasFifthBit ? 11 : 3) + x.group / 2 * 8, j, x.group % 2 * 4, 15);
    return pair_of(kHasFifthBit ? low | x.bytes(3, j, x.group, 1) << 4 : low, j);
  }
};

// 32 words of low nibbles, 16 of high pairs of bits, and 4 of signed scales.
struct SixBits : Format<Encoding::kQ6_K, 1, 32, 2> {
  static constexpr int kDirectTiles = 1;
  static INLINE Floats scale(const View& x, int part) {
    const unsigned byte = 2 * x.group + part;
    return x.half(0) * to_floats(bits_as<Ints>(x.word(48 + byte / 4) << (24 - byte % 4 * 8)) >> 24);
  }
  static INLINE Words codes(const View& x, int j) {
    const unsigned half = x.group / 4, quarter = x.group % 4;
    const Words low = x.bytes(16 * half + quarter % 2 * 8, j, quarter / 2 * 4, 15);
    return pair_of(low | x.bytes(32 + 8 * half, j, 2 * quarter, 3) << 4, j);
  }
};

// One group of any format after it has been read, which many rows then share. Its codes are signed.
template <int kPartCount, bool kWithMinimum>
struct Expanded {
  static constexpr int kGroups = 1, kZero = 0, kParts = kPartCount;
  static constexpr bool kHasMinimum = kWithMinimum;
  static constexpr Size kRecordBytes = (kPairs + kParts + int(kHasMinimum)) * 4 * kPanel;
  using View = Record<0>;
  static INLINE Words codes(const View& x, int j) { return x.word(j); }
  static INLINE Floats scale(const View& x, int part) {
    return bits_as<Floats>(x.word(kPairs + part));
  }
  static INLINE Floats minimum(const View& x) { return bits_as<Floats>(x.word(kPairs + kParts)); }

  template <class Source>
  static INLINE void write(const typename Source::View& x, char* record) {
    const auto at = [&](int i) { return record + 4 * (i * kPanel + x.lane); };
    UNROLL for (int j = 0; j < kPairs; ++j) {
      store(at(j), bits_as<Pairs>(Source::codes(x, j)) - std::int16_t{Source::kZero});
    }
    UNROLL for (int part = 0; part < kParts; ++part)
        store(at(kPairs + part), Source::scale(x, part));
    if constexpr (kHasMinimum) store(at(kPairs + kParts), Source::minimum(x));
  }
};

// Calls `function(format)` with the format of an encoding.
template <class Function>
void with_format(Encoding encoding, const Function& function) {
  switch (encoding) {
    case Encoding::kQ4_0:
      return function(FourBits<Encoding::kQ4_0, 1, 8>{});
    case Encoding::kQ4_1:
      return function(FourBits<Encoding::kQ4_1, 2, 0>{});
    case Encoding::kQ5_0:
      return function(FiveBits<Encoding::kQ5_0, 1, 16>{});
    case Encoding::kQ5_1:
      return function(FiveBits<Encoding::kQ5_1, 2, 0>{});
    case Encoding::kQ8_0:
      return function(EightBits{});
    case Encoding::kQ4_K:
      return function(SixBitFactors<Encoding::kQ4_K, false>{});
    case Encoding::kQ5_K:
      return function(SixBitFactors<Encoding::kQ5_K, true>{});
    case Encoding::kQ6_K:
      return function(SixBits{});
  }
}
