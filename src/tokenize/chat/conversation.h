// A conversation, before any template has written it out.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/json.h"

namespace trainer {

struct Conversation {
  void add(std::string_view role, std::string_view text) { messages.push_back({{"role", role}, {"content", text}}); }

  // Each has a "role". Its "content", if it has one, is text or a list of text parts; its "tool_calls" are a list of
  // objects; and its "reasoning_content" is text.
  Json messages = Json::array();
  Json variables = Json::object();  // for the template: "tools", and the record's "chat_template_kwargs"
  size_t completion_start = 0;      // the messages before it are a prompt
  std::vector<size_t> unlearned;    // the messages that are marked as not to be learned, in order
  bool is_pair = false;             // whether the messages were a plain prompt, and its completion if there is one
  bool is_one_text = false;         // whether such a pair was cut out of one text, which gets no template
};

// The object with a tool's or a call's "name", which may stand under "function".
template <class Object>
Object& function_of(Object& tool) {
  return tool.contains("function") ? tool["function"] : tool;
}

// A message's content as one text.
inline std::string joined_text(const Json& content) {
  if (content.is_string()) return content;
  std::string text;
  for (const Json& part : content) text += part["text"].get_ref<const std::string&>();
  return text;
}

}  // namespace trainer
