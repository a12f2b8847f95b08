#include "train/prefix_tree.h"

#include <algorithm>

namespace trainer {

PrefixTree::Numbers PrefixTree::follow(std::span<const int32_t> row) const {
  Numbers path;
  for (const int32_t id : row) {
    const auto next = tokens_.find(branch(path.empty() ? -1 : path.back(), id));
    if (next == tokens_.end()) break;
    path.push_back(next->second);
  }
  return path;
}

bool PrefixTree::has_room_for(std::span<const Choice> choices) const {
  int64_t tokens = std::ssize(ids), picks = std::ssize(picked), written_out = written_out_;
  std::span<const int32_t> before;
  for (const Choice& choice : choices) {
    const std::span<const int32_t> row = choice.inputs();
    const int64_t shared = std::max(std::ssize(follow(row)), std::ranges::mismatch(row, before).in1 - row.begin());
    tokens += std::ssize(row) - shared;
    picks += choice.targets;
    if (shared < std::ssize(row)) written_out += std::ssize(row);
    before = row;
  }
  return std::max(tokens, picks) <= capacity_ && written_out <= kMostSharing * capacity_;
}

void PrefixTree::add(const Choice& choice) {
  const std::span<const int32_t> row = choice.inputs();
  const auto length = static_cast<int32_t>(row.size());
  Numbers path = follow(row);
  if (path.size() < row.size()) {
    if (parts.empty() || parts.back().starts.back() + length > capacity_) parts.emplace_back();
    Part& part = parts.back();
    for (int32_t position = 0; position < length; ++position) {
      if (position == std::ssize(path)) {
        const auto token = static_cast<int32_t>(ids.size());
        tokens_[branch(path.empty() ? -1 : path.back(), row[position])] = token;
        path.push_back(token);
        ids.push_back(row[position]);
        positions.push_back(position);
        part.places.push_back(part.starts.back() + position);
      }
      part.tokens.push_back(path[position]);
      part.positions.push_back(position);
    }
    part.starts.push_back(part.starts.back() + length);
    written_out_ += length;
  }

  Numbers& own = terms.emplace_back();
  for (int64_t position = length - choice.targets; position < length; ++position) {
    const int32_t target = choice.ids[position + 1];
    const auto [pick, is_new] = picks_.emplace(branch(path[position], target), picked.size());
    own.push_back(pick->second);
    if (!is_new) continue;
    picked.push_back(path[position]);
    targets.push_back(target);
  }
}

}  // namespace trainer
