// The kernels for one instruction set. setup.py builds this file once for each.
#include "appending.h"
#include "attention.h"
#include "convolution.h"
#include "quantized.h"
#include "rows.h"
#include "winograd.h"

extern "C" __attribute__((visibility("default"))) const Kernels* maxjax_kernels() {
  static constexpr Kernels kKernels{
      convolve, convolve_by_squares, multiply_quantized, attend, append, normalize, max_pool};
  return &kKernels;
}
