// Options are declared by reading them: one call gives a key's name, default, meaning and range. The full config,
// the error messages, the schema and the reference page all follow from those calls.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/length.h"

namespace trainer {

// The numbers that a key accepts.
struct Range {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
  bool includes_low = true;
  bool includes_high = true;

  bool contains(double value) const;
  std::string describe() const;
};

inline constexpr Range kNotNegative{.low = 0};
inline constexpr Range kPositive{.low = 0, .includes_low = false};
inline constexpr Range kZeroToOne{.low = 0, .high = 1};
inline constexpr Range kZeroToBelowOne{.low = 0, .high = 1, .includes_high = false};
// Sizes are bounded so that a product of two or three cannot overflow.
inline constexpr Range kSize{.low = 1, .high = 1 << 24};

struct Declaration {
  enum class Kind : uint8_t { kValue, kSection, kList };

  Kind kind = Kind::kValue;
  std::string key;       // the whole path, such as "algorithms[0].min"
  std::string pointer;   // the same for programs: "/algorithms/0/min"
  std::string fallback;  // the default as JSON; empty if the key is required
  std::string meaning;   // empty for a section that is always there
  std::string forms;     // what the value may be, as the text of a JSON Schema
};

class ConfigReader;

// One JSON object of the config. A value's type is bool, int64_t, double, std::string, Length or std::vector<double>.
class Section {
 public:
  template <class T>
  T get(std::string_view key, const T& fallback, std::string_view meaning, Range range = {});
  // Null is a value of its own here.
  template <class T>
  std::optional<T> nullable(std::string_view key, std::string_view meaning, Range range = {},
                            const std::optional<T>& fallback = std::nullopt);
  // For a default that follows from other keys. It is declared as null, and the full config has its value.
  double derived(std::string_view key, double fallback, std::string_view meaning, Range range = {});
  // A missing key is reported by `ConfigReader::finish`, after any misspelt one that would explain it.
  template <class T>
  T required(std::string_view key, std::string_view meaning, Range range = {});
  // An empty fallback makes the key required.
  std::string choice(std::string_view key, std::string_view fallback, const std::vector<std::string>& choices,
                     std::string_view meaning);
  // Picks the row of a table whose `name` is the section's "type".
  template <class Table>
  const auto& type(const Table& table, std::string_view fallback, std::string_view meaning) {
    std::vector<std::string> names;
    for (const auto& row : table) names.emplace_back(row.name);
    const std::string name = choice("type", fallback, names, meaning);
    for (const auto& row : table) {
      if (row.name == name) return row;
    }
    return *std::begin(table);  // the type is missing, which `finish` reports
  }
  // For a key that takes several forms, which the caller checks; `forms` is their JSON Schema, for editors. The
  // fallback is JSON text too, or empty if the key is required.
  Json any(std::string_view key, std::string_view fallback, std::string_view forms, std::string_view meaning);

  Section section(std::string_view key);
  std::optional<Section> nullable_section(std::string_view key, std::string_view meaning);
  std::vector<Section> list(std::string_view key, std::string_view meaning);

  bool has(std::string_view key) const;
  // Whether a length was given, and with no unit.
  bool lacks_unit(std::string_view key) const;
  // What the full config has in place of a value that must not be shown or saved.
  void show_as(std::string_view key, const Json& value);
  [[noreturn]] void refuse(std::string_view key, std::string_view why) const;

 private:
  friend class ConfigReader;
  Section(ConfigReader& reader, const Json& given, std::string path, std::string pointer);

  std::string path_of(std::string_view key) const;
  std::string pointer_to(std::string_view key) const;
  void declare(Declaration::Kind kind, std::string_view key, const std::optional<Json>& fallback,
               std::string_view meaning, const Json& forms);
  // Returns the key's value: the given one, else the fallback, else nothing.
  std::optional<Json> resolve(std::string_view key, const std::optional<Json>& fallback);
  std::optional<Json> take(std::string_view key, const std::optional<Json>& fallback, std::string_view meaning,
                           const Json& forms);
  Section child(const Json& given, std::string path, std::string pointer);
  template <class T>
  T convert(std::string_view key, const Json& value, Range range) const;

  ConfigReader* reader_;
  const Json* given_;
  std::string path_;     // for people: "algorithms[0]"
  std::string pointer_;  // into the resolved config: "/algorithms/0"
};

class ConfigReader {
 public:
  explicit ConfigReader(Json given);
  ~ConfigReader();

  Section root();
  // Refuses unknown and missing keys, and returns the config with every default filled in.
  Json finish() const;
  const std::vector<Declaration>& declarations() const { return declarations_; }
  // The keys whose value is a length in tokens.
  const std::vector<std::string>& token_lengths() const { return token_lengths_; }

 private:
  friend class Section;
  void refuse_unknown_keys(const Json& given, const Json& resolved, const std::string& path) const;
  [[noreturn]] void refuse_unknown_key(const std::string& key, const Json& known, const std::string& prefix) const;

  std::unique_ptr<Json> given_;
  std::unique_ptr<Json> resolved_;
  std::vector<Declaration> declarations_;
  std::vector<std::string> token_lengths_;
};

// Applies "a.b=VALUE", where VALUE is JSON or else a string, and a number in the path indexes a list.
void apply_override(Json& config, const std::string& assignment);

}  // namespace trainer
