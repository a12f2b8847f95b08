#include "data/formats/field_names.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "data/formats/record_forms.h"

namespace trainer {

FieldNames::FieldNames(const Json& given, bool of_pairs) : of_pairs_(of_pairs) {
  if (given.is_null()) return;
  if (!given.is_object())
    throw InputError(R"(expected an object such as {{"prompt": "question"}}, not {})", quote(given));
  const std::vector<std::string> known = known_fields(of_pairs);
  const auto is_known = [&](const std::string& name) { return std::ranges::count(known, name) > 0; };
  for (const auto& [name, value] : given.items()) {
    if (!value.is_null() && (!value.is_string() || value.get_ref<const std::string&>().empty()))
      throw InputError("{} must be the name of a field, or null, not {}", quote(name), quote(value));
    const std::string field = value.is_null() ? "" : value.get<std::string>();
    if (!is_known(name) && is_known(field))
      throw InputError("our name comes first, and then the file's: {}", trainer::to_text({{field, name}}));
    if (!is_known(name)) {
      const auto nearest = nearest_word(name, known);
      throw InputError("training reads no field {}; {}", quote(name),
                       nearest ? fmt::format("did you mean {}?", quote(*nearest)) : "it reads " + joined(known));
    }
    const auto is_same = [&](const auto& pair) { return pair.second == field; };
    if (const auto other = std::ranges::find_if(renamed_, is_same); other != renamed_.end() && !field.empty())
      throw InputError("{} cannot be both {} and {}", quote(field), quote(other->first), quote(name));
    renamed_[name] = field;
  }
}

std::string_view FieldNames::ours(std::string_view theirs) const {
  for (const auto& [our_name, their_name] : renamed_) {
    if (!their_name.empty() && their_name == theirs) return our_name;
  }
  return renamed_.contains(theirs) ? "" : theirs;
}

std::string_view FieldNames::theirs(std::string_view ours) const {
  if (const auto found = renamed_.find(ours); found != renamed_.end()) return found->second;
  return this->ours(ours) == ours ? ours : "";
}

std::string FieldNames::to_text() const {
  Json object = Json::object();
  for (const auto& [ours, theirs] : renamed_) object[ours] = theirs.empty() ? Json() : Json(theirs);
  return trainer::to_text(object);
}

}  // namespace trainer
