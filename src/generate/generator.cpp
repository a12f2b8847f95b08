#include "generate/generator.h"

#include <algorithm>
#include <stdexcept>

#include "base/error.h"

namespace trainer {
namespace {

using Prompts = CachedTransformer::Prompts;
using Sequence = CachedTransformer::Sequence;

// Prompt number i gets slot i.
std::vector<Prompts> cut_into_passes(std::span<const Generator::Prompt> prompts, int64_t most_tokens) {
  std::vector<Prompts> passes;
  for (int32_t first = 0, end = 0; first < std::ssize(prompts); first = end) {
    const std::span<const int32_t> ids = prompts[first].ids;
    while (end < std::ssize(prompts) && std::ranges::equal(prompts[end].ids, ids)) ++end;
    if (passes.empty() || passes.back().tokens() + std::ssize(ids) > most_tokens) passes.emplace_back();
    passes.back().add(ids, first, end - first);
  }
  return passes;
}

}  // namespace

Generator::Generator(const TransformerLayers& layers, const Capacity& capacity, Backend& backend, Memory& memory)
    : capacity_(capacity), vocab_(layers.spec.vocab), model_(layers, capacity, backend, memory) {
  const TransformerSpec& model = layers.spec;
  if (model.learns_positions() && capacity.context > model.context) {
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
  if (options.max_new_tokens <= 0 || prompts.empty()) return completions;

  std::vector<Sequence> sequences;
  for (const auto& [ids, key] : prompts) {
    const int64_t room = capacity_.context + 1 - std::ssize(ids);
    sequences.push_back({.slot = static_cast<int32_t>(sequences.size()),
                         .key = key,
                         .id = ids.back(),
                         .position = static_cast<int32_t>(ids.size() - 1),
                         .left = static_cast<int32_t>(std::min(options.max_new_tokens, room))});
  }
  model_.begin(weights, options.sampling, options.stop_tokens);
  int64_t started = 0;
  for (const Prompts& pass : cut_into_passes(prompts, model_.most_tokens())) {
    model_.start(pass, std::span(sequences).subspan(started, pass.sequences()));
    started += pass.sequences();
  }
  while (true) {
    for (const Sequence& sequence : sequences) {
      for (const int32_t id : sequence.drawn) {
        completions[sequence.slot].push_back(id);
        if (on_token) on_token(sequence.slot, id);
      }
    }
    std::erase_if(sequences, [](const Sequence& sequence) { return sequence.left == 0; });
    if (sequences.empty()) return completions;
    model_.extend(sequences);
  }
}

}  // namespace trainer
