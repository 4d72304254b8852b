// A weight, laid out as `QuantizedMatrix` says, and its rows as float32.
#pragma once

#include <numeric>

#include "elements.h"

namespace specjax {

// In the order of `SCHEMES` in matmul.py.
enum class Scheme { DENSE, INT8, INT8_ASYM, FP8, INT4, INT4_F32, MXFP4, NVFP4 };

// A task multiplies by two bands of neighbouring rows. In a gated matmul, one is from each half.
constexpr int BAND = 16;
constexpr int TASK_ROWS = 2 * BAND;

struct Band {
  int64_t first;
  int rows;  // up to BAND
};

struct Matrix {
  Scheme scheme;
  Elements weights;  // the type counts only in a dense one
  int64_t rows;
  int64_t inputs;
  int64_t row_bytes;
  int64_t groups;
  const void* scales;
  const void* zeros;
  const float* global_scales;

  int bits() const { return scheme >= Scheme::INT4 ? 4 : 8; }

  int span() const { return std::gcd<int64_t>(inputs, 128); }

  const char* row(int64_t index) const { return static_cast<const char*>(weights.data) + index * row_bytes; }

  // The scales or zeros of one group, for `count` neighbouring rows.
  INLINE Floats scales_of(int64_t group, int64_t row, int64_t count) const {
    int64_t index = group * rows + row;
    void* data = const_cast<void*>(scales);
    switch (scheme) {
      case Scheme::INT4:
        return Elements{data, Type::FLOAT16}.read(index, count);
      case Scheme::MXFP4:
        return Floats((widened(load_first<Codes>(static_cast<char*>(data) + index, count)) & 0xff) << 23);
      case Scheme::NVFP4:
        return Elements{data, Type::FLOAT8}.read(index, count) * load_first<Floats>(global_scales + row, 4 * count);
      default:
        return Elements{data, Type::FLOAT32}.read(index, count);
    }
  }

  INLINE Ints zeros_of(int64_t group, int64_t row, int64_t count) const {
    if (!zeros) return Ints{};
    int64_t index = group * rows + row;
    if (scheme == Scheme::INT4)
      return Ints(widened(load_first<Shorts>(static_cast<const uint16_t*>(zeros) + index, 2 * count)));
    Ints values = widened(load_first<Codes>(static_cast<const char*>(zeros) + index, count));
    return scheme == Scheme::INT4_F32 ? values & 0xff : values;
  }

  // A band's scales lie far apart, where the processor does not look ahead by itself.
  INLINE void prefetch_group(int64_t group, int64_t row) const {
    int64_t index = group * rows + row;
    int scale_bytes = scheme == Scheme::INT4 ? 2 : scheme >= Scheme::MXFP4 ? 1 : 4;
    prefetch(static_cast<const char*>(scales) + index * scale_bytes);
    if (zeros) prefetch(static_cast<const char*>(zeros) + index * (scheme == Scheme::INT4 ? 2 : 1));
  }
};

// What a band's codes are multiplied by, and what is taken from them first, by group and then by row.
struct Factors {
  float scales[BAND];
  float zeros[BAND];
};

inline void read_factors(const Matrix& matrix, Band band, float unit, Factors* factors) {
  for (int64_t group = 0; group < matrix.groups; group++) {
    matrix.prefetch_group(group, band.first + 4 * BAND);
    for (int row = 0; row < band.rows; row += LANES) {
      store(factors[group].scales + row, unit * matrix.scales_of(group, band.first + row, band.rows - row));
      store(factors[group].zeros + row, to_floats(matrix.zeros_of(group, band.first + row, band.rows - row)));
    }
  }
}

// The kinds of codes. `values` takes them from the highest bits of each word, and gives them in units of UNIT. A small
// float becomes a float16 by a shift that keeps its sign.
struct Int8Codes {
  static constexpr int BITS = 8;
  static constexpr float UNIT = 1;
  static constexpr bool IS_INTEGER = true;
  static INLINE Floats values(Shorts high) { return to_floats(Ints(widened(high) << 16) >> 24); }
};

struct Float8Codes {
  static constexpr int BITS = 8;
  static constexpr float UNIT = FLOAT8_UNIT;
  static constexpr bool IS_INTEGER = false;
  static INLINE Floats values(Shorts high) { return float8_units(high); }
};

struct Int4Codes {
  static constexpr int BITS = 4;
  static constexpr float UNIT = 1;
  static constexpr bool IS_INTEGER = true;
  static INLINE Floats values(Shorts high) { return to_floats(Ints(widened(high) >> 12)); }
};

struct Float4Codes {
  static constexpr int BITS = 4;
  static constexpr float UNIT = 16384;
  static constexpr bool IS_INTEGER = false;
  static INLINE Floats values(Shorts high) { return from_float16(Shorts(SignedShorts(high) >> 3) & 0x8e00); }
};

// Widths that do not fill vectors go one code at a time. Their words may be single bytes.
template <class Kind>
void unpack_slowly(const Matrix& matrix, const char* codes, const Factors* factors, int row, float* out) {
  int word_bytes = matrix.row_bytes % 2 ? 1 : 2;
  int span = matrix.span();
  int run = span * Kind::BITS / (8 * word_bytes);
  for (int64_t input = 0; input < matrix.inputs; input++) {
    Shorts word = load_first<Shorts>(codes + (input / span * run + input % run) * word_bytes, word_bytes);
    float value = Kind::values(word << (16 - Kind::BITS * int(input % span / run + 1)))[0];
    const Factors& group = factors[input / (matrix.inputs / matrix.groups)];
    out[input] = (value - group.zeros[row]) * group.scales[row];
  }
}

// An input's group is its number, shifted right by `group_bits`.
template <class Kind, int SPAN>
void unpack_spans(const Matrix& matrix, const char* codes, const Factors* factors, int row, float* out) {
  constexpr int RUN = SPAN * Kind::BITS / 16;
  const int64_t inputs = matrix.inputs;
  const int group_bits = matrix.groups == 1 ? 62 : __builtin_ctzll(inputs / matrix.groups);
  for (int64_t first = 0; first < inputs; first += SPAN, codes += 2 * RUN) {
    UNROLL
    for (int line = 0; line < 2 * RUN; line += CACHE_LINE) prefetch(codes + line + 4096);
    UNROLL
    for (int word = 0; word < RUN; word += LANES) {
      const Shorts words = load<Shorts>(codes + 2 * word);
      UNROLL
      for (int run = 0; run < 16 / Kind::BITS; run++) {
        const int64_t input = first + run * RUN + word;
        const Factors& group = factors[input >> group_bits];
        const Floats values = Kind::values(words << (16 - Kind::BITS * (run + 1)));
        store(out + input, (Kind::IS_INTEGER ? values - group.zeros[row] : values) * group.scales[row]);
      }
    }
  }
}

// Writes one row of a band as float32.
struct Unpacker {
  decltype(&unpack_slowly<Int8Codes>) unpack;
  float unit;
};

template <class Kind, int SPAN = 128>
Unpacker unpacker_as(const Matrix& matrix) {
  const int64_t size = matrix.inputs / matrix.groups;
  if constexpr (SPAN * Kind::BITS / 16 >= LANES) {
    if (matrix.span() < SPAN) return unpacker_as<Kind, SPAN / 2>(matrix);
    if (matrix.groups == 1 || (size >= LANES && (size & (size - 1)) == 0))
      return {unpack_spans<Kind, SPAN>, Kind::UNIT};
  }
  return {unpack_slowly<Kind>, Kind::UNIT};
}

inline Unpacker unpacker_of(const Matrix& matrix) {
  if (matrix.scheme == Scheme::FP8) return unpacker_as<Float8Codes>(matrix);
  if (matrix.bits() == 8) return unpacker_as<Int8Codes>(matrix);
  return matrix.scheme >= Scheme::MXFP4 ? unpacker_as<Float4Codes>(matrix) : unpacker_as<Int4Codes>(matrix);
}

// A task's results, for one token.
struct alignas(CACHE_LINE) Sums {
  float values[TASK_ROWS];
};

}  // namespace specjax
