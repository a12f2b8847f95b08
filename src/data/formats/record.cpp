#include "data/formats/record.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/json_tree.h"
#include "data/formats/text_reader.h"
#include "storage/mds/reader.h"

namespace trainer {
namespace {

// Fills a record straight from the parser's events, which is several times faster than building a tree.
class RecordParser final : public nlohmann::json_sax<Json> {
 public:
  explicit RecordParser(std::string_view line) : line_(line) {}

  Record record;
  std::string problem;
  std::string problem_if_ids;  // beside text, "labels" may be anything
  bool has_conversation = false;

  bool start_object(size_t /*size*/) override { return (depth_ == 0 || other_value()) && ++depth_ > 0; }
  bool start_array(size_t /*size*/) override {
    if (depth_ == 1 && list_ != nullptr) {
      list_->emplace();
    } else if (!other_value()) {
      return false;
    }
    return ++depth_ > 0;
  }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }

  bool key(std::string& name) override {
    if (depth_ != 1) return true;
    key_ = name;
    has_conversation |= name == "messages" || name == "prompt";
    list_ = name == "input_ids"                                      ? &record.input_ids
            : name == "labels"                                       ? &record.labels
            : name == "attention_mask"                               ? &record.attention_mask
            : name == "completion_mask" || name == "assistant_masks" ? &record.target_mask
                                                                     : nullptr;
    const bool repeated = list_ != nullptr ? list_->has_value() : name == "text" && record.text;
    return !repeated || fail(fmt::format("\"{}\" is given twice", name));
  }

  bool number_integer(int64_t value) override {
    if (depth_ != 2 || list_ == nullptr) return other_value();
    (*list_)->push_back(value);
    return true;
  }
  bool number_unsigned(uint64_t value) override {
    return value <= INT64_MAX ? number_integer(static_cast<int64_t>(value)) : other_value();
  }
  // Data frames write whole numbers as 17.0.
  bool number_float(double value, const std::string& /*text*/) override {
    const bool whole = value == std::floor(value) && std::abs(value) <= 0x1p53;
    return whole ? number_integer(static_cast<int64_t>(value)) : other_value();
  }
  bool string(std::string& value) override {
    if (depth_ != 1 || key_ != "text") return other_value();
    record.text = std::move(value);
    return true;
  }
  bool null() override { return depth_ == 1 || other_value(); }
  bool boolean(bool value) override {
    return list_ == &record.attention_mask || list_ == &record.target_mask ? number_integer(value ? 1 : 0)
                                                                           : other_value();
  }
  bool binary(Json::binary_t& /*value*/) override { return other_value(); }

  bool parse_error(size_t column, const std::string& /*token*/, const nlohmann::detail::exception& error) override {
    return fail(fmt::format("broken JSON at column {}: {}", column, why_not_json(line_, column, error)));
  }

 private:
  // A value that no field takes: fine inside a field that is passed over, and wrong anywhere else.
  bool other_value() {
    if (depth_ == 0)
      return fail("each line must be one JSON object, {...}; `jq -c '.[]'` turns a list into such lines");
    if (list_ == nullptr) return true;
    problem_if_ids = fmt::format("\"{}\" must be a list of whole numbers", key_);
    return std::exchange(list_, nullptr) != &record.input_ids || fail(problem_if_ids);
  }

  bool fail(std::string why) {
    problem = std::move(why);
    return false;
  }

  std::string_view line_;
  int64_t depth_ = 0;
  std::string key_;
  std::optional<std::vector<int64_t>>* list_ = nullptr;
};

bool has(const Json& object, const char* key) { return object.contains(key) && !object[key].is_null(); }

bool has_any(const Json& object, const char* key) {
  if (!has(object, key)) return false;
  return !(object[key].is_string() ? object[key].get_ref<const std::string&>().empty() : object[key].empty());
}

// For a field that would change the text or the loss, and so must not just be passed over.
void refuse_any(const Json& object, const char* key) {
  if (has_any(object, key)) throw InputError("\"{}\" is not supported", key);
}

// A string, or the list of typed parts that APIs write.
std::string content_of(const Json& content) {
  if (content.is_string()) return content;
  std::string text;
  for (const Json& part : content.is_array() ? content : Json::array({nullptr})) {
    if (!has(part, "text") || !part["text"].is_string()) {
      throw InputError("a message's \"content\" must be text, not {}", quote(content));
    }
    text += part["text"];
  }
  return text;
}

// The turns that a record has outside its prompt or its messages.
std::vector<Message> opening_turns(const Json& fields) {
  for (const char* key : {"tools", "functions"}) refuse_any(fields, key);
  if (!has_any(fields, "system")) return {};
  return {{"system", content_of(fields["system"])}};
}

void read_conversation(const Json& fields, Record& record) {
  const char* answer = has(fields, "completion") ? "completion" : "response";
  if (has(fields, "messages")) {
    record.conversation = Conversation{opening_turns(fields)};
    return add_messages(fields["messages"], record.conversation->messages);
  }
  if (!has(fields, "prompt") || !has(fields, answer)) return;

  std::vector<Message>& messages = record.conversation.emplace(prompt_of(fields)).messages;
  if (fields["prompt"].is_string()) {
    if (!fields[answer].is_string()) throw InputError("\"{}\" must be text, not {}", answer, quote(fields[answer]));
    return messages.push_back({"assistant", fields[answer]});
  }
  if (std::ranges::count(messages, "assistant", &Message::role) > 0) {
    throw InputError(
        R"(an assistant's turn in "prompt" would be trained on; if it should be, write all as "messages")");
  }
  add_messages(fields[answer], messages);
}

// In llm-foundry's fine-tuning data, `input_ids` is only the prompt, and `labels` is the response that follows it.
void add_turn(const std::vector<int64_t>& prompt, const std::vector<int64_t>& response, Record& record) {
  if (!record.input_ids) record.input_ids = record.labels.emplace();
  record.input_ids->insert(record.input_ids->end(), prompt.begin(), prompt.end());
  record.labels->resize(record.input_ids->size(), kNoTarget);
  for (auto* list : {&*record.input_ids, &*record.labels}) list->insert(list->end(), response.begin(), response.end());
}

void add_turns(const Json& turns, Record& record) {
  add_turn({}, {}, record);
  for (const Json& turn : turns) {
    const Record parts = Record::parse(to_text(turn));
    if (!parts.input_ids || !parts.labels) throw InputError(R"(each of "turns" needs "input_ids" and "labels")");
    add_turn(*parts.input_ids, *parts.labels, record);
  }
}

// The bytes of a number or of a pickle could pass for text.
Json field_of(const MdsValue& value) {
  if (value.encoding == "json") return parse_json(value.bytes, std::string(value.name));
  if (value.encoding == "bytes" || value.encoding.starts_with("str")) return value.bytes;
  throw InputError(R"(the column "{}" ({}) is neither text nor JSON)", value.name, value.encoding);
}

}  // namespace

void add_messages(const Json& list, std::vector<Message>& messages) {
  if (!list.is_array()) throw InputError("expected a list of messages, not {}", quote(list));
  for (const Json& message : list) {
    for (const char* key : {"tool_calls", "function_call", "reasoning", "reasoning_content", "thinking"})
      refuse_any(message, key);
    if (has(message, "weight") && message["weight"] != 1) throw InputError(R"(a message's "weight" is not supported)");
    if (!has(message, "role") || !message["role"].is_string() || !has(message, "content")) {
      throw InputError(R"(a message needs a "role" and a "content", and this is {})", quote(message));
    }
    messages.push_back({message["role"], content_of(message["content"])});
  }
}

Record Record::parse(std::string_view line) {
  // The parser would take a zero byte for the end of the line, and so lose whatever follows it.
  if (line.find('\0') != std::string_view::npos) throw InputError("it holds a zero byte; {}", kEncodingAdvice);
  RecordParser parser(line);
  if (!Json::sax_parse(line, &parser)) throw InputError("{}", parser.problem);
  if (parser.record.input_ids && !parser.problem_if_ids.empty()) throw InputError("{}", parser.problem_if_ids);
  if (!parser.record.input_ids && parser.has_conversation)
    read_conversation(parse_json(line, "the record"), parser.record);
  return std::move(parser.record);
}

Record Record::of(const MdsSample& sample) {
  Record record;
  const auto integers = [&](const char* name) -> std::optional<std::vector<int64_t>> {
    const auto value = sample.column(name);
    return value ? std::optional(value->integers()) : std::nullopt;
  };
  const auto with_ids = [&](const MdsValue& ids) {
    return Record{.input_ids = ids.integers(),
                  .labels = integers("labels"),
                  .attention_mask = integers("attention_mask"),
                  .target_mask = integers(sample.column("completion_mask") ? "completion_mask" : "assistant_masks")};
  };
  const auto tokens = sample.column("tokens");
  if (tokens && (tokens->encoding.starts_with("ndarray") || tokens->encoding == "bytes")) {  // else it is a count
    record = with_ids(*tokens);
  } else if (const auto turns = sample.column("turns")) {
    add_turns(parse_json(turns->bytes, "turns"), record);
  } else if (const auto ids = sample.column("input_ids")) {
    if (const auto labels = sample.column("labels"); labels && ids->encoding == "bytes") {
      add_turn(ids->integers(), labels->integers(), record);  // as llm-foundry wrote it before there were turns
    } else {
      record = with_ids(*ids);
    }
  } else {
    Json fields = Json::object();
    for (const char* name : {"text", "messages", "prompt", "completion", "response", "system", "tools", "functions"}) {
      if (const auto value = sample.column(name)) fields[name] = field_of(*value);
    }
    if (fields["text"].is_string()) record.text = fields["text"];
    read_conversation(fields, record);
  }
  return record;
}

Conversation prompt_of(const Json& fields) {
  std::vector<Message> messages = opening_turns(fields);
  const Json& prompt = fields["prompt"];
  const bool is_pair = prompt.is_string() && messages.empty();
  prompt.is_string() ? messages.push_back({"user", prompt}) : add_messages(prompt, messages);
  return {std::move(messages), is_pair};
}

Content Record::content() const {
  if (input_ids) return Content::kIds;
  if (conversation) return Content::kConversations;
  if (text) return Content::kText;
  throw InputError(R"(a record needs "text", "input_ids", "messages", or "prompt" and "completion")");
}

Row Record::row(int64_t vocab) const {
  if (!input_ids) throw InputError("it has no \"input_ids\", as the first record has");
  const std::vector<int64_t>& ids = *input_ids;
  for (const auto& [list, name] :
       {std::pair{&labels, "labels"}, {&attention_mask, "attention_mask"}, {&target_mask, "completion_mask"}}) {
    if (*list && (*list)->size() != ids.size()) {
      throw InputError(R"("{}" has {} entries and "input_ids" {})", name, (*list)->size(), ids.size());
    }
  }
  const auto checked = [&](int64_t id, std::string_view name) {
    if (id < 0 || id >= vocab) throw InputError("the {} {} is outside the model's vocabulary of {}", name, id, vocab);
    return static_cast<int32_t>(id);
  };
  Row row;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (attention_mask && (*attention_mask)[i] == 0) continue;
    const int64_t label = target_mask && (*target_mask)[i] == 0 ? kNoTarget : labels ? (*labels)[i] : ids[i];
    row.ids.push_back(checked(ids[i], "id"));
    row.labels.push_back(label == kNoTarget ? kNoTarget : checked(label, "label"));
  }
  return row;
}

}  // namespace trainer
