#include "data/sampling/token_counter.h"

#include "base/error.h"
#include "base/progress.h"
#include "data/sampling/loader.h"

namespace trainer {

TokenCounter::TokenCounter(const Mixture& mixture, const std::optional<Shuffle>& shuffle)
    : mixture_(mixture), shuffle_(shuffle), passes_(mixture.sources().size()) {
  for (const Samples& samples : mixture.sources()) {
    lengths_.push_back(samples.is_packed() ? std::nullopt : samples.rows().common_length());
    if (lengths_.back() || samples.rows().knows_lengths()) continue;
    throw InputError(
        "tokens cannot be counted ahead for generated text, or for remote or compressed rows of unequal lengths; give "
        "this length in steps, samples or epochs");
  }
}

std::optional<int64_t> TokenCounter::per_sample() const {
  return std::ranges::count(lengths_, lengths_.front()) == std::ssize(lengths_) ? lengths_.front() : std::nullopt;
}

std::optional<int64_t> TokenCounter::per_epoch() {
  if (per_epoch_ || mixture_.has_weights()) return per_epoch_;
  ProgressReport progress("counting tokens", mixture_.size());
  int64_t tokens = 0, done = 0;
  for (size_t source = 0; source < lengths_.size(); ++source) {
    const Samples& samples = mixture_.sources()[source];
    if (lengths_[source]) {
      tokens += *lengths_[source] * samples.size();
      done += samples.size();
      continue;
    }
    for (int64_t index = 0; index < samples.size(); ++index, ++done) {
      tokens += samples.tokens_in(index);
      if (index % 4096 == 0) progress.reach(done);
    }
  }
  return per_epoch_ = tokens;
}

int64_t TokenCounter::tokens_in(const SampleRange& range) {
  int64_t tokens = 0;
  for (int64_t position = range.first; position < range.first + range.count; ++position) {
    const Mixture::Draw draw = mixture_.draw(range.epoch, position, /*interleave=*/shuffle_.has_value());
    if (lengths_[draw.source]) {
      tokens += *lengths_[draw.source];
      continue;
    }
    const Samples& samples = mixture_.sources()[draw.source];
    const int64_t number = draw.number / samples.size();
    std::optional<Pass>& pass = passes_[draw.source];
    if (!pass || pass->number != number) pass = {number, order_of_pass(mixture_, draw.source, number, shuffle_)};
    tokens += samples.tokens_in(pass->order(draw.number % samples.size()));
  }
  return tokens;
}

}  // namespace trainer
