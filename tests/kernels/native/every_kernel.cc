// Runs each kernel on seeded numbers, and writes the results to stdout as float32. It needs no JAX, so it can be
// emulated.
#include <cstdio>
#include <random>
#include <vector>

#include "attention.h"
#include "cache_write.h"
#include "matmul.h"

using namespace specjax;

std::mt19937 generator;

// From -1 to 1. Any byte below 0x7f is a finite code or scale, in every format.
Elements numbers(Type type, int64_t count) {
  Elements array{std::malloc(4 * count), type};
  for (int64_t index = 0; index < count; index++) {
    if (size_of(type) == 1)
      *array.address(index) = generator() % 0x7f | (generator() & 0x80);
    else
      array.write(index, 1, splat(int(generator() % 257 - 128) / 128.0f));
  }
  return array;
}

void show(Elements array, int64_t count) {
  for (int64_t index = 0; index < count; index++) {
    float value = array.at(index);
    std::fwrite(&value, sizeof value, 1, stdout);
  }
}

void run_matmul(Scheme scheme, Type type, int inputs, int tokens) {
  const int rows = 2 * 37;
  const int groups = inputs / 32;
  std::vector<uint8_t> byte_scales(groups * rows, scheme == Scheme::MXFP4 ? 126 : 0x31);
  std::vector<uint16_t> zeros(groups * rows, 7);
  Matmul op{};
  op.x = numbers(type, tokens * inputs);
  op.tokens = tokens;
  Matrix& matrix = op.matrix;
  matrix.scheme = scheme;
  matrix.weights = numbers(scheme == Scheme::DENSE ? type : Type::INT8, rows * inputs);
  matrix.rows = rows;
  matrix.inputs = inputs;
  matrix.row_bytes = scheme == Scheme::DENSE ? inputs * size_of(type) : inputs * matrix.bits() / 8;
  matrix.groups = groups;
  matrix.scales = numbers(scheme == Scheme::INT4 ? Type::FLOAT16 : Type::FLOAT32, groups * rows).data;
  if (scheme >= Scheme::MXFP4) matrix.scales = byte_scales.data();
  if (scheme == Scheme::INT4 || scheme == Scheme::INT4_F32 || scheme == Scheme::INT8_ASYM) matrix.zeros = zeros.data();
  matrix.global_scales = static_cast<float*>(numbers(Type::FLOAT32, rows).data);
  op.in_integers = type != Type::FLOAT32 && (scheme == Scheme::INT8 || scheme == Scheme::INT4);
  op.outputs = rows / 2;
  op.bias = numbers(type, rows);
  op.gate = Gate::SILU;
  op.out = numbers(Type::FLOAT32, tokens * op.outputs);
  matmul(op);

  float size = 0;
  for (int index = 0; index < tokens * op.outputs; index++) size = std::max(size, std::abs(op.out.at(index)));
  for (int index = 0; index < tokens * op.outputs; index++) op.out.write(index, 1, op.out.read(index, 1) / size);
  show(op.out, tokens * op.outputs);
}

void run_attention(Type type, int dim) {
  const int32_t table[] = {2, 1}, prefix[] = {70}, extent[] = {3}, addresses[] = {70, 71, 72};
  const uint32_t mask[] = {1, 3, 5};
  const Elements pages = numbers(type, 3 * 2 * 2 * 64 * dim);
  const Elements queries = numbers(Type::FLOAT32, 3 * 6 * dim);
  const float* angles = static_cast<float*>(numbers(Type::FLOAT32, 2 * 3 * 7).data);
  const Norm norm{numbers(Type::FLOAT32, dim), 0.5, true};
  write_cache({numbers(Type::FLOAT32, 3 * 10 * dim),
               3,
               6,
               2,
               dim,
               angles,
               angles + 3 * 7,
               7,
               norm,
               {},
               addresses,
               pages,
               3,
               64,
               queries});
  const Elements out = numbers(Type::FLOAT32, 3 * 6 * dim);
  attend({queries,          1,  3, 6,  dim, pages, {}, 3, 2, 64, table, 2, prefix, extent, mask, 1, 0.7f,
          numbers(type, 6), {}, 0, out});
  show(out, 3 * 6 * dim);
}

int main() {
  Threads::shared().set_count(3);
  for (Type type : {Type::FLOAT32, Type::BFLOAT16, Type::FLOAT16}) {
    for (int scheme = 0; scheme <= int(Scheme::NVFP4); scheme++) {
      for (int inputs : {96, 192, 256}) {
        for (int tokens : {1, 15}) run_matmul(Scheme(scheme), type, inputs, tokens);
      }
    }
    for (int dim : {22, 64}) run_attention(type, dim);
  }
}
