// The compiler's vector types, at the width of the instruction set that this is built for.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "calls.h"

#define INLINE inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__  // an unrolled tile with all of its checks takes minutes to compile
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

#if defined(__AVX512F__) || defined(MAXJAX_WIDE)  // the second lets any CPU test the wide tiles
constexpr int kLanes = 16, kSumRegisters = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kSumRegisters = 12;
#else
constexpr int kLanes = 4, kSumRegisters = 24;
#endif
constexpr int kPanelVectors = kPanel / kLanes;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Pairs = std::int16_t __attribute__((vector_size(4 * kLanes)));  // two to a lane
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector>
INLINE void store(void* to, Vector x) {
  std::memcpy(to, &x, sizeof x);
}

template <class To, class From>
INLINE To bits_as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&x);
}

// An address as a number, which may lie outside any array.
template <class T>
INLINE std::uintptr_t address_of(const T* array, Size index = 0) {
  return bits_as<std::uintptr_t>(array) + index * sizeof(T);
}

INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(bits_as<const void*>(address), 0, 2);
}

// A line that the other core has read must be taken from it before a store, which would wait.
INLINE void prefetch_to_write(std::uintptr_t address) {
  __builtin_prefetch(bits_as<const void*>(address), 1);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return bits_as<Floats>(bits_as<Ints>(x) & 0x7fffffff); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// These two touch only `count` floats, where that is fewer than a vector has.
INLINE Floats load_up_to(const float* from, Size count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Floats x = splat(fill);
  for (Size i = 0; i < count; ++i) x[i] = from[i];
  return x;
}

INLINE void store_up_to(float* to, Size count, Floats x) {
  if (count >= kLanes) return store(to, x);
  for (Size i = 0; i < count; ++i) to[i] = x[i];
}

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
INLINE Ints lane_numbers(std::integer_sequence<int, kLane...> /*lanes*/) {
  return Ints{kLane...};
}
INLINE Ints lane_numbers() { return lane_numbers(EachLane{}); }

template <int kDistance, class Vector, int... kLane>
INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
}

template <int kDistance = kLanes / 2, class Vector, class Combine>
INLINE auto fold_lanes(Vector x, Combine combine) {
  x = combine(x, swap_lanes<kDistance>(x, EachLane{}));
  if constexpr (kDistance == 1) {
    return x[0];
  } else {
    return fold_lanes<kDistance / 2>(x, combine);
  }
}

template <class Vector>
INLINE auto sum_of(Vector x) {
  return fold_lanes(x, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
INLINE auto largest_of(Vector x) {
  return fold_lanes(x, [](Vector a, Vector b) { return a > b ? a : b; });
}

inline bool are_finite(const float* x, Size count) {
  Ints marks{};  // the top bit is set by an exponent of all ones
  for (Size i = 0; i < count; i += kLanes) {
    marks |= bits_as<Ints>(bits_as<Words>(magnitude(load_up_to(x + i, count - i))) + 0x800000);
  }
  return fold_lanes(marks, [](Ints a, Ints b) { return a | b; }) >= 0;
}

// Swaps the off-diagonal blocks of `kSide` lanes between two rows.
template <int kSide, int... kLane>
INLINE void swap_blocks(Floats& a, Floats& b, std::integer_sequence<int, kLane...> /*lanes*/) {
  const Floats top =
      __builtin_shufflevector(a, b, (kLane & kSide ? kLanes + kLane - kSide : kLane)...);
  b = __builtin_shufflevector(a, b, (kLane & kSide ? kLanes + kLane : kLane + kSide)...);
  a = top;
}

template <int kSide = kLanes / 2>
INLINE void transpose(Floats (&rows)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if ((i & kSide) == 0) swap_blocks<kSide>(rows[i], rows[i | kSide], EachLane{});
  }
  if constexpr (kSide > 1) transpose<kSide / 2>(rows);
}

INLINE Floats from_bfloat16(Halves x) {
  return bits_as<Floats>(__builtin_convertvector(x, Words) << 16);
}

INLINE Floats from_float16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(x));
#elif defined(__F16C__) && !defined(MAXJAX_WIDE)
  return _mm256_cvtph_ps(bits_as<__m128i>(x));
#else
  // Subnormal numbers go through an integer, since XLA has the processor flush them to zero.
  const Ints word = __builtin_convertvector(x, Ints), size = word & 0x7fff;
  const Ints usual = (size << 13) + (size >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  const Ints tiny = bits_as<Ints>(to_floats(size) * 0x1p-24F);
  return bits_as<Floats>((size < 0x400 ? tiny : usual) | (word >> 15 << 31));
#endif
}

// Without its instruction, a loop of the function below is long: unrolled, it takes GCC minutes.
#if defined(__AVX2__) && !defined(MAXJAX_WIDE)
#define UNROLL_PAIRS UNROLL
#else
#define UNROLL_PAIRS _Pragma("GCC unroll 2")
#endif

// Adds to each lane of `sums` the two products of its 16-bit halves in `a` and `b`.
INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return bits_as<Ints>(
      _mm512_dpwssd_epi32(bits_as<__m512i>(sums), bits_as<__m512i>(a), bits_as<__m512i>(b)));
#elif defined(__AVX512BW__)
  sums += bits_as<Ints>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
  asm("" : "+v"(sums));  // or the compiler regroups the sums, and runs out of registers
  return sums;
#elif defined(__AVX2__) && !defined(MAXJAX_WIDE)
  sums += bits_as<Ints>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
  asm("" : "+x"(sums));
  return sums;
#else
  const auto low = [](Ints x) { return bits_as<Ints>(bits_as<Words>(x) << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}
