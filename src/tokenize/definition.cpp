#include "tokenize/definition.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "base/utf8.h"

namespace trainer {
namespace {

constexpr int64_t kLargestFile = 128 << 20;
constexpr int kDeepestNesting = 32;
constexpr size_t kMostSteps = 16;
constexpr uint64_t kIdLimit = 1 << 22;
constexpr size_t kLongestQuote = 80;

bool is_nested_too_deep(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kDeepestNesting; ++i) {
    const char byte = text[i];
    if (byte == '\\') ++i;
    if (byte == '"') in_string = !in_string;
    if (!in_string) depth += (byte == '[' || byte == '{') - (byte == ']' || byte == '}');
  }
  return depth > kDeepestNesting;
}

// Searching once a value is refused spares each of a million fields from carrying its path.
std::optional<std::string> path_to(const nlohmann::json& target, const nlohmann::json& from) {
  if (&from == &target) return "";
  if (!from.is_structured()) return std::nullopt;
  for (auto child = from.begin(); child != from.end(); ++child) {
    if (const std::optional<std::string> rest = path_to(target, *child)) {
      return (from.is_array() ? fmt::format("[{}]", child - from.begin()) : "." + child.key()) + *rest;
    }
  }
  return std::nullopt;
}

// The start of a text, in whole characters and on one line.
std::string shortened(std::string_view text) {
  std::string_view start = text.substr(0, kLongestQuote);
  start = start.substr(0, first_invalid_utf8(start).value_or(start.size()));
  std::string result = std::string(start) + (start.size() < text.size() ? "..." : "");
  std::replace_if(
      result.begin(), result.end(), [](unsigned char byte) { return byte < ' '; }, '?');
  return result;
}

}  // namespace

Definition::Definition(std::string_view text, std::string origin) : origin_(std::move(origin)) {
  if (std::ssize(text) > kLargestFile) throw InputError("{}: larger than {}", origin_, format_bytes(kLargestFile));
  text = without_byte_order_mark(text, origin_);
  if (is_nested_too_deep(text)) throw InputError("{}: nested more than {} deep", origin_, kDeepestNesting);
  try {
    root_ = std::make_unique<nlohmann::json>(nlohmann::json::parse(text));
  } catch (const nlohmann::json::parse_error& error) {
    throw InputError("{}: broken JSON at byte {}: {}", origin_, error.byte, plain_reason(error));
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{}: broken JSON: {}", origin_, shortened(plain_reason(error)));
  }
  if (!root_->is_object()) throw InputError("{}: a tokenizer must be one JSON object, {{...}}", origin_);
}

Definition::~Definition() = default;

const nlohmann::json& Field::value() const {
  static const nlohmann::json kNull;
  return missing_path_.empty() ? *nearest_ : kNull;
}

Field Field::operator[](std::string_view key) const {
  if (!value().is_object()) refuse("must be an object");
  const auto found = value().find(std::string(key));
  if (found == value().end()) return {*definition_, value(), fmt::format(".{}", key)};
  return {*definition_, *found};
}

bool Field::is_null() const { return value().is_null(); }
bool Field::is_text() const { return value().is_string(); }

const std::string& Field::text() const {
  if (!is_text()) refuse("must be a string");
  return value().get_ref<const std::string&>();
}

char32_t Field::character() const {
  const Character first = first_character(text());
  if (first.size == 0 || first.size != text().size()) refuse_unsupported("a single character");
  return first.code;
}

bool Field::flag(bool fallback) const {
  if (is_null()) return fallback;
  if (!value().is_boolean()) refuse("must be true or false");
  return value().get<bool>();
}

double Field::number() const {
  if (!value().is_number()) refuse("must be a number");
  return value().get<double>();
}

int32_t Field::id() const {
  if (!value().is_number_unsigned() || value().get<uint64_t>() >= kIdLimit) {
    refuse(fmt::format("must be a whole number from 0 to {}", with_commas(kIdLimit - 1)));
  }
  return value().get<int32_t>();
}

std::vector<Field> Field::items(size_t most) const {
  if (!value().is_array()) refuse("must be a list");
  if (value().size() > most) refuse(fmt::format("must have at most {}", counted(static_cast<int64_t>(most), "item")));
  std::vector<Field> items;
  items.reserve(value().size());
  for (const nlohmann::json& item : value()) items.push_back({*definition_, item});
  return items;
}

std::vector<std::pair<std::string_view, Field>> Field::members() const {
  if (!value().is_object()) refuse("must be an object");
  std::vector<std::pair<std::string_view, Field>> members;
  members.reserve(value().size());
  for (const auto& [key, member] : value().get_ref<const nlohmann::json::object_t&>()) {
    members.emplace_back(key, Field(*definition_, member));
  }
  return members;
}

std::vector<Field> Field::steps(std::string_view key) const {
  if (is_null()) return {};
  if ((*this)["type"].text() != "Sequence") return {*this};
  std::vector<Field> steps;
  for (const Field& item : (*this)[key].items(kMostSteps)) {
    for (Field& step : item.steps(key)) steps.push_back(std::move(step));
  }
  if (steps.size() > kMostSteps) refuse(fmt::format("must have at most {} steps", kMostSteps));
  return steps;
}

void Field::refuse(std::string_view why) const {
  const std::string path = path_to(*nearest_, *definition_->root_).value_or("") + missing_path_;
  throw InputError("{}: {}: {}", definition_->origin_, shortened(path.substr(path.empty() ? 0 : 1)), why);
}

void Field::refuse_unsupported(std::string_view supported) const {
  refuse(fmt::format("{} is not supported; only {}", shortened(value().dump()), supported));
}

}  // namespace trainer
