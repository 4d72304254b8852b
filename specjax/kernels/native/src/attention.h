// Attention over the pages that a `View` shows.
//
// A query's softmax has one maximum, and its sums take the keys one by one, in the order of their slots. A key that it
// does not see has a weight of zero, which changes no bit. So a node sums as it would in plain decoding.
#pragma once

#include <cmath>

#include "elements.h"
#include "threads.h"

namespace specjax {

constexpr int SPARE_PAGE = 0;

struct Attention {
  Elements queries;  // [batch, count, heads, dim], as is `out`
  int64_t batch, count, heads, dim;
  Elements pages;   // one layer's: [num_pages, 2, kv_heads, page_size, dim]
  Elements scales;  // of 8-bit pages, or null
  int64_t num_pages, kv_heads, page_size;
  const int32_t* table;  // [batch, columns]
  int64_t columns;
  const int32_t* prefix;
  const int32_t* extent;
  const uint32_t* mask;  // [batch, count, words]
  int64_t words;
  float scale;
  Elements sink_logits;    // [heads], or null
  Elements distance_bias;  // [heads, distances], or null
  int64_t distances;
  Elements out;
};

// Some of the queries that read one key head of one sequence. Each pair of a query and a head is a row.
class AttentionTask {
 public:
  static constexpr int MOST_ROWS = 48;

  AttentionTask(const Attention& op, int64_t sequence, int64_t kv_head, int64_t first_row, int rows)
      : op_(op), rows_(rows), width_(round_up(op.dim, LANES)), prefix_(op.prefix[sequence]) {
    int64_t group = op.heads / op.kv_heads;
    for (int row = 0; row < rows; row++) {
      int64_t query = sequence * op.count + (first_row + row) / group;
      heads_[row] = kv_head * group + (first_row + row) % group;
      places_[row] = (query * op.heads + heads_[row]) * op.dim;
      masks_[row] = op.mask + query * op.words;
    }
    list_keys(sequence, kv_head);
  }

  void run() {
    static thread_local Scratch scratch;
    stride_ = round_up(keys_, LANES) + LANES;
    queries_ = scratch.room<float>(rows_ * (2 * width_ + stride_) + RUN * width_);
    sums_ = queries_ + rows_ * width_;
    scores_ = sums_ + rows_ * width_;
    tile_ = scores_ + rows_ * stride_;

    for (int row = 0; row < rows_; row++) {
      for (int64_t at = 0; at < width_; at += LANES)
        store(queries_ + row * width_ + at, op_.queries.read(places_[row] + at, op_.dim - at));
    }
    for (int64_t first = 0; first < keys_; first += LANES) score_keys(first);
    for (int row = 0; row < rows_; row++) weigh(row);
    std::fill_n(sums_, rows_ * width_, 0.0f);
    for (int64_t first = 0; first < keys_; first += RUN) add_values(first);
    for (int row = 0; row < rows_; row++) {
      float share = totals_[row] == 0 ? 0 : 1 / totals_[row];
      for (int64_t at = 0; at < op_.dim; at += LANES)
        op_.out.write(places_[row] + at, op_.dim - at, load<Floats>(sums_ + row * width_ + at) * share);
    }
  }

 private:
  static constexpr int RUN = 32;    // values that are widened at a time
  static constexpr int AHEAD = 32;  // keys

  struct Key {
    int64_t vector;    // its place among the layer's; the value is `kv_heads * page_size` further on
    int64_t trailing;  // its bit in a mask, or negative in the prefix
  };

  static bool has_bit(const uint32_t* mask, int64_t bit) { return mask[bit / 32] >> bit % 32 & 1; }

  // Those that any of the rows sees. No other slot is read.
  void list_keys(int64_t sequence, int64_t kv_head) {
    static thread_local Scratch key_scratch, mask_scratch;
    uint32_t* seen = mask_scratch.room<uint32_t>(op_.words);
    std::fill_n(seen, op_.words, 0);
    for (int row = 0; row < rows_; row++) {
      for (int64_t word = 0; word < op_.words; word++) seen[word] |= masks_[row][word];
    }
    int64_t end = std::clamp<int64_t>(prefix_ + std::min<int64_t>(op_.extent[sequence], 32 * op_.words), 0,
                                      op_.columns * op_.page_size);
    list_ = key_scratch.room<Key>(end);
    for (int64_t start = 0; start < end; start += op_.page_size) {
      int64_t page = op_.table[sequence * op_.columns + start / op_.page_size];
      if (page <= SPARE_PAGE || page >= op_.num_pages) continue;
      int64_t base = (page * 2 * op_.kv_heads + kv_head) * op_.page_size - start;
      for (int64_t slot = start; slot < std::min(end, start + op_.page_size); slot++) {
        if (slot < prefix_) shared_++;
        if (slot < prefix_ || has_bit(seen, slot - prefix_)) list_[keys_++] = {base + slot, slot - prefix_};
      }
    }
  }

  // Into the tile, one after the other. They are values of the model's type, however the pages store them.
  template <Type TYPE>
  void widen_as(int64_t first, int count, int64_t offset) {
    const Elements pages{op_.pages.data, TYPE};
    const int64_t dim = op_.dim;
    float* out = tile_;
    for (int64_t key = first; key < first + count; key++) {
      const char* ahead = pages.address((list_[std::min(key + AHEAD, keys_ - 1)].vector + offset) * dim);
      for (int line = 0; line < dim * size_of(TYPE); line += CACHE_LINE) prefetch(ahead + line);
      int64_t vector = list_[key].vector + offset;
      float scale = size_of(TYPE) == 1 ? from_bfloat16(load_first<Shorts>(op_.scales.address(vector), 2))[0] : 1;
      for (int64_t at = 0; at < dim; at += LANES, out += LANES) {
        Floats value = pages.read(vector * dim + at, dim - at);
        store(out, size_of(TYPE) == 1 ? rounded(value * scale, op_.queries.type) : value);
      }
    }
  }

  void widen(int64_t first, int count, int64_t offset) {
    switch (op_.pages.type) {
      case Type::FLOAT32:
        return widen_as<Type::FLOAT32>(first, count, offset);
      case Type::BFLOAT16:
        return widen_as<Type::BFLOAT16>(first, count, offset);
      case Type::FLOAT16:
        return widen_as<Type::FLOAT16>(first, count, offset);
      case Type::INT8:
        return widen_as<Type::INT8>(first, count, offset);
      case Type::FLOAT8:
        return widen_as<Type::FLOAT8>(first, count, offset);
    }
  }

  // A vector of keys, transposed so that a lane is a key.
  void score_keys(int64_t first) {
    int count = std::min<int64_t>(LANES, keys_ - first);
    widen(first, count, 0);
    std::fill(tile_ + count * width_, tile_ + LANES * width_, 0.0f);
    for (int64_t at = 0; at < width_; at += LANES) {
      Floats keys[LANES];
      UNROLL
      for (int key = 0; key < LANES; key++) keys[key] = load<Floats>(tile_ + key * width_ + at);
      transpose(keys);
      for (int row = 0; row < rows_; row++) {
        float* score = scores_ + row * stride_ + first;
        const float* query = queries_ + row * width_ + at;
        Floats even = at ? load<Floats>(score) : Floats{};
        Floats odd{};
        UNROLL
        for (int lane = 0; lane < LANES; lane += 2) {
          even = fma(keys[lane], splat(query[lane]), even);
          odd = fma(keys[lane + 1], splat(query[lane + 1]), odd);
        }
        store(score, even + odd);
      }
    }
  }

  // Turns a row's scores into weights, and starts its total.
  void weigh(int row) {
    float* scores = scores_ + row * stride_;
    for (int64_t key = 0; key < keys_; key += LANES) store(scores + key, load<Floats>(scores + key) * op_.scale);
    if (op_.distance_bias) add_distance_bias(row, scores);
    for (int64_t key = shared_; key < keys_; key++) {
      if (!has_bit(masks_[row], list_[key].trailing)) scores[key] = -INFINITY;
    }
    store(scores + keys_, splat(-INFINITY));

    float sink = op_.sink_logits ? op_.sink_logits.at(heads_[row]) : -INFINITY;
    Floats tops = splat(std::max(sink, -1e30f));
    for (int64_t key = 0; key < keys_; key += LANES) tops = larger(load<Floats>(scores + key), tops);
    float top = largest(tops);
    for (int64_t key = 0; key < keys_; key += LANES)
      store(scores + key, exp2((load<Floats>(scores + key) - top) * LOG2_E));
    totals_[row] = exp2(splat((sink - top) * LOG2_E))[0];
  }

  void add_distance_bias(int row, float* scores) const {
    int64_t trailing = 0;
    for (int64_t word = 0; word < op_.words; word++) trailing += __builtin_popcount(masks_[row][word]);
    int64_t passed = 0;
    for (int64_t key = 0; key < keys_; key++) {
      if (key >= shared_) passed += has_bit(masks_[row], list_[key].trailing);
      int64_t distance = trailing - (key < shared_ ? list_[key].trailing + 1 : passed);
      scores[key] += op_.distance_bias.at(heads_[row] * op_.distances + std::min(distance, op_.distances - 1));
    }
  }

  template <int ROWS, int WIDE>
  void add_tile(int first_row, int64_t at, int64_t first, int count) {
    Floats sums[ROWS][WIDE];
    float totals[ROWS];
    const float* weights = scores_ + first_row * stride_ + first;
    float* kept = sums_ + first_row * width_ + at;
    UNROLL
    for (int row = 0; row < ROWS; row++) {
      totals[row] = totals_[first_row + row];
      UNROLL
      for (int part = 0; part < WIDE; part++) sums[row][part] = load<Floats>(kept + row * width_ + part * LANES);
    }
    for (int key = 0; key < count; key++) {
      UNROLL
      for (int row = 0; row < ROWS; row++) {
        float weight = weights[row * stride_ + key];
        totals[row] += weight;
        UNROLL
        for (int part = 0; part < WIDE; part++) {
          sums[row][part] = fma(splat(weight), load<Floats>(tile_ + key * width_ + at + part * LANES), sums[row][part]);
        }
      }
    }
    UNROLL
    for (int row = 0; row < ROWS; row++) {
      if (at == 0) totals_[first_row + row] = totals[row];
      UNROLL
      for (int part = 0; part < WIDE; part++) store(kept + row * width_ + part * LANES, sums[row][part]);
    }
  }

  template <int ROWS>
  void add_rows(int row, int64_t first, int count) {
    int64_t at = 0;
    for (; at + 4 * LANES <= width_; at += 4 * LANES) add_tile<ROWS, 4>(row, at, first, count);
    for (; at < width_; at += LANES) add_tile<ROWS, 1>(row, at, first, count);
  }

  void add_values(int64_t first) {
    constexpr int ROWS = LANES == 8 ? 2 : 3;
    int count = std::min<int64_t>(RUN, keys_ - first);
    widen(first, count, op_.kv_heads * op_.page_size);
    int row = 0;
    for (; row + ROWS <= rows_; row += ROWS) add_rows<ROWS>(row, first, count);
    for (; row < rows_; row++) add_rows<1>(row, first, count);
  }

  const Attention& op_;
  const int rows_;
  const int64_t width_;  // of a head, in whole vectors
  const int64_t prefix_;
  int64_t heads_[MOST_ROWS];
  int64_t places_[MOST_ROWS];
  const uint32_t* masks_[MOST_ROWS];
  float totals_[MOST_ROWS];

  Key* list_;
  int64_t keys_ = 0;
  int64_t shared_ = 0;  // of the keys, this many are in the prefix
  int64_t stride_;      // between the scores of two rows
  float *queries_, *sums_, *scores_, *tile_;
};

inline void attend(const Attention& op) {
  int64_t rows = op.count * op.heads / op.kv_heads;
  int64_t parts = ceil_div(rows, AttentionTask::MOST_ROWS);
  int64_t slots = 0;
  for (int64_t sequence = 0; sequence < op.batch; sequence++) slots += op.prefix[sequence] + op.extent[sequence];
  Threads::shared().each(op.batch * op.kv_heads * parts, 4 * slots * op.count * op.heads * op.dim, [&](int64_t task) {
    // A causal chunk's last queries see the most, so they start first.
    int64_t first = (parts - 1 - task % parts) * AttentionTask::MOST_ROWS;
    int count = std::min<int64_t>(AttentionTask::MOST_ROWS, rows - first);
    AttentionTask(op, task / parts / op.kv_heads, task / parts % op.kv_heads, first, count).run();
  });
}

}  // namespace specjax
