#include "data/formats/conversation_fields.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json_tree.h"
#include "base/text.h"

namespace trainer {
namespace {

// Any other is more likely a name for the assistant, whose turns would then have no targets.
constexpr std::string_view kRoles[] = {"system",  "user",     "assistant",   "tool",       "developer",
                                       "ipython", "function", "observation", "environment"};
// ShareGPT's names for them.
constexpr std::pair<std::string_view, std::string_view> kSpeakers[] = {
    {"human", "user"},       {"gpt", "assistant"},         {"chatgpt", "assistant"}, {"bing", "assistant"},
    {"bard", "assistant"},   {"bot", "assistant"},         {"model", "assistant"},   {"function_call", "assistant"},
    {"observation", "tool"}, {"function_response", "tool"}};
constexpr const char* kWeights[] = {"weight", "loss_weight", "loss_mask", "step_loss_mask",
                                    "train",  "training",    "loss"};
constexpr const char* kReasonings[] = {"reasoning_content", "thinking", "reasoning"};

bool has(const Json& object, const char* key) { return object.contains(key) && !object[key].is_null(); }

bool is_empty(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

bool has_any(const Json& object, const char* key) { return has(object, key) && !is_empty(object[key]); }

// Tables often hold a list or an object as JSON text. Null if the field is absent or empty.
Json structure_in(const Json& object, const char* key, Json::value_t type) {
  if (!has_any(object, key)) return nullptr;
  Json value = object[key].is_string() ? json_or_null(object[key].get_ref<const std::string&>()) : object[key];
  if (value.type() != type) {
    throw InputError("\"{}\" must be {}, not {}", key, type == Json::value_t::array ? "a list" : "an object",
                     quote(object[key]));
  }
  return value.empty() ? Json() : std::move(value);
}

Json objects_in(const Json& object, const char* key) {
  Json list = structure_in(object, key, Json::value_t::array);
  for (Json& each : list) {
    Json parsed = each.is_string() ? json_or_null(each.get_ref<const std::string&>()) : each;
    if (!parsed.is_object()) throw InputError("each of \"{}\" must be an object, not {}", key, quote(each));
    each = std::move(parsed);
  }
  return list;
}

// A string, or the list of typed parts that APIs write.
Json checked_content(Json content) {
  if (content.is_string()) return content;
  const auto is_text = [](const Json& part) { return has(part, "text") && part["text"].is_string(); };
  if (!content.is_array() || !std::ranges::all_of(content, is_text))
    throw InputError("a message's \"content\" must be text, not {}", quote(content));
  for (Json& part : content) part = {{"type", "text"}, {"text", part["text"]}};
  return content;
}

// Removes the field. Nothing if the message lacks it.
std::optional<bool> take_flag(Json& message, const char* key) {
  if (!message.contains(key)) return std::nullopt;
  const Json value = message[key];
  message.erase(key);
  if (value.is_boolean()) return value.get<bool>();
  if (value != 0 && value != 1)
    throw InputError("a message's \"{}\" must be 0, 1, true or false, not {}", key, quote(value));
  return value == 1;
}

bool take_whether_learned(Json& message) {
  bool is_learned = !take_flag(message, "masked").value_or(false);
  for (const char* key : kWeights) is_learned &= take_flag(message, key).value_or(true);
  return is_learned;
}

// As transformers does, it gives the reasoning under both names that templates read.
void name_reasoning(Json& message) {
  for (const char* key : kReasonings) {
    if (message.contains(key) && is_empty(message[key])) message.erase(key);
  }
  const auto* key = std::ranges::find_if(kReasonings, [&](const char* name) { return message.contains(name); });
  if (key == std::end(kReasonings)) return;
  const Json reasoning = message[*key];
  if (!reasoning.is_string()) throw InputError("a message's \"{}\" must be text, not {}", *key, quote(reasoning));
  if (!message.contains("thinking")) message["thinking"] = reasoning;
  message["reasoning_content"] = reasoning;
}

void check_calls(Json& message) {
  if (has_any(message, "function_call"))
    throw InputError(R"("function_call" is not supported; write it as "tool_calls")");
  Json calls = objects_in(message, "tool_calls");
  for (const Json& call : calls) {
    if (!has(function_of(call), "name") || !function_of(call)["name"].is_string())
      throw InputError(R"(a tool call needs a "name", and this is {})", quote(call));
  }
  if (calls.is_null()) {
    message.erase("tool_calls");
  } else {
    message["tool_calls"] = std::move(calls);
  }
}

void add_message(const Json& given, Conversation& conversation) {
  const auto has_substance = [&] {
    return has(given, "content") || has_any(given, "tool_calls") || has_any(given, "function_call");
  };
  if (!has(given, "role") || !given["role"].is_string() || !has_substance())
    throw InputError(R"(a message needs a "role" and a "content", and this is {})", quote(given));
  if (std::ranges::count(kRoles, given["role"].get_ref<const std::string&>()) == 0)
    throw InputError(R"(the role {} is not supported; write "system", "user", "assistant" or "tool")",
                     quote(given["role"]));

  // Without null fields, as in transformers. It is filled as the vector that it is, since `emplace` searches all keys.
  Json::object_t fields;
  for (const auto& field : given.get_ref<const Json::object_t&>()) {
    if (!field.second.is_null()) fields.push_back(field);
  }
  Json message = std::move(fields);
  if (message.contains("content")) message["content"] = checked_content(std::move(message["content"]));
  if (!take_whether_learned(message)) conversation.unlearned.push_back(conversation.messages.size());
  name_reasoning(message);
  check_calls(message);
  conversation.messages.push_back(std::move(message));
}

// ShareGPT and LLaMA-Factory write a call, or a list of them, as JSON text.
void add_calls(const Json& written, Json& message) {
  Json calls = written.is_string() ? json_or_null(written.get_ref<const std::string&>()) : written;
  if (calls.is_object()) calls = Json::array({calls});
  if (!calls.is_array()) throw InputError("a tool call must be JSON, not {}", quote(written));
  if (!has(message, "tool_calls") || !message["tool_calls"].is_array()) message["tool_calls"] = Json::array();
  for (const Json& call : calls) message["tool_calls"].push_back({{"type", "function"}, {"function", call}});
}

// LLaMA-Factory's parts have a "value", and reasoning and calls are among them.
Json without_valued_parts(Json message) {
  const auto is_valued = [](const Json& part) {
    return has(part, "type") && has(part, "value") && part["value"].is_string() &&
           (part["type"] == "text" || part["type"] == "reasoning" || part["type"] == "tool_call");
  };
  if (!has_any(message, "content") || !message["content"].is_array() ||
      !std::ranges::all_of(message["content"], is_valued))
    return message;
  std::string text, reasoning;
  for (const Json& part : std::exchange(message["content"], nullptr)) {
    if (part["type"] == "tool_call") {
      add_calls(part["value"], message);
    } else {
      (part["type"] == "text" ? text : reasoning) += part["value"].get_ref<const std::string&>();
    }
  }
  message["content"] = text;
  if (!reasoning.empty()) message["reasoning_content"] = reasoning;
  return message;
}

// A message under other names, ShareGPT's or those of `data.fields`, as one with a "role" and a "content".
Json with_our_names(Json message, const FieldNames& names) {
  const bool is_sharegpt = !has(message, "role") && has(message, "from");
  const auto take = [&](const char* ours, const char* in_sharegpt) {
    const std::string theirs(names.renamed().contains(ours) ? names.theirs(ours) : is_sharegpt ? in_sharegpt : ours);
    if (theirs == ours || !has(message, theirs.c_str())) return false;
    Json value = std::move(message[theirs]);
    message.erase(theirs);
    message[ours] = std::move(value);
    return true;
  };
  take("content", "value");
  if (!take("role", "from") || !message["role"].is_string()) return message;
  const std::string speaker = lower_case(message["role"].get<std::string>());
  const auto* known = std::ranges::find(kSpeakers, speaker, &std::pair<std::string_view, std::string_view>::first);
  message["role"] = known == std::end(kSpeakers) ? speaker : known->second;
  if (speaker == "function_call") add_calls(std::exchange(message["content"], ""), message);
  return message;
}

// A `Sequence` of the datasets library stores a list of objects as an object of lists. Null for any other value.
Json transposed(const Json& columns) {
  const auto is_column = [&](const Json& column) {
    return column.is_array() && column.size() == columns.front().size();
  };
  if (!columns.is_object() || columns.size() < 2 || !std::ranges::all_of(columns, is_column)) return nullptr;
  Json list = Json::array();
  for (const auto& [key, column] : columns.items()) {
    for (size_t i = 0; i < column.size(); ++i) list[i][key] = column[i];
  }
  return list;
}

void add_messages(const Json& given, const FieldNames& names, Conversation& conversation) {
  // Tables often hold the list as JSON text.
  Json unpacked = given.is_string() ? json_or_null(given.get_ref<const std::string&>()) : transposed(given);
  if (unpacked.is_object()) unpacked = transposed(unpacked);
  const Json& list = unpacked.is_array() ? unpacked : given;
  if (!list.is_array()) throw InputError("expected a list of messages, not {}", quote(list));
  for (const Json& message : list) add_message(without_valued_parts(with_our_names(message, names)), conversation);
}

// Some data sets have the whole conversation as the completion.
void drop_repeated_prompt(Conversation& conversation) {
  Json& messages = conversation.messages;
  const auto count = static_cast<int64_t>(conversation.completion_start);
  const auto start = messages.begin() + count;
  if (std::ssize(messages) <= 2 * count || !std::equal(messages.begin(), start, start)) return;
  messages.erase(start, start + count);
  std::erase_if(conversation.unlearned, [&](int64_t index) { return index >= count && index < 2 * count; });
  for (size_t& index : conversation.unlearned) index -= index < conversation.completion_start ? 0 : count;
}

// Empty if the field is absent.
std::string text_in(const Json& fields, const char* key) {
  if (!has(fields, key)) return "";
  if (!fields[key].is_string()) throw InputError("\"{}\" must be text, not {}", key, quote(fields[key]));
  return fields[key];
}

void add_alpaca(const Json& fields, Conversation& conversation) {
  for (const Json& pair : structure_in(fields, "history", Json::value_t::array)) {
    if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string())
      throw InputError(R"(each of "history" must be a question and its answer, not {})", quote(pair));
    conversation.add("user", pair[0].get_ref<const std::string&>());
    conversation.add("assistant", pair[1].get_ref<const std::string&>());
  }
  const std::string instruction = text_in(fields, "instruction"), input = text_in(fields, "input");
  conversation.add("user", instruction + (instruction.empty() || input.empty() ? "" : "\n") + input);
  conversation.add("assistant", text_in(fields, "output"));
}

// Some data sets have the system's turn both in a field and among the messages.
void drop_repeated_system(const Json& fields, Conversation& conversation) {
  Json& messages = conversation.messages;
  if (!has_any(fields, "system") || messages.size() < 2 || messages[1]["role"] != "system") return;
  if (joined_text(messages[1].value("content", Json(""))) != joined_text(messages[0]["content"])) return;
  messages.erase(0);
  for (size_t& index : conversation.unlearned) --index;
}

// What a record has outside its prompt or its messages.
Conversation opening_of(const Json& fields) {
  if (has_any(fields, "functions")) throw InputError(R"("functions" is not supported; write it as "tools")");
  Conversation conversation;
  if (Json arguments = structure_in(fields, "chat_template_kwargs", Json::value_t::object); !arguments.is_null())
    conversation.variables = std::move(arguments);
  if (Json tools = objects_in(fields, "tools"); !tools.is_null()) conversation.variables["tools"] = std::move(tools);
  if (has_any(fields, "system")) conversation.add("system", joined_text(checked_content(fields["system"])));
  return conversation;
}

}  // namespace

bool is_plain_text(const Json& value) {
  if (!value.is_string()) return false;
  const auto& text = value.get_ref<const std::string&>();
  const Json list = text.starts_with('[') ? json_or_null(text) : Json();
  const auto is_message = [](const Json& each) {
    return (each.contains("role") && each.contains("content")) || (each.contains("from") && each.contains("value"));
  };
  return list.empty() || !std::ranges::all_of(list, is_message);
}

Conversation conversation_of(const Json& fields, const FieldNames& names) {
  if (!has(fields, "prompt")) {
    Conversation conversation = opening_of(fields);
    if (has(fields, "instruction")) {
      add_alpaca(fields, conversation);
    } else {
      add_messages(fields.at(has(fields, "messages") ? "messages" : "conversations"), names, conversation);
      drop_repeated_system(fields, conversation);
    }
    return conversation;
  }
  Conversation conversation = prompt_of(fields, names);
  conversation.completion_start = conversation.messages.size();
  const char* key = has(fields, "completion") ? "completion" : "response";
  if (const Json& answer = fields.at(key); is_plain_text(answer)) {
    conversation.add("assistant", answer.get_ref<const std::string&>());
  } else if (answer.is_structured() || answer.is_string()) {
    conversation.is_pair = false;
    add_messages(answer.is_object() && transposed(answer).is_null() ? Json::array({answer}) : answer, names,
                 conversation);
    drop_repeated_prompt(conversation);
  } else {
    throw InputError("\"{}\" must be text or a list of messages, not {}", key, quote(answer));
  }
  return conversation;
}

Conversation prompt_of(const Json& fields, const FieldNames& names) {
  Conversation conversation = opening_of(fields);
  if (const Json& prompt = fields["prompt"]; is_plain_text(prompt)) {
    conversation.is_pair = conversation.messages.empty() && !conversation.variables.contains("tools");
    conversation.add("user", prompt.get_ref<const std::string&>());
  } else {
    add_messages(prompt, names, conversation);
  }
  return conversation;
}

}  // namespace trainer
