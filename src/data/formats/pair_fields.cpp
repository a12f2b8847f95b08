#include "data/formats/pair_fields.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "data/formats/conversation_fields.h"

namespace trainer {
namespace {

using Pair = std::array<Conversation, 2>;

// Removes the field. Null if it is absent.
Json take(Json& fields, const char* key) {
  Json value = fields.value(key, Json());
  fields.erase(key);
  return value;
}

// OpenAI's records have the messages and the tools under "input".
Json with_usual_names(Json fields) {
  if (!fields.contains("preferred_output")) return fields;
  const Json& input = fields["input"];
  if (!input.contains("messages")) throw InputError(R"("input" must have "messages", and it is {})", quote(input));
  return {{"prompt", input["messages"]},
          {"tools", input.value("tools", Json())},
          {"chosen", fields["preferred_output"]},
          {"rejected", fields["non_preferred_output"]}};
}

Conversation answered(Json fields, const Json& prompt, const Json& answer, const FieldNames& names) {
  fields["prompt"] = prompt;
  fields["completion"] = answer;
  return conversation_of(fields, names);
}

// As opposed to the assistant's part of one.
bool is_whole_conversation(const Json& answer, const char* key, const FieldNames& names) {
  if (is_plain_text(answer)) return false;
  if (!answer.is_structured() && !answer.is_string())
    throw InputError("\"{}\" must be text or a list of messages, not {}", key, quote(answer));
  const Json messages = at_place(quote(key), [&] { return answered({}, Json::array(), answer, names).messages; });
  if (messages.empty()) throw InputError("\"{}\" has no message", key);
  return messages[0]["role"] == "user" || messages[0]["role"] == "system" || messages[0]["role"] == "developer";
}

// Takes the prompt out of the fields, whatever its form. Null if there is none.
Json take_prompt(Json& fields, const FieldNames& names) {
  for (const char* key : {"prompt", "conversations", "messages"}) {
    if (fields.contains(key)) return take(fields, key);
  }
  if (!fields.contains("instruction")) return nullptr;
  Json alpaca = Json::object();
  for (const char* key : {"instruction", "input", "history"}) alpaca[key] = take(fields, key);
  Json messages = conversation_of(alpaca, names).messages;
  messages.erase(messages.size() - 1);  // the answer, which it lacks
  return messages;
}

// Data sets often keep a whole conversation, with the chosen answer, beside the two answers.
void take_answer_out_of_prompt(Pair& pair) {
  const size_t start = pair[0].completion_start;
  if (start == 0 || pair[0].messages[start - 1]["role"] != "assistant") return;
  const auto repeats = [&](const Conversation& side) {
    return side.messages.size() == start + 1 && side.messages[start] == side.messages[start - 1];
  };
  if (std::ranges::none_of(pair, repeats))
    throw InputError("its prompt ends with a turn of the assistant's, which is neither of its answers");
  for (Conversation& side : pair) side.messages.erase(--side.completion_start);
}

// As in TRL, each answer keeps at least its last element.
template <class Sequence>
size_t shared_length(const Sequence& one, const Sequence& other) {
  const size_t shared = std::ranges::mismatch(one, other).in1 - one.begin();
  const size_t shorter = std::min(one.size(), other.size());
  return shared == shorter && shared > 0 ? shared - 1 : shared;
}

Pair split_conversations(Json fields, const std::array<Json, 2>& answers, const FieldNames& names) {
  Pair pair;
  for (size_t side = 0; side < pair.size(); ++side) {
    fields["messages"] =
        answers[side].is_object() && answers[side].contains("role") && answers[side]["role"].is_string()
            ? Json::array({answers[side]})
            : answers[side];
    pair[side] = conversation_of(fields, names);
  }
  const size_t shared =
      shared_length(pair[0].messages.get_ref<const Json::array_t&>(), pair[1].messages.get_ref<const Json::array_t&>());
  for (Conversation& side : pair) {
    if (side.messages[shared]["role"] != "assistant")
      throw InputError("its two conversations must part at an answer, and message {} is none", shared + 1);
    side.completion_start = shared;
  }
  return pair;
}

// The prompt may end in the middle of a turn, so no template can write it.
Pair split_texts(const std::string& chosen, const std::string& rejected) {
  size_t shared = shared_length(chosen, rejected);
  while (shared > 0 && (chosen[shared] & 0xc0) == 0x80) --shared;
  if (shared > 0 && chosen[shared - 1] == ' ' && chosen[shared] != rejected[shared]) --shared;
  if (shared == 0) throw InputError(R"(it has no "prompt", and its two answers do not begin with one)");
  const auto completed_by = [&](std::string_view text) {
    Conversation side = {};
    side.add("user", text.substr(0, shared));
    side.add("assistant", text.substr(shared));
    side.completion_start = 1;
    side.is_pair = side.is_one_text = true;
    return side;
  };
  return {completed_by(chosen), completed_by(rejected)};
}

// Answers often begin alike, and their first words would then pass for the prompt.
void refuse_unread_prompt(const Record& record, const FieldNames& names) {
  const auto field = std::ranges::find_if(record.survey.unused, is_usual_prompt);
  if (field == record.survey.unused.end()) return;
  FieldNames mended = names;
  mended.rename("prompt", *field);
  throw InputError(R"(it has no "prompt"; to read its {} as that, set data.fields to {})", quote(*field),
                   mended.to_text());
}

int64_t first_target_of(const LabelledIds& row) {
  return std::ranges::find_if(row.labels, [](int32_t label) { return label != kNoTarget; }) - row.labels.begin();
}

}  // namespace

Pair pair_of(const Record& record, const FieldNames& names) {
  Json fields = with_usual_names(record.conversation);
  const std::array<Json, 2> answers = {take(fields, kAnswersOfPair[0]), take(fields, kAnswersOfPair[1])};
  const bool are_whole = is_whole_conversation(answers[0], kAnswersOfPair[0], names);
  if (are_whole != is_whole_conversation(answers[1], kAnswersOfPair[1], names))
    throw InputError("one of its answers is a whole conversation, and the other is not");
  const bool has_messages_as_prompt = fields.contains("prompt") && !is_plain_text(fields["prompt"]);
  const Json prompt = take_prompt(fields, names);
  // Beside whole conversations, data sets often repeat one of their turns, or all of the chosen one.
  if (are_whole && !has_messages_as_prompt) return split_conversations(std::move(fields), answers, names);
  if (!prompt.is_null()) {
    Pair pair = {answered(fields, prompt, answers[0], names), answered(fields, prompt, answers[1], names)};
    pair[0].is_pair = pair[1].is_pair = pair[0].is_pair && pair[1].is_pair;  // or one alone might get the template
    take_answer_out_of_prompt(pair);
    return pair;
  }
  refuse_unread_prompt(record, names);
  if (!is_plain_text(answers[0]) || !is_plain_text(answers[1]) || fields.contains("system") || fields.contains("tools"))
    throw InputError(R"(it has no "prompt", and its answers are not whole conversations)");
  return split_texts(answers[0], answers[1]);
}

std::array<LabelledIds, 2> encode_pair(const Pair& pair, const Tokenizer& tokenizer) {
  std::array<LabelledIds, 2> rows;
  for (size_t side = 0; side < pair.size(); ++side) {
    std::vector<LabelledIds> encoded = tokenizer.encode_conversation(pair[side]);
    if (encoded.size() > 1) {
      throw InputError(
          R"(its {} answer has several turns, which this chat template cannot write as one row; set data.train_on to "last_turn")",
          kAnswersOfPair[side]);
    }
    if (encoded.empty() || Row{encoded[0].ids, encoded[0].labels}.targets() == 0)
      throw InputError("its {} answer has no target", kAnswersOfPair[side]);
    rows[side] = std::move(encoded[0]);
  }
  // One answer may share a token with the prompt where the other does not. Both must follow the same ids.
  const auto is_one_turn = [](const Conversation& side) { return side.messages.size() == side.completion_start + 1; };
  if (!std::ranges::all_of(pair, is_one_turn)) return rows;
  const int64_t start = std::min(first_target_of(rows[0]), first_target_of(rows[1]));
  for (LabelledIds& row : rows)
    std::copy(row.ids.begin() + start, row.ids.begin() + first_target_of(row), row.labels.begin() + start);
  return rows;
}

}  // namespace trainer
