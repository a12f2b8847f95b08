#include "generate/generator.h"

#include <algorithm>

#include "base/error.h"

namespace trainer {
namespace {

using Prompts = CachedTransformer::Prompts;
using Sequence = CachedTransformer::Sequence;

// Each prompt has its sequence.
std::vector<Prompts> cut_into_passes(std::span<const Generator::Prompt> prompts, std::span<const Sequence> sequences,
                                     int64_t most_tokens) {
  std::vector<Prompts> passes;
  for (int32_t first = 0, end = 0; first < std::ssize(prompts); first = end) {
    const std::span<const int32_t> ids = prompts[first].ids;
    const int32_t slot = sequences[first].slot;
    while (end < std::ssize(prompts) && sequences[end].slot == slot + end - first &&
           std::ranges::equal(prompts[end].ids, ids))
      ++end;
    if (passes.empty() || passes.back().tokens() + std::ssize(ids) > most_tokens) passes.emplace_back();
    passes.back().add(ids, slot, end - first);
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

std::vector<Sequence> Generator::start(std::span<const Prompt> prompts, int64_t max_new_tokens,
                                       std::span<const Sequence> running) {
  std::vector<Sequence> sequences;
  int32_t slot = 0;
  for (const auto& [ids, key] : prompts) {
    while (std::ranges::binary_search(running, slot, {}, &Sequence::slot)) ++slot;
    const int64_t room = capacity_.context + 1 - std::ssize(ids);
    sequences.push_back({.slot = slot++,
                         .key = key,
                         .id = ids.back(),
                         .position = static_cast<int32_t>(ids.size() - 1),
                         .left = static_cast<int32_t>(std::min(max_new_tokens, room))});
  }
  int64_t started = 0;
  for (const Prompts& pass : cut_into_passes(prompts, sequences, model_.most_tokens())) {
    model_.start(pass, std::span(sequences).subspan(started, pass.sequences()));
    started += pass.sequences();
  }
  return sequences;
}

std::vector<std::vector<int32_t>> Generator::generate(const WeightView& weights, std::span<const Prompt> prompts,
                                                      const Options& options, const OnToken& on_token) {
  check(prompts);
  std::vector<std::vector<int32_t>> completions(prompts.size());
  if (options.max_new_tokens <= 0 || prompts.empty()) return completions;

  std::vector<size_t> prompt_in_slot(capacity_.rows);
  const auto take_drawn = [&](std::vector<Sequence>& sequences) {
    for (const Sequence& sequence : sequences) {
      const size_t prompt = prompt_in_slot[sequence.slot];
      for (const int32_t& id : sequence.drawn) {
        completions[prompt].push_back(id);
        if (on_token) on_token(prompt, id, sequence.left == 0 && &id == &sequence.drawn.back());
      }
    }
    std::erase_if(sequences, [](const Sequence& sequence) { return sequence.left == 0; });
  };
  // A pass costs a reading of all the weights, so it waits for several rows to be free.
  const int64_t fewest_to_start = ceil_div(capacity_.rows, 8);
  model_.begin(weights, options.sampling, options.stop_tokens);
  std::vector<Sequence> running;
  for (int64_t started = 0; started < std::ssize(prompts) || !running.empty();) {
    const int64_t waiting = std::ssize(prompts) - started;
    const int64_t count = std::min(waiting, capacity_.rows - std::ssize(running));
    if (waiting == 0 || count < std::min(waiting, fewest_to_start)) {
      model_.extend(running);
      take_drawn(running);
      continue;
    }
    std::vector<Sequence> fresh = start(prompts.subspan(started, count), options.max_new_tokens, running);
    for (const Sequence& sequence : fresh) prompt_in_slot[sequence.slot] = started++;
    take_drawn(fresh);
    running.insert(running.end(), fresh.begin(), fresh.end());
    std::ranges::sort(running, {}, &Sequence::slot);
  }
  return completions;
}

}  // namespace trainer
