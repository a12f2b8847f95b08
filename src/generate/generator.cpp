#include "generate/generator.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/error.h"

namespace trainer {
namespace {

using Tokens = CachedTransformer::Tokens;

// Prompt number i gets slot i.
std::vector<Tokens> cut_into_passes(std::span<const Generator::Prompt> prompts, int64_t most_tokens) {
  std::vector<Tokens> passes;
  std::vector<uint64_t> keys;
  for (size_t first = 0; first < prompts.size(); first += keys.size()) {
    const std::span<const int32_t> ids = prompts[first].ids;
    keys.clear();
    for (size_t i = first; i < prompts.size() && std::ranges::equal(prompts[i].ids, ids); ++i) {
      keys.push_back(prompts[i].key);
    }
    if (passes.empty() || passes.back().size() + std::ssize(ids) > most_tokens) passes.emplace_back();
    passes.back().add_prompt(ids, static_cast<int32_t>(first), keys);
  }
  return passes;
}

}  // namespace

Generator::Generator(const TransformerLayers& layers, const Capacity& capacity, Backend& backend, Memory& memory)
    : capacity_(capacity), vocab_(layers.spec.vocab), model_(layers, capacity, backend, memory) {
  const TransformerSpec& model = layers.spec;
  if (!model.rope && capacity.context > model.context) {
    throw InputError("{} positions are more than the model's context of {}", capacity.context, model.context);
  }
}

void Generator::check(std::span<const Prompt> prompts) const {
  if (std::ssize(prompts) > capacity_.rows)
    throw std::logic_error("a generator was given more prompts than it has rows");
  for (const Prompt& prompt : prompts) {
    if (prompt.ids.empty()) throw InputError("the prompt has no tokens");
    if (std::ssize(prompt.ids) > capacity_.context) {
      throw InputError("the prompt has {} tokens, more than the context of {}", prompt.ids.size(), capacity_.context);
    }
    for (const int32_t id : prompt.ids) {
      if (id < 0 || id >= vocab_) {
        throw InputError("the prompt has the id {}, outside the model's vocabulary of {}", id, vocab_);
      }
    }
  }
}

std::vector<std::vector<int32_t>> Generator::generate(const WeightView& weights, std::span<const Prompt> prompts,
                                                      const Options& options, const OnToken& on_token) {
  check(prompts);
  std::vector<std::vector<int32_t>> completions(prompts.size());
  if (options.max_new_tokens <= 0) return completions;

  Tokens unread;  // the newest token of each completion that goes on
  const auto advance = [&](const Tokens& tokens) {
    const std::span<const int32_t> drawn = model_.advance(weights, tokens, options.sampling);
    for (size_t i = 0; i < drawn.size(); ++i) {
      const int32_t row = tokens.slots()[i];
      std::vector<int32_t>& completion = completions[row];
      const auto position = static_cast<int32_t>(prompts[row].ids.size() + completion.size());
      completion.push_back(drawn[i]);
      if (on_token) on_token(row, drawn[i]);
      const bool ends = std::ranges::count(options.stop_tokens, drawn[i]) > 0 ||
                        std::ssize(completion) == options.max_new_tokens || position == capacity_.context;
      if (!ends) unread.add_next(drawn[i], position, row, prompts[row].key);
    }
  };
  for (const Tokens& pass : cut_into_passes(prompts, model_.most_tokens())) advance(pass);
  while (unread.size() > 0) advance(std::exchange(unread, {}));
  return completions;
}

}  // namespace trainer
