// The arithmetic of objectives.h, a row at a time. It takes little of a step, so both back ends share it.
//
// `Lanes` are those who work on a row together: one thread of a CPU, or a GPU's warp. They have `first()` and `count()`
// for dealing the columns, `sum(x)` and `max(x)` over all of them, and `add(exact_sum, x)`, which one of them does.
// All is constexpr so that GPU code can call it.
#pragma once

#include <bit>
#include <cfloat>
#include <limits>

#include "kernels/objectives.h"
#include "kernels/softmax_stats.h"

namespace trainer::objective_rows {

template <class T = float>
constexpr T* row_in(const Tensor& matrix, int64_t row) {
  return static_cast<T*>(matrix.address) + row * matrix.cols;
}

template <class Real>
constexpr Real logistic(Real x) {
  return 1 / (1 + expf(-x));
}

// Strictly between 0 and 1.
constexpr float uniform(uint64_t key, int64_t column) {
  return (static_cast<float>(random_bits(key, column) >> 41) + 0.5F) * 0x1p-23F;
}

template <class Lanes>
struct Columns {
  const Lanes& lanes;
  int width;

  template <class Term>
  constexpr float sum(const Term& term) const {
    float total = 0;
    for (int i = lanes.first(); i < width; i += lanes.count()) total += term(i);
    return lanes.sum(total);
  }

  template <class Term>
  constexpr float max(const Term& term) const {
    float largest = -FLT_MAX;
    for (int i = lanes.first(); i < width; i += lanes.count()) largest = fmaxf(largest, term(i));
    return lanes.max(largest);
  }

  template <class Term>
  constexpr int first_largest(const Term& term) const {
    const float largest = max(term);
    return static_cast<int>(-max([&](int i) { return -static_cast<float>(term(i) == largest ? i : width); }));
  }

  constexpr float log_sum_exp(const float* x) const {
    const float largest = max([&](int i) { return x[i]; });
    return largest + logf(sum([&](int i) { return expf(x[i] - largest); }));
  }

  // Zeros go in the padding.
  template <class Element>
  constexpr void fill(const Tensor& matrix, int64_t row, const Element& element) const {
    for (int i = lanes.first(); i < matrix.cols; i += lanes.count())
      row_in(matrix, row)[i] = i < width ? element(i) : 0;
  }
};

template <class Lanes>
constexpr void apply(const ExampleLoss& op, int64_t row, const Lanes& lanes) {
  const Columns<Lanes> columns{lanes, static_cast<int>(op.answers.cols)};
  const float* x = row_in(op.outputs, row);
  const float* answers = row_in(op.answers, row);
  const bool draws = op.places.address != nullptr;
  const uint64_t key = draws ? random_bits(op.key, *row_in<int32_t>(op.places, row)) : 0;
  const auto finish = [&](float loss, float score, const auto& slope) {
    lanes.add(op.loss, loss);
    if (op.score.address != nullptr) lanes.add(op.score, score);
    const float scale = fabsf(loss) <= FLT_MAX ? op.gradient_scale : std::numeric_limits<float>::quiet_NaN();
    if (op.gradient_scale > 0) columns.fill(op.outputs, row, [&](int i) { return scale * slope(i); });
  };

  if (op.kind == Likelihood::kGaussian) {
    const float error = columns.sum([&](int i) { return (x[i] - answers[i]) * (x[i] - answers[i]); });
    // Of the noise only the variance matters, and a random sign has it with the least scatter.
    finish(error, error,
           [&](int i) { return draws ? copysignf(sqrtf(2), uniform(key, i) - 0.5F) : 2 * (x[i] - answers[i]); });
  } else if (op.kind == Likelihood::kSigmoid) {
    const auto loss = [&](int i) { return fmaxf(x[i], 0) - x[i] * answers[i] + log1pf(expf(-fabsf(x[i]))); };
    const auto miss = [&](int i) {
      const float probability = logistic(x[i]);
      return probability - (draws ? static_cast<float>(uniform(key, i) < probability) : answers[i]);
    };
    const auto squared_miss = [&](int i) {
      const float distance = miss(i);
      return distance * distance;
    };
    finish(columns.sum(loss), op.score.address != nullptr ? columns.sum(squared_miss) : 0, miss);
  } else {
    const float partition = columns.log_sum_exp(x);
    // The largest of the logits with Gumbel noise is a draw from their softmax.
    const int drawn = draws ? columns.first_largest([&](int i) { return x[i] - logf(-logf(uniform(key, i))); }) : 0;
    const auto label = [&](int i) {
      if (draws) return i == drawn ? 1.0F : 0.0F;
      return (1 - op.smoothing) * answers[i] + op.smoothing / static_cast<float>(columns.width);
    };
    const bool right =
        columns.first_largest([&](int i) { return x[i]; }) == columns.first_largest([&](int i) { return answers[i]; });
    const float per_probability = columns.sum(label) + 2 * op.z_loss * partition;
    finish(columns.sum([&](int i) { return label(i) * (partition - x[i]); }) + op.z_loss * partition * partition,
           right ? 1.0F : 0.0F, [&](int i) { return expf(x[i] - partition) * per_probability - label(i); });
  }
}

template <class Lanes>
constexpr void apply(const HessianProduct& op, int64_t row, const Lanes& lanes) {
  const Columns<Lanes> columns{lanes, static_cast<int>(op.width)};
  const float* x = row_in(op.outputs, row);
  const float* direction = row_in(op.direction, row);
  if (op.kind == Likelihood::kGaussian) {
    columns.fill(op.out, row, [&](int i) { return 2 * direction[i]; });
  } else if (op.kind == Likelihood::kSigmoid) {
    columns.fill(op.out, row, [&](int i) {
      const float rarer = logistic(-fabsf(x[i]));
      return rarer * (1 - rarer) * direction[i];
    });
  } else {
    const float partition = columns.log_sum_exp(x);
    const float mean = columns.sum([&](int i) { return expf(x[i] - partition) * direction[i]; });
    columns.fill(op.out, row, [&](int i) { return expf(x[i] - partition) * (direction[i] - mean); });
  }
}

template <class Lanes>
constexpr void apply(const TokenAccuracy& op, int64_t token, const Lanes& lanes) {
  const SplitCrossEntropy& split = op.split;
  const Tensor& logits = split.part.logits;
  const auto width = static_cast<int>(split.own_vocab());
  const auto column = static_cast<int>(*row_in<int32_t>(split.part.targets, token) - split.first_id());
  if (column < 0 || column >= width) return;

  // Each comparison is the one that a NaN fails.
  const auto count_rivals = [&](const auto& logit) {
    const float target = logit(column);
    int rivals = 0;
    for (int i = lanes.first(); i < column; i += lanes.count()) rivals += logit(i) < target ? 0 : 1;
    for (int i = column + lanes.first(); i < width; i += lanes.count()) rivals += logit(i) <= target ? 0 : 1;
    for (int64_t part = 0; part < split.stats.rows; ++part) {
      if (part == split.index) continue;
      const float largest = row_in(split.stats, part)[4 * token];
      rivals += (part < split.index ? largest < target : largest <= target) ? 0 : 1;
    }
    return rivals;
  };
  const auto in_bf16 = [&](int i) { return std::bit_cast<float>(uint32_t{row_in<uint16_t>(logits, token)[i]} << 16); };
  const auto in_fp32 = [&](int i) { return row_in(logits, token)[i]; };
  const int rivals = logits.dtype == DType::kBf16 ? count_rivals(in_bf16) : count_rivals(in_fp32);
  if (lanes.max(static_cast<float>(rivals)) == 0) lanes.add(op.correct, 1);
}

// The rest have a token for a row, and a single lane.

template <class Stats = SoftmaxStats>
constexpr Stats of_all_parts(const Tensor& stats, int64_t token) {
  const auto of_part = [&](int64_t part) {
    return static_cast<const Stats*>(stats.address)[part * stats.cols / 4 + token];
  };
  Stats all = of_part(0);
  for (int64_t part = 1; part < stats.rows; ++part) all = merged(all, of_part(part));
  return all;
}

template <class Lane>
constexpr void apply(const MaskTargets& op, int64_t token, const Lane& /*lane*/) {
  if (*row_in<int32_t>(op.targets, token) == kNoTarget) *row_in<int32_t>(op.drawn, token) = kNoTarget;
}

template <class Lane>
constexpr void apply(const LogProbabilities& op, int64_t token, const Lane& /*lane*/) {
  *row_in(op.out, token) = log_probability(of_all_parts(op.stats, token));
}

template <class Lane>
constexpr void apply(const PolicyLoss& op, int64_t token, const Lane& lane) {
  constexpr float kLargestLogRatio = 20;
  const float advantage = row_in(op.advantages, token)[0];
  const float weight = row_in(op.advantages, token)[1];
  *row_in(op.token_weights, token) = 0;
  if (weight == 0) return;

  const float now = log_probability(of_all_parts(op.stats, token));
  const float log_ratio = op.old.address != nullptr ? now - *row_in(op.old, token) : 0;
  const float ratio = expf(fminf(fmaxf(log_ratio, -kLargestLogRatio), kLargestLogRatio));
  const float clipped_loss = -advantage * fminf(fmaxf(ratio, 1 - op.clip_low), 1 + op.clip_high);
  const bool clipped = clipped_loss > -advantage * ratio;
  float loss = clipped ? clipped_loss : -advantage * ratio;
  float slope = clipped || fabsf(log_ratio) > kLargestLogRatio ? 0 : loss;
  if (clipped) lane.add(op.clipped, 1);
  if (op.reference.address != nullptr) {
    const float lead = fminf(*row_in(op.reference, token) - now, kLargestLogRatio);
    lane.add(op.divergence, expm1f(lead) - lead);
    loss += op.beta * (expm1f(lead) - lead);
    if (lead < kLargestLogRatio) slope -= op.beta * expm1f(lead);
  }
  lane.add(op.loss, weight * loss);
  *row_in(op.token_weights, token) = -weight * slope;  // the cross-entropy is minus the log-probability
}

}  // namespace trainer::objective_rows
