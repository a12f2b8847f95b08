// A parsed tokenizer.json, read through accessors that refuse a wrong value by its path.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace trainer {

class Definition;

// A value in a definition, which must outlive it. A missing value reads as null.
class Field {
 public:
  Field operator[](std::string_view key) const;

  bool is_null() const;
  bool is_text() const;
  const std::string& text() const;
  char32_t character() const;
  bool flag(bool fallback = false) const;
  double number() const;
  int32_t id() const;
  std::vector<Field> items(size_t most = std::numeric_limits<size_t>::max()) const;
  std::vector<std::pair<std::string_view, Field>> members() const;
  // The steps of a normalizer or the like, in order: none if it is null, and those under `key` if it is a Sequence.
  std::vector<Field> steps(std::string_view key) const;

  [[noreturn]] void refuse(std::string_view why) const;
  // Names the value, and what could stand in its place.
  [[noreturn]] void refuse_unsupported(std::string_view supported) const;

 private:
  friend class Definition;
  Field(const Definition& definition, const nlohmann::json& value, std::string missing_path = {})
      : definition_(&definition), nearest_(&value), missing_path_(std::move(missing_path)) {}

  const nlohmann::json& value() const;

  const Definition* definition_;
  const nlohmann::json* nearest_;  // the value, or the object from which it is missing
  std::string missing_path_;
};

class Definition {
 public:
  Definition(std::string_view text, std::string origin);
  ~Definition();

  Field root() const { return {*this, *root_}; }

 private:
  friend class Field;

  std::string origin_;
  std::unique_ptr<nlohmann::json> root_;  // not `Json`, which takes quadratic time to hold a vocabulary
};

}  // namespace trainer
