// Decodes the columns that hold numbers.
#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "storage/mds/reader.h"

namespace trainer {
namespace {

constexpr uint64_t kMostElements = 1 << 26;

// An encoding is a type, or "ndarray", "ndarray:TYPE" or "ndarray:TYPE:SHAPE". What it leaves out opens each value.
class NumberParser {
 public:
  // `wanted` says what the column should be.
  NumberParser(const MdsValue& value, std::string_view wanted) : value_(value), wanted_(wanted), rest_(value.bytes) {}

  std::vector<int64_t> integers() {
    const StoredNumbers numbers = value_.encoding == "bytes" ? bytes_as_int64() : array();
    if (numbers.type->to_integers == nullptr) refuse_kind();
    std::vector<int64_t> result = numbers.integers();
    if (numbers.type->name == "uint64" && std::ranges::any_of(result, [](int64_t element) { return element < 0; })) {
      refuse("has an element too large for int64");
    }
    return result;
  }

  StoredNumbers scalar_or_array() {
    const NumberType* scalar = NumberType::named(value_.encoding == "int" ? "int64" : value_.encoding);
    return scalar != nullptr ? elements(*scalar, 1) : array();
  }

 private:
  [[noreturn]] void refuse(std::string_view why) const {
    throw InputError("the column \"{}\" ({}) {}", value_.name, value_.encoding, why);
  }

  [[noreturn]] void refuse_kind() const { refuse(fmt::format("is not {}", wanted_)); }

  StoredNumbers bytes_as_int64() const {
    if (rest_.size() % sizeof(int64_t) != 0) refuse("is not a whole number of int64 values");
    return elements(*NumberType::named("int64"), rest_.size() / sizeof(int64_t));
  }

  StoredNumbers array() {
    const std::vector<std::string> parts = split(value_.encoding, ':');
    if (parts.empty() || parts.size() > 3 || parts[0] != "ndarray") refuse_kind();
    const NumberType* type = parts.size() > 1 ? NumberType::named(parts[1]) : take_type();
    if (type == nullptr) refuse_kind();
    return elements(*type, parts.size() > 2 ? count_in(parts[2]) : take_count());
  }

  // The code is the number of bits, plus one for a signed integer and two for a real.
  const NumberType* take_type() {
    constexpr std::string_view kKinds = "uif";
    const uint64_t code = take_number(1);
    return code % 8 < kKinds.size() ? NumberType::of(kKinds[code % 8], static_cast<int64_t>(code / 8)) : nullptr;
  }

  uint64_t take_number(size_t bytes) {
    if (rest_.size() < bytes) refuse("ends inside its header");
    uint64_t number = 0;
    std::memcpy(&number, rest_.data(), bytes);
    rest_.remove_prefix(bytes);
    return number;
  }

  // Stops just above the limit, so as not to overflow.
  static uint64_t times(uint64_t count, uint64_t extent) {
    return std::min(count * std::min(extent, kMostElements + 1), kMostElements + 1);
  }

  uint64_t take_count() {
    const uint64_t header = take_number(1);
    const size_t extent_bytes = size_t{1} << (header % 4);
    uint64_t count = 1;
    for (uint64_t dimension = 0; dimension < header / 4; ++dimension) count = times(count, take_number(extent_bytes));
    return count;
  }

  uint64_t count_in(std::string_view shape) const {
    uint64_t count = 1;
    for (const std::string& part : split(shape, ',')) {
      const std::string_view digits = trimmed(part);
      uint64_t extent = 0;
      const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), extent);
      if (error != std::errc() || end != digits.data() + digits.size()) refuse("has a broken shape");
      count = times(count, extent);
    }
    return count;
  }

  StoredNumbers elements(const NumberType& type, uint64_t count) const {
    if (count > kMostElements) refuse(fmt::format("has more than {} elements", with_commas(kMostElements)));
    if (count * type.size != rest_.size()) {
      refuse(fmt::format("has {} bytes for {} elements of {}", rest_.size(), count, type.name));
    }
    return {&type, rest_.data(), static_cast<int64_t>(count)};
  }

  const MdsValue& value_;
  std::string_view wanted_;
  std::string_view rest_;
};

}  // namespace

std::vector<int64_t> MdsValue::integers() const { return NumberParser(*this, "an array of integers").integers(); }

StoredNumbers MdsValue::numbers() const {
  return NumberParser(*this, "a number or an array of numbers").scalar_or_array();
}

}  // namespace trainer
