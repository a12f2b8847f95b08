// A record's chosen and rejected answer, each behind their prompt. Errors here name no place: the caller adds it.
#pragma once

#include <array>

#include "data/formats/record.h"
#include "tokenize/chat/conversation.h"

namespace trainer {

inline constexpr std::array<const char*, 2> kAnswersOfPair = {"chosen", "rejected"};

// Of a record in one of the forms of pairs.
std::array<Conversation, 2> pair_of(const Record& record, const FieldNames& names);

// The rows of such a pair. Each has a target.
std::array<LabelledIds, 2> encode_pair(const std::array<Conversation, 2>& pair, const Tokenizer& tokenizer);

}  // namespace trainer
