// The conversation in a record's fields, which have our names. Errors here name no place: the caller adds it.
#pragma once

#include "data/formats/field_names.h"
#include "tokenize/chat/conversation.h"

namespace trainer {

// As opposed to the JSON of a list of messages, and to any other value.
bool is_plain_text(const Json& value);

// Of a record in one of the forms of conversations. `names` has those of a message's role and content.
Conversation conversation_of(const Json& fields, const FieldNames& names = {});
// The conversation up to the completion, of a record that has a "prompt".
Conversation prompt_of(const Json& fields, const FieldNames& names = {});

}  // namespace trainer
