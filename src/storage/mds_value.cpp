// Decodes the columns that hold integers.
#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "storage/mds.h"

namespace trainer {
namespace {

constexpr uint64_t kMostIntegers = 1 << 26;

// Elements are rarely aligned.
template <class T>
std::vector<int64_t> widen(std::string_view bytes) {
  std::vector<int64_t> result(bytes.size() / sizeof(T));
  for (size_t i = 0; i < result.size(); ++i) {
    T element;
    std::memcpy(&element, bytes.data() + i * sizeof(T), sizeof(T));
    result[i] = static_cast<int64_t>(element);  // NOLINT(bugprone-signed-char-misuse): an int8 is a number here
  }
  return result;
}

struct IntegerType {
  std::string_view name;
  uint64_t code;  // the number of bits, plus one if it is signed
  std::vector<int64_t> (*widen)(std::string_view);

  uint64_t bytes() const { return code / 8; }
};

constexpr IntegerType kTypes[] = {{"uint8", 8, widen<uint8_t>},    {"int8", 9, widen<int8_t>},
                                  {"uint16", 16, widen<uint16_t>}, {"int16", 17, widen<int16_t>},
                                  {"uint32", 32, widen<uint32_t>}, {"int32", 33, widen<int32_t>},
                                  {"uint64", 64, widen<uint64_t>}, {"int64", 65, widen<int64_t>}};

// An encoding is "ndarray", "ndarray:TYPE" or "ndarray:TYPE:SHAPE". What it leaves out opens each value.
class IntegerParser {
 public:
  explicit IntegerParser(const MdsValue& value) : value_(value), rest_(value.bytes) {}

  std::vector<int64_t> parse() {
    if (value_.encoding == "bytes") {
      if (rest_.size() % sizeof(int64_t) != 0) refuse("is not a whole number of int64 values");
      return elements(type_with(&IntegerType::name, "int64"), rest_.size() / sizeof(int64_t));
    }
    const std::vector<std::string> parts = split(value_.encoding, ':');
    if (parts.empty() || parts.size() > 3 || parts[0] != "ndarray") refuse("is not an array of integers");
    const IntegerType& type =
        parts.size() > 1 ? type_with(&IntegerType::name, parts[1]) : type_with(&IntegerType::code, take_number(1));
    return elements(type, parts.size() > 2 ? count_in(parts[2]) : take_count());
  }

 private:
  [[noreturn]] void refuse(std::string_view why) const {
    throw InputError("the column \"{}\" ({}) {}", value_.name, value_.encoding, why);
  }

  template <class Member, class Value>
  const IntegerType& type_with(Member member, const Value& value) const {
    for (const IntegerType& type : kTypes) {
      if (type.*member == value) return type;
    }
    refuse("is not an array of integers");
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
    return std::min(count * std::min(extent, kMostIntegers + 1), kMostIntegers + 1);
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

  std::vector<int64_t> elements(const IntegerType& type, uint64_t count) const {
    if (count > kMostIntegers) refuse(fmt::format("has more than {} elements", with_commas(kMostIntegers)));
    if (count * type.bytes() != rest_.size()) {
      refuse(fmt::format("has {} bytes for {} elements of {}", rest_.size(), count, type.name));
    }
    std::vector<int64_t> result = type.widen(rest_);
    if (type.name == "uint64" && std::ranges::any_of(result, [](int64_t element) { return element < 0; })) {
      refuse("has an element too large for int64");
    }
    return result;
  }

  const MdsValue& value_;
  std::string_view rest_;
};

}  // namespace

std::vector<int64_t> MdsValue::integers() const { return IntegerParser(*this).parse(); }

}  // namespace trainer
