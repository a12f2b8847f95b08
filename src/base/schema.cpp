#include "base/schema.h"

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"

namespace trainer {
namespace {

using Kind = Declaration::Kind;

std::string section_of(const Declaration& declaration) {
  return declaration.pointer.substr(0, declaration.pointer.rfind('/'));
}
std::string name_of(const Declaration& declaration) {
  return declaration.pointer.substr(declaration.pointer.rfind('/') + 1);
}

// The values of a key that may make further keys appear.
Json branches_of(const Declaration& declaration) {
  if (declaration.kind == Kind::kSection) return Json::array({Json::object()});
  if (declaration.kind == Kind::kList) return Json::array({Json::array({Json::object()})});
  return name_of(declaration) == "type" ? Json::parse(declaration.forms).at("enum") : Json::array();
}

// Holds for a section whose type is one of these, where "" stands for none.
Json type_is_among(std::vector<std::string> types) {
  const bool may_be_absent = std::erase(types, "") > 0;
  const Json present = {{"required", Json::array({"type"})}};
  if (types.empty()) return {{"not", present}};
  Json condition = {{"properties", {{"type", {{"enum", types}}}}}};
  if (!may_be_absent) condition.update(present);
  return condition;
}

// Takes the keys that all types describe alike out of them. Each keeps a `true`, so that it still allows the key.
Json take_common_keys(Json& types) {
  Json common = Json::object();
  for (const auto& item : types.front()["properties"].items()) {
    const auto has_it = [&](const Json& type) { return type["properties"].value(item.key(), Json()) == item.value(); };
    if (std::all_of(types.begin(), types.end(), has_it)) common[item.key()] = item.value();
  }
  for (Json& type : types) {
    for (const auto& item : common.items()) type["properties"][item.key()] = true;
  }
  return common;
}

// One rule for each group of types that have the same keys.
Json rules_for(const Json& types) {
  Json rules = Json::array();
  for (const Json& keys : types) {
    std::vector<std::string> alike;
    for (const auto& type : types.items()) {
      if (type.value() == keys) alike.push_back(type.key());
    }
    const Json rule = {{"if", type_is_among(alike)}, {"then", keys}};
    if (std::find(rules.begin(), rules.end(), rule) == rules.end()) rules.push_back(rule);
  }
  return rules;
}

}  // namespace

OptionSurvey::OptionSurvey(const std::function<void(ConfigReader&)>& read, const std::vector<std::string>& starts) {
  std::deque<Json> configs;
  for (const std::string& start : starts) configs.push_back(Json::parse(start));
  for (std::set<std::string> taken; !configs.empty(); configs.pop_front()) {
    ConfigReader reader(configs.front());
    try {
      read(reader);
    } catch (const InputError&) {  // what was declared until then still counts
    }
    record(configs.front(), reader.declarations());
    for (const Declaration& declaration : reader.declarations()) {
      for (const Json& value : branches_of(declaration)) {
        if (!taken.insert(declaration.pointer + to_text(value)).second) continue;
        configs.emplace_back(configs.front())[Json::json_pointer(declaration.pointer)] = value;
      }
    }
  }
}

void OptionSurvey::record(const Json& config, const std::vector<Declaration>& declarations) {
  const auto first = std::ssize(sections_);
  for (const Declaration& declaration : declarations) {
    const std::string section = section_of(declaration);
    auto surveyed = std::ranges::find(sections_.begin() + first, sections_.end(), section, &SurveyedSection::section);
    if (surveyed == sections_.end()) {
      const Json::json_pointer type(section + "/type");
      surveyed = sections_.insert(surveyed, {section, config.contains(type) ? config.at(type).get<std::string>() : ""});
    }
    // Where a type is missing the reader goes on as if it were the first, but those keys are not this section's.
    const auto is_missing_type = [&](const Declaration& earlier) {
      return name_of(earlier) == "type" && earlier.fallback.empty() && surveyed->type.empty();
    };
    if (std::ranges::none_of(surveyed->declarations, is_missing_type)) surveyed->declarations.push_back(declaration);
  }
}

std::vector<Declaration> OptionSurvey::declarations() const {
  std::vector<Declaration> all;
  for (const SurveyedSection& surveyed : sections_) std::ranges::copy(surveyed.declarations, std::back_inserter(all));
  return all;
}

Json OptionSurvey::describe_key(const Declaration& declaration) const {
  Json key = Json::object();
  if (!declaration.meaning.empty()) key["description"] = declaration.meaning;
  if (!declaration.fallback.empty()) key["default"] = Json::parse(declaration.fallback);
  key.update(Json::parse(declaration.forms));
  if (declaration.kind == Kind::kSection) key.update(describe_section(declaration.pointer));
  if (declaration.kind == Kind::kList) {
    key["items"] = {{"type", "object"}};
    key["items"].update(describe_section(declaration.pointer + "/0"));
  }
  return key;
}

// A key is allowed if any reading declared it, and required if each one required it.
Json OptionSurvey::describe_type(const std::string& section, const std::string& type) const {
  Json properties = Json::object();
  std::multiset<std::string> demands;
  size_t readings = 0;
  for (const SurveyedSection& surveyed : sections_) {
    if (surveyed.section != section || surveyed.type != type) continue;
    ++readings;
    for (const Declaration& declaration : surveyed.declarations) {
      const std::string name = name_of(declaration);
      if (!properties.contains(name)) properties[name] = describe_key(declaration);
      // A key that may be a section or a list of such sections is declared as a value first, and then as what it is.
      if (declaration.kind == Kind::kSection && properties[name].contains("minItems")) {
        const Json keys = describe_section(declaration.pointer);
        properties[name].update(keys);
        properties[name]["items"] = {{"type", "object"}};
        properties[name]["items"].update(keys);
      }
      if (declaration.fallback.empty()) demands.insert(name);
    }
  }
  Json keys = {{"properties", properties}, {"additionalProperties", false}};
  for (const auto& property : properties.items()) {
    if (demands.count(property.key()) == readings) keys["required"].push_back(property.key());
  }
  return keys;
}

Json OptionSurvey::describe_section(const std::string& section) const {
  Json types = Json::object();
  for (const SurveyedSection& surveyed : sections_) {
    if (surveyed.section == section && !types.contains(surveyed.type)) {
      types[surveyed.type] = describe_type(section, surveyed.type);
    }
  }
  if (types.size() == 1) return types.front();
  const Json common = take_common_keys(types);
  return {{"properties", common}, {"allOf", rules_for(types)}};
}

Json OptionSurvey::schema() const {
  Json schema = {{"$schema", "http://json-schema.org/draft-07/schema#"},
                 {"allowComments", true},  // Visual Studio Code's own keyword
                 {"type", "object"}};
  schema.update(describe_section(""));
  return schema;
}

}  // namespace trainer
