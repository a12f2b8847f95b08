#include "optim/optimizer.h"

namespace trainer {

Optimizer::Optimizer(const OptimizerOptions& options, const std::optional<PolyakOptions>& polyak, const Shards& shards,
                     Weights& weights, Backend& backend, Memory& memory)
    : options_(options), polyak_(polyak), shards_(shards), weights_(weights), backend_(backend) {
  while (moments_.size() < moment_names().size()) moments_.emplace_back(shards, backend, memory, Use::kOptimizer);
  if (polyak) average_.emplace(shards, backend, memory, Use::kAverage);
}

void Optimizer::reset() {
  counters_ = {};
  for (State& moment : moments_) moment.clear();
  if (average_) average_->copy_from(weights_.master());
}

void Optimizer::update(double lr, const Tensor& gradient, const Tensor& squared_norm) {
  Update update{.squared_norm = squared_norm,
                .clip_norm = static_cast<float>(options_.clip_norm.value_or(0)),
                .lr = static_cast<float>(lr)};
  options_.method.configure(update, ++counters_.changes);
  apply(update, gradient);
  shards_.gather(weights_.flat());
}

void Optimizer::pass() {
  if (average_) apply({.rule = UpdateRule::kNone}, {});
}

void Optimizer::apply(Update update, const Tensor& gradient) {
  if (polyak_) {
    counters_.average_weight = polyak_->decay * counters_.average_weight + 1;
    update.average_rate = static_cast<float>(1 / counters_.average_weight);
  }
  for (const Slice& slice : shards_.owned()) {
    update.weights = weights_.master()[slice];
    update.rounded = weights_.rounded(slice);
    update.gradient = gradient.elements(slice.first, slice.size);
    if (!moments_.empty()) update.first_moment = moments_[0][slice];
    if (moments_.size() > 1) update.second_moment = moments_[1][slice];
    if (average_) update.average = (*average_)[slice];
    update.weight_decay = slice.decays ? static_cast<float>(options_.weight_decay) : 0;
    backend_.update(update);
  }
}

}  // namespace trainer
