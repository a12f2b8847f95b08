// Tells chat templates apart without running them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace trainer {

struct JinjaOutline {
  // A hash of everything but the default system prompt, the spacing within tags and the spelling of strings.
  std::string fingerprint;
  // From the first string that is a whole system turn of ChatML.
  std::optional<std::string> default_system;
};

// Nothing if the text is broken, or uses an escape that is not understood.
std::optional<JinjaOutline> outline_of(std::string_view jinja);

}  // namespace trainer
