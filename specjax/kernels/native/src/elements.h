// Arrays of any element type, read and written as float32.
#pragma once

#include <cstdlib>
#include <new>

#include "simd.h"

namespace specjax {

enum class Type { FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8 };

constexpr int size_of(Type type) {
  return type == Type::FLOAT32 ? 4 : type == Type::INT8 || type == Type::FLOAT8 ? 1 : 2;
}

INLINE Floats from_bfloat16(Shorts value) { return Floats(widened(value) << 16); }

INLINE Shorts to_bfloat16(Floats value) {
  Words bits = Words(value);
  Words rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Shorts);
}

// The high byte of each element is an e4m3. One place further down it is a float16, of a 256th of its value.
constexpr float FLOAT8_UNIT = 256;
INLINE Floats float8_units(Shorts high) { return from_float16(Shorts(SignedShorts(high) >> 1) & 0xbf80); }

INLINE Floats from_float8(Shorts high) { return float8_units(high) * FLOAT8_UNIT; }

struct Elements {
  void* data;
  Type type;

  explicit operator bool() const { return data != nullptr; }

  char* address(int64_t index) const { return static_cast<char*>(data) + index * size_of(type); }

  Elements from(int64_t index) const { return {address(index), type}; }

  // Lanes from `count` on are zeros.
  INLINE Floats read(int64_t index, int64_t count) const {
    const char* bytes = static_cast<const char*>(data);
    switch (type) {
      case Type::FLOAT32:
        return load_first<Floats>(bytes + 4 * index, 4 * count);
      case Type::BFLOAT16:
        return from_bfloat16(load_first<Shorts>(bytes + 2 * index, 2 * count));
      case Type::FLOAT16:
        return from_float16(load_first<Shorts>(bytes + 2 * index, 2 * count));
      case Type::INT8:
        return to_floats(widened(load_first<Codes>(bytes + index, count)));
      default:
        return from_float8(__builtin_convertvector(widened(load_first<Codes>(bytes + index, count)), Shorts) << 8);
    }
  }

  float at(int64_t index) const { return read(index, 1)[0]; }

  // Of a type of 16 bits or more.
  INLINE void write(int64_t index, int64_t count, Floats value) const {
    if (type == Type::FLOAT32) return store_first(address(index), value, 4 * count);
    store_first(address(index), type == Type::BFLOAT16 ? to_bfloat16(value) : to_float16(value), 2 * count);
  }
};

INLINE Floats rounded(Floats value, Type type) {
  if (type == Type::FLOAT32) return value;
  return type == Type::BFLOAT16 ? from_bfloat16(to_bfloat16(value)) : from_float16(to_float16(value));
}

// Memory that a thread keeps from call to call. What it held is lost when it grows.
class Scratch {
 public:
  ~Scratch() { std::free(data_); }

  template <class T>
  T* room(int64_t count) {
    int64_t bytes = round_up(count * sizeof(T) + 1, CACHE_LINE);
    if (bytes > bytes_) {
      std::free(data_);
      data_ = std::aligned_alloc(CACHE_LINE, 2 * bytes);
      bytes_ = data_ ? 2 * bytes : 0;
      if (!data_) throw std::bad_alloc();
    }
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace specjax
