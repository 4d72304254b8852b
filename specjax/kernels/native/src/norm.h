// The RMS norm: `Norm` in kernels/norm.py.
#pragma once

#include <cmath>

#include "elements.h"

namespace specjax {

struct Norm {
  Elements weight;  // null if there is no norm
  float eps;
  bool zero_centered;
};

// `x` as float32 after the norm, rounded as its type would be. Zeros follow, up to a multiple of 32.
inline const float* normed(Elements x, int64_t size, const Norm& norm) {
  static thread_local Scratch scratch;
  float* wide = scratch.room<float>(round_up(size, 32));
  Floats squares{};
  for (int64_t at = 0; at < round_up(size, 32); at += LANES) {
    Floats value = x.read(at, size - at);
    squares = fma(value, value, squares);
    store(wide + at, value);
  }
  if (!norm.weight) return wide;

  float factor = 1 / std::sqrt(total(squares) / size + norm.eps);
  for (int64_t at = 0; at < size; at += LANES) {
    Floats weight = norm.weight.read(at, size - at) + float(norm.zero_centered);
    store(wide + at, rounded(load<Floats>(wide + at) * factor * weight, x.type));
  }
  return wide;
}

}  // namespace specjax
