// Tokens times a band of rows, in float32. Each lane sums its inputs in order and the lanes are added last, so a
// result does not depend on the tile that it falls in.
#pragma once

#include "matrix.h"

namespace specjax {

constexpr int TILE_ROWS = 4;
constexpr int TILE_TOKENS = LANES == 8 ? 2 : 4;  // AVX2 has half the registers

// The ways to read weights and tokens. A step takes STEP inputs.
template <Type WEIGHT>
struct AsFloats {
  static constexpr int STEP = LANES;
  static constexpr int WEIGHT_BYTES = size_of(WEIGHT);
  using Vector = Floats;

  static INLINE Floats weights(const char* row, int64_t count) {
    return Elements{const_cast<char*>(row), WEIGHT}.read(0, count);
  }
  static INLINE Floats add(Floats sum, Floats w, Floats x) { return fma(w, x, sum); }
};

#ifdef HAS_BFLOAT16_DOT
struct AsPairs {
  static constexpr int STEP = 2 * LANES;
  static constexpr int WEIGHT_BYTES = 2;
  using Vector = Words;

  static INLINE Words weights(const char* row, int64_t count) { return load_first<Words>(row, 2 * count); }
  static INLINE Floats add(Floats sum, Words w, Words x) { return dot_pairs(sum, w, x); }
};
#endif

struct FloatTile {
  const char* rows[TILE_ROWS];
  int64_t inputs;
  const char* ahead;  // the next tile's rows, to be fetched meanwhile
};

// Each token is a whole number of vectors, filled up with zeros.
template <class Form, int TOKENS>
void multiply_tile(const FloatTile& tile, const char* tokens, int64_t token_bytes, Sums* sums, int column) {
  using Vector = typename Form::Vector;
  constexpr int STEP_BYTES = Form::STEP * Form::WEIGHT_BYTES;
  Floats partial[TOKENS][TILE_ROWS] = {};

  auto add = [&](int64_t step, int64_t count) INLINED {
    Vector weights[TILE_ROWS];
    UNROLL
    for (int row = 0; row < TILE_ROWS; row++)
      weights[row] = in_register(Form::weights(tile.rows[row] + step * STEP_BYTES, count));
    UNROLL
    for (int token = 0; token < TOKENS; token++) {
      Vector x = in_register(load<Vector>(tokens + token * token_bytes + step * VECTOR_BYTES));
      UNROLL
      for (int row = 0; row < TILE_ROWS; row++) partial[token][row] = Form::add(partial[token][row], weights[row], x);
    }
  };

  int64_t steps = tile.inputs / Form::STEP;
  if (tile.ahead) {
    for (int64_t step = 0; step < steps; step++) {
      UNROLL
      for (int line = 0; line < TILE_ROWS * STEP_BYTES; line += CACHE_LINE)
        prefetch(tile.ahead + step * TILE_ROWS * STEP_BYTES + line);
      add(step, Form::STEP);
    }
  } else {
    for (int64_t step = 0; step < steps; step++) add(step, Form::STEP);
  }
  if (tile.inputs % Form::STEP) add(steps, tile.inputs % Form::STEP);

  UNROLL
  for (int token = 0; token < TOKENS; token++) {
    UNROLL
    for (int row = 0; row < TILE_ROWS; row++) sums[token].values[column + row] = total(partial[token][row]);
  }
}

template <class Form, int TOKENS = TILE_TOKENS>
void multiply_tokens(FloatTile tile, const char* tokens, int64_t token_bytes, int count, Sums* sums, int column) {
  for (; count >= TOKENS; count -= TOKENS) {
    multiply_tile<Form, TOKENS>(tile, tokens, token_bytes, sums, column);
    tile.ahead = nullptr;
    tokens += TOKENS * token_bytes;
    sums += TOKENS;
  }
  if constexpr (TOKENS > 1) multiply_tokens<Form, TOKENS / 2>(tile, tokens, token_bytes, count, sums, column);
}

class FloatProduct {
 public:
  FloatProduct(const Matrix& matrix, Type tokens) : matrix_(matrix) {
#ifdef HAS_BFLOAT16_DOT
    if (matrix.scheme == Scheme::DENSE && matrix.weights.type == Type::BFLOAT16 && tokens == Type::BFLOAT16)
      operand_ = tokens;
#endif
    token_bytes = round_up(matrix.inputs * size_of(operand_), CACHE_LINE);
  }

  int64_t token_bytes;

  // `x` is followed by zeros up to a multiple of 32.
  void encode(const float* x, char* tokens, int64_t index, int64_t) const {
    Elements out{tokens + index * token_bytes, operand_};
    for (int64_t input = 0; input < token_bytes / size_of(operand_); input += LANES)
      out.write(input, LANES, load<Floats>(x + input));
  }

  void multiply(const Band (&bands)[2], const char* tokens, int count, Sums* sums) const {
    for (int half = 0; half < 2; half++) {
      if (matrix_.scheme == Scheme::DENSE)
        multiply_dense(bands[half], tokens, count, sums, half * BAND);
      else
        multiply_unpacked(bands[half], tokens, count, sums, half * BAND);
    }
  }

 private:
  void multiply_dense(Band band, const char* tokens, int count, Sums* sums, int column) const {
    auto multiply = multiply_tokens<AsFloats<Type::FLOAT32>>;
    if (matrix_.weights.type == Type::BFLOAT16) multiply = multiply_tokens<AsFloats<Type::BFLOAT16>>;
    if (matrix_.weights.type == Type::FLOAT16) multiply = multiply_tokens<AsFloats<Type::FLOAT16>>;
#ifdef HAS_BFLOAT16_DOT
    if (operand_ == Type::BFLOAT16) multiply = multiply_tokens<AsPairs>;
#endif
    for (int first = 0; first < band.rows; first += TILE_ROWS) {
      FloatTile tile{{}, matrix_.inputs, matrix_.row(band.first + first + TILE_ROWS)};
      for (int row = 0; row < TILE_ROWS; row++)
        tile.rows[row] = matrix_.row(band.first + std::min(first + row, band.rows - 1));
      multiply(tile, tokens, token_bytes, count, sums, column + first);
    }
  }

  void multiply_unpacked(Band band, const char* tokens, int count, Sums* sums, int column) const {
    static thread_local Scratch factor_scratch, row_scratch;
    int64_t stride = round_up(matrix_.inputs, LANES) + LANES;
    Factors* factors = factor_scratch.room<Factors>(matrix_.groups);
    float* rows = row_scratch.room<float>(TILE_ROWS * stride);
    const Unpacker unpacker = unpacker_of(matrix_);
    read_factors(matrix_, band, unpacker.unit, factors);
    for (int first = 0; first < band.rows; first += TILE_ROWS) {
      FloatTile tile{{}, matrix_.inputs, nullptr};
      for (int row = 0; row < TILE_ROWS; row++) {
        const int index = std::min(first + row, band.rows - 1);
        unpacker.unpack(matrix_, matrix_.row(band.first + index), factors, index, rows + row * stride);
        tile.rows[row] = reinterpret_cast<const char*>(rows + row * stride);
      }
      multiply_tokens<AsFloats<Type::FLOAT32>>(tile, tokens, token_bytes, count, sums, column + first);
    }
  }

  const Matrix& matrix_;
  Type operand_ = Type::FLOAT32;
};

}  // namespace specjax
