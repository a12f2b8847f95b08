// Numbers as they lie in files.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace trainer {

// Headers are little-endian, as every machine that trains is, and promise no alignment.
template <class T>
T load(const char* bytes) {
  static_assert(std::endian::native == std::endian::little);
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class T>
std::string_view raw_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

struct StoredNumbers;

struct NumberType {
  // Null if there is none.
  static const NumberType* named(std::string_view name);
  static const NumberType* of(char kind, int64_t size);

  bool is_byte() const { return name == "uint8"; }

  std::string_view name;  // as NumPy has these three
  char kind;
  int64_t size;
  std::vector<double> (*to_reals)(const StoredNumbers&);
  std::vector<int64_t> (*to_integers)(const StoredNumbers&);  // null unless it is an integer type
};

// Evenly spaced in memory, and not aligned.
struct StoredNumbers {
  std::vector<double> reals() const { return type->to_reals(*this); }
  std::vector<int64_t> integers() const { return type->to_integers(*this); }

  const NumberType* type = nullptr;
  const char* first = nullptr;
  int64_t count = 0;
  int64_t stride = 1;  // in elements
  bool is_big_endian = false;
};

}  // namespace trainer
