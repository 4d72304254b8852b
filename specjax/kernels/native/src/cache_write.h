// Norm and rotate queries and keys, and write keys and values to their pages: `store` in paged_attention/attention.py.
#pragma once

#include "norm.h"
#include "threads.h"

namespace specjax {

struct CacheWrite {
  Elements fused;  // [tokens, heads + 2 * kv_heads, dim]
  int64_t tokens, heads, kv_heads, dim;
  const float *cos, *sin;  // [tokens, half]
  int64_t half;
  Norm query_norm, key_norm;
  const int32_t* addresses;
  Elements pages;  // one layer's: [num_pages, 2, kv_heads, page_size, dim]
  int64_t num_pages, page_size;
  Elements queries;
};

// Element i pairs with element i + half. A result is rounded to the heads' type, whatever type holds it.
inline void rotate(const CacheWrite& op, int64_t token, const float* x, int64_t half, Elements out) {
  for (int64_t at = 0; at < half; at += LANES) {
    int64_t count = half - at;
    Floats a = load_first<Floats>(x + at, 4 * count);
    Floats b = load_first<Floats>(x + half + at, 4 * count);
    Floats cos = load_first<Floats>(op.cos + token * half + at, 4 * count);
    Floats sin = load_first<Floats>(op.sin + token * half + at, 4 * count);
    out.write(at, count, rounded(a * cos - b * sin, op.fused.type));
    out.write(half + at, count, rounded(b * cos + a * sin, op.fused.type));
  }
  for (int64_t at = 2 * half; at < op.dim; at += LANES) {
    out.write(at, op.dim - at, load_first<Floats>(x + at, 4 * (op.dim - at)));
  }
}

inline void write_cache(const CacheWrite& op) {
  const int64_t all_heads = op.heads + 2 * op.kv_heads;
  Threads::shared().each(op.tokens, 4 * op.tokens * all_heads * op.dim, [&](int64_t token) {
    const Elements fused = op.fused.from(token * all_heads * op.dim);
    for (int64_t head = 0; head < op.heads; head++) {
      const float* x = normed(fused.from(head * op.dim), op.dim, op.query_norm);
      rotate(op, token, x, op.half, op.queries.from((token * op.heads + head) * op.dim));
    }

    const int64_t address = op.addresses[token];
    if (address < 0 || address >= op.num_pages * op.page_size) return;
    const int64_t first = address / op.page_size * 2 * op.kv_heads * op.page_size + address % op.page_size;
    for (int64_t head = 0; head < 2 * op.kv_heads; head++) {
      bool is_key = head < op.kv_heads;
      const float* x = normed(fused.from((op.heads + head) * op.dim), op.dim, is_key ? op.key_norm : Norm{});
      rotate(op, token, x, is_key ? op.half : 0, op.pages.from((first + head * op.page_size) * op.dim));
    }
  });
}

}  // namespace specjax
