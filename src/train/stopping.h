// The reasons to leave before the end. Each rank only votes; the loop acts on the sums.
#pragma once

#include <chrono>
#include <optional>

#include "base/files.h"
#include "metrics/statistics.h"

namespace trainer {

// The signal that any rank has voted for, or 0.
int agreed_signal(const Votes& votes);

struct StopConditions {
  std::optional<int64_t> after_step;
  std::optional<std::chrono::steady_clock::time_point> deadline;
  std::optional<fs::path> file;  // watched by rank 0 alone

  Votes vote() const;
};

}  // namespace trainer
