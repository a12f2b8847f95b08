#include "tokenize/vocabulary.h"

#include <algorithm>
#include <vector>

namespace trainer {

Vocabulary::Vocabulary(const Field& definition) {
  const auto members = definition.members();
  if (members.empty()) definition.refuse("must not be empty");
  ids_.reserve(members.size());
  std::vector<bool> taken;
  for (const auto& [token, field] : members) {
    const int32_t id = field.id();
    add(token, id);
    taken.resize(id_limit_);
    if (taken[id]) field.refuse("another token has the same id");
    taken[id] = true;
  }
}

void Vocabulary::add(std::string_view token, int32_t id) {
  ids_.emplace(token, id);
  id_limit_ = std::max(id_limit_, id + 1);
}

std::optional<int32_t> Vocabulary::find(std::string_view token) const {
  const auto found = ids_.find(token);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

}  // namespace trainer
