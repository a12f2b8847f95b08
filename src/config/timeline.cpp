#include "config/timeline.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/progress.h"
#include "base/text.h"
#include "data/sampling/token_counter.h"

namespace trainer {
namespace {

constexpr int64_t kMostSteps = int64_t{1} << 38;  // so that no count of samples or updates can overflow

// A decimal fraction is not exact in binary: 0.29 x 100 must be 29 steps, not 28.
double snapped(double steps) {
  const double nearest = std::round(steps);
  return std::abs(steps - nearest) <= 1e-14 * nearest ? nearest : steps;
}

Batching from_the_start(Batching batching) {
  batching.first_step = 0;
  return batching;
}

}  // namespace

Timeline::Phase::Phase(const Batching& batching, int64_t samples, const Phase* before) : batching(batching) {
  const auto usable = [&](int64_t count) { return batching.keep_tail ? count : count - count % batching.global; };
  epoch_samples = usable(samples);
  steps_per_epoch = ceil_div(epoch_samples, batching.global);
  if (steps_per_epoch == 0) {
    throw InputError("data.tail: \"drop\" leaves no step, since the data has {} and batch.global is {}",
                     counted(samples, "sample"), batching.global);
  }
  if (before != nullptr) {
    head = before->stretch(batching.first_step);
    samples_before = before->samples_in(batching.first_step);
    updates_before = before->updates_in(batching.first_step);
  }
  if (usable(samples - head.first) == 0) head = {.epoch = head.epoch + 1};
  head.count = usable(samples - head.first);
  head_steps = ceil_div(head.count, batching.global);
}

SampleRange Timeline::Phase::stretch(int64_t steps_done) const {
  const int64_t steps = steps_done - batching.first_step, global = batching.global;
  if (steps < head_steps)
    return {head.epoch, head.first + steps * global, std::min(global, head.count - steps * global)};
  const int64_t first = (steps - head_steps) % steps_per_epoch * global;
  return {head.epoch + 1 + (steps - head_steps) / steps_per_epoch, first, std::min(global, epoch_samples - first)};
}

// `per_step` gets the samples of a step.
template <class PerStep>
int64_t Timeline::Phase::sum_over(int64_t steps, const PerStep& per_step) const {
  const int64_t global = batching.global;
  const auto of_samples = [&](int64_t count) { return count / global * per_step(global) + per_step(count % global); };
  if (steps <= head_steps) return of_samples(std::min(steps * global, head.count));
  steps -= head_steps;
  return of_samples(head.count) + steps / steps_per_epoch * of_samples(epoch_samples) +
         steps % steps_per_epoch * per_step(global);
}

int64_t Timeline::Phase::samples_in(int64_t steps) const {
  return samples_before + sum_over(steps - batching.first_step, [](int64_t samples) { return samples; });
}

int64_t Timeline::Phase::updates_in(int64_t steps) const {
  const auto minis = [&](int64_t samples) { return ceil_div(samples, batching.mini); };
  return updates_before + sum_over(steps - batching.first_step, minis) * batching.iterations;
}

Timeline::Timeline(Data data, const std::vector<Batching>& history, const Length& duration)
    : data_(std::move(data)), steady_(from_the_start(history.back()), data_.samples, nullptr) {
  for (Batching batching : history) {
    batching.keep_tail |= batching.global > data_.samples;  // an earlier one, from before the data became smaller
    const Phase phase(batching, data_.samples, phases_.empty() ? nullptr : &phases_.back());
    phases_.push_back(phase);
  }
  if (duration.unit == Length::Unit::kDuration) throw InputError("duration: it cannot be a fraction of itself");
  total_steps_ = steps_in(duration);
}

std::vector<Batching> Timeline::history() const {
  std::vector<Batching> history(phases_.size());
  std::ranges::transform(phases_, history.begin(), &Phase::batching);
  return history;
}

const Timeline::Phase& Timeline::phase_at(int64_t steps_done, Phases phases) {
  return std::ranges::upper_bound(phases, steps_done, {},
                                  [](const Phase& phase) { return phase.batching.first_step; })[-1];
}

double Timeline::steps_for_epochs(double epochs, Phases phases) {
  for (size_t i = 0;; ++i) {
    const Phase& phase = phases[i];
    const double steps =
        std::ceil(snapped(epochs * static_cast<double>(phase.steps_per_epoch))) - static_cast<double>(phase.shift());
    if (i + 1 == phases.size() || steps <= static_cast<double>(phases[i + 1].batching.first_step))
      return std::max(steps, static_cast<double>(phase.batching.first_step));
  }
}

int64_t Timeline::steps_for_samples(int64_t samples, Phases phases) {
  int64_t fewest = 0;
  for (int64_t most = kMostSteps; fewest < most;) {
    const int64_t middle = (fewest + most) / 2;
    if (phase_at(middle, phases).samples_in(middle) >= samples) {
      most = middle;
    } else {
      fewest = middle + 1;
    }
  }
  return fewest;
}

int64_t Timeline::steps_for_tokens(int64_t tokens, Phases phases) const {
  if (!counter_ && data_.count_tokens) counter_ = data_.count_tokens();
  if (const auto each = counter_ ? counter_->per_sample() : data_.seq_len)
    return steps_for_samples(ceil_div(tokens, *each), phases);
  const std::pair key{tokens, phases.size()};
  if (!counted_.contains(key)) counted_.emplace(key, count_steps_for_tokens(tokens, phases));
  return counted_.at(key);
}

int64_t Timeline::count_steps_for_tokens(int64_t tokens, Phases phases) const {
  const std::optional<int64_t> per_epoch = counter_->per_epoch();
  ProgressReport progress("counting tokens", tokens);
  int64_t steps = 0;
  for (int64_t left = tokens; left > 0 && steps < kMostSteps; progress.reach(tokens - left)) {
    const Phase& phase = phase_at(steps, phases);
    const SampleRange next = phase.stretch(steps);
    // Whole epochs need no walk through their order, but for a tail that is dropped.
    if (per_epoch && next.first == 0 && left > *per_epoch && &phase == &phases.back()) {
      const SampleRange tail{next.epoch, phase.epoch_samples, data_.samples - phase.epoch_samples};
      const int64_t epochs =
          tail.count == 0 ? std::min((left - 1) / *per_epoch, kMostSteps / phase.steps_per_epoch + 1) : 1;
      left -= epochs * *per_epoch - counter_->tokens_in(tail);
      steps += epochs * phase.steps_per_epoch;
    } else {
      left -= counter_->tokens_in(next);
      ++steps;
    }
  }
  return std::min(steps, kMostSteps);
}

int64_t Timeline::steps_in(const Length& length, Phases phases) const {
  const auto bounded = [](double steps) { return static_cast<int64_t>(std::min(steps, double{kMostSteps})); };
  switch (length.unit) {
    case Length::Unit::kEpochs:
      return bounded(steps_for_epochs(length.amount, phases));
    case Length::Unit::kSamples:
      return steps_for_samples(static_cast<int64_t>(length.amount), phases);
    case Length::Unit::kTokens:
      return steps_for_tokens(static_cast<int64_t>(length.amount), phases);
    case Length::Unit::kDuration:
      return bounded(std::floor(snapped(length.amount * static_cast<double>(total_steps_))));
    default:
      return bounded(length.amount);
  }
}

bool Timeline::is_due(const Length& every, int64_t steps_done) const {
  // So that "1ep" stays at the ends of epochs.
  const bool counts_data = every.unit != Length::Unit::kSteps && every.unit != Length::Unit::kDuration;
  return (steps_done + (counts_data ? phases_.back().shift() : 0)) % std::max<int64_t>(1, steps_spanned(every)) == 0;
}

int64_t Timeline::updates_in(int64_t steps) const { return phase_at(steps, phases_).updates_in(steps); }

double Timeline::epochs_in(int64_t steps) const {
  const Phase& phase = phase_at(steps, phases_);
  const SampleRange next = phase.stretch(steps);
  const int64_t samples = next.epoch == phase.head.epoch ? phase.head.first + phase.head.count : phase.epoch_samples;
  return static_cast<double>(next.epoch) + static_cast<double>(next.first) / static_cast<double>(samples);
}

}  // namespace trainer
