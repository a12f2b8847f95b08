// The router's arithmetic, a token at a time. It takes little of a step, so both back ends share it. See
// objective_rows.h for `Lanes`.
#pragma once

#include "kernels/experts.h"
#include "kernels/objective_rows.h"

namespace trainer::routing_rows {

using objective_rows::Columns;
using objective_rows::row_in;

template <class Real>
struct Softmax {
  const Real* logits;
  Real largest;
  Real total;

  constexpr Real operator()(int expert) const { return expf(logits[expert] - largest) / total; }
};

template <class Lanes>
constexpr Softmax<float> softmax_of(const Columns<Lanes>& experts, const float* logits) {
  const float largest = experts.max([&](int e) { return logits[e]; });
  const float total = experts.sum([&](int e) { return expf(logits[e] - largest); });
  return {logits, largest, total};
}

// Makes a token's `chosen` and `weights`.
template <class Lanes>
constexpr void choose(const Route& op, int64_t token, const Lanes& lanes) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Columns<Lanes> experts{lanes, static_cast<int>(op.routing.experts())};
  const auto probability = softmax_of(experts, row_in(op.logits, token));
  // This has no NaN, and leaves minus infinity to stand for the experts that are taken.
  const auto rank = [&](int e) { return fmaxf(probability.logits[e], -FLT_MAX); };
  const int choices = static_cast<int>(op.routing.chosen.cols);
  float* weights = row_in(op.routing.weights, token);

  int last = -1;
  float last_rank = kInfinity;
  float total = 0;
  for (int choice = 0; choice < choices; ++choice) {
    last = experts.first_largest(
        [&](int e) { return rank(e) < last_rank || (rank(e) == last_rank && e > last) ? rank(e) : -kInfinity; });
    last_rank = rank(last);
    if (lanes.first() != 0) continue;
    row_in<int32_t>(op.routing.chosen, token)[choice] = last;
    total += weights[choice] = probability(last);
  }
  if (!op.normalises || lanes.first() != 0) return;
  for (int choice = 0; choice < choices; ++choice) weights[choice] /= total;
}

// Calls `store(column, value)` for each element of a token's `d_logits`.
template <class Lanes, class Store>
constexpr void differentiate(const RouteBackward& op, int64_t token, const Lanes& lanes, const Store& store) {
  const Routing& routing = op.forward.routing;
  const Columns<Lanes> experts{lanes, static_cast<int>(routing.experts())};
  const auto probability = softmax_of(experts, row_in(op.forward.logits, token));
  const int choices = static_cast<int>(routing.chosen.cols);
  const int32_t* chosen = row_in<int32_t>(routing.chosen, token);
  const float* weights = row_in(routing.weights, token);
  const float* d_weights = row_in(op.d_weights, token);
  float mean_slope = 0;
  for (int choice = 0; choice < choices; ++choice) mean_slope += weights[choice] * d_weights[choice];

  const auto* previous = static_cast<const int64_t*>(op.previous.address);
  const auto count = [&](int e) { return previous != nullptr ? static_cast<float>(previous[e]) : 0; };
  const float all_counts = experts.sum(count);
  const float per_count = all_counts > 0 ? op.balance / all_counts : 0;
  const float mean_count = experts.sum([&](int e) { return probability(e) * count(e); });

  for (int e = lanes.first(); e < op.d_logits.cols; e += lanes.count()) {
    float slope = 0;
    if (e < experts.width) {
      // Normalised weights are a softmax of the chosen logits alone.
      slope = probability(e) * (per_count * (count(e) - mean_count) - (op.forward.normalises ? 0 : mean_slope));
      for (int choice = 0; choice < choices; ++choice) {
        if (chosen[choice] == e)
          slope += weights[choice] * (d_weights[choice] - (op.forward.normalises ? mean_slope : 0));
      }
    }
    store(e, slope);
  }
}

}  // namespace trainer::routing_rows
