// The file of `trainer sample --prompts`.
#pragma once

#include <nlohmann/json.hpp>

#include "cli/sampler.h"

namespace trainer {

struct PromptFile {
  // Reads and checks all of it, so that a bad record is found before any work. With `chat`, a plain prompt is the
  // user's turn. Errors name the file and line.
  PromptFile(const fs::path& path, bool chat, Sampler& sampler);

  std::vector<Sampler::Request> requests;
  std::vector<Json> echoes;  // for each, the fields that its `sample` record repeats

 private:
  Sampler::Request read(const Json& record, bool chat, Sampler& sampler);

  int64_t answered_ = 0;  // conversations that ended in an answer
};

}  // namespace trainer
