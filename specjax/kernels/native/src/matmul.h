// Norm, multiply, add the bias, gate, add the residual: `matmul` in kernels/matmul/fused.py.
#pragma once

#include "float_product.h"
#include "integer_product.h"
#include "norm.h"
#include "threads.h"

namespace specjax {

// In the order of `GATES` in matmul.py.
enum class Gate { NONE, SILU, GELU_TANH };

// Parts that are left out are null.
struct Matmul {
  Elements x;
  int64_t tokens;
  Matrix matrix;
  int64_t first_row;  // of those in the matrix that are used
  int64_t outputs;
  bool in_integers;
  Norm norm;
  Elements bias;
  int64_t bias_stride;  // zero if the tokens share it
  Gate gate;
  Elements residual;
  Elements out;
};

INLINE Floats activate(Gate gate, Floats x) {
  Floats argument = gate == Gate::SILU ? x : x * 1.59576912f * (1 + 0.044715f * x * x);
  return x / (1 + exp2(argument * -LOG2_E));
}

// Writes `count` of a token's outputs, from `first` on.
inline void finish(const Matmul& op, int64_t token, int64_t first, int count, const Sums& sums) {
  for (int lane = 0; lane < count; lane += LANES) {
    int64_t bias = token * op.bias_stride + first + lane;
    int64_t place = token * op.outputs + first + lane;
    Floats y = load<Floats>(sums.values + lane);
    if (op.bias) y += op.bias.read(bias, count - lane);
    if (op.gate != Gate::NONE) {
      Floats second = load<Floats>(sums.values + BAND + lane);
      if (op.bias) second += op.bias.read(bias + op.outputs, count - lane);
      y = activate(op.gate, y) * second;
    }
    if (op.residual) y += op.residual.read(place, count - lane);
    op.out.write(place, count - lane, y);
  }
}

constexpr int MOST_TOKENS = 128;            // in a batch: those that share one reading of the weights
constexpr int64_t BATCH_BYTES = 384 << 10;  // so that a batch stays in a core's cache

// Tokens of zeros, which is what padding and dead nodes are, get their results here. The others are listed.
inline int64_t list_tokens(const Matmul& op, int64_t* list) {
  const int64_t bytes = op.matrix.inputs * size_of(op.x.type);
  int64_t count = 0;
  for (int64_t token = 0; token < op.tokens; token++) {
    const char* x = op.x.address(token * op.matrix.inputs);
    if (x[0] != 0 || std::memcmp(x, x + 1, bytes - 1) != 0) {
      list[count++] = token;
      continue;
    }
    for (int64_t first = 0; first < op.outputs; first += BAND) {
      finish(op, token, first, std::min<int64_t>(BAND, op.outputs - first), Sums{});
    }
  }
  return count;
}

template <class Product>
void multiply_batch(const Matmul& op, const Product& product, const int64_t* tokens, int count) {
  static thread_local Scratch scratch;
  char* encoded = scratch.room<char>(count * product.token_bytes);
  const int64_t inputs = op.matrix.inputs;
  Threads::shared().each(count, 4 * count * inputs, [&](int64_t index) {
    product.encode(normed(op.x.from(tokens[index] * inputs), inputs, op.norm), encoded, index, count);
  });

  const bool is_gated = op.gate != Gate::NONE;
  const int task_outputs = is_gated ? BAND : TASK_ROWS;
  Threads::shared().each(ceil_div(op.outputs, task_outputs), count * inputs * op.outputs, [&](int64_t task) {
    const int64_t first = task * task_outputs;
    const int outputs = std::min<int64_t>(task_outputs, op.outputs - first);
    const Band band{op.first_row + first, std::min(outputs, BAND)};
    const Band second =
        is_gated ? Band{band.first + op.outputs, outputs} : Band{band.first + BAND, outputs - band.rows};
    Sums sums[MOST_TOKENS];
    product.multiply({band, second}, encoded, count, sums);
    for (int index = 0; index < count; index++) finish(op, tokens[index], first, outputs, sums[index]);
  });
}

template <class Product>
void multiply_with(const Matmul& op, const Product& product) {
  static thread_local Scratch scratch;
  int64_t* tokens = scratch.room<int64_t>(op.tokens);
  const int64_t count = list_tokens(op, tokens);
  if (count == 0) return;
  const int64_t most = std::clamp<int64_t>(BATCH_BYTES / product.token_bytes / 8 * 8, 32, MOST_TOKENS);
  const int64_t batch = round_up(ceil_div(count, ceil_div(count, most)), 8);
  for (int64_t start = 0; start < count; start += batch) {
    multiply_batch(op, product, tokens + start, std::min(batch, count - start));
  }
}

inline void matmul(const Matmul& op) {
  if (op.in_integers)
    multiply_with(op, IntegerProduct(op.matrix));
  else
    multiply_with(op, FloatProduct(op.matrix, op.x.type));
}

}  // namespace specjax
