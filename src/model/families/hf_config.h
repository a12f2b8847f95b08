// Reads the fields of Hugging Face's config.json. Unlike our own config, it holds many keys that do not concern us, and
// null means "not set". Every call refuses a value that it cannot use, by the file and the key.
#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/options.h"
#include "base/text.h"

namespace trainer {

class HfConfig {
 public:
  // `asked` collects the keys that are looked for, as JSON pointers. `pointer` is that of `json`.
  HfConfig(const Json& json, std::string origin, std::set<std::string>* asked = nullptr, std::string pointer = {})
      : json_(json), origin_(std::move(origin)), asked_(asked), pointer_(std::move(pointer)) {
    if (!json_.is_object()) refuse("expected a JSON object");
  }

  // Whether the key is there, even as null; and whether it is set.
  bool mentions(const char* key) const {
    if (asked_ != nullptr) asked_->insert(pointer_ + "/" + key);
    return json_.contains(key);
  }
  bool has(const char* key) const { return mentions(key) && !at(key).is_null(); }
  const Json& at(const char* key) const { return json_[key]; }
  HfConfig nested(const char* key) const {
    return {at(key), fmt::format("{}: {}", origin_, key), asked_, pointer_ + "/" + key};
  }
  const std::string& pointer() const { return pointer_; }

  // Without a fallback, a key is required. Fallbacks are those of transformers' config classes.
  int64_t size(const char* key, std::optional<int64_t> fallback = {}) const {
    return read(key, fallback, "a whole number, " + kSize.describe(),
                [](const Json& value) { return value.is_number_integer() && kSize.contains(value.get<double>()); });
  }

  int64_t layers(const char* key) const {
    if (size(key) > 4096) refuse("its sizes are impossibly large");
    return size(key);
  }

  double positive(const char* key, std::optional<double> fallback = {}) const {
    return read(key, fallback, "a number above 0", [](const Json& value) { return value.is_number() && value > 0; });
  }

  // For what null turns off, which gives 0. The fallback is for a key that is left out.
  int64_t size_or_off(const char* key, int64_t fallback) const { return size(key, mentions(key) ? 0 : fallback); }
  double positive_or_off(const char* key, double fallback) const { return positive(key, mentions(key) ? 0 : fallback); }

  // A list of at least `count` values, each of which is `what`.
  template <class T, class Accepts>
  std::vector<T> list(const char* key, int64_t count, std::string_view what, const Accepts& accepts) const {
    return read<std::vector<T>>(key, {}, fmt::format("a list of {}, each {}", count, what), [&](const Json& value) {
      return value.is_array() && std::ssize(value) >= count && std::all_of(value.begin(), value.end(), accepts);
    });
  }

  bool flag(const char* key, bool fallback) const {
    return read<bool>(key, fallback, "true or false", [](const Json& value) { return value.is_boolean(); });
  }

  std::string one_of(const char* key, const std::optional<std::string>& fallback,
                     const std::vector<std::string>& supported) const {
    return read(key, fallback, "one of " + joined(supported), [&](const Json& value) {
      return value.is_string() && std::ranges::count(supported, value.get<std::string>()) > 0;
    });
  }

  // For a feature that we lack: it must be unset, or have the value that turns it off.
  void require_off(const char* key, const Json& off) const {
    if (has(key) && at(key) != off) refuse(fmt::format("{} = {} is not supported", key, quote(at(key))));
  }

  [[noreturn]] void refuse(std::string_view why) const { throw InputError("{}: {}", origin_, why); }

 private:
  template <class T, class Accepts>
  T read(const char* key, const std::optional<T>& fallback, const std::string& expected, const Accepts& accepts) const {
    if (!has(key)) {
      if (!fallback) refuse(fmt::format("{} is missing", key));
      return *fallback;
    }
    if (!accepts(at(key))) refuse(fmt::format("{} must be {}, not {}", key, expected, quote(at(key))));
    return at(key).get<T>();
  }

  const Json& json_;
  std::string origin_;
  std::set<std::string>* asked_;
  std::string pointer_;
};

}  // namespace trainer
