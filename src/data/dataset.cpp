#include "data/dataset.h"

#include <algorithm>

namespace trainer {

void Dataset::add(const std::shared_ptr<const Source>& source, int64_t first, int64_t count) {
  if (count <= 0) return;
  parts_.push_back({source, first});
  starts_.push_back(size() + count);
}

void Dataset::add(const Dataset& other, int64_t first, int64_t count) {
  for (size_t p = 0; p < other.parts_.size(); ++p) {
    const int64_t begin = std::max(first, other.starts_[p]);
    const int64_t end = std::min(first + count, other.starts_[p + 1]);
    add(other.parts_[p].source, other.parts_[p].first + begin - other.starts_[p], end - begin);
  }
}

void Dataset::append(int64_t index, Batch& batch) const {
  const auto p = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  parts_[p].source->append(parts_[p].first + index - starts_[p], batch);
}

bool Dataset::has_targets() const {
  Batch batch;
  for (int64_t index = 0; index < size(); ++index) {
    batch.clear();
    append(index, batch);
    if (batch.count_targets(0, 1) > 0) return true;
  }
  return false;
}

std::string Dataset::fingerprint() const {
  Hasher hasher;
  for (size_t p = 0; p < parts_.size(); ++p)
    parts_[p].source->identify(hasher.add(parts_[p].first).add(starts_[p + 1]));
  return hasher.digest();
}

}  // namespace trainer
