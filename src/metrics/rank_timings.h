// Where the time of all ranks went, in one step or a whole run.
#pragma once

#include <optional>

#include "base/json.h"
#include "metrics/spans.h"

namespace trainer {

class RankTimings {
 public:
  // A rank's seconds as bytes, to be gathered; the constructor takes the bytes of all ranks.
  static std::string entry(const SpanSeconds& seconds);
  RankTimings() = default;
  explicit RankTimings(const std::vector<std::string>& entries);

  // The mean over the ranks and the slowest rank's seconds, for each innermost span that took any.
  Json fields() const;
  // The mean seconds that a rank spent in steps, evaluations and checkpoints together.
  double seconds() const;
  // The rank that the others spend a tenth of their steps waiting for.
  std::optional<int> straggler() const;
  // The rank that waits longest for data, if that is a tenth of its steps.
  std::optional<int> starved() const;

 private:
  double mean(Span span) const;
  bool matters(double seconds) const;

  std::vector<SpanSeconds> ranks_;
};

}  // namespace trainer
