// Threads that work through a list of shards, the most urgent first.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

namespace trainer {

class Prefetcher {
 public:
  // Returns false to be called again later. It must not throw, and must return soon after a stop.
  using Fetch = std::function<bool(int64_t shard, const std::stop_token&)>;

  explicit Prefetcher(Fetch fetch) : fetch_(std::move(fetch)) {}

  // Fetches that are under way run to their end.
  void replace_list(std::span<const int64_t> shards);

 private:
  void work(const std::stop_token& stop);

  Fetch fetch_;
  std::mutex mutex_;
  std::condition_variable_any list_replaced_;
  std::deque<int64_t> list_;
  int64_t replacements_ = 0;
  int under_way_ = 0;
  std::vector<std::jthread> threads_;  // last, so that they end first
};

}  // namespace trainer
