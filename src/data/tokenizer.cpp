#include "data/tokenizer.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace trainer {
namespace {

constexpr const char* kEndToken = "<|endoftext|>";
constexpr const char* kFileNames[] = {
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt",     "tokenizer.model",       "chat_template.jinja"};

// Byte-level BPE spells a printable byte as itself, and the others as the code points from 256 on.
Json byte_vocabulary() {
  Json vocabulary = Json::object();
  int next_stand_in = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte >= '!' && byte <= '~') || (byte >= 0xa1 && byte != 0xad);
    const int code = printable ? byte : next_stand_in++;
    const std::string spelling =
        code < 0x80 ? std::string{static_cast<char>(code)}
                    : std::string{static_cast<char>(0xc0 | code >> 6), static_cast<char>(0x80 | (code & 0x3f))};
    vocabulary[spelling] = byte;
  }
  return vocabulary;
}

// `bytes` is a byte-level BPE without merges.
Tokenizer bytes_tokenizer() {
  const Json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  const Json end_token = {{"id", kEndOfBytes}, {"content", kEndToken}, {"single_word", false}, {"lstrip", false},
                          {"rstrip", false},   {"normalized", false},  {"special", true}};
  const Json tokenizer = {{"version", "1.0"},
                          {"added_tokens", Json::array({end_token})},
                          {"pre_tokenizer", byte_level},
                          {"decoder", byte_level},
                          {"model", {{"type", "BPE"}, {"vocab", byte_vocabulary()}, {"merges", Json::array()}}}};
  const Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"eos_token", kEndToken}};
  return {true,
          {{"tokenizer.json", to_text(tokenizer) + "\n"}, {"tokenizer_config.json", to_text(settings, 2) + "\n"}}};
}

}  // namespace

Tokenizer choose_tokenizer(const std::string& option, const std::optional<fs::path>& model_folder, bool reads_text) {
  Tokenizer bytes = bytes_tokenizer();
  if (option == "bytes") return bytes;

  Tokenizer own;
  for (const char* name : kFileNames) {
    if (model_folder && fs::exists(*model_folder / name)) own.files[name] = read_file(*model_folder / name);
  }
  if (own.files.empty()) return reads_text ? bytes : own;
  const auto definition = own.files.find("tokenizer.json");
  own.is_bytes = definition != own.files.end() && definition->second == bytes.files["tokenizer.json"];
  if (reads_text && !own.is_bytes) {
    throw InputError(
        "data.tokenizer: {} has a tokenizer of its own, and text can be read only with \"bytes\"; "
        "give its token ids instead, as .npy or as JSONL with input_ids",
        model_folder->string());
  }
  return own;
}

}  // namespace trainer
