#include "storage/numbers.h"

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <type_traits>

namespace trainer {
namespace {

template <class Stored, class Wide>
std::vector<Wide> widen(const StoredNumbers& numbers) {
  std::vector<Wide> result(numbers.count);
  for (int64_t i = 0; i < numbers.count; ++i) {
    std::array<char, sizeof(Stored)> bytes;
    std::memcpy(bytes.data(), numbers.first + i * numbers.stride * sizeof(Stored), sizeof(Stored));
    if (numbers.is_big_endian) std::reverse(bytes.begin(), bytes.end());
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number here
    result[i] = static_cast<Wide>(std::bit_cast<Stored>(bytes));
  }
  return result;
}

template <class T>
constexpr NumberType integer(std::string_view name) {
  return {name, std::is_signed_v<T> ? 'i' : 'u', sizeof(T), widen<T, double>, widen<T, int64_t>};
}

template <class T>
constexpr NumberType real(std::string_view name, char kind = 'f') {
  return {name, kind, sizeof(T), widen<T, double>, nullptr};
}

constexpr NumberType kTypes[] = {integer<uint8_t>("uint8"),   integer<int8_t>("int8"),     integer<uint16_t>("uint16"),
                                 integer<int16_t>("int16"),   integer<uint32_t>("uint32"), integer<int32_t>("int32"),
                                 integer<uint64_t>("uint64"), integer<int64_t>("int64"),   real<Eigen::half>("float16"),
                                 real<float>("float32"),      real<double>("float64"),     real<uint8_t>("bool", 'b')};

}  // namespace

const NumberType* NumberType::named(std::string_view name) {
  const NumberType* found = std::ranges::find(kTypes, name, &NumberType::name);
  return found == std::end(kTypes) ? nullptr : found;
}

const NumberType* NumberType::of(char kind, int64_t size) {
  const NumberType* found =
      std::ranges::find_if(kTypes, [&](const NumberType& type) { return type.kind == kind && type.size == size; });
  return found == std::end(kTypes) ? nullptr : found;
}

}  // namespace trainer
