#include "train/feed.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"
#include "base/options.h"

namespace trainer {
namespace {

constexpr int64_t kArraysPerToken = 7;  // ids, targets, positions, places, order; at most as many row and group starts

// A stable counting sort of `from` into `to`, by 12 bits of each token's id.
void sort_by_digit(std::span<const int32_t> ids, int shift, std::span<const int32_t> from, std::span<int32_t> to) {
  constexpr int kDigits = 1 << 12;
  std::array<int32_t, kDigits> next{};
  const auto digit = [&](int32_t token) { return (ids[token] >> shift) % kDigits; };
  for (const int32_t token : from) ++next[digit(token)];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for (const int32_t token : from) to[next[digit(token)]++] = token;
}

}  // namespace

int64_t Cut::share(int64_t samples, int replica, int replicas) const {
  const int64_t round = micro * replicas;
  return samples / round * micro + std::clamp<int64_t>(samples % round - replica * micro, 0, micro);
}

Feed::Feed(const Cut& cut, int64_t seq_len, const Mesh& mesh, Backend& backend, Memory& memory)
    : cut_(cut), seq_len_(seq_len), mesh_(mesh), backend_(backend) {
  const int64_t most_samples = ceil_div(cut.global, cut.mini) * cut.share(cut.mini, 0, mesh.replicas.count);
  // A sample may be a micro-batch, which ends two lists of starts and pads its places.
  const int64_t capacity = most_samples * (kArraysPerToken * seq_len + 2 + mesh.replica.count);
  host_ = memory.take_host(Use::kInput, DType::kI32, capacity);
  device_ = memory.take(Use::kInput, DType::kI32, capacity);
}

std::vector<MiniBatch> Feed::send(const Batch& batch) {
  if (batch.size() > cut_.global) throw Error("an algorithm made a step larger than batch.global");
  used_ = 0;
  std::vector<MiniBatch> minis;
  for (int64_t first = 0; first < batch.size(); first += cut_.mini) {
    const int64_t end = std::min(first + cut_.mini, batch.size());
    MiniBatch& mini =
        minis.emplace_back(MiniBatch{batch.count_targets(first, end - first), ceil_div(end - first, cut_.micro)});
    for (int64_t at = first + mesh_.replicas.index * cut_.micro; at < end; at += mesh_.replicas.count * cut_.micro) {
      pack(batch, at, std::min(cut_.micro, end - at), mini);
    }
  }
  if (used_ > 0) backend_.copy(device_.head(used_), host_.head(used_));
  return minis;
}

Feed::Array Feed::take(int64_t size) {
  const Array array{{host_.slice(used_, size).data<int32_t>(), static_cast<size_t>(size)}, device_.slice(used_, size)};
  used_ += size;
  return array;
}

void Feed::pack(const Batch& batch, int64_t first, int64_t count, MiniBatch& mini) {
  const Batch::Sample all = batch.joined(first, count);
  const int64_t tokens = std::ssize(all.ids);
  if (mesh_.leads_replica()) mini.my_counts += {count, tokens, batch.count_targets(first, count)};
  if (tokens == 0) return;
  for (int64_t i = first; i < first + count; ++i) {
    if (std::ssize(batch[i].ids) > seq_len_) throw Error("an algorithm made a row longer than data.seq_len");
  }

  const Array ids = take(tokens), targets = take(tokens), positions = take(tokens);
  const Array places = take(round_up(tokens, mesh_.replica.count));
  std::fill(places.host.begin() + tokens, places.host.end(), 0);
  std::ranges::copy(all.ids, ids.host.begin());
  std::ranges::copy(all.targets, targets.host.begin());
  std::ranges::copy(all.positions, positions.host.begin());
  for (int64_t i = first, at = 0; i < first + count; at += std::ssize(batch[i++].ids)) {
    std::iota(places.host.begin() + at, places.host.begin() + at + std::ssize(batch[i].ids),
              static_cast<int32_t>(i * seq_len_));
  }
  const Array starts = take(std::ranges::count(all.positions, 0) + 1);
  for (int32_t token = 0, row = 0; token <= tokens; ++token) {
    if (token == tokens || all.positions[token] == 0) starts.host[row++] = token;
  }
  const int64_t longest = std::ranges::max(all.positions) + 1;
  mini.mine.push_back(
      {ids.device, targets.device, places.device, {starts.device, positions.device, longest}, group_by_id(ids.host)});
}

TokenGroups Feed::group_by_id(std::span<const int32_t> ids) {
  static_assert(kSize.high <= 1 << 24, "two digits must cover any vocabulary");
  const Array order = take(std::ssize(ids));
  sorting_.resize(ids.size());
  std::iota(order.host.begin(), order.host.end(), 0);
  sort_by_digit(ids, 0, order.host, sorting_);
  sort_by_digit(ids, 12, sorting_, order.host);

  sorting_.clear();
  for (int32_t i = 0; i < std::ssize(ids); ++i) {
    if (i == 0 || ids[order.host[i]] != ids[order.host[i - 1]]) sorting_.push_back(i);
  }
  sorting_.push_back(static_cast<int32_t>(ids.size()));
  const Array starts = take(std::ssize(sorting_));
  std::ranges::copy(sorting_, starts.host.begin());
  return {order.device, starts.device};
}

}  // namespace trainer
