// The element types of arrays in files.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace trainer {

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

  const NumberType* type = nullptr;
  const char* first = nullptr;
  int64_t count = 0;
  int64_t stride = 1;  // in elements
  bool is_big_endian = false;
};

}  // namespace trainer
