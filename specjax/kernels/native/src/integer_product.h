// Tokens times int8 or int4 rows, in integers. A token is rounded to 8 bits, with a scale for each block of 32 inputs.
// A block's sum is exact, and the blocks are added in order.
//
// The codes are transposed as they are read, so that a lane is a row. A block then needs no sum across lanes, and a
// group's scales are one vector.
#pragma once

#include <cmath>

#include "matrix.h"

namespace specjax {

constexpr int BLOCK = 32;
constexpr int QUADS = BLOCK / 4;
constexpr int CHUNK_BLOCKS = 4;  // that are unpacked at a time: the longest span
constexpr int VECTORS = TASK_ROWS / LANES;

struct TokenBlock {
  int8_t codes[BLOCK];
  float scale;
  int32_t start;  // takes BYTE_OFFSET out of the sum
};

// A task's rows, over one block of inputs.
struct WeightBlock {
  Bytes quads[QUADS][VECTORS];
  Floats scales[VECTORS];
};

// Of each four words, the low bytes and then the high ones.
struct LowBytesFirst {
  static constexpr int of(int byte) { return (byte & ~7) | (byte & 3) << 1 | (byte >> 2 & 1); }
};

struct LowByteOfLane {
  static constexpr int of(int byte) { return byte & ~3; }
};

// Up to LANES neighbouring rows, read a chunk at a time. Meanwhile the rows that lie `ahead` further on are fetched.
template <int BITS, int SPAN>
class Strip {
 public:
  static constexpr int BLOCK_BYTES = BLOCK * BITS / 8;

  Strip() = default;

  Strip(const Matrix& matrix, int64_t row, int rows, int64_t ahead)
      : matrix_(&matrix), row_(row), rows_(rows), ahead_(ahead), group_blocks_(matrix.inputs / BLOCK / matrix.groups) {}

  // The scales of the next `blocks` blocks. Call it before `read_codes`.
  INLINE void read_groups(int blocks, Floats (&scales)[CHUNK_BLOCKS]) {
    UNROLL
    for (int block = 0; block < CHUNK_BLOCKS; block++) {
      if (block < blocks && left_-- == 0) next_group();
      scales[block] = scale_;
      shifts_[block] = shift_;
    }
  }

  // Calls `take(block, quad, codes)`, with the zeros taken off. Blocks from `blocks` on may be left out, or be
  // anything. Of the cache lines ahead, one in EVERY is fetched.
  template <int EVERY, class Take>
  INLINE void read_codes(int64_t first, int blocks, const Take& take) const {
    constexpr int RUN = SPAN * BITS / 16;
    const char* codes = matrix_->row(row_) + first * BLOCK_BYTES;
    const char* end = matrix_->row(matrix_->rows);
    const char* later = ahead(first);
    const int64_t stride = matrix_->row_bytes;
    const bool is_whole = rows_ == LANES && codes + (LANES - 1) * stride + CHUNK_BLOCKS * BLOCK_BYTES <= end;

    UNROLL
    for (int offset = 0; offset < CHUNK_BLOCKS * BLOCK_BYTES; offset += VECTOR_BYTES) {
      if (offset >= blocks * BLOCK_BYTES) return;
      const char* from = codes + offset;
      int64_t step = stride;
      Bytes edge[LANES];
      if (__builtin_expect(!is_whole, 0)) {
        copy_edge(from, edge);
        from = reinterpret_cast<const char*>(edge);
        step = VECTOR_BYTES;
      }
      Words tile[LANES];
      UNROLL
      for (int row = 0; row < LANES; row++) {
        Bytes bytes = load<Bytes>(from);
        from = in_register(from + step);
        tile[row] = Words(shuffled<LowBytesFirst>(bytes, bytes));
        if (row * VECTOR_BYTES % (EVERY * CACHE_LINE) == 0) prefetch(later + offset * LANES + row * VECTOR_BYTES);
      }
      transpose(tile);
      UNROLL
      for (int lane = 0; lane < LANES; lane++) {
        int word = (offset / 4 + lane) / 2 * 4;
        UNROLL
        for (int part = 0; part < 8 / BITS; part++) {
          int input = word / RUN * SPAN + (lane % 2 * 8 / BITS + part) * RUN + word % RUN;
          Bytes values = Bytes(BITS == 8 ? tile[lane] : tile[lane] >> 4 * part & 0x0f0f0f0f);
          take(input / BLOCK, input % BLOCK / 4, BITS == 8 ? values + BYTE_OFFSET : values + shifts_[input / BLOCK]);
        }
      }
    }
  }

  // The lines that `read_codes<2>` leaves out. Spread like this, fetches are under way all the time.
  INLINE void prefetch_rest(int64_t block) const {
    UNROLL
    for (int line = CACHE_LINE; line < LANES * BLOCK_BYTES; line += 2 * CACHE_LINE) prefetch(ahead(block) + line);
  }

 private:
  INLINE const char* ahead(int64_t block) const { return matrix_->row(row_ + ahead_) + block * LANES * BLOCK_BYTES; }

  INLINE void next_group() {
    int64_t index = group_++ * matrix_->rows + row_;
    left_ = group_blocks_ - 1;
    if constexpr (BITS == 8) {
      const float* scales = static_cast<const float*>(matrix_->scales) + index;
      prefetch(scales + 2 * ahead_);
      scale_ = load_first<Floats>(scales, 4 * rows_);
    } else {
      const uint16_t* scales = static_cast<const uint16_t*>(matrix_->scales) + index;
      const uint16_t* zeros = static_cast<const uint16_t*>(matrix_->zeros) + index;
      prefetch(scales + 2 * ahead_);
      prefetch(zeros + 2 * ahead_);
      scale_ = from_float16(load_first<Shorts>(scales, 2 * rows_));
      Bytes lanes = Bytes(widened(load_first<Shorts>(zeros, 2 * rows_)));
      shift_ = BYTE_OFFSET - shuffled<LowByteOfLane>(lanes, lanes);
    }
  }

  __attribute__((noinline)) void copy_edge(const char* from, Bytes* edge) const {
    for (int row = 0; row < LANES; row++, from += matrix_->row_bytes) {
      edge[row] = load_first<Bytes>(from, row < rows_ ? matrix_->row(matrix_->rows) - from : 0);
    }
  }

  const Matrix* matrix_;
  int64_t row_;
  int rows_;
  int64_t ahead_;
  int64_t group_blocks_;
  int64_t group_ = 0;  // the next one
  int64_t left_ = 0;   // blocks of the last one
  Floats scale_{};
  Bytes shift_{};
  Bytes shifts_[CHUNK_BLOCKS];
};

// Two vectors of rows by TOKENS tokens.
template <int TOKENS>
INLINE void add_block(const WeightBlock& weights, int vector, const TokenBlock* tokens, Sums* sums) {
  Ints dots[TOKENS][2];
  UNROLL
  for (int token = 0; token < TOKENS; token++)
    dots[token][0] = dots[token][1] = Ints{} + (BYTE_OFFSET ? tokens[token].start : 0);
  UNROLL_TWICE
  for (int quad = 0; quad < QUADS; quad++) {
    Bytes first = weights.quads[quad][vector];
    Bytes second = weights.quads[quad][vector + 1];
    UNROLL
    for (int token = 0; token < TOKENS; token++) {
      Ints x = Ints{} + load<int32_t>(tokens[token].codes + 4 * quad);
      dots[token][0] = dot_bytes(dots[token][0], first, x);
      dots[token][1] = dot_bytes(dots[token][1], second, x);
    }
  }
  UNROLL
  for (int token = 0; token < TOKENS; token++) {
    UNROLL
    for (int side = 0; side < 2; side++) {
      float* sum = sums[token].values + (vector + side) * LANES;
      store(sum,
            fma(to_floats(dots[token][side]), weights.scales[vector + side] * tokens[token].scale, load<Floats>(sum)));
    }
  }
}

template <int TOKENS = (LANES == 8 ? 4 : 8)>
INLINE void add_tiles(const WeightBlock& weights, const TokenBlock* tokens, int count, Sums* sums) {
  for (; count >= TOKENS; count -= TOKENS) {
    for (int vector = 0; vector < VECTORS; vector += 2) add_block<TOKENS>(weights, vector, tokens, sums);
    tokens += TOKENS;
    sums += TOKENS;
  }
  if constexpr (TOKENS > 1) add_tiles<TOKENS / 2>(weights, tokens, count, sums);
}

// One copy serves every layout.
__attribute__((noinline)) inline void add_tokens(const WeightBlock& weights, const TokenBlock* tokens, int count,
                                                 Sums* sums) {
  add_tiles(weights, tokens, count, sums);
}

template <int BITS, int SPAN>
Strip<BITS, SPAN> strip_of(const Matrix& matrix, const Band (&bands)[2], int vector) {
  const Band& band = bands[vector * LANES / BAND];
  int before = vector * LANES % BAND;
  int64_t to_next_task = bands[1].first == bands[0].first + BAND ? TASK_ROWS : BAND;
  return {matrix, band.first + before, std::clamp(band.rows - before, 0, LANES), to_next_task};
}

// The codes go straight from the registers into the sums.
template <int BITS, int SPAN>
void multiply_one(const Matrix& matrix, const Band (&bands)[2], const TokenBlock* token, int, Sums* sums) {
  const int64_t blocks = matrix.inputs / BLOCK;
  for (int vector = 0; vector < VECTORS; vector++) {
    auto strip = strip_of<BITS, SPAN>(matrix, bands, vector);
    Floats sum{};
    for (int64_t first = 0; first < blocks; first += CHUNK_BLOCKS) {
      const int length = std::min<int64_t>(CHUNK_BLOCKS, blocks - first);
      const TokenBlock* x = token + first;
      Floats scales[CHUNK_BLOCKS];
      strip.read_groups(length, scales);
      Ints dots[CHUNK_BLOCKS];
      UNROLL
      for (int block = 0; block < CHUNK_BLOCKS; block++) dots[block] = Ints{} + x[block].start;
      strip.template read_codes<1>(first, length, [&](int block, int quad, Bytes codes) INLINED {
        dots[block] = dot_bytes(dots[block], codes, Ints{} + load<int32_t>(x[block].codes + 4 * quad));
      });
      UNROLL
      for (int block = 0; block < CHUNK_BLOCKS; block++) {
        if (block < length) sum = fma(to_floats(dots[block]), scales[block] * x[block].scale, sum);
      }
    }
    store(sums->values + vector * LANES, sum);
  }
}

template <int BITS, int SPAN>
void multiply_many(const Matrix& matrix, const Band (&bands)[2], const TokenBlock* tokens, int count, Sums* sums) {
  const int64_t blocks = matrix.inputs / BLOCK;
  Strip<BITS, SPAN> strips[VECTORS];
  for (int vector = 0; vector < VECTORS; vector++) strips[vector] = strip_of<BITS, SPAN>(matrix, bands, vector);
  std::memset(sums, 0, count * sizeof(Sums));

  WeightBlock chunk[CHUNK_BLOCKS];
  for (int64_t first = 0; first < blocks; first += CHUNK_BLOCKS) {
    const int length = std::min<int64_t>(CHUNK_BLOCKS, blocks - first);
    NO_UNROLL
    for (int vector = 0; vector < VECTORS; vector++) {
      Floats scales[CHUNK_BLOCKS];
      strips[vector].read_groups(length, scales);
      UNROLL
      for (int block = 0; block < CHUNK_BLOCKS; block++) chunk[block].scales[vector] = scales[block];
      strips[vector].template read_codes<2>(
          first, length, [&](int block, int quad, Bytes codes) INLINED { chunk[block].quads[quad][vector] = codes; });
    }
    for (int block = 0; block < length; block++) {
      for (const auto& strip : strips) strip.prefetch_rest(first + block);
      add_tokens(chunk[block], tokens + (first + block) * count, count, sums);
    }
  }
}

class IntegerProduct {
 public:
  // `takes_integers` in matmul.py says which matrices it can take.
  explicit IntegerProduct(const Matrix& matrix) : matrix_(matrix) {
    // With room for a last chunk to be read whole.
    token_bytes = round_up(matrix.inputs / BLOCK, CHUNK_BLOCKS) * sizeof(TokenBlock);
    if (matrix.bits() == 8)
      choose<8>();
    else
      choose<4>();
  }

  int64_t token_bytes;

  // The `count` tokens' first blocks come first.
  void encode(const float* x, char* tokens, int64_t index, int64_t count) const {
    for (int64_t block = 0; block < matrix_.inputs / BLOCK; block++, x += BLOCK) {
      TokenBlock& out = reinterpret_cast<TokenBlock*>(tokens)[block * count + index];
      Floats sizes{};
      Floats poison{};  // NaN if any input is not finite
      for (int input = 0; input < BLOCK; input += LANES) {
        Floats value = load<Floats>(x + input);
        sizes = larger(sizes, larger(value, -value));
        poison += value * 0.0f;
      }
      float size = std::max(largest(sizes), 0x1p-100f);
      Ints sum{};
      for (int input = 0; input < BLOCK; input += LANES) {
        Ints codes = nearest(load<Floats>(x + input) * (127 / size));
        store(out.codes + input, __builtin_convertvector(codes, Codes));
        sum += widened(load<Codes>(out.codes + input));
      }
      out.scale = size / 127 + total(poison);
      out.start = -BYTE_OFFSET * total(sum);
    }
  }

  void multiply(const Band (&bands)[2], const char* tokens, int count, Sums* sums) const {
    (count == 1 ? one_ : many_)(matrix_, bands, reinterpret_cast<const TokenBlock*>(tokens), count, sums);
  }

 private:
  template <int BITS, int SPAN = 128>
  void choose() {
    one_ = multiply_one<BITS, SPAN>;
    many_ = multiply_many<BITS, SPAN>;
    if constexpr (SPAN > BLOCK) {
      if (matrix_.span() < SPAN) choose<BITS, SPAN / 2>();
    }
  }

  const Matrix& matrix_;
  decltype(&multiply_one<8, 128>) one_, many_;
};

}  // namespace specjax
