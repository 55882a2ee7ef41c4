// Elementwise functions, with the NaN, the infinities and the tails of the ops' own bodies.
#pragma once

#include "vectors.h"

// e^x for x <= 0, to 2 units in the last place. It is 0 where that would be subnormal.
INLINE Floats exp_of_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // leaves a sum's low bits as a biased exponent
  const Floats shifted = x * 1.44269504F + kRounder, whole = shifted - kRounder;
  const Floats r = x - whole * 0.693359375F + whole * 2.12194440e-4F;  // ln 2, in two parts
  Floats series = splat(1.F / 5040);
  UNROLL for (const float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F}) {
    series = series * r + term;
  }
  return x < -87.3F ? Floats{} : series * bits_as<Floats>(bits_as<Words>(shifted) << 23);
}

INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(-magnitude(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

// The normal distribution function, by the fit that _tuned/elementwise.py describes.
INLINE Floats normal_gate(Floats x) {
  const Floats t = 1 / (1 + 0.35F * magnitude(x));
  Floats tail = splat(-0.0291459799F);
  UNROLL for (const float term : {0.143971949F, -0.255714791F, 0.159174792F, -0.0231102817F,
                                  0.105508197F, 0.119832818F, 0.139861877F, 0.139621404F}) {
    tail = tail * t + term;
  }
  tail = tail * t * exp_of_negative(-0.5F * x * x);
  return x < 0 ? tail : 1 - tail;
}

INLINE Floats relu(Floats x) { return x <= 0 ? Floats{} : x; }
INLINE Floats silu(Floats x) { return x * sigmoid(x); }
INLINE Floats gelu(Floats x) { return x * normal_gate(x); }
INLINE Floats gelu_tanh(Floats x) { return x * sigmoid(x * (1.59576912F + 0.0713548163F * x * x)); }
