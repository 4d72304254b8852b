// Vectors as wide as the processor's, and the few steps that differ between AVX-512, AVX2 and NEON.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "this processor has neither AVX2 nor NEON"
#endif

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_TWICE _Pragma("GCC unroll 2")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace specjax {

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define AVX512
#define INSTRUCTIONS "AVX-512"
constexpr int LANES = 16;
#elif defined(__AVX2__)
#define AVX2
#define INSTRUCTIONS "AVX2"
constexpr int LANES = 8;
#else
#define INSTRUCTIONS "NEON"
constexpr int LANES = 4;
#endif

constexpr int VECTOR_BYTES = 4 * LANES;
constexpr int CACHE_LINE = 64;

using Floats = float __attribute__((vector_size(VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(VECTOR_BYTES)));
using Bytes = uint8_t __attribute__((vector_size(VECTOR_BYTES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));
using SignedShorts = int16_t __attribute__((vector_size(2 * LANES)));
using Codes = int8_t __attribute__((vector_size(LANES)));

constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }

constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

template <class V>
INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Only these bytes are read, and the rest are zeros.
template <class V>
INLINE V load_first(const void* from, int64_t bytes) {
  if (__builtin_expect(bytes >= int64_t(sizeof(V)), 1)) return load<V>(from);
  V value{};
  std::memcpy(&value, from, std::max<int64_t>(bytes, 0));
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class V>
INLINE void store_first(void* to, V value, int64_t bytes) {
  if (__builtin_expect(bytes >= int64_t(sizeof(V)), 1)) return store(to, value);
  V copy = value;
  std::memcpy(to, &copy, bytes);
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Left alone, GCC loads a vector again for each use, and works out a pointer for each row of a tile in advance.
template <class T>
INLINE T in_register(T value) {
  if constexpr (sizeof(T) <= 8) asm("" : "+r"(value));
#ifdef __aarch64__
  else
    asm("" : "+w"(value));
#else
  else
    asm("" : "+v"(value));
#endif
  return value;
}

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

#if defined(AVX512)
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Words widened(Shorts value) { return Words(_mm512_cvtepu16_epi32(__m256i(value))); }
INLINE Ints widened(Codes value) { return Ints(_mm512_cvtepi8_epi32(__m128i(value))); }
INLINE Ints nearest(Floats value) { return Ints(_mm512_cvtps_epi32(value)); }
INLINE Floats from_float16(Shorts value) { return _mm512_cvtph_ps(__m256i(value)); }
INLINE Shorts to_float16(Floats value) { return Shorts(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(AVX2)
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Words widened(Shorts value) { return Words(_mm256_cvtepu16_epi32(__m128i(value))); }
INLINE Ints widened(Codes value) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(&value)))); }
INLINE Ints nearest(Floats value) { return Ints(_mm256_cvtps_epi32(value)); }
INLINE Floats from_float16(Shorts value) { return _mm256_cvtph_ps(__m128i(value)); }
INLINE Shorts to_float16(Floats value) { return Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
#else
INLINE Floats fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
INLINE Words widened(Shorts value) { return Words(vmovl_u16(uint16x4_t(value))); }
INLINE Ints widened(Codes value) { return __builtin_convertvector(value, Ints); }
INLINE Ints nearest(Floats value) { return Ints(vcvtnq_s32_f32(float32x4_t(value))); }
INLINE Floats from_float16(Shorts value) { return Floats(vcvt_f32_f16(float16x4_t(value))); }
INLINE Shorts to_float16(Floats value) { return Shorts(vcvt_f16_f32(float32x4_t(value))); }
#endif

// `dot_bytes` adds four products of signed bytes to each lane. No byte of `x` is -128, and each of `w` has had
// BYTE_OFFSET added, since VNNI takes one side unsigned.
#if defined(AVX512) && defined(__AVX512VNNI__)
#define BYTE_INSTRUCTIONS ", VNNI"
constexpr int BYTE_OFFSET = 128;
INLINE Ints dot_bytes(Ints sum, Bytes w, Ints x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
#elif defined(AVX512)
#define BYTE_INSTRUCTIONS ""
constexpr int BYTE_OFFSET = 0;
INLINE Ints dot_bytes(Ints sum, Bytes w, Ints x) {
  __m512i signed_x = _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(w)), __m512i{}, __m512i(x));
  return sum +
         Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(w)), signed_x), _mm512_set1_epi16(1)));
}
#elif defined(AVX2) && defined(__AVXVNNI__)
#define BYTE_INSTRUCTIONS ", VNNI"
constexpr int BYTE_OFFSET = 128;
INLINE Ints dot_bytes(Ints sum, Bytes w, Ints x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x)));
}
#elif defined(AVX2)
#define BYTE_INSTRUCTIONS ""
constexpr int BYTE_OFFSET = 0;
INLINE Ints dot_bytes(Ints sum, Bytes w, Ints x) {
  __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), _mm256_sign_epi8(__m256i(x), __m256i(w)));
  return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
#elif defined(__ARM_FEATURE_DOTPROD)
#define BYTE_INSTRUCTIONS ", dot product"
constexpr int BYTE_OFFSET = 0;
INLINE Ints dot_bytes(Ints sum, Bytes w, Ints x) { return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(w), int8x16_t(x))); }
#else
#define BYTE_INSTRUCTIONS ""
constexpr int BYTE_OFFSET = 0;
INLINE Ints dot_bytes(Ints sum, Bytes w, Ints x) {
  int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(w)), vget_low_s8(int8x16_t(x)));
  int16x8_t high = vmull_high_s8(int8x16_t(w), int8x16_t(x));
  return sum + Ints(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)));
}
#endif

#if defined(AVX512) && defined(__AVX512BF16__)
#define HAS_BFLOAT16_DOT
#define FLOAT_INSTRUCTIONS ", BF16"
// Adds two products of bfloat16s to each lane.
INLINE Floats dot_pairs(Floats sum, Words w, Words x) { return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x)); }
#else
#define FLOAT_INSTRUCTIONS ""
#endif

// Element i of the result is element `Index::of(i)` of `a` followed by `b`.
template <class Index, class V, int... I>
INLINE V shuffled(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, Index::of(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Index::of(I)...});
#endif
}

template <class Index, class V>
INLINE V shuffled(V a, V b) {
  return shuffled<Index>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>());
}

template <int STEP>
struct Across {
  static constexpr int of(int lane) { return lane ^ STEP; }
};

template <int STEP, bool UPPER>
struct Exchange {
  static constexpr int of(int lane) { return (lane & STEP ? LANES : 0) + (UPPER ? lane | STEP : lane & ~STEP); }
};

// Of the lanes, by halves.
template <class V, int STEP = LANES / 2>
INLINE auto total(V value) {
  value += shuffled<Across<STEP>>(value, value);
  if constexpr (STEP == 1)
    return value[0];
  else
    return total<V, STEP / 2>(value);
}

template <int STEP = LANES / 2>
INLINE float largest(Floats value) {
  value = larger(value, shuffled<Across<STEP>>(value, value));
  if constexpr (STEP == 1)
    return value[0];
  else
    return largest<STEP / 2>(value);
}

template <class V, int STEP = LANES / 2>
INLINE void transpose(V (&rows)[LANES]) {
  UNROLL
  for (int row = 0; row < LANES; row++) {
    if (row & STEP) continue;
    V first = rows[row];
    V second = rows[row + STEP];
    rows[row] = shuffled<Exchange<STEP, false>>(first, second);
    rows[row + STEP] = shuffled<Exchange<STEP, true>>(first, second);
  }
  if constexpr (STEP > 1) transpose<V, STEP / 2>(rows);
}

// Within two units in the last place. It is zero from -127 down, and NaN stays NaN.
INLINE Floats exp2(Floats x) {
  x = smaller(splat(127), larger(splat(-127), x));
  Ints whole = nearest(x);
  Floats rest = (x - to_floats(whole)) * 0.69314718f;
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, rest, splat(term));
  return series * Floats(Words(whole + 127) << 23);
}

constexpr float LOG2_E = 1.44269504f;

}  // namespace specjax
