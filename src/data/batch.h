#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/operations.h"

namespace trainer {

// Ids and their unshifted labels, as data sets store them: n ids are n - 1 tokens, each with the next one's label as
// its target.
struct Row {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;

  int64_t tokens() const { return std::max<int64_t>(std::ssize(ids) - 1, 0); }
  void cut_to(int64_t most_tokens) {
    ids.resize(std::min(std::ssize(ids), most_tokens + 1));
    labels.resize(ids.size());
  }
};

// Samples on the host, end to end. Each token has a target, which may be kNoTarget; a sample may have no tokens.
class Batch {
 public:
  struct Sample {
    std::span<const int32_t> ids;
    std::span<const int32_t> targets;
    std::span<const int32_t>
        positions;  // 0 where a row begins: a packed sample has several, which do not see each other

    Sample part(size_t first, size_t count) const {
      return {ids.subspan(first, count), targets.subspan(first, count), positions.subspan(first, count)};
    }
  };

  int64_t size() const { return std::ssize(starts_) - 1; }
  Sample operator[](int64_t index) const { return joined(index, 1); }
  // Consecutive samples as one.
  Sample joined(int64_t first, int64_t count) const {
    return Sample{ids_, targets_, positions_}.part(starts_[first], starts_[first + count] - starts_[first]);
  }

  int64_t count_targets(int64_t first, int64_t count) const {
    return std::ranges::count_if(joined(first, count).targets, [](int32_t target) { return target != kNoTarget; });
  }

  void add(const Sample& sample) {
    ids_.insert(ids_.end(), sample.ids.begin(), sample.ids.end());
    targets_.insert(targets_.end(), sample.targets.begin(), sample.targets.end());
    positions_.insert(positions_.end(), sample.positions.begin(), sample.positions.end());
    starts_.push_back(std::ssize(ids_));
  }

  // Lengthens the last sample by a row.
  void extend(const Row& row) {
    if (row.tokens() == 0) return;
    ids_.insert(ids_.end(), row.ids.begin(), row.ids.end() - 1);
    targets_.insert(targets_.end(), row.labels.begin() + 1, row.labels.end());
    positions_.resize(ids_.size());
    std::iota(positions_.end() - row.tokens(), positions_.end(), 0);
    starts_.back() = std::ssize(ids_);
  }

  // Keeps its memory.
  void clear() {
    ids_.clear();
    targets_.clear();
    positions_.clear();
    starts_.resize(1);
  }

 private:
  std::vector<int32_t> ids_;
  std::vector<int32_t> targets_;
  std::vector<int32_t> positions_;
  std::vector<int64_t> starts_{0};
};

}  // namespace trainer
