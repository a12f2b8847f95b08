#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/operations.h"

namespace trainer {

// Samples on the host, end to end. Each token has a target, which may be kNoTarget; a sample may have no tokens.
class Batch {
 public:
  struct Sample {
    std::span<const int32_t> ids;
    std::span<const int32_t> targets;
  };

  int64_t size() const { return std::ssize(starts_) - 1; }

  Sample operator[](int64_t index) const {
    const int64_t count = starts_[index + 1] - starts_[index];
    return {std::span(ids_).subspan(starts_[index], count), std::span(targets_).subspan(starts_[index], count)};
  }

  int64_t count_targets(int64_t first, int64_t count) const {
    return std::count_if(targets_.begin() + starts_[first], targets_.begin() + starts_[first + count],
                         [](int32_t target) { return target != kNoTarget; });
  }

  void add(const Sample& sample) {
    ids_.insert(ids_.end(), sample.ids.begin(), sample.ids.end());
    targets_.insert(targets_.end(), sample.targets.begin(), sample.targets.end());
    starts_.push_back(std::ssize(ids_));
  }

  // Adds a row of n ids and its unshifted labels as n - 1 tokens, each with the next one's label as its target.
  void add_row(std::span<const int32_t> ids, std::span<const int32_t> labels) {
    add(ids.empty() ? Sample{} : Sample{ids.first(ids.size() - 1), labels.subspan(1)});
  }

  // Keeps its memory.
  void clear() {
    ids_.clear();
    targets_.clear();
    starts_.resize(1);
  }

 private:
  std::vector<int32_t> ids_;
  std::vector<int32_t> targets_;
  std::vector<int64_t> starts_{0};
};

}  // namespace trainer
