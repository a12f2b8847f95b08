// A language model in one process, from text to text.
#pragma once

#include "cli/commands.h"
#include "generate/generator.h"
#include "model/model_instance.h"
#include "model/options.h"
#include "tokenize/tokenizer.h"

namespace trainer {

class Sampler {
 public:
  struct Request {
    std::vector<int32_t> ids;
    bool is_chat = false;
    uint64_t seed = 0;
  };
  struct Answer {
    enum class End : uint8_t { kStopToken, kLength, kContext };

    std::string text = {};
    int64_t tokens = 0;  // with any stop token
    End end = End::kLength;
  };
  struct Listener {
    std::function<void(const std::string& piece)> on_text = {};  // optional, and of use for one request at a time
    std::function<void(size_t request, const Answer& answer)> on_answer = {};  // in the order of the requests
  };

  // Reads all that describes the model. The arguments must outlive it.
  explicit Sampler(const SampleArguments& arguments);
  Sampler(const Sampler&) = delete;
  Sampler& operator=(const Sampler&) = delete;

  bool has_chat_template() const;
  int64_t context() const { return spec_.transformer->context; }
  int64_t max_new_tokens() const { return options_.max_new_tokens; }
  // Made at its first use. With `chat` it also stops at the end of a turn, and throws if there is no template.
  const Tokenizer& tokenizer(bool chat);

  // Errors from these three name no place.
  Request continuation_of(std::string_view text);
  // It gets the turn of --system, unless it has its own.
  Request reply_to(Conversation conversation);
  void require_readable(const Request& request) const;

  // Loads the weights now, which `answer` otherwise does.
  void load() { make_room(1, 1); }
  // Several at a time, but each as if it were alone.
  void answer(std::span<const Request> requests, const Listener& listener);

 private:
  struct Weights {
    Weights(const ModelSpec& spec, DType dtype, Backend& backend, Memory from);

    Memory memory;
    ModelInstance instance;
  };
  struct Cache {
    Cache(const ModelInstance& model, const Generator::Capacity& capacity, Backend& backend, Memory from);

    Memory memory;
    Generator generator;
  };

  int64_t positions_of(const Request& request) const;
  bool may_share_batch(const Request& one, const Request& other);
  void make_room(int64_t rows, int64_t positions);
  void answer_alike(std::span<const Request* const> requests, const Listener& listener);

  const SampleArguments& arguments_;
  ModelOptions source_;
  ModelSpec spec_;
  Generator::Options options_;
  std::array<std::optional<Tokenizer>, 2> tokenizers_;  // without and with the chat template
  std::unique_ptr<Backend> backend_;
  std::optional<Weights> weights_;
  std::optional<Cache> cache_;
};

}  // namespace trainer
