#include "data/dataset.h"

#include <algorithm>
#include <map>

namespace trainer {

void Dataset::add(const std::shared_ptr<const Source>& source, int64_t first, int64_t count) {
  if (count <= 0) return;
  parts_.push_back({source, first - size()});
  starts_.push_back(size() + count);
}

void Dataset::add(const Dataset& other, int64_t first, int64_t count) {
  for (size_t p = 0; p < other.parts_.size(); ++p) {
    const int64_t begin = std::max(first, other.starts_[p]);
    const int64_t end = std::min(first + count, other.starts_[p + 1]);
    add(other.parts_[p].source, begin + other.parts_[p].shift, end - begin);
  }
}

const Dataset::Part& Dataset::part_with(int64_t index) const {
  return parts_[std::ranges::upper_bound(starts_, index) - starts_.begin() - 1];
}

std::optional<int64_t> Dataset::common_length() const {
  const std::optional<int64_t> first = parts_.empty() ? std::nullopt : parts_.front().source->common_length();
  const auto is_alike = [&](const Part& part) { return part.source->common_length() == first; };
  return first && std::ranges::all_of(parts_, is_alike) ? first : std::nullopt;
}

bool Dataset::knows_lengths() const {
  return std::ranges::all_of(parts_, [](const Part& part) { return part.source->knows_lengths(); });
}

void Dataset::add_unhashed(std::vector<UnhashedData>& parts) const {
  for (const Part& part : parts_) part.source->add_unhashed(parts);
}

void Dataset::identify(Hasher& hasher) const {
  for (size_t p = 0; p < parts_.size(); ++p)
    parts_[p].source->identify(hasher.add(parts_[p].shift).add(starts_[p + 1]));
}

std::vector<int64_t> Dataset::shard_starts() const {
  std::vector<int64_t> starts;
  bool any_shard = false;
  for (size_t p = 0; p < parts_.size(); ++p) {
    starts.push_back(starts_[p]);
    for (const int64_t start : parts_[p].source->shard_starts()) {
      any_shard = true;
      const int64_t index = start - parts_[p].shift;
      if (index > starts.back() && index < starts_[p + 1]) starts.push_back(index);
    }
  }
  return any_shard ? starts : std::vector<int64_t>{};
}

void Dataset::prefetch(const std::vector<int64_t>& indices) const {
  std::map<const Source*, std::vector<int64_t>> by_source;
  for (const Part& part : parts_) by_source[part.source.get()] = {};
  for (const int64_t index : indices) {
    const auto& [source, shift] = part_with(index);
    by_source[source.get()].push_back(index + shift);
  }
  for (const auto& [source, its_indices] : by_source) source->prefetch(its_indices);
}

void Dataset::cancel() const {
  for (const Part& part : parts_) part.source->cancel();
}

bool Dataset::has_targets() const {
  for (int64_t index = 0; index < size(); ++index) {
    if (has_target(index)) return true;
  }
  return false;
}

Dataset Dataset::slice(int64_t first, int64_t count) const {
  Dataset part;
  part.add(*this, first, count);
  return part;
}

}  // namespace trainer
